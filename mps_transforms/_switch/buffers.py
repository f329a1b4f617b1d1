"""Hooks on a replay buffer's changes, writes and samples, at any of which it may meet `mps`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.data import ReplayBuffer

from .. import _upstream
from .._buffers.ready_buffer import FRAME_WRITES, WRITES, Ready, call_with_cpu_arguments, is_local, make_ready
from .._buffers.storage import named_device, stores_on_datas_device
from .._diagnosis.reasons import Reason, Write, reason_for
from .._hook import Hook, overriding
from .._transfer.devices import is_mps, resolve_device
from .._transfer.tensors import NARROW
from .._transfer.trees import accelerator_of, tensors_in, uploaded
from .log import log

_CHANGES = ("_init", "append_transform", "insert_transform", "set_storage", "set_sampler", "set_rng")


def hooks() -> Iterator[Hook]:
    for name in (*WRITES, "update_tensordict_priority"):
        yield from (Hook(cls, name, functools.partial(_write, name)) for cls in overriding(ReplayBuffer, name))
    yield from (Hook(ReplayBuffer, name, _change) for name in _CHANGES)
    yield from (Hook(cls, "_sample", _read) for cls in overriding(ReplayBuffer, "_sample"))


def fill_from(buffer: Any, device: torch.device) -> None:
    """Prepare `buffer` for a collector that writes on the CPU what TorchRL's would write on `device`."""
    if is_local(buffer) and (isinstance(buffer, Ready) or _step_in(Write(buffer, None, "collector", is_mps(device)))):
        buffer.sample_path.declare(device if is_mps(device) and stores_on_datas_device(buffer) else None)


def _write(name: str, stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_stock(buffer):
        return stock(buffer, *args, **kwargs)
    data, is_on_mps = next(iter((*args, *kwargs.values())), None), is_mps(named_device(buffer))
    if name not in ("add", "extend"):
        data = (args, kwargs)
    comes_from_mps = is_mps(accelerator_of(data))
    if (is_on_mps or comes_from_mps) and _step_in(Write(buffer, data, name, comes_from_mps)):
        return call_with_cpu_arguments(buffer, name, stock, *args, **kwargs)
    if is_on_mps and name in FRAME_WRITES and any(tensor.dtype in NARROW for tensor in tensors_in(data)):
        args, kwargs = uploaded((args, kwargs), resolve_device("mps"))
    return stock(buffer, *args, **kwargs)


def _change(stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(buffer, *args, **kwargs)
    if _is_stock(buffer) and not _upstream.is_being_built(buffer):
        _step_in(Write(buffer))
    return result


def _read(stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchRL reads a first sample itself before it prefetches, which shows if a transform reaches the device."""
    result = stock(buffer, *args, **kwargs)
    if _is_stock(buffer) and _upstream.prefetches(buffer) and is_mps(accelerator_of(result[0])):
        log.note("replay buffer", buffer, Reason.PREFETCH)
        make_ready(buffer).early = 0
    return result


def _is_stock(buffer: Any) -> bool:
    return not (torch.compiler.is_compiling() or isinstance(buffer, Ready)) and is_local(buffer)


def _step_in(write: Write) -> bool:
    if (reason := reason_for(write)) is not None:
        log.note("replay buffer", write.buffer, reason)
        make_ready(write.buffer)
    return reason is not None
