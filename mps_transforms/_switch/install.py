"""`install`: put every hook in place, here and in the processes that start from here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, Self

import torchrl

from .. import _upstream
from .._diagnosis.errors import add_note
from .._hook import Hook
from .children import pass_on

KNOWN = "0.15"

_current: Switch | None = None


class Switch:
    """What `install` returns. As a context manager, it uninstalls at the end of the block."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def uninstall(self) -> None:
        """Take the hooks out again. Envs, collectors and buffers that were made meanwhile keep working."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if error[1] is not None:
            add_note(error[1])
        self.uninstall()


def install() -> Switch:
    """From here on, stock TorchRL code that asks for `mps` works. Code that doesn't is left as it is.

    Returns:
        A handle, whose `uninstall()` or `with` block undoes this call. A second call changes nothing, and neither does
        undoing that one.
    """
    global _current
    if ".".join(torchrl.__version__.split(".")[:2]) != KNOWN:
        raise RuntimeError(
            f"install() knows TorchRL {KNOWN}, and this is {torchrl.__version__}. Run pip install "
            f"'torchrl=={KNOWN}.*', or use mps_ready, make_collector and ready_buffer."
        )
    with contextlib.ExitStack() as undo:
        if _current is None:
            from . import background, buffers, collectors, envs, trainers  # The trainers take a while to import.

            parts = envs, collectors, buffers, background, trainers
            for hook in (Hook(sys, "excepthook", _report), *(hook for part in parts for hook in part.hooks())):
                undo.callback(hook.apply())
            undo.callback(_forget)
            undo.callback(pass_on())
            _upstream.mend_downloads()
        switch = Switch(undo.pop_all())
    _current = _current or switch
    return switch


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext mps_transforms`."""
    shell.mps_transforms = install()
    shell.events.register("post_run_cell", _report_cell)


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext mps_transforms`."""
    shell.events.unregister("post_run_cell", _report_cell)
    shell.mps_transforms.uninstall()


def _forget() -> None:
    global _current
    _current = None


def _report(stock: Callable[..., None], kind: type, error: BaseException, traceback: Any) -> None:
    add_note(error)
    stock(kind, error, traceback)


def _report_cell(result: Any) -> None:
    if result.error_in_exec is not None and (note := add_note(result.error_in_exec)):
        print(note, file=sys.stderr)
