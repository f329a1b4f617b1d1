"""`ObservationNorm`: TorchRL's normaliser, with statistics that follow the data."""

from __future__ import annotations

import math
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor, nn
from torchrl import envs
from torchrl.data import Bounded, Composite, TensorSpec, Unbounded

from .. import _upstream
from .._transfer.devices import CPU
from .._transfer.layers import flatten
from .._transfer.paths import path_of
from .._transfer.tensors import conform, fits_numpy, narrow
from .._transfer.trees import dtype_of, map_spec
from .calibration import Dims, calibrate, calibrate_on_data, restored_on_error
from .images import image_dims, image_keys
from .old_norms import upgraded_state
from .stack import env_of, specs_before
from .stats import Moments, RunningStats, real_dtype

OUTLIER = 1000
"""No sound statistics give a normalised value as large as this."""

_TENSOR_NAMES = ("standard_normal", "loc", "scale")
_MOMENT_NAMES = ("count", "mean", "squares")  # The state dict of running statistics has these too.
_FRAMES_BETWEEN_UPDATES = 1000  # For a loop that doesn't show where its batches end.
_RESETS_REMEMBERED = 8  # A collector resets once between steps. This bounds the memory of a loop that only resets.


class ObservationNorm(envs.ObservationNorm):
    """TorchRL's `ObservationNorm`, with the same arguments and meaning, on any device and anywhere in a stack.

    With `standard_normal=True` it computes `(x - loc) / scale`, and otherwise `x * scale + loc`. The statistics
    live on the device and in the dtype of the data that they scale. Specs can be read before calibration.
    A result on the CPU that passes 1,000 gives a warning, once for each key.

    Args:
        running: Count every frame that the env gives, and update the statistics after each batch or rollout. Under a
            stock collector, which doesn't show where a batch ends, they are updated every 1,000 frames. No frame is
            counted after `freeze()` or `env.eval()`. A given `loc` and `scale` serve only until the first update.
    """

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    stats: RunningStats
    loc: Tensor  # This and `scale` lie in `stats`.
    scale: Tensor

    # When the statistics change, a collector normalises the observation that it holds again, from these raw values.
    # Each key has a list of pairs: `(value, None)` for the last step, and then `(value, mask)` for each partial reset.
    latest: dict[NestedKey, list[tuple[Any, Any]]]

    running = False
    frozen = False
    in_eval_mode = False
    is_read_only = False  # It uses the statistics of the env that was given as `stats=`, and never changes them.
    is_placed_for_user = False  # `normalize=` has added it, so the library chooses its place in the stack.
    _is_copy_of_read_only = False  # It was unpickled from a read-only one, and no longer shares the statistics.
    _warned: tuple[NestedKey, ...] = ()
    _reset_request: TensorDictBase | None = None  # The input of the reset that is under way.
    _frames_in_a_step = 1

    def __init__(self, *args: Any, running: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.move_buffers_to_stats()
        if running:
            self.start_running()
            self.stats.moments = Moments()

    # Owning and sharing the statistics.

    def move_buffers_to_stats(self) -> None:
        """Move the buffers that TorchRL's constructor has registered into a `RunningStats`."""
        standard_normal, loc, scale = (self._buffers.pop(name) for name in _TENSOR_NAMES)
        self.latest = {}
        self.share(RunningStats(loc, scale, standard_normal))

    def share(self, stats: RunningStats) -> None:
        """Use `stats` from now on, together with any other normaliser that holds it."""
        self.stats = stats
        stats.add_holder(self)

    def stop_sharing(self) -> None:
        """Go on with a copy of the statistics. A read-only normaliser becomes a frozen one."""
        self.share(self.stats.separate_copy())
        self._is_copy_of_read_only = False
        if self.is_read_only:
            self.is_read_only, self.frozen = False, True

    def refuse_if_read_only(self) -> None:
        if self.is_read_only:
            raise ValueError(
                f"The statistics of {self.in_keys} are those of the env that was given as stats=, and this one never "
                "changes them. Load or calibrate them in that env."
            )

    def __getattr__(self, name: str) -> Any:
        if name in _TENSOR_NAMES and "stats" in self._modules:
            return getattr(self.stats, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TENSOR_NAMES:
            setattr(self.stats, name, value)
        else:
            super().__setattr__(name, value)

    def clone(self) -> Self:
        other = super().clone()
        other.latest = {}
        if self.is_read_only:
            other.is_read_only, other._is_copy_of_read_only = True, False
            other.share(self.stats)
        else:
            other.stop_sharing()
        return other

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a read-only normaliser keeps the statistics of this moment, as its own."""
        state = super().__getstate__() | {"latest": {}}
        if self.is_read_only:
            state.update(is_read_only=False, running=False, _is_copy_of_read_only=True)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_state(state))
        self.stats.add_holder(self)

    # Calibrating.

    def init_stats(
        self,
        num_iter: int = 1000,
        reduce_dim: Dims = None,
        cat_dim: int | None = None,
        key: NestedKey | None = None,
        keep_dims: Dims = None,
        *,
        data: TensorDictBase | None = None,
    ) -> None:
        """Set the statistics from random actions, or from `data`. It can be called again. On an error nothing changes.

        A feature that stays constant keeps a gain of 1. Uncalibrated normalisers earlier in the stack go first.

        Args:
            num_iter: How many frames of random actions to use.
            reduce_dim: The dimensions of a rollout to pool over. By default, time, the env's batch dimensions,
                and an image's height and width.
            cat_dim: Accepted as in TorchRL, where it is one of `reduce_dim`. It doesn't change the result.
            key: The key to measure, if there are several `in_keys`.
            keep_dims: Pooled dimensions that stay, with size 1.
            data: Frames that aren't normalised, such as an offline dataset. All its frames are used, and the env isn't
                stepped. The key is read at the top level, and not under `"next"`.
        """
        if data is not None:
            return calibrate_on_data([self], data, key, reduce_dim, keep_dims)
        if env_of(self) is None:
            raise RuntimeError(
                "This ObservationNorm is in no env, so it has no data. Give it to mps_ready or a TransformedEnv, "
                "call env.init_stats(...) on the env that you use, or pass data=."
            )
        stack = flatten(self.container.transform)
        earlier = normalisers(stack[: stack.index(self)] if self in stack else [])
        with restored_on_error([*earlier, self]):
            calibrate([norm for norm in earlier if not norm.initialized], num_iter)
            calibrate([self], num_iter, reduce_dim, cat_dim, key, keep_dims)

    # Counting frames for running statistics.

    def start_running(self) -> None:
        if len(self.in_keys) != 1:
            raise ValueError(f"Running statistics are of one key, not of {self.in_keys}. Use a normaliser for each.")
        self.running = True
        self.stats.start_running()
        self.refresh_specs()

    def freeze(self) -> Self:
        """Update the statistics with the frames counted so far, and then count none until `unfreeze`."""
        self.update_stats()
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Go on counting frames."""
        self.frozen = False
        return self

    def train(self, mode: bool = True) -> Self:
        """Count frames, or with `mode=False` count none.

        TorchRL calls `eval()` on every transform just before it adds that to an env. So `self.training` says nothing
        of what the user wants, and only a call on a normaliser that is in an env already counts.
        """
        stack = getattr(env_of(self), "transform", None)
        if mode or (stack is not None and any(module is self for module in stack.modules())):
            self.in_eval_mode = not mode
        return super().train(mode)

    @property
    def is_counting(self) -> bool:
        return self.running and not (self.frozen or self.in_eval_mode or self.is_read_only)

    def update_stats(self) -> None:
        """Merge the frames that have been counted into the statistics."""
        if self.is_counting:
            self.stats.merge_pending(self.eps)

    def record(self, key: NestedKey, value: Any, reset_mask: Any = None) -> None:
        """Remember the raw `value` of a step or a reset, and count it if the statistics are running."""
        is_partial_reset = reset_mask is not None and not reset_mask.all()
        if is_partial_reset:
            self.latest[key] = [*self.latest.get(key, ())[-_RESETS_REMEMBERED:], (value, reset_mask)]
        else:
            self.latest[key] = [(value, None)]
        if self.is_counting:
            if is_partial_reset:
                value = value[reset_mask.reshape(reset_mask.shape[:-1])]
            frames = value.numpy() if isinstance(value, Tensor) and fits_numpy(value) else value
            self.stats.pending.add_frames(frames, self._frames_in_a_step)

    def _record_all(self, data: TensorDictBase) -> None:
        request = self._reset_request
        for key in self.in_keys:
            value = data.get(key, None)
            if type(value) is not Tensor:
                continue
            value = value.detach()
            group = path_of(key)[:-1]
            reset_mask = None if request is None else _reset_mask(request, group)
            if self.is_counting:
                starts_a_rollout = request is not None and reset_mask is None  # Later resets say which envs are done.
                if starts_a_rollout or self.stats.pending.frames >= _FRAMES_BETWEEN_UPDATES:
                    self.update_stats()
                self._prepare_to_count(value, batch_dims=data.get(group).ndim if group else data.ndim)
                value = value.clone()
            self.record(key, value, reset_mask)

    def _prepare_to_count(self, value: Tensor, batch_dims: int) -> None:
        """Expect frames like `value`. If there are no statistics yet, start with ones that change nothing."""
        frame_shape = tuple(value.shape[batch_dims:])
        if not self.initialized:
            is_image = env_of(self) is not None and self.in_keys[0] in image_keys(self.container, until=self)
            shape = list(frame_shape)
            for dim in image_dims(frame_shape) if is_image else ():
                shape[dim] = 1
            self.stats.set(torch.zeros(shape), torch.ones(shape), value.dtype, value.device)
        self.stats.pending.set_shapes(frame_shape, tuple(self.stats.loc.shape))
        self.__dict__["_frames_in_a_step"] = math.prod(value.shape[:batch_dims])  # A module's `setattr` is slow.

    # Normalising.

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        self._refuse_stale_copy()
        self.__dict__["_reset_request"] = tensordict  # A module's `setattr` is slow.
        try:
            return super()._reset(tensordict, tensordict_reset)
        finally:
            del self.__dict__["_reset_request"]

    def _refuse_stale_copy(self) -> None:
        """Refuse to read running statistics in a child process, where their updates in the parent never arrive."""
        parent = multiprocessing.parent_process()
        only_reads = self.is_read_only or self._is_copy_of_read_only
        if only_reads and parent is not None and parent.pid == self.stats.counting_process:
            raise RuntimeError(
                "This env was given stats= of an env in another process, whose running statistics it can't follow. "
                "Use it in that process, as an Evaluator does with backend='thread', or give it to make_collector."
            )

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        if not torch.compiler.is_compiling():
            self._record_all(next_tensordict)
        elif self.is_counting:
            torch.compiler.disable(self._record_all)(next_tensordict)
        keys = self.in_keys
        if len(keys) == 1 and type(keys[0]) is str and keys == self.out_keys and type(next_tensordict) is TensorDict:
            value = next_tensordict.get(keys[0], None)
            if type(value) is Tensor:  # This is the usual case, in which a tensordict's checks can be skipped.
                _upstream.replace_leaf(next_tensordict, keys[0], self.normalise(keys[0], value))
                return next_tensordict
        return self._warn_of_outliers(super()._call(next_tensordict))

    @dispatch(source="in_keys", dest="out_keys")
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Normalise `in_keys` into `out_keys`."""
        return self._warn_of_outliers(super().forward(tensordict))

    def normalise(self, out_key: NestedKey, value: Tensor) -> Tensor:
        """Normalise `value` without counting it. `out_key` names the result in a warning."""
        value = self._apply_transform(value)
        self._warn_of_outlier(out_key, value)
        return value

    def _apply_transform(self, obs: Tensor) -> Tensor:
        loc, scale, standard_normal = self._stats_for(obs)
        if torch.compiler.is_compiling():  # The flag is a tensor, whose value a trace can't branch on.
            return torch.where(standard_normal.to(obs.device), (obs - loc) / scale, obs * scale + loc)
        return (obs - loc).div_(scale) if standard_normal else (obs * scale).add_(loc)

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        loc, scale, standard_normal = self._stats_for(state)
        if torch.compiler.is_compiling():
            return torch.where(standard_normal.to(state.device), state * scale + loc, (state - loc) / scale)
        return state * scale + loc if standard_normal else (state - loc) / scale

    def _stats_for(self, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`loc`, `scale` and `standard_normal`, the first two in the dtype and on the device of `data`."""
        loc, scale, standard_normal = self._modules["stats"].tensors()  # `self.stats` costs as much as the arithmetic.
        if isinstance(loc, nn.UninitializedBuffer):
            raise RuntimeError(
                f"The ObservationNorm for {self.in_keys} has no statistics. Call its init_stats(1000), "
                "load a state dict, or pass loc= and scale=."
            )
        if not (loc.dtype == scale.dtype == data.dtype and loc.device == scale.device == data.device):
            loc, scale = (conform(stat, real_dtype(data.dtype), data.device) for stat in (loc, scale))
        if loc.shape != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
        return loc, scale, standard_normal

    def _warn_of_outliers(self, data: TensorDictBase) -> TensorDictBase:
        for key in self.out_keys:
            self._warn_of_outlier(key, data.get(key, None))
        return data

    def _warn_of_outlier(self, key: NestedKey, value: object) -> None:
        peak = 0 if key in self._warned else _peak(value)
        if peak > OUTLIER:
            self._warned = (*self._warned, key)
            warnings.warn(
                f"{key!r} reaches {peak:,.0f} after its ObservationNorm, so the statistics don't fit this data. A "
                "feature that hardly moved during calibration gets a huge gain. Call init_stats(...) again, with "
                "more frames or without reduce_dim=, or clip the result with a ClipTransform.",
                RuntimeWarning,
                stacklevel=2,
            )

    # Specs.

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        # An env locks its specs, so an unlocked one is a copy already. Cloning each time would take quadratic time.
        output_spec = output_spec.clone() if output_spec.is_locked else output_spec
        for name in ("full_observation_spec", "full_reward_spec"):
            part = output_spec.get(name, None)
            if part is not None:
                self.transform_observation_spec(part)
        return output_spec

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        if not isinstance(observation_spec, Composite):
            return self._scaled_spec(observation_spec)
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            spec = observation_spec.get(in_key, None)
            if spec is None:
                continue
            self._check_fit(in_key, spec, *((self.loc, self.scale) if self.initialized else ()))
            if in_key == self.in_keys[0] and self.initialized and self._may_place_stats_for(spec):
                self.stats.set(self.loc, self.scale, dtype_of(spec), spec.device or CPU)
            observation_spec[out_key] = map_spec(spec, lambda _, leaf: self._scaled_spec(leaf), None)
        return observation_spec

    def transform_reward_spec(self, reward_spec: TensorSpec) -> TensorSpec:
        return self.transform_observation_spec(reward_spec) if isinstance(reward_spec, Composite) else reward_spec

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return super().transform_input_spec(input_spec) if self.initialized and self.in_keys_inv else input_spec

    def refresh_specs(self) -> None:
        """Have each env whose bounds depend on these statistics make its specs again.

        The output of a read-only normaliser has no bounds, so the specs of its env stay as they are.
        """
        for norm in self.stats.holders():
            if env_of(norm) is not None and (norm is self or not norm.is_read_only):
                norm.container.empty_cache()

    def spec_of_input(self) -> TensorSpec | None:
        """The spec of the first of `in_keys` as this normaliser gets it, or `None` outside an env."""
        if env_of(self) is None or not self.in_keys:
            return None
        specs = next((specs for transform, specs in specs_before(self.container) if transform is self), None)
        specs = self.parent.output_spec if specs is None else specs
        return specs["full_observation_spec"].get(self.in_keys[0], None)

    def _scaled_spec(self, spec: TensorSpec) -> TensorSpec:
        layout = {"shape": spec.shape, "device": spec.device, "dtype": real_dtype(spec.dtype)}
        if self.running or self.is_read_only or not (self.initialized and isinstance(spec, Bounded)):
            return Unbounded(**layout)
        ends = [self._apply_transform(end) for end in spec.space]
        return Bounded(torch.minimum(*ends), torch.maximum(*ends), **layout)

    def _may_place_stats_for(self, spec: TensorSpec) -> bool:
        """Whether the statistics may take the dtype and the device of `spec`. Shared ones never lose digits."""
        would_narrow = real_dtype(dtype_of(spec)).itemsize < self.loc.itemsize
        return not (self.is_read_only or (would_narrow and len(self.stats.holders()) > 1))

    def _check_fit(self, key: NestedKey, spec: TensorSpec, *stats: Tensor) -> None:
        if isinstance(spec, Composite):
            raise ValueError(f"ObservationNorm needs a tensor, and {key!r} is a group. Name one of {spec.keys(True)}.")
        for stat in stats:
            pairs = zip(reversed(stat.shape), reversed(spec.shape), strict=False)
            if stat.ndim > len(spec.shape) or any(ours != 1 and theirs not in (ours, -1) for ours, theirs in pairs):
                raise ValueError(
                    f"Statistics of shape {tuple(stat.shape)} don't fit {key!r}, which has shape {tuple(spec.shape)}. "
                    "Use statistics that were made for this env, or call init_stats."
                )

    # Moving, saving and loading.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the statistics for `.to(...)`, narrowed if the device needs it. The flag stays on the CPU."""
        if self.initialized and not self.is_read_only:
            to_mps = fn(torch.empty(0, device=self.loc.device)).is_mps
            self.loc, self.scale = (fn(narrow(stat) if to_mps else stat) for stat in (self.loc, self.scale))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in _TENSOR_NAMES if self.initialized else ("standard_normal",):
            tensor = getattr(self.stats, name)
            destination[prefix + name] = conform(tensor.detach(), tensor.dtype, CPU)
        if self.running and self.initialized:
            frames, mean, squares = self.stats.all_moments()
            for name, tensor in zip(_MOMENT_NAMES, (torch.tensor(frames), mean, squares), strict=True):
                destination[prefix + name] = tensor.clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + name for name in own if name not in (*_TENSOR_NAMES, *_MOMENT_NAMES)]
        absent = [name for name in _TENSOR_NAMES if own.get(name) is None or nn.parameter.is_lazy(own[name])]
        if absent:
            if self.initialized or absent != ["loc", "scale"]:  # An uncalibrated state fits an uncalibrated normaliser.
                missing_keys += [prefix + name for name in absent]
            return
        flag, loc, scale = (conform(own[name].detach(), own[name].dtype, CPU).clone() for name in _TENSOR_NAMES)
        if self.is_read_only and _is_close(loc, self.loc) and _is_close(scale, self.scale):
            return
        self.refuse_if_read_only()
        has_same_shapes = self.initialized and (loc.shape, scale.shape) == (self.loc.shape, self.scale.shape)
        spec = None if has_same_shapes else self.spec_of_input()
        self._check_state(prefix, loc, scale, spec)
        like: TensorSpec | Tensor = self.loc if self.initialized else loc  # Gives the dtype and the device.
        if spec is not None:
            like = spec
        self.stats.set(loc, scale, dtype_of(like), like.device or CPU)
        self.standard_normal = flag
        self.stats.load_moments(*(own.get(name) for name in _MOMENT_NAMES))
        self.refresh_specs()

    def _check_state(self, prefix: str, loc: Tensor, scale: Tensor, spec: TensorSpec | None) -> None:
        for name, stat in (("loc", loc), ("scale", scale)):
            if self.initialized and not _are_alike_up_to_pooling(stat.shape, getattr(self, name).shape):
                raise ValueError(
                    f"'{prefix}{name}' has shape {tuple(stat.shape)}, and the statistics of {self.in_keys} have shape "
                    f"{tuple(getattr(self, name).shape)}. Load a state dict that was saved from the same env."
                )
            if not stat.isfinite().all():
                raise ValueError(f"'{prefix}{name}' holds NaN or infinity. Load another state dict or call init_stats.")
        if spec is not None:
            self._check_fit(self.in_keys[0], spec, loc, scale)

    def __repr__(self) -> str:
        details = [f"standard_normal={bool(self.standard_normal)}" if self.initialized else "uncalibrated"]
        if self.is_read_only:
            details.append("read-only")
        elif self.frozen or self.running:
            details.append("running" if self.is_counting else "frozen")
        return f"{type(self).__name__}(keys={self.in_keys}, {', '.join(details)})"


def normalisers(transforms: Sequence[envs.Transform]) -> list[ObservationNorm]:
    """Those of `transforms` that are this package's normaliser."""
    return [transform for transform in transforms if isinstance(transform, ObservationNorm)]


def last_normaliser(transforms: Sequence[envs.Transform], asked: envs.Transform) -> envs.ObservationNorm:
    """The last normaliser among `transforms`, to which `asked` passes on a call of `init_stats`."""
    for transform in reversed(transforms):
        if isinstance(transform, envs.ObservationNorm):
            return transform
    raise TypeError(
        f"{type(asked).__name__} has no statistics, and no ObservationNorm comes before it. Add one, "
        "or build the env with mps_ready(env, normalize=True)."
    )


def _reset_mask(request: TensorDictBase, group: tuple[str, ...]) -> Tensor | None:
    """Which envs `request` resets. An env whose done flags lie only in groups of agents has its masks there too."""
    mask = request.get("_reset", None)
    return request.get((*group, "_reset"), None) if mask is None else mask


def _are_alike_up_to_pooling(first: torch.Size, second: torch.Size) -> bool:
    """Whether the shapes are equal, or are those of one image's statistics for each pixel and for each channel."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return first == second or (max(len(first), len(second)) > 1 and all(a == b or 1 in (a, b) for a, b in pairs))


def _is_close(new: Tensor, old: Tensor) -> bool:
    return new.shape == old.shape and torch.allclose(new.float(), conform(old, torch.float32, CPU))


def _peak(value: object) -> float:
    """The largest magnitude in `value`, or 0 where reading it would wait for the device."""
    if type(value) is not Tensor or not value.is_cpu or not value.numel() or torch.compiler.is_compiling():
        return 0
    if value.ndim == 1 and value.numel() < 64:  # Python is then faster than a kernel.
        return max(map(abs, value.tolist()))
    return torch.linalg.vector_norm(value.detach(), math.inf).item()
