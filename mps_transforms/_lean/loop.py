"""The lean loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .columns import Columns
from .plan import Plan
from .steps import Step
from .values import Values, as_leaf

TRAJECTORY = ("collector", "traj_ids")


def run(
    plan: Plan,
    now: Values,
    steps: int,
    actor: Callable[[], Sequence[Step]],
    new_ids: Callable[[int], np.ndarray],
    columns: Columns,
) -> Values:
    """Put `steps` steps from `now` into `columns`, and return where the next step starts."""
    env = plan.env
    for _ in range(steps):
        for act in actor():
            now = act(now)
        outcome = env.step(now)
        columns.add(now, outcome)
        now = now | outcome
        del now["reward"]
        done = outcome["done"]
        if ended := int(np.count_nonzero(done)):
            fresh, ids, mask = env.reset(done), now.pop(TRAJECTORY, None), done.reshape(env.shape)
            now = now | fresh if ended == done.size else _merged(now, fresh, mask)
            if ids is not None:
                now[TRAJECTORY] = ids.copy()
                now[TRAJECTORY][mask] = new_ids(ended)
    return now


def id_source(lock: AbstractContextManager[Any], counter: Tensor) -> Callable[[int], np.ndarray]:
    """A function that takes so many trajectory ids from a collector's `counter`."""
    free = counter.numpy()

    def take(number: int) -> np.ndarray:
        with lock:
            free[()] = (first := int(free)) + number
        return np.arange(first, first + number)

    return take


def _merged(now: Values, fresh: Values, mask: np.ndarray) -> Values:
    """`now`, with `fresh` for the members in `mask`. What a reset lacks becomes 0 for them, as in TorchRL."""
    merged = dict(now)
    for key, value in now.items():
        rows = mask.reshape(-1, *[1] * (value.ndim - 1))
        if type(value) is np.ndarray:
            merged[key] = np.where(rows, fresh[key] if key in fresh else value.dtype.type(), value)
        elif isinstance(value, Tensor):
            merged[key] = torch.where(as_leaf(rows), fresh.get(key, 0), value)
    return merged
