"""Playing whole episodes with a trained policy."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensordict.nn import TensorDictModule

from mps_transforms import ReadyEnv

EPISODES = 10
MAX_STEPS = 10_000
"""An episode is cut here if its env has no time limit of its own."""


class Episode(NamedTuple):
    total: float
    is_cut: bool

    def __str__(self) -> str:
        return f"return {self.total:.1f}" + (f", {_why_cut()}" if self.is_cut else "")


def episodes_of(
    env: ReadyEnv, policy: TensorDictModule, count: int, seed: int, watch: Callable[..., None] | None = None
) -> Iterator[Episode]:
    """Play `count` episodes. `watch` is called after each step but an episode's last."""
    env.set_seed(seed)
    limit = getattr(env.spec, "max_episode_steps", None) or MAX_STEPS
    for _ in range(count):
        outcome = env.rollout(limit, policy, callback=watch)["next"]
        yield Episode(outcome["reward"].sum().item(), not outcome["done"][-1].item())


def summary(episodes: Sequence[Episode]) -> str:
    """The mean return, and before it how many episodes were cut."""
    mean, cut = statistics.mean(each.total for each in episodes), sum(each.is_cut for each in episodes)
    note = f"{cut} of {len(episodes)} episodes were {_why_cut()}.\n" if cut else ""
    return f"{note}Mean return of {len(episodes)} deterministic episodes: {mean:.1f}"


def _why_cut() -> str:
    return f"cut at {MAX_STEPS:,} steps, since the env has no time limit"
