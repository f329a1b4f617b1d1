"""Tensors as views of storages. Copying storages instead of tensors keeps tied weights and views sharing memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from .._transfer.devices import CPU
from .._transfer.tensors import move


class Layout(NamedTuple):
    """How a tensor reads its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.is_conj())


def view_of(storage: UntypedStorage, layout: Layout) -> Tensor:
    """Make a tensor that reads `storage` with `layout`."""
    view = torch.empty(0, dtype=layout.dtype, device=storage.device)
    view.set_(storage, layout.offset, layout.shape, layout.strides)
    return view.conj() if layout.is_conj else view


def bytes_of(storage: UntypedStorage) -> Tensor:
    """View all of `storage` as uint8. Storages of any dtypes can then be copied together, and NaNs compare as equal."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def download_bytes(storages: list[UntypedStorage]) -> list[Tensor]:
    """Return the bytes of each storage on the CPU, with one GPU synchronisation. A CPU storage is not copied."""
    return move([bytes_of(storage) for storage in storages], CPU)


def is_dense(value: Any) -> bool:
    """Tell whether `value` is a tensor that a storage and a `Layout` describe in full, unlike a sparse or lazy one."""
    cls = type(value)
    if not issubclass(cls, Tensor):
        return False
    has_own_pickling = cls.__reduce_ex__ not in (Tensor.__reduce_ex__, nn.Parameter.__reduce_ex__)
    if has_own_pickling or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
