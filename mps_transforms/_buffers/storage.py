"""Moving a replay buffer's storage to the CPU, where any thread and any sampler can read it, and writing to it."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import is_tensor_collection

from .. import _upstream
from .._transfer.devices import CPU, is_accelerator, resolve_device
from .._transfer.trees import accelerator_of, downloaded


def move_storage_to_cpu(buffer: Any) -> None:
    """Move the frames of `buffer` to the CPU, with the tensors of its storage, its writer and its sampler."""
    for sub_buffer in _upstream.sub_buffers(buffer):  # Only a `ReplayBufferEnsemble` has any.
        move_storage_to_cpu(sub_buffer)
    storage = buffer.storage
    frames = _contents(storage)
    if frames is not None and named_device(buffer) != CPU:
        storage._storage = downloaded(frames)  # No public call moves a storage.
    if named_device(buffer) is not None:
        storage.device = CPU
    for part in (storage, buffer.writer, buffer.sampler):
        tensors = {name: value for name, value in vars(part).items() if torch.is_tensor(value)}
        vars(part).update(downloaded(tensors))
    buffer._pin_memory = False  # Samples are uploaded by this package, which has no use for pinned memory.


def named_device(buffer: Any) -> torch.device | None:
    device = getattr(buffer.storage, "device", None)
    return None if device in (None, "auto") else torch.device(device)


def has_no_named_device(buffer: Any) -> bool:
    """Whether unmodified TorchRL would store frames on whichever device they come from."""
    return named_device(buffer) is None


def stored_on(buffer: Any) -> torch.device | None:
    """Return the GPU that the storage of `buffer` is on, or was on before `ready_buffer` moved it, or else `None`."""
    sub_buffers = _upstream.sub_buffers(buffer)
    if sub_buffers:
        devices = (stored_on(sub_buffer) for sub_buffer in sub_buffers)
        return next((device for device in devices if device is not None), None)
    named = named_device(buffer)
    if named is None:
        current = accelerator_of(_contents(buffer.storage))
    else:
        current = resolve_device(named) if is_accelerator(named) else None
    if current is None and hasattr(buffer, "sample_path"):
        # `ready_buffer` has moved this storage to the CPU, and has noted the storage's original device.
        return buffer.sample_path.declared
    return current


def like_the_stored_frames(frames: Any, buffer: Any) -> Any:
    """Return `frames` with each tensordict in it adapted to the storage of `buffer`, which would otherwise refuse it.

    This matters when a buffer gets both a dataset and an env's frames, since the first write fixes the layout.
    Each float is converted to the stored dtype of its key: one source may be float64, and the other float32.
    Dimension names, such as a collector's "time", are dropped if the storage has none: a mismatch of names makes the
    storage refuse any nested key that it doesn't have yet.
    """
    stored = _contents(buffer.storage)
    if not is_tensor_collection(stored):
        return frames
    stored_leaves = stored.items(include_nested=True, leaves_only=True)
    dtypes = {key: leaf.dtype for key, leaf in stored_leaves if _is_float(leaf)}

    def adapt(data: Any) -> Any:
        if not is_tensor_collection(data):
            return data
        converted = {}
        for key, dtype in dtypes.items():
            leaf = data.get(key, None)
            if _is_float(leaf) and leaf.dtype != dtype:
                converted[key] = leaf.to(dtype)
        must_drop_names = any(data.names) and not any(stored.names)
        if converted or must_drop_names:
            data = data.copy()  # Leave the caller's tensordict as it is.
        if must_drop_names:
            data.names = None
        for key, leaf in converted.items():
            data.set(key, leaf)
        return data

    return _upstream.tree_map(adapt, frames, is_leaf=is_tensor_collection)


def _contents(storage: Any) -> Any:
    """Return the tensors or the list in which `storage` keeps its frames, unwritten rows included, or else `None`."""
    return vars(storage).get("_storage")  # Some storages, such as an ensemble's, have no such attribute.


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
