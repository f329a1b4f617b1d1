"""The IPython extension that `%load_ext mps_transforms` loads.

It calls `install()`, which patches TorchRL to work on `mps`, and adds three things for notebooks: the `%mps_transforms`
magic, advice under a cell that fails because of the device, and an `init_stats` that lets its cell be run again.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torchrl.envs import ObservationNorm

from .._diagnosis.errors import add_note
from .._hook import Hook
from .install import install
from .sources import inspect_program_code

_on_unload = contextlib.ExitStack()


def load_ipython_extension(shell: Any) -> None:
    """Handle `%load_ext mps_transforms`."""
    switch = install()
    _on_unload.callback(switch.uninstall)
    stop_reading_cells = inspect_program_code(rewrites=False)  # This suggests the magic when a cell chooses CUDA.
    _on_unload.callback(stop_reading_cells)
    remove_hook = Hook(ObservationNorm, "init_stats", _repeatable_init_stats).apply()
    _on_unload.callback(remove_hook)
    shell.events.register("post_run_cell", _explain_cell_error)
    _on_unload.callback(shell.events.unregister, "post_run_cell", _explain_cell_error)
    shell.register_magic_function(_device_magic, "line", "mps_transforms")
    _on_unload.callback(shell.magics_manager.magics["line"].pop, "mps_transforms")


def unload_ipython_extension(shell: Any) -> None:
    """Handle `%unload_ext mps_transforms`."""
    _on_unload.close()


def _device_magic(line: str) -> None:
    """`%mps_transforms --device mps`: the cells after this one choose mps where they choose CUDA."""
    without_comment = line.partition("#")[0]
    words = without_comment.replace("=", " ").split()
    if len(words) != 2 or words[0].lstrip("-") != "device":
        raise ValueError(f"Write %mps_transforms --device mps, not {line!r}.")
    switch = install(device=words[1].strip("'\""))
    _on_unload.callback(switch.uninstall)


def _repeatable_init_stats(stock: Callable[..., None], norm: ObservationNorm, *args: Any, **kwargs: Any) -> None:
    """Clear any earlier statistics before calling `stock`, TorchRL's `init_stats`, which refuses a second call."""
    if not norm.initialized:
        return stock(norm, *args, **kwargs)
    old_loc, old_scale = norm.loc, norm.scale
    norm.loc = nn.UninitializedBuffer().to(old_loc.device)
    norm.scale = nn.UninitializedBuffer().to(old_scale.device)
    try:
        stock(norm, *args, **kwargs)
    except BaseException:
        norm.loc, norm.scale = old_loc, old_scale
        raise
    norm.container.empty_cache()  # The env's cached specs have bounds from the old statistics.


def _explain_cell_error(result: Any) -> None:
    """Print the repair for an error that the device has caused. IPython has already shown the traceback."""
    if result.error_in_exec is None:
        return
    note = add_note(result.error_in_exec)
    if note:
        print(note, file=sys.stderr)
