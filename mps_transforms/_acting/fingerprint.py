"""Telling that objects haven't changed, in a fraction of the time that a snapshot or a pickle of them takes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Container, Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import object_graph as graph
from .snapshot import is_dense, layout_of

_CONSTANT = (tuple, frozenset, type, Enum, np.number, np.bool_, *graph.ATOMS)


class _Fingerprint:
    """Each object that `root` leads to, and what can change in one without changing its references."""

    def __init__(self, root: Any, unopened: Container[int] = ()) -> None:
        self._root, self._unopened = root, unopened
        self._objects, self._details = self._take()

    def holds(self) -> bool:
        """Whether all is known to be as it was."""
        objects, details = self._take()
        same_objects = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return same_objects and None not in details and details == self._details

    def _take(self) -> tuple[list[Any], list[Any]]:
        objects, details = list[Any](), list[Any]()
        for level, groups in graph.levels(self._root, self._unopened):
            objects += level
            details += itertools.starmap(self._details_of, groups.items())
        return objects, details

    def _details_of(self, cls: type, group: list[Any]) -> Any:
        """`None` for objects whose state can't be seen."""
        if not issubclass(cls, (tuple, *graph.COLLECTIONS)):
            return ()
        names = [key for each in group for key in each if type(key) is str] if issubclass(cls, dict) else ()
        return names, list(map(len, group))


class Structure(_Fingerprint):
    """All that a snapshot of `root` has, except the values of its tensors and the insides of what it shares."""

    def __init__(self, root: Any, objects: Iterable[Any], shared: Container[int]) -> None:
        self._tensors = list(filter(is_dense, objects))
        super().__init__(root, shared)
        if not set(map(id, self._objects)).issuperset(map(id, self._tensors)):
            self._details.append(None)  # A `__reduce__` has made a tensor for the occasion, from one that may change.

    def _take(self) -> tuple[list[Any], list[Any]]:
        objects, details = super()._take()
        for tensor in self._tensors:
            storage = tensor.untyped_storage()
            objects += (storage, type(tensor), *vars(tensor).values())
            plain = graph.ATOMS.issuperset(map(type, vars(tensor).values()))
            details.append((storage.nbytes(), tensor.dtype, layout_of(tensor), tensor.requires_grad) if plain else None)
        return objects, details


class Contents(_Fingerprint):
    """All of some bulk data on the CPU, with its values."""

    def _details_of(self, cls: type, group: list[Any]) -> Any:
        if cls is Tensor and all(
            is_dense(tensor) and tensor.is_cpu and tensor.dtype != torch.bfloat16 for tensor in group
        ):
            cls, group = np.ndarray, [tensor.numpy(force=True) for tensor in group]
        if cls is np.ndarray:
            return [array.shape for array in group], [array.tobytes() for array in group]
        return super()._details_of(cls, group) if issubclass(cls, _CONSTANT) or graph.base_of(cls) else None
