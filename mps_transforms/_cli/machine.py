"""The hardware and the versions that a bug report or a benchmark has to name."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

from .._transfer.devices import why_no_mps

_PACKAGES = ("mps-transforms", "torch", "torchrl", "tensordict", "gymnasium", "numpy")
_SETTINGS = ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_HIGH_WATERMARK_RATIO")


def is_software_device(device: torch.device) -> bool:
    """Whether `device` is an imitation of MPS that computes on the CPU. The real one exists only on macOS."""
    return device.type == "mps" and sys.platform != "darwin"


def machine(device: torch.device) -> dict[str, str]:
    """Labelled facts about `device`, this computer and the installed packages. None names a user or a path."""
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    facts = {"device": describe(device)}
    if device.type != "mps" and (reason := why_no_mps()) is not None:
        facts["mps"] = f"unavailable: {reason}"
    facts |= {
        "processor": f"{_processor()}, {os.cpu_count()} cores",
        "system": f"{system} ({platform.machine()})",
        "python": platform.python_version(),
    }
    facts |= {name: _version(name) for name in _PACKAGES}
    return facts | {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def describe(device: torch.device) -> str:
    """The device and its hardware."""
    if is_software_device(device):
        return "mps (software device on the CPU, not an Apple GPU)"
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"mps ({_processor()})" if device.type == "mps" else device.type


def _processor() -> str:
    with contextlib.suppress(OSError, StopIteration, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
