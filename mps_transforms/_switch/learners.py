"""Hooks on what a learner builds: losses and estimators whose settings come from NumPy, and `TanhNormal`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrl.modules import TanhNormal
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from .._hook import Hook, overriding
from .._transfer.devices import device_of, is_mps
from .._transfer.pytrees import tensors_in
from .._transfer.tensors import NARROW, narrow
from .bounds import build_without_waiting


def hooks() -> Iterator[Hook]:
    for root in (LossModule, ValueEstimatorBase):
        yield from (Hook(cls, "__init__", _construct) for cls in overriding(root, "__init__"))
        yield Hook(root, "_apply", _move)
    for name in ("forward", "value_estimate"):
        yield from (Hook(cls, name, _estimate) for cls in overriding(ValueEstimatorBase, name))
    yield Hook(TanhNormal, "__init__", build_without_waiting)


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
