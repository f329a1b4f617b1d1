"""Decides the order of an env's transforms. The functions return new lists, and change no env.

`arrange` places the *cast*, which is the transform that *narrows* the data (converts float64 to float32) and uploads
it to the GPU. `appended` places transforms that the user adds to an existing list. The *simulator* is the env under
the transforms, and *stock* means unmodified TorchRL.

`DeviceCast` is the base class of this package's casts: `SafeDeviceCast` moves every key, and `KeyedDeviceCast` moves
only the keys that it is given. `WIDE_TO_NARROW` maps float64 to float32, and complex128 to complex64.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.envs import Transform

from .._transfer.devices import CPU, is_on_device
from .._transfer.tensors import WIDE_TO_NARROW
from .._transfer.users_code import is_stock
from .._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast
from .._transforms.key_use import KeyUse, use_of
from .._transforms.norm import ObservationNorm
from .._transforms.raw import KeepRaw

_FOR_BUFFERS = (envs.BurnInTransform, envs.MultiStepTransform, envs.RandomCropTensorDict, envs.Reward2GoTransform)


def arrange(transforms: Sequence[Transform], cast: DeviceCast, simulator_device: torch.device = CPU) -> list[Transform]:
    """Return `transforms` in their own order, with their device and float32 casts replaced by the single `cast`.

    The cast comes last, so that the transforms run on the simulator's device and in its precision. Transforms with
    parameters are the exceptions:

    - The first transform with parameters on a GPU comes after the cast, and so do all later transforms.
    - The first transform with float32 parameters on the CPU gets an extra cast before it, which only narrows.
    """
    for transform in transforms:
        _refuse_unsupported(transform)
    before_cast: list[Transform] = []
    after_cast: list[Transform] = []
    for transform in transforms:
        if _is_replaced_by_our_cast(transform):
            continue
        if after_cast or any(is_on_device(parameter) for parameter in transform.parameters()):
            after_cast.append(transform)
        else:
            before_cast.append(transform)
    if after_cast and isinstance(cast, KeyedDeviceCast):
        raise ValueError(
            f"{type(after_cast[0]).__name__} has parameters on the device, so all data must be uploaded before it. "
            "Leave keys= out, or keep that transform on the CPU."
        )
    for index, transform in enumerate(before_cast):
        if any(parameter.dtype in WIDE_TO_NARROW.values() for parameter in transform.parameters()):
            before_cast.insert(index, SafeDeviceCast(simulator_device))
            break
    return [*before_cast, cast, *after_cast]


def _refuse_unsupported(transform: Transform) -> None:
    if isinstance(transform, envs.PinMemoryTransform):
        raise ValueError("PinMemoryTransform fails on a Mac, and the cast stages its own uploads. Leave it out.")
    if isinstance(transform, _FOR_BUFFERS):
        raise ValueError(
            f"{type(transform).__name__} works on whole trajectories, and an env has one step at a time. Give it to "
            "the replay buffer: ReplayBuffer(..., transform=Compose(transform, SafeDeviceCast()))."
        )
    if isinstance(transform, envs.DeviceCastTransform) and _writes_to_other_keys(transform):
        raise ValueError(
            f"A DeviceCastTransform that copies {transform.in_keys} to {transform.out_keys} would put data on two "
            "devices. Use RenameTransform(..., create_copy=True) for the copy, and mps_ready(keys=...) to move it."
        )


def _is_replaced_by_our_cast(transform: Transform) -> bool:
    """Whether `transform` does nothing but move or narrow the data in place."""
    if isinstance(transform, envs.DeviceCastTransform | DeviceCast):
        return True
    return narrows(transform) and is_stock(transform) and not _writes_to_other_keys(transform)


def narrows(transform: Transform) -> bool:
    """Whether `transform` is one of this package's casts, or a TorchRL dtype cast such as `DoubleToFloat`."""
    if isinstance(transform, envs.DTypeCastTransform):
        return WIDE_TO_NARROW.get(transform.dtype_in) == transform.dtype_out
    return isinstance(transform, DeviceCast)


def _writes_to_other_keys(torchrl_cast: Transform) -> bool:
    """Whether a TorchRL cast was given output keys that differ from its input keys, in either direction."""
    # In an env, such a cast fills in missing keys from the specs. A clone is in no env, so it shows only given keys.
    clone = torchrl_cast.clone()
    key_lists = [(clone.in_keys, clone.out_keys), (clone.in_keys_inv, clone.out_keys_inv)]
    return any(list(in_keys or ()) != list(out_keys or ()) for in_keys, out_keys in key_lists)


def appended(stack: Sequence[Transform], added: Sequence[Transform]) -> list[Transform]:
    """Return `stack` and then `added`, reordered so that the added transforms read unnormalised values.

    The user's transforms should see the simulator's values even when `mps_ready(normalize=...)` has put a normaliser
    in `stack`. For example, adding `MyReward` to `[normaliser, CatFrames]` gives `[MyReward, normaliser, CatFrames]`.
    """
    stack = list(stack)
    for new in added:
        moving = _transforms_to_move_after(new, stack)
        before_new = [transform for transform in stack if transform not in moving]
        after_new = [transform for transform in stack if transform in moving]
        stack = [*before_new, new, *after_new]
    return stack


def _transforms_to_move_after(new: Transform, stack: list[Transform]) -> set[Transform]:
    """Return the automatic normalisers whose key `new` may read, and the transforms that must move along with them.

    `use_of` gives `REWRITES` for a stock transform that only changes a key in place, such as `CatFrames`. It gives
    `READS` for a transform that may compute something else from the key, which includes all of the user's classes.
    """
    moving = set()
    for index, norm in enumerate(stack):
        is_automatic = isinstance(norm, ObservationNorm) and norm.is_placed_for_user  # Added by `normalize=`.
        if not is_automatic:
            continue
        (key,) = norm.in_keys
        if use_of(new, key) is not KeyUse.READS:
            continue
        if _overwrites_or_removes(new, key):  # After `new`, the key would be gone, or wouldn't fit the statistics.
            continue
        later_uses = {later: use_of(later, key) for later in stack[index + 1 :]}
        if KeyUse.READS in later_uses.values():  # Moving the normaliser would change what that reader sees.
            continue
        moving.add(norm)
        moving.update(later for later, use in later_uses.items() if use is KeyUse.REWRITES)
        if index > 0 and isinstance(stack[index - 1], KeepRaw):  # It saves this normaliser's input, for `keep_raw=`.
            moving.add(stack[index - 1])
    return moving


def _overwrites_or_removes(transform: Transform, key: NestedKey) -> bool:
    """Whether `transform` declares that it writes `key`, or that it deletes its inputs from the data."""
    if isinstance(transform, envs.RenameTransform) and not transform.create_copy:
        return True
    if isinstance(transform, envs.CatTensors | envs.Stack) and transform._del_keys:  # `del_keys=` has no public getter.
        return True
    return key in (transform.out_keys or ())
