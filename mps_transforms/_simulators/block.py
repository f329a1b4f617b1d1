"""`Block`: the Gymnasium envs of a batch that live in one process, and functions that stack their observations.

`SimulatorBatch`, this package's vector env, has one block in the main process and one in each *helper*, which is a
child process. This module imports no PyTorch, so that a helper starts quickly and stays small.
"""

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

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Outcome(NamedTuple):
    """The result of a step or a reset, with a row for each env. A reset has only observations and info."""

    observations: Any
    info: np.ndarray | None  # A column for each of the requested `info_paths`, or `None` if there are none.
    rewards: Any = None
    terminated: Any = None
    truncated: Any = None


class Block:
    """Steps `count` Gymnasium envs, which `make` makes, one after another.

    The argument `info_paths` names the numbers to report from each env's `info`, such as `("episode", "r")`.
    """

    def __init__(self, make: Callable[[], gymnasium.Env], count: int) -> None:
        self._envs = [make() for _ in range(count)]
        self._space = self._envs[0].observation_space
        # Each env's last (observation, reward, terminated, truncated), or `None` before its first reset.
        self._latest: list[Any] = [None] * count

    def step(self, actions: Sequence[Any], info_paths: Sequence[InfoPath]) -> Outcome:
        """Step each env. An env whose action is `None` stands still, and repeats its last outcome."""
        infos: list[Any] = [None] * len(self._envs)
        for index, action in enumerate(actions):
            if action is not None:
                observation, reward, terminated, truncated, infos[index] = self._envs[index].step(action)
                if reward is None:
                    reward = 0.0
                self._latest[index] = observation, reward, terminated, truncated
        observations, rewards, terminations, truncations = zip(*self._latest, strict=True)
        return Outcome(
            stack(self._space, observations),
            _read_infos(infos, info_paths),
            _as_array(rewards, np.float64).reshape(len(rewards), -1),
            _as_array(terminations, bool).ravel(),
            _as_array(truncations, bool).ravel(),
        )

    def reset(self, requests: Sequence[dict[str, Any] | None], info_paths: Sequence[InfoPath]) -> Outcome:
        """Reset each env with the keyword arguments in its request.

        An env whose request is `None` repeats its last observation. If it has no observation yet, it is reset too.
        """
        infos: list[Any] = [None] * len(self._envs)
        for index, arguments in enumerate(requests):
            if arguments is not None or self._latest[index] is None:
                observation, infos[index] = self._envs[index].reset(**(arguments or {}))
                self._latest[index] = observation, 0.0, False, False
        observations = [observation for observation, _, _, _ in self._latest]
        return Outcome(stack(self._space, observations), _read_infos(infos, info_paths))

    def map(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Call `function` with each env, as the user made it, and that env's arguments.

        The results are copied. They would be copies if they came from a helper, and a batch must behave the same
        in any number of processes.
        """
        results = []
        for env, env_arguments in zip(self._envs, arguments, strict=True):
            result = function(without_our_wrappers(env), *env_arguments)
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


def _read_infos(infos: Sequence[Any], paths: Sequence[InfoPath]) -> np.ndarray | None:
    """Make an array with a row for each env and a column for each path. An absent entry or `info` gives NaN."""
    if not paths:
        return None
    rows = []
    for info in infos:
        rows.append([read_number(info, path) for path in paths])
    return np.array(rows, np.float32)


def stack(space: spaces.Space, observations: Sequence[Any]) -> Any:
    """Copy `observations` into an array with a row for each env, or into a dict of such arrays.

    Observations of any other space, such as text or tuples, become a tuple with an item for each env. Gymnasium's own
    `concatenate` is several times slower, and refuses a scalar in place of an array with one element.
    """
    if isinstance(space, _ARRAY_SPACES):
        return _as_array(observations, space.dtype).reshape(len(observations), *(space.shape or ()))
    if isinstance(space, spaces.Dict):
        by_key = {}
        for key, subspace in space.items():
            by_key[key] = stack(subspace, [observation[key] for observation in observations])
        return by_key
    return tuple(observations)


def concatenate(space: spaces.Space, stacks: Sequence[Any]) -> Any:
    """Join several results of `stack` into one."""
    if isinstance(space, _ARRAY_SPACES):
        return np.concatenate(stacks)
    if isinstance(space, spaces.Dict):
        by_key = {}
        for key, subspace in space.items():
            by_key[key] = concatenate(subspace, [stacked[key] for stacked in stacks])
        return by_key
    return tuple(itertools.chain(*stacks))


def row(space: spaces.Space, stacked: Any, index: int) -> Any:
    """Take the observation of the env at `index` from a result of `stack`."""
    if isinstance(space, spaces.Dict):
        return {key: row(subspace, stacked[key], index) for key, subspace in space.items()}
    if isinstance(space, spaces.Box):
        return stacked[index, ...]  # The ellipsis gives an array even for the shape (), and not a NumPy scalar.
    return stacked[index]


def _as_array(values: Sequence[Any], dtype: Any) -> np.ndarray:
    """Make an array with a row for each of `values`, even if they mix scalars and arrays with one element."""
    try:
        return np.array(values, dtype)
    except ValueError:
        return np.array([np.ravel(value) for value in values], dtype)
