"""The hooks that `install()` puts on the learning side of a program, so that it works on `mps`. They do three jobs:

- Losses and value estimators get float32 in place of float64 settings, such as a `gamma` from NumPy.
- A `Trainer` gives its loss module data on the loss's device. TorchRL leaves it on the storage's (pytorch/rl#4366).
- `TanhNormal` checks its bounds on the CPU, which saves a GPU synchronisation each time that one is built.

Each handler gets `stock`, the unpatched method, followed by that method's own arguments. To *narrow* is to convert
float64 to float32, and `WIDE_TO_NARROW` has the dtypes that need it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from torchrl.modules import TanhNormal
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase
from torchrl.trainers import Trainer

from .. import _upstream
from .._diagnosis.reasons import Reason
from .._hook import Hook, classes_defining
from .._transfer.devices import CPU, device_of, is_mps
from .._transfer.tensors import WIDE_TO_NARROW, move, narrow
from .._transfer.trees import tensors_in, uploaded
from .log import log


def hooks() -> Iterator[Hook]:
    """Yield the hooks. `overriding(cls, name)` lists the classes, from `cls` down, in which TorchRL defines `name`."""
    for root in (LossModule, ValueEstimatorBase):
        for cls in classes_defining(root, "__init__"):
            yield Hook(cls, "__init__", _construct_module)
        yield Hook(root, "_apply", _move_module)
    for name in ("forward", "value_estimate"):
        for cls in classes_defining(ValueEstimatorBase, name):
            yield Hook(cls, name, _estimate)
    yield Hook(Trainer, "optim_steps", _optim_steps)
    yield Hook(Trainer, "_process_optim_batch_hook", _process_optim_batch)
    yield Hook(Trainer, "_pre_steps_log_hook", _log_before_steps)
    yield Hook(TanhNormal, "__init__", _construct_tanh_normal)


# Losses and value estimators.


def _construct_module(stock: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Replace NumPy's float64 in the arguments of a loss or an estimator, if any other argument is on `mps`."""
    if _is_on_mps([*args, *kwargs.values()]):
        return stock(module, *_without_numpy_float64(args), **_without_numpy_float64(kwargs))
    return stock(module, *args, **kwargs)


def _move_module(stock: Callable[..., Any], module: nn.Module, convert: Any, *args: Any, **kwargs: Any) -> Any:
    """Narrow the settings of `module` before a move to `mps`. Trying `convert` on a tensor shows where it moves to."""
    if not torch.compiler.is_compiling() and convert(torch.empty(0)).is_mps:
        _narrow_settings(module)
    return stock(module, convert, *args, **kwargs)


