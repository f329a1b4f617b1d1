"""The part of `diagnose` that checks a replay buffer.

The usual repair is `ready_buffer`, which makes a buffer *ready*: it then stores frames on the CPU, and converts each
sample to float32 and uploads it safely. A *cast* is a transform that moves data to a device: TorchRL's
`DeviceCastTransform`, which fails on float64 for `mps`, or this package's `DeviceCast`, which converts float64 first.
"""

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
from .._transfer.tensors import MAX_ELEMENTS, WIDE_TO_NARROW
from .._transfer.trees import tensor_leaves
from .._transforms.casts import DeviceCast
from .report import SEE_TRACEBACK, Finding, listed

_SAMPLE_SIZE = 2


def check_buffer(buffer: ReplayBuffer, env_data: TensorDictBase | None, device_type: str) -> Iterator[Finding]:
    """Find the faults of `buffer` for a learner on `device_type`. `env_data` is what the env's reset gave, if any."""
    repair = f"ready_buffer(replay_buffer, {device_type!r})"
    is_ready = isinstance(buffer, Ready)
    casts = [each for each in flatten(buffer.transform) if isinstance(each, DeviceCast | DeviceCastTransform)]
    storage_device = str(getattr(buffer.storage, "device", "auto"))  # "auto" means the device of the data.
    stores_on_mps = storage_device.startswith("mps")

    uses_mps = stores_on_mps or any(cast.device.type == "mps" for cast in casts)
    if _upstream.prefetches(buffer) and uses_mps and not is_ready:
        cause = "Prefetching uses the device from other threads, and MPS supports only one thread at a time."
        yield Finding("buffer", "replay_buffer (prefetch)", cause, repair)
    if stores_on_mps and isinstance(buffer.storage, TensorStorage) and env_data is not None:
        yield from _check_size(buffer.storage, env_data, repair)

    if len(buffer):
        # `ready_buffer` replaces TorchRL's cast. It can't repair the error of any other transform.
        may_be_repaired = not is_ready and any(isinstance(cast, DeviceCastTransform) for cast in casts)
        yield from _check_sample(buffer, repair, repair if may_be_repaired else SEE_TRACEBACK)
    else:
        samples_stay_on_cpu = storage_device.startswith("cpu") and not casts and not is_ready
        if samples_stay_on_cpu and any(tensor.is_mps for tensor in _tensors(env_data).values()):
            cause = "The storage is on the CPU, and the env's data is on mps."
            yield Finding("buffer", "replay_buffer.storage", cause, repair)


def _check_size(storage: TensorStorage, env_data: TensorDictBase, repair: str) -> Iterator[Finding]:
    """Find the keys whose tensor in a full `storage` would be too large for MPS."""
    steps = storage.max_size // env_data.numel()  # One step of a batched env has a frame for each sub-env.
    too_large = [key_of(path) for path, tensor in _tensors(env_data).items() if steps * tensor.numel() > MAX_ELEMENTS]
    if too_large:
        cause = f"{storage.max_size:,} frames make over {MAX_ELEMENTS:,} elements, where MPS can give wrong rows."
        yield Finding("buffer", listed(too_large), cause, repair)


def _check_sample(buffer: ReplayBuffer, float64_repair: str, error_repair: str) -> Iterator[Finding]:
    """Pass a few frames through the transforms of `buffer`, and find an error or float64 in the result.

    The frames are read by index, since `sample()` would advance the user's sampler.
    """
    storage, first_frames = buffer.storage, slice(_SAMPLE_SIZE)
    try:
        index = (first_frames,) * storage.ndim if storage.ndim > 1 else first_frames
        # A transform may change its own state, or write into the stored frames. Both are restored afterwards.
        with preserved(buffer.transform, storage[index]):
            sample = buffer[index]
    except Exception as error:
        yield Finding("buffer", "replay_buffer.transform", "The buffer fails to make a sample.", error_repair, error)
        return
    # The keys of `WIDE_TO_NARROW` are the dtypes that MPS lacks: float64 and complex128.
    float64_keys = [key_of(path) for path, tensor in _tensors(sample).items() if tensor.dtype in WIDE_TO_NARROW]
    if float64_keys:
        cause = "The replay buffer's samples hold float64, which MPS lacks."
        yield Finding("float64", listed(float64_keys), cause, float64_repair)


def _tensors(data: object) -> dict[Path, Tensor]:
    """List the tensors in `data` by their nested keys. A plain tensor is reported under the key `"data"`."""
    if isinstance(data, Tensor):
        return {("data",): data}
    return tensor_leaves(data) if is_tensor_collection(data) else {}
