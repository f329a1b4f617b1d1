"""Narrowing tensors, and copying them between devices in ways that avoid the faults of the MPS backend.

To *narrow* is to convert float64 to float32 and complex128 to complex64, since `mps` lacks the wider dtypes.
A *wait* is a GPU synchronisation. Both waits and copies have a high fixed cost, so `move` concatenates the small
tensors of each dtype into a *pack*, copies each pack once, and splits it on arrival.
All of the package's copies between devices go through this module.
"""

from __future__ import annotations

import cmath
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .devices import CPU, alone_on_mps

WIDE_TO_NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}
"""For each dtype that `mps` lacks, the dtype that replaces it."""

MAX_ELEMENTS = 2**31 - 1  # Past this, `cat` gives wrong values on torch 2.14 (pytorch#189960).

_SHARED_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED_DTYPES.split()}

_MAX_PACKED_BYTES = 4 * 2**20  # A larger tensor travels alone: packing it would cost much memory and save little time.
_MAX_IN_FLIGHT_BYTES = 4 * 2**20
_MAX_IN_FLIGHT_COUNT = 1024
_SHORT_VECTOR = 64  # Below this length, Python's `sum` is faster than PyTorch's.


def narrow(tensor: Tensor) -> Tensor:
    """Convert `tensor` to a dtype that `mps` has, without moving it."""
    dtype = WIDE_TO_NARROW.get(tensor.dtype)
    return tensor if dtype is None else tensor.to(dtype)


