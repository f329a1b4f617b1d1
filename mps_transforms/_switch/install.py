"""`install`: put every hook in place, here and in the processes that start from here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
import torchrl

from .. import _upstream
from .._diagnosis.errors import add_note
from .._hook import Hook
from .children import pass_on
from .sources import check_device, read_sources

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


def install(device: str | torch.device | None = None) -> Switch:
    """From here on, stock TorchRL code that asks for `mps` works. Code that doesn't is left as it is.

    Args:
        device: With `"mps"`, the program's own modules that are imported from here on, and a notebook's later cells,
            choose `mps` where they choose CUDA.

    Returns:
        A handle, whose `uninstall()` or `with` block undoes this call. A second call can add only the `device`.
    """
    global _current
    check_device(device)
    if ".".join(torchrl.__version__.split(".")[:2]) != KNOWN:
        raise RuntimeError(
            f"install() knows TorchRL {KNOWN}, and this is {torchrl.__version__}. Run pip install "
            f"'torchrl=={KNOWN}.*', or use mps_ready, make_collector and ready_buffer."
        )
    with contextlib.ExitStack() as undo:
        if _current is None:
            from . import background, buffers, collectors, envs, learners  # These are slow to import.

            parts = envs, collectors, buffers, background, learners
            for hook in (Hook(sys, "excepthook", _report), *(hook for part in parts for hook in part.hooks())):
                undo.callback(hook.apply())
            undo.callback(_forget)
            undo.callback(pass_on())
            _upstream.mend_downloads()
        if device is not None:
            undo.callback(read_sources(rewrites=True))
        switch = Switch(undo.pop_all())
    _current = _current or switch
    return switch


def _forget() -> None:
    global _current
    _current = None


def _report(stock: Callable[..., None], kind: type, error: BaseException, traceback: Any) -> None:
    add_note(error)
    stock(kind, error, traceback)
