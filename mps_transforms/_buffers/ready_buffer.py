"""`ready_buffer`: the one line for a replay buffer."""

from __future__ import annotations

from torchrl.data import ReplayBuffer

from .._transfer.devices import DeviceLike, resolve_device
from .ready import is_local, make_ready


def ready_buffer(buffer: ReplayBuffer, device: DeviceLike | None = None) -> ReplayBuffer:
    """Make `buffer` take frames from any device, and give float32 samples on `device`.

    Frames are stored on the CPU, in the dtypes that they have. Indices and priority weights arrive with a sample, and
    `update_priority` takes them back. Prefetching reads on the CPU, and only the calling thread uses the device.

    Args:
        buffer: A TorchRL replay buffer, empty or not. A storage that is on a device moves to the CPU.
        device: Where samples go. `None` means `mps`, else `cuda`, else the CPU.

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
    make_ready(buffer).device = target
    return buffer
