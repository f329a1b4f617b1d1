"""An actor, a critic, and PPO's update. A batch waits for the device twice, whatever the number of minibatches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchrl.envs import EnvBase
from torchrl.modules import MLP, RunningValueNorm

from .. import SafeDeviceCast
from .actions import actions_of
from .encoders import encoded, inputs_of
from .settings import Settings

# Adam and gradient clipping on one tensor. On MPS, each of their list operations is a kernel for each parameter.


MAX_GRAD_NORM = 1.0

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdam:
    """It makes `parameters` views of one vector. Its state dict is that of a plain Adam over them."""

    def __init__(self, parameters: Sequence[nn.Parameter], lr: float) -> None:
        self._parameters, self._vector = parameters, parameters_to_vector(parameters).detach()
        vector_to_parameters(self._vector, parameters)
        self._adam = torch.optim.Adam([self._vector], lr, fused=True)

    def set_rate(self, lr: float) -> None:
        self._adam.param_groups[0]["lr"] = lr

    def descend(self, loss: Tensor) -> None:
        gradient = parameters_to_vector(torch.autograd.grad(loss, self._parameters))
        self._vector.grad = gradient.div_((gradient.norm() / MAX_GRAD_NORM).clamp_min(1))
        self._adam.step()

    def state_dict(self) -> dict[str, Any]:
        flat, sizes = self._adam.state_dict(), [each.numel() for each in self._parameters]
        state = {}
        if whole := flat["state"].get(0):
            parts = {name: whole[name].split(sizes) for name in _MOMENTS}
            for index, each in enumerate(self._parameters):
                state[index] = {"step": whole["step"]} | {name: parts[name][index].view_as(each) for name in _MOMENTS}
        return {"state": state, "param_groups": [flat["param_groups"][0] | {"params": list(range(len(sizes)))}]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if parts := [saved["state"][index] for index in sorted(saved["state"])]:
            whole = {name: torch.cat([part[name].flatten() for part in parts]) for name in _MOMENTS}
            self._adam.load_state_dict(self._adam.state_dict() | {"state": {0: whole | {"step": parts[0]["step"]}}})


# Generalised advantage estimation on the device, with no wait and with shapes that repeat from batch to batch.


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
