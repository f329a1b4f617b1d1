"""The learner of the `ppo` command: an actor, a critic, generalised advantage estimation (GAE) and PPO's update.

`Training` and the `bench` command call `Agent.learn` with each collected batch. The values and gradients are those of
TorchRL's `GAE` and `ClipPPOLoss`, but the code is written for few *waits*, which are GPU synchronisations.
A batch waits twice, whatever the number of minibatches: to read where its episodes end, and to read the metrics.
"""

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
from .networks import input_specs, make_action_model, make_network
from .settings import Settings

MAX_GRAD_NORM = 1.0

_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
_MAX_CRITIC_INPUT = 2**24  # Elements in one call of the critic. A whole batch of images would be large as float32.
_MIN_ADVANTAGE_STD = 1e-4
_NEGLIGIBLE_WEIGHT = 1e-9  # float32 rounds away a term of a sum that has a smaller weight.


class Frames(NamedTuple):
    """The inputs of the loss, with a row for each frame."""

    observations: Sequence[Tensor]
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    value_target: Tensor

    def minibatches(self, rows: Tensor, size: int) -> list[Frames]:
        """Select the frames with the indices `rows`, and split them into minibatches of `size` frames."""
        columns = [self.action, self.log_prob, self.advantage, self.value_target, *self.observations]
        split_columns = [column[rows].split(size) for column in columns]
        return [
            Frames(observations, action, log_prob, advantage, value_target)
            for action, log_prob, advantage, value_target, *observations in zip(*split_columns, strict=True)
        ]


class LossTerms(NamedTuple):
    """The loss of a minibatch and its parts. `log_ratio` is each action's new log-probability minus its old one."""

    loss: Tensor
    entropy: Tensor
    value_loss: Tensor
    log_ratio: Tensor


