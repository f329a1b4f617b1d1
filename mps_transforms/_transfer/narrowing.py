"""Letting code that puts float64 on `mps` run unchanged, in float32.

To *narrow* is to convert float64 to float32 (and complex128 to complex64), since `mps` lacks the wider dtypes.
`mps_transforms.install()` runs an env or a collector within `Narrowing` when it has to leave that object on `mps`,
for example because the user's env computes there.
"""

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
from .tensors import WIDE_TO_NARROW, keep_until_wait, move, narrow


class Narrowing(TorchFunctionMode):
    """A mode that retries an operation which `mps` has refused, after repairing its arguments.

    After an error about float64, the arguments are narrowed. After an error about mixed devices, they are moved to
    `mps`. Each repair is tried at most once, and an operation that works without the mode is left alone.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and args[0].is_cpu and any(map(is_mps, (*args, *kwargs.values()))):
            # TorchRL uploads without blocking and then drops the CPU tensor, which `mps` may not have read yet.
            keep_until_wait([args[0]])
        untried_repairs = {"float64": _narrowed, "device": _on_mps}  # By the kind of error that `device_fault` names.
        while True:
            try:
                return func(*args, **kwargs)
            except (TypeError, RuntimeError) as error:
                fault = device_fault(error)
                # A write into a CPU tensor can't be repaired: it would go to the repaired copy, and be lost.
                if fault not in untried_repairs or _writes_to_cpu_tensor(func, args):
                    raise
                repair = untried_repairs.pop(fault)
            if func in (Tensor.numpy, Tensor.__array__):  # These need their tensor on the CPU instead.
                tensor, *other_args = args
                args = (tensor.cpu(), *other_args)
            else:
                args, kwargs = _upstream.tree_map(repair, (args, kwargs))
                if func is Tensor.double:
                    func = Tensor.float


def narrowing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` within `Narrowing`, except under `torch.compile`, where a traced operation can't be retried."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    with Narrowing():
        return function(*args, **kwargs)


def keep_narrowing(thing: object, *names: str, call: Callable[..., Any] = narrowing) -> None:
    """Make the methods `names` of the object `thing` always run within `Narrowing`, or through the wrapper `call`.

    `thing.name(x)` becomes `call(type(thing).name, thing, x)`. A method that `thing` has already replaced is skipped.
    """
    for name in names:
        # Unlike a closure, a partial of a module-level function can be pickled and deep-copied along with `thing`.
        vars(thing).setdefault(name, functools.partial(_method, call, name, thing))


def _method(call: Callable[..., Any], name: str, thing: object, *args: Any, **kwargs: Any) -> Any:
    return call(getattr(type(thing), name), thing, *args, **kwargs)


def _writes_to_cpu_tensor(func: Any, args: Any) -> bool:
    """Whether `func` is an in-place operation, such as `__iadd__`, `__setitem__` or `add_`, on a CPU tensor."""
    name = getattr(func, "__name__", "")
    is_in_place_operator = name.startswith("__i") or name == "__setitem__"
    is_in_place_method = name.endswith("_") and not name.endswith("__")
    return (is_in_place_operator or is_in_place_method) and isinstance(args[0], Tensor) and args[0].is_cpu


def _narrowed(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in WIDE_TO_NARROW:
        narrowed = narrow(value)
        keep_until_wait([narrowed])  # The operation may upload this temporary without blocking, so keep it alive.
        return narrowed
    if isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64:
        return value.astype(np.float32)
    if isinstance(value, torch.dtype):
        return WIDE_TO_NARROW.get(value, value)
    if value is float:  # PyTorch reads `dtype=float` as float64.
        return torch.float32
    return value


def _on_mps(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    (moved,) = move([value], torch.device("mps", 0))
    return moved
