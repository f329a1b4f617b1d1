"""Which device to use, why one is absent, and who may use it."""

from __future__ import annotations

import logging
import os
import platform
import sys
import threading

import torch

CPU = torch.device("cpu")
DeviceLike = torch.device | str

_mps_user: tuple[int, threading.Thread] | None = None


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


def why_no_mps() -> str | None:
    """Why this process can't use `mps`, or `None` if it can."""
    if torch.backends.mps.is_available():
        return None
    if sys.platform != "darwin":
        return f"MPS needs macOS, and this machine runs {platform.system()}"
    if platform.machine() != "arm64":
        return "this Python is an Intel (x86_64) build; on Apple Silicon, install an arm64 build"
    if not torch.backends.mps.is_built():
        return "this PyTorch was built without MPS; install the macOS wheel with `pip install torch`"
    return f"PyTorch finds no Metal GPU on macOS {platform.mac_ver()[0]}; it needs macOS 14 or later, outside a VM"


def is_on_device(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is on an accelerator. Functional modules keep meta tensors, which are nowhere."""
    return not (tensor.is_cpu or tensor.is_meta)


def device_of(policy: object) -> torch.device | None:
    """The device of a module's weights: an accelerator if any of them is on one."""
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, torch.nn.Module) else []
    return next((tensor.device for tensor in tensors if is_on_device(tensor)), CPU if tensors else None)


def claim_mps() -> None:
    """Refuse a second thread and a forked child: Metal crashes or hangs in both (pytorch#197805)."""
    global _mps_user
    if _mps_user is not None and _mps_user[0] != os.getpid():
        raise RuntimeError(
            "mps can't be used in a process that was forked after its parent used it. Keep workers on the CPU: "
            "call mps_ready(ParallelEnv(n, make_env)) in the parent, or use the 'spawn' start method."
        )
    thread = threading.current_thread()
    if _mps_user is None or not _mps_user[1].is_alive():
        _mps_user = (os.getpid(), thread)
    elif _mps_user[1] is not thread:
        raise RuntimeError(
            f"mps supports one thread, and '{thread.name}' would be the second. With a prefetching replay buffer, "
            "drop prefetch=, or take the cast out of the buffer and call it on each sample: cast(buffer.sample())."
        )


def refuse_default_device() -> None:
    """A simulator's adapter builds tensors without naming a device, so a default device would drag it along."""
    if (default := torch.get_default_device()).type != "cpu":
        raise RuntimeError(
            f"torch.set_default_device('{default.type}') would put the simulator's own tensors on the device. "
            f"Remove that call and move the networks instead: policy.to('{default.type}')."
        )


def _why_absent(device: torch.device) -> str | None:
    if device.type == "mps":
        return why_no_mps() or ("a Mac has one GPU, 'mps:0'" if device.index else None)
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU" if torch.backends.cuda.is_built() else "this PyTorch was built without CUDA"
    count = torch.cuda.device_count()
    return f"this machine has {count} CUDA GPU(s)" if (device.index or 0) >= count else None
