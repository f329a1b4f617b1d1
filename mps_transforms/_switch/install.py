"""`install()` turns on the *switch*: patches to TorchRL that let an unmodified program run on `mps`.

Each patch is a `Hook`, which replaces one method with a handler. The handler gets `stock`, the unpatched method,
followed by that method's own arguments. The switch also applies in every Python process that the program starts.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import torch
import torchrl

from .. import _upstream
from .._diagnosis.errors import add_note
from .._hook import Hook
from .children import pass_switch_to_children
from .sources import inspect_program_code

_SUPPORTED_TORCHRL = "0.15"

_is_installed = False


def install(device: str | torch.device | None = None) -> Switch:
    """From here on, unmodified TorchRL code that asks for `mps` works. Code that doesn't is left as it is.

    Args:
        device: With `"mps"`, the program's own modules that are imported from here on, and a notebook's later cells,
            are rewritten to choose `mps` where they choose CUDA.

    Returns:
        A handle, whose `uninstall()` or `with` block undoes this call. If the hooks are in place already, this call
        adds only the rewriting that `device` asks for, and its handle undoes only that.

    Example:
        with install():
            env = GymEnv("Hopper-v5", device="mps")  # Without install(), its float64 observations fail on mps.
            print(env.reset()["observation"].dtype)  # torch.float32
    """
    if device is not None and str(device) not in ("mps", "mps:0"):
        raise ValueError(f"The device can only be 'mps', not {device!r}. Leave it out to keep the program's choice.")
    _check_torchrl_version()
    with contextlib.ExitStack() as undo:  # On an error, this undoes the steps that have been taken.
        if not _is_installed:
            _apply_hooks(undo)
        if device is not None:
            stop_rewriting = inspect_program_code(rewrites=True)
            undo.callback(stop_rewriting)
        return Switch(undo.pop_all())


class Switch:
    """What `install` returns. As a context manager, it uninstalls at the end of the block."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def uninstall(self) -> None:
        """Take the hooks out again. Envs, collectors and buffers that were made meanwhile keep working."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            add_note(error)  # The hook on `sys.excepthook` will be gone when the error gets there.
        self.uninstall()


def _check_torchrl_version() -> None:
    """Refuse any other minor version, because the hooks patch TorchRL's private methods."""
    major_and_minor = ".".join(torchrl.__version__.split(".")[:2])
    if major_and_minor != _SUPPORTED_TORCHRL:
        raise RuntimeError(
            f"install() knows TorchRL {_SUPPORTED_TORCHRL}, and this is {torchrl.__version__}. Run pip install "
            f"'torchrl=={_SUPPORTED_TORCHRL}.*', or use mps_ready, make_collector and ready_buffer."
        )


def _apply_hooks(undo: contextlib.ExitStack) -> None:
    """Apply every hook, and add to `undo` the functions that remove them."""
    from . import background, buffers, collectors, envs, learners  # These are slow to import.

    hooks = [Hook(sys, "excepthook", _report_uncaught_error)]
    for module in (envs, collectors, buffers, background, learners):
        hooks.extend(module.hooks())
    for hook in hooks:
        remove_hook = hook.apply()
        undo.callback(remove_hook)
    _set_installed(True)
    undo.callback(_set_installed, False)
    stop_passing_to_children = pass_switch_to_children()
    undo.callback(stop_passing_to_children)
    # This patch is never removed. Without it, a tensordict's `to("cpu")` corrupts non-contiguous tensors from `mps`.
    _upstream.mend_downloads()


def _set_installed(is_installed: bool) -> None:
    global _is_installed
    _is_installed = is_installed


def _report_uncaught_error(stock: Callable[..., None], kind: type, error: BaseException, traceback: Any) -> None:
    """If the device caused `error`, add a note with the program's line and the repair before Python prints it."""
    add_note(error)
    stock(kind, error, traceback)
