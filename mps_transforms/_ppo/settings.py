"""The settings of a run of the `ppo` command, and the Gymnasium env that they name.

The defaults are those of TorchRL's PPO tutorial. They never change, since a checkpoint that lacks a setting gets the
default. An env id of the form `module:Id-v0` makes Gymnasium import `module`, which may lie in the working folder.
The processes that step a batch of envs call `make_gym_env`. So that they start quickly, this file imports no PyTorch.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

# The settings in which each `--preset` differs from the defaults.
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
    """The options of `mps-transforms ppo` that are saved with a run. A checkpoint stores them as a dict."""

    env: str = "InvertedDoublePendulum-v4"
    frames: int = 50_000  # In the whole run.
    seed: int = 0
    envs: int = 1  # In each worker process, if there are workers.
    workers: int = 0
    preset: str = "tutorial"
    batch: int = 1000  # Frames that are collected between two rounds of training.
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
    entropy: float = 1e-4  # The weight of the entropy bonus.
    eval_every: int = 0  # In frames. 0 means never.

    @property
    def is_wide(self) -> bool:
        """Whether the preset is "wide", which also changes the normalisation, the networks and the learner."""
        return self.preset == "wide"

    @property
    def evaluation_seed(self) -> int:
        return self.seed + 1

    @property
    def total_envs(self) -> int:
        """The number of envs in all workers together."""
        return self.envs * max(self.workers, 1)


def merged_settings(given: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Complete the options that the user has `given`, from their preset or from the `saved` run that is resumed."""
    if saved is None:
        preset = PRESETS[given.get("preset", "tutorial")]
        options = {**dataclasses.asdict(Settings()), **preset, **given}
    else:
        _check_matches_saved_run(given, Settings(**saved))
        options = {**saved, **given}
    batch = Settings(**options).batch
    if given.get("minibatch", 0) > batch:
        raise ValueError(f"--minibatch {given['minibatch']} is more than a batch of {batch} frames. Raise --batch too.")
    return options


def is_same_task(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Tell whether two dicts of settings have the same env and env arguments, so that their returns are comparable."""
    first_settings = Settings(**first)
    second_settings = Settings(**second)
    return first_settings.env == second_settings.env and first_settings.env_args == second_settings.env_args


def _check_matches_saved_run(given: Mapping[str, Any], saved: Settings) -> None:
    """Raise if a `given` option would change the env or the networks of a saved run."""
    descriptions = {
        "env": f"on {saved.env}",
        "preset": f"with --preset {saved.preset}",
        "hidden": f"with --hidden {','.join(str(width) for width in saved.hidden)}",
    }
    for name, description in descriptions.items():
        if name in given and given[name] != getattr(saved, name):
            raise ValueError(f"That run trained {description}. Leave --{name} out, or start a new run.")
    if "env_args" in given and given["env_args"] != saved.env_args:
        raise ValueError(f"That run's env had the arguments {saved.env_args}. Leave --env-arg out, or start a new run.")


def make_gym_env(env_id: str, env_args: Mapping[str, Any]) -> Any:
    """Make a Gymnasium env. A `MultiBinary` action becomes two-way choices, which PPO's networks support."""
    import gymnasium
    import numpy as np

    try:
        env = gymnasium.make(env_id.strip(), **{"disable_env_checker": True, **env_args})
    except (gymnasium.error.Error, ImportError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"Can't make the env {env_id!r}: {cause} gymnasium.pprint_registry() lists the ids, "
            "such as 'Pendulum-v1'. For one that a file tasks.py registers, write tasks:Id-v0."
        ) from error
    except (TypeError, AssertionError) as error:
        cause, _, _ = str(error).partition(" was raised from")  # Gymnasium appends all the arguments after this phrase.
        raise ValueError(
            f"Can't make {env_id} with the arguments {dict(env_args)}: {cause}. Check --env-arg."
        ) from error
    if not isinstance(env.action_space, gymnasium.spaces.MultiBinary):
        return env
    shape = env.action_space.shape
    choices = gymnasium.spaces.MultiDiscrete(np.full(np.prod(shape), 2))
    return gymnasium.wrappers.TransformAction(env, lambda action: action.reshape(shape).astype("int8"), choices)


def allow_saved_env_import(saved: Mapping[str, Any], trusted_env: str | None, run_folder: Path) -> None:
    """Make the module of a saved run's env importable.

    A run may have been downloaded, so loading it must not execute code from `run_folder`. The user lifts that
    restriction by passing the run's env id, which arrives here as `trusted_env`.
    """
    settings = Settings(**saved)
    if trusted_env is None:
        allow_env_import(settings.env, untrusted_folder=run_folder)
    else:
        _check_matches_saved_run({"env": trusted_env}, settings)
        allow_env_import(settings.env)


def allow_env_import(env_id: str, untrusted_folder: Path | None = None) -> None:
    """If `env_id` names a module, put the working folder on `sys.path`. Refuse a module in `untrusted_folder`."""
    module, colon, _ = env_id.strip().rpartition(":")
    if not colon:
        return
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise ValueError(f"{module!r} is no module's name. For the file envs/maze.py, write --env envs.maze:Id-v0.")
    working_folder = os.getcwd()
    if untrusted_folder is not None:
        for location in _import_locations(module, [working_folder, *sys.path]):
            if _is_inside(location, untrusted_folder):
                raise ValueError(
                    f"This run's env would import {location}, which lies in the run's own folder. "
                    f"If you trust that code, name the env: --env {env_id.strip()}, or env= for load_policy."
                )
        if _is_inside(working_folder, untrusted_folder):
            return  # On `sys.path`, the folder's files could shadow any module that is imported later.
    if working_folder not in sys.path:
        sys.path.insert(0, working_folder)


def _import_locations(module: str, search_path: list[str]) -> Iterator[str]:
    """Yield the files and folders that importing `module` and its parent packages would read, without running any."""
    for part in module.split("."):
        spec = PathFinder.find_spec(part, search_path)
        if spec is None:
            return
        if spec.origin:
            yield spec.origin
            search_path = [os.path.dirname(spec.origin)]
        else:  # A namespace package has no file. It consists of every folder of its name on the search path.
            candidates = [os.path.join(folder, part) for folder in search_path]
            search_path = [folder for folder in candidates if os.path.isdir(folder)]
            yield from search_path


def _is_inside(location: str, folder: Path) -> bool:
    """Tell whether `location` is `folder` or lies under it, before or after following symbolic links."""
    for path in (Path(location).absolute(), Path(location).resolve()):
        for ancestor in (path, *path.parents):
            # `samefile` also matches names that differ only in letter case, on a file system that ignores case.
            if ancestor.exists() and ancestor.samefile(folder):
                return True
    return False
