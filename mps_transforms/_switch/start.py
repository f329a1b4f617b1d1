"""Calls `install()`, which patches TorchRL for `mps`, at the moment when the program itself imports TorchRL.

`mps-transforms run` and the program's child processes start here. They can't import TorchRL early, because that sets
multiprocessing's start method and reads environment variables, and the program may want to set either first. For the
same reason this module imports no PyTorch.
"""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._own_code import is_program_file
from .children import LOG_FOLDER_VARIABLE, pass_switch_to_children
from .log import log
from .sources import inspect_program_code, is_rewriting, rewritten_tree


def install_with_torchrl(rewrites: bool = False) -> None:
    """Arrange for `install()` to run when TorchRL is imported. `rewrites` turns the program's CUDA code into `mps`."""
    pass_switch_to_children()
    inspect_program_code(rewrites)
    after_import("torchrl", _install)


def start_in_child_process() -> None:
    """If the parent process has called `install()`, do the same here and share its log. `sitecustomize` calls this."""
    if LOG_FOLDER_VARIABLE not in os.environ:
        return
    log.open(Path(os.environ[LOG_FOLDER_VARIABLE]))
    install_with_torchrl()
    if _main_script_needs_rewriting():
        _restart_under_run_command()


def _main_script_needs_rewriting() -> bool:
    """Whether this process is `python script.py`, and the script has CUDA code that should become `mps`."""
    script = sys.argv[0]
    if not is_rewriting() or not os.path.isfile(script):
        return False
    path = os.path.abspath(script)
    return is_program_file("__main__", path) and rewritten_tree(Path(path).read_bytes(), path) is not None


def _restart_under_run_command() -> None:
    """Replace this process with `mps-transforms run script.py`, since no import hook sees Python's main script."""
    before_script = sys.orig_argv[1 : -len(sys.argv)]
    python_options = [option for option in before_script if option != "--"]
    os.execv(sys.executable, [sys.executable, *python_options, "-m", "mps_transforms", "run", "--", *sys.argv])


def _install() -> None:
    from .install import install

    install()


def after_import(name: str, callback: Callable[[], Any]) -> None:
    """Call `callback` as soon as the module `name` has been imported."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Lets the other finders find one module, and makes its loader call `callback` after running it."""

    def __init__(self, name: str, callback: Callable[[], Any]) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # The search below asks every finder, including this one.
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        exec_module = spec.loader.exec_module

        def exec_module_and_call_back(module: Any) -> None:
            exec_module(module)
            sys.meta_path.remove(self)
            self._callback()

        spec.loader.exec_module = exec_module_and_call_back
        return spec
