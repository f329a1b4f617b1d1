"""Which device to use, why one is absent, and who may use it."""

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

# Recognising the errors that come from a device.


_PATTERNS = {
    "float64": r"MPS.*float64|float64.*MPS",
    "no-kernel": r"not currently implemented for the MPS",
    "cuda": r"not compiled with CUDA|Cannot initialize CUDA|no NVIDIA driver|No CUDA GPUs",
    "device": (  # PyTorch's and tensordict's own words. A message that merely names two devices is something else.
        r"(?i)on the same device|two devices|allocated on MPS|expected it to be on GPU|expected on mps"
        r"|(mps|cuda)(:\d)? device type tensor to numpy|(MPS|cuda\.)FloatT"
        r"|(expected|attempted|found|got) .*\b(mps|cuda):\d.*\bcpu\b"
        r"|(expected|attempted|found|got) .*\bcpu\b.*\b(mps|cuda):\d"
    ),
}


def device_fault(error: BaseException) -> str | None:
    """`"float64"`, `"no-kernel"`, `"device"` for tensors on two devices, `"cuda"` for its absence, or `None`."""
    if not isinstance(error, RuntimeError | TypeError | AssertionError | ValueError):
        return None
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, str(error))), None)


CPU = torch.device("cpu")
DeviceLike = torch.device | str

_ACCELERATOR = re.compile(r"(mps|cuda)(:\d+)?")
_Result = TypeVar("_Result")

_mps_process: int | None = None
_copying: set[threading.Thread] = set()


def resolve_device(device: DeviceLike | None) -> torch.device:
    """The device as tensors report it, with its index. `None` means `mps`, else `cuda`, else the CPU."""
    if device is None:
        if (reason := why_no_mps()) is None:
            return resolve_device("mps")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        logging.getLogger("mps_transforms").warning("Using %s, not mps: %s.", device, reason)
    try:
        parsed = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("mps", "cuda", "cpu"):
        raise ValueError(
            f"Unknown device {device!r}. Use 'mps', 'cuda' or 'cpu', or leave it out for the best one here."
        )
    if parsed.type == "cpu":
        return CPU
    if (reason := _why_absent(parsed)) is not None:
        raise RuntimeError(f"Device '{device}' is not available: {reason}. Leave the device out for the best one here.")
    if parsed.type == "mps":
        claim_mps()
        return torch.device("mps", 0)
    return torch.device("cuda", torch.cuda.current_device() if parsed.index is None else parsed.index)


def available_device(saved: torch.device) -> torch.device:
    """`saved` if this machine has that device, and else the best one here. It is for unpickling on another machine."""
    return saved if saved.type == "cpu" or _why_absent(saved) is None else resolve_device(None)


def why_no_mps() -> str | None:
    """Why this process can't use `mps`, or `None` if it can."""
    if torch.backends.mps.is_available():
        return _why_too_old() if sys.platform == "darwin" else None
    if sys.platform != "darwin":
        return f"MPS needs macOS, and this machine runs {platform.system()}"
    if platform.machine() != "arm64":
        return "this Python is an Intel (x86_64) build; on Apple Silicon, install an arm64 build"
    if not torch.backends.mps.is_built():
        return "this PyTorch was built without MPS; install the macOS wheel with `pip install torch`"
    return (
        f"PyTorch finds no Metal GPU on macOS {platform.mac_ver()[0]}; it needs macOS 14 or later, "
        "and in a virtual machine macOS 15 and a torch other than 2.15"
    )


def is_accelerator(value: object) -> bool:
    """Whether `value` is `mps` or a CUDA device, by name or as a `torch.device`."""
    return isinstance(value, str | torch.device) and _ACCELERATOR.fullmatch(str(value)) is not None


def is_mps(value: object) -> bool:
    """The same, for `mps` alone."""
    return is_accelerator(value) and str(value).startswith("mps")


def names_the_device(value: object, name: object) -> bool:
    """Whether `value`, the attribute `name`, says where something is. Text might mean anything under another name."""
    return is_accelerator(value) and (type(value) is torch.device or "device" in str(name))


def is_on_device(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is on an accelerator. Functional modules keep meta tensors, which are nowhere."""
    return not (tensor.is_cpu or tensor.is_meta)


def device_of(policy: object) -> torch.device | None:
    """The device of a module's weights: an accelerator if any of them is on one."""
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, torch.nn.Module) else []
    return next((tensor.device for tensor in tensors if is_on_device(tensor)), CPU if tensors else None)


def claim_mps() -> None:
    """Refuse a forked child, and a thread that is known to run beside the program: Metal hangs or crashes in both.

    Any other thread may have been handed the device, as autograd's is, or an executor's that is waited for.
    """
    global _mps_process
    if _mps_process not in (None, os.getpid()):
        raise RuntimeError(
            "mps can't be used in a process that was forked after its parent used it. Keep workers on the CPU: "
            "call mps_ready(ParallelEnv(n, make_env)) in the parent, or use the 'spawn' start method."
        )
    _mps_process = os.getpid()
    _upstream.mend_downloads()
    if threading.current_thread() is not threading.main_thread() and (job := _upstream.background_job()):
        raise RuntimeError(
            f"mps supports one thread at a time, and TorchRL runs {job} in the background. With a prefetching replay "
            "buffer, write ready_buffer(buffer). For an Evaluator, call install() first. "
            "Keep other background work on the CPU."
        )


def alone_on_mps(copy: Callable[[], _Result]) -> _Result:
    """Run `copy`, unless another thread is in the middle of one (pytorch#197805)."""
    claim_mps()
    thread = threading.current_thread()
    try:
        _copying.add(thread)
        if len(_copying) > 1 and (others := [each.name for each in list(_copying) if each is not thread]):
            raise RuntimeError(
                f"mps supports one thread at a time, and '{thread.name}' and '{others[0]}' both use it now. "
                "Let one of them do the device's work, or wait for each to finish."
            )
        return copy()
    finally:
        _copying.discard(thread)


def refuse_default_device() -> None:
    """A simulator's adapter builds tensors without naming a device, so a default device would drag it along."""
    if (default := torch.get_default_device()).type != "cpu":
        raise RuntimeError(
            f"torch.set_default_device('{default.type}') would put the simulator's own tensors on the device. "
            f"Remove that call and move the networks instead: policy.to('{default.type}')."
        )


def _why_too_old() -> str | None:
    """torch 2.16 installs on macOS 14 and reports a device there, but its kernels are built for macOS 15."""
    system = platform.mac_ver()[0]
    if system.partition(".")[0] != "14" or torch.__version__ < "2.16.0.dev0":
        return None
    fix = "update macOS, or run `pip install 'torch<2.15'`"  # 2.15 names macOS 15 too, though it is built for 14.
    return f"torch {torch.__version__} needs macOS 15, and this is {system}; {fix}"


def _why_absent(device: torch.device) -> str | None:
    if device.type == "mps":
        return why_no_mps() or ("a Mac has one GPU, 'mps:0'" if device.index else None)
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU" if torch.backends.cuda.is_built() else "this PyTorch was built without CUDA"
    count = torch.cuda.device_count()
    return f"this machine has {count} CUDA GPU(s)" if (device.index or 0) >= count else None
