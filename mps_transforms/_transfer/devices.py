"""Choosing a device, explaining why one is absent, and recognising devices in values and in error messages.

It also guards `mps` against two uses that make Metal hang or crash: use in a forked child, and use by two threads at
once. An *accelerator* is `mps` or a CUDA GPU.
"""

from __future__ import annotations

import logging
import os
import platform
import re
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from .. import _upstream

CPU = torch.device("cpu")
DeviceLike = torch.device | str

_Result = TypeVar("_Result")


# Choosing a device.


def resolve_device(device: DeviceLike | None) -> torch.device:
    """Check that `device` is available, and return it as tensors report it: `"mps"` becomes `mps:0`.

    `None` means the best device on this machine: `mps`, else `cuda`, else the CPU.
    """
    if device is None:
        device = _best_device()
    parsed = _parse(device)
    if parsed.type == "cpu":
        return CPU
    reason = _why_absent(parsed)
    if reason is not None:
        raise RuntimeError(f"Device '{device}' is not available: {reason}. Leave the device out for the best one here.")
    if parsed.type == "mps":
        check_mps_use()
        return torch.device("mps", 0)
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    return torch.device("cuda", index)


def available_device(saved: torch.device) -> torch.device:
    """Return the device `saved` in a pickle if this machine has it, and otherwise this machine's best device."""
    if saved.type == "cpu" or _why_absent(saved) is None:
        return saved
    return resolve_device(None)


def why_no_mps() -> str | None:
    """Explain why this process can't use `mps`, or return `None` if it can."""
    if torch.backends.mps.is_available():
        return _why_macos_is_too_old() if sys.platform == "darwin" else None
    if sys.platform != "darwin":
        return f"MPS needs macOS, and this machine runs {platform.system()}"
    if platform.machine() != "arm64":
        return "this Python is an Intel (x86_64) build; on Apple Silicon, install an arm64 build"
    if not torch.backends.mps.is_built():
        return "this PyTorch was built without MPS; install the macOS wheel with `pip install torch`"
    return (
        f"PyTorch finds no Metal GPU on macOS {_macos_version()}; it needs macOS 14 or later, "
        "and in a virtual machine macOS 15 and a torch other than 2.15"
    )


def refuse_default_device() -> None:
    """Raise if `torch.set_default_device` has chosen a device other than the CPU.

    TorchRL's env adapters build tensors without naming a device, so an env meant for the CPU would end up elsewhere.
    """
    default = torch.get_default_device()
    if default.type != "cpu":
        raise RuntimeError(
            f"torch.set_default_device('{default.type}') would put the simulator's own tensors on the device. "
            f"Remove that call and move the networks instead: policy.to('{default.type}')."
        )


def _best_device() -> str:
    """Name the best available device, and log the reason if that isn't `mps`."""
    reason = why_no_mps()
    if reason is None:
        return "mps"
    fallback = "cuda" if torch.cuda.is_available() else "cpu"
    logging.getLogger("mps_transforms").warning("Using %s, not mps: %s.", fallback, reason)
    return fallback


def _parse(device: DeviceLike) -> torch.device:
    """Read a device, ignoring case and surrounding spaces. Raise `ValueError` unless it is of a supported type."""
    try:
        parsed = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("mps", "cuda", "cpu"):
        raise ValueError(
            f"Unknown device {device!r}. Use 'mps', 'cuda' or 'cpu', or leave it out for the best one here."
        )
    return parsed


def _why_absent(device: torch.device) -> str | None:
    """Explain why the accelerator `device` can't be used, or return `None` if it can."""
    index = device.index or 0
    if device.type == "mps":
        reason = why_no_mps()
        if reason is None and index > 0:
            return "a Mac has one GPU, 'mps:0'"
        return reason
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU" if torch.backends.cuda.is_built() else "this PyTorch was built without CUDA"
    count = torch.cuda.device_count()
    return f"this machine has {count} CUDA GPU(s)" if index >= count else None


def _why_macos_is_too_old() -> str | None:
    """Detect torch 2.16 or later on macOS 14, where it reports a device although its kernels need macOS 15."""
    macos = _macos_version()
    major, _, _ = macos.partition(".")
    if major != "14" or torch.__version__ < "2.16.0.dev0":  # `torch.__version__` compares as a version, not as text.
        return None
    # The advice skips torch 2.15: it is built for macOS 14, but officially requires macOS 15 too.
    advice = "update macOS, or run `pip install 'torch<2.15'`"
    return f"torch {torch.__version__} needs macOS 15, and this is {macos}; {advice}"


def _macos_version() -> str:
    release, _, _ = platform.mac_ver()
    return release


# Recognising devices.

_ACCELERATOR_NAME = re.compile(r"(mps|cuda)(:\d+)?")

