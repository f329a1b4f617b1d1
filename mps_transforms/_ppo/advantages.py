"""Generalised advantage estimation on the device, with no wait and with shapes that repeat from batch to batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from mps_transforms import SafeDeviceCast

from .settings import Settings

_AT_ONCE = 2**24  # Numbers that the critic is given in one call. As floats, a batch of images is large.


class Advantages:
    """Reads where the episodes of `batch` end, which is one wait. It can then estimate for any number of critics."""

    def __init__(self, batch: TensorDictBase, inputs: Sequence[NestedKey], settings: Settings) -> None:
        fading = settings.gamma * settings.gae_lambda
        self._horizon = math.log(1e-9, fading) if 0 < fading < 1 else math.inf  # Beyond it, float32 rounds all away.
        ends = SafeDeviceCast("cpu")(batch["next"].select("done", "terminated"))
        done, terminated = (ends[key].squeeze(-1) for key in ("done", "terminated"))
        last = torch.arange(done.shape[-1]) == done.shape[-1] - 1

        # The next state is the following frame's, except where a time limit or the batch's end cuts an episode.
        cuts = ((done | last) & ~terminated).flatten().nonzero().flatten()
        following = torch.arange(1, done.numel() + 1).index_put((cuts,), done.numel() + torch.arange(len(cuts)))
        padding = 2 ** len(cuts).bit_length() - len(cuts)  # MPS keeps a graph for each shape that it has met.
        layout = TensorDict(
            cuts=torch.cat([cuts, cuts.new_zeros(padding)]),
            following=following.view(done.shape),
            discount=settings.gamma * ~terminated,
            decay=fading * ~(done | last),
        )
        self._layout = SafeDeviceCast(batch.device)(layout)
        pairs = zip(rows_of(batch, inputs), rows_of(batch["next"], inputs), strict=True)
        states = [torch.cat([now, after[self._layout["cuts"]]]) for now, after in pairs]
        rows = max(1, _AT_ONCE // sum(each[0].numel() for each in states))
        self._states = list(zip(*(each.split(rows) for each in states), strict=True))
        self._rewards = batch["next", "reward"].squeeze(-1)

    @torch.no_grad()
    def estimate(self, critic: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        """For each frame, its standardised advantage, and as a column the critic's target."""
        layout, every_value = self._layout, torch.cat([critic(*each) for each in self._states]).flatten()
        values = every_value[: self._rewards.numel()].view(self._rewards.shape)
        advantages = self._rewards.addcmul(layout["discount"], every_value[layout["following"]]) - values
        decay, span = layout["decay"], 1
        while span < min(values.shape[-1], self._horizon):  # Each pass doubles the steps that are summed.
            advantages = advantages.addcmul(decay, advantages.roll(-span, -1))
            decay, span = decay * decay.roll(-span, -1), 2 * span
        std, mean = torch.std_mean(advantages)
        return ((advantages - mean) / std.clamp_min(1e-4)).flatten(), (advantages + values).reshape(-1, 1)


def rows_of(batch: TensorDictBase, keys: Sequence[NestedKey]) -> list[Tensor]:
    """The entries at `keys`, with a row for each frame."""
    return [batch[key].flatten(0, batch.ndim - 1) for key in keys]
