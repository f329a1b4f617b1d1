"""Whether the user's code names the device, read off its constants, globals and closures without running it."""

from __future__ import annotations

import contextlib
import dis
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from . import object_graph as graph

_LIBRARIES = sys.stdlib_module_names | {"gymnasium", "mps_transforms", "numpy", "tensordict", "torch", "torchrl"}


def is_mps(device: object) -> bool:
    """Whether `device` is `mps`, by name or as a `torch.device`."""
    return isinstance(device, str | torch.device) and str(device) in ("mps", "mps:0")


def is_users(code: type | FunctionType) -> bool:
    """Whether a class or a function is no part of the libraries that this one knows."""
    return (code.__module__ or "").partition(".")[0] not in _LIBRARIES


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
        root = [named for function in functions for named in _named_by(function)]
        if graph.reaches(root, _are_of_mps):
            return True
    return False


def methods_of(cls: type) -> Iterator[FunctionType]:
    """The methods that the user has given `cls`, less `__init__`."""
    for base in filter(is_users, cls.__mro__):
        yield from (each for name, each in vars(base).items() if type(each) is FunctionType and name != "__init__")


def _are_of_mps(cls: type, group: list[Any]) -> bool:
    if issubclass(cls, Tensor):
        return any(tensor.is_mps for tensor in group)
    return cls in (str, torch.device) and any(map(is_mps, group))


def _functions_in(root: Any) -> Iterator[FunctionType]:
    for _, groups in graph.levels(root):
        yield from groups.get(FunctionType, ())
        yield from (method for cls in groups if not graph.is_opaque(cls) for method in methods_of(cls))


def _named_by(function: FunctionType) -> Iterator[Any]:
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is CodeType]
        yield [each for each in code.co_consts if type(each) is str]
        names = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
        yield from map(function.__globals__.get, names)
