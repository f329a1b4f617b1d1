"""Handing the switch to each Python that the program starts, by its environment. This imports no PyTorch."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from .log import log

FOLDER = "MPS_TRANSFORMS_SWITCH"
"""Set while the switch is on, to the folder of its log."""

_STARTUP = str(Path(__file__).with_name("startup"))


def pass_on() -> Callable[[], None]:
    """Open the log, and put `startup/sitecustomize.py` first on the path of new Pythons. Return what undoes that."""
    undo = contextlib.ExitStack()
    if log.folder is None:
        folder = tempfile.mkdtemp(prefix="mps-transforms-")
        log.open(Path(folder))
        atexit.register(undo.close)
        undo.callback(atexit.unregister, undo.close)
        undo.callback(log.open, None)
        undo.callback(_remove, folder, os.getpid())
        undo.callback(os.environ.pop, FOLDER, None)
        undo.callback(lambda: _set_path([each for each in _path() if each != _STARTUP]))
        os.environ[FOLDER] = folder
        _set_path([_STARTUP, *_path()])
    return undo.close


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the exit handlers.
        shutil.rmtree(folder, ignore_errors=True)


def _path() -> list[str]:
    return os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []


def _set_path(folders: list[str]) -> None:
    os.environ.pop("PYTHONPATH", None)
    os.environ.update({"PYTHONPATH": os.pathsep.join(folders)} if folders else {})
