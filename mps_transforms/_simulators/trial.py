"""A *trial*: a short, seeded run of a new Gymnasium env, which shows whether two processes build the same env.

Before a batch of envs is divided among child processes, the main process and one child each run a trial, and their
results are compared. This module imports no PyTorch, so that those children stay small.
"""

from __future__ import annotations

import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

_SEED = 0
_STEPS = 10


def draw_actions(space: gymnasium.Space) -> list[Any]:
    """Draw the actions for a trial, without advancing the random generator of `space`."""
    space = copy.deepcopy(space)
    space.seed(_SEED)
    return [space.sample() for _ in range(_STEPS)]


def run_trial(make: Callable[[], gymnasium.Env], actions: Sequence[Any]) -> list[Any]:
    """Make an env, play `actions` in it, and return a list of its spaces and all its outputs except `info`."""
    with seeded_global_generators(), contextlib.closing(make()) as env:
        time_limit = env.spec.max_episode_steps if env.spec else None
        record: list[Any] = [repr(env.observation_space), repr(env.action_space), time_limit]
        observation, _ = env.reset(seed=_SEED)
        record.append(copy.deepcopy(observation))  # An env may reuse its arrays.
        for action in actions:
            try:
                observation, reward, terminated, truncated, _ = env.step(copy.deepcopy(action))
            except Exception as error:  # A random action may be illegal. Equal envs then raise the same error.
                return [*record, type(error).__name__]
            record.append(copy.deepcopy((observation, reward, terminated, truncated)))
            if terminated or truncated:
                observation, _ = env.reset()
                record.append(copy.deepcopy(observation))
        return record


def trials_agree(first: list[Any], second: list[Any]) -> bool:
    """Whether two results of `run_trial` are equal. NaN counts as equal to NaN."""
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return False
    return True


@contextlib.contextmanager
def seeded_global_generators() -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch within the `with` block, and restore them afterwards."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(_SEED)
        np.random.seed(_SEED)
        torch = sys.modules.get("torch")  # A child process has PyTorch only if the env's own module imports it.
        if torch is not None:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(_SEED)
        yield
