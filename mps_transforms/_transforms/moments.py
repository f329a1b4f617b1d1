"""The count, the mean and the spread of frames, in a form that merges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """`squares` is the sum of the squared distances from `mean`. Both are float64, on the CPU."""

    frames: int = 0
    mean: Tensor = torch.zeros((), dtype=torch.float64)
    squares: Tensor = torch.zeros((), dtype=torch.float64)

    @classmethod
    def of(cls, values: Tensor, dims: Sequence[int]) -> Moments:
        """Those of `values` over `dims`, which stay with size 1."""
        mean = values.mean(list(dims), keepdim=True)
        squares = (values - mean).square_().sum(list(dims), keepdim=True)
        return cls(math.prod(values.shape[dim] for dim in dims), mean, squares)

    def merged(self, other: Moments) -> Moments:
        """Those of both sets of frames together."""
        if not (self.frames and other.frames):
            return other if other.frames else self
        shift, total = other.mean - self.mean, self.frames + other.frames
        squares = self.squares + other.squares + shift.square() * (self.frames * other.frames / total)
        return Moments(total, self.mean + shift * (other.frames / total), squares)

    def std(self, dtype: torch.dtype) -> Tensor:
        """The standard deviation, and 1 for a feature that has moved by no more than the rounding of `dtype`."""
        std = (self.squares / max(self.frames - 1, 1)).sqrt()
        return std.masked_fill(std <= self.mean.abs() * torch.finfo(dtype).eps / 2 + 1e-12, 1.0)
