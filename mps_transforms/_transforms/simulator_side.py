"""What a cast has to know about the env below it, read once from that env's specs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Stacked, TensorSpec
from torchrl.envs import EnvBase, StepCounter

from .._transfer.devices import CPU
from .._transfer.tensors import NARROW, narrow
from .._transfer.trees import Path, dtype_of, key_of, spec_keys, spec_leaves


def home_of(env: EnvBase) -> torch.device:
    """The device of an env's data, also when the env reports none."""
    if env.device is not None:
        return env.device
    return next((spec.device for _, spec in spec_leaves(env.full_done_spec) if spec.device is not None), CPU)


def is_partial(data: TensorDictBase, reset_keys: Iterable[NestedKey]) -> bool:
    """Whether the reset masks in `data` leave any member running."""
    return any(mask is not None and not mask.all() for mask in (data.get(key, None) for key in reset_keys))


class _Bounds(NamedTuple):
    low: Tensor
    high: Tensor
    rounded_low: Tensor
    rounded_high: Tensor


class SimulatorSide:
    """The devices, dtypes and bounds in which `env` takes its input."""

    def __init__(self, env: EnvBase) -> None:
        self.device = env.device
        self.home = home_of(env)
        self.action_keys = set(spec_keys(env.full_action_spec))
        self.reset_keys = env.reset_keys
        inputs = dict(spec_leaves(env.full_state_spec)) | dict(spec_leaves(env.full_action_spec))
        inputs = {path: spec for path, spec in inputs.items() if _is_inexact(dtype_of(spec))}
        self.dtypes = {key_of(path): dtype_of(spec) for path, spec in inputs.items()}
        outputs = [leaf for spec in env.output_spec.values() for leaf in spec_leaves(spec)]
        self._output_dtypes = {key_of(path): dtype_of(spec) for path, spec in outputs if _is_inexact(dtype_of(spec))}
        self.widens = any(dtype in NARROW for dtype in self.dtypes.values())
        self._bounds = {path: bounds for path, spec in inputs.items() if (bounds := _inexact_bounds(spec))}
        self._batch_dims = len(env.batch_size)
        counters = [transform for transform in env.transform.modules() if isinstance(transform, StepCounter)]
        self._counters: dict[NestedKey, TensorSpec] = {
            key: env.observation_spec[key]
            for counter in counters
            for key in counter.step_count_keys
            if key in env.observation_spec.keys(True)
        }

    def restore(self, path: Path, tensor: Tensor, outputs_too: bool) -> Tensor:
        """An input in the simulator's dtype, and on a bound that only rounding took it past."""
        key = key_of(path)
        dtype = self.dtypes.get(key) or (outputs_too and self._output_dtypes.get(key)) or tensor.dtype
        if dtype == tensor.dtype or not _is_inexact(tensor.dtype):
            return tensor
        tensor = tensor.to(dtype)
        bounds = self._bounds.get(path)
        if bounds is None or tensor.shape[tensor.ndim - bounds.low.ndim :] != bounds.low.shape:
            return tensor
        rounded_in = (tensor >= bounds.rounded_low) & (tensor <= bounds.rounded_high)
        return torch.where(rounded_in, tensor.clamp(bounds.low, bounds.high), tensor)

    def start_counters(self, data: TensorDictBase) -> TensorDictBase:
        """Add the step counts that a reset lacks.

        `StepCounter` would make them from the outer env's spec, on the device, and read the download without waiting.
        """
        for key, spec in self._counters.items():
            if data.get(key, None) is None:
                data.set(key, spec.zero(data.shape[: data.ndim - self._batch_dims]))
        return data


def _is_inexact(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def _inexact_bounds(spec: TensorSpec) -> _Bounds | None:
    """The bounds of a float64 spec, if float32 can't hold them."""
    members = spec.unbind(spec.dim) if isinstance(spec, Stacked) else [spec]
    if dtype_of(spec) != torch.float64 or -1 in spec.shape or not all(isinstance(each, Bounded) for each in members):
        return None
    if isinstance(spec, Stacked):
        low, high = (torch.stack(ends, spec.dim) for ends in zip(*(each.space for each in members), strict=True))
    else:
        low, high = spec.space
    bounds = _Bounds(low, high, narrow(low).double(), narrow(high).double())
    return None if low.equal(bounds.rounded_low) and high.equal(bounds.rounded_high) else bounds
