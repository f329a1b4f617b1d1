"""Noticing, at each step, that the user has edited an object whose code the lean path doesn't run."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from ... import _upstream
from ..._objects import graph
from .values import Values, as_value


class Settings:
    """All that `owner` holds now, less the insides of its `parts`. `tensors` lists the ids of those among it."""

    def __init__(self, owner: Any, parts: Iterable[Any] = ()) -> None:
        tables = _tables_in([owner, *_upstream.GLOBAL_HOOKS], set(map(id, parts)))
        self._empty = [table for table in tables if not table]  # Most are tables of hooks.
        self._tables = [table for table in tables if table]
        self._copies = [dict(table) if isinstance(table, dict) else list(table) for table in self._tables]
        # Tensors and arrays compare element by element, so they are first compared by identity.
        places = [(table, name) for table in self._tables for name in _names_of_arrays(table)]
        self._holders, self._names = [table for table, _ in places], [name for _, name in places]
        self._held = [table[name] for table, name in places]
        self.tensors = set(map(id, self._held))
        self._layouts = self._current_layouts()
        self.with_values_of(())

    def with_values_of(self, tensors: Iterable[Tensor]) -> Self:
        """Take a write to any of `tensors` for an edit too."""
        self._decisive = list(tensors)
        self._arrays = list(map(as_value, self._decisive))
        self._bytes = list(map(np.ndarray.tobytes, self._arrays))
        return self

    def hold_again(self) -> bool:
        """`hold`, in a later batch, when the tensors may have other memory."""
        if self._layouts != self._current_layouts():
            return False
        self._arrays = list(map(as_value, self._decisive))
        return self.hold()

    def _current_layouts(self) -> list[Any]:
        return [None if is_lazy(each) else (each.dtype, each.shape, each.device) for each in self._held]

    def hold(self) -> bool:
        """Whether all is as it was."""
        try:
            is_same = all(map(operator.is_, self._held, map(operator.getitem, self._holders, self._names)))
            is_same = is_same and self._copies == self._tables and not any(self._empty)
        except (LookupError, RuntimeError, ValueError):  # An array has gone, or a number has become one.
            return False
        return is_same and (not self._arrays or self._bytes == list(map(np.ndarray.tobytes, self._arrays)))


def while_unchanged(
    settings: Settings, quick: Callable[..., Values], stock: Callable[..., Values]
) -> Callable[..., Values]:
    """A function that calls `quick` as long as `settings` hold, and else `stock`."""
    hold = settings.hold
    return lambda *given: quick(*given) if hold() else stock(*given)


def _names_of_arrays(table: Any) -> list[Any]:
    entries = table.items() if isinstance(table, dict) else enumerate(table)
    return [name for name, value in entries if isinstance(value, Tensor | np.ndarray)]


def _tables_in(roots: list[Any], seen: set[int]) -> list[Any]:
    tables, pending = [], deque(roots)
    while pending:
        if type(node := pending.popleft()) in graph.ATOMS or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, dict) or type(node) is list:
            tables.append(node)
            pending += node.values() if isinstance(node, dict) else node
        elif isinstance(node, tuple):
            pending += node
        elif graph.base_of(type(node)) is object and hasattr(node, "__dict__"):
            pending.append(vars(node))
            seen.update(map(id, _upstream.tables_beside_forward(node)))
    return tables
