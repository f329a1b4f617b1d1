"""Where the cast goes in a stack, and where a transform goes that is added later. Neither function changes an env."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.envs import Transform

from .. import _upstream
from .._transfer.devices import CPU, is_on_device
from .._transfer.tensors import NARROW
from .._transfer.users_code import is_stock
from .._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast
from .._transforms.key_use import KeyUse, use_of
from .._transforms.norm import ObservationNorm
from .._transforms.raw import KeepRaw

_FOR_BUFFERS = (envs.BurnInTransform, envs.MultiStepTransform, envs.RandomCropTensorDict, envs.Reward2GoTransform)


def arrange(transforms: Sequence[Transform], cast: DeviceCast, home: torch.device = CPU) -> list[Transform]:
    """`transforms` in their own order, with `cast` in place of their casts. `home` is the simulator's device.

    Data is narrowed before the first transform with float32 parameters. The first one with parameters on a device
    goes after the cast, with all that follow it.
    """
    for transform in transforms:
        _refuse_misfit(transform)
    kept = [transform for transform in transforms if not _is_replaced_by_our_cast(transform)]
    split = next((i for i, t in enumerate(kept) if any(is_on_device(p) for p in t.parameters())), len(kept))
    before, after = kept[:split], kept[split:]
    if after and isinstance(cast, KeyedDeviceCast):
        raise ValueError(
            f"{type(after[0]).__name__} has parameters on the device, so all data must cross before it. "
            "Leave keys= out, or keep that transform on the CPU."
        )
    for index, transform in enumerate(before):
        if any(parameter.dtype in NARROW.values() for parameter in transform.parameters()):
            before.insert(index, SafeDeviceCast(home))
            break
    return [*before, cast, *after]


def appended(stack: Sequence[Transform], added: Sequence[Transform]) -> list[Transform]:
    """`stack` and then `added`, which see the simulator's values even where `normalize=` has added a normaliser.

    For that, such a normaliser moves to after a transform that may read its key, along with the transforms that
    rewrite its output. It stays before one that writes or removes its key, since its statistics are of the old values.
    """
    stack = list(stack)
    for transform in added:
        moving: set[Transform] = set()
        for index, norm in enumerate(stack):
            if not (isinstance(norm, ObservationNorm) and norm.is_placed_for_user):
                continue
            (key,) = norm.in_keys
            if use_of(transform, key) is not KeyUse.READS or not _leaves_in_place(transform, key):
                continue
            uses = {later: use_of(later, key) for later in stack[index + 1 :]}
            if KeyUse.READS not in uses.values():
                moving |= {norm, *(later for later, use in uses.items() if use is KeyUse.REWRITES)}
                if index > 0 and isinstance(stack[index - 1], KeepRaw):  # It copies this normaliser's input.
                    moving.add(stack[index - 1])
        staying = [each for each in stack if each not in moving]
        stack = [*staying, transform, *(each for each in stack if each in moving)]
    return stack


def _leaves_in_place(transform: Transform, key: NestedKey) -> bool:
    """Whether `key` is still there after `transform`, with the same values, as far as the transform declares that."""
    return not _upstream.removes_its_inputs(transform) and key not in (transform.out_keys or ())


def narrows(transform: Transform) -> bool:
    """Whether `transform` is a cast of ours, or a stock one from float64 to float32."""
    if isinstance(transform, envs.DTypeCastTransform):
        return NARROW.get(transform.dtype_in) == transform.dtype_out
    return isinstance(transform, DeviceCast)


def _is_replaced_by_our_cast(transform: Transform) -> bool:
    if isinstance(transform, envs.DeviceCastTransform | DeviceCast):
        return True
    return narrows(transform) and is_stock(transform) and not _renames(transform)


def _refuse_misfit(transform: Transform) -> None:
    if isinstance(transform, envs.PinMemoryTransform):
        raise ValueError("PinMemoryTransform fails on a Mac, and the cast stages its own uploads. Leave it out.")
    if isinstance(transform, _FOR_BUFFERS):
        raise ValueError(
            f"{type(transform).__name__} works on whole trajectories, and an env has one step at a time. Give it to "
            "the replay buffer: ReplayBuffer(..., transform=Compose(transform, SafeDeviceCast()))."
        )
    if isinstance(transform, envs.DeviceCastTransform) and _renames(transform):
        raise ValueError(
            f"A DeviceCastTransform that copies {transform.in_keys} to {transform.out_keys} would put data on two "
            "devices. Use RenameTransform(..., create_copy=True) for the copy, and mps_ready(keys=...) to move it."
        )


def _renames(transform: Transform) -> bool:
    lone = transform.clone()  # Out of its env, a cast reports only the keys that it was given.
    pairs = (lone.in_keys, lone.out_keys), (lone.in_keys_inv, lone.out_keys_inv)
    return any(list(inner or ()) != list(outer or ()) for inner, outer in pairs)
