"""A block: the simulators of a batch that live in one process. This imports no PyTorch, so a helper stays small."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from . import stacking
from .info_values import InfoPath, read_number
from .spaces import without_our_wrappers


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
            stacking.stack(self._space, observations),
            _read(infos, info_paths),
            stacking.as_array(rewards, np.float64).reshape(len(rewards), -1),
            stacking.as_array(terminations, bool).ravel(),
            stacking.as_array(truncations, bool).ravel(),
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
        return Outcome(stacking.stack(self._space, observations), _read(infos, info_paths))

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
