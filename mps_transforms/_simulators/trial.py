"""A short, seeded run of a new env, by which two processes can tell whether they build the same env.

This imports no PyTorch, because a helper process runs it too.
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
    """The actions of a trial. The generator of `space` is left as it is."""
    space = copy.deepcopy(space)
    space.seed(_SEED)
    return [space.sample() for _ in range(_STEPS)]


def run_trial(make: Callable[[], gymnasium.Env], actions: Sequence[Any]) -> list[Any]:
    """Make an env, play `actions` in it, and return its spaces and all that it gives, except `info`."""
    with seeded_global_generators(), contextlib.closing(make()) as env:
        time_limit = env.spec.max_episode_steps if env.spec else None
        record: list[Any] = [repr(env.observation_space), repr(env.action_space), time_limit]
        record.append(copy.deepcopy(env.reset(seed=_SEED)[0]))
        for action in actions:
            try:
                observation, reward, terminated, truncated, _ = env.step(copy.deepcopy(action))
            except Exception as error:  # A random action may be illegal. The same env refuses it in the same way.
                return [*record, type(error).__name__]
            record.append(copy.deepcopy((observation, reward, terminated, truncated)))
            if terminated or truncated:
                record.append(copy.deepcopy(env.reset()[0]))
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
    """Seed the global generators of Python, NumPy and PyTorch for the block, and restore them afterwards."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(_SEED)
        np.random.seed(_SEED)
        torch = sys.modules.get("torch")  # In a helper, PyTorch is there only if the env's own module imports it.
        if torch is not None:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(_SEED)
        yield
