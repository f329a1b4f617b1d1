"""`ObservationNorm`: TorchRL's normaliser, with statistics that follow the data."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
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
from .._transfer.tensors import conform, narrow
from .._transfer.trees import dtype_of, map_spec
from .calibration import Dims, Measurement, check_frames, measure
from .counting import CountingNorm, real_dtype
from .images import image_keys
from .moments import Moments
from .stack import env_of, specs_before

OUTLIER = 1000
"""No sound statistics give a normalised value as large as this."""

COUNTED = ("count", "mean", "squares")
"""What the state of running statistics has beside TorchRL's entries."""


class ObservationNorm(CountingNorm):
    """TorchRL's `ObservationNorm`, with the same arguments and meaning, on any device and anywhere in a stack.

    With `standard_normal=True` it computes `(x - loc) / scale`, and otherwise `x * scale + loc`. The statistics
    live on the device and in the dtype of the data that they scale. Specs can be read before calibration.
    A result on the CPU that passes 1,000 gives a warning, once for each key.

    Args:
        running: Count every frame that the env gives, and take them into the statistics after each batch or rollout.
            Where neither shows, as under a stock collector, that happens every 1,000 frames.
    """

    loc: Tensor
    scale: Tensor
    _warned: tuple[NestedKey, ...] = ()

    def __init__(self, *args: Any, running: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if running:
            self.start_running()
            self.tally.used = Moments()

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: Dims = None,
        cat_dim: int | None = None,
        key: NestedKey | None = None,
        keep_dims: Dims = None,
    ) -> None:
        """Set the statistics from random actions. It can be called again, and on an error nothing changes.

        A feature that stays constant keeps a gain of 1. Uncalibrated normalisers earlier in the stack go first.

        Args:
            num_iter: How many frames to use.
            reduce_dim: The dimensions of a rollout to pool over. By default, time, the env's batch dimensions,
                and an image's height and width.
            cat_dim: As in TorchRL, one of `reduce_dim`. Running moments need no concatenation.
            key: The key to measure, if there are several `in_keys`.
            keep_dims: Pooled dimensions that stay, with size 1.
        """
        if env_of(self) is None:
            raise RuntimeError(
                "This ObservationNorm is in no env, so it has no data. Give it to mps_ready or a TransformedEnv, "
                "or call env.init_stats(...) on the env that you use."
            )
        stack = flatten(self.container.transform)
        earlier = normalisers(stack[: stack.index(self)] if self in stack else [])
        with restored_on_error([*earlier, self]):
            calibrate([norm for norm in earlier if not norm.initialized], num_iter)
            calibrate([self], num_iter, reduce_dim, cat_dim, key, keep_dims)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.in_keys
        if not torch.compiler.is_compiling():
            self._note_all(next_tensordict)
        elif self.is_counting:
            torch.compiler.disable(self._note_all)(next_tensordict)
        value = next_tensordict.get(keys[0], None) if len(keys) == 1 and type(next_tensordict) is TensorDict else None
        if type(value) is not Tensor or type(keys[0]) is not str or keys != self.out_keys:
            return self._watch_all(super()._call(next_tensordict))
        _upstream.replace_leaf(next_tensordict, keys[0], self.normalise(keys[0], value))
        return next_tensordict

    def normalise(self, key: NestedKey, value: Tensor) -> Tensor:
        """`value` normalised, as it is for the output `key`."""
        self._watch(key, value := self._apply_transform(value))
        return value

    @dispatch(source="in_keys", dest="out_keys")
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Normalise `in_keys` into `out_keys`."""
        return self._watch_all(super().forward(tensordict))

    def _watch_all(self, data: TensorDictBase) -> TensorDictBase:
        for key in self.out_keys:
            self._watch(key, data.get(key, None))
        return data

    def _watch(self, key: NestedKey, value: object) -> None:
        if key not in self._warned and (peak := _peak(value)) > OUTLIER:
            self._warned = (*self._warned, key)
            warnings.warn(
                f"{key!r} reaches {peak:,.0f} after its ObservationNorm, so the statistics don't fit this data. A "
                "feature that hardly moved during calibration gets a huge gain. Call init_stats(...) again, with "
                "more frames or without reduce_dim=, or clip the result with a ClipTransform.",
                RuntimeWarning,
                stacklevel=2,
            )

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
        buffers = self._buffers  # Module.__getattr__ would cost as much as the arithmetic.
        loc, scale = buffers["loc"], buffers["scale"]
        if isinstance(loc, nn.UninitializedBuffer):
            raise RuntimeError(
                f"The ObservationNorm for {self.in_keys} has no statistics. Call its init_stats(1000), "
                "load a state dict, or pass loc= and scale=."
            )
        if not (loc.dtype == scale.dtype == data.dtype and loc.device == scale.device == data.device):
            loc, scale = (conform(stat, real_dtype(data.dtype), data.device) for stat in (loc, scale))
        if loc.shape != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
        return loc, scale, buffers["standard_normal"]

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        # A stack hands on a spec of its own. Cloning it for each normaliser would take time in the square of the keys.
        output_spec = output_spec.clone() if output_spec.is_locked else output_spec
        for name in ("full_observation_spec", "full_reward_spec"):
            if (part := output_spec.get(name, None)) is not None:
                self.transform_observation_spec(part)
        return output_spec

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        if not isinstance(observation_spec, Composite):
            return self._scaled_spec(observation_spec)
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            if (spec := observation_spec.get(in_key, None)) is not None:
                self._check_fit(in_key, spec, *((self.loc, self.scale) if self.initialized else ()))
                if in_key == self.in_keys[0] and self.initialized and self._may_move_to(spec):
                    self._place(self.loc, self.scale, dtype_of(spec), spec.device or CPU)
                observation_spec[out_key] = map_spec(spec, lambda _, leaf: self._scaled_spec(leaf), None)
        return observation_spec

    def transform_reward_spec(self, reward_spec: TensorSpec) -> TensorSpec:
        return self.transform_observation_spec(reward_spec) if isinstance(reward_spec, Composite) else reward_spec

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return super().transform_input_spec(input_spec) if self.initialized and self.in_keys_inv else input_spec

    def _scaled_spec(self, spec: TensorSpec) -> TensorSpec:
        layout = {"shape": spec.shape, "device": spec.device, "dtype": real_dtype(spec.dtype)}
        if self.running or self.follows or not (self.initialized and isinstance(spec, Bounded)):
            return Unbounded(**layout)
        ends = [self._apply_transform(end) for end in spec.space]
        return Bounded(torch.minimum(*ends), torch.maximum(*ends), **layout)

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(...)`, narrowed if the device needs it. The flag stays on the CPU, where reading it is free."""
        if self.initialized and not self.follows:
            to_mps = fn(torch.empty(0, device=self.loc.device)).is_mps
            self.loc, self.scale = (fn(narrow(stat) if to_mps else stat) for stat in (self.loc, self.scale))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in ("standard_normal", "loc", "scale") if self.initialized else ("standard_normal",):
            destination[prefix + name] = conform(self._buffers[name].detach(), self._buffers[name].dtype, CPU)
        if self.running and self.initialized:
            frames, mean, squares = self._counted().merged(Moments() if self.tally.is_a_workers else self.tally.news())
            counted = torch.tensor(frames), mean.clone(), squares.clone()
            destination.update({prefix + name: value for name, value in zip(COUNTED, counted, strict=True)})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        names = ("standard_normal", "loc", "scale")
        state: dict[str, Any] = {name: state_dict.get(prefix + name) for name in names}
        absent = [name for name in names if state[name] is None or nn.parameter.is_lazy(state[name])]
        rest[0].extend(
            key for key in state_dict if key.startswith(prefix) and key[len(prefix) :] not in (*names, *COUNTED)
        )
        if absent:
            if self.initialized or absent != ["loc", "scale"]:
                missing.extend(prefix + name for name in absent)
            return
        flag, loc, scale = (conform(value.detach(), value.dtype, CPU).clone() for value in state.values())
        if self.follows:
            return self.refuse_change(not (_is_close(loc, self.loc) and _is_close(scale, self.scale)))
        fits = self.initialized and (loc.shape, scale.shape) == (self.loc.shape, self.scale.shape)
        spec = None if fits else self._input_spec()
        self._check_state(prefix, loc, scale, spec)
        like = spec if spec is not None else self.loc if self.initialized else loc
        self._place(loc, scale, dtype_of(like), like.device or CPU)
        self.standard_normal = flag
        self._load_counted(*(state_dict.get(prefix + name) for name in COUNTED))
        self.refresh_specs()

    def _check_state(self, prefix: str, loc: Tensor, scale: Tensor, spec: TensorSpec | None) -> None:
        for name, stat in (("loc", loc), ("scale", scale)):
            if self.initialized and not _differ_by_pooling(stat.shape, self._buffers[name].shape):
                raise ValueError(
                    f"'{prefix}{name}' has shape {tuple(stat.shape)}, and the statistics of {self.in_keys} have shape "
                    f"{tuple(self._buffers[name].shape)}. Load a state dict that was saved from the same env."
                )
            if not stat.isfinite().all():
                raise ValueError(f"'{prefix}{name}' holds NaN or infinity. Load another state dict or call init_stats.")
        if spec is not None:
            self._check_fit(self.in_keys[0], spec, loc, scale)

    def _input_spec(self) -> TensorSpec | None:
        if env_of(self) is None or not self.in_keys:
            return None
        spec = next((spec for transform, spec in specs_before(self.container) if transform is self), None)
        return (self.parent.output_spec if spec is None else spec)["full_observation_spec"].get(self.in_keys[0], None)

    def __repr__(self) -> str:
        state = f"standard_normal={bool(self.standard_normal)}" if self.initialized else "uncalibrated"
        kind = "following" if self.follows else "frozen" if self.frozen else "running" if self.running else None
        return f"{type(self).__name__}(keys={self.in_keys}, {', '.join(filter(None, (state, kind)))})"


