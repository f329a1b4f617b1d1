"""Making a run's Gymnasium env, which may come from a module in the working folder. This imports no PyTorch."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


def make_task(name: str, arguments: Mapping[str, Any]) -> Any:
    """The env with the id `name`, which may be `module:Id-v0`."""
    import gymnasium
    import numpy as np

    try:
        env = gymnasium.make(name.strip(), **{"disable_env_checker": True, **arguments})
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(
            f"Can't make the env {name!r}: {' '.join(str(error).split())} gymnasium.pprint_registry() lists the ids, "
            "such as 'Pendulum-v1'. For one that a file tasks.py registers, write tasks:Id-v0."
        ) from error
    except (TypeError, AssertionError) as error:
        cause = str(error).partition(" was raised from")[0]
        raise ValueError(
            f"Can't make {name} with the arguments {dict(arguments)}: {cause}. Check --env-arg."
        ) from error
    if isinstance(buttons := env.action_space, gymnasium.spaces.MultiBinary):
        choices = gymnasium.spaces.MultiDiscrete(np.full(np.prod(buttons.shape), 2))
        return gymnasium.wrappers.TransformAction(env, lambda each: each.reshape(buttons.shape).astype("int8"), choices)
    return env


def find_module(name: str, run: Path | None = None) -> None:
    """Let the module of the env `name` be found in the working folder, unless that brings code from the `run`."""
    module, has_module, _ = name.strip().rpartition(":")
    if not has_module:
        return
    if ":" in module or not all(map(str.isidentifier, module.split("."))) or module.endswith(".py"):
        raise ValueError(f"{module!r} is no module's name. For the file envs/maze.py, write --env envs.maze:Id-v0.")
    if run is not None:
        for place in _places_of(module, [os.getcwd(), *sys.path]):
            if _lies_in(place, run):
                raise ValueError(
                    f"This run's env would import {place}, which lies in the run's own folder. "
                    f"If you trust that code, name the env: --env {name.strip()}, or env= for load_policy."
                )
    if os.getcwd() not in sys.path and not (run is not None and _lies_in(os.getcwd(), run)):
        sys.path.insert(0, os.getcwd())


def _places_of(module: str, path: list[str]) -> Iterator[str]:
    """The files and folders that importing `module` would read, found without running any."""
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return
        folders = [os.path.join(each, part) for each in path]
        path = [os.path.dirname(spec.origin)] if spec.origin else list(filter(os.path.isdir, folders))
        yield from [spec.origin] if spec.origin else path


def _lies_in(place: str, folder: Path) -> bool:
    """Also by way of a link, or in another case where the file system ignores that."""
    ways = Path(place).absolute(), Path(place).resolve()
    return any(each.exists() and each.samefile(folder) for way in ways for each in (way, *way.parents))