def _estimate(stock: Callable[..., Any], estimator: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Narrow the settings of `estimator` when its data is on `mps`. With no network, it may never have been moved."""
    has_float64 = any(buffer.dtype in WIDE_TO_NARROW for buffer in estimator.buffers(recurse=False))
    if has_float64 and any(tensor.is_mps for tensor in tensors_in([args, kwargs])):
        _narrow_settings(estimator)
    return stock(estimator, *args, **kwargs)


def _narrow_settings(module: nn.Module) -> None:
    """Replace float64 in the NumPy scalars, buffers and parameters of `module`, but not of its submodules."""
    attributes = vars(module)
    for name, value in attributes.items():
        if isinstance(value, np.generic):
            attributes[name] = _without_numpy_float64(value)
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.dtype in WIDE_TO_NARROW:
            setattr(module, name, narrow(buffer))
    for parameter in module.parameters(recurse=False):
        parameter.data = narrow(parameter.data)


def _is_on_mps(value: Any) -> bool:
    """Whether `value` is the device `mps`, is something on it, or is a list or a tuple that contains either."""
    if isinstance(value, list | tuple):
        return any(_is_on_mps(item) for item in value)
    if isinstance(value, nn.Module):
        return is_mps(device_of(value))
    return is_mps(getattr(value, "device", value))


def _without_numpy_float64(value: Any) -> Any:
    """Turn NumPy's float64 scalars into Python floats, and its arrays into float32. PyTorch would keep them float64."""
    if type(value) is dict:
        return {key: _without_numpy_float64(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_numpy_float64(item) for item in value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64:
        return value.astype(np.float32) if value.ndim else value.item()
    return value


# Trainers.


def _optim_steps(stock: Callable[..., Any], trainer: Trainer, batch: Any, **kwargs: Any) -> Any:
    """Upload the collector's batch before the optimisation steps."""
    return stock(trainer, _to_loss_device(trainer, batch), **kwargs)


def _process_optim_batch(stock: Callable[..., Any], trainer: Trainer, batch: Any) -> Any:
    """Upload what the trainer's own hooks pass to the loss, which is usually a sample from a replay buffer."""
    return _to_loss_device(trainer, stock(trainer, batch))


def _log_before_steps(stock: Callable[..., Any], trainer: Trainer, batch: Any) -> Any:
    """Upload all of a batch that is partly on `mps`. Metrics combine its entries with trajectory ids from the CPU."""
    if any(tensor.is_mps for tensor in tensors_in(batch)):
        batch = _to_loss_device(trainer, batch)
    return stock(trainer, batch)


def _to_loss_device(trainer: Trainer, data: Any) -> Any:
    """Return `data` as float32 on `mps` if the trainer's loss module is there, and otherwise unchanged."""
    device = device_of(trainer.loss_module)
    if device is None or not is_mps(device) or all(tensor.is_mps for tensor in tensors_in(data)):
        return data
    log.report_takeover("trainer", trainer, Reason.LOSS)
    return uploaded(data, device)


# `TanhNormal`. Its constructor branches on `high > low`, `high != 1` and `low != -1`, and on `mps` each branch would
# synchronise. So it is given bounds that answer those comparisons from a copy on the CPU.

_TANH_NORMAL_PARAMETERS = ("loc", "scale", "upscale", "low", "high", "event_dims", "tanh_loc", "safe_tanh")


class _Download(NamedTuple):
    version: int | None  # The tensor's count of in-place writes when it was downloaded.
    values: Tensor


_downloads = WeakTensorKeyDictionary()  # The latest `_Download` of each bound that the program keeps on `mps`.


class _Bound(Tensor):
    """A bound on the device, whose `>` and `!=` are computed on the CPU."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # As with a `Parameter`, results are plain tensors.
    device_tensor: Tensor
    cpu_copy: Tensor
    copy_may_be_stale: bool

    def __gt__(self, other: Any) -> Tensor:
        return self.cpu_copy > other.cpu_copy

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        """Tell `TanhNormal` whether to rescale its output. If unsure say yes, since rescaling to ±1 changes nothing."""
        return torch.tensor(True) if self.copy_may_be_stale else self.cpu_copy != other


def _construct_tanh_normal(stock: Callable[..., None], distribution: Any, *args: Any, **kwargs: Any) -> None:
    """Build `distribution` with a `_Bound` for `low` and for `high`, and then leave plain tensors in their place."""
    loc: Any = args[0] if args else kwargs.get("loc")
    if torch.compiler.is_compiling() or not getattr(loc, "is_mps", False):
        return stock(distribution, *args, **kwargs)
    options = dict(zip(_TANH_NORMAL_PARAMETERS, args, strict=False)) | kwargs
    low = options.get("low", -1.0)
    high = options.get("high", 1.0)
    if not (_can_copy_to_cpu(low) and _can_copy_to_cpu(high)):
        return stock(distribution, *args, **kwargs)
    low_bound = _make_bound(low, loc.device)
    high_bound = _make_bound(high, loc.device)
    options.update(low=low_bound, high=high_bound)
    stock(distribution, **options)
    distribution.low = low_bound.device_tensor
    distribution.high = high_bound.device_tensor


def _can_copy_to_cpu(bound: Any) -> bool:
    """Whether `bound` is a number, or a plain tensor that counts its in-place writes. Inference tensors don't."""
    return isinstance(bound, int | float) or (type(bound) is Tensor and _upstream.version(bound) is not None)


def _make_bound(value: Any, device: torch.device) -> _Bound:
    is_already_on_mps = getattr(value, "is_mps", False)
    if is_already_on_mps:
        device_tensor = value
        cpu_copy = _cached_download(value)
    else:
        cpu_copy = torch.as_tensor(value, device=CPU)
        (device_tensor,) = move([cpu_copy], device)
    bound = device_tensor.as_subclass(_Bound)
    bound.device_tensor = device_tensor
    bound.cpu_copy = cpu_copy
    bound.copy_may_be_stale = is_already_on_mps  # A write through `.data` doesn't change the tensor's version.
    return bound


def _cached_download(tensor: Tensor) -> Tensor:
    """Return the values of `tensor` on the CPU. Download them again only if its version has changed."""
    version = _upstream.version(tensor)
    if tensor not in _downloads or _downloads[tensor].version != version:
        (values,) = move([tensor.detach()], CPU)
        _downloads[tensor] = _Download(version, values)
    return _downloads[tensor].values
