"""The transforms that the lean path knows, around a source, as `TransformedEnv` runs them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torchrl import envs
from torchrl.envs import Transform

from .. import _upstream
from .._transfer.tensors import NARROW, NUMPY_DTYPES
from .._transfer.trees import path_of
from .._transfer.users_code import is_stock
from .._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast
from .._transforms.norm import OUTLIER, ObservationNorm
from .recording import Recordings
from .settings import Settings, while_unchanged
from .values import (
    Leaves,
    Unsupported,
    Values,
    as_leaf,
    as_value,
    leaves_of,
    on_values,
    tensordict_of,
    with_errstate,
)

Stage = Callable[[Values, Values], Values]
"""From the input of a step or a reset, and its output so far, to that output after one more transform."""

_RECORDED = (
    *(envs.StepCounter, envs.RewardSum, envs.InitTracker, envs.DoubleToFloat, envs.DTypeCastTransform),
    *(envs.ObservationNorm, envs.VecNormV2, envs.RewardScaling, envs.RewardClipping, envs.ClipTransform),
    *(envs.SignTransform, envs.ToTensorImage, envs.GrayScale, envs.Resize),
)
"""These keep all their state in tensors."""

_FLOATS = (torch.float32, torch.float64)
_NARROW = {NUMPY_DTYPES[wide]: NUMPY_DTYPES[narrow] for wide, narrow in NARROW.items()}

KNOWN = (*_RECORDED, ObservationNorm, SafeDeviceCast, KeyedDeviceCast)


class Source(Protocol):
    """One or several simulators. Whatever it returns has memory of its own."""

    shape: torch.Size

    def step(self, now: Values) -> Values:
        """The outcome of the action in `now`."""

    def reset(self, mask: np.ndarray) -> Values:
        """New episodes where `mask` holds. The other members' entries are what TorchRL's env would give."""


class Stack:
    """`source` under `transforms`."""

    def __init__(self, source: Source, transforms: Sequence[Transform], records: Recordings | None) -> None:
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

    def reset(self, mask: np.ndarray) -> Values:
        request, fresh = {"_reset": mask}, self._source.reset(mask)
        for stage in self._resets:
            fresh = stage(request, fresh)
        return fresh

    def _stage(self, transform: Transform, resets: bool) -> Stage:
        role = "reset" if resets else "step"
        if isinstance(transform, DeviceCast):
            return _narrowing(transform)
        if isinstance(transform, ObservationNorm):
            settings = Settings(transform, [transform.tally, transform.latest]).with_values_of(
                [transform.standard_normal]
            )
            return while_unchanged(settings, _normalising(transform, resets), on_values(self._method(transform, role)))
        return self._lean(transform, role)

    def _inverse(self, transform: Transform) -> Callable[[Values], Values] | None:
        if not isinstance(transform, DeviceCast):
            return self._lean(transform, "inverse") if transform.in_keys_inv else None
        side, exact = transform.crossing.simulator, transform.crossing.exact
        if side is None or not (wide := [key for key, dtype in side.dtypes.items() if dtype in NARROW]):
            return None

        def inverse(now: Values) -> Values:
            for key in now.keys() & wide:
                now[key] = as_value(side.restore(path_of(key), exact.widened(path_of(key), as_leaf(now[key])), False))
            return now

        return inverse

    def _method(self, transform: Transform, role: str) -> Callable[..., Leaves]:
        def function(*given: Leaves) -> Leaves:
            method = getattr(transform, _upstream.TRANSFORM_METHODS[role])
            return leaves_of(method(*(tensordict_of(leaves, self.shape) for leaves in given)))

        return function

    def _lean(self, transform: Transform, role: str) -> Callable[..., Values]:
        if self._records is None or not _is_set_up(transform):
            return on_values(self._method(transform, role))
        return self._records.of(self._method(transform, role), transform, role, getattr(transform, "lock", None))


def _check(transform: Transform) -> None:
    name = type(transform).__name__
    if type(transform) not in KNOWN:
        raise Unsupported(f"the transform {name} isn't one that it knows")
    if not is_stock(transform):
        raise Unsupported(f"a method of the {name} has been replaced")
    if isinstance(transform, envs.VecNormV2) and not transform.stateful:
        raise Unsupported("the VecNormV2 keeps its statistics in the data")


def _is_set_up(transform: Transform) -> bool:
    """A first call that makes a transform's tensors isn't what later ones do."""
    return bool(getattr(transform, "initialized", True))


def _narrowing(cast: DeviceCast) -> Stage:
    side = cast.crossing.simulator
    read_again = set() if side is None else set(side.dtypes)  # All the transforms that are known declare that.
    convert = with_errstate(np.ndarray.astype, all="ignore", over="raise")

    def stage(given: Values, output: Values) -> Values:
        for key, value in output.items():
            if value.dtype in _NARROW:
                if key in read_again:
                    resets = {"_reset": as_leaf(given["_reset"])} if "_reset" in given else None
                    cast.crossing.exact.keep(path_of(key), as_leaf(value.copy()), resets=resets)
                try:
                    output[key] = convert(value, _NARROW[value.dtype])
                except FloatingPointError:  # The cast has a warning for that.
                    output[key] = as_value(cast.crossing.narrow(key, as_leaf(value)))
        return output

    return stage


def _normalising(norm: ObservationNorm, resets: bool) -> Stage:
    pairs, quickly, note = list(zip(norm.in_keys, norm.out_keys, strict=True)), _in_numpy(norm), norm.note

    def stage(given: Values, output: Values) -> Values:
        for read, written in pairs:
            if read in output:  # A reset has no reward.
                raw = output[read]
                note(read, raw if read == written else copy.deepcopy(raw), given["_reset"] if resets else None)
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
