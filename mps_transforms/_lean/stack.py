"""The transforms that the lean path knows, around a source, as `TransformedEnv` runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torchrl import envs
from torchrl.envs import Transform

from .. import _upstream
from .._transfer.tensors import NARROW
from .._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast
from .._transforms.norm import ObservationNorm
from .recording import Recorded
from .values import Unsupported, Values, is_unchanged, through_tensordicts

Stage = Callable[[Values, Values], Values]
"""From the input of a step or a reset, and its output so far, to that output after one more transform."""

_RECORDED = (
    *(envs.StepCounter, envs.RewardSum, envs.InitTracker, envs.DoubleToFloat, envs.DTypeCastTransform),
    *(envs.ObservationNorm, envs.VecNormV2, envs.RewardScaling, envs.RewardClipping, envs.ClipTransform),
    *(envs.SignTransform, envs.ToTensorImage, envs.GrayScale, envs.Resize),
)
"""These keep all their state in tensors."""

KNOWN = (*_RECORDED, ObservationNorm, SafeDeviceCast, KeyedDeviceCast)


class Source(Protocol):
    """One or several simulators. Whatever it returns has memory of its own."""

    shape: torch.Size

    def step(self, now: Values) -> Values:
        """The outcome of the action in `now`."""

    def reset(self, mask: Tensor) -> Values:
        """New episodes where `mask` holds. The other members' entries are what TorchRL's env would give."""


class Stack:
    """`source` under `transforms`."""

    def __init__(self, source: Source, transforms: Sequence[Transform], records: bool) -> None:
        for transform in transforms:
            _check(transform)
        self.shape, self._source, self._records = source.shape, source, records
        self._inverses = [inverse for each in reversed(transforms) if (inverse := self._inverse(each))]
        self._steps = [self._stage(each, resets=False) for each in transforms]
        self._resets = [self._stage(each, resets=True) for each in transforms]

    def step(self, now: Values) -> Values:
        for inverse in self._inverses:
            now = inverse(dict(now))
        outcome = self._source.step(now)
        for stage in self._steps:
            outcome = stage(now, outcome)
        return outcome

    def reset(self, mask: Tensor) -> Values:
        request, fresh = {"_reset": mask}, self._source.reset(mask)
        for stage in self._resets:
            fresh = stage(request, fresh)  # type: ignore[arg-type]
        return fresh

    def _stage(self, transform: Transform, resets: bool) -> Stage:
        if isinstance(transform, DeviceCast):
            return _narrowing(transform)
        if isinstance(transform, ObservationNorm):
            return _normalising(transform)
        return self._lean(_upstream.method_of(transform, "reset" if resets else "step"), transform)

    def _inverse(self, transform: Transform) -> Callable[[Values], Values] | None:
        if not isinstance(transform, DeviceCast):
            return self._lean(_upstream.method_of(transform, "inverse"), transform) if transform.in_keys_inv else None
        side = transform.crossing.simulator
        if side is None or not side.widens:
            return None
        return lambda now: now | {key: side.restore((key,), now[key], False) for key in side.dtypes if key in now}

    def _lean(self, method: Callable[..., Any], transform: Transform) -> Callable[..., Values]:
        function = through_tensordicts(method, self.shape)
        if not (self._records and _is_set_up(transform)):
            return function
        return Recorded(function, vars(transform), getattr(transform, "lock", None))


def _check(transform: Transform) -> None:
    name = type(transform).__name__
    if type(transform) not in KNOWN:
        raise Unsupported(f"the transform {name} isn't one that it knows")
    if not is_unchanged(transform):
        raise Unsupported(f"a method of the {name} has been replaced")
    if isinstance(transform, envs.VecNormV2) and not transform.stateful:
        raise Unsupported("the VecNormV2 keeps its statistics in the data")


def _is_set_up(transform: Transform) -> bool:
    """A first call that makes a transform's tensors isn't what later ones do."""
    return bool(getattr(transform, "initialized", True))


def _narrowing(cast: DeviceCast) -> Stage:
    narrow = cast.crossing.narrow

    def stage(given: Values, output: Values) -> Values:
        for key, value in output.items():
            if value.dtype in NARROW:
                output[key] = narrow(key, value)
        return output

    return stage


def _normalising(norm: ObservationNorm) -> Stage:
    pairs, normalise = list(zip(norm.in_keys, norm.out_keys, strict=True)), norm.normalise

    def stage(given: Values, output: Values) -> Values:
        for read, written in pairs:
            if read in output:  # A reset has no reward.
                output[written] = normalise(written, output[read])
        return output

    return stage
