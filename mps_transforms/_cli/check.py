"""Diagnose an env, or with no argument test this machine's device."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .._builder.simulator import make_env
from .._diagnosis.diagnose import diagnose
from .._diagnosis.env_checks import failure
from .._diagnosis.report import Report
from .._transfer.devices import resolve_device
from .machine import is_software_device, machine
from .self_checks import SELF_CHECKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="ENV_ID | module:function",
        help="a Gymnasium id, or module:function or path/to/file.py:function that returns an env or (env, policy)",
    )
    parser.add_argument("--device", help="mps, cuda or cpu (default: mps, and its absence is a failure)")


def run(args: argparse.Namespace) -> int:
    """Print the machine and the results. The status is 1 if there is a finding or a failed self-check."""
    if args.target is None:
        return _test_machine(resolve_device(args.device), args.device is not None)
    if args.target.endswith(".py"):
        raise ValueError(f"Name the function that makes the env too, as in {args.target}:make_env.")
    # A Gymnasium id may name a module too, as in ale_py:ALE/Pong-v5, but what follows is no Python name.
    if named := re.fullmatch(r"(.+):([^\W\d][\w.]*)", args.target.strip()):
        with _imported(*named.groups()) as function:
            report = _diagnose_function(function, args.device)
    else:
        env = make_env(args.target)
        report = diagnose(lambda: env, device=args.device)
    _print_table(machine(resolve_device(args.device)))
    print(f"\n{args.target}: {report}")
    return 0 if report.ok else 1


def _diagnose_function(function: Callable[[], Any], device: str | None) -> Report:
    try:
        made = function()
    except Exception as error:
        return Report([failure("build", error, f"env = mps_ready({getattr(function, '__name__', 'make_env')})")])
    env, policy = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if policy is not None and not callable(policy):
        raise ValueError(f"The function must return an env or (env, policy), and its policy is {policy!r}.")
    return diagnose(lambda: env, policy, device=device)  # It closes an env that comes from a function.


@contextlib.contextmanager
def _imported(source: str, name: str) -> Iterator[Callable[[], Any]]:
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


def _test_machine(device: torch.device, chosen: bool) -> int:
    facts = machine(device)
    passed = chosen or device.type == "mps"
    print("Paste this block into a bug report:\n\n```text")
    _print_table(facts)
    print()
    for name, self_check in SELF_CHECKS.items():
        try:
            self_check(device)
            result = "ok"
        except Exception as error:
            passed, result = False, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}"
        _print_table({name: result})
    print("```")
    if is_software_device(device):
        print("These checks ran on the software device. They say nothing about Apple hardware.")
    elif not chosen and device.type != "mps":
        print(f"mps is unavailable, so these checks ran on {device.type}. Pass --device {device.type} to accept that.")
    return 0 if passed else 1


def _print_table(rows: dict[str, str]) -> None:
    for label, value in rows.items():
        print(f"{label:<15} {value}", flush=True)
