"""Finding the state that the user's modules keep in their own attributes, which no exported program can carry."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from .._acting.shipping import dumps
from .._transfer.users_code import is_users

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_parent", "_container"}  # The last two lead to a transform's env.

_MANY_STEPS = 10**7


class Attribute(NamedTuple):
    module: nn.Module
    name: str


class OwnState:
    """The attributes and buffers of the user's modules within `root`, as they are when this object is made."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._before = self._read()

    def changed(self) -> list[Attribute]:
        """The attributes that are new, or have another value than at first."""
        return [attribute for attribute, value in self._read().items() if self._before.get(attribute) != value]

    def _read(self) -> dict[Attribute, bytes]:
        found = {}
        for module in self._root.modules():
            if not is_users(type(module)):
                continue
            values = vars(module) | dict(module.named_buffers(recurse=False))
            for name in values.keys() - _MODULE_ATTRIBUTES:
                with contextlib.suppress(ValueError, TypeError):  # A lock or an open file has no value to compare.
                    found[Attribute(module, name)] = dumps(values[name], name, by_value=True)
        return found


def skip_ahead(attribute: Attribute) -> None:
    """If `attribute` is numeric, add a large number to it, as if it were a counter after many more steps."""
    value = getattr(attribute.module, attribute.name)
    if isinstance(value, int | float | np.number | np.ndarray | Tensor) and not isinstance(value, bool):
        setattr(attribute.module, attribute.name, value + _MANY_STEPS)
