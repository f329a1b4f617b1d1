"""`SimulatorSide`: what a cast has to know about the env below it, read once from that env's specs and transforms.

A *cast* is the transform that moves an env's data to the learner's device and *narrows* it (float64 to float32,
complex128 to complex64). Before each step, the cast's `Crossing` undoes both for the env's input. It asks this class
which keys the env reads, and in which dtypes. The *simulator* is the innermost env, under all transforms.
A *path* is a key as a tuple, with the index of any lazy stack that the entry lies in.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Stacked, TensorSpec
from torchrl.envs import Compose, EnvBase, GymLikeEnv, InitTracker, StepCounter, Transform, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .devices import CPU
from .layers import layers
from .paths import Path, key_of
from .tensors import WIDE_TO_NARROW, narrow
from .trees import KeySet, dtype_of, spec_keys, spec_leaves, tensor_leaves, with_leaves
from .users_code import is_stock, is_users, replaced_methods


class SimulatorSide:
    """Which keys `env` takes as input, and on which device, in which dtypes and within which bounds.

    Args:
        env: The simulator with the transforms that come before the cast.
        reads_all: Whether `keys_read` has every key, whatever `env` declares. A cast downloads `keys_read` each step.

    Attributes:
        device: The device that `env` reports, which may be `None`.
        data_device: The device that the tensors of `env` are really on.
        input_keys: The keys of actions and of the simulator's state. The simulator may edit these tensors in place.
        input_dtypes: The dtype of each floating-point or complex action or state.
        keys_read: The keys of a step's input that the simulator or a transform may read.
        reread_keys: The outputs whose values may be read again at the next step, and so must not lose digits.
        reads_wide_values: Whether any input or reread output is float64 or complex128.
        step_count_specs: The spec of each count that a `StepCounter` keeps.
        fresh_outputs: The outputs that are allocated anew at each step, and so need no copy.
    """

    def __init__(self, env: TransformedEnv, reads_all: bool) -> None:
        *wrappers, simulator = layers(env)
        transforms: list[Transform] = []
        for wrapper in wrappers:
            transforms += [module for module in wrapper.transform.modules() if isinstance(module, Transform)]

        self.device = env.device
        self.data_device = data_device_of(env)
        self.batch_dims = len(env.batch_size)
        self.reset_keys = env.reset_keys
        self.action_keys = set(spec_keys(env.full_action_spec))
        self.input_keys = self.action_keys.union(spec_keys(simulator.full_action_spec, simulator.full_state_spec))
        self._inputs_are_flat = all(isinstance(key, str) for key in self.input_keys)

        input_specs = _floating_leaves(env.full_state_spec, env.full_action_spec)
        output_specs = _floating_leaves(*env.output_spec.values())
        self.input_dtypes = {key_of(path): dtype_of(spec) for path, spec in input_specs.items()}
        self._output_dtypes = {key_of(path): dtype_of(spec) for path, spec in output_specs.items()}
        self._bounds = {path: _bounds_lost_in_float32(spec) for path, spec in input_specs.items()}

        self.keys_read = KeySet(None if reads_all else _keys_read(env, simulator, transforms))  # `None` means all.
        may_reread_any = not _reads_only_its_specs(simulator) or any(map(_may_read_last_step, transforms))
        self.reread_keys = KeySet(None if may_reread_any else self.input_dtypes.keys())
        reread_dtypes = [dtype for key, dtype in self._output_dtypes.items() if key in self.reread_keys]
        self.reads_wide_values = any(dtype in WIDE_TO_NARROW for dtype in (*self.input_dtypes.values(), *reread_dtypes))

        self.step_count_specs = _step_count_specs(env)
        self.fresh_outputs = set(self.step_count_specs)
        if isinstance(simulator, GymLikeEnv) and not simulator.batch_size:
            self.fresh_outputs.update(simulator.done_keys)  # TorchRL builds these flags from Python scalars.

    def copy_if_input(self, path: Path, tensor: Tensor) -> Tensor:
        """Clone an action or a state, so that an edit by the simulator doesn't reach the caller's data."""
        return tensor.clone() if key_of(path) in self.input_keys else tensor

    def with_copied_inputs(self, data: TensorDictBase) -> TensorDictBase:
        """Return `data` with its actions and state cloned. For speed, a plain tensordict may be changed in place."""
        if type(data) is TensorDict and self._inputs_are_flat:
            for name in self.input_keys:
                leaf = data.get(name, None)
                if type(leaf) is Tensor:
                    _upstream.replace_leaf(data, name, leaf.clone())
            return data
        leaves = {path: self.copy_if_input(path, leaf) for path, leaf in tensor_leaves(data).items()}
        return with_leaves(data, leaves, data.device)

    def restore(self, path: Path, tensor: Tensor, outputs_too: bool) -> Tensor:
        """Convert a floating-point input, or with `outputs_too` an output, to the dtype of its spec.

        A bound such as 0.1 rounds up in float32, so an action at the float32 bound lies outside the float64 spec.
        Such a value is clamped. A value that is outside the float32 bounds as well is left as the policy gave it.
        """
        key = key_of(path)
        dtype = self.input_dtypes.get(key)
        if dtype is None and outputs_too:
            dtype = self._output_dtypes.get(key)
        if dtype is None or dtype == tensor.dtype or not _is_floating(tensor.dtype):
            return tensor
        tensor = tensor.to(dtype)
        bounds = self._bounds.get(path)
        if bounds is None:
            return tensor
        trailing_shape = tensor.shape[tensor.ndim - bounds.low.ndim :]
        if trailing_shape != bounds.low.shape:
            return tensor
        within_rounded_bounds = (tensor >= bounds.rounded_low) & (tensor <= bounds.rounded_high)
        return torch.where(within_rounded_bounds, tensor.clamp(bounds.low, bounds.high), tensor)


def data_device_of(env: EnvBase) -> torch.device:
    """The device of an env's data. For an env that reports no device, that of its done flags, or else the CPU."""
    if env.device is not None:
        return env.device
    devices = (spec.device for _, spec in spec_leaves(env.full_done_spec) if spec.device is not None)
    return next(devices, CPU)


