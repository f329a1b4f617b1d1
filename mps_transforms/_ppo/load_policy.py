"""Load the env and the trained policy from a checkpoint of the `ppo` command, and evaluate that policy.

`load_policy` is public. The `ppo` and `play` commands use the other functions.
The env is a `ReadyEnv`: its simulator and transforms run on the CPU, and its data arrives on the device as float32.
"""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from .._envs.ready_env import ReadyEnv
from .._transfer.devices import CPU, DeviceLike, resolve_device
from .environment import make_eval_env
from .networks import ActionModel, input_specs, make_action_model, make_network
from .run_folder import CHECKPOINT_FILE, read_checkpoint
from .settings import Settings, allow_saved_env_import

EVAL_EPISODES = 10
MAX_STEPS = 10_000
"""An episode is cut off after this many steps if its env has no time limit of its own."""


def load_policy(
    path: str | os.PathLike[str], device: DeviceLike | None = None, *, env: str | None = None
) -> tuple[ReadyEnv, TensorDictModule]:
    """Load the env and the trained policy of a run of `mps-transforms ppo`, ready for `env.rollout(n, policy)`.

    Args:
        path: The run's folder, or its `checkpoint.pt` or `best.pt`. A run that is still training can be read too.
        device: Where the data and the policy go. `None` means `mps`, else `cuda`, else the CPU.
        env: The `module:Id` that the run was trained on. It is needed only if that module lies in the run's own
            folder. Such a module could have come with a downloaded run, so it is imported only if you name it here.

    Returns:
        One env, which normalises with the statistics that the policy was trained on, and the policy. The policy always
        takes its likeliest action, and its weights need no gradient.

    Example:
        env, policy = load_policy("runs/ppo")  # After `mps-transforms ppo`.
        print(env.rollout(100, policy)["next", "reward"].sum())
    """
    checkpoint = read_run(Path(path), env)
    return restore_env_and_policy(checkpoint, resolve_device(device))


def read_run(path: Path, trusted_env: str | None = None) -> dict[str, Any]:
    """Read the checkpoint at `path`, or in that folder, and make the module of its env importable.

    `trusted_env` is the `env` argument of `load_policy`.
    """
    path = path.expanduser()
    file = path / CHECKPOINT_FILE if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"There is no {file}. Name a folder of mps-transforms ppo, such as runs/ppo.")
    checkpoint = read_checkpoint(file)
    allow_saved_env_import(checkpoint["settings"], trusted_env, run_folder=file.absolute().parent)
    return checkpoint


def restore_env_and_policy(
    checkpoint: dict[str, Any], device: torch.device = CPU, render: bool = False
) -> tuple[ReadyEnv, TensorDictModule]:
    """Rebuild a checkpoint's env and its deterministic policy. With `render`, `env.render()` returns an image."""
    settings = Settings(**checkpoint["settings"])
    # The checkpoint's statistics replace the env's own, so those are estimated from as few frames as possible.
    env = make_eval_env(settings, device, render, stats_frames=2)
    env.load_state_dict(checkpoint["env"])
    return env, make_deterministic_policy(env, settings, checkpoint["actor"])


def make_deterministic_policy(env: ReadyEnv, settings: Settings, weights: dict[str, Tensor]) -> TensorDictModule:
    """Build a policy with the actor's `weights` that takes the likeliest action, on the device of `env`."""
    action_model = make_action_model(env.action_spec, env.device)
    specs = input_specs(env)
    net = make_network(list(specs.values()), lambda features: action_model.make_head(features, settings))
    net.load_state_dict(weights)
    policy = TensorDictModule(Likeliest(net, action_model), in_keys=list(specs), out_keys=["action"])
    return policy.to(env.device).requires_grad_(False)


class Likeliest(nn.Module):
    """Maps observations to the likeliest action. `net` outputs the parameters of the action's distribution."""

    def __init__(self, net: nn.Module, actions: ActionModel) -> None:
        super().__init__()
        self.net = net
        self.actions = actions

    def forward(self, *observations: Tensor) -> Tensor:
        return self.actions.likeliest(self.net(*observations))


class Episode(NamedTuple):
    """The result of an evaluation episode. `is_cut_off` tells whether `MAX_STEPS` ended it."""

    total_reward: float
    is_cut_off: bool

    def __str__(self) -> str:
        text = f"return {self.total_reward:.1f}"
        return f"{text}, {_cut_off_note()}" if self.is_cut_off else text


def play_episodes(
    env: ReadyEnv, policy: TensorDictModule, count: int, seed: int, on_step: Callable[..., None] | None = None
) -> Iterator[Episode]:
    """Play `count` episodes. `on_step` is the callback of `env.rollout`, which skips it at an episode's last step."""
    env.set_seed(seed)
    step_limit = getattr(env.spec, "max_episode_steps", None) or MAX_STEPS  # `env.spec` is Gymnasium's, or `None`.
    for _ in range(count):
        outcomes = env.rollout(step_limit, policy, callback=on_step)["next"]
        yield Episode(outcomes["reward"].sum().item(), is_cut_off=not outcomes["done"][-1].item())


def mean_return(episodes: Sequence[Episode]) -> float:
    return statistics.mean(episode.total_reward for episode in episodes)


def summarize(episodes: Sequence[Episode]) -> str:
    """Return a line with the mean return. If any episodes were cut off, a line before it says how many."""
    summary = f"Mean return of {len(episodes)} deterministic episodes: {mean_return(episodes):.1f}"
    cut_off_count = sum(episode.is_cut_off for episode in episodes)
    if cut_off_count:
        return f"{cut_off_count} of {len(episodes)} episodes were {_cut_off_note()}.\n{summary}"
    return summary


def _cut_off_note() -> str:
    return f"cut at {MAX_STEPS:,} steps, since the env has no time limit"
