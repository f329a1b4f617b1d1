"""The lean loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .plan import Plan
from .policy import Step
from .values import Values

TRAJECTORY = ("collector", "traj_ids")

Frame = tuple[Values, Values]


def run(
    plan: Plan, now: Values, steps: int, actor: Callable[[], Sequence[Step]], new_ids: Callable[[int], Tensor]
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
        if ended := int(done.numpy().sum()):
            fresh, ids = env.reset(done), now.pop(TRAJECTORY, None)
            now = now | fresh if ended == done.numel() else _merged(now, fresh, done.view(env.shape))
            if ids is not None:
                now[TRAJECTORY] = ids.masked_scatter(done.view(env.shape), new_ids(ended))
    return frames, now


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
            if into is None:
                batch.set((*prefix, key), torch.stack(column, len(shape)))
            elif type(place := into.get((*prefix, key), None)) is Tensor:
                torch.stack(column, len(shape), out=place)
            elif place is not None:
                batch.set((*prefix, key), torch.stack(column, len(shape)))
    return batch


def _merged(now: Values, fresh: Values, mask: Tensor) -> Values:
    """`now`, with `fresh` for the members in `mask`. What a reset lacks becomes 0 for them, as in TorchRL."""
    masks = [mask, *(mask.view(-1, *[1] * extra) for extra in range(1, max(v.ndim for v in now.values())))]
    return {
        key: torch.where(masks[value.ndim - 1], fresh[key], value)
        if key in fresh
        else value.masked_fill(masks[value.ndim - 1], 0)
        for key, value in now.items()
    }
