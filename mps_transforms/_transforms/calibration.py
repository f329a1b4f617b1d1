"""Calibrating an `ObservationNorm`: measuring the mean and the standard deviation of a key, in constant memory.

`init_stats` and `mps_ready` call `calibrate`, which steps the env with random actions, or `calibrate_on_data`, which
reads a dataset. Both feed a `Measurement` for each key, whose result is the key's `Moments`: count, mean and spread.
To *pool* over a dimension is to reduce over it, so that all values along it share one mean and one deviation.
A *read-only* normaliser uses the statistics of another env, and can't be calibrated.
"""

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
from .._transfer.paths import path_of
from .._transfer.tensors import move_and_convert
from .._transfer.trees import dtype_of, spec_keys, unknown_key
from .images import image_dims, image_keys
from .raw import raw_key
from .stack import stack_of, unshare_lazy_buffers
from .stats import Moments

Dims = int | Sequence[int] | None

# Reducing many steps at once is quicker, so steps are collected until they reach one of these limits.
_CHUNK_STEPS = 100
_CHUNK_ELEMENTS = 2**18


def calibrate(
    norms: Sequence[ObservationNorm],
    num_iter: int,
    reduce_dim: Dims = None,
    cat_dim: int | None = None,
    key: NestedKey | None = None,
    keep_dims: Dims = None,
) -> None:
    """Calibrate `norms`, which are in one env and in its order, on `num_iter` frames of random actions.

    The other arguments are those of `ObservationNorm.init_stats`. On an error, no statistics change.
    """
    # With several pooled dimensions, such as an image's, a single frame has enough values for a deviation.
    pools_within_a_frame = isinstance(reduce_dim, Sequence) and len(reduce_dim) > 1
    frames = check_frames("num_iter", num_iter, fewest=1 if pools_within_a_frame else 2)
    for norm in norms:
        norm.refuse_if_read_only()
    with restored_on_error(norms):
        for group in _independent_groups(norms):
            first = group[0]
            env = first.parent  # The env with only the transforms that come before the group.
            images = image_keys(first.container, until=first)
            measurements = []
            for norm in group:
                measured_key = _measured_key(norm, key)
                is_image = measured_key in images
                measurement = Measurement(measured_key, len(env.batch_size), reduce_dim, keep_dims, cat_dim, is_image)
                measurements.append(measurement)
            measure(env, frames, measurements)
            for norm, measurement in zip(group, measurements, strict=True):
                norm.stats.set_from_moments(measurement.result(), norm.eps, measurement.dtype, measurement.device)
                norm.stats.pending.take()  # Discard the frames that running statistics had counted before.
            for norm in group:
                # The bounds in the specs depend on the statistics. One refresh covers this whole env, but normalisers
                # in other envs may use the same statistics (`holders` lists all that do), and need a refresh too.
                is_shared = len(norm.stats.holders()) > 1
                if norm is first or is_shared:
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
    results = [measurement.result() for measurement in measurements]  # This may raise, so it precedes any change.
    for norm, measurement, moments in zip(norms, measurements, results, strict=True):
        norm.stats.set_from_moments(moments, norm.eps, measurement.dtype, CPU)
        spec = norm.spec_of_input()
        if spec is not None:  # In an env, the statistics take the dtype and the device of the env's data.
            norm.stats.set(norm.loc, norm.scale, dtype_of(spec), spec.device or CPU)
        norm.stats.pending.take()  # Discard the frames that running statistics had counted before.
        norm.refresh_specs()


def check_frames(name: str, frames: object, fewest: int = 2) -> int:
    """Return `frames`, the value of the argument `name`, as an integer. Raise unless it is at least `fewest`."""
    if not isinstance(frames, Real) or not math.isfinite(frames) or frames % 1 or frames < fewest:
        raise ValueError(f"{name}={frames!r} can't give a standard deviation. Use a whole number of at least {fewest}.")
    return int(float(frames))


@contextlib.contextmanager
def restored_on_error(norms: Sequence[ObservationNorm]) -> Iterator[None]:
    """Put the statistics of `norms` back if the block fails."""
    saved = [(norm, norm.stats.tensors(), norm.stats.separate_copy()) for norm in norms]
    try:
        yield
    except BaseException:
        for norm, tensors, before in saved:
            norm.loc, norm.scale, norm.standard_normal = tensors
            norm.stats.moments = before.moments
            norm.stats.pending = before.pending  # Frames that running statistics have counted, and not yet merged.
            norm.stats.revision = before.revision
            norm.refresh_specs()
        raise


def _independent_groups(norms: Sequence[ObservationNorm]) -> list[list[ObservationNorm]]:
    """Group adjacent normalisers that don't read each other's output. One rollout calibrates a whole group."""
    stack = stack_of(norms[0].container) if norms else []
    predecessors = {later: earlier for earlier, later in itertools.pairwise(stack)}
    groups: list[list[ObservationNorm]] = []
    group: list[ObservationNorm] = []
    for norm in norms:
        is_adjacent = bool(group) and predecessors.get(norm) is group[-1]
        reads_the_group = any(set(earlier.out_keys) & set(norm.in_keys) for earlier in group)
        if reads_the_group or not is_adjacent:
            group = []
            groups.append(group)
        group.append(norm)
    return groups


