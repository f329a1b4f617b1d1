"""The lean loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .plan import Plan
from .steps import Step
from .values import Values, as_leaf, as_value, stack

TRAJECTORY = ("collector", "traj_ids")

Frame = tuple[Values, Values]


def run(
    plan: Plan, now: Values, steps: int, actor: Callable[[], Sequence[Step]], new_ids: Callable[[int], np.ndarray]
) -> tuple[list[Frame], Values]:
    """The frames of `steps` steps from `now`, and where the next step starts."""
    env, frames = plan.env, []
    for _ in range(steps):
        for act in actor():
            now = act(now)
        outcome = env.step(now)
        frames.append((now, outcome))
        now = now | outcome
        del now["reward"]
        done = outcome["done"]
        if ended := int(np.count_nonzero(done)):
            fresh, ids, mask = env.reset(done), now.pop(TRAJECTORY, None), done.reshape(env.shape)
            now = now | fresh if ended == done.size else _merged(now, fresh, mask)
            if ids is not None:
                now[TRAJECTORY] = ids.copy()
                now[TRAJECTORY][mask] = new_ids(ended)
    return frames, now


def id_source(lock: AbstractContextManager[Any], counter: Tensor) -> Callable[[int], np.ndarray]:
    """A function that takes so many trajectory ids from a collector's `counter`."""
    free = counter.numpy()

    def take(number: int) -> np.ndarray:
        with lock:
            free[()] = (first := int(free)) + number
        return np.arange(first, first + number)

    return take


def stacked(frames: list[Frame], shape: torch.Size, into: TensorDictBase | None) -> TensorDictBase:
    """`frames` as a batch, with time last. It fills the keys that `into` has, or makes its own."""
    nows, outcomes = zip(*frames, strict=True)
    if unforeseen := [key for key in nows[-1] if type(key) is tuple and key[0] == "next"]:
        raise RuntimeError(
            f"The policy has begun to write {unforeseen[0]!r}, which needs TorchRL's loop. Pass lean=False."
        )
    batch = TensorDict(batch_size=(*shape, len(frames))) if into is None else into
    for prefix, rows in (((), nows), (("next",), outcomes)):
        for key in rows[0].keys() & rows[-1].keys():
            column = [row[key] for row in rows]
            if into is not None and type(place := into.get((*prefix, key), None)) is Tensor:
                stack(column, len(shape), as_value(place))
            elif into is None or place is not None:
                batch.set((*prefix, key), as_leaf(stack(column, len(shape))))
    return batch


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
