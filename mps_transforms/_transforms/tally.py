"""What a normaliser has counted, as opposed to the statistics that it uses."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._transfer.devices import CPU
from .._transfer.tensors import conform
from .moments import Moments

_CHUNK_ELEMENTS = 2**18


class Tally:
    """Normalisers that share their statistics share one.

    Attributes:
        used: The moments behind the statistics in use, if they are known.
        revision: How often those statistics have been replaced.
        waiting: How many frames have been counted since.
        is_held: Set during a batch or a rollout, which has one set of statistics.
        is_a_workers: The parent takes what is counted here, and decides when the statistics change.
    """

    def __init__(self) -> None:
        self.used: Moments | None = None
        self.revision = self.waiting = self._elements = 0
        self.is_held = self.is_a_workers = False
        self._news = Moments()
        self._rows: list[Any] = []
        self._frame: tuple[int, ...] = ()
        self._shape: tuple[int, ...] = ()

    def lay_out(self, frame: tuple[int, ...], shape: tuple[int, ...]) -> None:
        """Expect frames of the shape `frame`, for statistics of `shape`. One number stands for each feature's own."""
        if (frame, shape := shape[-len(frame) :] if shape and frame else frame) != (self._frame, self._shape):
            self._fold()
            self._frame, self._shape = frame, shape

    def count(self, frames: np.ndarray | Tensor, number: int) -> None:
        """Take `number` frames, which nobody may change afterwards. Merging many at once is quicker."""
        self._rows.append(frames)
        self.waiting += number
        self._elements += frames.nbytes // frames.itemsize
        if self._elements > _CHUNK_ELEMENTS:
            self._fold()

    def add(self, moments: Moments) -> None:
        """Take what has been counted elsewhere."""
        self._news = self.news().merged(moments)

    def news(self) -> Moments:
        """The moments of all that is not in `used` yet."""
        self._fold()
        return self._news

    def take_news(self) -> Moments:
        """`news`, which are forgotten here."""
        news, self._news, self.waiting = self.news(), Moments(), 0
        return news

    def _fold(self) -> None:
        if not self._rows:
            return
        rows, self._rows, self._elements = self._rows, [], 0
        if isinstance(rows[0], Tensor):
            values = conform(torch.cat([row.reshape(-1) for row in rows]), torch.float64, CPU)
        else:
            values = torch.from_numpy(np.concatenate(rows, axis=None, dtype=np.float64))
        values = values.view(-1, *self._frame) if self._frame else values
        if not values.sum().isfinite():  # One such frame would spoil the statistics for good.
            values = values[values.isfinite().view(len(values), -1).all(-1)]
        sizes = (1,) * (values.ndim - len(self._shape)) + self._shape
        frames, *moments = Moments.of(values, [dim for dim, size in enumerate(sizes) if size == 1])
        self._news = self._news.merged(Moments(frames, *(each.view(self._shape) for each in moments)))
