"""The lean loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.envs import EnvBase

from .._acting.acting_env import ActingEnv
from .._transfer.trees import path_of
from .columns import Columns
from .stack import Source
from .steps import Step
from .values import Values, as_leaf, leaves_of, tensordict_of, to_leaves, to_values

TRAJECTORY = ("collector", "traj_ids")


def run(
    env: ActingEnv,
    source: Source,
    now: Values,
    steps: int,
    act: Step,
    new_ids: Callable[[int], np.ndarray],
    columns: Columns,
) -> Values:
    """Put `steps` steps from `now` into `columns`, and return where the next step starts. `source` stands for `env`."""
    rewards, flags, plain = env.reward_keys, [key for key in env.done_keys if key != "done"], set[NestedKey]()
    around_steps = env.around_steps
    for _ in range(steps):
        now = act(now)
        if not now.keys() <= plain:
            plain.update(key for key in now if not steers_the_env(key))
        if now.keys() <= plain:
            with around_steps:
                columns.add(now, outcome := source.step(now))
            now = now | outcome
            for key in rewards:
                del now[key]
            done = outcome["done"]
            if ended := np.count_nonzero(done):
                with around_steps:
                    fresh = source.reset(done)
                now = now | fresh if ended == done.size else _merged(now, fresh, done.reshape(source.shape))
        else:
            given, outcome, following = _stock_step(env, now)
            columns.add(given, outcome)
            now = following | {key: value for key, value in now.items() if key == TRAJECTORY}
        ends = outcome["done"]
        for key in flags:  # A truncation may leave `done` alone. That starts a trajectory, but no episode.
            ends = ends | outcome[key]
        if (ended := np.count_nonzero(ends)) and TRAJECTORY in now:
            now[TRAJECTORY] = now[TRAJECTORY].copy()
            now[TRAJECTORY][ends.reshape(source.shape)] = new_ids(int(ended))
    return now


def steers_the_env(key: NestedKey) -> bool:
    """Whether TorchRL's env gives `key` a meaning in its input, as it does `"_step"` and all under `"next"`."""
    return path_of(key)[0] == "next" or path_of(key)[-1] in ("_step", "_reset")


def id_source(lock: AbstractContextManager[Any], counter: Tensor) -> Callable[[int], np.ndarray]:
    """A function that takes so many trajectory ids from a collector's `counter`."""
    free = counter.numpy()

    def take(number: int) -> np.ndarray:
        with lock:
            free[()] = (first := int(free)) + number
        return np.arange(first, first + number)

    return take


def _stock_step(env: EnvBase, now: Values) -> tuple[Values, Values, Values]:
    stepped, following = env.step_and_maybe_reset(tensordict_of(to_leaves(now), env.batch_size))
    given, outcome = stepped.exclude("next"), stepped.get("next")
    return to_values(leaves_of(given)), to_values(leaves_of(outcome)), to_values(leaves_of(following))


def _merged(now: Values, fresh: Values, mask: np.ndarray) -> Values:
    """`now`, with `fresh` for the members in `mask`. What a reset lacks becomes 0 for them, as in TorchRL."""
    merged = dict(now)
    for key, value in now.items():
        if key == TRAJECTORY or type(value) is torch.Size:
            continue
        if type(value) is np.ndarray:
            merged[key] = copy = value.copy()
            copy[mask] = fresh[key][mask] if key in fresh else 0
        elif isinstance(value, Tensor):
            merged[key] = torch.where(as_leaf(mask.reshape(-1, *[1] * (value.ndim - 1))), fresh.get(key, 0), value)
        elif isinstance(value, TensorDictBase) or not is_non_tensor(value):
            merged[key] = value.masked_fill(as_leaf(mask), 0)
    return merged
