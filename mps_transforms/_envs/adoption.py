"""Moves the user's transform objects into a new env, while the envs that contained them keep working.

A TorchRL transform can belong to only one env. The user may have kept a reference to a transform, to calibrate or
freeze it later, so the new env gets the original object. The earlier env gets a copy, which shares the original's
normalisation statistics.

*Stock* means unmodified TorchRL. `envs.ObservationNorm` is the stock normaliser, and plain `ObservationNorm` is this
package's subclass, which keeps its statistics in a `RunningStats` object that several normalisers can share.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torchrl import envs
from torchrl.envs import Compose, Transform

from .. import _upstream
from .._transfer.devices import CPU
from .._transfer.layers import flatten
from .._transfer.tensors import WIDE_TO_NARROW
from .._transfer.users_code import is_stock_class
from .._transforms.norm import ObservationNorm
from .._transforms.stack import env_of, unshare_lazy_buffers
from .._transforms.stats import RunningStats


def detach_from_envs(transforms: list[Transform], undo: contextlib.ExitStack) -> dict[Transform, Transform]:
    """Take `transforms` out of the envs that contain them, and leave a copy in the place of each.

    Args:
        transforms: The originals. Some may be in no env, and need no copy.
        undo: Gets the callbacks that put the originals back, for the caller to run on an error.

    Returns:
        The copy of each original that was in an env.
    """
    copies_by_container: dict[Any, dict[Transform, Transform]] = {}
    for transform in transforms:
        if env_of(transform) is not None:
            container = _upstream.direct_container(transform)  # The `Compose` or the env directly around the transform.
            copies_by_container.setdefault(container, {})[transform] = duplicate(transform)
    all_copies = {}
    for container, copies in copies_by_container.items():
        _replace_in(container, copies)
        undo.callback(_replace_in, container, {copy: original for original, copy in copies.items()})
        all_copies.update(copies)
    for transform in transforms:
        transform.reset_parent()
        _clear_recent_frames(transform, undo)
    return all_copies


def _replace_in(container: Any, replacements: dict[Transform, Transform]) -> None:
    """Swap each key of `replacements` for its value in `container`, which is a `Compose` or an env."""
    if not isinstance(container, Compose):  # An env directly contains exactly one transform.
        (new,) = replacements.values()
        _upstream.set_stack(container, new)
        return
    for index, old in enumerate(list(container)):
        if old in replacements:
            new = replacements[old]
            container.transforms[index] = new
            new.reset_parent()
            new.set_container(container)
    env = container.container
    env.empty_cache()


def _clear_recent_frames(transform: Transform, undo: contextlib.ExitStack) -> None:
    """Drop the frames that a `CatFrames` or a `TimeMaxPool` remembers: they have the old env's dtype and batch size."""
    for module in transform.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if _upstream.is_recent_frames_entry(name):
                setattr(module, name, nn.UninitializedBuffer())
                undo.callback(setattr, module, name, buffer)


def duplicate(transform: Transform) -> Transform:
    """Return a copy that is in no env and has its own buffers. Parameters stay shared, so training reaches the copy."""
    inherits_compose_clone = type(transform).clone is Compose.clone
    copy = _duplicate_compose(transform) if inherits_compose_clone else transform.clone()
    for name, value in vars(copy).items():
        # An attribute that is a bound method of the original would act on the original's env, so bind it to the copy.
        if isinstance(value, MethodType) and value.__self__ is transform:
            vars(copy)[name] = MethodType(value.__func__, copy)
    unshare_lazy_buffers(copy)
    for name, buffer in copy.named_buffers(recurse=False):
        if not nn.parameter.is_lazy(buffer):
            setattr(copy, name, buffer.clone())
    return copy


def _duplicate_compose(compose: Compose) -> Compose:
    """Copy `compose` and its children. `Compose.clone` would turn a subclass into a plain `Compose`."""
    copy = Transform.clone(compose)
    copy.transforms = nn.ModuleList(duplicate(child) for child in compose)
    for child in copy:
        child.set_container(copy)
    return copy


def share_statistics(original: Transform, copy: Transform) -> None:
    """If `copy` is a normaliser, make it use the statistics of `original`, so that it sees every later update."""
    if isinstance(copy, envs.VecNormV2):
        _share_vecnorm_statistics(original, copy)
    elif isinstance(copy, ObservationNorm) and isinstance(original, ObservationNorm):
        copy.share(original.stats)
    elif isinstance(copy, ObservationNorm):
        # The original is the user's subclass of the stock normaliser, and has no `stats`. It updates its tensors in
        # place, so sharing the tensors is enough.
        copy.share(RunningStats(original.loc, original.scale, original.standard_normal))


def _share_vecnorm_statistics(original: envs.VecNormV2, copy: envs.VecNormV2) -> None:
    """Give `copy` the original's statistics, if their dtypes and shapes fit. TorchRL has no public call for that."""
    original_stats = _upstream.vecnorm_stats(original)
    if not (original_stats and _upstream.vecnorm_stats(copy)):  # A `VecNormV2` has none before its first frame.
        return
    means, squares, counts = (stats.select(*copy.in_keys) for stats in original_stats)
    for key in copy.in_keys:
        own_mean = copy._loc[key]
        if means[key].dtype != own_mean.dtype or means[key].shape != own_mean.shape:
            return
    _upstream.set_vecnorm_stats(copy, [means, squares, counts])


def move_state_to(transform: Transform, device: torch.device) -> None:
    upgrade_stock_normaliser(transform)
    if device.type == "mps":
        tensors = [*transform.parameters(), *transform.buffers()]
        if any(tensor.dtype in WIDE_TO_NARROW for tensor in tensors):  # float64 or complex128, which `mps` lacks.
            transform.float()
    transform.to(device)


def upgrade_stock_normaliser(transform: Transform) -> None:
    """Turn a stock normaliser into this package's subclass, in place, so that the user's reference stays valid."""
    # If the user has patched the stock class, the subclass would override the patch, so such a normaliser stays stock.
    if type(transform) is envs.ObservationNorm and is_stock_class(envs.ObservationNorm):
        transform.__class__ = ObservationNorm
        transform.move_buffers_to_stats()
        # This flag is read at every step, and reading it on a GPU would synchronise.
        transform.standard_normal = transform.standard_normal.to(CPU)


def as_transforms(items: Iterable[Any]) -> list[Transform]:
    """Return one flat list from transforms, `Compose`s, functions of a tensordict, and nested lists of all three."""
    transforms = []
    pending = deque(items)
    while pending:
        item = pending.popleft()
        if isinstance(item, list | tuple):
            pending.extendleft(reversed(item))
        elif isinstance(item, Transform):
            transforms += flatten(item)
        elif isinstance(item, type):
            raise TypeError(f"Expected a transform, got the class {item.__name__}. Write {item.__name__}().")
        elif callable(item):
            (wrapped,) = Compose(item)  # `Compose` wraps a function in a transform, whose class is private.
            transforms.append(wrapped)
        else:
            raise TypeError(f"Expected a transform, got {item!r}. Pass a device by name: device={item!r}.")
    return transforms
