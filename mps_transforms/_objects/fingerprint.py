"""Telling that bulk data hasn't changed, in a fraction of the time that a pickle of it takes."""

from __future__ import annotations

import itertools
import operator
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import graph
from .snapshot import is_dense

_CONSTANT = (tuple, frozenset, type, Enum, np.number, np.bool_, *graph.ATOMS)


class Fingerprint:
    """Each object that `root` leads to, and what can change in one without changing its references."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._objects, self._details = self._take()

    def holds(self) -> bool:
        """Whether all is known to be as it was."""
        objects, details = self._take()
        same_objects = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return same_objects and None not in details and details == self._details

    def _take(self) -> tuple[list[Any], list[Any]]:
        objects, details = list[Any](), list[Any]()
        for level, groups in graph.levels(self._root):
            objects += level
            details += itertools.starmap(_details_of, groups.items())
        return objects, details


def _details_of(cls: type, group: list[Any]) -> Any:
    """`None` for objects whose state can't be seen."""
    if cls is Tensor and all(is_dense(each) and each.is_cpu and each.dtype != torch.bfloat16 for each in group):
        cls, group = np.ndarray, [tensor.numpy(force=True) for tensor in group]
    if cls is np.ndarray:
        return [array.shape for array in group], [array.tobytes() for array in group]
    if not (issubclass(cls, _CONSTANT) or graph.base_of(cls)):
        return None
    if not issubclass(cls, (tuple, *graph.COLLECTIONS)):
        return ()
    names = [key for each in group for key in each if type(key) is str] if issubclass(cls, dict) else ()
    return names, list(map(len, group))
