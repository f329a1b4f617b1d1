"""The float64 values behind narrowed ones, for a simulator and transforms that read their last output again."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import NestedKey
from tensordict.utils import expand_as_right
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .paths import Path, path_of
from .tensors import narrow


class ExactValues:
    """Knows the source of each narrowed tensor that is still in use and, for a copy of one, the latest of each key."""

    def __init__(self) -> None:
        self._latest: dict[Path, Tensor] = {}
        self._sources = WeakTensorKeyDictionary()

    def keep(
        self, path: Path, wide: Tensor, narrowed: Tensor | None = None, resets: Mapping[NestedKey, Tensor] | None = None
    ) -> None:
        """Remember `wide`, which nobody else may change. After `resets`, the members that go on keep their values."""
        if narrowed is not None:
            self._sources[narrowed] = wide
        masks = [mask for key, mask in (resets or {}).items() if path[: len(group := path_of(key)[:-1])] == group]
        if masks and (earlier := self._latest.get(path)) is not None and earlier.shape == wide.shape:
            mask = masks[0].to(wide.device)  # The outermost one decides, as in TorchRL.
            wide = torch.where(expand_as_right(mask.squeeze(-1) if mask.ndim else mask, wide), wide, earlier)
        self._latest[path] = wide

    def has(self, path: Path) -> bool:
        return path in self._latest

    def widened(self, path: Path, value: Tensor, given: Tensor | None = None) -> Tensor:
        """`value`, which came as `given`, in its source's dtype, with the source's digits wherever it is unchanged."""
        if path not in self._latest:
            return value
        wide = self._latest[path] if given is None else self._sources.get(given, self._latest[path])
        if value.dtype != (rounded := narrow(wide)).dtype or value.device != wide.device:
            return value
        if value.shape != wide.shape or value.requires_grad:
            return value.to(wide.dtype)
        return torch.where(value == rounded, wide, value.to(wide.dtype))
