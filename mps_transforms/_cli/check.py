"""Diagnose an env, or with no argument test this machine's device."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch

from .._builder.simulator import make_env
from .._diagnosis.diagnose import diagnose
from .._diagnosis.env_checks import failure
from .._diagnosis.report import Report
from .._transfer.devices import resolve_device
from .machine import is_software_device, machine
from .self_checks import SELF_CHECKS
from .targets import env_and_policy, function_named, imported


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
    if named := function_named(args.target):
        with imported(*named) as function:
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
    env, policy = env_and_policy(made)
    return diagnose(lambda: env, policy, device=device)  # It closes an env that comes from a function.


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
