"""Generalised advantage estimation on the device, with no wait and with shapes that repeat from batch to batch."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from mps_transforms import SafeDeviceCast

GAMMA = 0.99
LAMBDA = 0.95

_HORIZON = math.log(1e-9, GAMMA * LAMBDA)  # In steps. What lies beyond is lost in float32's rounding.


class Advantages:
    """Reads where the episodes of `batch` end, which is one wait. It can then estimate for any number of critics."""

    def __init__(self, batch: TensorDictBase) -> None:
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
            discount=GAMMA * ~terminated,
            decay=GAMMA * LAMBDA * ~(done | last),
        )
        self._layout = SafeDeviceCast(batch.device)(layout)
        states, next_states = (batch[key].flatten(0, -2) for key in ("observation", ("next", "observation")))
        self._states = torch.cat([states, next_states[self._layout["cuts"]]])
        self._rewards = batch["next", "reward"].squeeze(-1)

    @torch.no_grad()
    def estimate(self, critic: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """For each frame, its standardised advantage, and as a column the critic's target."""
        layout, every_value = self._layout, critic(self._states).flatten()
        values = every_value[: self._rewards.numel()].view(self._rewards.shape)
        advantages = self._rewards.addcmul(layout["discount"], every_value[layout["following"]]) - values
        decay, span = layout["decay"], 1
        while span < min(values.shape[-1], _HORIZON):  # Each pass doubles the steps that are summed.
            advantages = advantages.addcmul(decay, advantages.roll(-span, -1))
            decay, span = decay * decay.roll(-span, -1), 2 * span
        std, mean = torch.std_mean(advantages)
        return ((advantages - mean) / std.clamp_min(1e-4)).flatten(), (advantages + values).reshape(-1, 1)
