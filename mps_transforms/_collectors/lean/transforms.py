"""`TransformedSource`: the equivalent of `TransformedEnv` for the lean path, which is the collector's fast loop.

A *source* steps and resets a simulator on *values*, which are flat dicts of NumPy arrays (*leaves* are such dicts of
tensors). A *known* transform is one of the types listed below, neither subclassed nor patched. Most known transforms
are *recorded*: they run once, and later steps only repeat their tensor operations. This package's `ObservationNorm` and
its device *cast* are replaced by NumPy code. In this loop the cast moves nothing, and only *narrows* float64 to
float32. Unknown transforms are called with tensordicts.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.envs import Transform

from ..._transfer.paths import path_of
from ..._transfer.tensors import NUMPY_DTYPES, WIDE_TO_NARROW
from ..._transfer.users_code import is_stock, is_users
from ..._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast
from ..._transforms.norm import OUTLIER, ObservationNorm
from ..._transforms.raw import KeepRaw
from .parts import Parts
from .settings import Settings
from .sources import Source
from .values import (
    Leaves,
    Unsupported,
    Values,
    as_leaf,
    as_value,
    copied,
    leaves_of,
    on_values,
    tensordict_of,
    to_leaves,
    to_values,
    with_errstate,
)

Stage = Callable[[Values, Values], Values]
"""A transform's `_step` or `_reset`, for values. From the inputs and the output so far, it gives the new output."""

Inverse = Callable[[Values], Values]
"""A transform's `_inv_call`, for values. It takes a step's inputs, and gives the inputs for the env below."""

_RECORDED_TYPES = (
    *(envs.StepCounter, envs.RewardSum, envs.InitTracker, envs.DoubleToFloat, envs.DTypeCastTransform),
    *(envs.ObservationNorm, envs.VecNormV2, envs.RewardScaling, envs.RewardClipping, envs.ClipTransform),
    *(envs.SignTransform, envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.CenterCrop, envs.Crop),
    *(envs.CatFrames, envs.CatTensors, envs.TensorDictPrimer, envs.FlattenObservation, envs.PermuteTransform),
    *(envs.RenameTransform, envs.ExcludeTransform, envs.SelectTransform, envs.UnsqueezeTransform, KeepRaw),
)
"""These keep all their state in tensors, so their tensor operations are all that they do."""

_KNOWN_TYPES = (*_RECORDED_TYPES, ObservationNorm, SafeDeviceCast, KeyedDeviceCast)
_BASE_METHODS = dict(vars(Transform))  # This is a copy, so a later patch of `Transform` counts as an override.
_NARROW_DTYPES = {NUMPY_DTYPES[wide]: NUMPY_DTYPES[narrow] for wide, narrow in WIDE_TO_NARROW.items()}


