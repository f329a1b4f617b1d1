"""A replacement for `torch.cuda` that describes a machine with one GPU, which is `mps`.

Under `--device mps`, the program's own code is rewritten to use this module wherever it uses `torch.cuda`.
Each public name here replaces the function of that name in `torch.cuda`. Any other name is looked up in the real
`torch.cuda`. PyTorch is imported only when a function is called, because the program must be the first to import it.
"""

from __future__ import annotations

import contextlib
import os
import types
from typing import Any


def _torch() -> Any:
    import torch

    return torch


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def get_device_name(device: Any = None) -> str:
    return "mps"


def get_device_capability(device: Any = None) -> tuple[int, int]:
    """Return the lowest version, so that the program turns on no feature of a particular CUDA GPU."""
    return 0, 0


def get_device_properties(device: Any = None) -> types.SimpleNamespace:
    """Return the name, the capability and the memory. A Mac's GPU uses the machine's main memory."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return types.SimpleNamespace(name=get_device_name(), major=0, minor=0, total_memory=memory)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def synchronize(device: Any = None) -> None:
    _torch().mps.synchronize()


def empty_cache() -> None:
    _torch().mps.empty_cache()


def memory_allocated(device: Any = None) -> int:
    return _torch().mps.current_allocated_memory()


def memory_reserved(device: Any = None) -> int:
    return _torch().mps.driver_allocated_memory()


def seed() -> None:
    _torch().mps.seed()


def manual_seed(seed: int) -> None:
    _torch().mps.manual_seed(seed)


def get_rng_state(device: Any = None) -> Any:
    return _torch().mps.get_rng_state()


def set_rng_state(new_state: Any, device: Any = None) -> None:
    _torch().mps.set_rng_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[Any]) -> None:
    for state in new_states:
        set_rng_state(state)


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that does nothing, since there is no other GPU to select."""
    return contextlib.nullcontext()


def _do_nothing(device: Any = None) -> None:
    """With one GPU there is none to select, and `torch.mps` has no peak statistics to reset."""


init = set_device = reset_peak_memory_stats = _do_nothing
seed_all = seed
manual_seed_all = manual_seed
# `torch.mps` keeps no peak figures, so these give the current ones.
max_memory_allocated = memory_allocated
max_memory_reserved = memory_reserved

# Every public function above. The rewriter reads this list to learn which names of `torch.cuda` have an equivalent.
__all__ = [
    name
    for name, value in dict(globals()).items()
    if isinstance(value, types.FunctionType) and not name.startswith("_")
]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # The import system asks for `__path__`, and that must not import PyTorch.
        raise AttributeError(name)
    return getattr(_torch().cuda, name)
