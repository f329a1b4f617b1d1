"""`RunningStats`: the statistics of an `ObservationNorm`, and the frames counted since they last changed.

A normaliser with *running* statistics adds each frame to an `Accumulator`. Such frames are *pending* until an update,
normally between two batches, merges their `Moments` into the statistics. To *pool* over a dimension is to reduce over
it, as over an image's height and width. A *worker* is a collector's child process, which has a copy of the normaliser.
"""

from __future__ import annotations

import copy
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._transfer.devices import CPU
from .._transfer.tensors import move_and_convert

PRESUMED_FRAMES = 1000
"""The weight of statistics that were loaded or set without a count of frames."""

_CHUNK_ELEMENTS = 2**18  # An accumulator reduces its frames to moments once it has this many values.
_NEGLIGIBLE_STD = 1e-12
_SUMMING_ERROR = 128 * torch.finfo(torch.float64).eps  # A bound on the relative rounding error of a computed mean.


class Moments(NamedTuple):
    """The count, the mean and the spread of some frames, in a form that merges.

    `squares` is the sum of the squared distances from `mean`. Both are float64, on the CPU. Where an image is pooled
    over its height and width, each pixel counts as one of `frames`.
    """

    frames: int = 0
    mean: Tensor = torch.zeros((), dtype=torch.float64)
    squares: Tensor = torch.zeros((), dtype=torch.float64)

    @classmethod
    def of(cls, values: Tensor, dims: Sequence[int]) -> Moments:
        """The moments of `values` over `dims`, which stay with size 1."""
        mean = values.mean(list(dims), keepdim=True)
        squares = (values - mean).square_().sum(list(dims), keepdim=True)
        return cls(math.prod(values.shape[dim] for dim in dims), mean, squares)

    def merged(self, other: Moments) -> Moments:
        """The moments of both sets of frames together."""
        if not (self.frames and other.frames):
            return other if other.frames else self
        shift = other.mean - self.mean
        total = self.frames + other.frames
        squares = self.squares + other.squares + shift.square() * (self.frames * other.frames / total)
        return Moments(total, self.mean + shift * (other.frames / total), squares)

    def std(self, dtype: torch.dtype) -> Tensor:
        """The standard deviation of data of `dtype`, and 1 for a feature that has varied by no more than rounding."""
        std = (self.squares / max(self.frames - 1, 1)).sqrt()
        relative_error = max(torch.finfo(dtype).eps / 2, _SUMMING_ERROR)
        rounding = self.mean.abs() * relative_error + _NEGLIGIBLE_STD
        return std.masked_fill(std <= rounding, 1.0)


class Accumulator:
    """Collects frames, and gives their moments.

    Attributes:
        frames: How many frames `add_frames` has been given since the last `take`.
    """

    def __init__(self) -> None:
        self.frames = 0
        self._moments = Moments()
        self._chunks: list[Any] = []  # Frames wait here, since computing the moments of many at once is quicker.
        self._chunk_elements = 0
        self._frame_shape: tuple[int, ...] = ()
        self._stats_shape: tuple[int, ...] = ()

    def set_shapes(self, frame_shape: tuple[int, ...], stats_shape: tuple[int, ...]) -> None:
        """Expect frames of `frame_shape`. A dimension that has size 1 in `stats_shape` is pooled."""
        if not (stats_shape and frame_shape):  # A single number, as from `loc=0.0`, becomes one for each feature.
            stats_shape = frame_shape
        stats_shape = stats_shape[-len(frame_shape) :]  # Leave out any batch dimensions of the statistics.
        if (frame_shape, stats_shape) != (self._frame_shape, self._stats_shape):
            self._merge_chunks()
            self._frame_shape, self._stats_shape = frame_shape, stats_shape

    @property
    def values_pooled(self) -> int:
        """How many values of one frame go into each statistic: the pixels of an image, and otherwise 1."""
        return math.prod(self._frame_shape) // math.prod(self._stats_shape)

    def add_frames(self, values: np.ndarray | Tensor, count: int) -> None:
        """Add `count` frames. The caller must not change `values` afterwards."""
        self._chunks.append(values)
        self.frames += count
        self._chunk_elements += values.nbytes // values.itemsize  # Arrays and tensors both have these.
        if self._chunk_elements > _CHUNK_ELEMENTS:
            self._merge_chunks()

    def add_moments(self, moments: Moments) -> None:
        """Add frames that were counted elsewhere, such as in a worker."""
        self._moments = self.moments().merged(moments)

    def moments(self) -> Moments:
        self._merge_chunks()
        return self._moments

    def take(self) -> Moments:
        """Return the moments, and start again from no frames."""
        moments = self.moments()
        self._moments = Moments()
        self.frames = 0
        return moments

    def _merge_chunks(self) -> None:
        """Reduce the collected frames to their moments, and merge those into `_moments`."""
        if not self._chunks:
            return
        chunks = self._chunks
        self._chunks = []
        self._chunk_elements = 0
        if isinstance(chunks[0], Tensor):
            values = move_and_convert(torch.cat([chunk.reshape(-1) for chunk in chunks]), torch.float64, CPU)
        else:
            values = torch.from_numpy(np.concatenate(chunks, axis=None, dtype=np.float64))
        values = values.view(-1, *self._frame_shape)
        if not values.sum().isfinite():  # One frame with NaN or infinity would spoil the statistics for good.
            is_finite_frame = values.isfinite().view(len(values), -1).all(-1)
            values = values[is_finite_frame]
        padded_stats_shape = (1,) * (values.ndim - len(self._stats_shape)) + self._stats_shape
        pooled_dims = [dim for dim, size in enumerate(padded_stats_shape) if size == 1]
        frames, mean, squares = Moments.of(values, pooled_dims)
        chunk_moments = Moments(frames, mean.view(self._stats_shape), squares.view(self._stats_shape))
        self._moments = self._moments.merged(chunk_moments)