class TransformedSource:
    """A source that applies `transforms` to `source`. It raises `Unsupported` for a transform that needs a real env.

    `parts` wraps each transform's code as recorded, replaced or called. `device` is the simulator's.
    """

    def __init__(
        self, source: Source, transforms: Sequence[Transform], parts: Parts, device: torch.device | None
    ) -> None:
        for transform in transforms:
            if _needs_real_env(transform):
                raise Unsupported(f"the transform {type(transform).__name__} runs code before a step or a reset")
        self.shape = source.shape
        self._source = source
        self._parts = parts
        self._device = device
        self._unknown = [transform for transform in transforms if not _is_known(transform)]
        # Whether unknown code gets a step's inputs, and so may read or edit any of them.
        self.exposes_inputs = source.exposes_inputs or any(
            _overrides(transform, "_step") or transform.in_keys_inv for transform in self._unknown
        )
        inverses = [self._make_inverse(transform) for transform in reversed(transforms)]
        self._inverses = [inverse for inverse in inverses if inverse is not None]
        self._step_stages = [self._make_stage(transform, "_step") for transform in transforms]
        self._reset_stages = [self._make_stage(transform, "_reset") for transform in transforms]

    def step(self, inputs: Values, prefilled: Values) -> Values:
        """Return the entries for `"next"`. `prefilled` is what the policy has written there: recurrent state."""
        inputs = dict(inputs)  # The inverses edit the dict, and the caller stores the original in the batch.
        for inverse in self._inverses:
            inputs = inverse(inputs)
        output = self._source.step(inputs, prefilled)
        if prefilled:
            output = prefilled | output
        for stage in self._step_stages:
            output = stage(inputs, output)
        return output

    def reset(self, mask: np.ndarray) -> Values:
        """Reset the sub-envs in `mask`."""
        inputs = {"_reset": mask.copy()}
        output = self._source.reset(mask)
        for stage in self._reset_stages:
            output = stage(inputs, output)
        return output

    def _make_stage(self, transform: Transform, method: str) -> Stage:
        """Return the quickest equivalent of `method`, which is `"_step"` or `"_reset"`."""
        if transform in self._unknown:
            return self._unknown_stage(transform, method)
        if isinstance(transform, DeviceCast):
            return _cast_stage(transform, self.exposes_inputs, copies_all=bool(self._unknown))
        if isinstance(transform, ObservationNorm):
            # Use NumPy until the user edits the transform. `pending` and `latest` log each frame, so aren't edits.
            settings = Settings(transform, ignoring=[transform.stats.pending, transform.latest])
            settings.watch_contents([transform.standard_normal])
            in_numpy = _norm_stage(transform, is_reset=method == "_reset")
            return self._parts.replaced(settings, in_numpy, on_values(self._on_leaves(transform, method)))
        return self._recorded(transform, method)

    def _make_inverse(self, transform: Transform) -> Inverse | None:
        """Return the quickest equivalent of `_inv_call`, or `None` if that would do nothing."""
        if isinstance(transform, DeviceCast):
            return _cast_inverse(transform, self.exposes_inputs)
        if not transform.in_keys_inv:
            return None
        if transform in self._unknown:
            name = f"the transform {type(transform).__name__}"
            return self._parts.called(self._on_leaves(transform, "_inv_call"), name)
        return self._recorded(transform, "_inv_call")

    def _on_leaves(self, transform: Transform, method: str) -> Callable[..., Leaves]:
        """Wrap a method of `transform`, which takes and returns tensordicts, as a function of leaves."""

        def call(*arguments: Leaves) -> Leaves:
            tensordicts = [tensordict_of(leaves, self.shape) for leaves in arguments]
            return leaves_of(getattr(transform, method)(*tensordicts))

        return call

    def _recorded(self, transform: Transform, method: str) -> Callable[..., Values]:
        function = self._on_leaves(transform, method)
        # A transform that isn't initialised creates its tensors in its first call, which later calls mustn't repeat.
        if not getattr(transform, "initialized", True):
            return on_values(function)
        return self._parts.recorded(function, transform, method)

    def _unknown_stage(self, transform: Transform, method: str) -> Stage:
        """Return a stage that calls `method` with tensordicts."""
        # The inputs reach `call` through this variable, since an argument would be converted to leaves at every step.
        current_inputs: Values = {}

        def call(output: Leaves) -> Leaves:
            # The base class's `_step` ignores the inputs, so their tensordict needn't be built for it.
            needs_inputs = method == "_reset" or _overrides(transform, method)
            input_data = tensordict_of(to_leaves(current_inputs), self.shape) if needs_inputs else None
            result = getattr(transform, method)(input_data, tensordict_of(output, self.shape, self._device))
            if input_data is not None:  # A later transform may read what this one has added to the inputs.
                current_inputs.update(to_values(leaves_of(input_data)))
            return leaves_of(result)

        call_on_values = self._parts.called(call, f"the transform {type(transform).__name__}")

        def stage(inputs: Values, output: Values) -> Values:
            nonlocal current_inputs
            current_inputs = inputs
            return call_on_values(output)

        return stage


def _is_known(transform: Transform) -> bool:
    if isinstance(transform, envs.VecNormV2) and not transform.stateful:  # Its statistics travel in the data.
        return False
    return type(transform) in _KNOWN_TYPES and is_stock(transform)


def _overrides(transform: Transform, name: str) -> bool:
    """Whether the method `name` of `transform` is anything but TorchRL's default, from the class `Transform`."""
    method = getattr(type(transform), name)
    return method is not _BASE_METHODS[name] or name in vars(transform) or is_users(method)


def _needs_real_env(transform: Transform) -> bool:
    """Whether `transform` may do something before a step or a reset that only `TransformedEnv` would carry out."""
    if _is_known(transform):
        return type(transform) is envs.TensorDictPrimer and transform.call_before_env_reset
    if isinstance(transform, DeviceCast):  # It is subclassed or patched, so `_cast_inverse` can't stand in for it.
        return True
    # A custom `_inv_call` may exclude sub-envs from the step, or step the simulator itself. The other two methods run
    # before the simulator's reset, and between one step and the next.
    if any(_overrides(transform, name) for name in ("_inv_call", "_reset_env_preprocess", "_post_step_mdp_hooks")):
        return True
    return bool(transform.enable_inv_on_reset and transform.in_keys_inv)


# Some outputs come back as inputs of the next step, such as the state of a stateless env. So that rounding errors don't
# add up, `_cast_stage` saves their float64 values in `cast.crossing.originals`, and `_cast_inverse` restores them.
# `cast.crossing.simulator` describes the keys and dtypes that the env below the cast takes. It may be `None`.


