"""The user's own env and policy, named on the command line as module:function."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch


def function_named(target: str) -> tuple[str, str] | None:
    """The module or file and the function that `target` names, if it names one."""
    if target.endswith(".py"):
        raise ValueError(f"Name the function that makes the env too, as in {target}:make_env.")
    # A Gymnasium id may name a module too, as in ale_py:ALE/Pong-v5, but what follows is no Python name.
    named = re.fullmatch(r"(.+):([^\W\d][\w.]*)", target.strip())
    return named and (named[1], named[2])


def env_and_policy(made: Any) -> tuple[Any, Any]:
    """What such a function has returned, as an env and a policy or `None`."""
    env, policy = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if policy is not None and not callable(policy):
        raise ValueError(f"The function must return an env or (env, policy), and its policy is {policy!r}.")
    return env, policy


@contextlib.contextmanager
def imported(source: str, name: str) -> Iterator[Callable[[], Any]]:
    """The function `name` of a module or a file. Within the block, its neighbours can be imported, also by workers."""
    file = Path(source).expanduser()
    if source.endswith(".py") and not file.is_file():
        raise ImportError(f"Can't import {source}:{name}: there is no such file.")
    folder, module = (file.resolve().parent, file.stem) if source.endswith(".py") else (Path.cwd(), source)
    sys.path.insert(0, str(folder))  # A console script, unlike `python -m`, doesn't search the current directory.
    try:
        try:
            function: Any = importlib.import_module(module)
            if source.endswith(".py") and Path(function.__file__ or "").resolve() != file.resolve():
                raise ImportError(f"another module is called {module!r}, so rename the file")
            for part in name.split("."):
                function = getattr(function, part)
        except (Exception, SystemExit) as error:
            raise ImportError(f"Can't import {source}:{name}: {type(error).__name__}: {error}") from error
        if not callable(function) or isinstance(function, torch.nn.Module):
            raise ValueError(f"{source}:{name} is not a function. Name one that returns an env or (env, policy).")
        yield function
    finally:
        sys.path.remove(str(folder))
