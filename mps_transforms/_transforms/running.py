"""Keeping running statistics fixed during a batch or a rollout, and updating them afterwards.

An `ObservationNorm` with *running* statistics counts the frames that pass through it. Those frames are *pending*
until they are merged into its `loc` and `scale`. A collector calls `pause` before a batch and `resume` after it, so
that all frames of a batch are normalised alike. It also carries an observation over from one batch to the next, which
`normalise_again` brings up to date. Each function takes the transforms of one env, in order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor
from torchrl import envs
from torchrl.envs import Transform
from torchrl.envs.transforms import ModuleTransform

from .._transfer.tensors import move_and_convert
from .._transfer.users_code import is_stock
from .casts import DeviceCast
from .norm import ObservationNorm, normalisers
from .raw import KeepRaw

# These give the same output for the same input and remember nothing, so it is safe to run them twice on a frame.
_STATELESS = (
    *(envs.ObservationNorm, envs.DTypeCastTransform, envs.ClipTransform, envs.SignTransform),
    *(envs.CatTensors, envs.Stack, envs.RenameTransform, envs.SelectTransform, envs.ExcludeTransform),
    *(envs.FlattenObservation, envs.UnsqueezeTransform, envs.PermuteTransform, ModuleTransform),
    *(envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.Crop, envs.CenterCrop, KeepRaw),
)


def pause(transforms: Sequence[Transform]) -> None:
    """Pause the updates of running statistics until `resume`. Frames are still counted."""
    for norm in normalisers(transforms):
        if norm.is_counting:
            norm.stats.is_paused = True


def resume(transforms: Sequence[Transform]) -> None:
    """End the pause, and merge the pending frames into the statistics."""
    for norm in normalisers(transforms):
        if not norm.is_read_only:  # A read-only normaliser uses another env's statistics, which that env has paused.
            norm.stats.is_paused = False
            norm.update_stats()


@contextlib.contextmanager
def paused_statistics(transforms: Sequence[Transform]) -> Iterator[None]:
    """Keep running statistics fixed within the block, and update them at its end."""
    try:
        pause(transforms)
        yield
    finally:
        resume(transforms)


def revisions(transforms: Sequence[Transform]) -> list[int]:
    """Return a counter for each normaliser, which increases when its statistics are calibrated, loaded or updated."""
    return [norm.stats.revision for norm in normalisers(transforms)]


def normalise_again(last_output: TensorDictBase, transforms: Sequence[Transform]) -> None:
    """Recompute in place, with the current statistics, the entries of `last_output` that depend on a normaliser.

    An entry that has passed through a transform with state, such as `CatFrames`, keeps its value.
    """
    recomputed = TensorDict(batch_size=last_output.batch_size)
    for transform in transforms:
        if isinstance(transform, ObservationNorm):
            _rerun_normaliser(transform, recomputed)
        elif not isinstance(transform, DeviceCast):  # Its work, the dtype and the device, is done in the loop below.
            recomputed = _rerun_transform(transform, recomputed)
    for key, value in recomputed.items(include_nested=True, leaves_only=True):
        old = last_output.get(key, None)
        if isinstance(old, Tensor) and old.shape == value.shape:
            last_output.set(key, move_and_convert(value, old.dtype, old.device))


def _rerun_normaliser(norm: ObservationNorm, recomputed: TensorDictBase) -> None:
    """Add the outputs of `norm` to `recomputed`, from inputs that are there, or else from those that it last saw."""
    for in_key, out_key in zip(norm.in_keys or (), norm.out_keys or (), strict=True):
        value = recomputed.get(in_key) if in_key in recomputed else _last_input(norm, in_key)
        if value is not None:
            recomputed.set(out_key, norm.normalise(out_key, value))


def _rerun_transform(transform: Transform, recomputed: TensorDictBase) -> TensorDictBase:
    """Apply `transform` to `recomputed` if it reads any of those entries. If that isn't possible, drop its outputs."""
    has_input = [key in recomputed for key in transform.in_keys or ()]
    if not any(has_input):
        return recomputed
    # A user's subclass or patch of a stateless transform may well have state.
    if all(has_input) and isinstance(transform, _STATELESS) and is_stock(transform):
        return transform._call(recomputed)
    out_keys = transform.out_keys or ()
    return recomputed.exclude(*out_keys)


def _last_input(norm: ObservationNorm, key: NestedKey) -> Tensor | None:
    """Return the value of `key` that `norm` got at the last step, with the rows of sub-envs that reset since then."""
    merged = None
    for recorded, reset_mask in norm.latest.get(key, ()):  # The step comes first, and then each partial reset.
        value = torch.as_tensor(recorded)
        if merged is not None and reset_mask is not None:
            was_reset = torch.as_tensor(reset_mask).squeeze(-1)
            value = torch.where(expand_as_right(was_reset, value), value, merged)
        merged = value
    return merged
