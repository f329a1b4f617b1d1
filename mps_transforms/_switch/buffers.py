"""The hooks that `install()` puts on replay buffers, any of whose methods may be the first to meet `mps`.

A buffer stays *stock*, that is, unmodified TorchRL, while it works as it is. When `reason_for` finds that it wouldn't,
for example because it prefetches on a thread, a hook makes it *ready* in place. A ready buffer stores its frames on the
CPU, and uploads each sample as float32; its `sample_path` holds the settings for that.

Each handler gets `stock`, the unpatched method, followed by that method's own arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.data import ReplayBuffer

from .. import _upstream
from .._buffers.ready_buffer import FRAME_WRITES, WRITES, Ready, call_with_cpu_arguments, is_local, make_ready
from .._buffers.storage import has_no_named_device, named_device
from .._diagnosis.reasons import Reason, Write, reason_for
from .._hook import Hook, classes_defining
from .._transfer.devices import is_mps, resolve_device
from .._transfer.tensors import WIDE_TO_NARROW
from .._transfer.trees import accelerator_of, tensors_in, uploaded
from .log import log

_RECONFIGURING_METHODS = ("append_transform", "insert_transform", "set_storage", "set_sampler", "set_rng")

_ids_being_built: list[int] = []  # The `id` of each buffer whose `_init` is running.


def hooks() -> Iterator[Hook]:
    for name in (*WRITES, "update_tensordict_priority"):
        for cls in classes_defining(ReplayBuffer, name):
            yield Hook(cls, name, functools.partial(_write, name))
    yield Hook(ReplayBuffer, "_init", _build)
    for name in _RECONFIGURING_METHODS:
        yield Hook(ReplayBuffer, name, _reconfigure)
    for cls in classes_defining(ReplayBuffer, "_sample"):
        yield Hook(cls, "_sample", _sample)


def prepare_for_collector(buffer: Any, device: torch.device) -> None:
    """Prepare `buffer` for one of this package's collectors, which writes CPU frames where TorchRL's uses `device`."""
    if not is_local(buffer):  # It lives in another process.
        return
    write = Write(buffer, method="collector", comes_from_mps=is_mps(device))
    is_ready = isinstance(buffer, Ready) or _make_ready_if_needed(write)
    if is_ready and is_mps(device) and has_no_named_device(buffer):
        buffer.sample_path.declare(device)  # Stock TorchRL would store the frames on `device`, so samples go there.


def _write(name: str, stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    """Handle the method `name`, which writes frames or priorities."""
    if not _is_local_stock_buffer(buffer):
        return stock(buffer, *args, **kwargs)
    # The first argument of `add` and `extend` is the frames. Other methods may have tensors in any argument.
    arguments = (*args, *kwargs.values())
    data = next(iter(arguments), None) if name in ("add", "extend") else (args, kwargs)
    stores_on_mps = is_mps(named_device(buffer))
    comes_from_mps = is_mps(accelerator_of(data))
    if (stores_on_mps or comes_from_mps) and _make_ready_if_needed(Write(buffer, data, name, comes_from_mps)):
        return call_with_cpu_arguments(buffer, name, stock, *args, **kwargs)
    if stores_on_mps and name in FRAME_WRITES:
        has_float64 = any(tensor.dtype in WIDE_TO_NARROW for tensor in tensors_in(data))
        if has_float64:  # The storage's own move would fail, whereas `uploaded` converts to float32.
            args, kwargs = uploaded((args, kwargs), resolve_device("mps"))
    return stock(buffer, *args, **kwargs)


def _build(stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    """Handle `_init`, which makes the buffer's parts. It calls hooked methods while some parts are still missing."""
    _ids_being_built.append(id(buffer))
    try:
        result = stock(buffer, *args, **kwargs)
    finally:
        _ids_being_built.remove(id(buffer))
    _check_configuration(buffer)
    return result


def _reconfigure(stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(buffer, *args, **kwargs)
    _check_configuration(buffer)
    return result


def _check_configuration(buffer: Any) -> None:
    """Make `buffer` ready if its storage, its sampler or its transforms call for that, before any data is written."""
    if _is_local_stock_buffer(buffer) and id(buffer) not in _ids_being_built:
        _make_ready_if_needed(Write(buffer))


def _sample(stock: Callable[..., Any], buffer: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a prefetching buffer ready if its transforms turn out to move samples to `mps`.

    Only one thread may use `mps`. TorchRL reads the first sample on the caller's thread, so this check comes in time.
    """
    result = stock(buffer, *args, **kwargs)
    if _is_local_stock_buffer(buffer) and _upstream.prefetches(buffer):
        data, _info = result
        if is_mps(accelerator_of(data)):
            log.report_takeover("replay buffer", buffer, Reason.PREFETCH)
            sample_path = make_ready(buffer)
            sample_path.early = 0  # Let the prefetching threads run none of the transforms.
    return result


def _is_local_stock_buffer(buffer: Any) -> bool:
    """Whether `buffer` samples in this process and isn't ready yet. Under `torch.compile`, no buffer counts."""
    return not torch.compiler.is_compiling() and not isinstance(buffer, Ready) and is_local(buffer)


def _make_ready_if_needed(write: Write) -> bool:
    """Make the buffer of `write` ready if there is a reason to, and return whether there was."""
    reason = reason_for(write)
    if reason is None:
        return False
    log.report_takeover("replay buffer", write.buffer, reason)
    make_ready(write.buffer)
    return True
