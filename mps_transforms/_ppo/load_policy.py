"""`load_policy`: from a saved run to its env and its policy."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from .._builder.ready_env import ReadyEnv
from .._transfer.devices import CPU, DeviceLike, resolve_device
from .actions import Actions, actions_of
from .checkpoint import FILE, read
from .environment import make_env
from .settings import Settings


def load_policy(path: str | os.PathLike[str], device: DeviceLike | None = None) -> tuple[ReadyEnv, TensorDictModule]:
    """The env and the trained policy of a run of `mps-transforms ppo`, ready for `env.rollout(n, policy)`.

    Args:
        path: The run's folder, or its `checkpoint.pt`. A run that is still training can be read too.
        device: Where the data and the policy go. `None` means `mps`, else `cuda`, else the CPU.

    Returns:
        One env, with the statistics that the policy was trained on, and the policy. That always takes its likeliest
        action, and its weights need no gradient.
    """
    return restore(read_run(Path(path)), resolve_device(device))


def read_run(path: Path) -> dict[str, Any]:
    """The checkpoint at `path`, or in that folder."""
    path = path.expanduser()
    if not (file := path / FILE if path.is_dir() else path).is_file():
        raise FileNotFoundError(f"There is no {file}. Name a folder of mps-transforms ppo, such as runs/ppo.")
    return read(file)


def restore(
    saved: dict[str, Any], device: torch.device = CPU, render_mode: str | None = None
) -> tuple[ReadyEnv, TensorDictModule]:
    """The env and the policy of a checkpoint."""
    settings = Settings(**saved["settings"])
    env = make_env(settings.env, device, seed=None, stats_frames=2, render_mode=render_mode)
    env.load_state_dict(saved["env"])
    actions = actions_of(env.action_spec, device)
    net = actions.network(env.observation_spec["observation"].shape[-1], settings)
    net.load_state_dict(saved["actor"])
    return env, TensorDictModule(Likeliest(net, actions), ["observation"], ["action"]).to(device).requires_grad_(False)


class Likeliest(nn.Module):
    """From an observation to the action that `net` favours."""

    def __init__(self, net: nn.Module, actions: Actions) -> None:
        super().__init__()
        self.net, self.actions = net, actions

    def forward(self, observation: Tensor) -> Tensor:
        return self.actions.likeliest(self.net(observation))