def _cast_stage(cast: DeviceCast, exposes_inputs: bool, copies_all: bool) -> Stage:
    """Return a stage that narrows each float64 or complex128 output.

    With `copies_all` the other outputs are copied, because an unknown transform may keep its results and edit them.
    """
    simulator = cast.crossing.simulator
    reread_keys: Container[NestedKey] = ()
    if simulator is not None:
        # Save the outputs that the env may read again as inputs. Known code reads only the inputs in its specs.
        reread_keys = simulator.reread_keys if exposes_inputs else simulator.input_dtypes
    astype = with_errstate(np.ndarray.astype, all="ignore", over="raise")

    def stage(inputs: Values, output: Values) -> Values:
        for key, value in output.items():
            if type(value) is np.ndarray and value.dtype in _NARROW_DTYPES:
                if key in reread_keys:
                    reset_masks = {"_reset": as_leaf(inputs["_reset"])} if "_reset" in inputs else None
                    cast.crossing.originals.keep(path_of(key), as_leaf(value.copy()), resets=reset_masks)
                try:
                    output[key] = astype(value, _NARROW_DTYPES[value.dtype])
                except FloatingPointError:  # The value overflows float32. The cast's own code warns the user of that.
                    output[key] = as_value(cast.crossing.narrow(key, as_leaf(value)))
            elif copies_all:
                output[key] = copied(value)
        return output

    return stage


def _cast_inverse(cast: DeviceCast, exposes_inputs: bool) -> Inverse | None:
    """Return an inverse that widens the inputs which the env takes as float64, or `None` if there is nothing to do."""
    simulator = cast.crossing.simulator
    if simulator is None:
        return None
    originals = cast.crossing.originals
    wide_keys = {key for key, dtype in simulator.input_dtypes.items() if dtype in WIDE_TO_NARROW}
    if not wide_keys and not exposes_inputs:
        return None

    def inverse(inputs: Values) -> Values:
        keys = inputs if exposes_inputs else inputs.keys() & wide_keys
        for key in keys:
            path = path_of(key)
            if key in wide_keys or originals.has(path):
                tensor = originals.widened(path, as_leaf(inputs[key]))  # Unedited elements regain full precision.
                inputs[key] = as_value(simulator.restore(path, tensor, outputs_too=False))  # To the spec's dtype.
            elif key in simulator.input_keys:
                inputs[key] = copied(inputs[key])  # Unknown code may edit the input, which the batch mustn't show.
        return inputs

    return inverse


def _norm_stage(norm: ObservationNorm, is_reset: bool) -> Stage:
    """Return a stage that does what `norm` does: record each raw value for its statistics, and normalise it."""
    key_pairs = list(zip(norm.in_keys, norm.out_keys, strict=True))
    record = norm.record
    try_in_numpy = _numpy_normaliser(norm)

    def stage(inputs: Values, output: Values) -> Values:
        for in_key, out_key in key_pairs:
            if in_key not in output:  # For example, a reset has no reward.
                continue
            raw = output[in_key]
            # `norm` keeps the raw array. If that also stays in the output, later code could edit it, so it is copied.
            record(in_key, raw if in_key == out_key else copy.deepcopy(raw), inputs["_reset"] if is_reset else None)
            result = try_in_numpy(raw)
            output[out_key] = as_value(norm.normalise(out_key, as_leaf(raw))) if result is None else result
        return output

    return stage


def _numpy_normaliser(norm: ObservationNorm) -> Callable[[Any], np.ndarray | None]:
    """Return a function that normalises an array to the same bits as `norm`.

    The function gives `None` where `norm` has more to do: convert a dtype, or warn of a result beyond `OUTLIER`.
    """
    has_cpu_stats = norm.initialized and norm.loc.is_cpu
    if not has_cpu_stats or norm.loc.dtype != norm.scale.dtype or norm.loc.dtype not in (torch.float32, torch.float64):
        return lambda value: None
    loc, scale = as_value(norm.loc), as_value(norm.scale)  # These share memory with the tensors, and so see updates.
    is_standard = bool(norm.standard_normal)

    def normalise(value: Any) -> np.ndarray | None:
        if type(value) is not np.ndarray or value.dtype != loc.dtype or not value.ndim:
            return None
        result = (value - loc) / scale if is_standard else value * scale + loc
        # A small sum of squares rules out an outlier, and is quicker to compute than the largest element.
        if np.vdot(result, result) <= OUTLIER**2:
            return result
        largest = np.maximum.reduce(abs(result), axis=None, initial=0)
        return result if largest <= OUTLIER else None

    return normalise
