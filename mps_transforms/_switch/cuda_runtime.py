"""The functions that a rewritten program calls where the source alone can't show whether a value is CUDA's.

Each looks at the actual value, and passes on unchanged whatever has nothing to do with CUDA. A value can be PyTorch's
only after the program has imported PyTorch, so this module never imports it.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

from . import cuda_equivalents
from .log import log

_LIBRARIES = ("torch", "tensordict", "torchrl")


def module(value: Any) -> Any:
    """The stand-in for `torch.cuda`, if `value` is that module."""
    return cuda_equivalents if value is sys.modules.get("torch.cuda") else value


def method(cuda: Any, target: str) -> Any:
    """A function that moves to `target`, if `cuda` is the `cuda` method of a tensor, a module, a tensordict or a spec.

    A `cuda` method of the program's own class is returned as it is, and so still runs.
    """
    if not _is_from_a_library(cuda):
        return cuda
    owner = getattr(cuda, "__self__", None)
    if owner is None:  # The call names the class, as in `torch.nn.Module.cuda(self)`.
        return functools.partial(_move, target)
    return functools.partial(_move, target, owner)


def is_cuda(owner: Any) -> Any:
    """`owner.is_cuda`, where a tensor or a tensordict on `mps` counts as being on CUDA."""
    if _is_from_a_library(getattr(type(owner), "is_cuda", None)):
        data = getattr(owner, "data", owner)  # A `PackedSequence` has no device, but its data has.
        return str(data.device).startswith("mps")
    return owner.is_cuda


def as_mps(value: Any, place: str) -> Any:
    """`mps`, if `value` is a CUDA device that came from outside the code, such as from a config file.

    `place` is the file and the line that pass the device on, for the log.
    """
    if isinstance(value, str):
        if value not in ("cuda", "cuda:0"):
            return value
        _report(place, value)
        return value.replace("cuda", "mps")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(as_mps(str(value), place))
    return value


def as_cuda(value: Any) -> Any:
    """`value` with CUDA's name in place of `mps`, for code that compares it with `"cuda"` or looks that up in it."""
    if isinstance(value, str):
        return value.replace("mps", "cuda") if re.fullmatch(r"mps(:\d+)?", value) else value
    if type(value) in (list, tuple, set):
        return type(value)(as_cuda(member) for member in value)
    if type(value) is dict:
        renamed = {as_cuda(key): member for key, member in value.items()}
        return renamed | value  # If the dict has a "cuda" entry of its own, that entry stays.
    return value


def _is_from_a_library(member: Any) -> bool:
    """Whether PyTorch, tensordict or TorchRL defines this method or property."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if member is torch.Tensor.cuda or member is torch.Tensor.is_cuda:
        return True
    function = member.fget if isinstance(member, property) else member
    defined_in = getattr(function, "__module__", None)
    if defined_in is None:  # A method that is written in C names no module.
        return isinstance(getattr(function, "__self__", None), torch.Tensor)
    return defined_in.partition(".")[0] in _LIBRARIES


def _move(target: str, owner: Any, /, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """Move `owner` to `target`. The other arguments are those of `Tensor.cuda`, and two of them are ignored.

    `device` can only name the one GPU. And the move always blocks, because on `mps` a later edit of the source would
    corrupt a non-blocking upload.
    """
    torch = sys.modules["torch"]
    if isinstance(owner, torch.nn.Module):
        return torch.nn.Module.to(owner, target)  # Like `Module.cuda`, this doesn't call a subclass's `to`.
    return owner.to(target, **options)


@functools.cache
def _report(place: str, name: str) -> None:
    log.note_use()
    log.say_once(f"{place}: the device {name!r} is now {name.replace('cuda', 'mps')!r}")
