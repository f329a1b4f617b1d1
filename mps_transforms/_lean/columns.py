"""The batch's memory, which the lean loop fills."""

from __future__ import annotations

import sys

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .._transfer.paths import path_of
from .values import Values, as_leaf, as_value, leaves_of, stack

HELD_BYTES = 2**21
"""Frames wait for their place in the batch until they have this size. Stacking many at once is quicker."""


class Columns:
    """A batch with time last. It fills the keys that `into` has, or makes its own."""

    def __init__(self, shape: torch.Size, into: TensorDictBase | None) -> None:
        self._shape, self._into, self._written, self._most = shape, into, 0, sys.maxsize
        self._frames: list[tuple[Values, Values]] = []
        self._places = {} if into is None else leaves_of(into)
        if into is not None and all(type(leaf) in (Tensor, torch.Size) for leaf in self._places.values()):
            size = sum(leaf.nbytes for leaf in self._places.values() if type(leaf) is Tensor)
            self._most = max(1, HELD_BYTES * into.shape[-1] // size)

    def add(self, now: Values, outcome: Values) -> None:
        """Take a frame. Its outcome is the policy's next input, which that may edit, so it is stored later."""
        if len(self._frames) == self._most:
            self.write()
        self._frames.append((now, outcome))

    def write(self) -> TensorDictBase:
        """Store the frames that wait, and return the batch."""
        (nows, outcomes), into, axis = zip(*self._frames, strict=True), self._into, len(self._shape)
        batch = TensorDict(batch_size=(*self._shape, len(nows))) if into is None else into
        now = (*[slice(None)] * axis, slice(self._written, self._written + len(nows)))
        for prefix, rows in (((), nows), (("next",), outcomes)):
            keys = set(rows[0]).intersection(*rows)
            sizes = {key: rows[0][key] for key in keys if type(rows[0][key]) is torch.Size}
            for key in keys - sizes.keys():
                column = [row[key] for row in rows]
                if type(place := self._places.get((*prefix, *path_of(key)) if prefix else key)) is Tensor:
                    stack(column, axis, as_value(place)[now])
                elif into is None or into.get((*prefix, key), None) is not None:
                    batch.set((*prefix, key), as_leaf(stack(column, axis)))
            for key in sorted(sizes, key=len) if into is None else ():
                batch[(*prefix, *key[:-1])].batch_size = (*batch.shape, *sizes[key][axis:])
        self._written, self._frames = self._written + len(nows), []
        return batch