def move(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Narrow `tensors` and move them to `device`, in one copy per dtype. A download waits once; a small upload doesn't.

    A tensor that needs no change is returned as it is. Every other result has memory of its own.
    """
    narrowed = [narrow(tensor) for tensor in tensors]
    # The indices of the tensors in each pack, by origin and dtype. A tensor that travels alone is keyed by index.
    groups: dict[tuple[torch.device, torch.dtype | int], list[int]] = {}
    for index, tensor in enumerate(narrowed):
        if tensor.device == device:
            continue
        # In a pack, one tensor that needs gradients would make all the others need them.
        if tensor.nbytes > _MAX_PACKED_BYTES or (tensor.requires_grad and torch.is_grad_enabled()):
            groups[tensor.device, index] = [index]
        else:
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    if not groups:
        return narrowed
    transfer = functools.partial(_transfer, narrowed, list(groups.values()), device)
    touches_mps = device.type == "mps" or any(origin.type == "mps" for origin, _ in groups)
    return alone_on_mps(transfer) if touches_mps else transfer()


def move_entries(entries: Sequence[tuple[object, Tensor]], device: torch.device) -> list[Tensor]:
    """Like `move`, for pairs of a key and a tensor. A tensor too large for `device` raises an error naming its key."""
    for key, tensor in entries:
        check_size(key, tensor, device)
    return move([tensor for _, tensor in entries], device)


def move_and_convert(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move `tensor` to `device`, and then convert it to `dtype`.

    These are two steps because a download straight to float64 raises, or writes nothing (pytorch#197715).
    """
    if tensor.device != device:
        (tensor,) = move([tensor], device)
    return tensor.to(dtype)


def keep_until_wait(tensors: Iterable[Tensor]) -> None:
    """Keep CPU `tensors` alive until the next wait, since a non-blocking upload to `mps` may still read them."""
    # Waits in other libraries go unnoticed here and release nothing, so force a wait before too much piles up.
    if _in_flight.is_full():
        _wait([torch.device("mps")])
    for tensor in tensors:
        _in_flight.add(tensor)


def check_size(name: object, tensor: Tensor | torch.Size, device: torch.device) -> None:
    """Raise `ValueError` if a tensor, or a tensor of the given shape, has too many elements for `device`."""
    if device.type == "mps" and tensor.numel() > MAX_ELEMENTS:
        raise ValueError(
            f"{name!r} has {tensor.numel():,} elements, and MPS can return wrong values past {MAX_ELEMENTS:,}. "
            "Keep it on the CPU and move smaller batches."
        )


def fits_numpy(leaf: Any) -> bool:
    """Whether `leaf` is a plain tensor whose memory NumPy can share."""
    return type(leaf) in (Tensor, nn.Parameter) and leaf.dtype in NUMPY_DTYPES and leaf.is_cpu and not leaf.is_sparse


def may_be_infinite(tensor: Tensor) -> bool:
    """Test quickly for infinities, by summing. It misses none, but is also true for NaN or an overflowing sum."""
    is_short_vector = tensor.ndim == 1 and tensor.numel() < _SHORT_VECTOR
    total = sum(tensor.tolist()) if is_short_vector else tensor.sum().item()
    return not cmath.isfinite(total)


class _InFlight:
    """The CPU tensors of unfinished uploads. MPS reads them in place, up to the next wait (pytorch#189690)."""

    def __init__(self) -> None:
        self.sources: list[Tensor] = []
        self.nbytes = 0

    def add(self, source: Tensor) -> None:
        self.sources.append(source)
        self.nbytes += source.nbytes

    def is_full(self) -> bool:
        return self.nbytes > _MAX_IN_FLIGHT_BYTES or len(self.sources) > _MAX_IN_FLIGHT_COUNT

    def release(self) -> None:
        self.sources.clear()
        self.nbytes = 0


_in_flight = _InFlight()


def _transfer(tensors: list[Tensor], groups: list[list[int]], device: torch.device) -> list[Tensor]:
    """Copy each group of indices to `device` as one pack. Return `tensors`, with the copies swapped in."""
    packs = [_pack(tensors, group) for group in groups]
    arrived = _download(packs) if device == CPU else _upload(packs, device)
    for group, pack in zip(groups, arrived, strict=True):
        if len(group) == 1:
            tensors[group[0]] = pack
            continue
        parts = pack.split([tensors[index].numel() for index in group])
        for index, part in zip(group, parts, strict=True):
            # Clone, since views of one pack would share its lifetime and its version counter, which autograd checks.
            tensors[index] = part.view(tensors[index].shape).clone()
    return tensors


def _pack(tensors: list[Tensor], group: list[int]) -> Tensor:
    """Join the tensors at the indices `group` into one contiguous tensor. A single tensor keeps its shape."""
    if len(group) > 1:
        return torch.cat([tensors[index].reshape(-1) for index in group])
    tensor = tensors[group[0]]
    if tensor.is_cpu and tensor.nbytes <= _MAX_PACKED_BYTES:
        # Upload a private copy, so that the caller may edit the original while the upload is unfinished.
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()  # A non-blocking download of a non-contiguous tensor gives wrong values.


def _upload(packs: list[Tensor], device: torch.device) -> list[Tensor]:
    """Copy `packs` to an accelerator, without a wait if that is safe."""
    if device.type == "mps":
        keep_until_wait(packs)  # Before the copies start, so that a `KeyboardInterrupt` can't free a pack in flight.
    arrived = [pack.to(device, non_blocking=pack.is_cpu) for pack in packs]
    # A large pack may be the caller's own tensor, so its upload must finish before the caller can edit it.
    # That goes for CUDA too, which reads pinned memory asynchronously.
    has_large_pack = any(pack.nbytes > _MAX_PACKED_BYTES for pack in packs)
    if has_large_pack or (device.type == "mps" and _in_flight.is_full()):
        _wait([device])
    return arrived


def _download(packs: list[Tensor]) -> list[Tensor]:
    """Copy `packs` to the CPU, with one wait for all."""
    if len(packs) == 1:
        (pack,) = packs
        download = pack.to(CPU)
        if pack.is_mps and pack.numel():  # A blocking copy is itself a wait, unless there was nothing to copy.
            _in_flight.release()
        return [download]
    arrived: list[Tensor] = []
    try:
        # Even after a `KeyboardInterrupt`, `arrived` keeps the copies alive until the wait has finished them.
        # The device would otherwise write into freed memory.
        arrived.extend(pack.to(CPU, non_blocking=True) for pack in packs)
    finally:
        _wait({pack.device for pack in packs})
    return arrived


def _wait(devices: Iterable[torch.device]) -> None:
    """Block until each of `devices` has finished its queued work."""
    for device in devices:
        if device.type == "mps":
            torch.mps.synchronize()
            _in_flight.release()
        else:
            torch.cuda.synchronize(device)
