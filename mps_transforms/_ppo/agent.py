"""An actor, a critic, and PPO's update. A batch waits for the device twice, whatever the number of minibatches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from torchrl.envs import EnvBase
from torchrl.modules import MLP, RunningValueNorm

from .actions import actions_of
from .advantages import Advantages, rows_of
from .encoders import encoded, inputs_of
from .optimizer import FlatAdam
from .settings import Settings


class Frames(NamedTuple):
    """What the loss reads, with a row for each frame."""

    observations: Sequence[Tensor]
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor

    def split(self, rows: Tensor, size: int) -> list[Frames]:
        """These `rows`, in minibatches."""
        parts = zip(*(column[rows].split(size) for column in (*self[1:], *self.observations)), strict=True)
        return [Frames(each[4:], *each[:4]) for each in parts]


class Terms(NamedTuple):
    """What the loss is made of."""

    loss: Tensor
    entropy: Tensor
    value_loss: Tensor
    log_ratio: Tensor


class Agent:
    """The networks for `env`, on `device`."""

    def __init__(self, env: EnvBase, device: torch.device, settings: Settings) -> None:
        self.settings, self.actions = settings, actions_of(env.action_spec_unbatched, device)
        self.inputs, specs = list(inputs := inputs_of(env)), inputs.values()
        self.net = encoded(specs, lambda features: self.actions.network(features, settings)).to(device)
        self.critic = encoded(specs, lambda features: MLP(features, 1, num_cells=list(settings.hidden))).to(device)
        self.actor = self.actions.actor(self.net, self.inputs)
        self.returns = RunningValueNorm(device=device) if settings.is_wide else None
        self.optimizer = FlatAdam([*self.net.parameters(), *self.critic.parameters()], settings.lr)

    def learn(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        """Train on one batch, `progress` of the way through the run. The figures are those of the last epoch."""
        self.optimizer.set_rate(self.settings.lr * (1 + math.cos(math.pi * progress)) / 2)
        advantages, size = Advantages(batch, self.inputs, self.settings), min(self.settings.minibatch, batch.numel())
        for epoch in range(self.settings.epochs):
            if epoch == 0 or not self.settings.is_wide:
                frames = self.frames(batch, advantages)
            order = torch.randperm(batch.numel(), device=batch.device)[: batch.numel() // size * size]
            steps = list(map(self.step, frames.split(order, size)))
        return _summary(Terms(*map(torch.stack, zip(*steps, strict=True))), self.settings.clip)

    def frames(self, batch: TensorDictBase, advantages: Advantages | None = None) -> Frames:
        """`batch` as the loss reads it, with advantages by the current critic."""
        advantage, target = (advantages or Advantages(batch, self.inputs, self.settings)).estimate(self._value)
        if self.returns is not None:
            self.returns.update(target)
            target = self.returns.normalize(target)
        taken = self.actions.prepare(
            batch["action"].flatten(0, batch.ndim - 1), batch[self.actor.log_prob_keys[0]].flatten()
        )
        return Frames(rows_of(batch, self.inputs), *taken, advantage, target)

    def step(self, frames: Frames) -> Terms:
        """One update."""
        terms = self.terms(frames)
        self.optimizer.descend(terms.loss)
        return Terms(*map(Tensor.detach, terms))

    def terms(self, frames: Frames) -> Terms:
        """The values and gradients of TorchRL's `ClipPPOLoss`."""
        log_prob, entropy = self.actions.judge(self.net(*frames.observations), frames.action)
        log_ratio, advantage = log_prob - frames.log_prob, frames.advantage
        gain = (log_ratio.exp() * advantage).clamp(max=advantage.add(advantage.abs(), alpha=self.settings.clip))
        value_loss = smooth_l1_loss(self.critic(*frames.observations), frames.target, reduction="none").mean()
        return Terms(
            (value_loss - gain.mean()).sub(entropy, alpha=self.settings.entropy), entropy, value_loss, log_ratio
        )

    def _value(self, *observations: Tensor) -> Tensor:
        values = self.critic(*observations)
        return values if self.returns is None else self.returns.denormalize(values)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, nn.Module | FlatAdam]:
        parts: dict[str, nn.Module | FlatAdam] = {"actor": self.net, "critic": self.critic, "optimizer": self.optimizer}
        return parts if self.returns is None else parts | {"returns": self.returns}


def _summary(steps: Terms, clip: float) -> dict[str, float]:
    change = steps.log_ratio.exp() - 1
    figures = {
        "loss": steps.loss[-1],
        "kl": (change - steps.log_ratio).mean(),
        "clip_fraction": (change.abs() > clip).float().mean(),
        "entropy": steps.entropy.mean(),
        "value_loss": steps.value_loss.mean(),
    }
    return dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))
