"""The observations of several simulators as one value, with the simulator first. This imports no PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def stack(space: spaces.Space, observations: Sequence[Any]) -> Any:
    """Copy `observations` into one array, or into one for each key of a dict. Text and tuples stay one for each env.

    Gymnasium's own `concatenate` is several times slower, and refuses a number in place of an array of one number.
    """
    if isinstance(space, _ARRAY_SPACES):
        return as_array(observations, space.dtype).reshape(len(observations), *space.shape or ())
    if isinstance(space, spaces.Dict):
        return {key: stack(part, [each[key] for each in observations]) for key, part in space.items()}
    return tuple(observations)


def as_array(values: Sequence[Any], dtype: Any) -> np.ndarray:
    """An array with a row for each of `values`, also if one of them is a number and another an array of one number."""
    try:
        return np.array(values, dtype)
    except ValueError:
        return np.array([np.ravel(value) for value in values], dtype)


def concatenate(space: spaces.Space, stacks: Sequence[Any]) -> Any:
    """Join several results of `stack` into one."""
    if isinstance(space, _ARRAY_SPACES):
        return np.concatenate(stacks)
    if isinstance(space, spaces.Dict):
        return {key: concatenate(part, [each[key] for each in stacks]) for key, part in space.items()}
    return tuple(itertools.chain(*stacks))


def row(space: spaces.Space, stacked: Any, index: int) -> Any:
    """The observation of the simulator at `index`, from a result of `stack`."""
    if isinstance(space, spaces.Dict):
        return {key: row(part, stacked[key], index) for key, part in space.items()}
    return stacked[index, ...] if isinstance(space, spaces.Box) else stacked[index]
