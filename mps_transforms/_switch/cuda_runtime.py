"""The functions that a program calls after `cuda.py` has rewritten its CUDA code for `mps`.

The rewriter inserts a call wherever the source alone can't show whether a value is about CUDA. Each function looks at
the actual value, and returns unchanged whatever has nothing to do with CUDA. A value can come from PyTorch only after
the program has imported PyTorch, so this module looks in `sys.modules` and never imports it.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

from . import cuda_equivalents
from .log import log

_LIBRARIES = ("torch", "tensordict", "torchrl")


def replace_cuda_module(value: Any) -> Any:
    """Return `cuda_equivalents`, which answers for `mps`, if `value` is the module `torch.cuda`."""
    return cuda_equivalents if value is sys.modules.get("torch.cuda") else value


def replace_cuda_method(method: Any, target: str) -> Any:
    """Return a function that moves to the device `target`, in place of `method`, which is some object's `.cuda`.

    This applies to tensors, modules, tensordicts and specs. A `cuda` method of the program's own class still runs.
    """
    if not _is_from_a_library(method):
        return method
    owner = getattr(method, "__self__", None)
    if owner is None:  # The call names the class, as in `torch.nn.Module.cuda(self)`.
        return functools.partial(_move, target)
    return functools.partial(_move, target, owner)


def is_cuda(owner: Any) -> Any:
    """Return `owner.is_cuda`, where a tensor or a tensordict on `mps` counts as being on CUDA."""
    if _is_from_a_library(getattr(type(owner), "is_cuda", None)):
        data = getattr(owner, "data", owner)  # A `PackedSequence` has no device, but its data has.
        return str(data.device).startswith("mps")
    return owner.is_cuda


def as_mps(value: Any, location: str) -> Any:
    """Return `mps` if `value` is a CUDA device, which has come from outside the code, such as from a config file.

    `location` is the file and the line that use the device, for the log.
    """
    if isinstance(value, str):
        if value not in ("cuda", "cuda:0"):
            return value
        _log_replacement(location, value)
        return value.replace("cuda", "mps")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(as_mps(str(value), location))
    return value


def as_cuda(value: Any) -> Any:
    """Rename "mps" to "cuda" in a string, or in a collection's items or keys, for code that looks for "cuda" there."""
    if isinstance(value, str):
        return value.replace("mps", "cuda") if re.fullmatch(r"mps(:\d+)?", value) else value
    if type(value) in (list, tuple, set):
        return type(value)(as_cuda(item) for item in value)
    if type(value) is dict:
        renamed = {as_cuda(key): item for key, item in value.items()}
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
def _log_replacement(location: str, name: str) -> None:
    """Log that a device was replaced. The cache makes this free when the same line runs again."""
    log.record_mps_use()  # Otherwise `mps-transforms run` might say that the program never used `mps`.
    log.say_once(f"{location}: the device {name!r} is now {name.replace('cuda', 'mps')!r}")
