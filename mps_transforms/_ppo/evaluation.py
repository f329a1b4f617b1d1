"""Playing whole episodes with a trained policy."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from .. import ReadyEnv
from .actions import Actions, actions_of
from .encoders import encoded, inputs_of
from .settings import Settings

EPISODES = 10
MAX_STEPS = 10_000
"""An episode is cut here if its env has no time limit of its own."""


class Episode(NamedTuple):
    total: float
    is_cut: bool

    def __str__(self) -> str:
        return f"return {self.total:.1f}" + (f", {_why_cut()}" if self.is_cut else "")


class Likeliest(nn.Module):
    """From the observations to the action that `net` favours."""

    def __init__(self, net: nn.Module, actions: Actions) -> None:
        super().__init__()
        self.net, self.actions = net, actions

    def forward(self, *observations: Tensor) -> Tensor:
        return self.actions.likeliest(self.net(*observations))


def likeliest_policy(env: ReadyEnv, settings: Settings, weights: dict[str, Tensor]) -> TensorDictModule:
    """The policy with these `weights`, on the device of `env`."""
    actions, inputs = actions_of(env.action_spec, env.device), inputs_of(env)
    net = encoded(inputs.values(), lambda features: actions.network(features, settings))
    net.load_state_dict(weights)
    return TensorDictModule(Likeliest(net, actions), list(inputs), ["action"]).to(env.device).requires_grad_(False)


def episodes_of(
    env: ReadyEnv, policy: TensorDictModule, count: int, seed: int, watch: Callable[..., None] | None = None
) -> Iterator[Episode]:
    """Play `count` episodes. `watch` is called after each step but an episode's last."""
    env.set_seed(seed)
    limit = getattr(env.spec, "max_episode_steps", None) or MAX_STEPS
    for _ in range(count):
        outcome = env.rollout(limit, policy, callback=watch)["next"]
        yield Episode(outcome["reward"].sum().item(), not outcome["done"][-1].item())


def mean_of(episodes: Sequence[Episode]) -> float:
    return statistics.mean(each.total for each in episodes)


def summary(episodes: Sequence[Episode]) -> str:
    """The mean return, and before it how many episodes were cut."""
    mean, cut = mean_of(episodes), sum(each.is_cut for each in episodes)
    note = f"{cut} of {len(episodes)} episodes were {_why_cut()}.\n" if cut else ""
    return f"{note}Mean return of {len(episodes)} deterministic episodes: {mean:.1f}"


def _why_cut() -> str:
    return f"cut at {MAX_STEPS:,} steps, since the env has no time limit"
