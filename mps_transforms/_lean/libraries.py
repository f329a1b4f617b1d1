"""Noticing, between batches, that the libraries might no longer do what they did in a recording."""

from __future__ import annotations

import operator
from collections.abc import Collection
from types import FrameType
from typing import Any

import torch
from tensordict.nn import composite_lp_aggregate, skip_existing
from torchrl.envs import exploration_type
from torchrl.modules import recurrent_mode

from .._acting.links import table_of

_PYTORCHS = vars(torch), vars(torch.nn.functional), vars(torch.functional), table_of(torch.Tensor)


class Libraries:
    """The global modes of this moment, and what the code that has run has found in modules and classes."""

    def __init__(self) -> None:
        self._modes = _modes()
        self._tables: dict[int, dict[str, Any]] = {}
        self._found: dict[tuple[int, str], Any] = {}
        self.add([])

    def add(self, frames: Collection[FrameType]) -> None:
        """Watch each name that the code of `frames` has or uses."""
        names = {name for frame in frames for name in (frame.f_code.co_name, *frame.f_code.co_names)}
        tables = [*_PYTORCHS, *(table for frame in frames for table in _tables_behind(frame))]
        for key, table in dict(zip(map(id, tables), tables, strict=True)).items():
            self._tables[key] = table
            self._found |= {(key, name): table[name] for name in names & table.keys() if (key, name) not in self._found}
        self._places = [self._tables[key] for key, _ in self._found], [name for _, name in self._found]
        self._sizes = list(map(len, self._tables.values()))  # A subclass may gain a method that it had inherited.

    def hold(self) -> bool:
        """Whether no mode has been changed and nothing has been patched."""
        is_same = all(map(operator.is_, self._found.values(), map(dict.get, *self._places)))
        return is_same and self._modes == _modes() and self._sizes == list(map(len, self._tables.values()))


def _tables_behind(frame: FrameType) -> list[dict[str, Any]]:
    """Where a patch would change what `frame` does: in its module, or in its class or that of its object."""
    code, module = frame.f_code, frame.f_globals
    owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
    classes = [each for each in (type(owner), module.get(code.co_qualname.partition(".")[0])) if isinstance(each, type)]
    return [module, *(table_of(base) for cls in classes for base in cls.__mro__[:-1])]


def _modes() -> tuple[Any, ...]:
    pytorchs = torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
    return *pytorchs, exploration_type(), recurrent_mode(), composite_lp_aggregate(), skip_existing()
