"""The private names that `diagnose` reads, each with its reason. tests/diagnosis/test_internals.py pins them."""

from __future__ import annotations

import functools
import re
from importlib import resources

from torchrl.data import ReplayBuffer

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts in a module's `__dict__` whose entries users write as attributes."""

# MPS sends the first two to the CPU by itself. PyTorch picks the others only for CPU tensors.
_NO_KERNEL_NEEDED = re.compile("embedding_renorm|_linalg_svd|mkldnn|_for_cpu|_native_multi|_transformer_|_fused_sdp")


def prefetches(replay_buffer: ReplayBuffer) -> bool:
    """Whether samples are made on other threads. The `prefetch` argument has no public attribute."""
    return replay_buffer._prefetch


@functools.cache
def operators_without_mps_kernel() -> frozenset[str]:
    """Names without overloads, from the table that PyTorch is built from: only a macOS build registers MPS kernels."""
    table = resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    backends: dict[str, set[str]] = {}
    for line in table.splitlines():
        if declared := re.match(r"- func: (\w+)", line):
            current = backends.setdefault(declared[1], set())
        elif dispatch := re.match(r" {4}(\w[\w, ]*):", line):
            current.update(dispatch[1].replace(",", " ").split())
    lacking = (name for name, keys in backends.items() if "CPU" in keys and "MPS" not in keys)
    return frozenset(name for name in lacking if not _NO_KERNEL_NEEDED.search(name))
