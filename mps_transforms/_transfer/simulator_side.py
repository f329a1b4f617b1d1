"""What a crossing has to know about the env below it, read once from that env's specs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Stacked, TensorSpec
from torchrl.envs import Compose, EnvBase, GymLikeEnv, InitTracker, StepCounter, Transform, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .devices import CPU
from .layers import layers
from .paths import Path, key_of
from .tensors import NARROW, narrow
from .trees import KeySet, dtype_of, spec_keys, spec_leaves
from .users_code import is_stock, is_users, replaced_methods


def data_device_of(env: EnvBase) -> torch.device:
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
    """Which keys `env` takes as input, and in which devices, dtypes and bounds."""

    def __init__(self, env: TransformedEnv, reads_all: bool) -> None:
        self.device = env.device
        self.home = data_device_of(env)
        self.action_keys = set(spec_keys(env.full_action_spec))
        self.reset_keys = env.reset_keys
        inputs = dict(spec_leaves(env.full_state_spec)) | dict(spec_leaves(env.full_action_spec))
        inputs = {path: spec for path, spec in inputs.items() if _is_inexact(dtype_of(spec))}
        self.dtypes = {key_of(path): dtype_of(spec) for path, spec in inputs.items()}
        outputs = [leaf for spec in env.output_spec.values() for leaf in spec_leaves(spec)]
        self._output_dtypes = {key_of(path): dtype_of(spec) for path, spec in outputs if _is_inexact(dtype_of(spec))}
        self._bounds = {path: bounds for path, spec in inputs.items() if (bounds := _inexact_bounds(spec))}
        *wrappers, simulator = layers(env)
        transforms = [each for it in wrappers for each in it.transform.modules() if isinstance(each, Transform)]
        looks_back = not _is_a_library(simulator) or any(map(_looks_back, transforms))
        self.rereads = KeySet(None if looks_back else self.dtypes)  # The outputs that come back as inputs, and count.
        wide = [key for key, dtype in self._output_dtypes.items() if dtype in NARROW and key in self.rereads]
        self.widens = bool(wide) or any(dtype in NARROW for dtype in self.dtypes.values())
        self.reads = KeySet(None if reads_all else _keys_read(env, simulator, transforms))
        self.inputs = self.action_keys.union(spec_keys(simulator.full_action_spec, simulator.full_state_spec))
        self.flat_inputs = self.inputs if all(isinstance(key, str) for key in self.inputs) else None
        self.batch_dims = len(env.batch_size)
        counters = [transform for transform in env.transform.modules() if isinstance(transform, StepCounter)]
        self.counters: dict[NestedKey, TensorSpec] = {
            key: env.observation_spec[key]
            for counter in counters
            for key in counter.step_count_keys
            if key in env.observation_spec.keys(True)
        }
        # The outputs that are made anew at each step, and so need no copy.
        from_scalars = isinstance(simulator, GymLikeEnv) and not simulator.batch_size
        self.fresh = {*self.counters, *(simulator.done_keys if from_scalars else ())}

    def own(self, path: Path, tensor: Tensor) -> Tensor:
        """A copy of an action or of the simulator's state, which the simulator may edit where it lies."""
        return tensor.clone() if key_of(path) in self.inputs else tensor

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


def _is_a_library(simulator: EnvBase) -> bool:
    """Whether the simulator reads no more of its input than its specs declare."""
    return _upstream.wraps_a_library(type(simulator)) or isinstance(simulator, BatchedEnvBase)


def _looks_back(transform: Transform) -> bool:
    """Whether `transform` may read the numbers of the last step."""
    if isinstance(transform, Compose | StepCounter | InitTracker):
        return not is_stock(transform)
    return type(transform)._step is not Transform._step or not is_stock(transform)


def _keys_read(env: EnvBase, simulator: EnvBase, transforms: list[Transform]) -> list[NestedKey] | None:
    """The keys of its input that `env` may read, or `None` if code that doesn't declare them is given it all."""
    if not _is_a_library(simulator):
        return None
    keys = [*spec_keys(env.full_action_spec, env.full_state_spec), *env.reset_keys]
    for transform in transforms:
        readers = [getattr(type(transform), name) for name in ("_step", "_inv_call")]
        if any(map(is_users, readers)) or replaced_methods(transform):
            return None
        if not isinstance(transform, Compose):
            keys += [*(transform.in_keys_inv or ()), *(transform.out_keys_inv or ())]
            keys += transform.in_keys or () if readers[0] is not Transform._step else ()
    return keys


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
