"""`KeepRaw`, the transform that `mps_ready(..., keep_raw=True)` puts before each normaliser.

A *raw* value is one that hasn't been normalised. The env delivers it under `("raw", key)`, beside the normalised `key`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensordict import NestedKey, TensorDictBase, unravel_key
from torchrl.data import Composite
from torchrl.envs import Transform

RAW = "raw"


def raw_key(key: NestedKey) -> NestedKey:
    return unravel_key((RAW, key))


class KeepRaw(Transform):
    """Copies the input of the next normaliser into the group `"raw"`. Every copy is declared as an observation.

    Args:
        in_keys: The normaliser's `in_keys`, which are copied.
        normalised_keys: The normaliser's `out_keys`, after which the copies are named.
    """

    def __init__(self, in_keys: Sequence[NestedKey], normalised_keys: Sequence[NestedKey]) -> None:
        super().__init__(in_keys=list(in_keys), out_keys=[raw_key(key) for key in normalised_keys])

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        for key, copy_key in zip(self.in_keys, self.out_keys, strict=True):
            if key in next_tensordict:
                next_tensordict.set(copy_key, next_tensordict.get(key).clone())
        return next_tensordict

    forward = _call

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        for key, copy_key in zip(self.in_keys, self.out_keys, strict=True):
            # A reset gives no reward. The copy of a reward is an observation, which a reset must give, so it is zero.
            if key not in tensordict_reset:
                tensordict_reset.set(copy_key, self.parent.full_reward_spec[key].zero())
        return self._call(tensordict_reset)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        if output_spec.is_locked:  # A locked spec is the env's own. An unlocked spec is a copy already.
            output_spec = output_spec.clone()
        observation_spec = output_spec["full_observation_spec"]
        for key, copy_key in zip(self.in_keys, self.out_keys, strict=True):
            for specs in (observation_spec, output_spec["full_reward_spec"]):
                if key in specs.keys(include_nested=True):
                    observation_spec[copy_key] = specs[key].clone()
        return output_spec
