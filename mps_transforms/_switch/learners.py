"""Hooks on what a learner builds: losses and estimators whose settings come from NumPy, and `TanhNormal`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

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
from .._hook import Hook, overriding
from .._transfer.devices import CPU, device_of, is_mps
from .._transfer.tensors import NARROW, move, narrow
from .._transfer.trees import tensors_in, uploaded
from .log import log

# Building a `TanhNormal` on `mps` with no wait. It checks its bounds each time, so they answer from the CPU.


_ARGUMENTS = ("loc", "scale", "upscale", "low", "high", "event_dims", "tanh_loc", "safe_tanh")
_seen = WeakTensorKeyDictionary()  # For a bound on the device: its version when it came down, and its values.


class _Bound(Tensor):
    """A bound on the device, whose comparisons are those of `known`, on the CPU."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.
    plain: Tensor
    known: Tensor
    is_the_users: bool

    def __gt__(self, other: Any) -> Tensor:
        return self.known > other.known

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        """Whether to stretch. Stretching to ±1 changes nothing, and a write through `.data` would leave no trace."""
        return torch.tensor(True) if self.is_the_users else self.known != other


def build_without_waiting(stock: Callable[..., None], distribution: Any, *args: Any, **kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not getattr(args[0] if args else kwargs.get("loc"), "is_mps", False):
        return stock(distribution, *args, **kwargs)
    options: dict[str, Any] = {"low": -1.0, "high": 1.0, **dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}
    if not (_is_plain(options["low"]) and _is_plain(options["high"])):
        return stock(distribution, *args, **kwargs)
    low, high = (_bound(options[name], options["loc"].device) for name in ("low", "high"))
    stock(distribution, **options | {"low": low, "high": high})
    distribution.low, distribution.high = low.plain, high.plain


def _is_plain(bound: Any) -> bool:
    return isinstance(bound, int | float) or (type(bound) is Tensor and _upstream.version(bound) is not None)


def _bound(value: Any, device: torch.device) -> _Bound:
    if is_the_users := getattr(value, "is_mps", False):
        if _seen.get(value, [None])[0] != (version := _upstream.version(value)):
            _seen[value] = version, move([value.detach()], CPU)[0]
        plain, known = value, _seen[value][1]
    else:
        known = torch.as_tensor(value, device=CPU)
        plain = move([known], device)[0]
    bound = plain.as_subclass(_Bound)
    bound.plain, bound.known, bound.is_the_users = plain, known, is_the_users
    return bound


# Hooks that give a `Trainer`'s loss module its data. TorchRL leaves that on the storage's device (pytorch/rl#4366).


def _trainer_hooks() -> Iterator[Hook]:
    yield Hook(Trainer, "optim_steps", _optimise)
    yield Hook(Trainer, "_process_optim_batch_hook", _sample)
    yield Hook(Trainer, "_pre_steps_log_hook", _log)


def _optimise(stock: Callable[..., Any], trainer: Trainer, batch: Any, **kwargs: Any) -> Any:
    return stock(trainer, _for_the_loss(trainer, batch), **kwargs)


def _sample(stock: Callable[..., Any], trainer: Trainer, batch: Any) -> Any:
    return _for_the_loss(trainer, stock(trainer, batch))


def _log(stock: Callable[..., Any], trainer: Trainer, batch: Any) -> Any:
    """The metrics combine the env's entries with the trajectory ids, which a collector leaves on the CPU."""
    return stock(trainer, _for_the_loss(trainer, batch) if any(each.is_mps for each in tensors_in(batch)) else batch)


def _for_the_loss(trainer: Trainer, data: Any) -> Any:
    device = device_of(trainer.loss_module)
    if device is None or not is_mps(device) or all(tensor.is_mps for tensor in tensors_in(data)):
        return data
    log.note("trainer", trainer, Reason.LOSS)
    return uploaded(data, device)


def hooks() -> Iterator[Hook]:
    for root in (LossModule, ValueEstimatorBase):
        yield from (Hook(cls, "__init__", _construct) for cls in overriding(root, "__init__"))
        yield Hook(root, "_apply", _move)
    for name in ("forward", "value_estimate"):
        yield from (Hook(cls, name, _estimate) for cls in overriding(ValueEstimatorBase, name))
    yield Hook(TanhNormal, "__init__", build_without_waiting)
    yield from _trainer_hooks()


def _construct(stock: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    if any(map(_is_on_mps, (*args, *kwargs.values()))):
        return stock(module, *_plain(args), **_plain(kwargs))
    return stock(module, *args, **kwargs)


def _move(stock: Callable[..., Any], module: nn.Module, convert: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and convert(torch.empty(0)).is_mps:
        _narrow_settings(module)
    return stock(module, convert, *args, **kwargs)


def _estimate(stock: Callable[..., Any], estimator: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """With no network, only its data says where an estimator computes."""
    is_wide = any(each.dtype in NARROW for each in estimator.buffers(recurse=False))
    if is_wide and any(each.is_mps for each in tensors_in([args, kwargs])):
        _narrow_settings(estimator)
    return stock(estimator, *args, **kwargs)


def _narrow_settings(module: nn.Module) -> None:
    vars(module).update({name: _plain(value) for name, value in vars(module).items() if isinstance(value, np.generic)})
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.dtype in NARROW:
            setattr(module, name, narrow(buffer))
    for weight in module.parameters(recurse=False):
        weight.data = narrow(weight.data)


def _is_on_mps(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_on_mps, value))
    return is_mps(device_of(value) if isinstance(value, nn.Module) else getattr(value, "device", value))


def _plain(value: Any) -> Any:
    """`value` with Python's floats for NumPy's, which PyTorch takes for float64."""
    if type(value) is dict:
        return {name: _plain(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype == np.float64:
        return value.astype(np.float32) if value.ndim else value.item()
    return value
