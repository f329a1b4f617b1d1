"""Recognising the errors that come from a device."""

from __future__ import annotations

import re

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
