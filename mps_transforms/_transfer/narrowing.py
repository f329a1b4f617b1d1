"""Letting code that puts float64 on `mps` run as it is, in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _upstream
from .devices import device_fault, is_mps
from .tensors import NARROW, keep_until_wait, move, narrow


class Narrowing(TorchFunctionMode):
    """Within the block, an operation that `mps` refuses for its float64, or for an input on the CPU, is tried again.

    What works without the block works the same within it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and args[0].is_cpu and any(map(is_mps, (*args, *(kwargs or {}).values()))):
            keep_until_wait(args[:1])  # TorchRL uploads without waiting, and then drops the source.
        menders, kwargs = {"float64": _narrowed, "device": _on_mps}, kwargs or {}
        while True:
            try:
                return func(*args, **kwargs)
            except (TypeError, RuntimeError) as error:
                mend = menders.pop(device_fault(error) or "", None)
                if mend is None or _writes_to_the_cpu(func, args):
                    raise
            if func in (Tensor.numpy, Tensor.__array__):
                args = (args[0].cpu(), *args[1:])
            else:
                args, kwargs = _upstream.tree_map(mend, (args, kwargs))
                func = Tensor.float if func is Tensor.double else func


def narrowing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` within `Narrowing`. Code that is being compiled has no use for a second try."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    with Narrowing():
        return function(*args, **kwargs)


def keep_narrowing(thing: object, *names: str, call: Callable[..., Any] = narrowing) -> None:
    """From now on, have `call` make each call of these methods of `thing`."""
    for name in names:
        vars(thing).setdefault(name, functools.partial(_method, call, name, thing))


def _method(call: Callable[..., Any], name: str, thing: object, *args: Any, **kwargs: Any) -> Any:
    return call(getattr(type(thing), name), thing, *args, **kwargs)


def _writes_to_the_cpu(func: Any, args: Any) -> bool:
    """Then a mended copy of the target would take the result."""
    name = getattr(func, "__name__", "")
    in_place = name.startswith("__i") or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return in_place and isinstance(args[0], Tensor) and args[0].is_cpu


def _narrowed(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in NARROW:
        keep_until_wait([value := narrow(value)])  # The caller may upload it without waiting.
    elif isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64:
        return value.astype(np.float32)
    elif isinstance(value, torch.dtype):
        return NARROW.get(value, value)
    return torch.float32 if value is float else value


def _on_mps(value: Any) -> Any:
    return move([value], torch.device("mps", 0))[0] if isinstance(value, Tensor) else value
