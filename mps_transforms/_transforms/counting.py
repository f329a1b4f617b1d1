"""The side of `ObservationNorm` that owns its statistics: counting frames, taking them in, and sharing the result."""

from __future__ import annotations

import copy
import functools
import math
import weakref
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl import envs
from torchrl.data import TensorSpec

from .._transfer.devices import CPU
from .._transfer.paths import path_of
from .._transfer.tensors import conform, fits_numpy
from .._transfer.trees import dtype_of
from .images import image_dims, image_keys
from .moments import Moments
from .stack import env_of
from .tally import Tally

PRESUMED_FRAMES = 1000
"""The weight of statistics that were saved without a count."""

_MOST_RESETS = 8
_sharers: weakref.WeakKeyDictionary[Tally, Any] = weakref.WeakKeyDictionary()


class CountingNorm(envs.ObservationNorm):
    """The base of `ObservationNorm`.

    Attributes:
        running: It counts frames, unless it is `frozen`.
        follows: It uses the statistics of another normaliser, and never changes them.
    """

    running = frozen = follows = False
    _resetting: TensorDictBase | None = None

    @functools.cached_property
    def tally(self) -> Tally:
        return Tally()

    @functools.cached_property
    def latest(self) -> dict[NestedKey, list[tuple[Any, Any]]]:
        """For each key, the raw value of the last step, and then that of each partial reset with its mask."""
        return {}

    def start_running(self) -> None:
        if len(self.in_keys) != 1:
            raise ValueError(f"Running statistics are of one key, not of {self.in_keys}. Use a normaliser for each.")
        self.running = True
        self.refresh_specs()

    def freeze(self) -> Self:
        """Keep the statistics as they are, and count no frame until `unfreeze`."""
        self.take_in()
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Go on counting."""
        self.frozen = False
        return self

    @property
    def is_counting(self) -> bool:
        return self.running and not (self.frozen or self.follows)

    def take_in(self) -> None:
        """Use all the frames that have been counted."""
        tally = self.tally
        if self.is_counting and not (tally.is_held or tally.is_a_workers) and tally.news().frames:
            self.use(self._counted().merged(tally.take_news()), self.loc.dtype, self.loc.device)

    def use(self, moments: Moments, dtype: torch.dtype, device: torch.device) -> None:
        """Normalise by `moments` from now on."""
        mean, std = moments.mean, moments.std(dtype).clamp_min(self.eps)
        self._place(*((mean, std) if self.standard_normal else (-mean * (1 / std), 1 / std)), dtype, device)
        self.tally.used = moments
        self.tally.revision += 1

    def _counted(self, frames: int = PRESUMED_FRAMES) -> Moments:
        """The moments behind the statistics. Those that were saved without any are presumed to be of `frames`."""
        if self.tally.used is not None:
            return self.tally.used
        loc, scale = (conform(stat, torch.float64, CPU) for stat in torch.broadcast_tensors(self.loc, self.scale))
        mean, std = (loc, scale) if self.standard_normal else (-loc / scale, 1 / scale)
        return Moments(frames, mean.clone(), std.square() * (frames - 1))

    def share_with(self, other: envs.ObservationNorm) -> None:
        """Have the statistics of `other` from now on: a change to either is one to both."""
        self.__dict__.update(_buffers=other._buffers, tally=vars(other).setdefault("tally", Tally()))
        sharers = _sharers.setdefault(self.tally, weakref.WeakSet())
        sharers.update([self, other])

    def keep_apart(self) -> None:
        """Undo `share_with`, and stop following."""
        _sharers.get(self.tally, set()).discard(self)
        self.__dict__.update(_buffers=dict(self._buffers), tally=copy.deepcopy(self.tally))
        self.tally.is_held = False
        if self.follows:
            self.follows, self.frozen = False, True

    def clone(self) -> Self:
        other = super().clone()
        other.__dict__.update(tally=self.tally, latest={})
        if self.follows:
            other.follows = True
            other.share_with(self)
        else:
            other.keep_apart()
        return other

    def __getstate__(self) -> dict[str, Any]:
        """A copy can't follow, so it keeps the statistics of this moment."""
        return super().__getstate__() | {"latest": {}} | ({"follows": False, "running": False} if self.follows else {})

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        self.__dict__["_resetting"] = tensordict
        try:
            return super()._reset(tensordict, tensordict_reset)
        finally:
            del self.__dict__["_resetting"]

    def _note_all(self, data: TensorDictBase) -> None:
        mask = None if (request := self._resetting) is None else request.get("_reset", None)
        for key in self.in_keys:
            if type(value := data.get(key, None)) is Tensor:
                value = value.detach()
                if self.is_counting:
                    is_between_rollouts = request is not None and mask is None
                    if is_between_rollouts or self.tally.waiting >= PRESUMED_FRAMES:
                        self.take_in()
                    *group, _ = path_of(key)
                    self.expect(value, (data.get(tuple(group)) if group else data).ndim)
                    value = value.clone()
                self.note(key, value, mask)

    def expect(self, value: Tensor, batch_dims: int) -> None:
        """Prepare to count frames like `value`. With no statistics yet, they start as those that change nothing."""
        frame = tuple(value.shape[batch_dims:])
        if not self.initialized:
            pooled = image_dims(frame) if self._reads_an_image() else ()
            shape = [1 if dim - len(frame) in pooled else size for dim, size in enumerate(frame)]
            self._place(torch.zeros(shape), torch.ones(shape), value.dtype, value.device)
        self.tally.lay_out(frame, tuple(self._buffers["loc"].shape))
        self.__dict__["_members"] = math.prod(value.shape[:batch_dims])

    def note(self, key: NestedKey, value: Any, mask: Any = None) -> None:
        """Remember the raw `value` of a step or of a reset by `mask`, and count it if the statistics are running."""
        is_partial = mask is not None and not mask.all()
        self.latest[key] = [*self.latest.get(key, ())[-_MOST_RESETS:], (value, mask)] if is_partial else [(value, None)]
        if self.is_counting:
            if is_partial:
                value = value[mask.reshape(mask.shape[:-1])]
            rows = value.numpy() if isinstance(value, Tensor) and fits_numpy(value) else value
            self.tally.count(rows, self._members)

    def _reads_an_image(self) -> bool:
        return env_of(self) is not None and self.in_keys[0] in image_keys(self.container, until=self)

    def _may_move_to(self, spec: TensorSpec) -> bool:
        """Statistics that another env uses too keep their digits."""
        return not (self.follows or (self.is_shared and real_dtype(dtype_of(spec)).itemsize < self.loc.itemsize))

    def _place(self, loc: Tensor, scale: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        loc, scale = (conform(stat, real_dtype(dtype), device) for stat in (loc, scale))
        self._buffers.update(loc=loc, scale=scale)  # At once, since another thread may be reading them.

    def refresh_specs(self) -> None:
        for norm in {self, *_sharers.get(self.tally, ())}:
            if env_of(norm) is not None and (norm is self or not getattr(norm, "follows", False)):
                norm.container.empty_cache()

    def _load_counted(self, frames: Tensor | None, mean: Tensor | None, squares: Tensor | None) -> None:
        tally = self.tally
        tally.used, tally.revision = None, tally.revision + 1
        if not tally.is_a_workers:
            tally.take_news()
        if frames is not None and (mean is None or squares is None):
            tally.used = self._counted(int(frames))
        elif frames is not None and mean is not None and squares is not None:
            tally.used = Moments(int(frames), *(conform(each, torch.float64, CPU).clone() for each in (mean, squares)))

    def refuse_change(self, would_change: bool = True) -> None:
        if self.follows and would_change:
            raise ValueError(
                f"The statistics of {self.in_keys} are those of the env that was given as stats=, and this one never "
                "changes them. Load or calibrate them in that env."
            )

    @property
    def is_shared(self) -> bool:
        return len(_sharers.get(self.tally, ())) > 1


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which data of `dtype` is normalised."""
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