class Agent:
    """PPO's networks and optimiser for `env`, on `device`.

    `settings.is_wide` tells whether the run uses `--preset wide`, which normalises the critic's targets and estimates
    advantages once a batch. Otherwise they are estimated before each epoch, as in TorchRL's PPO tutorial.

    Attributes:
        in_keys: The keys of the observations, in the order in which `net` and `critic` take them.
        action_model: The formulas of the action's distribution, which is continuous or discrete.
        net: The actor's network. It returns the parameters of that distribution.
        actor: `net` followed by sampling. The collector runs this policy.
        value_norm: The running statistics of the critic's targets, or `None` if those aren't normalised.
    """

    def __init__(self, env: EnvBase, device: torch.device, settings: Settings) -> None:
        self.settings = settings
        self.action_model = make_action_model(env.action_spec_unbatched, device)
        specs_by_key = input_specs(env)
        self.in_keys = list(specs_by_key)
        specs = list(specs_by_key.values())
        self.net = make_network(specs, lambda features: self.action_model.make_head(features, settings)).to(device)
        self.critic = make_network(specs, lambda features: MLP(features, 1, num_cells=list(settings.hidden))).to(device)
        self.actor = self.action_model.make_actor(self.net, self.in_keys)
        self.value_norm = RunningValueNorm(device=device) if settings.is_wide else None
        self.optimizer = FlatAdam([*self.net.parameters(), *self.critic.parameters()], settings.lr)

    def learn(self, batch: TensorDictBase, progress: float = 0.0) -> dict[str, float]:
        """Train on `batch`, and return the metrics of the last epoch.

        `progress` is the finished fraction of the run. The learning rate falls with it to 0, along a cosine.
        """
        self.optimizer.set_lr(self.settings.lr * (1 + math.cos(math.pi * progress)) / 2)
        estimator = AdvantageEstimator(batch, self.in_keys, self.settings)
        size = min(self.settings.minibatch, batch.numel())
        used_frames = batch.numel() // size * size  # Each epoch drops the frames that don't fill a minibatch.
        for epoch in range(self.settings.epochs):
            if epoch == 0 or not self.settings.is_wide:
                frames = self.prepare_frames(batch, estimator)
            order = torch.randperm(batch.numel(), device=batch.device)[:used_frames]
            epoch_terms = [self.update(minibatch) for minibatch in frames.minibatches(order, size)]
        return self._epoch_metrics(epoch_terms)

    def prepare_frames(self, batch: TensorDictBase, estimator: AdvantageEstimator | None = None) -> Frames:
        """Flatten `batch` into the inputs of the loss, with advantages from the current critic."""
        if estimator is None:
            estimator = AdvantageEstimator(batch, self.in_keys, self.settings)
        advantage, value_target = estimator.estimate(self._denormalized_value)
        if self.value_norm is not None:
            self.value_norm.update(value_target)
            value_target = self.value_norm.normalize(value_target)
        action, log_prob = self.action_model.prepare_actions(
            _flat_entry(batch, "action"), batch[self.actor.log_prob_keys[0]].flatten()
        )
        observations = [_flat_entry(batch, key) for key in self.in_keys]
        return Frames(observations, action, log_prob, advantage, value_target)

    def update(self, frames: Frames) -> LossTerms:
        """Take one optimiser step on a minibatch, and return its detached loss terms."""
        terms = self.loss_terms(frames)
        self.optimizer.minimize(terms.loss)
        return LossTerms(*(term.detach() for term in terms))

    def loss_terms(self, frames: Frames) -> LossTerms:
        outputs = self.net(*frames.observations)
        log_prob, entropy = self.action_model.log_prob_and_entropy(outputs, frames.action)
        log_ratio = log_prob - frames.log_prob
        # PPO's objective is min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A) for an advantage A.
        # That equals min(ratio * A, A + clip * |A|), which takes fewer kernel launches.
        unclipped = log_ratio.exp() * frames.advantage
        ceiling = frames.advantage.add(frames.advantage.abs(), alpha=self.settings.clip)
        objective = unclipped.clamp(max=ceiling)
        values = self.critic(*frames.observations)
        value_loss = smooth_l1_loss(values, frames.value_target, reduction="none").mean()
        loss = (value_loss - objective.mean()).sub(entropy, alpha=self.settings.entropy)
        return LossTerms(loss, entropy, value_loss, log_ratio)

    def state_dict(self) -> dict[str, Any]:
        return {key: part.state_dict() for key, part in self._saved_parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, part in self._saved_parts().items():
            part.load_state_dict(state[key])

    def _saved_parts(self) -> dict[str, nn.Module | FlatAdam]:
        """Return the objects that have state, by their key in a checkpoint."""
        parts: dict[str, nn.Module | FlatAdam] = {"actor": self.net, "critic": self.critic, "optimizer": self.optimizer}
        if self.value_norm is not None:
            parts["returns"] = self.value_norm
        return parts

    def _denormalized_value(self, *observations: Tensor) -> Tensor:
        values = self.critic(*observations)
        return values if self.value_norm is None else self.value_norm.denormalize(values)

    def _epoch_metrics(self, minibatches: list[LossTerms]) -> dict[str, float]:
        log_ratio = torch.stack([terms.log_ratio for terms in minibatches])
        ratio_change = log_ratio.exp() - 1
        metrics = {
            "loss": minibatches[-1].loss,
            "kl": (ratio_change - log_ratio).mean(),
            "clip_fraction": (ratio_change.abs() > self.settings.clip).float().mean(),
            "entropy": torch.stack([terms.entropy for terms in minibatches]).mean(),
            "value_loss": torch.stack([terms.value_loss for terms in minibatches]).mean(),
        }
        numbers = torch.stack(list(metrics.values())).tolist()  # One wait downloads all of them.
        return dict(zip(metrics, numbers, strict=True))


class AdvantageEstimator:
    """GAE for one batch, whose last dimension is time. The constructor waits once, and `estimate` never waits.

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

        # For each frame, the row of the critic's input that has its next state.
        frame_count = done.numel()
        next_rows = torch.arange(1, frame_count + 1)
        next_rows[cut_rows] = frame_count + torch.arange(len(cut_rows))

        # MPS keeps a compiled graph for each shape that it has met. Padding to a power of two keeps the shapes few.
        # It always adds a row, so `next_rows` is in range even if the very last frame is terminal.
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

        # A parallel scan sums the decayed TD errors. Each `advantages[t]` covers `span` steps from t on, and each pass
        # doubles `span`. `decay` is 0 where a sequence ends, which also cancels what `roll` wraps around.
        advantages = td_errors
        decay = self._decay
        span = 1
        while span < min(values.shape[-1], self._horizon):
            advantages = advantages.addcmul(decay, advantages.roll(-span, -1))
            decay = decay * decay.roll(-span, -1)
            span *= 2

        std, mean = torch.std_mean(advantages)
        standardized = (advantages - mean) / std.clamp_min(_MIN_ADVANTAGE_STD)
        return standardized.flatten(), (advantages + values).reshape(-1, 1)


def _critic_chunks(batch: TensorDictBase, in_keys: Sequence[NestedKey], cut_rows: Tensor) -> list[tuple[Tensor, ...]]:
    """Split the critic's input into chunks of a limited size. A chunk has a tensor for each of `in_keys`."""
    columns = []
    for key in in_keys:
        next_of_cut_frames = _flat_entry(batch["next"], key)[cut_rows]
        columns.append(torch.cat([_flat_entry(batch, key), next_of_cut_frames]))
    elements_per_row = sum(math.prod(column.shape[1:]) for column in columns)
    rows_per_chunk = max(1, _MAX_CRITIC_INPUT // elements_per_row)
    split_columns = [column.split(rows_per_chunk) for column in columns]
    return list(zip(*split_columns, strict=True))


def _flat_entry(batch: TensorDictBase, key: NestedKey) -> Tensor:
    """Return `batch[key]` with a row for each frame."""
    return batch[key].flatten(0, batch.ndim - 1)


class FlatAdam:
    """Adam with gradient clipping, on one vector of which all `parameters` become views.

    On MPS, PyTorch's Adam and clipping launch each of their kernels once for every parameter. With one vector, each
    kernel is launched once. The state dict is still that of a `torch.optim.Adam` over the separate parameters.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], lr: float) -> None:
        self._parameters = parameters
        self._vector = parameters_to_vector(parameters).detach()
        vector_to_parameters(self._vector, parameters)
        self._adam = torch.optim.Adam([self._vector], lr, fused=True)

    def set_lr(self, lr: float) -> None:
        self._adam.param_groups[0]["lr"] = lr

    def minimize(self, loss: Tensor) -> None:
        """Compute the gradient of `loss`, clip its norm, and take one step."""
        gradient = parameters_to_vector(torch.autograd.grad(loss, self._parameters))
        self._vector.grad = gradient.div_((gradient.norm() / MAX_GRAD_NORM).clamp_min(1))
        self._adam.step()

    def state_dict(self) -> dict[str, Any]:
        flat = self._adam.state_dict()
        state = {}
        vector_state = flat["state"].get(0)  # Adam has no state before its first step.
        if vector_state:
            sizes = [parameter.numel() for parameter in self._parameters]
            moments = {name: vector_state[name].split(sizes) for name in _ADAM_MOMENTS}
            for index, parameter in enumerate(self._parameters):
                own_moments = {name: moments[name][index].view_as(parameter) for name in _ADAM_MOMENTS}
                state[index] = {"step": vector_state["step"], **own_moments}
        group = flat["param_groups"][0] | {"params": list(range(len(self._parameters)))}
        return {"state": state, "param_groups": [group]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load the moments and the step count. The learning rate stays as it is."""
        states = [saved["state"][index] for index in sorted(saved["state"])]
        if not states:
            return
        vector_state = {"step": states[0]["step"]}
        for name in _ADAM_MOMENTS:
            vector_state[name] = torch.cat([state[name].flatten() for state in states])
        self._adam.load_state_dict(self._adam.state_dict() | {"state": {0: vector_state}})
