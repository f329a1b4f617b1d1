"""Faults in a replay buffer. It is read by index, so its sampler doesn't advance."""

from __future__ import annotations

from collections.abc import Iterator

from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.envs import DeviceCastTransform

from .. import _upstream
from .._buffers.ready_buffer import Ready
from .._objects.preserve import preserved
from .._transfer.layers import flatten
from .._transfer.paths import Path, key_of
from .._transfer.tensors import MAX_ELEMENTS, NARROW
from .._transfer.trees import tensor_leaves
from .._transforms.casts import DeviceCast
from .report import SEE_TRACEBACK, Finding, listed


def check_buffer(buffer: ReplayBuffer, data: TensorDictBase | None, device: str) -> Iterator[Finding]:
    """Check `buffer` and, while it is empty, whether it can take the env's `data`. `device` is the learner's."""
    storage, frame = buffer.storage, _leaves(data)
    casts = [t for t in flatten(buffer.transform) if isinstance(t, DeviceCast | DeviceCastTransform)]
    stored_on = str(getattr(storage, "device", "auto")).partition(":")[0]
    repair = f"ready_buffer(replay_buffer, {device!r})"
    is_ready = isinstance(buffer, Ready)

    moves_to_mps = stored_on == "mps" or any(cast.device.type == "mps" for cast in casts)
    if _upstream.prefetches(buffer) and moves_to_mps and not is_ready:
        cause = "Prefetching uses the device from other threads, and MPS supports one."
        yield Finding("buffer", "replay_buffer (prefetch)", cause, repair)
    if isinstance(storage, TensorStorage) and stored_on == "mps":
        rows = storage.max_size // (1 if data is None else data.numel())
        if large := [key_of(path) for path, leaf in frame.items() if rows * leaf.numel() > MAX_ELEMENTS]:
            cause = f"{storage.max_size:,} frames make over {MAX_ELEMENTS:,} elements, where MPS can give wrong rows."
            yield Finding("buffer", listed(large), cause, repair)
    if not len(buffer):
        if stored_on == "cpu" and not (casts or is_ready) and any(leaf.is_mps for leaf in frame.values()):
            yield Finding("buffer", "replay_buffer.storage", "It is on the CPU, and the env's data is on mps.", repair)
        return
    try:
        index = (slice(2),) * storage.ndim if storage.ndim > 1 else slice(2)
        with preserved(buffer.transform, storage[index]):  # A transform may write into what it is given.
            sample = buffer[index]
    except Exception as error:
        repair = repair if any(isinstance(t, DeviceCastTransform) for t in casts) and not is_ready else SEE_TRACEBACK
        yield Finding("buffer", "replay_buffer.transform", "The buffer fails to make a sample.", repair, error)
        return
    if wide := [key_of(path) for path, leaf in _leaves(sample).items() if leaf.dtype in NARROW]:
        yield Finding("float64", listed(wide), "The replay buffer's samples hold float64, which MPS lacks.", repair)


def _leaves(data: object) -> dict[Path, Tensor]:
    if isinstance(data, Tensor):
        return {("data",): data}
    return tensor_leaves(data) if is_tensor_collection(data) else {}
