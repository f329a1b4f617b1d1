"""The narrowing rule, and copies between devices that keep the MPS backend's rules."""

from __future__ import annotations

import cmath
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .devices import CPU, alone_on_mps

NARROW = {torch.float64: torch.float32, torch.complex128: torch.complex64}
MAX_ELEMENTS = 2**31 - 1  # Past this, `cat` gives wrong values on torch 2.14 (pytorch#189960).

_IN_BOTH = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _IN_BOTH.split()}

_PACKED_BYTES = 4 * 2**20  # Above this, packing a tensor costs more memory than its own transfer costs time.
_IN_FLIGHT_BYTES = 4 * 2**20
_IN_FLIGHT_COUNT = 1024


class _InFlight:
    """Sources of non-blocking uploads, kept until the next wait: MPS reads them in place (pytorch#189690)."""

    def __init__(self) -> None:
        self.sources: list[Tensor] = []
        self.nbytes = 0

    def hold(self, source: Tensor) -> None:
        self.sources.append(source)
        self.nbytes += source.nbytes

    def full(self) -> bool:
        return self.nbytes > _IN_FLIGHT_BYTES or len(self.sources) > _IN_FLIGHT_COUNT

    def release(self) -> None:
        self.sources.clear()
        self.nbytes = 0


_in_flight = _InFlight()


def narrow(tensor: Tensor) -> Tensor:
    """`tensor` in a dtype that MPS has, on the device where it is."""
    dtype = NARROW.get(tensor.dtype)
    return tensor if dtype is None else tensor.to(dtype)


def fits_numpy(leaf: Any) -> bool:
    """Whether `leaf` is a plain tensor whose memory NumPy can share."""
    return type(leaf) in (Tensor, nn.Parameter) and leaf.dtype in NUMPY_DTYPES and leaf.is_cpu and not leaf.is_sparse


def may_be_infinite(tensor: Tensor) -> bool:
    """A quick test that misses no infinity. For a short vector, Python's sum is faster than launching a kernel."""
    return not cmath.isfinite(sum(tensor.tolist()) if tensor.ndim == 1 and tensor.numel() < 64 else tensor.sum().item())


def check_size(name: object, tensor: Tensor | torch.Size, device: torch.device) -> None:
    """Refuse data that is too large for one buffer on `device`."""
    if device.type == "mps" and tensor.numel() > MAX_ELEMENTS:
        raise ValueError(
            f"{name!r} has {tensor.numel():,} elements, and MPS can return wrong values past {MAX_ELEMENTS:,}. "
            "Keep it on the CPU and move smaller batches."
        )


def move(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """`tensors` narrowed and on `device`, in one transfer per dtype. A download waits once; a small upload doesn't.

    A tensor that needs no change is returned as it is. Every other result has memory of its own.
    """
    moved = [narrow(tensor) for tensor in tensors]
    groups: dict[tuple[torch.device, object], list[int]] = {}
    for index, tensor in enumerate(moved):
        if tensor.device != device:
            alone = tensor.nbytes > _PACKED_BYTES or (tensor.requires_grad and torch.is_grad_enabled())
            groups.setdefault((tensor.device, index if alone else tensor.dtype), []).append(index)
    if not groups:
        return moved
    transfer = functools.partial(_transfer, moved, list(groups.values()), device)
    touches_mps = device.type == "mps" or any(origin.type == "mps" for origin, _ in groups)
    return alone_on_mps(transfer) if touches_mps else transfer()


def move_entries(entries: Sequence[tuple[object, Tensor]], device: torch.device) -> list[Tensor]:
    """`move` for the leaves of a batch, each with its key. One that is too large is refused by that."""
    for key, tensor in entries:
        check_size(key, tensor, device)
    return move([tensor for _, tensor in entries], device)


def conform(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`tensor` in `dtype` on `device`. The two change in separate steps, float64 on the CPU side (pytorch#197715)."""
    return (tensor if tensor.device == device else move([tensor], device)[0]).to(dtype)


def keep_until_wait(tensors: Iterable[Tensor]) -> None:
    """Keep `tensors` alive for an upload that other code starts and doesn't wait for."""
    if _in_flight.full():  # Other code's waits release nothing, since they aren't seen.
        _wait([torch.device("mps")])
    for tensor in tensors:
        _in_flight.hold(tensor)


def _transfer(tensors: list[Tensor], groups: list[list[int]], device: torch.device) -> list[Tensor]:
    packs = [_pack([tensors[index] for index in group]) for group in groups]
    arrived = _download(packs) if device == CPU else _upload(packs, device)
    for group, pack in zip(groups, arrived, strict=True):
        parts = [pack] if len(group) == 1 else pack.split([tensors[index].numel() for index in group])
        for index, part in zip(group, parts, strict=True):
            # Views of one pack would share its lifetime and its version counter, which autograd checks.
            tensors[index] = part if len(group) == 1 else part.view(tensors[index].shape).clone()
    return tensors


def _pack(tensors: list[Tensor]) -> Tensor:
    if len(tensors) > 1:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    (tensor,) = tensors
    if tensor.is_cpu and tensor.nbytes <= _PACKED_BYTES:
        return tensor.clone(memory_format=torch.contiguous_format)  # Nobody else can change it in flight.
    return tensor.contiguous()  # A non-blocking download of a tensor with gaps gives wrong values.


def _upload(packs: list[Tensor], device: torch.device) -> list[Tensor]:
    if device.type == "mps":
        keep_until_wait(packs)  # First, so that an interruption leaves none in flight without an owner.
    arrived = [pack.to(device, non_blocking=pack.is_cpu) for pack in packs]
    # One too large to copy is its owner's, who may change it. CUDA reads a pinned source as late as MPS reads any.
    if any(pack.nbytes > _PACKED_BYTES for pack in packs) or (device.type == "mps" and _in_flight.full()):
        _wait([device])
    return arrived


def _download(packs: list[Tensor]) -> list[Tensor]:
    if len(packs) > 1:
        arrived: list[Tensor] = []
        try:
            arrived.extend(pack.to(CPU, non_blocking=True) for pack in packs)
        finally:  # After an interruption too, or the device would write into freed memory.
            _wait({pack.device for pack in packs})
        return arrived
    arrived = [packs[0].to(CPU)]
    if packs[0].is_mps and packs[0].numel():
        _in_flight.release()
    return arrived


def _wait(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type == "mps":
            torch.mps.synchronize()
            _in_flight.release()
        else:
            torch.cuda.synchronize(device)
