"""Taking the user's transform objects into a new env while the envs that held them keep working."""

from __future__ import annotations

import contextlib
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
from .._transfer.tensors import NARROW
from .._transfer.users_code import is_stock_class
from .._transforms.norm import ObservationNorm
from .._transforms.stack import env_of, unshare_lazy_buffers


def as_transforms(items: Iterable[Any]) -> list[Transform]:
    """A flat list from transforms, `Compose`s, lists of those, and functions of a tensordict."""
    transforms, pending = [], list(items)[::-1]
    while pending:
        if isinstance(item := pending.pop(), list | tuple):
            pending += item[::-1]
        elif isinstance(item, Transform):
            transforms += flatten(item)
        elif isinstance(item, type):
            raise TypeError(f"Expected a transform, got the class {item.__name__}. Write {item.__name__}().")
        elif callable(item):
            transforms.append(Compose(item)[0])
        else:
            raise TypeError(f"Expected a transform, got {item!r}. Pass a device by name: device={item!r}.")
    return transforms


def duplicate(transform: Transform) -> Transform:
    """A copy in no env, with buffers of its own. Parameters stay shared, so it still follows training."""
    copy = _duplicate_stack(transform) if type(transform).clone is Compose.clone else transform.clone()
    for name, value in vars(copy).items():
        if isinstance(value, MethodType) and value.__self__ is transform:  # It would lead back to the original's env.
            vars(copy)[name] = MethodType(value.__func__, copy)
    unshare_lazy_buffers(copy)
    for name, buffer in copy.named_buffers(recurse=False):
        if not nn.parameter.is_lazy(buffer):
            setattr(copy, name, buffer.clone())
    return copy


def release(transforms: list[Transform], undo: contextlib.ExitStack) -> dict[Transform, Transform]:
    """Leave copies in the envs that hold `transforms`, so that the user's objects can move on. Return the copies."""
    holders: dict[Any, dict[Transform, Transform]] = {}
    for transform in transforms:
        if env_of(transform) is not None:
            holders.setdefault(_upstream.holder(transform), {})[transform] = duplicate(transform)
    for holder, copies in holders.items():
        _replace(holder, copies)
        undo.callback(_replace, holder, {copy: transform for transform, copy in copies.items()})
    for transform in transforms:
        transform.reset_parent()
        for module in transform.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if _upstream.holds_recent_frames(name):  # They have the dtype and the batch size of the earlier env.
                    setattr(module, name, nn.UninitializedBuffer())
                    undo.callback(setattr, module, name, buffer)
    return {transform: copy for copies in holders.values() for transform, copy in copies.items()}


def upgrade_stock_normaliser(transform: Transform) -> None:
    """Make a stock normaliser ours. It stays the same object."""
    if type(transform) is envs.ObservationNorm and is_stock_class(envs.ObservationNorm):
        transform.__class__ = ObservationNorm
        transform.move_buffers_to_stats()
        transform.standard_normal = transform.standard_normal.to(CPU)


def move_state_to(transform: Transform, device: torch.device) -> None:
    """Put the state of `transform` on `device`. A stock normaliser is adopted."""
    upgrade_stock_normaliser(transform)
    if device.type == "mps" and any(t.dtype in NARROW for t in (*transform.parameters(), *transform.buffers())):
        transform.float()
    transform.to(device)


def _duplicate_stack(stack: Compose) -> Compose:
    copy = Transform.clone(stack)  # Compose.clone gives a plain Compose, whatever the subclass.
    copy.transforms = nn.ModuleList(map(duplicate, stack))
    for transform in copy:
        transform.set_container(copy)
    return copy


def _replace(holder: Any, replacements: dict[Transform, Transform]) -> None:
    if not isinstance(holder, Compose):
        _upstream.set_stack(holder, *replacements.values())
        return
    for index, old in enumerate(list(holder)):
        if (new := replacements.get(old)) is not None:
            holder.transforms[index] = new
            new.reset_parent()
            new.set_container(holder)
    holder.container.empty_cache()