def is_partial(data: TensorDictBase, reset_keys: Iterable[NestedKey]) -> bool:
    """Whether the reset masks in `data` leave any sub-env running."""
    masks = (data.get(key, None) for key in reset_keys)
    return any(mask is not None and not mask.all() for mask in masks)


def _keys_read(env: EnvBase, simulator: EnvBase, transforms: list[Transform]) -> list[NestedKey] | None:
    """List the keys of its input that `env` may read, or return `None` if code that declares no keys gets the input."""
    if not _reads_only_its_specs(simulator):
        return None
    keys = [*spec_keys(env.full_action_spec, env.full_state_spec), *env.reset_keys]
    for transform in transforms:
        cls = type(transform)
        # `_step` and `_inv_call` are the methods that are given the input. The user's code may read any key there.
        if is_users(cls._step) or is_users(cls._inv_call) or replaced_methods(transform):
            return None
        if isinstance(transform, Compose):
            continue  # Its children are in `transforms` too.
        keys += transform.in_keys_inv or ()
        keys += transform.out_keys_inv or ()
        if cls._step is not Transform._step:  # The default `_step` reads only the step's output.
            keys += transform.in_keys or ()
    return keys


def _reads_only_its_specs(simulator: EnvBase) -> bool:
    """Whether `simulator` is an adapter, such as `GymEnv`, or a batched env. Both ignore keys that no spec declares."""
    return _upstream.wraps_a_library(type(simulator)) or isinstance(simulator, BatchedEnvBase)


def _may_read_last_step(transform: Transform) -> bool:
    """Whether `transform` may read floating-point outputs of the previous step, as `RewardSum` does."""
    if not is_stock(transform):  # The user has written or patched it, so it may read anything.
        return True
    if isinstance(transform, Compose | StepCounter | InitTracker):  # Their own code reads only counts and flags.
        return False
    return type(transform)._step is not Transform._step


def _step_count_specs(env: TransformedEnv) -> dict[NestedKey, TensorSpec]:
    """Find the spec of each `StepCounter`'s count. A count that a later transform removes or renames is left out."""
    specs = {}
    for transform in env.transform.modules():
        if isinstance(transform, StepCounter):
            for key in transform.step_count_keys:
                if key in env.observation_spec.keys(include_nested=True):
                    specs[key] = env.observation_spec[key]
    return specs


def _floating_leaves(*specs: TensorSpec | None) -> dict[Path, TensorSpec]:
    leaves: dict[Path, TensorSpec] = {}
    for spec in specs:
        leaves.update(spec_leaves(spec))
    return {path: leaf for path, leaf in leaves.items() if _is_floating(dtype_of(leaf))}


def _is_floating(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


class _Bounds(NamedTuple):
    """The bounds of a float64 spec, exact and after a round trip through float32. All four are float64."""

    low: Tensor
    high: Tensor
    rounded_low: Tensor
    rounded_high: Tensor


def _bounds_lost_in_float32(spec: TensorSpec) -> _Bounds | None:
    """Return the bounds of `spec` if it is a bounded float64 spec whose bounds float32 can't represent exactly."""
    is_lazy_stack = isinstance(spec, Stacked)
    parts = spec.unbind(spec.dim) if is_lazy_stack else [spec]
    has_fixed_shape = -1 not in spec.shape  # TorchRL marks a dimension whose size varies with -1.
    if dtype_of(spec) != torch.float64 or not has_fixed_shape or not all(isinstance(part, Bounded) for part in parts):
        return None
    if is_lazy_stack:
        low = torch.stack([part.space.low for part in parts], spec.dim)
        high = torch.stack([part.space.high for part in parts], spec.dim)
    else:
        low, high = spec.space.low, spec.space.high
    rounded_low, rounded_high = narrow(low).double(), narrow(high).double()
    if low.equal(rounded_low) and high.equal(rounded_high):
        return None
    return _Bounds(low, high, rounded_low, rounded_high)
