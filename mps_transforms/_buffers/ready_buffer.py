"""`ready_buffer`: the one line for a replay buffer."""

from __future__ import annotations

from typing import Any

from tensordict import is_tensor_collection
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from .. import _upstream
from .._transfer.devices import DeviceLike, resolve_device
from .._transforms.raw import RAW
from .live_stats import LiveStats
from .ready import is_local, make_ready


def ready_buffer(
    buffer: ReplayBuffer, device: DeviceLike | None = None, *, stats: EnvBase | None = None
) -> ReplayBuffer:
    """Make `buffer` take frames from any device, and give float32 samples on `device`.

    Frames are stored on the CPU, in the dtypes that they have. Indices and priority weights arrive with a sample, and
    `update_priority` takes them back. Prefetching reads on the CPU, and only the calling thread uses the device.

    Args:
        buffer: A TorchRL replay buffer, empty or not. A storage that is on a device moves to the CPU.
        device: Where samples go. `None` means `mps`, else `cuda`, else the CPU.
        stats: An env from `mps_ready(..., keep_raw=True)`. The buffer then stores raw frames, and normalises each
            sample with that env's statistics of the moment. Frames without `"raw"` entries, such as a dataset's, count
            as raw already.

    Returns:
        `buffer` itself, whose class is now a subclass of what it was.
    """
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(
            f"Expected a TorchRL replay buffer, got {type(buffer).__name__}. "
            "Write ready_buffer(TensorDictReplayBuffer(storage=LazyTensorStorage(size)))."
        )
    if not is_local(buffer):
        raise TypeError(
            f"A {type(buffer).__name__} samples in another process, which can't use this one's device. Leave it as it "
            "is, write SafeDeviceCast('cpu')(batch) to it, and move each sample with SafeDeviceCast(device)(sample)."
        )
    target = resolve_device(device)
    live_stats = None if stats is None else LiveStats(stats)
    if live_stats is not None:
        _check_holds_raw_frames(buffer)
    make_ready(buffer).device = target
    if live_stats is not None:
        buffer.sample_path.live_stats = live_stats
        for member in _upstream.members(buffer):  # Frames are written to the members, and the ensemble samples them.
            make_ready(member).live_stats = live_stats
    return buffer


def _check_holds_raw_frames(buffer: ReplayBuffer) -> None:
    for part in _upstream.members(buffer) or [buffer]:
        first: Any = part.storage[0] if len(part) else None
        if is_tensor_collection(first) and RAW in first:
            raise ValueError(
                "This buffer holds normalised frames already. Call ready_buffer(buffer, stats=env) before you fill it."
            )
