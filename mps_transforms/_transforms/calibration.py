"""Setting a normaliser's statistics from random actions or from a dataset, in constant memory."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from numbers import Real

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection, unravel_key
from torch import Tensor
from torchrl.envs import ActionMask, EnvBase, ObservationNorm, TransformedEnv

from .._transfer.action_specs import synced_specs_of
from .._transfer.devices import CPU
from .._transfer.layers import flatten
from .._transfer.paths import path_of
from .._transfer.tensors import conform
from .._transfer.trees import dtype_of, spec_keys, unknown_key
from .images import image_dims, image_keys
from .raw import raw_key
from .stack import unshare_lazy_buffers
from .stats import Moments

# Who draws legal random actions: the spec, with the mask that an `ActionMask` writes, or the simulator's own rule.


def action_masks(env: EnvBase) -> list[ActionMask]:
    """The transforms of `env` that write a mask from its data into its spec."""
    stack = flatten(env.transform) if isinstance(env, TransformedEnv) else []
    return [transform for transform in stack if isinstance(transform, ActionMask)]


def simulator_draws(env: EnvBase) -> bool:
    """Whether random actions are left to a rule inside `env`. That rule wouldn't see what an `ActionMask` writes."""
    while isinstance(env, TransformedEnv) and not action_masks(env):
        env = env.base_env
        if type(env).rand_action is not TransformedEnv.rand_action:
            break
    return type(env).rand_action is not EnvBase.rand_action and not action_masks(env)


Dims = int | Sequence[int] | None

_CHUNK_STEPS, _CHUNK_ELEMENTS = 100, 2**18  # Steps wait to be taken in together, until they reach one of these.


def check_frames(name: str, frames: object, fewest: int = 2) -> int:
    """`frames` as an integer that is enough for a standard deviation."""
    if not isinstance(frames, Real) or not math.isfinite(frames) or frames % 1 or frames < fewest:
        raise ValueError(f"{name}={frames!r} can't give a standard deviation. Use a whole number of at least 2.")
    return int(float(frames))


def calibrate(
    norms: Sequence[ObservationNorm],
    num_iter: int,
    reduce_dim: Dims = None,
    cat_dim: int | None = None,
    key: NestedKey | None = None,
    keep_dims: Dims = None,
) -> None:
    """Calibrate `norms` on random actions. They are in one env, and in its order."""
    pools_features = isinstance(reduce_dim, Sequence) and len(reduce_dim) > 1
    frames = check_frames("num_iter", num_iter, fewest=1 if pools_features else 2)
    for norm in norms:
        norm.refuse_if_read_only()
    with restored_on_error(norms):
        for group in _independent_groups(norms):
            env = group[0].parent
            images = image_keys(group[0].container, until=group[0])
            keys = [_measured_key(norm, key) for norm in group]
            dims = len(env.batch_size), reduce_dim, keep_dims, cat_dim
            measurements = [Measurement(each, *dims, is_image=each in images) for each in keys]
            measure(env, frames, measurements)
            for norm, measurement in zip(group, measurements, strict=True):
                norm.stats.set_from_moments(measurement.result(), norm.eps, measurement.dtype, measurement.device)
                norm.stats.pending.take()
            for norm in group:
                if norm is group[0] or len(norm.stats.holders()) > 1:  # The first call refreshes the whole env.
                    norm.refresh_specs()


def calibrate_on_data(
    norms: Sequence[ObservationNorm], data: TensorDictBase, key: NestedKey | None, reduce_dim: Dims, keep_dims: Dims
) -> None:
    """Calibrate `norms` on all the frames of `data`. On an error, no statistics change."""
    if not is_tensor_collection(data):
        raise TypeError(
            f"data= takes a tensordict of frames, and got a {type(data).__name__}. Write TensorDict(arrays, [frames]) "
            "for a dict of arrays, or buffer.storage[:] for a replay buffer."
        )
    if reduce_dim is not None or keep_dims is not None:
        raise ValueError("With data=, the statistics are of all its frames. Leave reduce_dim and keep_dims out.")
    for norm in norms:
        norm.refuse_if_read_only()
    measurements = [_measure_data(norm, data, _measured_key(norm, key)) for norm in norms]
    results = [measurement.result() for measurement in measurements]
    for norm, measurement, moments in zip(norms, measurements, results, strict=True):
        norm.stats.set_from_moments(moments, norm.eps, measurement.dtype, CPU)
        spec = norm.spec_of_input()
        if spec is not None:
            norm.stats.set(norm.loc, norm.scale, dtype_of(spec), spec.device or CPU)
        norm.stats.pending.take()
        norm.refresh_specs()


