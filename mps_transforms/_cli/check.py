"""The `check` command: diagnose the user's env and policy or, with no argument, test this machine's device.

Either way it prints the hardware and the versions, for a bug report. `bench` and `ppo` print those facts too.
The *software device* is an imitation of `mps` that computes on the CPU. This project's tests use it on Linux.
To *narrow* is to convert float64 to float32, and complex128 to complex64, since `mps` lacks the wider types.
`SafeDeviceCast(device)` narrows a tensordict and moves it to `device`.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import StepCounter

from .._collectors.make_collector import make_collector
from .._diagnosis.diagnose import diagnose
from .._diagnosis.env_checks import finding_for_error
from .._diagnosis.report import Report
from .._envs.mps_ready import mps_ready
from .._envs.simulator import make_env
from .._transfer.devices import CPU, resolve_device, why_no_mps
from .._transforms.casts import SafeDeviceCast
from .arguments import imported_function, parse_function_name, split_env_and_policy

SUMMARY = "Find what keeps an env or a policy from working on mps. With no argument, test this machine's device."

_REPORTED_PACKAGES = ("mps-transforms", "torch", "torchrl", "tensordict", "gymnasium", "numpy")
_REPORTED_VARIABLES = ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_HIGH_WATERMARK_RATIO")

_TEST_ENV = "Pendulum-v1"
_TEST_FRAMES = 20
_POLICY_TOLERANCE = 1e-3  # A network rounds differently on the device and on the CPU.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="ENV_ID | module:function",
        help="Diagnose the env with this Gymnasium id, or what this function returns: an env or (env, policy). "
        "The function may also be named as path/to/file.py:function.",
    )
    parser.add_argument(
        "--device",
        help="Check on mps, cuda or cpu. The default is the first of these that is available. "
        "Without this option, the test of the machine fails if mps is unavailable.",
    )


def run(args: argparse.Namespace) -> int:
    """Print the machine's facts and the results. Return 1 if a problem was found, and 0 otherwise."""
    if args.target is None:
        return _test_machine(resolve_device(args.device), is_device_explicit=args.device is not None)
    function_name = parse_function_name(args.target)
    if function_name is None:
        env = make_env(args.target)
        report = diagnose(lambda: env, device=args.device)  # `diagnose` closes an env that it gets from a function.
    else:
        with imported_function(function_name) as function:
            report = _diagnose_function(function, args.device)
    _print_table(machine_facts(resolve_device(args.device)))
    print(f"\n{args.target}: {report}")
    return 0 if report.ok else 1


def _diagnose_function(function: Callable[[], Any], device: str | None) -> Report:
    """Diagnose what the user's `function` returns. If it raises, the report has that error as its only finding."""
    try:
        result = function()
    except Exception as error:
        suggested_code = f"env = mps_ready({getattr(function, '__name__', 'make_env')})"
        return Report([finding_for_error("build", error, suggested_code)])
    env, policy = split_env_and_policy(result)
    return diagnose(lambda: env, policy, device=device)


def _test_machine(device: torch.device, is_device_explicit: bool) -> int:
    """Run every self-check on `device`, print the results, and return the exit status."""
    facts = machine_facts(device)
    lacks_mps = not is_device_explicit and device.type != "mps"
    has_failed = lacks_mps
    print("Paste this block into a bug report:\n\n```text")
    _print_table(facts)
    print()
    for name, self_check in SELF_CHECKS.items():
        try:
            self_check(device)
            result = "ok"
        except Exception as error:
            has_failed = True
            result = f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}"
        _print_table({name: result})
    print("```")
    if is_software_device(device):
        print("These checks ran on the software device. They say nothing about Apple hardware.")
    elif lacks_mps:
        print(f"mps is unavailable, so these checks ran on {device.type}. Pass --device {device.type} to accept that.")
    return 1 if has_failed else 0


def _print_table(rows: dict[str, str]) -> None:
    for label, value in rows.items():
        print(f"{label:<15} {value}", flush=True)


def _check_narrowing(device: torch.device) -> None:
    """Check that an upload narrows floats and complex numbers, and keeps an integer that needs 64 bits."""
    values = torch.linspace(-1e6, 1e6, 101, dtype=torch.float64) / 3  # Thirds, which float32 has to round.
    data = TensorDict(real=values, nested={"complex": values * 1j}, count=torch.tensor(2**40 + 1))
    expected = TensorDict(real=values.float(), nested={"complex": values.float() * 1j}, count=data["count"])
    _assert_matches(SafeDeviceCast(device)(data), expected, device)


