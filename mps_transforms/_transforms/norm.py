"""`ObservationNorm`: TorchRL's normaliser, made to work on any device and to keep running statistics.

The *statistics* are `loc` and `scale`. They live in a `RunningStats` submodule, which several normalisers may share.
Statistics are in one of three modes. *Fixed* statistics are given, loaded or calibrated by `init_stats`. *Running*
statistics count every frame, and such frames are *pending* until an update merges them into `loc` and `scale`.
A *read-only* normaliser, as made by `mps_ready(env, stats=other_env)`, shares the statistics of `other_env` and never
changes them. A *raw* value is one that hasn't been normalised yet. `stats.holders()` lists the sharing normalisers.
"""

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
from .._transfer.paths import path_of
from .._transfer.tensors import fits_numpy, move_and_convert, narrow
from .._transfer.trees import dtype_of, map_spec
from .calibration import Dims, calibrate, calibrate_on_data, restored_on_error
from .images import image_dims, image_keys
from .old_norms import upgraded_state
from .stack import env_of, specs_before, transforms_before
from .stats import Moments, RunningStats, real_dtype

OUTLIER = 1000
"""A normalised value beyond this shows that the statistics don't fit the data."""

_BUFFER_NAMES = ("standard_normal", "loc", "scale")  # The buffers of TorchRL's class, and its state dict's keys.
_MOMENT_NAMES = ("count", "mean", "squares")  # The further keys in the state dict of running statistics.
_FRAMES_BETWEEN_UPDATES = 1000  # The default. This package's collectors and rollouts update only at their end.
_RESETS_REMEMBERED = 8  # Limits the length of `latest` in a loop that resets again and again without stepping.
_SHORT_VECTOR = 64  # Below this length, Python finds a maximum faster than a PyTorch kernel does.


