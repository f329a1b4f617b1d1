"""Bringing a buffer's storage to the CPU, where any thread and any sampler can read it."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import is_tensor_collection

from .. import _upstream
from .._transfer.devices import CPU, is_accelerator, resolve_device
from .._transfer.trees import accelerator_of, downloaded


def stored_on(buffer: Any) -> torch.device | None:
    """The accelerator that the storage of `buffer` is on, or was on before it was brought down."""
    if members := _upstream.members(buffer):
        return next(filter(None, map(stored_on, members)), None)
    if (named := named_device(buffer)) is None:
        found = accelerator_of(_upstream.contents(buffer.storage))
    else:
        found = resolve_device(named) if is_accelerator(named) else None
    return found or getattr(getattr(buffer, "sample_path", None), "declared", None)


def stores_on_datas_device(buffer: Any) -> bool:
    """Whether stock TorchRL would keep frames on whichever device they come from."""
    return named_device(buffer) is None


def bring_down(buffer: Any) -> None:
    """Move the storage of `buffer` to the CPU with all that it holds."""
    for member in _upstream.members(buffer):
        bring_down(member)
    storage = buffer.storage
    if named_device(buffer) != CPU and (contents := _upstream.contents(storage)) is not None:
        _upstream.set_contents(storage, downloaded(contents))
    if not stores_on_datas_device(buffer):
        storage.device = CPU
    for part in (storage, buffer.writer, buffer.sampler):
        vars(part).update(downloaded({name: each for name, each in vars(part).items() if torch.is_tensor(each)}))
    _upstream.pin_no_memory(buffer)


def like_the_stored_frames(frames: Any, buffer: Any) -> Any:
    """`frames` with each float in the dtype that the storage of `buffer` has for its key. TorchRL refuses any other.

    A dataset may have laid the storage out in float64, whereas an env's frames are float32, or the other way round.
    A collector also names its batch's dimension "time", and a dataset's storage then refuses any new group of keys.
    """
    stored = _upstream.contents(buffer.storage)
    if not is_tensor_collection(stored):
        return frames
    dtypes = {key: leaf.dtype for key, leaf in stored.items(True, True) if _is_float(leaf)}

    def convert(data: Any) -> Any:
        if not is_tensor_collection(data):
            return data
        leaves = {key: data.get(key, None) for key in dtypes}
        changed = [key for key, leaf in leaves.items() if _is_float(leaf) and leaf.dtype != dtypes[key]]
        has_other_names = any(data.names) and not any(stored.names)
        data = data.copy() if changed or has_other_names else data
        if has_other_names:
            data.names = None
        for key in changed:
            data.set(key, leaves[key].to(dtypes[key]))
        return data

    return _upstream.tree_map(convert, frames, is_leaf=is_tensor_collection)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def named_device(buffer: Any) -> torch.device | None:
    """The device that the storage of `buffer` was given, if any."""
    device = getattr(buffer.storage, "device", None)
    return None if device in (None, "auto") else torch.device(device)
