"""Who draws legal random actions: the spec, with the mask that an `ActionMask` writes, or the simulator's own rule."""

from __future__ import annotations

from torchrl.envs import ActionMask, EnvBase, TransformedEnv

from .._transfer.layers import flatten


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
