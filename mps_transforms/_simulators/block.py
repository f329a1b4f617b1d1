"""A block: the simulators of a batch that live in one process. This imports no PyTorch, so a helper stays small."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from .info_values import InfoPath, read_number
from .spaces import without_our_wrappers

# The observations of several simulators as one value, with the simulator first. This imports no PyTorch.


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


class Outcome(NamedTuple):
    """The result of a step or a reset, with a row for each simulator. A reset has no rewards and no flags."""

    observations: Any
    info: np.ndarray | None  # A column for each named entry of `info`, if any is named.
    rewards: Any = None
    terminated: Any = None
    truncated: Any = None


class Block:
    """Steps `count` Gymnasium envs, which `make` makes, one after another."""

    def __init__(self, make: Callable[[], gymnasium.Env], count: int) -> None:
        self._envs = [make() for _ in range(count)]
        self._space = self._envs[0].observation_space
        self._latest: list[Any] = [None] * count  # Each env's last observation, reward and two flags.

    def step(self, actions: Sequence[Any], info_paths: Sequence[InfoPath]) -> Outcome:
        """Step each env. An env whose action is `None` stands still, and repeats its last outcome."""
        infos: list[Any] = [None] * len(self._envs)
        for index, action in enumerate(actions):
            if action is not None:
                observation, reward, terminated, truncated, infos[index] = self._envs[index].step(action)
                self._latest[index] = observation, 0.0 if reward is None else reward, terminated, truncated
        observations, rewards, terminations, truncations = zip(*self._latest, strict=True)
        return Outcome(
            stack(self._space, observations),
            _read(infos, info_paths),
            as_array(rewards, np.float64).reshape(len(rewards), -1),
            as_array(terminations, bool).ravel(),
            as_array(truncations, bool).ravel(),
        )

    def reset(self, requests: Sequence[dict[str, Any] | None], info_paths: Sequence[InfoPath]) -> Outcome:
        """Reset each env with the arguments in its request. An env with no request repeats its last observation.

        If such an env has never been reset, it has no observation yet, and is reset too.
        """
        infos: list[Any] = [None] * len(self._envs)
        for index, arguments in enumerate(requests):
            if arguments is not None or self._latest[index] is None:
                observation, infos[index] = self._envs[index].reset(**arguments or {})
                self._latest[index] = observation, 0.0, False, False
        observations = [latest[0] for latest in self._latest]
        return Outcome(stack(self._space, observations), _read(infos, info_paths))

    def map(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Call `function` with each env and its arguments.

        The results are copied. They would be copies if they came from a helper, and a batch must behave the same
        in any number of processes.
        """
        results = []
        for env, its_arguments in zip(self._envs, arguments, strict=True):
            result = function(without_our_wrappers(env), *its_arguments)
            if isinstance(result, gymnasium.Env):
                raise TypeError(
                    "The function given to map_simulators returns the simulator, which can't leave its process. "
                    "Read or edit the simulator inside the function, and return plain data."
                )
            results.append(copy.deepcopy(result))
        return results

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _read(infos: Sequence[Any], paths: Sequence[InfoPath]) -> np.ndarray | None:
    if not paths:
        return None
    return np.array([[read_number(info, path) for path in paths] for info in infos], np.float32)
