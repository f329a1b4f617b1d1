"""Transforms around a source, as `TransformedEnv` runs them: replaced, recorded, or called as they are."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torchrl import envs
from torchrl.envs import Transform

from ... import _upstream
from ..._transfer.paths import path_of
from ..._transfer.tensors import NARROW, NUMPY_DTYPES
from ..._transfer.users_code import is_stock, is_users
from ..._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast
from ..._transforms.norm import OUTLIER, ObservationNorm
from ..._transforms.raw import KeepRaw
from .parts import Parts
from .settings import Settings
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
"""From the input of a step or a reset, and its output so far, to that output after one more transform."""

_RECORDED = (
    *(envs.StepCounter, envs.RewardSum, envs.InitTracker, envs.DoubleToFloat, envs.DTypeCastTransform),
    *(envs.ObservationNorm, envs.VecNormV2, envs.RewardScaling, envs.RewardClipping, envs.ClipTransform),
    *(envs.SignTransform, envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.CenterCrop, envs.Crop),
    *(envs.CatFrames, envs.CatTensors, envs.TensorDictPrimer, envs.FlattenObservation, envs.PermuteTransform),
    *(envs.RenameTransform, envs.ExcludeTransform, envs.SelectTransform, envs.UnsqueezeTransform, KeepRaw),
)
"""These keep all their state in tensors."""

_FLOATS = (torch.float32, torch.float64)
_NARROW = {NUMPY_DTYPES[wide]: NUMPY_DTYPES[narrow] for wide, narrow in NARROW.items()}

KNOWN = (*_RECORDED, ObservationNorm, SafeDeviceCast, KeyedDeviceCast)
_BASE = dict(vars(Transform))


class Source(Protocol):
    """One or several simulators. Whatever it returns has memory of its own."""

    shape: torch.Size
    takes_input: bool  # Whether code that is called as it is gets the input, and so may read or edit any of it.

    def step(self, now: Values, ahead: Values) -> Values:
        """The outcome of the action in `now`. A policy has written `ahead` under `"next"`."""

    def reset(self, mask: np.ndarray) -> Values:
        """New episodes where `mask` holds. The other members' entries are what TorchRL's env would give."""


class Stack:
    """`source` under `transforms`."""

    def __init__(
        self, source: Source, transforms: Sequence[Transform], parts: Parts, device: torch.device | None
    ) -> None:
        self.shape, self._source, self._parts, self._device = source.shape, source, parts, device
        self._unknown = [each for each in transforms if not _is_known(each)]
        for transform in transforms:
            _check(transform)
        readers = [each for each in self._unknown if _defines(each, "step") or each.in_keys_inv]
        self.takes_input = source.takes_input or bool(readers)
        self._inverses = [inverse for each in reversed(transforms) if (inverse := self._inverse(each))]
        self._steps = [self._stage(each, "step") for each in transforms]
        self._resets = [self._stage(each, "reset") for each in transforms]

    def step(self, now: Values, ahead: Values) -> Values:
        now = dict(now)
        for inverse in self._inverses:
            now = inverse(now)
        outcome = self._source.step(now, ahead)
        if ahead:
            outcome = ahead | outcome
        for stage in self._steps:
            outcome = stage(now, outcome)
        return outcome

    def reset(self, mask: np.ndarray) -> Values:
        request, fresh = {"_reset": mask.copy()}, self._source.reset(mask)
        for stage in self._resets:
            fresh = stage(request, fresh)
        return fresh

    def _stage(self, transform: Transform, role: str) -> Stage:
        if transform in self._unknown:
            return self._called(transform, role)
        if isinstance(transform, DeviceCast):
            return _narrowing(transform, self.takes_input, copies=bool(self._unknown))
        if isinstance(transform, ObservationNorm):
            settings = Settings(transform, [transform.stats.pending, transform.latest])
            quick, stock = _normalising(transform, role == "reset"), on_values(self._method(transform, role))
            return self._parts.replaced(settings.with_values_of([transform.standard_normal]), quick, stock)
        return self._lean(transform, role)

    def _inverse(self, transform: Transform) -> Callable[[Values], Values] | None:
        if not isinstance(transform, DeviceCast):
            make = self._called if transform in self._unknown else self._lean
            return make(transform, "inverse") if transform.in_keys_inv else None
        return _widening(transform, self.takes_input)

    def _method(self, transform: Transform, role: str) -> Callable[..., Leaves]:
        def function(*given: Leaves) -> Leaves:
            method = getattr(transform, _upstream.TRANSFORM_METHODS[role])
            return leaves_of(method(*(tensordict_of(leaves, self.shape) for leaves in given)))

        return function

    def _lean(self, transform: Transform, role: str) -> Callable[..., Values]:
        if not getattr(transform, "initialized", True):  # The call that makes its tensors isn't what later ones are.
            return on_values(self._method(transform, role))
        return self._parts.recorded(self._method(transform, role), transform, role)

    def _called(self, transform: Transform, role: str) -> Callable[..., Values]:
        """What the transform adds to the input, a later one may read. Most never look at that, and it stays empty."""
        name, shape, device = _upstream.TRANSFORM_METHODS[role], self.shape, self._device
        label = f"the transform {type(transform).__name__}"
        if role == "inverse":
            return self._parts.as_it_is(self._method(transform, role), label)
        given: list[Values] = [{}]

        def function(output: Leaves) -> Leaves:
            data = tensordict_of(to_leaves(given[0]), shape) if role == "reset" or _defines(transform, role) else None
            result = getattr(transform, name)(data, tensordict_of(output, shape, device))
            if data is not None:
                given[0].update(to_values(leaves_of(data)))
            return leaves_of(result)

        call = self._parts.as_it_is(function, label)

        def stage(now: Values, output: Values) -> Values:
            given[0] = now
            return call(output)

        return stage


def _is_known(transform: Transform) -> bool:
    is_stateless = isinstance(transform, envs.VecNormV2) and not transform.stateful
    return type(transform) in KNOWN and is_stock(transform) and not is_stateless


def _defines(transform: Transform, role: str) -> bool:
    """Whether `transform` has more than the base class does for `role`."""
    name = _upstream.TRANSFORM_METHODS.get(role, role)
    return (method := getattr(type(transform), name)) is not _BASE[name] or name in vars(transform) or is_users(method)


def _check(transform: Transform) -> None:
    if isinstance(transform, DeviceCast):
        is_plain = _is_known(transform)
    elif type(transform) is envs.TensorDictPrimer and is_stock(transform):
        is_plain = not transform.call_before_env_reset
    else:  # An inverse of its own may hold members still, or step the simulator.
        is_doubtful = _defines(transform, "inverse") or (transform.enable_inv_on_reset and transform.in_keys_inv)
        is_plain = _is_known(transform) or not (
            is_doubtful or any(_defines(transform, name) for name in _upstream.AROUND_STEPS)
        )
    if not is_plain:
        raise Unsupported(f"the transform {type(transform).__name__} acts before a step or a reset")


def _narrowing(cast: DeviceCast, is_all_read: bool, copies: bool) -> Stage:
    """With `copies`, a transform may have kept what it has given."""
    side = cast.crossing.simulator
    read_again = () if side is None else side.rereads if is_all_read else side.dtypes  # The known ones declare that.
    convert = with_errstate(np.ndarray.astype, all="ignore", over="raise")

    def stage(given: Values, output: Values) -> Values:
        for key, value in output.items():
            if type(value) is np.ndarray and value.dtype in _NARROW:
                if key in read_again:
                    resets = {"_reset": as_leaf(given["_reset"])} if "_reset" in given else None
                    cast.crossing.exact.keep(path_of(key), as_leaf(value.copy()), resets=resets)
                try:
                    output[key] = convert(value, _NARROW[value.dtype])
                except FloatingPointError:  # The cast has a warning for that.
                    output[key] = as_value(cast.crossing.narrow(key, as_leaf(value)))
            elif copies:
                output[key] = copied(value)
        return output

    return stage


def _widening(cast: DeviceCast, is_all_read: bool) -> Callable[[Values], Values] | None:
    side, exact = cast.crossing.simulator, cast.crossing.exact
    wide = set() if side is None else {key for key, dtype in side.dtypes.items() if dtype in NARROW}
    if side is None or not (wide or is_all_read):
        return None

    def inverse(now: Values) -> Values:
        for key in now if is_all_read else now.keys() & wide:
            if key in wide or exact.has(path_of(key)):
                now[key] = as_value(side.restore(path_of(key), exact.widened(path_of(key), as_leaf(now[key])), False))
            elif key in side.inputs:
                now[key] = copied(now[key])
        return now

    return inverse


def _normalising(norm: ObservationNorm, resets: bool) -> Stage:
    pairs, quickly, record = list(zip(norm.in_keys, norm.out_keys, strict=True)), _in_numpy(norm), norm.record

    def stage(given: Values, output: Values) -> Values:
        for read, written in pairs:
            if read in output:  # A reset has no reward.
                raw = output[read]
                record(read, raw if read == written else copy.deepcopy(raw), given["_reset"] if resets else None)
                result = quickly(raw)
                output[written] = as_value(norm.normalise(written, as_leaf(raw))) if result is None else result
        return output

    return stage


def _in_numpy(norm: ObservationNorm) -> Callable[[Any], np.ndarray | None]:
    """`norm`'s arithmetic, to the same bits. It gives `None` for what `norm` would convert, or warn of."""
    if not (norm.initialized and norm.loc.is_cpu and norm.loc.dtype == norm.scale.dtype in _FLOATS):
        return lambda value: None
    loc, scale, is_standard = as_value(norm.loc), as_value(norm.scale), bool(norm.standard_normal)

    def normalise(value: Any) -> np.ndarray | None:
        if type(value) is not np.ndarray or value.dtype != loc.dtype or not value.ndim:
            return None
        result = (value - loc) / scale if is_standard else value * scale + loc
        is_small = np.vdot(result, result) <= OUTLIER**2  # Quicker than the peak, and nearly always enough.
        return result if is_small or np.maximum.reduce(abs(result), None, initial=0) <= OUTLIER else None

    return normalise
