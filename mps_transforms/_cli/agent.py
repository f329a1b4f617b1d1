"""PPO with the settings of TorchRL's tutorial, on this package's public API. Copy it and make it yours."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded, OneHot
from torchrl.envs import DTypeCastTransform, EnvBase, ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from mps_transforms import ReadyEnv, SafeDeviceCast, mps_ready

FRAMES_PER_BATCH = 1000
HIDDEN = [256, 256, 256]
EPOCHS = 10
MINIBATCH = 64
LEARNING_RATE = 3e-4
MAX_GRAD_NORM = 1.0


def make_env(name: str, device: torch.device, count: int = 1, seed: int = 0, stats_frames: int = 1000) -> ReadyEnv:
    """`count` copies of a Gymnasium env, normalised, with each episode's return."""
    import gymnasium

    env = mps_ready(name, device=device)
    observation = env.observation_spec.get("observation", None)
    if observation is None or hasattr(observation, "keys") or observation.ndim != 1:
        raise ValueError(f"{name}'s observation isn't one vector, and this program's networks need one. Try Hopper-v5.")
    if not isinstance(env.action_spec, Bounded | OneHot) or env.action_spec.ndim != 1:
        raise ValueError(f"{name}'s action is neither a bounded vector nor one choice. Try Hopper-v5 or CartPole-v1.")
    transforms = [RewardSum()]
    if not observation.dtype.is_floating_point:
        transforms.append(DTypeCastTransform(observation.dtype, torch.float32, in_keys=["observation"]))
    flat = [gymnasium.wrappers.FlattenObservation] if isinstance(env.observation_space, gymnasium.spaces.Box) else []
    # Gymnasium's vector env steps its members in a fraction of a SerialEnv's time.
    simulator = (
        env if count == 1 else mps_ready(gymnasium.make_vec(name.strip(), count, "sync", wrappers=flat), device=device)
    )
    simulator.set_seed(seed)
    return mps_ready(simulator, *transforms, device=device, normalize=True, stats_frames=stats_frames)


class Agent:
    """An actor and a critic on `device`, and the update that trains them."""

    def __init__(self, env: EnvBase, device: torch.device) -> None:
        features, actions = env.observation_spec["observation"].shape[-1], env.action_spec_unbatched
        if isinstance(actions, OneHot):
            self.net = MLP(features, actions.shape[-1], num_cells=HIDDEN)
            outputs, distribution, bounds = ["logits"], OneHotCategorical, {}
        else:
            self.net = nn.Sequential(MLP(features, 2 * actions.shape[-1], num_cells=HIDDEN), NormalParamExtractor())
            outputs, distribution = ["loc", "scale"], TanhNormal
            bounds = {"low": actions.space.low, "high": actions.space.high}
        self.actor = ProbabilisticActor(
            TensorDictModule(self.net, ["observation"], outputs),
            in_keys=outputs,
            distribution_class=distribution,
            distribution_kwargs=bounds,
            return_log_prob=True,
        ).to(device)
        self.critic = ValueOperator(MLP(features, 1, num_cells=HIDDEN), in_keys=["observation"]).to(device)
        self.advantage = GAE(gamma=0.99, lmbda=0.95, value_network=None, average_gae=True)
        # Not functional: swapping the parameters in and out at each call costs more than these networks do.
        self.loss = ClipPPOLoss(
            self.actor,
            self.critic,
            clip_epsilon=0.2,
            entropy_coeff=1e-4,
            functional=False,
            log_explained_variance=False,
        )
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, LEARNING_RATE, fused=True)
        self.to_cpu, self.to_device = SafeDeviceCast("cpu"), SafeDeviceCast(device)

    def learn(self, batch: TensorDictBase, progress: float = 0.0) -> float:
        """Train on one batch, `progress` of the way through the run, and return the last loss."""
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * progress)) / 2
        size = min(MINIBATCH, batch.numel())
        outcomes = self.to_cpu(batch.select(*(("next", key) for key in ("reward", "done", "terminated"))))
        for _ in range(EPOCHS):
            frames = batch.select("observation", "action", *self.actor.log_prob_keys)
            frames = frames.update(self._targets(batch, outcomes)).reshape(-1)
            order = torch.randperm(len(frames), device=frames.device)
            for indices in order[: len(frames) // size * size].view(-1, size):
                losses = self.loss(frames[indices])
                loss = losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]
                self.optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM)
                self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def _targets(self, batch: TensorDictBase, outcomes: TensorDictBase) -> TensorDictBase:
        """Advantages by the current critic. GAE's shapes vary with the episodes, which suits the CPU and not MPS."""
        # The next state is the following frame's, except where a time limit or the batch's end cuts an episode.
        cut = (outcomes["next", "done"] & ~outcomes["next", "terminated"]).squeeze(-1)
        cut[..., -1] = True
        inputs = torch.cat([batch["observation"].flatten(0, -2), batch["next", "observation"][cut]])
        values, at_cuts = self.critic.module(inputs).cpu().split([cut.numel(), len(inputs) - cut.numel()])
        outcomes["state_value"] = values.view(*cut.shape, 1)
        outcomes["next", "state_value"] = outcomes["state_value"].roll(-1, -2).index_put([cut], at_cuts)
        return self.to_device(self.advantage(outcomes.copy()).select("advantage", "value_target"))

    @torch.no_grad()
    def evaluate(self, env: EnvBase, episodes: int = 10, max_steps: int = 10_000) -> float:
        """The mean return of deterministic episodes."""
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            returns = [env.rollout(max_steps, self.actor)["next", "reward"].sum().item() for _ in range(episodes)]
        return sum(returns) / episodes

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {"actor": self.net, "critic": self.critic.module, "optimizer": self.optimizer}
