"""The learner of the `ppo` command: an actor, a critic and PPO's update.

`Training` and the `bench` command call `Agent.learn` with each collected batch. The values and gradients are those of
TorchRL's `ClipPPOLoss`, but the code is written for few *waits*, which are GPU synchronisations.
A batch waits twice, whatever the number of minibatches: to read where its episodes end, and to read the metrics.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import mse_loss, smooth_l1_loss
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchrl.envs import EnvBase
from torchrl.modules import MLP

from .advantages import AdvantageEstimator, ReturnScale, flat_entry
from .networks import init_orthogonal, input_specs, make_action_model, make_network
from .settings import Settings

MAX_GRAD_NORM = 1.0

_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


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

    With the default settings, the agent is that of TorchRL's PPO tutorial. `settings.is_wide` tells whether the run
    uses `--preset wide`, which makes several choices as Stable-Baselines3's PPO does. docs/ppo.md lists them.

    Attributes:
        in_keys: The keys of the observations, in the order in which `net` and `critic` take them.
        action_model: Computes the log-probabilities and the entropy of continuous or discrete actions.
        net: The actor's network. It returns the parameters of that distribution.
        actor: `net` followed by sampling. The collector runs this policy.
        return_scale: Tracks the factor that turns the critic's output into a value. `None` means a factor of 1.
    """

    def __init__(self, env: EnvBase, device: torch.device, settings: Settings) -> None:
        self.settings = settings
        self.action_model = make_action_model(env.action_spec_unbatched, device)
        specs_by_key = input_specs(env)
        self.in_keys = list(specs_by_key)
        specs = list(specs_by_key.values())
        self.net = make_network(specs, lambda features: self.action_model.make_head(features, settings))
        self.critic = make_network(specs, lambda features: MLP(features, 1, num_cells=list(settings.hidden)))
        if settings.is_wide:
            # With a small gain, the new actor's output is near 0 for every observation, so it favours no action.
            init_orthogonal(self.net, output_gain=0.01)
            init_orthogonal(self.critic, output_gain=1)
        self.net.to(device)
        self.critic.to(device)
        self.actor = self.action_model.make_actor(self.net, self.in_keys)
        self.return_scale = ReturnScale(settings.gamma, device) if settings.is_wide else None
        self._critic_loss = mse_loss if settings.is_wide else smooth_l1_loss
        adam_epsilon = 1e-5 if settings.is_wide else 1e-8
        self.optimizer = FlatAdam([*self.net.parameters(), *self.critic.parameters()], settings.lr, adam_epsilon)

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
        """Flatten `batch` into the inputs of the loss, with advantages from the current critic.

        If the agent has a `return_scale`, each call adds `batch` to its statistics, so call this only once per batch.
        """
        if estimator is None:
            estimator = AdvantageEstimator(batch, self.in_keys, self.settings)
        if self.return_scale is None:
            advantage, value_target = estimator.estimate(self.critic)
        else:
            self.return_scale.update(batch)
            scale = self.return_scale.scale()
            advantage, value_target = estimator.estimate(lambda *observations: scale * self.critic(*observations))
            value_target = value_target / scale
        action, log_prob = self.action_model.prepare_actions(
            flat_entry(batch, "action"), batch[self.actor.log_prob_keys[0]].flatten()
        )
        observations = [flat_entry(batch, key) for key in self.in_keys]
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
        value_loss = self._critic_loss(values, frames.value_target, reduction="none").mean()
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
        if self.return_scale is not None:
            parts["returns"] = self.return_scale.statistics
        return parts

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


class FlatAdam:
    """Adam with gradient clipping, on one vector of which all `parameters` become views.

    On MPS, PyTorch's Adam and clipping launch each of their kernels once for every parameter. With one vector, each
    kernel is launched once. The state dict is still that of a `torch.optim.Adam` over the separate parameters.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], lr: float, epsilon: float) -> None:
        self._parameters = parameters
        self._vector = parameters_to_vector(parameters).detach()
        vector_to_parameters(self._vector, parameters)
        self._adam = torch.optim.Adam([self._vector], lr, eps=epsilon, fused=True)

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