def normalisers(transforms: Sequence[envs.Transform]) -> list[ObservationNorm]:
    """Those of `transforms` that are our normaliser."""
    return [transform for transform in transforms if isinstance(transform, ObservationNorm)]


def last_normaliser(transforms: Sequence[envs.Transform], asked: envs.Transform) -> envs.ObservationNorm:
    """The one of `transforms` that `asked.init_stats(...)` means."""
    for transform in reversed(transforms):
        if isinstance(transform, envs.ObservationNorm):
            return transform
    raise TypeError(
        f"{type(asked).__name__} has no statistics, and no ObservationNorm comes before it. Add one, "
        "or build the env with mps_ready(env, normalize=True)."
    )


def calibrate(
    norms: Sequence[ObservationNorm],
    num_iter: int,
    reduce_dim: Dims = None,
    cat_dim: int | None = None,
    key: NestedKey | None = None,
    keep_dims: Dims = None,
) -> None:
    """Calibrate `norms`, which are in one env and in its order. Neighbours on different keys share their frames."""
    pools_features = isinstance(reduce_dim, Sequence) and len(reduce_dim) > 1
    frames = check_frames("num_iter", num_iter, fewest=1 if pools_features else 2)
    for norm in norms:
        norm.refuse_change()
    with restored_on_error(norms):
        for group in _independent_groups(norms):
            env, images = group[0].parent, image_keys(group[0].container, until=group[0])
            dims, keys = (len(env.batch_size), reduce_dim, keep_dims, cat_dim), [_measured_key(n, key) for n in group]
            measurements = [Measurement(each, *dims, is_image=each in images) for each in keys]
            measure(env, frames, measurements)
            for norm, measurement in zip(group, measurements, strict=True):
                norm.use(measurement.result(), measurement.dtype, measurement.device)
                norm.tally.take_news()
            for norm in {norm for norm in group if norm is group[0] or norm.is_shared}:
                norm.refresh_specs()


