"""The Gymnasium spaces that TorchRL misreads, and wrappers that mend them. Importing this imports Gymnasium."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from .._transfer.paths import Path, check_depth

_ADDED_HERE = "_added_by_mps_transforms"


def readable_by_torchrl(env: gymnasium.Env) -> Any:
    """`env` in the wrappers that it needs for TorchRL to read it rightly."""
    if is_mixed_tuple(env.observation_space):
        env = _marked(wrappers.FlattenObservation(env))
    return counted_from_zero(env)


def without_our_wrappers(env: Any) -> Any:
    """`env` without the wrappers that this module has added."""
    while _ADDED_HERE in vars(env):
        env = env.env
    return env


def _marked(wrapper: gymnasium.Wrapper) -> gymnasium.Wrapper:
    vars(wrapper)[_ADDED_HERE] = True
    return wrapper


def counted_from_zero(env: Any) -> Any:
    """`env` with discrete spaces that start at 0. TorchRL takes that of every one."""
    actions, observations = env.action_space, env.observation_space
    offset = [leaf for space in (actions, observations) for _, leaf in leaves_of(space) if _has_a_start(leaf)]
    if offset and isinstance(env, gymnasium.vector.VectorEnv):
        raise ValueError(
            f"This vector env has the space {offset[0]}, and TorchRL counts every choice from 0. "
            "Write mps_ready(id_or_function, num_envs=n), which shifts it."
        )
    if offset:
        shift_action = functools.partial(_shifted, actions, 1)
        shift_observation = functools.partial(_shifted, observations, -1)
        env = _marked(wrappers.TransformAction(env, shift_action, _from_zero(actions)))
        env = _marked(wrappers.TransformObservation(env, shift_observation, _from_zero(observations)))
    return env


def refuse_misread_observations(env: Any) -> None:
    """Name what TorchRL would fail on later, or fill with zeros."""
    paths = [path for path, _ in leaves_of(env.observation_space)]
    for path in paths:
        for index in (index for index in range(1, len(path)) if path[index] == "state"):
            if not any(other[: index + 1] == (*path[:index], "observation") for other in paths):
                raise ValueError(
                    f"TorchRL renames the inner observation {path[: index + 1]} in its specs, and not in its data. "
                    "Give it another name, for example with gymnasium.wrappers.TransformObservation."
                )
    mode = getattr(env, "autoreset_mode", None)
    if mode == gymnasium.vector.AutoresetMode.SAME_STEP and isinstance(env.observation_space, spaces.Dict):
        raise ValueError(
            "With autoreset_mode='SameStep', TorchRL loses the last observation of an episode if it is a dict. "
            "Leave autoreset_mode out."
        )


def is_mixed_tuple(space: spaces.Space) -> bool:
    """TorchRL can't read a tuple of unlike spaces, such as Blackjack's. Flattened, it is one vector."""
    return isinstance(space, spaces.Tuple) and any(member != space[0] for member in space)


def leaves_of(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """The spaces in `space` that hold no others."""
    check_depth(path)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of(member, (*path, name))
    else:
        yield path, space


def _has_a_start(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and bool(np.any(space.start))


def _from_zero(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _from_zero(member)) for name, member in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_from_zero, space))
    if not _has_a_start(space):
        return space
    return type(space)(space.n if isinstance(space, spaces.Discrete) else space.nvec, dtype=space.dtype)


def _shifted(space: Any, sign: int, value: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _shifted(member, sign, value[name]) for name, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_shifted(member, sign, each) for member, each in zip(space, value, strict=True))
    if not _has_a_start(space):
        return value
    shifted = np.add(value, space.start) if sign > 0 else np.subtract(value, space.start)
    return shifted.item() if isinstance(space, spaces.Discrete) else shifted
