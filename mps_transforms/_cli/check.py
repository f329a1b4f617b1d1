"""Diagnose an env, or with no argument test this machine's device."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import StepCounter

from .._collectors.make_collector import make_collector
from .._diagnosis.diagnose import diagnose
from .._diagnosis.env_checks import failure
from .._diagnosis.report import Report
from .._envs.mps_ready import mps_ready
from .._envs.simulator import make_env
from .._transfer.devices import CPU, resolve_device
from .._transforms.casts import SafeDeviceCast
from .arguments import env_and_policy, function_named, imported
from .machine import is_software_device, machine

# Short trials of the library on a real device. Each raises if the device gives a wrong answer.


_ENV = "Pendulum-v1"
_FRAMES = 20


def _narrowing(device: torch.device) -> None:
    wide = torch.linspace(-1e6, 1e6, 101, dtype=torch.float64) / 3
    data = TensorDict(real=wide, nested={"complex": wide * 1j}, count=torch.tensor(2**40 + 1))
    narrow = TensorDict(real=wide.float(), nested={"complex": wide.float() * 1j}, count=data["count"])
    _compare(SafeDeviceCast(device)(data), narrow, device)


def _round_trip(device: torch.device) -> None:
    """Strided views and odd-sized flags are the downloads that MPS has got wrong."""
    data = TensorDict(values=torch.arange(35.0).view(5, 7), flags=torch.arange(35).view(5, 7) % 3 == 0)
    for view in (lambda x: x, lambda x: x[:, -1], lambda x: x[1], lambda x: x.T):
        _compare(SafeDeviceCast(device)(data).apply(view), data.apply(view), device)


def _seeded_rollout(device: torch.device) -> None:
    policy, rollouts = _policy(), []
    for place in (device, CPU):
        env = mps_ready(_ENV, StepCounter(), device=place)
        env.set_seed(0)
        with torch.no_grad():
            rollouts.append(env.rollout(_FRAMES, copy.deepcopy(policy).to(place)))
        env.close()
    _compare(rollouts[0], rollouts[1], device, tolerance=1e-3)


def _workers(device: torch.device) -> None:
    """A worker acts with the learner's weights, also after they change, and its batch arrives on the device."""
    policy = _policy().to(device)
    env = mps_ready(_ENV, device=device)
    collector = make_collector(env, policy, num_collectors=1, frames_per_batch=_FRAMES, total_frames=2 * _FRAMES)
    try:
        for batch in collector:
            with torch.no_grad():
                expected = SafeDeviceCast(CPU)(policy(batch.select("observation")).select("action"))
                _compare(batch.select("action"), expected, device, tolerance=1e-3)
                next(policy.parameters()).neg_()
    finally:
        collector.shutdown()


SELF_CHECKS: dict[str, Callable[[torch.device], None]] = {
    "narrowing": _narrowing,
    "round trip": _round_trip,
    "seeded rollout": _seeded_rollout,
    "workers": _workers,
}


def _policy() -> TensorDictModule:
    layer = nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.tensor([[0.3, -0.5, -0.2]]), "bias": torch.tensor([0.1])})
    return TensorDictModule(nn.Sequential(layer, nn.Tanh()), ["observation"], ["action"])


def _compare(actual: TensorDictBase, expected: TensorDictBase, device: torch.device, tolerance: float = 0.0) -> None:
    fetched = SafeDeviceCast(CPU)(actual)
    for key, value in expected.items(True, True):
        if actual[key].device != device or actual[key].dtype != value.dtype:
            raise AssertionError(f"{key!r} is {actual[key].dtype} on {actual[key].device}")
        torch.testing.assert_close(fetched[key], value, rtol=tolerance, atol=tolerance, msg=f"{key!r} has wrong values")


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
