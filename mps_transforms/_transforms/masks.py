"""Masks of legal actions. PettingZoo and OpenSpiel write them into their spec, of which a wrapper holds only a copy."""

from __future__ import annotations

from tensordict import NestedKey
from torchrl.data import TensorSpec
from torchrl.envs import ActionMask, EnvBase, TransformedEnv

from .._transfer.specs import copy_mask
from .stack import flatten


class Masks:
    """Keeps the action spec of `env` masked as its simulator's is, except where an `ActionMask` does that."""

    def __init__(self, env: EnvBase | None) -> None:
        self._pairs: dict[NestedKey, tuple[TensorSpec, TensorSpec]] = {}
        self._masked: set[NestedKey] = set()  # Any other mask is the user's own.
        for key, leaf in env.full_action_spec.items(True, True) if env is not None else ():
            if hasattr(leaf, "mask") and (writer := _writer(env, key)) is not env:
                source = dict(writer.full_action_spec.items(True, True)).get(key)
                if isinstance(source, type(leaf)) and source.shape == leaf.shape and source.space == leaf.space:
                    self._pairs[key] = source, leaf

    def follow(self) -> None:
        """Take the masks of this moment."""
        for key, (source, leaf) in self._pairs.items():
            if source.mask is not None or key in self._masked:
                self._masked.add(key)
                copy_mask(source, leaf)


def action_masks(env: EnvBase) -> list[ActionMask]:
    """The transforms of `env` that write a mask from its data into its spec."""
    stack = flatten(env.transform) if isinstance(env, TransformedEnv) else []
    return [transform for transform in stack if isinstance(transform, ActionMask)]


def simulator_draws(env: EnvBase) -> bool:
    """Whether random actions are left to a rule inside `env`. That rule wouldn't see what an `ActionMask` writes."""
    while isinstance(env, TransformedEnv) and not action_masks(env):
        env = env.base_env
        if type(env).rand_action is not TransformedEnv.rand_action:
            break
    return type(env).rand_action is not EnvBase.rand_action and not action_masks(env)


def _writer(env: EnvBase, key: NestedKey) -> EnvBase:
    """The layer of `env` whose spec has the current mask of `key`."""
    while isinstance(env, TransformedEnv) and not any(mask.in_keys[0] == key for mask in action_masks(env)):
        env = env.base_env
    return env
