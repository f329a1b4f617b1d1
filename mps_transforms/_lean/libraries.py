"""Noticing, between batches, that the libraries might no longer do what they did in a recording."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict.nn import composite_lp_aggregate
from torchrl.envs import exploration_type
from torchrl.modules import recurrent_mode


class Libraries:
    """The global modes of this moment, and what the modules that have run, and their classes, now hold."""

    def __init__(self) -> None:
        self._modes, self._tables, self._copies = _modes(), list[Any](), list[dict[str, Any]]()
        self._known: set[Any] = set()
        self.add([vars(torch), vars(torch.nn.functional)])

    def add(self, modules: Iterable[dict[str, Any]]) -> None:
        """Watch these too, each given by its globals."""
        for module in modules:
            if id(module) not in self._known:
                name = module.get("__name__")
                own = [each for each in module.values() if isinstance(each, type) and each.__module__ == name]
                classes = {base for cls in own for base in cls.__mro__[:-1]} - self._known
                self._known |= {id(module), *classes}
                self._tables += (tables := [module, *map(vars, classes)])
                self._copies += map(dict, tables)

    def hold(self) -> bool:
        """Whether no mode has been changed and nothing has been patched."""
        try:
            return self._modes == _modes() and self._tables == self._copies
        except (RuntimeError, ValueError):  # An array has been replaced.
            return False


def _modes() -> tuple[Any, ...]:
    pytorchs = torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
    return *pytorchs, exploration_type(), recurrent_mode(), composite_lp_aggregate()
