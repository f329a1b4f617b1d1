"""What `bench` times: an env, a policy and a learner on one device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from mps_transforms import ReadyEnv, mps_ready

from .. import _upstream
from .._ppo.agent import Agent
from .._ppo.environment import check_fits, make_env
from .._ppo.settings import Settings
from .._transfer.trees import tensor_leaves
from .targets import env_and_policy


class Trial(Protocol):
    """Its learner does all of the work, at a learning rate of 0, so that every turn meets the same policy."""

    env: ReadyEnv
    policy: Any
    learner: str

    def learn(self, batch: TensorDictBase) -> None:
        """Learn from a whole batch, and wait for the end."""

    def stepper(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        """A function that makes one update from these `rows` of the flattened `batch`, and gives the loss."""


def trial_of(function: Callable[[], Any] | None, settings: Settings, device: torch.device) -> Trial:
    """The trial of what the user's `function` makes or, without one, of `ppo`."""
    torch.manual_seed(0)
    if function is None:
        return PPO(make_env(settings, device, stats_frames=settings.batch), device, settings)
    try:
        made, policy = env_and_policy(function())
        env = mps_ready(made, device=device)
    except Exception as error:
        advice = f"Run mps-transforms check {settings.env} for the repair."
        raise ValueError(f"{settings.env} fails: {type(error).__name__}: {error} {advice}") from error
    if policy is not None:
        return OwnPolicy(env, policy, device, settings)
    check_fits(env, settings.env)
    return PPO(env, device, settings)


class PPO:
    learner = "PPO's actor and critic"

    def __init__(self, env: ReadyEnv, device: torch.device, settings: Settings) -> None:
        self.env, self._agent = env, Agent(env, device, settings)
        self.policy = self._agent.actor

    def learn(self, batch: TensorDictBase) -> None:
        self._agent.learn(batch)

    def stepper(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        (frames,) = self._agent.frames(batch).split(rows, len(rows))
        return lambda: self._agent.step(frames).loss


class OwnPolicy:
    learner = "your policy's forward and backward pass and Adam's step, with no critic"

    def __init__(self, env: ReadyEnv, policy: Any, device: torch.device, settings: Settings) -> None:
        if not isinstance(policy, nn.Module) or not any(each.requires_grad for each in policy.parameters()):
            raise ValueError(f"The policy of {settings.env} has nothing to learn. Return a module with parameters.")
        self.env, self.policy, self._settings = env, _upstream.as_policy(policy.to(device), env), settings

    @functools.cached_property
    def _adam(self) -> torch.optim.Adam:
        """Made after the first batch, which gives lazy layers their weights."""
        return torch.optim.Adam(self.policy.parameters(), self._settings.lr, fused=True)

    def learn(self, batch: TensorDictBase) -> None:
        for _ in range(self._settings.epochs):
            for rows in torch.randperm(batch.numel(), device=batch.device).split(self._settings.minibatch):
                loss = self.stepper(batch, rows)()
        loss.item()

    def stepper(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        return functools.partial(self._step, batch.exclude("next").reshape(-1)[rows])

    def _step(self, frames: TensorDictBase) -> Tensor:
        outputs = [leaf.mean() for leaf in tensor_leaves(self.policy(frames.copy())).values() if leaf.requires_grad]
        if not outputs:
            raise ValueError(f"No output of the policy of {self._settings.env} has a gradient, so it can't learn.")
        self._adam.zero_grad()
        (loss := torch.stack(outputs).sum()).backward()
        self._adam.step()
        return loss
