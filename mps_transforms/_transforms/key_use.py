"""What a transform does with one key, which decides on which side of that key's normaliser it belongs."""

from __future__ import annotations

import weakref
from enum import Enum, auto

from tensordict import NestedKey
from torchrl import envs
from torchrl.envs import EnvBase, Transform

from .._transfer.paths import is_under
from .._transfer.users_code import is_stock
from .casts import DeviceCast

NORMALISERS = (envs.ObservationNorm, envs.VecNormV2, envs.VecNorm)

_ONLY_MOVE_DATA = (DeviceCast, envs.DeviceCastTransform, envs.DoubleToFloat)
_STEP_THE_ENV = (envs.FrameSkipTransform, envs.NoopResetEnv)  # They would step the env through a normaliser too.


class KeyUse(Enum):
    NONE = auto()  # A stock transform that leaves the key's values alone, such as `StepCounter`.
    REWRITES = auto()  # A stock transform that only changes the key in place, such as `ClipTransform` or `CatFrames`.
    READS = auto()  # Any other transform, which may compute something else from the key.


def use_of(transform: Transform, key: NestedKey) -> KeyUse:
    """What `transform` does with `key`. A user's transform may read any key, whichever keys it declares."""
    if isinstance(transform, _ONLY_MOVE_DATA):
        return KeyUse.NONE
    if not is_stock(transform) or _holds_a_function(transform) or isinstance(transform, _STEP_THE_ENV):
        return KeyUse.READS
    in_keys, out_keys = list(transform.in_keys or ()), list(transform.out_keys or ())
    if not any(is_under(key, each) for each in in_keys + out_keys):
        return KeyUse.NONE
    return KeyUse.REWRITES if in_keys == out_keys else KeyUse.READS


def _holds_a_function(transform: Transform) -> bool:
    """Whether `transform` calls the user's function, as one that wraps a plain function does."""
    links_to_the_env = (weakref.ref, EnvBase)
    return any(callable(value) and not isinstance(value, links_to_the_env) for value in vars(transform).values())
