"""The mean and the standard deviation of an env's data under random actions, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

import torch
from tensordict import NestedKey, is_tensor_collection, unravel_key
from torch import Tensor
from torchrl.envs import EnvBase, TransformedEnv

from .._transfer.devices import CPU
from .._transfer.layers import flatten
from .._transfer.paths import path_of
from .._transfer.tensors import conform
from .._transfer.trees import spec_keys, unknown_key
from .._transfer.twins import twins_of
from .images import image_dims
from .masks import simulator_draws
from .moments import Moments
from .stack import unshare_lazy_buffers

Dims = int | Sequence[int] | None

_CHUNK_STEPS, _CHUNK_ELEMENTS = 100, 2**18  # Steps wait to be taken in together, until they reach one of these.


def check_frames(name: str, frames: object, fewest: int = 2) -> int:
    """`frames` as an integer that is enough for a standard deviation."""
    if not isinstance(frames, Real) or not math.isfinite(frames) or frames % 1 or frames < fewest:
        raise ValueError(f"{name}={frames!r} can't give a standard deviation. Use a whole number of at least 2.")
    return int(float(frames))


class Measurement:
    """The moments of one key, taken step by step.

    Dimensions count as in a rollout, `[*batch, time, *features]`. Time is always pooled. So, unless `reduce_dim` says
    otherwise, are the batch and an image's height and width: a pixel that random actions never change would get a
    huge gain.
    """

    def __init__(
        self,
        key: NestedKey,
        batch_dims: int,
        reduce_dim: Dims = None,
        keep_dims: Dims = None,
        cat_dim: Dims = None,
        is_image: bool = False,
    ) -> None:
        self.key = unravel_key(key)
        self._time, self._reduce_dim, self._keep_dims, self._cat_dim = batch_dims, reduce_dim, keep_dims, cat_dim
        self._is_image, self._moments = is_image, Moments()
        self._steps: list[Tensor] = []

    def add(self, value: Tensor, group_dims: int) -> None:
        """Take in one step, of which the first `group_dims` dimensions count envs or agents."""
        if not isinstance(value, Tensor) or value.is_complex():
            raise ValueError(f"{self.key!r} doesn't hold real numbers, so it can't be normalised. Leave that key out.")
        if not (self._moments.frames or self._steps):
            self._start(value, group_dims)
        self._steps.append(value.detach().clone())
        if len(self._steps) >= _CHUNK_STEPS or len(self._steps) * value.numel() >= _CHUNK_ELEMENTS:
            self._take_in()

    def _take_in(self) -> None:
        frames, self._steps = conform(torch.stack(self._steps, self._time), torch.float64, CPU), []
        if not frames.isfinite().all():
            index = (~frames.isfinite().all(self._time)).nonzero()[0].tolist()
            raise ValueError(
                f"{self.key!r} is NaN or infinite at index {index} during calibration, so the statistics were left as "
                "they were. Mend the simulator, or clean that key with a transform before the normaliser."
            )
        self._moments = self._moments.merged(Moments.of(frames, self._pooled))

    def result(self) -> Moments:
        """The moments, in the shape of a normaliser's statistics."""
        if self._steps:
            self._take_in()
        frames, mean, squares = self._moments
        if not squares.isfinite().all():
            raise ValueError(f"{self.key!r} is too large for its variance to be finite. Scale it down first.")
        return Moments(frames, mean.squeeze(self._dropped), squares.squeeze(self._dropped))

    def _start(self, value: Tensor, group_dims: int) -> None:
        self.device, ndim = value.device, value.ndim + 1
        self.dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        if self._reduce_dim is None:
            asked = {ndim + dim for dim in image_dims(value.shape[group_dims:]) if self._is_image}
        else:
            asked = self._dims("reduce_dim", self._reduce_dim, ndim)
            if self._cat_dim is not None and not self._dims("cat_dim", self._cat_dim, ndim) <= asked:
                raise ValueError(f"cat_dim={self._cat_dim} must be part of reduce_dim={self._reduce_dim}, or left out.")
        kept = set() if self._keep_dims is None else self._dims("keep_dims", self._keep_dims, ndim)
        if self._time not in asked:  # Such as reduce_dim=0 on a batched env, which would give a mean per time step.
            asked |= set(range(self._time + 1))
        if not kept <= asked:
            raise ValueError(f"keep_dims={self._keep_dims} must be part of reduce_dim={self._reduce_dim}.")
        self._pooled = sorted(asked)
        # A pooled dimension after a feature stays as size 1, or the statistics would line up with the wrong axis.
        first_feature = min(set(range(ndim)) - asked | kept - {self._time}, default=ndim)
        self._dropped = [dim for dim in self._pooled if dim < first_feature or dim == self._time]

    def _dims(self, name: str, dims: int | Sequence[int], ndim: int) -> set[int]:
        listed = [dims] if isinstance(dims, int) else dims
        if not all(-ndim <= dim < ndim for dim in listed):
            raise ValueError(f"{name}={dims} is out of range: a rollout of {self.key!r} has {ndim} dimensions.")
        return {dim % ndim for dim in listed}


@torch.no_grad()
def measure(env: EnvBase, frames: int, measurements: Sequence[Measurement]) -> None:
    """Feed each of `measurements` with `frames` frames of `env`, and at least two steps."""
    for transform in flatten(env.transform) if isinstance(env, TransformedEnv) else ():
        unshare_lazy_buffers(transform)  # A transform's `parent` is made of clones.
    data, twins = env.reset(), twins_of(env)
    draw = type(env).rand_action if simulator_draws(env) else EnvBase.rand_action
    for _ in range(max(2, math.ceil(frames / env.batch_size.numel()))):
        twins.follow()
        stepped, data = env.step_and_maybe_reset(draw(env, data))
        for measurement in measurements:
            *parents, name = path_of(measurement.key)
            for part in (stepped, stepped.get("next")):
                group = part.get(tuple(parents), None) if parents else part
                if is_tensor_collection(group) and (value := group.get(name, None)) is not None:
                    measurement.add(value, group.ndim)
                    break
            else:
                raise unknown_key(
                    "ObservationNorm", measurement.key, spec_keys(env.observation_spec, env.full_reward_spec)
                )
