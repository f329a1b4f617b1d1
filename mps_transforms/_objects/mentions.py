"""Whether the user's code names the device, read off its constants, globals and closures without running it."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .._transfer.devices import is_mps
from .._transfer.users_code import is_users
from . import graph


def holds_mps(root: Any) -> bool:
    """Whether `root` leads to a tensor on `mps`."""
    return graph.reaches(root, lambda cls, group: issubclass(cls, Tensor) and any(each.is_mps for each in group))


def mentions_mps(root: Any) -> bool:
    """Whether `root` holds the device's name or a tensor on it, or has code that does."""
    return graph.reaches(root, _are_of_mps) or code_mentions_mps(root)


def code_mentions_mps(root: Any) -> bool:
    """Whether a function or a method of the user's in `root` names the device, or something that is on it.

    No copy of `root` is free of the device then. An object's `__init__` has had its say, so it doesn't count.
    """
    read: set[FunctionType] = set()
    while functions := set(filter(is_users, _functions_in(root))) - read:
        read |= functions
        root = [named for function in functions for named in graph.named_by(function)]
        if graph.reaches(root, _are_of_mps):
            return True
    return False


def _are_of_mps(cls: type, group: list[Any]) -> bool:
    if issubclass(cls, Tensor):
        return any(tensor.is_mps for tensor in group)
    return cls in (str, torch.device) and any(map(is_mps, group))


def _functions_in(root: Any) -> Iterator[FunctionType]:
    for _, groups in graph.levels(root):
        yield from groups.get(FunctionType, ())
        yield from (method for cls in groups if not graph.is_opaque(cls) for method in graph.methods_of(cls))
