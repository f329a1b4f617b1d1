"""Noticing, at each step, that the user has edited an object whose code the lean path doesn't run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from .. import _upstream
from .._acting import object_graph as graph
from .values import Values, as_value


class Settings:
    """All that `owner` holds now, less the insides of its `parts`, and the values of the tensors in `decisive`."""

    def __init__(self, owner: Any, parts: Iterable[Any] = (), decisive: Iterable[Tensor] = ()) -> None:
        tables = _tables_in([owner, *_upstream.GLOBAL_HOOKS], set(map(id, parts)))
        self._empty = [table for table in tables if not table]  # Most are tables of hooks.
        self._tables = [table for table in tables if table]
        self._copies = list(map(_copy, self._tables))
        self._arrays = list(map(as_value, decisive))
        self._bytes = list(map(np.ndarray.tobytes, self._arrays))

    def hold(self) -> bool:
        """Whether all is as it was."""
        try:
            is_same = self._copies == self._tables and not any(self._empty)
        except (RuntimeError, ValueError):  # A number has become an array.
            return False
        return is_same and (not self._arrays or self._bytes == list(map(np.ndarray.tobytes, self._arrays)))


def while_unchanged(
    settings: Settings, quick: Callable[..., Values], stock: Callable[..., Values]
) -> Callable[..., Values]:
    """A function that calls `quick` as long as `settings` hold, and else `stock`."""
    hold = settings.hold
    return lambda *given: quick(*given) if hold() else stock(*given)


class _Itself:
    """Equal only to `value`, which would compare element by element."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


def _copy(table: Any) -> Any:
    def kept(value: Any) -> Any:
        return _Itself(value) if isinstance(value, Tensor | np.ndarray) else value

    return {name: kept(value) for name, value in table.items()} if isinstance(table, dict) else list(map(kept, table))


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
    return tables
