"""`KeepRaw`: the transform behind `keep_raw=True`."""

from __future__ import annotations

from collections.abc import Sequence

from tensordict import NestedKey, TensorDictBase, unravel_key
from torchrl.data import Composite
from torchrl.envs import Transform

RAW = "raw"
"""The key under which the data has its values from before normalising."""


def raw_key(key: NestedKey) -> NestedKey:
    """Where the data has the value that `key` had before it was normalised."""
    return unravel_key((RAW, key))


class KeepRaw(Transform):
    """Copies what the next normaliser is about to read. The copy for the key `k` gets the key `("raw", k)`."""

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
            if key not in tensordict_reset:  # A reset has no reward, but its copy is an observation and must be there.
                tensordict_reset.set(copy_key, self.parent.full_reward_spec[key].zero())
        return self._call(tensordict_reset)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        output_spec = output_spec.clone() if output_spec.is_locked else output_spec
        observations = output_spec["full_observation_spec"]
        for key, copy_key in zip(self.in_keys, self.out_keys, strict=True):
            for specs in (observations, output_spec["full_reward_spec"]):
                if key in specs.keys(True):
                    observations[copy_key] = specs[key].clone()
        return output_spec
