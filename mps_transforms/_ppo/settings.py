"""What a run is asked to do. The defaults are those of TorchRL's PPO tutorial, and never change."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .tasks import find_module

PRESETS: dict[str, dict[str, Any]] = {
    "tutorial": {},
    "wide": {
        "frames": 4_000_000,
        "envs": 64,
        "batch": 4096,
        "minibatch": 2048,
        "epochs": 10,
        "lr": 5e-4,
        "hidden": (256, 128, 64),
    },
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `mps-transforms ppo` that are saved with a run."""

    env: str = "InvertedDoublePendulum-v4"
    frames: int = 50_000
    seed: int = 0
    envs: int = 1
    workers: int = 0
    preset: str = "tutorial"
    batch: int = 1000
    minibatch: int = 64
    epochs: int = 10
    lr: float = 3e-4
    hidden: Sequence[int] = (256, 256, 256)
    envpool: bool = False
    logger: str = "none"
    env_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 1e-4
    eval_every: int = 0

    @property
    def is_wide(self) -> bool:
        """Whether observations and returns have running statistics, and advantages are estimated once a batch."""
        return self.preset == "wide"

    @property
    def evaluation_seed(self) -> int:
        return self.seed + 1

    @property
    def members(self) -> int:
        """The simulators in all workers."""
        return self.envs * max(self.workers, 1)


def merged_settings(given: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The options that were `given`, over those of their preset or of the `saved` run that they continue."""
    if saved is None:
        options = dataclasses.asdict(Settings()) | PRESETS[given.get("preset", "tutorial")] | dict(given)
    else:
        _check_continues(given, Settings(**saved))
        options = {**saved, **given}
    if given.get("minibatch", 0) > (batch := Settings(**options).batch):
        raise ValueError(f"--minibatch {given['minibatch']} is more than a batch of {batch} frames. Raise --batch too.")
    return options


def find_env(saved: Mapping[str, Any], named: str | None, folder: Path) -> None:
    """Make the module of a run in `folder` ready to import. The user has `named` its env, or hasn't."""
    settings = Settings(**saved)
    _check_continues({} if named is None else {"env": named}, settings)
    find_module(settings.env, folder if named is None else None)


def is_same_task(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Tell whether two saved sets of options have the same env and env arguments, so that their returns compare."""
    one, other = Settings(**first), Settings(**second)
    return one.env == other.env and one.env_args == other.env_args


def _check_continues(given: Mapping[str, Any], saved: Settings) -> None:
    for name in ("env", "preset", "hidden"):
        if given.get(name, kept := getattr(saved, name)) != kept:
            what = f"on {kept}" if name == "env" else f"with --{name} {str(kept).strip('(,)').replace(' ', '')}"
            raise ValueError(f"That run trained {what}. Leave --{name} out, or start a new run.")
    if given.get("env_args", saved.env_args) != saved.env_args:
        raise ValueError(f"That run's env had the arguments {saved.env_args}. Leave --env-arg out, or start a new run.")
