"""Classifying what a transform does with one key: nothing, rewrite it in place, or read it.

`mps_ready` uses the answer to decide whether the transform belongs before or after that key's normaliser. A replay
buffer that normalises its samples uses it to find the transforms that it must repeat. *Stock* means a library's own
class, with no method replaced by the user.
"""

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
# These step their parent env themselves, and so run every earlier normaliser, whatever keys they declare.
_STEP_THE_ENV = (envs.FrameSkipTransform, envs.NoopResetEnv)


class KeyUse(Enum):
    NONE = auto()  # A stock transform that leaves the key's values alone, such as `StepCounter`.
    REWRITES = auto()  # A stock transform that only changes the key in place, such as `ClipTransform` or `CatFrames`.
    READS = auto()  # Any other transform, which may compute something else from the key.


def use_of(transform: Transform, key: NestedKey) -> KeyUse:
    """Return what `transform` does with `key`. A user's transform may read any key, whichever keys it declares."""
    if isinstance(transform, _ONLY_MOVE_DATA):
        return KeyUse.NONE
    if not is_stock(transform) or _wraps_a_function(transform) or isinstance(transform, _STEP_THE_ENV):
        return KeyUse.READS
    in_keys = list(transform.in_keys or ())
    out_keys = list(transform.out_keys or ())
    if not any(is_under(key, declared) for declared in in_keys + out_keys):  # A declared key may name a whole group.
        return KeyUse.NONE
    return KeyUse.REWRITES if in_keys == out_keys else KeyUse.READS


def _wraps_a_function(transform: Transform) -> bool:
    """Whether an attribute of `transform` is a function, which may be the user's."""
    links_to_the_env = (weakref.ref, EnvBase)  # Every transform in an env has these, and they are callable too.
    return any(callable(value) and not isinstance(value, links_to_the_env) for value in vars(transform).values())