# For each kind of device error, a pattern for the messages of PyTorch and tensordict. The first match decides.
_FAULT_PATTERNS = {
    "float64": r"MPS.*float64|float64.*MPS",
    "no-kernel": r"not currently implemented for the MPS",
    "cuda": r"not compiled with CUDA|Cannot initialize CUDA|no NVIDIA driver|No CUDA GPUs",
    # These are specific phrases, since an unrelated error may happen to name two devices.
    "device": (
        r"(?i)on the same device|two devices|allocated on MPS|expected it to be on GPU|expected on mps"
        r"|(mps|cuda)(:\d)? device type tensor to numpy"
        r"|(MPS|cuda\.)FloatT"  # As in "Input type (MPSFloatType)" or "weight type (torch.cuda.FloatTensor)".
        r"|(expected|attempted|found|got) .*\b(mps|cuda):\d.*\bcpu\b"
        r"|(expected|attempted|found|got) .*\bcpu\b.*\b(mps|cuda):\d"
    ),
}


def is_accelerator(value: object) -> bool:
    """Whether `value` is `mps` or a CUDA device, as a string or as a `torch.device`."""
    return isinstance(value, str | torch.device) and _ACCELERATOR_NAME.fullmatch(str(value)) is not None


def is_mps(value: object) -> bool:
    """Whether `value` is `mps`, as a string or as a `torch.device`."""
    return is_accelerator(value) and str(value).startswith("mps")


def names_the_device(value: object, name: object) -> bool:
    """Whether an object's attribute, called `name` and set to `value`, selects an accelerator.

    A string such as `"mps"` might be a mere label, so it counts only if `name` contains "device".
    """
    return is_accelerator(value) and (type(value) is torch.device or "device" in str(name))


def is_on_device(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is on an accelerator. A meta tensor, such as a functional module's placeholder, is not."""
    return not (tensor.is_cpu or tensor.is_meta)


def device_of(policy: object) -> torch.device | None:
    """Return the first accelerator that a module has weights on, else the CPU. Without any weights, return `None`."""
    if not isinstance(policy, torch.nn.Module):
        return None
    tensors = [*policy.parameters(), *policy.buffers()]
    for tensor in tensors:
        if is_on_device(tensor):
            return tensor.device
    return CPU if tensors else None


def device_fault(error: BaseException) -> str | None:
    """Classify an error by its message, or return `None` if it isn't about a device.

    The kinds are `"float64"` (which `mps` lacks), `"no-kernel"` (an operator that `mps` lacks), `"cuda"` (CUDA is
    absent) and `"device"` (a tensor is on the wrong device).
    """
    if not isinstance(error, RuntimeError | TypeError | AssertionError | ValueError):
        return None
    for kind, pattern in _FAULT_PATTERNS.items():
        if re.search(pattern, str(error)):
            return kind
    return None


# Guarding `mps` against forks and threads.

_pid_using_mps: int | None = None  # A forked child inherits its parent's value, and so notices the fork.
_copying_threads: set[threading.Thread] = set()


def check_mps_use() -> None:
    """Record that this process uses `mps`. Raise in a forked child, or in one of TorchRL's background threads.

    Those threads run while the main thread uses the device. Other threads are allowed, since the main thread may be
    blocked until they finish, as it is for autograd's thread or for an executor's result.
    """
    global _pid_using_mps
    if _pid_using_mps not in (None, os.getpid()):
        raise RuntimeError(
            "mps can't be used in a process that was forked after its parent used it. Keep workers on the CPU: "
            "call mps_ready(ParallelEnv(n, make_env)) in the parent, or use the 'spawn' start method."
        )
    _pid_using_mps = os.getpid()
    # On the first call, this patches `TensorDict.to("cpu")`, which corrupts non-contiguous tensors from `mps`.
    _upstream.mend_downloads()
    if threading.current_thread() is threading.main_thread():
        return
    job = _upstream.background_job()  # The function for which TorchRL started this thread, or else `None`.
    if job:
        raise RuntimeError(
            f"mps supports one thread at a time, and TorchRL runs {job} in the background. With a prefetching replay "
            "buffer, write ready_buffer(buffer). For an Evaluator, call install() first. "
            "Keep other background work on the CPU."
        )


def alone_on_mps(copy: Callable[[], _Result]) -> _Result:
    """Run `copy`, a transfer to or from `mps`. Raise if another thread is transferring too (pytorch#197805)."""
    check_mps_use()
    thread = threading.current_thread()
    try:
        _copying_threads.add(thread)
        for other in list(_copying_threads):  # A snapshot, since other threads may change the set meanwhile.
            if other is not thread:
                raise RuntimeError(
                    f"mps supports one thread at a time, and '{thread.name}' and '{other.name}' both use it now. "
                    "Let one of them do the device's work, or wait for each to finish."
                )
        return copy()
    finally:
        _copying_threads.discard(thread)
