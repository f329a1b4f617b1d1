"""Which files are the program's own. This imports no PyTorch."""

from __future__ import annotations

import functools
import sysconfig
from pathlib import Path

_STDLIB = sysconfig.get_path("stdlib")  # The first call imports a module, so it can't be made from an import hook.


@functools.lru_cache(maxsize=4096)
def is_the_programs(module: str, file: str) -> bool:
    """Whether `file`, which holds `module`, is part of the program, and not of Python or an installed package."""
    return not (
        module.partition(".")[0] in ("torch", "tensordict", "torchrl", "mps_transforms")  # Editable ones lie anywhere.
        or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
        or file.startswith((_STDLIB, "<frozen"))
    )
