"""Telling that bulk data hasn't changed, in a tenth of the time that pickling it takes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sized
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import object_graph as graph

_CONSTANT = (tuple, frozenset, type, Enum, np.number, np.bool_, *graph.ATOMS)


class Fingerprint:
    """Each object that `root` leads to, and what can change in one without changing its references."""

    def __init__(self, root: Any) -> None:
        self._objects: list[Any] = []
        self._contents: list[Any] = []
        for level, groups in graph.levels(root):
            self._objects += level
            self._contents += itertools.starmap(_contents, groups.items())

    def matches(self, other: Fingerprint) -> bool:
        """Whether the two are known to be of the same data."""
        same_objects = len(self._objects) == len(other._objects) and all(
            map(operator.is_, self._objects, other._objects)
        )
        return same_objects and None not in self._contents and self._contents == other._contents


def _contents(cls: type, group: list[Any]) -> Any:
    """`None` for objects whose state can't be seen."""
    if cls is Tensor and all(
        each.dtype != torch.bfloat16 and each.layout == torch.strided and each.is_cpu for each in group
    ):
        cls, group = np.ndarray, [tensor.numpy(force=True) for tensor in group]
    if cls is np.ndarray:
        return [array.shape for array in group], [array.tobytes() for array in group]
    if issubclass(cls, _CONSTANT):
        return ()
    if graph.base_of(cls) is None:
        return None
    keys = [key for each in group for key in each if type(key) is str] if issubclass(cls, Mapping) else ()
    return keys, list(map(len, group)) if issubclass(cls, Sized) else ()
