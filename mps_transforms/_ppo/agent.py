"""An actor, a critic, and PPO's update. A batch waits for the device twice, whatever the number of minibatches."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from torchrl.envs import EnvBase
from torchrl.modules import MLP, RunningValueNorm

from .actions import actions_of
from .advantages import Advantages
from .optimizer import FlatAdam
from .settings import Settings

CLIP = 0.2
ENTROPY_WEIGHT = 1e-4


class Frames(NamedTuple):
    """What the loss reads, with a row for each frame."""

    observation: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor


class Terms(NamedTuple):
    """What the loss is made of."""

    loss: Tensor
    entropy: Tensor
    value_loss: Tensor
    log_ratio: Tensor


class Agent:
    """The networks for `env`, on `device`."""

    def __init__(self, env: EnvBase, device: torch.device, settings: Settings) -> None:
        features = env.observation_spec["observation"].shape[-1]
        self.settings, self.actions = settings, actions_of(env.action_spec_unbatched, device)
        self.net = self.actions.network(features, settings).to(device)
        self.critic = MLP(features, 1, num_cells=list(settings.hidden)).to(device)
        self.actor = self.actions.actor(self.net)
        self.returns = RunningValueNorm(device=device) if settings.is_wide else None
        self.optimizer = FlatAdam([*self.net.parameters(), *self.critic.parameters()], settings.lr)

    def learn(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        """Train on one batch, `progress` of the way through the run. The figures are those of the last epoch."""
        self.optimizer.set_rate(self.settings.lr * (1 + math.cos(math.pi * progress)) / 2)
        advantages, size = Advantages(batch), min(self.settings.minibatch, batch.numel())
        for epoch in range(self.settings.epochs):
            if epoch == 0 or not self.settings.is_wide:
                frames = self.frames(batch, advantages)
            order = torch.randperm(batch.numel(), device=batch.device)[: batch.numel() // size * size]
            minibatches = zip(*(column[order].split(size) for column in frames), strict=True)
            steps = [self.step(Frames(*minibatch)) for minibatch in minibatches]
        return _summary(Terms(*map(torch.stack, zip(*steps, strict=True))))

    def frames(self, batch: TensorDictBase, advantages: Advantages | None = None) -> Frames:
        """`batch` as the loss reads it, with advantages by the current critic."""
        advantage, target = (advantages or Advantages(batch)).estimate(self._value)
        if self.returns is not None:
            self.returns.update(target)
            target = self.returns.normalize(target)
        taken = self.actions.prepare(batch["action"].flatten(0, -2), batch[self.actor.log_prob_keys[0]].flatten())
        return Frames(batch["observation"].flatten(0, -2), *taken, advantage, target)

    def step(self, frames: Frames) -> Terms:
        """One update."""
        terms = self.terms(frames)
        self.optimizer.descend(terms.loss)
        return Terms(*map(Tensor.detach, terms))

    def terms(self, frames: Frames) -> Terms:
        """The values and gradients of TorchRL's `ClipPPOLoss`."""
        log_prob, entropy = self.actions.judge(self.net(frames.observation), frames.action)
        log_ratio, advantage = log_prob - frames.log_prob, frames.advantage
        gain = (log_ratio.exp() * advantage).clamp(max=advantage.add(advantage.abs(), alpha=CLIP))
        value_loss = smooth_l1_loss(self.critic(frames.observation), frames.target, reduction="none").mean()
        return Terms((value_loss - gain.mean()).sub(entropy, alpha=ENTROPY_WEIGHT), entropy, value_loss, log_ratio)

    def _value(self, observations: Tensor) -> Tensor:
        values = self.critic(observations)
        return values if self.returns is None else self.returns.denormalize(values)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, nn.Module | FlatAdam]:
        parts: dict[str, nn.Module | FlatAdam] = {"actor": self.net, "critic": self.critic, "optimizer": self.optimizer}
        return parts if self.returns is None else parts | {"returns": self.returns}


def _summary(steps: Terms) -> dict[str, float]:
    change = steps.log_ratio.exp() - 1
    figures = {
        "loss": steps.loss[-1],
        "kl": (change - steps.log_ratio).mean(),
        "clip_fraction": (change.abs() > CLIP).float().mean(),
        "entropy": steps.entropy.mean(),
        "value_loss": steps.value_loss.mean(),
    }
    return dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))
