"""Edits in place to frames on the device, which a storage on the device would have seen for itself."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _upstream
from .._transfer.devices import CPU
from .._transfer.pytrees import tensors_in
from .._transfer.tensors import conform


class _Pair(NamedTuple):
    held: Tensor  # The program's, on the device.
    stored: Tensor
    version: int | None
    is_view: bool


class Edits:
    """Pairs each tensor that the program may still edit with the stored one on the CPU that it stands for."""

    def __init__(self) -> None:
        self._pairs: list[_Pair] = []

    def watch(self, held: Any, stored: Any, are_views: bool = True) -> None:
        """Take two trees of one structure. With `are_views`, `stored` is part of a storage's own tensors."""
        pairs = zip(tensors_in(held), tensors_in(stored), strict=True)
        self._pairs += [
            _Pair(one, other, _upstream.version(one), are_views) for one, other in pairs if one is not other
        ]

    @torch.no_grad()
    def write_back(self) -> None:
        """Bring down what has been edited, and let go of what the program no longer holds."""
        for pair in self._pairs:
            if _upstream.version(pair.held) != pair.version:
                pair.stored.copy_(conform(pair.held, pair.stored.dtype, CPU))
        loose = [(weakref.ref(pair.held), pair.stored, pair.is_view) for pair in self._pairs]
        self._pairs, pair = [], None  # type: ignore[assignment]
        for reference, stored, is_view in loose:
            if (held := reference()) is not None:
                self._pairs.append(_Pair(held, stored, _upstream.version(held), is_view))

    def forget_views(self) -> None:
        """A write may put other frames in their place."""
        self._pairs = [pair for pair in self._pairs if not pair.is_view]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
