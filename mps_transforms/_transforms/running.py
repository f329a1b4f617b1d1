"""Running statistics around a batch: they hold still during it, and the observation that is held follows them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor
from torchrl import envs
from torchrl.envs import Transform
from torchrl.envs.transforms import ModuleTransform

from .._transfer.tensors import conform
from .._transfer.users_code import is_stock
from .casts import DeviceCast
from .norm import ObservationNorm, normalisers
from .raw import KeepRaw

# TorchRL's transforms that only map a step's entries, and so can be run again, or elsewhere.


_STATELESS = (
    *(envs.ObservationNorm, DeviceCast, envs.DTypeCastTransform, envs.ClipTransform, envs.SignTransform),
    *(envs.CatTensors, envs.Stack, envs.RenameTransform, envs.SelectTransform, envs.ExcludeTransform),
    *(envs.FlattenObservation, envs.UnsqueezeTransform, envs.PermuteTransform, ModuleTransform),
    *(envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.Crop, envs.CenterCrop, KeepRaw),
)


def is_stateless(transform: Transform) -> bool:
    """Whether `transform` is known to give the same for the same input, and to change nothing."""
    return isinstance(transform, _STATELESS) and is_stock(transform)


def hold(transforms: Sequence[Transform]) -> None:
    """Keep running statistics as they are until `release`."""
    for norm in normalisers(transforms):
        if norm.is_counting:
            norm.stats.is_paused = True


def release(transforms: Sequence[Transform]) -> None:
    """Let running statistics take in what they have counted."""
    for norm in normalisers(transforms):
        if not norm.is_read_only:
            norm.stats.is_paused = False
            norm.update_stats()


@contextlib.contextmanager
def one_set_of_statistics(transforms: Sequence[Transform]) -> Iterator[None]:
    """A block for one rollout."""
    try:
        hold(transforms)
        yield
    finally:
        release(transforms)


def revisions(transforms: Sequence[Transform]) -> list[int]:
    """What changes whenever statistics among `transforms` are calibrated, loaded or taken in."""
    return [norm.stats.revision for norm in normalisers(transforms)]


def normalise_again(held: TensorDictBase, transforms: Sequence[Transform]) -> None:
    """Give `held`, the last output of `transforms`, the statistics of this moment.

    What has passed a transform with a memory, such as `CatFrames`, stays as that has it.
    """
    fresh = TensorDict(batch_size=held.batch_size)
    for transform in transforms:
        reads, writes = transform.in_keys or [], transform.out_keys or []
        if isinstance(transform, ObservationNorm):
            for read, written in zip(reads, writes, strict=True):
                if (raw := fresh.get(read) if read in fresh else _latest(transform, read)) is not None:
                    fresh.set(written, transform.normalise(written, raw))
        elif not isinstance(transform, DeviceCast) and any(key in fresh for key in reads):
            if is_stateless(transform) and all(key in fresh for key in reads):
                fresh = transform._call(fresh)
            else:
                fresh = fresh.exclude(*writes)
    for key, value in fresh.items(True, True):
        if isinstance(old := held.get(key, None), Tensor) and old.shape == value.shape:
            held.set(key, conform(value, old.dtype, old.device))


def _latest(norm: ObservationNorm, key: NestedKey) -> Tensor | None:
    merged: Any = None
    for value, mask in norm.latest.get(key, ()):
        value = torch.as_tensor(value)
        if merged is not None and mask is not None:
            value = torch.where(expand_as_right(torch.as_tensor(mask).squeeze(-1), value), value, merged)
        merged = value
    return merged
