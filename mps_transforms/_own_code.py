"""Which files are the program's own. This imports no PyTorch."""

from __future__ import annotations

import functools
import os
import sysconfig
from pathlib import Path


def _standard_library_folders() -> tuple[str, ...]:
    """List each spelling of the standard library's folder.

    Homebrew's Python is installed behind a symbolic link. `sysconfig` names the link while modules are loaded from its
    target, so the folder of a module that has really been loaded is listed too.
    """
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(functools.__file__)]
    folders += [os.path.realpath(folder) for folder in folders]
    # The final separator keeps a neighbour such as `python3.13-projects` from matching `python3.13`.
    return tuple(os.path.join(folder, "") for folder in folders)


# `is_program_file` runs inside import hooks, which must not import. The first call to `sysconfig` does, so it is here.
_STDLIB_FOLDERS = _standard_library_folders()


@functools.lru_cache(maxsize=4096)
def is_program_file(module: str, file: str) -> bool:
    """Whether `file`, which holds `module`, is part of the program, and not of Python or an installed package."""
    return not (
        module.partition(".")[0] in ("torch", "tensordict", "torchrl", "mps_transforms")  # Editable ones lie anywhere.
        or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
        or file.startswith((*_STDLIB_FOLDERS, "<frozen"))
    )