def _measure_data(norm: ObservationNorm, data: TensorDictBase, key: NestedKey) -> Measurement:
    out_key = norm.out_keys[norm.in_keys.index(key)] if key in norm.in_keys else key
    values = data.get(raw_key(out_key), data.get(key, None))  # A batch from `keep_raw=True` has both.
    if not isinstance(values, Tensor):
        raise unknown_key("init_stats(data=...)", key, data.keys(True, True))
    spec = norm.spec_of_input()
    frame_shape = values.shape[data.ndim :] if spec is None else spec.shape[len(norm.container.batch_size) :]
    batch_shape = values.shape[: max(values.ndim - len(frame_shape), 0)]
    if values.shape != batch_shape + frame_shape:
        raise ValueError(
            f"The data's {key!r} has shape {tuple(values.shape)}, which doesn't end in the shape of one frame of this "
            f"env, {tuple(frame_shape)}. Use data from the same env, as the normaliser would get it."
        )
    if batch_shape.numel() < 2:
        raise ValueError(f"The data has {batch_shape.numel()} frames of {key!r}, and statistics need at least 2.")
    is_image = values.dtype == torch.uint8 if spec is None else key in image_keys(norm.container, until=norm)
    measurement = Measurement(key, batch_dims=1, is_image=is_image)
    for chunk in values.reshape(-1, *frame_shape).split(max(1, _CHUNK_ELEMENTS // frame_shape.numel())):
        measurement.add(chunk, group_dims=1)  # The frames of a chunk count as the envs of one step.
        measurement.merge_steps()
    return measurement


@contextlib.contextmanager
def restored_on_error(norms: Sequence[ObservationNorm]) -> Iterator[None]:
    """Put the statistics of `norms` back if the block fails."""
    saved = [(*norm.stats.tensors(), norm.stats.moments) for norm in norms]
    try:
        yield
    except BaseException:
        for norm, earlier in zip(norms, saved, strict=True):
            norm.loc, norm.scale, norm.standard_normal, norm.stats.moments = earlier
            norm.refresh_specs()
        raise


def _independent_groups(norms: Sequence[ObservationNorm]) -> list[list[ObservationNorm]]:
    """Group neighbours that don't read each other's output. One rollout calibrates all the normalisers of a group."""
    stack = flatten(norms[0].container.transform) if norms else []
    previous = {later: earlier for earlier, later in itertools.pairwise(stack)}
    groups: list[list[ObservationNorm]] = []
    written: set[NestedKey] = set()
    for norm in norms:
        if not (groups and previous.get(norm) is groups[-1][-1] and written.isdisjoint(norm.in_keys)):
            groups.append([])
            written.clear()
        groups[-1].append(norm)
        written.update(norm.out_keys)
    return groups


def _measured_key(norm: ObservationNorm, key: NestedKey | None) -> NestedKey:
    if key is None and len(norm.in_keys) != 1:
        raise ValueError(
            f"An ObservationNorm with in_keys={norm.in_keys} has one set of statistics and no single key to measure. "
            "Use one normaliser for each key, pass loc= and scale=, or call its init_stats(..., key=...)."
        )
    return norm.in_keys[0] if key is None else key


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
            self.merge_steps()

    def merge_steps(self) -> None:
        """Merge the steps that are waiting into the moments."""
        if not self._steps:
            return
        frames, self._steps = conform(torch.stack(self._steps, self._time), torch.float64, CPU), []
        if not frames.isfinite().all():
            index = (~frames.isfinite().all(self._time)).nonzero()[0].tolist()
            raise ValueError(
                f"{self.key!r} is NaN or infinite at index {index} during calibration, so the statistics were left as "
                "they were. Mend the simulator or the data, or clean that key with a transform before the normaliser."
            )
        self._moments = self._moments.merged(Moments.of(frames, self._pooled))

    def result(self) -> Moments:
        """The moments, in the shape of a normaliser's statistics."""
        self.merge_steps()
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
    data, synced_specs = env.reset(), synced_specs_of(env)
    draw = type(env).rand_action if simulator_draws(env) else EnvBase.rand_action
    for _ in range(max(2, math.ceil(frames / env.batch_size.numel()))):
        synced_specs.sync()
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