def _measured_key(norm: ObservationNorm, key: NestedKey | None) -> NestedKey:
    if key is not None:
        return key
    if len(norm.in_keys) != 1:
        raise ValueError(
            f"An ObservationNorm with in_keys={norm.in_keys} has one set of statistics and no single key to measure. "
            "Use one normaliser for each key, pass loc= and scale=, or call its init_stats(..., key=...)."
        )
    return norm.in_keys[0]


def _measure_data(norm: ObservationNorm, data: TensorDictBase, key: NestedKey) -> Measurement:
    out_key = norm.out_keys[norm.in_keys.index(key)] if key in norm.in_keys else key
    # A batch from an env with `keep_raw=True` is normalised already, and has the original values under "raw".
    values = data.get(raw_key(out_key), data.get(key, None))
    if not isinstance(values, Tensor):
        raise unknown_key("init_stats(data=...)", key, data.keys(include_nested=True, leaves_only=True))

    spec = norm.spec_of_input()
    if spec is None:  # The normaliser is in no env, so only the data can tell what a frame is.
        frame_shape = values.shape[data.ndim :]
        is_image = values.dtype == torch.uint8
    else:
        frame_shape = spec.shape[len(norm.container.batch_size) :]
        is_image = key in image_keys(norm.container, until=norm)
    batch_shape = values.shape[: max(values.ndim - len(frame_shape), 0)]
    if values.shape != batch_shape + frame_shape:
        raise ValueError(
            f"The data's {key!r} has shape {tuple(values.shape)}, which doesn't end in the shape of one frame of this "
            f"env, {tuple(frame_shape)}. Use data from the same env, as the normaliser would get it."
        )
    if batch_shape.numel() < 2:
        raise ValueError(f"The data has {batch_shape.numel()} frames of {key!r}, and statistics need at least 2.")

    # Each chunk of frames is added as if it were one step of a batched env.
    measurement = Measurement(key, batch_dims=1, is_image=is_image)
    frames_per_chunk = max(1, _CHUNK_ELEMENTS // frame_shape.numel())
    for chunk in values.reshape(-1, *frame_shape).split(frames_per_chunk):
        measurement.add(chunk, group_dims=1)
        measurement.merge_steps()  # The last chunk is shorter, and couldn't be stacked with another.
    return measurement


class Measurement:
    """The moments of one key, taken step by step.

    Dimensions are numbered as in a rollout, `[*batch, time, *features]`. Time is always pooled. By default the batch
    is pooled too, and so are an image's height and width: a pixel that random actions never change would otherwise be
    divided by a tiny deviation. `reduce_dim`, `keep_dims` and `cat_dim` are as in `ObservationNorm.init_stats`.

    Attributes:
        dtype: The floating-point dtype of the values, known from the first step on.
        device: The device of the values, known from the first step on.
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
        self._time_dim = batch_dims
        self._reduce_dim = reduce_dim
        self._keep_dims = keep_dims
        self._cat_dim = cat_dim
        self._is_image = is_image
        self._moments = Moments()
        self._pending_steps: list[Tensor] = []

    def add(self, value: Tensor, group_dims: int) -> None:
        """Add the `value` of one step. Its first `group_dims` dimensions index sub-envs or agents."""
        if not isinstance(value, Tensor) or value.is_complex():
            raise ValueError(f"{self.key!r} doesn't hold real numbers, so it can't be normalised. Leave that key out.")
        is_first_step = not (self._moments.frames or self._pending_steps)
        if is_first_step:
            self.device = value.device
            self.dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
            self._choose_dims(value, group_dims)
        self._pending_steps.append(value.detach().clone())
        steps = len(self._pending_steps)
        if steps >= _CHUNK_STEPS or steps * value.numel() >= _CHUNK_ELEMENTS:
            self.merge_steps()

    def merge_steps(self) -> None:
        if not self._pending_steps:
            return
        rollout = move_and_convert(torch.stack(self._pending_steps, self._time_dim), torch.float64, CPU)
        self._pending_steps = []
        is_finite = rollout.isfinite()
        if not is_finite.all():
            bad_indices = (~is_finite.all(self._time_dim)).nonzero().tolist()
            raise ValueError(
                f"{self.key!r} is NaN or infinite at index {bad_indices[0]} during calibration, so the statistics were "
                "left as they were. Fix the simulator or the data, or clean that key with a transform before the "
                "normaliser."
            )
        self._moments = self._moments.merged(Moments.of(rollout, self._pooled_dims))

    def result(self) -> Moments:
        """Return the moments, in the shape of a normaliser's statistics."""
        self.merge_steps()
        frames, mean, squares = self._moments
        if not squares.isfinite().all():
            raise ValueError(f"{self.key!r} is too large for its variance to be finite. Scale it down first.")
        return Moments(frames, mean.squeeze(self._squeezed_dims), squares.squeeze(self._squeezed_dims))

    def _choose_dims(self, value: Tensor, group_dims: int) -> None:
        """Decide from one step's `value` which dimensions are pooled, and which of those the result leaves out."""
        ndim = value.ndim + 1  # A rollout has time too.
        pooled = self._dim_set("reduce_dim", self._reduce_dim, ndim)
        if self._reduce_dim is None:
            if self._is_image:
                pooled = {dim % ndim for dim in image_dims(value.shape[group_dims:])}
        elif not self._dim_set("cat_dim", self._cat_dim, ndim) <= pooled:
            raise ValueError(f"cat_dim={self._cat_dim} must be part of reduce_dim={self._reduce_dim}, or left out.")
        if self._time_dim not in pooled:
            # Pool the batch and time. This is the default, and also repairs reduce_dim=0 on a batched env,
            # which would otherwise give a mean for each time step.
            pooled |= set(range(self._time_dim + 1))
        kept = self._dim_set("keep_dims", self._keep_dims, ndim)
        if not kept <= pooled:
            raise ValueError(f"keep_dims={self._keep_dims} must be part of reduce_dim={self._reduce_dim}.")
        self._pooled_dims = sorted(pooled)

        # Statistics broadcast from the right, so only leading dimensions can be left out: those of an image of shape
        # [C, H, W] must stay [C, 1, 1]. Time is always left out, since a single step doesn't have that dimension.
        not_pooled = set(range(ndim)) - pooled
        staying = not_pooled | (kept - {self._time_dim})
        first_staying = min(staying, default=ndim)
        self._squeezed_dims = [dim for dim in self._pooled_dims if dim < first_staying or dim == self._time_dim]

    def _dim_set(self, name: str, dims: Dims, ndim: int) -> set[int]:
        """Return `dims`, the value of the argument `name`, as non-negative dimensions of a rollout."""
        if dims is None:
            return set()
        listed = [dims] if isinstance(dims, int) else dims
        if not all(-ndim <= dim < ndim for dim in listed):
            raise ValueError(f"{name}={dims} is out of range: a rollout of {self.key!r} has {ndim} dimensions.")
        return {dim % ndim for dim in listed}


# Stepping an env with random actions.


@torch.no_grad()
def measure(env: EnvBase, frames: int, measurements: Sequence[Measurement]) -> None:
    """Step `env` with random actions for `frames` frames, and at least twice. Add each step to all `measurements`."""
    for transform in stack_of(env):
        # `env` may be a normaliser's `parent`, whose transforms are clones. Stepping must leave the originals alone.
        unshare_lazy_buffers(transform)
    data = env.reset()
    synced_specs = synced_specs_of(env)
    rand_action = type(env).rand_action if uses_own_rand_action(env) else EnvBase.rand_action
    steps = max(2, math.ceil(frames / env.batch_size.numel()))
    for _ in range(steps):
        synced_specs.sync()  # Copy the latest action mask into the spec that the action is drawn from.
        transition, data = env.step_and_maybe_reset(rand_action(env, data))
        for measurement in measurements:
            value, group_dims = _find_value(env, transition, measurement.key)
            measurement.add(value, group_dims)


def _find_value(env: EnvBase, transition: TensorDictBase, key: NestedKey) -> tuple[Tensor, int]:
    """Return the value of `key`, and the number of batch dimensions of the tensordict that directly contains it.

    An observation is found at the top level of `transition`, and a reward only under `"next"`.
    """
    *group_key, name = path_of(key)
    for level in (transition, transition.get("next")):
        group = level.get(tuple(group_key), None) if group_key else level
        value = group.get(name, None) if is_tensor_collection(group) else None
        if value is not None:
            return value, group.ndim
    raise unknown_key("ObservationNorm", key, spec_keys(env.observation_spec, env.full_reward_spec))


def uses_own_rand_action(env: EnvBase) -> bool:
    """Whether to leave random actions to an env's own `rand_action` method, rather than draw them from the spec.

    A base env may override that method to give only legal actions. But such a method doesn't see the mask that an
    `ActionMask` writes into the spec of a wrapper, so with an `ActionMask` the spec is used.
    """
    while isinstance(env, TransformedEnv) and not action_masks(env):
        env = env.base_env
        only_delegates = type(env).rand_action is TransformedEnv.rand_action
        if not only_delegates:
            break
    has_own_method = type(env).rand_action is not EnvBase.rand_action
    return has_own_method and not action_masks(env)


def action_masks(env: EnvBase) -> list[ActionMask]:
    return [transform for transform in stack_of(env) if isinstance(transform, ActionMask)]
