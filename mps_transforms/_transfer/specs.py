"""Specs as they are on the other side of a crossing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torchrl.data import NonTensor, TensorSpec

from .crossing import Crossing
from .tensors import NARROW, check_size, conform
from .trees import Path, key_of, map_spec


def cast_spec(spec: TensorSpec, crossing: Crossing, moves: Callable[[Path], bool]) -> Any:
    """A narrowed copy of `spec`, with the leaves that `moves` picks on the device."""

    def cast(path: Path, leaf: TensorSpec) -> TensorSpec:
        copy = leaf.to(NARROW[leaf.dtype]) if leaf.dtype in NARROW else leaf.clone()
        if moves(path):
            if not isinstance(leaf, NonTensor):
                check_size(key_of(path), torch.Size(leaf.shape), crossing.device)
            copy = copy.to(crossing.device)
        # A spec's `clone` and `to` drop its mask and its options, such as the one that keeps a dimension of 1.
        vars(copy).update({name: value for name, value in vars(leaf).items() if isinstance(value, bool | str)})
        if getattr(leaf, "mask", None) is not None:
            copy_mask(leaf, copy)
        return copy

    return map_spec(spec, cast, crossing.data_device)


def copy_mask(source: TensorSpec, leaf: TensorSpec) -> None:
    """Give `leaf` the mask of `source`, on its own device."""
    mask = source.mask
    leaf.mask = None if mask is None else conform(mask, mask.dtype, leaf.device or mask.device)
