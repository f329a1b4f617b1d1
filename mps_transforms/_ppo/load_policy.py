"""`load_policy`: from a saved run to its env and its policy."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import TensorDictModule

from .._envs.ready_env import ReadyEnv
from .._transfer.devices import CPU, DeviceLike, resolve_device
from .environment import make_test_env
from .evaluation import likeliest_policy
from .run_folder import FILE, read
from .settings import Settings, find_env


def load_policy(
    path: str | os.PathLike[str], device: DeviceLike | None = None, *, env: str | None = None
) -> tuple[ReadyEnv, TensorDictModule]:
    """The env and the trained policy of a run of `mps-transforms ppo`, ready for `env.rollout(n, policy)`.

    Args:
        path: The run's folder, or its `checkpoint.pt` or `best.pt`. A run that is still training can be read too.
        device: Where the data and the policy go. `None` means `mps`, else `cuda`, else the CPU.
        env: The run's `module:Id`. Naming it says that you trust a module that lies in the run's own folder.

    Returns:
        One env, with the statistics that the policy was trained on, and the policy. That always takes its likeliest
        action, and its weights need no gradient.
    """
    return restore(read_run(Path(path), env), resolve_device(device))


def read_run(path: Path, env: str | None = None) -> dict[str, Any]:
    """The checkpoint at `path`, or in that folder, with its env's module made ready to import."""
    path = path.expanduser()
    if not (file := path / FILE if path.is_dir() else path).is_file():
        raise FileNotFoundError(f"There is no {file}. Name a folder of mps-transforms ppo, such as runs/ppo.")
    find_env((saved := read(file))["settings"], env, file.absolute().parent)
    return saved


def restore(
    saved: dict[str, Any], device: torch.device = CPU, draws: bool = False
) -> tuple[ReadyEnv, TensorDictModule]:
    """The env and the policy of a checkpoint."""
    settings = Settings(**saved["settings"])
    env = make_test_env(settings, device, draws, stats_frames=2)
    env.load_state_dict(saved["env"])
    return env, likeliest_policy(env, settings, saved["actor"])