@contextlib.contextmanager
def restored_on_error(norms: Sequence[ObservationNorm]) -> Iterator[None]:
    """Put the statistics of `norms` back if the block fails."""
    saved = [(norm.loc, norm.scale, norm.standard_normal, norm.tally.used) for norm in norms]
    try:
        yield
    except BaseException:
        for norm, stats in zip(norms, saved, strict=True):
            norm.loc, norm.scale, norm.standard_normal, norm.tally.used = stats
            norm.refresh_specs()
        raise


def _independent_groups(norms: Sequence[ObservationNorm]) -> list[list[ObservationNorm]]:
    stack = flatten(norms[0].container.transform) if norms else []
    previous = dict(zip(stack[1:], stack, strict=False))
    groups: list[list[ObservationNorm]] = []
    written: set[NestedKey] = set()
    for norm in norms:
        if not (groups and previous.get(norm) is groups[-1][-1] and written.isdisjoint(norm.in_keys)):
            groups.append([])
            written.clear()
        groups[-1].append(norm)
        written.update(norm.out_keys)
    return groups


def _differ_by_pooling(first: torch.Size, second: torch.Size) -> bool:
    """Whether statistics of these shapes are alike, or are an image's: for each pixel, and pooled."""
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


def _measured_key(norm: ObservationNorm, key: NestedKey | None) -> NestedKey:
    if key is None and len(norm.in_keys) != 1:
        raise ValueError(
            f"An ObservationNorm with in_keys={norm.in_keys} has one set of statistics and no single key to measure. "
            "Use one normaliser for each key, pass loc= and scale=, or call its init_stats(..., key=...)."
        )
    return norm.in_keys[0] if key is None else key