class RunningStats(nn.Module):
    """The statistics of one or more normalisers. Its *holders* are the normalisers that use it.

    The buffers `loc`, `scale` and `standard_normal` mean what they mean in TorchRL's `ObservationNorm`. The normaliser
    saves them under its own name, as TorchRL does, so they aren't persistent here.

    Attributes:
        moments: The moments behind `loc` and `scale`, or `None` if those were given.
        pending: The frames that have been counted, and are not in `moments` yet.
        revision: How often `loc` and `scale` have been measured, loaded or updated.
        is_paused: Whether pending frames must wait. They do during a batch or a rollout.
        is_in_worker: Whether a parent process takes the pending frames, and decides when the statistics change.
        counting_process: For running statistics, the id of the process that updates them. A copy in a child process
            can tell from it that it is out of date.
    """

    loc: Tensor
    scale: Tensor
    standard_normal: Tensor

    def __init__(self, loc: Tensor, scale: Tensor, standard_normal: Tensor) -> None:
        super().__init__()
        self.register_buffer("loc", loc, persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self.register_buffer("standard_normal", standard_normal, persistent=False)
        self.moments: Moments | None = None
        self.pending = Accumulator()
        self.revision = 0
        self.is_paused = False
        self.is_in_worker = False
        self.counting_process: int | None = None
        self._holders: weakref.WeakSet[Any] = weakref.WeakSet()

    def tensors(self) -> tuple[Tensor, ...]:
        """`loc`, `scale` and `standard_normal`, read atomically, since another thread may be replacing them."""
        return tuple(self._buffers.values())  # type: ignore[arg-type]

    def set(self, loc: Tensor, scale: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        """Replace `loc` and `scale` atomically, converted to suit data of `dtype` on `device`."""
        dtype = real_dtype(dtype)
        self._buffers.update(loc=move_and_convert(loc, dtype, device), scale=move_and_convert(scale, dtype, device))

    def set_from_moments(self, moments: Moments, least_std: float, dtype: torch.dtype, device: torch.device) -> None:
        """Set `loc` and `scale` to normalise by `moments`."""
        std = moments.std(dtype).clamp_min(least_std)
        if self.standard_normal:
            self.set(moments.mean, std, dtype, device)
        else:
            self.set(-moments.mean * (1 / std), 1 / std, dtype, device)
        self.moments = moments
        self.revision += 1

    def start_running(self) -> None:
        """Note that this process updates the statistics, unless they are a copy from a process that does."""
        self.counting_process = self.counting_process or os.getpid()

    def merge_pending(self, least_std: float) -> None:
        """Update `loc` and `scale` with the pending frames, unless those must wait or belong to a parent process."""
        if not (self.is_paused or self.is_in_worker) and self.pending.moments().frames:
            moments = self.moments_in_use().merged(self.pending.take())
            self.set_from_moments(moments, least_std, self.loc.dtype, self.loc.device)

    def moments_in_use(self) -> Moments:
        """`moments`, or else the moments that would give `loc` and `scale` after `PRESUMED_FRAMES` frames."""
        if self.moments is not None:
            return self.moments
        return self._implied_moments(PRESUMED_FRAMES * self.pending.values_pooled)

    def _implied_moments(self, frames: int) -> Moments:
        """The moments of `frames` frames whose mean and deviation would give the current `loc` and `scale`."""
        loc, scale = (
            move_and_convert(each, torch.float64, CPU) for each in torch.broadcast_tensors(self.loc, self.scale)
        )
        mean, std = (loc, scale) if self.standard_normal else (-loc / scale, 1 / scale)
        return Moments(frames, mean.clone(), std.square() * (frames - 1))

    def all_moments(self) -> Moments:
        """The moments of all frames so far, pending ones included, for a state dict."""
        pending = Moments() if self.is_in_worker else self.pending.moments()
        return self.moments_in_use().merged(pending)

    def load_moments(self, frames: Tensor | None, mean: Tensor | None, squares: Tensor | None) -> None:
        """Take the moments from a state dict. The caller has loaded `loc` and `scale` already.

        The state dict of fixed statistics has none of the three entries. It has `frames` alone when the `ppo` command
        resumes a run that had fixed statistics, and wants those to count as that many frames.
        """
        self.moments = None
        self.revision += 1
        if not self.is_in_worker:
            self.pending.take()  # Discard the frames that were counted before the load.
        if frames is not None and mean is not None and squares is not None:
            mean, squares = (move_and_convert(each, torch.float64, CPU).clone() for each in (mean, squares))
            self.moments = Moments(int(frames), mean, squares)
        elif frames is not None:
            self.moments = self._implied_moments(int(frames))

    def add_holder(self, normaliser: Any) -> None:
        self._holders.add(normaliser)

    def holders(self) -> list[Any]:
        return [normaliser for normaliser in self._holders if normaliser.stats is self]

    def separate_copy(self) -> RunningStats:
        """Statistics with the same values, which nothing shares."""
        tensors = [nn.UninitializedBuffer() if nn.parameter.is_lazy(each) else each.clone() for each in self.tensors()]
        other = RunningStats(*tensors)
        other.moments = self.moments
        other.pending = copy.deepcopy(self.pending)
        other.revision = self.revision
        other.is_in_worker = self.is_in_worker
        other.counting_process = self.counting_process
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the weak references. Each normaliser adds itself again when it is unpickled."""
        return super().__getstate__() | {"_holders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_holders": weakref.WeakSet()})


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which data of `dtype` is normalised."""
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
