"""What a policy reads from its classes and from the globals of imported modules, which a pickle only names."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .._transfer.users_code import is_users, module_of
from . import graph

Name = tuple[str, str, str]
"""A module, a class in it or nothing, and an attribute."""

_PLAIN = (bool, int, float, str, type(None))


class OutsideValues:
    """The parent sends its networks and tensors, and the plain values that it has changed. A worker takes them."""

    def __init__(self) -> None:
        self._first: dict[Name, Any] = {}
        self._current: dict[Name, Any] = {}

    def of(self, policy: Any) -> dict[Name, Any]:
        """What to send with `policy`."""
        for name, value in _read_by(policy):
            is_plain = isinstance(value, _PLAIN)
            if (
                isinstance(value, nn.Module | Tensor)
                or (is_plain and self._first.setdefault(name, value) != value)
                or (is_plain and name in self._current)
            ):
                self._current[name] = value
        return self._current

    def take(self, sent: dict[Name, Any]) -> None:
        """Put what is new in `sent` where the policy finds it."""
        for (module, cls, attribute), value in sent.items():
            if self._current.get((module, cls, attribute), self) is not value:
                setattr(
                    pkgutil.resolve_name(f"{module}:{cls}") if cls else importlib.import_module(module),
                    attribute,
                    value,
                )
        self._current = dict(sent)


def _read_by(policy: Any) -> Iterator[tuple[Name, Any]]:
    for _, groups in graph.levels(policy, through_code=True):
        for base in (base for cls in groups for base in cls.__mro__ if _is_imported(base)):
            members = ((name, value) for name, value in vars(base).items() if not name.startswith("_"))
            yield from (((base.__module__, base.__qualname__, name), value) for name, value in members)
        for function in filter(is_users, groups.get(FunctionType, ())):
            for table, name in graph.globals_of(function):
                module = table.get("__name__", "")
                if module in sys.modules and (_is_imported(function) or table is not function.__globals__):
                    yield (module, "", name), table[name]


def _is_imported(code: Any) -> bool:
    """Whether `code` is the user's and is sent by its name. Any other goes whole, with its globals."""
    return is_users(code) and module_of(code) not in ("", "__main__") and "<" not in code.__qualname__
