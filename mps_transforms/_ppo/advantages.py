"""What PPO computes from a batch's rewards: the advantages, the critic's targets and the scale of those targets.

`agent.py` uses these classes. The advantages are those of TorchRL's generalised advantage estimation (`GAE`), but the
code is written for few *waits*, which are GPU synchronisations. The last dimension of a batch is time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.modules import RunningValueNorm

from .. import SafeDeviceCast
from .settings import Settings

_MAX_CRITIC_INPUT = 2**24  # Elements in one call of the critic. A whole batch of images would be large as float32.
_MIN_ADVANTAGE_STD = 1e-4
_NEGLIGIBLE_WEIGHT = 1e-9  # A term with less weight than this makes no difference to a float32 sum.


class AdvantageEstimator:
    """GAE for one batch. The constructor waits once, and `estimate` never waits.

    GAE needs the value of each frame's next state. Usually that state is the observation of the following frame.
    The exception is a *cut* frame, after which a time limit or the end of the batch interrupts the episode.
    So the critic is given the observations of all frames, followed by the next observations of only the cut frames.
    """

    def __init__(self, batch: TensorDictBase, in_keys: Sequence[NestedKey], settings: Settings) -> None:
        decay = settings.gamma * settings.gae_lambda
        # The number of steps after which a TD error no longer affects an advantage.
        self._horizon = math.log(_NEGLIGIBLE_WEIGHT, decay) if 0 < decay < 1 else math.inf

        flags = SafeDeviceCast("cpu")(batch["next"].select("done", "terminated"))
        done = flags["done"].squeeze(-1)
        terminated = flags["terminated"].squeeze(-1)
        steps = done.shape[-1]
        is_last_step = torch.arange(steps) == steps - 1
        ends_sequence = done | is_last_step
        cut_rows = (ends_sequence & ~terminated).flatten().nonzero().flatten()

        # For each frame, the index of the frame's next state among the critic's inputs.
        frame_count = done.numel()
        next_rows = torch.arange(1, frame_count + 1)
        next_rows[cut_rows] = frame_count + torch.arange(len(cut_rows))

        # MPS keeps a compiled graph for each shape that it has met. Padding to a power of two keeps the shapes few.
        # A terminal frame points at the following row too, whose value is then multiplied by a discount of 0.
        # The padding always adds a row, so that row exists even for the very last frame.
        padding = 2 ** len(cut_rows).bit_length() - len(cut_rows)
        on_cpu = TensorDict(
            cut_rows=torch.cat([cut_rows, cut_rows.new_zeros(padding)]),
            next_rows=next_rows.view(done.shape),
            discount=settings.gamma * ~terminated,
            decay=decay * ~ends_sequence,
        )
        on_device = SafeDeviceCast(batch.device)(on_cpu)
        self._next_rows = on_device["next_rows"]
        self._discount = on_device["discount"]
        self._decay = on_device["decay"]
        self._critic_chunks = _critic_chunks(batch, in_keys, on_device["cut_rows"])
        self._rewards = batch["next", "reward"].squeeze(-1)

    @torch.no_grad()
    def estimate(self, critic: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        """Return the standardised advantages, of shape (frames,), and the critic's targets, of shape (frames, 1)."""
        all_values = torch.cat([critic(*observations) for observations in self._critic_chunks]).flatten()
        values = all_values[: self._rewards.numel()].view(self._rewards.shape)
        td_errors = self._rewards.addcmul(self._discount, all_values[self._next_rows]) - values
        advantages = _decayed_sums(td_errors, self._decay, self._horizon)

        std, mean = torch.std_mean(advantages)
        standardized = (advantages - mean) / std.clamp_min(_MIN_ADVANTAGE_STD)
        return standardized.flatten(), (advantages + values).reshape(-1, 1)


class ReturnScale:
    """The factor between the critic's output and a state's value: `value = output * scale()`.

    The critic's targets are GAE's estimates of the values, divided by this factor, so they have a similar size in every
    env. The factor is the standard deviation of the *running returns* of all frames so far. A frame's running return
    is the frame's reward, plus `gamma` times the running return of the previous frame in the episode.
    Stable-Baselines3's `VecNormalize` divides rewards by the same number.

    It would be simpler to standardise the critic's targets by their own mean and deviation. But with that scaling, PPO
    tends to need more frames to learn Gymnasium's Hopper-v5, which is the task of `benchmarks/hopper.py`.

    Attributes:
        statistics: The mean and variance of the running returns. A checkpoint saves these.
    """

    def __init__(self, gamma: float, device: torch.device) -> None:
        self.statistics = RunningValueNorm(device=device)
        self._gamma = gamma
        # For each env, `gamma` times its latest running return, or 0 if its episode has just ended.
        self._carried: Tensor | float = 0.0

    def scale(self) -> Tensor:
        return self.statistics.scale()

    def update(self, batch: TensorDictBase) -> None:
        """Add the running returns of `batch` to the statistics. Pass each batch once, in the order of collection."""
        rewards = batch["next", "reward"].squeeze(-1).clone()
        rewards[..., 0] += self._carried
        discount = self._gamma * ~batch["next", "done"].squeeze(-1)
        previous_discount = discount.roll(1, -1)
        previous_discount[..., 0].zero_()  # The first frame's reward already includes the previous batch.
        # A running return sums earlier rewards, whereas `_decayed_sums` sums later terms. So time is reversed for it.
        returns = _decayed_sums(rewards.flip(-1), previous_discount.flip(-1)).flip(-1)
        self._carried = discount[..., -1] * returns[..., -1]
        self.statistics.update(returns.reshape(-1, 1))


def _decayed_sums(terms: Tensor, decay: Tensor, horizon: float = math.inf) -> Tensor:
    """Return `sums`, where `sums[t] = terms[t] + decay[t] * sums[t + 1]` along the last dimension.

    `decay` must be 0 at the last step. The caller knows that terms over `horizon` steps ahead are negligible.
    """
    # This is a parallel scan. Each `sums[t]` covers `span` steps from t on, and each pass doubles `span`.
    # The 0 at the end of `decay` cancels what `roll` wraps around.
    sums = terms
    span = 1
    while span < min(terms.shape[-1], horizon):
        sums = sums.addcmul(decay, sums.roll(-span, -1))
        decay = decay * decay.roll(-span, -1)
        span *= 2
    return sums


def _critic_chunks(batch: TensorDictBase, in_keys: Sequence[NestedKey], cut_rows: Tensor) -> list[tuple[Tensor, ...]]:
    """Split the critic's input into chunks of a limited size. A chunk has a tensor for each of `in_keys`."""
    columns = []
    for key in in_keys:
        next_of_cut_frames = flat_entry(batch["next"], key)[cut_rows]
        columns.append(torch.cat([flat_entry(batch, key), next_of_cut_frames]))
    elements_per_row = sum(math.prod(column.shape[1:]) for column in columns)
    rows_per_chunk = max(1, _MAX_CRITIC_INPUT // elements_per_row)
    split_columns = [column.split(rows_per_chunk) for column in columns]
    return list(zip(*split_columns, strict=True))


def flat_entry(batch: TensorDictBase, key: NestedKey) -> Tensor:
    """Return `batch[key]` with a row for each frame."""
    return batch[key].flatten(0, batch.ndim - 1)