class ObservationNorm(envs.ObservationNorm):
    """TorchRL's `ObservationNorm`, with the same arguments and meaning, on any device and anywhere in a stack.

    With `standard_normal=True` it computes `(x - loc) / scale`, and otherwise `x * scale + loc`. The statistics
    live on the device and in the dtype of the data that they scale. Specs can be read before calibration.
    A result on the CPU whose magnitude exceeds 1,000 gives a warning, once for each key.

    Args:
        running: Count every frame that the env gives, and update the statistics after each batch or rollout. Under
            TorchRL's own collectors, which don't show where a batch ends, they are updated every 1,000 frames. No frame
            is counted after `freeze()` or `env.eval()`. A given `loc` and `scale` serve only until the first update.

    Example:
        norm = ObservationNorm(in_keys=["observation"], standard_normal=True)
        env = TransformedEnv(GymEnv("Hopper-v5"), norm).append_transform(SafeDeviceCast("mps"))
        norm.init_stats(100)
    """

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    stats: RunningStats
    loc: Tensor  # Reads and writes of `loc`, `scale` and `standard_normal` are forwarded to `stats`.
    scale: Tensor

    # The raw values behind the last output, so that a collector can normalise it again when the statistics change.
    # Each key has a list: `(value, None)` for the last step, and then `(value, reset_mask)` for each partial reset.
    latest: dict[NestedKey, list[tuple[Any, Any]]]

    # These defaults are class attributes because `mps_ready` turns TorchRL's normalisers into this class in place,
    # without calling `__init__`.
    running = False
    frozen = False
    in_eval_mode = False
    is_read_only = False
    is_placed_for_user = False  # Added by `mps_ready(normalize=...)`, which may therefore reorder it among transforms.
    _is_copy_of_read_only = False  # Unpickled from a read-only normaliser, and so no longer sharing the statistics.
    _warned: tuple[NestedKey, ...] = ()  # The keys that have had their outlier warning.
    _reset_request: TensorDictBase | None = None  # The input of the reset that is under way.
    _frames_in_a_step = 1  # The number of sub-envs, times the number of agents.

    def __init__(self, *args: Any, running: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.move_buffers_to_stats()
        if running:
            self.start_running()
            self.stats.moments = Moments()  # A count of zero frames, so a given `loc` and `scale` have no weight.

    def __repr__(self) -> str:
        details = [f"standard_normal={bool(self.standard_normal)}" if self.initialized else "uncalibrated"]
        if self.is_read_only:
            details.append("read-only")
        elif self.frozen or self.running:
            details.append("running" if self.is_counting else "frozen")
        return f"{type(self).__name__}(keys={self.in_keys}, {', '.join(details)})"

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

        A feature that stays constant gets a scale of 1. Any uncalibrated normaliser that comes earlier in the env is
        calibrated first.

        Args:
            num_iter: How many frames of random actions to use.
            reduce_dim: The dimensions of a rollout to reduce over. By default, time, the env's batch dimensions,
                and an image's height and width.
            cat_dim: Accepted as in TorchRL, where it is one of `reduce_dim`. It doesn't change the result.
            key: The key to measure, if there are several `in_keys`.
            keep_dims: Reduced dimensions that stay, with size 1.
            data: Frames that aren't normalised, such as an offline dataset. All its frames are used, and the env isn't
                stepped. The key is read at the top level, and not under `"next"`.
        """
        if data is not None:
            calibrate_on_data([self], data, key, reduce_dim, keep_dims)
            return
        if env_of(self) is None:
            raise RuntimeError(
                "This ObservationNorm is in no env, so it has no data. Give it to mps_ready or a TransformedEnv, "
                "call env.init_stats(...) on the env that you use, or pass data=."
            )
        earlier = normalisers(transforms_before(self))
        with restored_on_error([*earlier, self]):
            calibrate([norm for norm in earlier if not norm.initialized], num_iter)
            calibrate([self], num_iter, reduce_dim, cat_dim, key, keep_dims)

    # Normalising.

    @dispatch(source="in_keys", dest="out_keys")
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Normalise `in_keys` into `out_keys`."""
        tensordict = super().forward(tensordict)
        self._warn_of_outliers(tensordict)
        return tensordict

    def normalise(self, out_key: NestedKey, value: Tensor) -> Tensor:
        """Normalise `value` without counting it. `out_key` names the result in a warning."""
        value = self._apply_transform(value)
        self._warn_of_outlier(out_key, value)
        return value

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """Record and then normalise the output of a step or a reset."""
        if not torch.compiler.is_compiling():
            self._record_all(next_tensordict)
        elif self.is_counting:  # Recording breaks the compiled graph, so only running statistics pay for that.
            torch.compiler.disable(self._record_all)(next_tensordict)

        # The usual case is one top-level tensor, normalised in place. Skipping tensordict's checks makes that faster.
        keys = self.in_keys
        rewrites_one_key = len(keys) == 1 and type(keys[0]) is str and keys == self.out_keys
        if rewrites_one_key and type(next_tensordict) is TensorDict:
            key = keys[0]
            value = next_tensordict.get(key, None)
            if type(value) is Tensor:
                _upstream.replace_leaf(next_tensordict, key, self.normalise(key, value))
                return next_tensordict

        next_tensordict = super()._call(next_tensordict)
        self._warn_of_outliers(next_tensordict)
        return next_tensordict

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        self._refuse_stale_copy()
        # TorchRL's `_reset` passes only the output to `_call`, and recording needs the input's reset masks too.
        self.__dict__["_reset_request"] = tensordict  # A module's `setattr` is slow.
        try:
            return super()._reset(tensordict, tensordict_reset)
        finally:
            del self.__dict__["_reset_request"]

    def _apply_transform(self, obs: Tensor) -> Tensor:
        loc, scale, standard_normal = self._stats_for(obs)
        if torch.compiler.is_compiling():  # `standard_normal` is a tensor, whose value a trace can't branch on.
            return torch.where(standard_normal.to(obs.device), (obs - loc) / scale, obs * scale + loc)
        return (obs - loc).div_(scale) if standard_normal else (obs * scale).add_(loc)

    def _inv_apply_transform(self, state: Tensor) -> Tensor:
        loc, scale, standard_normal = self._stats_for(state)
        if torch.compiler.is_compiling():
            return torch.where(standard_normal.to(state.device), state * scale + loc, (state - loc) / scale)
        return state * scale + loc if standard_normal else (state - loc) / scale

    def _stats_for(self, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `loc` and `scale` in the dtype and on the device of `data`, and `standard_normal`."""
        stats = self._modules["stats"]  # Looking up `self.stats` would take as long as normalising does.
        loc, scale, standard_normal = stats.tensors()
        if isinstance(loc, nn.UninitializedBuffer):
            raise RuntimeError(
                f"The ObservationNorm for {self.in_keys} has no statistics. Call its init_stats(1000), "
                "load a state dict, or pass loc= and scale=."
            )
        if not (loc.dtype == scale.dtype == data.dtype and loc.device == scale.device == data.device):
            dtype = real_dtype(data.dtype)  # Integer data is normalised in the default float dtype.
            loc = move_and_convert(loc, dtype, data.device)
            scale = move_and_convert(scale, dtype, data.device)
        if loc.shape != scale.shape:  # The in-place arithmetic in `_apply_transform` can't broadcast its result.
            loc, scale = torch.broadcast_tensors(loc, scale)
        return loc, scale, standard_normal

    def _warn_of_outliers(self, data: TensorDictBase) -> None:
        for key in self.out_keys:
            self._warn_of_outlier(key, data.get(key, None))

    def _warn_of_outlier(self, key: NestedKey, value: object) -> None:
        if key in self._warned:
            return
        peak = _largest_magnitude(value)
        if peak > OUTLIER:
            self._warned = (*self._warned, key)
            warnings.warn(
                f"{key!r} reaches {peak:,.0f} after its ObservationNorm, so the statistics don't fit this data. A "
                "feature that hardly moved during calibration gets a huge gain. Call init_stats(...) again, with "
                "more frames or without reduce_dim=, or clip the result with a ClipTransform.",
                RuntimeWarning,
                stacklevel=2,
            )

    # Counting frames for running statistics.

    def start_running(self) -> None:
        """Turn the statistics into running ones."""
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

        TorchRL calls `eval()` on every transform while adding it to an env, so `self.training` doesn't show what the
        user wants. `in_eval_mode` does: it ignores an `eval()` that comes before the normaliser is part of its env.
        """
        env_transform = getattr(env_of(self), "transform", None)
        is_part_of_env = env_transform is not None and any(module is self for module in env_transform.modules())
        if mode or is_part_of_env:
            self.in_eval_mode = not mode
        return super().train(mode)

    @property
    def is_counting(self) -> bool:
        """Whether the frames that pass through are added to running statistics."""
        return self.running and not (self.frozen or self.in_eval_mode or self.is_read_only)

    def update_stats(self) -> None:
        """Merge the pending frames into the statistics. This does nothing while a batch is being collected."""
        if self.is_counting:
            self.stats.merge_pending(least_std=self.eps)

    def record(self, key: NestedKey, value: Any, reset_mask: Any = None) -> None:
        """Keep the raw `value` of a step or a reset in `latest`, and count it if the statistics are running.

        `value` and `reset_mask` are tensors, or NumPy arrays when a collector steps the env in NumPy.
        """
        is_partial_reset = reset_mask is not None and not reset_mask.all()
        if is_partial_reset:
            earlier = self.latest.get(key, [])[-_RESETS_REMEMBERED:]
            self.latest[key] = [*earlier, (value, reset_mask)]
        else:
            self.latest[key] = [(value, None)]
        if not self.is_counting:
            return
        if is_partial_reset:  # Only the sub-envs that were reset have a new frame.
            was_reset = reset_mask.reshape(reset_mask.shape[:-1])  # A mask ends in a dimension of size 1.
            value = value[was_reset]
        if isinstance(value, Tensor) and fits_numpy(value):  # The pending frames must all be of one type.
            value = value.numpy()
        self.stats.pending.add_frames(value, self._frames_in_a_step)

    def _record_all(self, data: TensorDictBase) -> None:
        """Record each of `in_keys` in `data`. First update the running statistics, if an update is due."""
        reset_input = self._reset_request
        for key in self.in_keys:
            value = data.get(key, None)
            if type(value) is not Tensor:
                continue
            value = value.detach()
            group_key = path_of(key)[:-1]  # Such as ("agents",) for the key ("agents", "observation").
            reset_mask = None if reset_input is None else _reset_mask(reset_input, group_key)
            if self.is_counting:
                # A reset within a rollout has a mask of the envs that are done, so one without a mask starts a rollout.
                starts_a_rollout = reset_input is not None and reset_mask is None
                if starts_a_rollout or self.stats.pending.frames >= _FRAMES_BETWEEN_UPDATES:
                    self.update_stats()
                group = data.get(group_key) if group_key else data
                self._prepare_to_count(value, batch_dims=group.ndim)
                value = value.clone()  # The env may overwrite its tensor while the frame is pending.
            self.record(key, value, reset_mask)

    def _prepare_to_count(self, value: Tensor, batch_dims: int) -> None:
        """Note the shape of the frames in `value`. If there are no statistics yet, start with loc 0 and scale 1."""
        frame_shape = tuple(value.shape[batch_dims:])
        if not self.initialized:
            stats_shape = list(frame_shape)
            is_image = env_of(self) is not None and self.in_keys[0] in image_keys(self.container, until=self)
            if is_image:  # An image has statistics for each channel, and not for each pixel.
                for dim in image_dims(frame_shape):
                    stats_shape[dim] = 1
            self.stats.set(torch.zeros(stats_shape), torch.ones(stats_shape), value.dtype, value.device)
        self.stats.pending.set_shapes(frame_shape, tuple(self.stats.loc.shape))
        self.__dict__["_frames_in_a_step"] = math.prod(value.shape[:batch_dims])  # A module's `setattr` is slow.

    # Owning and sharing the statistics.

    def move_buffers_to_stats(self) -> None:
        """Move the buffers that TorchRL's constructor has registered into a `RunningStats`."""
        buffers = {name: self._buffers.pop(name) for name in _BUFFER_NAMES}
        self.latest = {}
        self.share(RunningStats(**buffers))

    def share(self, stats: RunningStats) -> None:
        """Use `stats` as this normaliser's statistics. Other normalisers may be using the same object."""
        self.stats = stats
        stats.add_holder(self)

    def stop_sharing(self) -> None:
        """Go on with a private copy of the statistics. A read-only normaliser becomes a frozen normaliser."""
        self.share(self.stats.separate_copy())
        self._is_copy_of_read_only = False
        if self.is_read_only:
            self.is_read_only = False
            self.frozen = True

    def refuse_if_read_only(self) -> None:
        if self.is_read_only:
            raise ValueError(
                f"The statistics of {self.in_keys} are those of the env that was given as stats=, and this one never "
                "changes them. Load or calibrate them in that env."
            )

    def _refuse_stale_copy(self) -> None:
        """Refuse to read running statistics in a child process, where their updates in the parent never arrive."""
        parent = multiprocessing.parent_process()
        is_updated_in_parent = parent is not None and parent.pid == self.stats.counting_process
        if is_updated_in_parent and (self.is_read_only or self._is_copy_of_read_only):
            raise RuntimeError(
                "This env was given stats= of an env in another process, whose running statistics it can't share. "
                "Use it in that process, as an Evaluator does with backend='thread', or give it to make_collector."
            )

    def __getattr__(self, name: str) -> Any:
        if name in _BUFFER_NAMES and "stats" in self._modules:  # TorchRL's constructor runs before there is a `stats`.
            return getattr(self.stats, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BUFFER_NAMES:
            setattr(self.stats, name, value)
        else:
            super().__setattr__(name, value)

    def clone(self) -> Self:
        """Copy this normaliser and its statistics. The clone of a read-only normaliser shares them instead."""
        other = super().clone()
        other.latest = {}
        if self.is_read_only:
            # TorchRL's `clone` goes through `__getstate__`, which has marked the copy as no longer sharing.
            other.is_read_only = True
            other._is_copy_of_read_only = False
            other.share(self.stats)
        else:
            other.stop_sharing()
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `latest`. A read-only normaliser is pickled with the current statistics, as fixed ones."""
        state = super().__getstate__() | {"latest": {}}
        if self.is_read_only:
            state.update(is_read_only=False, running=False, _is_copy_of_read_only=True)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_state(state))  # The pickle may come from an earlier release.
        self.stats.add_holder(self)

    # Specs.

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        # An env locks its specs, so an unlocked one is a copy already. Cloning it again in each of many normalisers
        # would take quadratic time.
        if output_spec.is_locked:
            output_spec = output_spec.clone()
        for name in ("full_observation_spec", "full_reward_spec"):
            part = output_spec.get(name, None)
            if part is not None:
                self.transform_observation_spec(part)
        return output_spec

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        """Write the specs of `out_keys`. Also move the statistics to the dtype and the device of their input."""
        if not isinstance(observation_spec, Composite):
            return self._normalised_spec(observation_spec)
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            spec = observation_spec.get(in_key, None)
            if spec is None:
                continue
            _check_fit(in_key, spec, stats=[self.loc, self.scale] if self.initialized else [])
            if self.initialized and in_key == self.in_keys[0]:
                self._move_stats_to_match(spec)
            # `map_spec` converts each part of a lazy stack of specs separately, since each has bounds of its own.
            observation_spec[out_key] = map_spec(spec, lambda path, leaf: self._normalised_spec(leaf), None)
        return observation_spec

    def transform_reward_spec(self, reward_spec: TensorSpec) -> TensorSpec:
        return self.transform_observation_spec(reward_spec) if isinstance(reward_spec, Composite) else reward_spec

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return super().transform_input_spec(input_spec) if self.initialized and self.in_keys_inv else input_spec

    def refresh_specs(self) -> None:
        """Have each env whose bounds depend on these statistics make its specs again.

        The output of another, read-only normaliser has no bounds, so the specs of its env stay as they are.
        """
        for norm in self.stats.holders():
            if env_of(norm) is not None and (norm is self or not norm.is_read_only):
                norm.container.empty_cache()

    def spec_of_input(self) -> TensorSpec | None:
        """Return the spec of the first of `in_keys` as this normaliser gets it, or `None` outside an env."""
        if env_of(self) is None or not self.in_keys:
            return None
        return self._output_spec_before()["full_observation_spec"].get(self.in_keys[0], None)

    def _output_spec_before(self) -> Composite:
        """Return `self.parent.output_spec`, if possible without building the parent, which is slow."""
        for transform, output_spec in specs_before(self.container):
            if transform is self:
                return output_spec
        return self.parent.output_spec  # This normaliser is nested in a transform that `specs_before` doesn't open.

    def _normalised_spec(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec of the normalised values. It has bounds only if the statistics are fixed."""
        layout = {"shape": spec.shape, "device": spec.device, "dtype": real_dtype(spec.dtype)}
        may_change = self.running or self.is_read_only
        if may_change or not self.initialized or not isinstance(spec, Bounded):
            return Unbounded(**layout)
        ends = [self._apply_transform(bound) for bound in spec.space]
        return Bounded(torch.minimum(*ends), torch.maximum(*ends), **layout)  # A negative scale swaps the ends.

    def _move_stats_to_match(self, spec: TensorSpec) -> None:
        """Give the statistics the dtype and the device of `spec`, unless another normaliser would lose precision."""
        dtype = dtype_of(spec)
        loses_precision = real_dtype(dtype).itemsize < self.loc.itemsize
        is_shared = len(self.stats.holders()) > 1
        if self.is_read_only or (loses_precision and is_shared):
            return
        self.stats.set(self.loc, self.scale, dtype, spec.device or CPU)

    # Moving, saving and loading.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert `loc` and `scale` for `Module.to` and the like. `standard_normal` stays on the CPU."""
        if self.initialized and not self.is_read_only:
            loc, scale = self.loc, self.scale
            goes_to_mps = fn(torch.empty(0, device=loc.device)).is_mps
            if goes_to_mps:  # That device has no float64, so convert to float32 first.
                loc, scale = narrow(loc), narrow(scale)
            self.loc, self.scale = fn(loc), fn(scale)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Save the statistics on the CPU, under TorchRL's keys. Running statistics add their moments."""
        names = _BUFFER_NAMES if self.initialized else ("standard_normal",)
        for name in names:
            destination[prefix + name] = _on_cpu(getattr(self.stats, name))
        if self.running and self.initialized:
            moments = self.stats.all_moments()
            destination[prefix + "count"] = torch.tensor(moments.frames)
            destination[prefix + "mean"] = moments.mean.clone()
            destination[prefix + "squares"] = moments.squares.clone()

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
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + name for name in saved if name not in (*_BUFFER_NAMES, *_MOMENT_NAMES)]
        absent = [name for name in _BUFFER_NAMES if saved.get(name) is None or nn.parameter.is_lazy(saved[name])]
        both_are_uncalibrated = absent == ["loc", "scale"] and not self.initialized
        if not absent:
            self._load_stats(saved, prefix)
        elif not both_are_uncalibrated:
            missing_keys += [prefix + name for name in absent]

    def _load_stats(self, saved: dict[str, Tensor], prefix: str) -> None:
        """Check and load `saved`, this normaliser's part of a state dict. `prefix` names that part in errors."""
        standard_normal, loc, scale = (_on_cpu(saved[name]).clone() for name in _BUFFER_NAMES)
        if self.is_read_only and _is_close(loc, self.loc) and _is_close(scale, self.scale):
            return  # Loading would change nothing, so there is no need to refuse it.
        self.refuse_if_read_only()
        has_same_shapes = self.initialized and (loc.shape, scale.shape) == (self.loc.shape, self.scale.shape)
        spec = None if has_same_shapes else self.spec_of_input()  # Only new shapes need the spec, which is slow.
        self._check_saved_stat(prefix, "loc", loc)
        self._check_saved_stat(prefix, "scale", scale)
        if spec is not None:
            _check_fit(self.in_keys[0], spec, stats=[loc, scale])
            self.stats.set(loc, scale, dtype_of(spec), spec.device or CPU)
        elif self.initialized:
            self.stats.set(loc, scale, self.loc.dtype, self.loc.device)
        else:
            self.stats.set(loc, scale, loc.dtype, CPU)
        self.standard_normal = standard_normal
        self.stats.load_moments(saved.get("count"), saved.get("mean"), saved.get("squares"))
        self.refresh_specs()

    def _check_saved_stat(self, prefix: str, name: str, saved: Tensor) -> None:
        """Raise if `saved` isn't finite, or can't replace this normaliser's `name`, which is "loc" or "scale"."""
        current = getattr(self, name)
        if self.initialized and not _are_compatible_shapes(saved.shape, current.shape):
            raise ValueError(
                f"'{prefix}{name}' has shape {tuple(saved.shape)}, and the statistics of {self.in_keys} have shape "
                f"{tuple(current.shape)}. Load a state dict that was saved from the same env."
            )
        if not saved.isfinite().all():
            raise ValueError(f"'{prefix}{name}' holds NaN or infinity. Load another state dict or call init_stats.")


def normalisers(transforms: Sequence[envs.Transform]) -> list[ObservationNorm]:
    """Return the `transforms` that are this package's `ObservationNorm`."""
    return [transform for transform in transforms if isinstance(transform, ObservationNorm)]


def last_normaliser(transforms: Sequence[envs.Transform], asked: envs.Transform) -> envs.ObservationNorm:
    """Return the last `ObservationNorm` among `transforms`, ours or TorchRL's.

    `asked` is a transform with no statistics, on which the user has called `init_stats`. The error names it.
    """
    for transform in reversed(transforms):
        if isinstance(transform, envs.ObservationNorm):
            return transform
    raise TypeError(
        f"{type(asked).__name__} has no statistics, and no ObservationNorm comes before it. Add one, "
        "or build the env with mps_ready(env, normalize=True)."
    )


def _reset_mask(reset_input: TensorDictBase, group_key: tuple[str, ...]) -> Tensor | None:
    """Return the mask of the sub-envs that reset: at the top level, or else in the group of agents at `group_key`."""
    mask = reset_input.get("_reset", None)
    return reset_input.get((*group_key, "_reset"), None) if mask is None else mask


def _check_fit(key: NestedKey, spec: TensorSpec, stats: Sequence[Tensor]) -> None:
    """Raise unless `spec`, the spec of `key`, describes a tensor to whose shape each of `stats` broadcasts."""
    if isinstance(spec, Composite):
        raise ValueError(f"ObservationNorm needs a tensor, and {key!r} is a group. Name one of {spec.keys(True)}.")
    for stat in stats:
        sizes = zip(reversed(stat.shape), reversed(spec.shape), strict=False)
        # In a spec, a size of -1 is variable.
        sizes_match = all(stat_size in (1, spec_size) or spec_size == -1 for stat_size, spec_size in sizes)
        if stat.ndim > len(spec.shape) or not sizes_match:
            raise ValueError(
                f"Statistics of shape {tuple(stat.shape)} don't fit {key!r}, which has shape {tuple(spec.shape)}. "
                "Use statistics that were made for this env, or call init_stats."
            )


def _are_compatible_shapes(first: torch.Size, second: torch.Size) -> bool:
    """Whether two shapes are equal, or may be those of one image's statistics per pixel and per channel."""
    if first == second:
        return True
    may_be_an_image = max(len(first), len(second)) > 1
    sizes = zip(reversed(first), reversed(second), strict=False)
    return may_be_an_image and all(a == b or 1 in (a, b) for a, b in sizes)


def _is_close(saved: Tensor, current: Tensor) -> bool:
    return saved.shape == current.shape and torch.allclose(saved.float(), move_and_convert(current, torch.float32, CPU))


def _on_cpu(tensor: Tensor) -> Tensor:
    return move_and_convert(tensor.detach(), tensor.dtype, CPU)


def _largest_magnitude(value: object) -> float:
    """Return the largest magnitude in a CPU tensor, and 0 for anything else: reading it would synchronise the GPU."""
    if type(value) is not Tensor or not value.is_cpu or not value.numel() or torch.compiler.is_compiling():
        return 0
    if value.ndim == 1 and value.numel() < _SHORT_VECTOR:
        return max(map(abs, value.tolist()))
    return torch.linalg.vector_norm(value.detach(), math.inf).item()
