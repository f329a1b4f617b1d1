"""Turning the switch on later: when TorchRL is imported, and in spawned processes. This imports no PyTorch."""

from __future__ import annotations

import importlib.abc
import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Callable
from typing import Any

from .hook import Hook
from .record import record


def install_with_torchrl() -> None:
    """Install once TorchRL is there. Importing it sets the start method, and reads variables that a program may set."""
    record.start()
    SPAWN.apply()
    after_import("torchrl", _install)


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


class _InstallsWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _start_in_child, (record.memory, "torchrl" in sys.modules)


def _prepare(stock: Callable[..., dict[str, Any]], name: str) -> dict[str, Any]:
    """A spawned process reads this before it imports the program again."""
    return stock(name) | {"mps_transforms": _InstallsWhenUnpickled()}


def _start_in_child(memory: Any, at_once: bool) -> None:
    record.memory = memory
    if at_once:
        _install()
    else:
        install_with_torchrl()


def _install() -> None:
    from .install import install

    install()


SPAWN = Hook(multiprocessing.spawn, "get_preparation_data", _prepare)
