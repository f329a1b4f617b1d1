"""The private PyTorch names that observing operators stands on. The tests of watch.py and kernels.py pin them."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

# PyTorch documents dispatch modes, but exports the class from this module only.
from torch.utils._python_dispatch import TorchDispatchMode

from .._hook import Hook

_Key = torch._C.DispatchKey
_Function = Callable[..., Any]
# Their kernels read a value from the device, by calling operators that a mode sees only if it stays on.
_OPENED = {"allclose", "_linalg_check_errors", "linspace", "logspace"}
# torch.mps.Stream is new in 2.15.
_WAITED_FOR = [
    getattr(module, name) for module in (torch.mps, torch.cuda) for name in ("Event", "Stream") if hasattr(module, name)
]

_observers: list["Observer"] = []
_patches = contextlib.ExitStack()
_lock = threading.Lock()


class Observer(TorchDispatchMode):
    """Hears of each operator that its thread runs, backward passes included, and of each explicit wait."""

    supports_higher_order_operators = True  # Otherwise torch.cond and its kin raise inside the block.

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()

    def before_operator(self, name: str, args: tuple[Any, ...]) -> None:
        """Unlike `on_operator`, this also hears of one that fails, or that only calls others."""

    def on_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        raise NotImplementedError

    def on_synchronize(self) -> None:
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let compiled code stay compiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, composite = _describe(func)
        self.before_operator(name, args)
        if composite is not None:
            with self:
                return func._op_dk(composite, *args, **kwargs)  # The public `decompose` may pick a Python rewrite.
        result = func(*args, **kwargs)
        self.on_operator(name, args, kwargs, result)
        return result


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Turn `observer` on. Blocks share one set of patches, so threads may leave theirs in any order."""
    # torch.tensor(data, device=...) hides its upload from dispatch modes, unless this thread-local flag is set.
    lifted = torch._C._only_lift_cpu_tensors()
    try:
        with _lock:
            _observers.append(observer)
            if len(_observers) == 1:
                _patch_all()
        torch._C._set_only_lift_cpu_tensors(True)
        with observer:
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifted)
        with _lock:
            _observers.remove(observer)
            if not _observers:
                _patches.close()


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """`no_grad`, in which an operator that only calls others reaches an observer whole, with all its arguments.

    `inference_mode` does that too, but whatever a module caches inside it can't be trained with afterwards.
    """
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        yield


def frame_of(thread: int) -> FrameType | None:
    """Where another thread is now. Python documents this function, and has no other."""
    return sys._current_frames().get(thread)


@functools.cache
def _describe(func: Any) -> tuple[str, _Key | None]:
    """An operator's name without its overload, and the key of its kernel if that is to be watched from inside."""
    name = func.name().partition(".")[0].removeprefix("aten::")
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return name, None
    # Under inference_mode, operators that only call others, such as `to` and `item`, arrive whole.
    key = _Key.CompositeExplicitAutograd if name in _OPENED else _Key.CompositeImplicitAutograd
    # The public `has_kernel_for_dispatch_key` also counts Python rewrites, which eager code never runs.
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return name, key if has(key) and not any(map(has, (_Key.CPU, _Key.MPS, _Key.CUDA))) else None


def _patch_all() -> None:
    # TorchRL keeps references to the public synchronize() functions, which look these up at each call.
    for name in ("_mps_deviceSynchronize", "_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if hasattr(torch._C, name):
            _patch(torch._C, name, _synchronize)
    for owner in _WAITED_FOR:
        _patch(owner, "synchronize", _synchronize)
    # Printing a tensor turns dispatch modes off, then calls this.
    _patch(torch._tensor_str, "_str_intern", _format)
    # torch.tensor([a, b]) reads device scalars through these, with Python dispatch excluded.
    for name in ("__float__", "__index__", "__complex__"):
        _patch(torch.Tensor, name, _read_scalar)
    # A subclass such as MemoryMappedTensor can't give its class to a tensor that a dispatch mode has seen as plain.
    _patch(torch.Tensor, "__new__", _construct)


def _patch(owner: Any, name: str, around: _Function) -> None:
    _patches.callback(Hook(owner, name, around).apply())


def _in_this_thread() -> list[Observer]:
    return [observer for observer in tuple(_observers) if observer.thread == threading.get_ident()]


def _synchronize(original: _Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    for observer in _in_this_thread():
        observer.on_synchronize()
    return result


def _format(original: _Function, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as modes:
        for observer in _in_this_thread():
            modes.enter_context(observer)
        return original(*args, **kwargs)


def _construct(original: _Function, cls: type, *args: Any, **kwargs: Any) -> Any:
    if cls is torch.Tensor:
        return original(cls, *args, **kwargs)
    return original(torch.Tensor, *args, **kwargs).as_subclass(cls)


def _read_scalar(original: _Function, tensor: torch.Tensor) -> Any:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):  # A subclass may have excluded the key itself.
        return original(tensor)
    with torch._C._SetExcludeDispatchKeyGuard(_Key.Python, False):
        return original(tensor)
