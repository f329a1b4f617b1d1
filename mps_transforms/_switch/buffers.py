"""Hooks that make a replay buffer ready when it meets `mps`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.data import ReplayBuffer

from .. import _upstream
from .._acting.mentions import is_mps, mentions_mps
from .._buffers.ready import WRITES, Ready, is_local, make_ready, write_down
from .._buffers.storage import stored_on
from .._transfer.pytrees import accelerator_of
from .._transforms.stack import flatten
from .hook import Hook, overriding
from .record import record


def hooks() -> Iterator[Hook]:
    for name in (*WRITES, "update_tensordict_priority"):
        yield from (Hook(cls, name, functools.partial(_write, name)) for cls in overriding(ReplayBuffer, name))
    for name in ("_init", "append_transform", "insert_transform", "set_storage"):
        yield Hook(ReplayBuffer, name, _change)
    yield from (Hook(cls, "_sample", _read) for cls in overriding(ReplayBuffer, "_sample"))


def _write(name: str, stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    if not (_is_stock(buffer) and is_mps(accelerator_of((args, kwargs)))):
        return stock(buffer, *args, **kwargs)
    _step_in(buffer)
    return write_down(buffer, name, stock, *args, **kwargs)


def _change(stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(buffer, *args, **kwargs)
    if _is_stock(buffer) and (
        is_mps(stored_on(buffer)) or mentions_mps([t.clone() for t in flatten(buffer.transform)])
    ):
        _step_in(buffer)
    return result


def _read(stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchRL reads a first sample itself before it prefetches, which shows if a transform reaches the device."""
    result = stock(buffer, *args, **kwargs)
    if _is_stock(buffer) and _upstream.prefetches(buffer) and is_mps(accelerator_of(result[0])):
        _step_in(buffer)
        buffer.route.early = 0
    return result


def _is_stock(buffer: Any) -> bool:
    return not (torch.compiler.is_compiling() or isinstance(buffer, Ready)) and is_local(buffer)


def _step_in(buffer: Any) -> None:
    record.note("replay buffer", buffer)
    make_ready(buffer)
