"""Telling the files of the user's program from the files of Python and of installed packages.

Reports use this to point at the user's own line, and `mps-transforms run` to rewrite only the user's modules.
This module is needed before the program has imported PyTorch, so it imports no PyTorch itself.
"""

from __future__ import annotations

import functools
import os
import sysconfig
from pathlib import Path

# These are recognised by name, since an editable install can lie in any folder.
_KNOWN_PACKAGES = ("torch", "tensordict", "torchrl", "mps_transforms")


@functools.lru_cache(maxsize=4096)
def is_program_file(module: str, file: str) -> bool:
    """Whether `file`, the source of the module named `module`, is part of the user's program."""
    package, _, _ = module.partition(".")
    folders = Path(file).parts
    is_installed = package in _KNOWN_PACKAGES or "site-packages" in folders or "dist-packages" in folders
    is_standard = file.startswith(_STDLIB_FOLDERS) or file.startswith("<frozen")  # As in "<frozen runpy>".
    return not (is_installed or is_standard)


def _standard_library_folders() -> tuple[str, ...]:
    """List each spelling of the standard library's folder.

    Homebrew's Python is installed behind a symbolic link. `sysconfig` names the link while modules are loaded from its
    target, so the folder of a module that has really been loaded is listed too.
    """
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(functools.__file__)]
    folders += [os.path.realpath(folder) for folder in folders]
    # The final separator keeps a neighbour such as `python3.13-projects` from matching `python3.13`.
    return tuple(os.path.join(folder, "") for folder in folders)


# Computed up front: the first call to `sysconfig` imports a module, and `is_program_file` runs inside import hooks,
# which must not import.
_STDLIB_FOLDERS = _standard_library_folders()
