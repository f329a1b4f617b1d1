"""The IPython extension: the switch, its notes under a cell, and cells that can be run again."""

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
from .sources import read_sources

_loaded = contextlib.ExitStack()


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext mps_transforms`."""
    _loaded.callback(install().uninstall)
    _loaded.callback(read_sources(rewrites=False))
    _loaded.callback(Hook(ObservationNorm, "init_stats", _init_stats_again).apply())
    shell.events.register("post_run_cell", _report_cell)
    _loaded.callback(shell.events.unregister, "post_run_cell", _report_cell)
    shell.register_magic_function(_choose_device, "line", "mps_transforms")
    _loaded.callback(shell.magics_manager.magics["line"].pop, "mps_transforms")


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext mps_transforms`."""
    _loaded.close()


def _choose_device(line: str) -> None:
    """`%mps_transforms --device mps`: the cells after this one choose mps where they choose CUDA."""
    words = line.partition("#")[0].replace("=", " ").split()
    if len(words) != 2 or words[0].lstrip("-") != "device":
        raise ValueError(f"Write %mps_transforms --device mps, not {line!r}.")
    _loaded.callback(install(words[1].strip("'\"")).uninstall)


def _init_stats_again(stock: Callable[..., None], norm: ObservationNorm, *args: Any, **kwargs: Any) -> None:
    """TorchRL refuses a second call."""
    if not norm.initialized:
        return stock(norm, *args, **kwargs)
    before = norm.loc, norm.scale
    norm.loc, norm.scale = (nn.UninitializedBuffer().to(each.device) for each in before)
    try:
        stock(norm, *args, **kwargs)
    except BaseException:
        norm.loc, norm.scale = before
        raise
    norm.container.empty_cache()


def _report_cell(result: Any) -> None:
    if result.error_in_exec is not None and (note := add_note(result.error_in_exec)):
        print(note, file=sys.stderr)
