"""Bringing a buffer's storage to the CPU, where any thread and any sampler can read it."""

from __future__ import annotations

from typing import Any

import torch

from .. import _upstream
from .._transfer.devices import CPU, is_accelerator, resolve_device
from .._transfer.pytrees import accelerator_of, brought_down


def stored_on(buffer: Any) -> torch.device | None:
    """The accelerator that the storage of `buffer` is on, or was on before it was brought down."""
    if members := _upstream.members(buffer):
        return next(filter(None, map(stored_on, members)), None)
    if (named := named_device(buffer)) is None:
        found = accelerator_of(_upstream.contents(buffer.storage))
    else:
        found = resolve_device(named) if is_accelerator(named) else None
    return found or getattr(getattr(buffer, "sample_path", None), "declared", None)


def follows_its_data(buffer: Any) -> bool:
    """Whether stock TorchRL would keep frames on whichever device they come from."""
    return named_device(buffer) is None


def bring_down(buffer: Any) -> None:
    """Move the storage of `buffer` to the CPU with all that it holds."""
    for member in _upstream.members(buffer):
        bring_down(member)
    storage = buffer.storage
    if named_device(buffer) != CPU and (contents := _upstream.contents(storage)) is not None:
        _upstream.set_contents(storage, brought_down(contents))
    if not follows_its_data(buffer):
        storage.device = CPU
    for part in (storage, buffer.writer, buffer.sampler):
        vars(part).update(brought_down({name: each for name, each in vars(part).items() if torch.is_tensor(each)}))
    _upstream.pin_no_memory(buffer)


def named_device(buffer: Any) -> torch.device | None:
    """The device that the storage of `buffer` was given, if any."""
    device = getattr(buffer.storage, "device", None)
    return None if device in (None, "auto") else torch.device(device)
