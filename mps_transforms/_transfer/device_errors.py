"""Recognising the errors that come from a device."""

from __future__ import annotations

import re

_PATTERNS = {
    "float64": r"MPS.*float64|float64.*MPS",
    "no-kernel": r"not currently implemented for the MPS",
    "device": (
        r"(?i)\b(mps|cuda)\b.*\bcpu\b|\bcpu\b.*(\bmps|\bcuda\b|to be on GPU)|two devices|allocated on MPS"
        r"|(mps|cuda)(:\d)? device type tensor to numpy|(MPS|cuda\.)FloatT|expected on mps"
    ),
    "cuda": r"not compiled with CUDA|Cannot initialize CUDA|no NVIDIA driver|No CUDA GPUs",
}


def device_fault(error: BaseException) -> str | None:
    """`"float64"`, `"no-kernel"`, `"device"` for tensors on two devices, `"cuda"` for its absence, or `None`."""
    if not isinstance(error, RuntimeError | TypeError | AssertionError | ValueError):
        return None
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, str(error))), None)