def _check_round_trip(device: torch.device) -> None:
    """Check the downloads that MPS is known to have got wrong: strided views, and booleans at an unaligned offset."""
    data = TensorDict(values=torch.arange(35.0).view(5, 7), flags=torch.arange(35).view(5, 7) % 3 == 0)
    for view in (lambda x: x, lambda x: x[:, -1], lambda x: x[1], lambda x: x.T):
        _assert_matches(SafeDeviceCast(device)(data).apply(view), data.apply(view), device)


def _check_seeded_rollout(device: torch.device) -> None:
    """Check that a rollout on `device` equals the rollout on the CPU with the same seed."""
    policy = _fixed_policy()

    def rollout_on(rollout_device: torch.device) -> TensorDictBase:
        env = mps_ready(_TEST_ENV, StepCounter(), device=rollout_device)
        env.set_seed(0)
        with torch.no_grad():
            rollout = env.rollout(_TEST_FRAMES, copy.deepcopy(policy).to(rollout_device))
        env.close()
        return rollout

    _assert_matches(rollout_on(device), rollout_on(CPU), device, _POLICY_TOLERANCE)


def _check_workers(device: torch.device) -> None:
    """Check that a worker process acts with the current weights, and that its batches arrive on `device`."""
    policy = _fixed_policy().to(device)
    env = mps_ready(_TEST_ENV, device=device)
    collector = make_collector(
        env, policy, num_collectors=1, frames_per_batch=_TEST_FRAMES, total_frames=2 * _TEST_FRAMES
    )
    try:
        for batch in collector:
            with torch.no_grad():
                expected = SafeDeviceCast(CPU)(policy(batch.select("observation")).select("action"))
                _assert_matches(batch.select("action"), expected, device, _POLICY_TOLERANCE)
                next(policy.parameters()).neg_()  # The worker must use these changed weights for the second batch.
    finally:
        collector.shutdown()


# Short tests of this library on a device. Each raises if the device gives a wrong answer.
SELF_CHECKS: dict[str, Callable[[torch.device], None]] = {
    "narrowing": _check_narrowing,
    "round trip": _check_round_trip,
    "seeded rollout": _check_seeded_rollout,
    "workers": _check_workers,
}


def _fixed_policy() -> TensorDictModule:
    """Build a deterministic policy for `_TEST_ENV`, with arbitrary fixed weights."""
    layer = nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.tensor([[0.3, -0.5, -0.2]]), "bias": torch.tensor([0.1])})
    return TensorDictModule(nn.Sequential(layer, nn.Tanh()), ["observation"], ["action"])


def _assert_matches(
    actual: TensorDictBase, expected: TensorDictBase, device: torch.device, tolerance: float = 0.0
) -> None:
    """Assert that `actual` is on `device`, and has the dtypes and values of `expected`, which is on the CPU."""
    downloaded = SafeDeviceCast(CPU)(actual)
    for key, value in expected.items(include_nested=True, leaves_only=True):
        if actual[key].device != device or actual[key].dtype != value.dtype:
            raise AssertionError(f"{key!r} is {actual[key].dtype} on {actual[key].device}")
        message = f"{key!r} has wrong values"
        torch.testing.assert_close(downloaded[key], value, rtol=tolerance, atol=tolerance, msg=message)


def machine_facts(device: torch.device) -> dict[str, str]:
    """Describe `device`, this computer and the installed packages. No fact names a user or a path."""
    facts = {"device": describe_device(device)}
    if device.type != "mps":
        reason = why_no_mps()
        if reason is not None:
            facts["mps"] = f"unavailable: {reason}"
    macos_version, _, _ = platform.mac_ver()
    system = f"macOS {macos_version}" if sys.platform == "darwin" else platform.system()
    facts["processor"] = f"{_processor_name()}, {os.cpu_count()} cores"
    facts["system"] = f"{system} ({platform.machine()})"
    facts["python"] = platform.python_version()
    facts |= {package: _installed_version(package) for package in _REPORTED_PACKAGES}
    facts |= {name: os.environ[name] for name in _REPORTED_VARIABLES if name in os.environ}
    return facts


def describe_device(device: torch.device) -> str:
    """Name the device and its hardware, as in "mps (Apple M2)"."""
    if is_software_device(device):
        return "mps (software device on the CPU, not an Apple GPU)"
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    if device.type == "mps":
        return f"mps ({_processor_name()})"
    return device.type


def is_software_device(device: torch.device) -> bool:
    """Tell whether `device` is the imitation of `mps`. The real device exists only on macOS."""
    return device.type == "mps" and sys.platform != "darwin"


def _processor_name() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            label, _, value = line.partition(":")
            if label.startswith("model name"):
                return value.strip()
    return platform.processor() or platform.machine()


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
