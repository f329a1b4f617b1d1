"""`Observer`: a dispatch mode that is told of each PyTorch operator, and of each explicit GPU synchronisation.

`watch_transfers` uses one to count copies and synchronisations, and `diagnose` to list the operators of a policy.
PyTorch hides some work from dispatch modes, so `observing` also patches a few of its functions while a block is open.
This depends on private names of PyTorch, which the tests check against the installed version.
"""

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

_DispatchKey = torch._C.DispatchKey
_Function = Callable[..., Any]

# The kernels of these operators read a value from the device by calling `item`. A mode is off while a kernel runs, so
# an observer has to turn itself on again to see that.
_READ_INSIDE_KERNEL = {"allclose", "_linalg_check_errors", "linspace", "logspace"}

_observers: list["Observer"] = []  # Those that are inside `observing`, in any thread.
_patches = contextlib.ExitStack()  # Closing it removes the patches.
_lock = threading.Lock()  # Guards changes to both.


class Observer(TorchDispatchMode):
    """A dispatch mode that calls the methods below for each operator of its thread, backward passes included.

    A *composite* operator, such as `lstm` or `to`, is implemented by calling other operators. Autograd usually takes
    it apart before a mode sees it, but not under `inference_mode`. The observer takes it apart then.

    Attributes:
        thread: The id of the thread that is observed.
    """

    supports_higher_order_operators = True  # Otherwise `torch.cond` and the like raise while the mode is on.

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()

    def before_operator(self, name: str, args: tuple[Any, ...]) -> None:
        """Called before every operator, even one that will fail or is a composite."""

    def on_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Called after an operator has succeeded. For a composite, it is called for the parts instead."""

    def on_synchronize(self) -> None:
        """Called after `synchronize()` of a device, a stream or an event, but only inside `observing`."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Tell PyTorch to keep running compiled code, unobserved. By default a mode turns `torch.compile` off."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _operator_name(func)
        self.before_operator(name, args)
        composite_key = _composite_key(func)
        if composite_key is not None:
            # PyTorch has turned the mode off for this call. Turn it on again, to see the composite's parts.
            with self:
                # `_op_dk` runs the kernel of one dispatch key. The public `decompose` may run a decomposition that is
                # written in Python for the compiler, and whose operators differ from those of eager code.
                return func._op_dk(composite_key, *args, **kwargs)
        result = func(*args, **kwargs)
        self.on_operator(name, args, kwargs, result)
        return result


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Turn `observer` on, together with the patches that show it what PyTorch hides from a plain dispatch mode.

    The first block to open applies the patches and the last to close removes them, so threads may leave in any order.
    """
    # `torch.tensor(data, device=...)` hides its copy to the device from dispatch modes. With this thread-local flag
    # set, it builds the tensor on the CPU and then moves it with an ordinary operator.
    previous_flag = torch._C._only_lift_cpu_tensors()
    try:
        with _lock:
            _observers.append(observer)
            if len(_observers) == 1:
                _apply_patches()
        torch._C._set_only_lift_cpu_tensors(True)
        with observer:
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(previous_flag)
        with _lock:
            _observers.remove(observer)
            if not _observers:
                _patches.close()


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """Like `no_grad`, but skip autograd altogether, so that `before_operator` sees each composite with its arguments.

    `inference_mode` does that too, but a tensor that a module caches inside it can't be used in training afterwards.
    """
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        yield


def frame_of(thread: int) -> FrameType | None:
    """Find the frame that another thread is running. Python documents `_current_frames`, despite its underscore."""
    return sys._current_frames().get(thread)


@functools.cache
def _operator_name(func: Any) -> str:
    """Shorten a name such as `aten::add.Tensor` to `add`."""
    return func.name().partition(".")[0].removeprefix("aten::")


@functools.cache
def _composite_key(func: Any) -> _DispatchKey | None:
    """Give the dispatch key of the composite kernel of `func`, or `None` if `func` is to be observed as a whole."""
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return None
    # The public `has_kernel_for_dispatch_key` also counts decompositions in Python, which eager code never runs.
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    if any(has_kernel(key) for key in (_DispatchKey.CPU, _DispatchKey.MPS, _DispatchKey.CUDA)):
        return None  # A device's own kernel takes precedence over a composite.
    # Most "explicit" composites, such as `copy_`, are the very operators to report, so only a few are taken apart.
    if _operator_name(func) in _READ_INSIDE_KERNEL:
        key = _DispatchKey.CompositeExplicitAutograd
    else:
        key = _DispatchKey.CompositeImplicitAutograd
    return key if has_kernel(key) else None


def _apply_patches() -> None:
    # TorchRL stores references to the public `synchronize` functions, so patching those would miss its calls. They
    # look these private functions up at each call. A build of PyTorch has only those of its own devices.
    for name in ("_mps_deviceSynchronize", "_cuda_synchronize", "_accelerator_synchronizeDevice"):
        if hasattr(torch._C, name):
            _patch(torch._C, name, _report_synchronize)
    for cls in (torch.mps.Event, torch.cuda.Event, torch.cuda.Stream):
        _patch(cls, "synchronize", _report_synchronize)
    if hasattr(torch.mps, "Stream"):  # It is new in PyTorch 2.15.
        _patch(torch.mps.Stream, "synchronize", _report_synchronize)
    _patch(torch._tensor_str, "_str_intern", _format_observed)
    for name in ("__float__", "__index__", "__complex__"):
        _patch(torch.Tensor, name, _read_scalar_observed)
    _patch(torch.Tensor, "__new__", _construct_subclass)


def _patch(owner: Any, name: str, wrapper: _Function) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`, until `_patches` is closed."""
    remove_patch = Hook(owner, name, wrapper).apply()
    _patches.callback(remove_patch)


def _observers_of_this_thread() -> list[Observer]:
    observers = _observers.copy()  # Another thread may change the list meanwhile.
    return [observer for observer in observers if observer.thread == threading.get_ident()]


def _report_synchronize(original: _Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    for observer in _observers_of_this_thread():
        observer.on_synchronize()
    return result


def _format_observed(original: _Function, *args: Any, **kwargs: Any) -> Any:
    """Format a tensor with the observers on. Printing reads from the device, but turns dispatch modes off first."""
    with contextlib.ExitStack() as modes:
        for observer in _observers_of_this_thread():
            modes.enter_context(observer)
        return original(*args, **kwargs)


def _read_scalar_observed(original: _Function, tensor: torch.Tensor) -> Any:
    """Convert `tensor` to a Python number in sight of dispatch modes.

    `torch.tensor([a, b])` converts the tensors `a` and `b` with the `Python` dispatch key excluded, which bypasses
    every mode. The guard below lifts that exclusion.
    """
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return original(tensor)  # A subclass may have excluded the key itself, to keep its own dispatch from recursing.
    with torch._C._SetExcludeDispatchKeyGuard(_DispatchKey.Python, False):
        return original(tensor)


def _construct_subclass(original: _Function, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Replace `Tensor.__new__`, which raises under a dispatch mode for a subclass such as `MemoryMappedTensor`.

    The mode sees the new tensor first, as a plain `Tensor`, and PyTorch then refuses to give it another class.
    """
    tensor = original(torch.Tensor, *args, **kwargs)
    return tensor if cls is torch.Tensor else tensor.as_subclass(cls)
