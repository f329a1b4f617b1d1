"""The ordering rule, as a pure function from a list of transforms to a list of transforms."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torchrl.envs import DeviceCastTransform, DTypeCastTransform, PinMemoryTransform, Transform

from .._transfer.devices import CPU, is_on_device
from .._transfer.tensors import NARROW
from .._transforms.casts import KeyedDeviceCast, SafeDeviceCast
from .._transforms.crossing import DeviceCast


def arrange(transforms: Sequence[Transform], cast: DeviceCast, home: torch.device = CPU) -> list[Transform]:
    """`transforms` in their own order beside a simulator on `home`, with `cast` in place of their casts.

    Data is narrowed before the first transform with float32 parameters. The first one with parameters on a device
    goes after the cast, with all that follow it.
    """
    kept = [transform for transform in transforms if not _gives_way(transform)]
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


def _gives_way(transform: Transform) -> bool:
    if isinstance(transform, PinMemoryTransform):
        raise ValueError("PinMemoryTransform fails on a Mac, and the cast stages its own uploads. Leave it out.")
    if isinstance(transform, DeviceCastTransform):
        if _renames(transform):
            raise ValueError(
                f"A DeviceCastTransform that copies {transform.in_keys} to {transform.out_keys} would put data on two "
                "devices. Use RenameTransform(..., create_copy=True) for the copy, and mps_ready(keys=...) to move it."
            )
        return True
    if isinstance(transform, DTypeCastTransform):
        return NARROW.get(transform.dtype_in) == transform.dtype_out and not _renames(transform)
    return isinstance(transform, DeviceCast)


def _renames(transform: Transform) -> bool:
    lone = transform.clone()  # Out of its env, a cast reports only the keys that it was given.
    pairs = (lone.in_keys, lone.out_keys), (lone.in_keys_inv, lone.out_keys_inv)
    return any(list(inner or ()) != list(outer or ()) for inner, outer in pairs)
