"""Turning the switch on later, when TorchRL is imported. This imports no PyTorch."""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._own_code import is_program_file
from .children import FOLDER, pass_on
from .log import log
from .sources import DEVICE, read_sources, rewritten


def install_with_torchrl(rewrites: bool = False) -> None:
    """Install once TorchRL is there. Importing it sets the start method, and reads variables that a program may set."""
    pass_on()
    read_sources(rewrites)
    after_import("torchrl", _install)


def start_as_a_child() -> None:
    """Take the switch from the process that has started this one."""
    if FOLDER in os.environ:
        log.open(Path(os.environ[FOLDER]))
        install_with_torchrl()
        _restart_for_the_script()


def _restart_for_the_script() -> None:
    """Python compiles the script that it is given out of any hook's sight. So become `run`, if that would change it."""
    script = sys.argv[0]
    if DEVICE in os.environ and os.path.isfile(script) and is_program_file("__main__", path := os.path.abspath(script)):
        options = [each for each in sys.orig_argv[1 : -len(sys.argv)] if each != "--"]
        if rewritten(Path(path).read_bytes(), path) is not None:
            os.execv(sys.executable, [sys.executable, *options, "-m", "mps_transforms", "run", "--", *sys.argv])


def after_import(name: str, then: Callable[[], Any]) -> None:
    """Call `then` as soon as the module `name` has been imported."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Watcher(name, then))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[], Any]) -> None:
        self._name, self._then, self._is_asking = name, then, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_go_on(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader.exec_module = execute_and_go_on
        return spec


def _install() -> None:
    from .install import install

    install()
