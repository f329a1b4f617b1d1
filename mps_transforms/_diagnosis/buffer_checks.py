"""Faults in a replay buffer. It is read by index, so its sampler doesn't advance."""

from __future__ import annotations

from collections.abc import Iterator

from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorStorage
from torchrl.envs import DeviceCastTransform

from .. import _upstream
from .._transfer.tensors import MAX_ELEMENTS, NARROW
from .._transfer.trees import Path, key_of, tensor_leaves
from .._transforms.casts import DeviceCast
from .._transforms.stack import flatten
from .preserve import preserved
from .report import SEE_TRACEBACK, Finding, listed

_SAME_OPTIONS = "# With your own class, sampler and other transforms:\n"


def check_buffer(buffer: ReplayBuffer, data: TensorDictBase | None, device: str) -> Iterator[Finding]:
    """Check `buffer` and, while it is empty, whether it can take the env's `data`. `device` is the learner's."""
    storage, frame = buffer.storage, _leaves(data)
    casts = [t for t in flatten(buffer.transform) if isinstance(t, DeviceCast | DeviceCastTransform)]
    stored_on = str(getattr(storage, "device", "auto")).partition(":")[0]
    add_cast = f"replay_buffer.append_transform(SafeDeviceCast({device!r}))"
    on_host = "replay_buffer = ReplayBuffer(storage=LazyTensorStorage(replay_buffer.storage.max_size), "
    on_host += f"batch_size={buffer.batch_size})"

    if _upstream.prefetches(buffer) and (stored_on == "mps" or any(cast.device.type == "mps" for cast in casts)):
        cause = "Prefetching uses the device from other threads, and MPS supports one. Leave prefetch= out."
        repair = f"replay_buffer = ReplayBuffer(storage=replay_buffer.storage, batch_size={buffer.batch_size})"
        yield Finding("buffer", "replay_buffer (prefetch)", cause, f"{_SAME_OPTIONS}{repair}\n{add_cast}")
    if isinstance(storage, TensorStorage) and stored_on == "mps":
        rows = storage.max_size // (1 if data is None else data.numel())
        if large := [key_of(path) for path, leaf in frame.items() if rows * leaf.numel() > MAX_ELEMENTS]:
            cause = f"{storage.max_size:,} frames make over {MAX_ELEMENTS:,} elements, where MPS returns wrong rows."
            yield Finding("buffer", listed(large), cause, f"{_SAME_OPTIONS}{on_host}\n{add_cast}")
    if not len(buffer):
        if stored_on == "cpu" and not casts and any(leaf.is_mps for leaf in frame.values()):
            cause = "It is on the CPU, and the env's data is on mps. Store batches from the CPU, and move the samples."
            collector = "collector = make_collector(env, policy, frames_per_batch=1000, replay_buffer=replay_buffer)"
            yield Finding("buffer", "replay_buffer.storage", cause, f"{add_cast}\n{collector}")
        return
    try:
        index = (slice(2),) * storage.ndim if storage.ndim > 1 else slice(2)
        with preserved(buffer.transform, storage[index]):  # A transform may write into what it is given.
            sample = buffer[index]
    except Exception as error:
        stock = [i for i, t in enumerate(buffer.transform) if isinstance(t, DeviceCastTransform)]
        repair = f"replay_buffer.insert_transform({stock[0]}, SafeDeviceCast({device!r}))" if stock else SEE_TRACEBACK
        yield Finding("buffer", "replay_buffer.transform", "The buffer fails to make a sample.", repair, error)
        return
    if wide := [key_of(path) for path, leaf in _leaves(sample).items() if leaf.dtype in NARROW]:
        yield Finding("float64", listed(wide), "The replay buffer's samples hold float64, which MPS lacks.", add_cast)


def _leaves(data: object) -> dict[Path, Tensor]:
    if isinstance(data, Tensor):
        return {("data",): data}
    return tensor_leaves(data) if is_tensor_collection(data) else {}
