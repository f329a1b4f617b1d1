"""Passes the switch, that is, the hooks of `install()`, on to every Python process that the program starts.

It travels in two environment variables. `PYTHONPATH` makes a child run `startup/sitecustomize.py` as it starts, and
`MPS_TRANSFORMS_SWITCH` tells that file to turn the switch on. This module imports no PyTorch.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from .log import log

LOG_FOLDER_VARIABLE = "MPS_TRANSFORMS_SWITCH"
"""Set while the switch is on. Its value is the temporary folder in which all processes record what they have logged."""

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def pass_switch_to_children() -> Callable[[], None]:
    """Open the shared log and set both variables, unless the log is open already. Return an undo function."""
    undo = contextlib.ExitStack()
    if log.folder is not None:
        return undo.close

    atexit.register(undo.close)
    undo.callback(atexit.unregister, undo.close)

    folder = tempfile.mkdtemp(prefix="mps-transforms-")
    log.open(Path(folder))
    undo.callback(log.open, None)
    undo.callback(_remove_folder, folder, owner_pid=os.getpid())

    os.environ[LOG_FOLDER_VARIABLE] = folder
    undo.callback(os.environ.pop, LOG_FOLDER_VARIABLE, None)

    _set_python_path([_STARTUP_FOLDER, *_python_path()])
    undo.callback(_remove_startup_folder_from_python_path)
    return undo.close


def _remove_folder(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits the exit handlers, and must leave its parent's folder.
        shutil.rmtree(folder, ignore_errors=True)


def _remove_startup_folder_from_python_path() -> None:
    _set_python_path([folder for folder in _python_path() if folder != _STARTUP_FOLDER])


def _python_path() -> list[str]:
    value = os.environ.get("PYTHONPATH")
    return value.split(os.pathsep) if value else []


def _set_python_path(folders: list[str]) -> None:
    if folders:
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    else:
        os.environ.pop("PYTHONPATH", None)
