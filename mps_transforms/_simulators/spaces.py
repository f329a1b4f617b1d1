"""The Gymnasium spaces that TorchRL misreads. `mps_ready` corrects them with wrappers, or else refuses the env.

TorchRL assumes that a discrete space starts at 0, can't read a tuple of different spaces, and mishandles some dict
observations. A *leaf* is a space that isn't a `Dict` or a `Tuple`, and its *path* is the keys and indices that lead to
it. Importing this module imports Gymnasium.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from .._transfer.paths import Path, check_depth

_ADDED_HERE = "_added_by_mps_transforms"  # An attribute that marks the wrappers which this module adds.


def readable_by_torchrl(env: gymnasium.Env) -> Any:
    """Wrap `env` so that TorchRL reads its spaces correctly. An env that needs no wrapper is returned as it is."""
    if is_mixed_tuple(env.observation_space):
        env = _marked(wrappers.FlattenObservation(env))
    return counted_from_zero(env)


def without_our_wrappers(env: Any) -> Any:
    """Return `env` without the wrappers that this module has added."""
    while _ADDED_HERE in vars(env):
        env = env.env
    return env


def counted_from_zero(env: Any) -> Any:
    """Wrap `env` so that each of its discrete spaces starts at 0. A vector env with another start is refused."""
    action_space = env.action_space
    observation_space = env.observation_space
    leaves = [*_leaves_of(action_space), *_leaves_of(observation_space)]
    offset_leaves = [leaf for _, leaf in leaves if _has_nonzero_start(leaf)]
    if not offset_leaves:
        return env
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise ValueError(
            f"This vector env has the space {offset_leaves[0]}, and TorchRL counts every choice from 0. "
            "Write mps_ready(id_or_function, num_envs=n), which shifts it."
        )
    add_start = functools.partial(_shifted, action_space, +1)
    subtract_start = functools.partial(_shifted, observation_space, -1)
    env = _marked(wrappers.TransformAction(env, add_start, _from_zero(action_space)))
    return _marked(wrappers.TransformObservation(env, subtract_start, _from_zero(observation_space)))


def refuse_misread_observations(env: Any) -> None:
    """Refuse dict observations that TorchRL would fail on later, or silently fill with zeros."""
    # In its specs, TorchRL renames a key "state" to "observation" unless the same dict has that key already. In its
    # data, it does so only at the top level. So a nested "state" needs an "observation" beside it.
    paths = [path for path, _ in _leaves_of(env.observation_space)]
    for path in paths:
        for depth in range(1, len(path)):
            if path[depth] != "state":
                continue
            sibling = (*path[:depth], "observation")
            if not any(other[: len(sibling)] == sibling for other in paths):
                raise ValueError(
                    f"TorchRL renames the inner observation {path[: depth + 1]} in its specs, and not in its data. "
                    "Give it another name, for example with gymnasium.wrappers.TransformObservation."
                )
    mode = getattr(env, "autoreset_mode", None)
    if mode == gymnasium.vector.AutoresetMode.SAME_STEP and isinstance(env.observation_space, spaces.Dict):
        raise ValueError(
            "With autoreset_mode='SameStep', TorchRL loses the last observation of an episode if it is a dict. "
            "Leave autoreset_mode out."
        )


def is_mixed_tuple(space: spaces.Space) -> bool:
    """Whether `space` is a tuple of different spaces, such as Blackjack's. TorchRL can read it only if flattened."""
    return isinstance(space, spaces.Tuple) and any(subspace != space[0] for subspace in space)


def _leaves_of(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """Yield the path and the space of each leaf in `space`."""
    check_depth(path)
    if isinstance(space, spaces.Dict):
        for name, subspace in space.items():
            yield from _leaves_of(subspace, (*path, name))
    elif isinstance(space, spaces.Tuple):
        for index, subspace in enumerate(space):
            yield from _leaves_of(subspace, (*path, index))
    else:
        yield path, space


def _marked(wrapper: gymnasium.Wrapper) -> gymnasium.Wrapper:
    vars(wrapper)[_ADDED_HERE] = True
    return wrapper


def _has_nonzero_start(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and bool(np.any(space.start))


def _from_zero(space: Any) -> Any:
    """Return a space like `space`, in which each discrete leaf starts at 0."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _from_zero(subspace)) for name, subspace in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_from_zero(subspace) for subspace in space])
    if not _has_nonzero_start(space):
        return space
    choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return type(space)(choices, dtype=space.dtype)


def _shifted(space: Any, sign: int, value: Any) -> Any:
    """Add the `start` of each discrete leaf in `space` to its part of `value`, or subtract it if `sign` is -1."""
    if isinstance(space, spaces.Dict):
        return {name: _shifted(subspace, sign, value[name]) for name, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_shifted(subspace, sign, each) for subspace, each in zip(space, value, strict=True))
    if not _has_nonzero_start(space):
        return value
    shifted = np.add(value, space.start) if sign > 0 else np.subtract(value, space.start)
    return shifted.item() if isinstance(space, spaces.Discrete) else shifted
