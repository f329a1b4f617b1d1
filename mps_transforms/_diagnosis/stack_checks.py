"""Faults in an env's transforms: their order, their state, and what they do to the numbers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl import envs
from torchrl.envs import DeviceCastTransform, EnvBase, Transform

from .._envs.ordering import narrows
from .._objects.preserve import tensors_and_specs, walk
from .._transfer.devices import CPU
from .._transfer.layers import flatten, layers
from .._transfer.specs import wide_keys
from .._transfer.tensors import NARROW, conform
from .._transforms.calibration import Measurement, measure
from .._transforms.casts import DeviceCast
from .._transforms.images import image_keys
from .._transforms.key_use import NORMALISERS
from .._transforms.norm import OUTLIER, ObservationNorm
from .report import Finding, listed

Stack = dict[str, Transform]
"""Transforms from the innermost, by the expression that reaches each."""

_EPISODES, _STEPS, _SECONDS = 8, 25, 1.0
_FEWEST_LEVELS = 8  # A feature is flat when its deviation spans fewer float32 values than this.


def take_apart(env: EnvBase, name: str = "env") -> tuple[EnvBase, Stack]:
    """The simulator inside `env`, and the transforms around it."""
    (*wrappers, simulator), stack = layers(env), Stack()
    for depth, wrapper in reversed(list(enumerate(wrappers))):
        paths = walk(wrapper.transform, f"{name}{'.base_env' * depth}.transform")
        names = {id(node): path.replace(".transforms[", "[") for path, node in paths}
        stack |= {names[id(transform)]: transform for transform in flatten(wrapper.transform)}
    return simulator, stack


def stand_in_statistics(stack: Stack) -> Stack:
    """Make each uncalibrated normaliser the identity, so that the env can be tried, and return those."""
    pending = {name: t for name, t in stack.items() if isinstance(t, envs.ObservationNorm) and not t.initialized}
    for norm in pending.values():
        norm.loc, norm.scale = torch.zeros(()), torch.ones(())
        norm.container.empty_cache()
    return pending


def check_order(stack: Stack, pending: Stack, ready: str) -> Iterator[Finding]:
    """Normalising, narrowing and the move to the device come in that order."""
    narrowed: dict[NestedKey, str] = {}
    cast, device = "", CPU
    for name, transform in stack.items():
        if isinstance(transform, DeviceCastTransform) and transform.device.type == "mps":
            moved = transform.in_keys
            if keys := [key for key in wide_keys(transform.parent) if not moved or key in moved]:
                cause = f"{name} moves {listed(keys)} to mps while still float64, which MPS lacks. Narrow first."
                yield Finding("order", name, cause, ready)
        if isinstance(transform, DeviceCastTransform | DeviceCast):
            cast, device = name, transform.device
        elif narrows(transform):
            wide = wide_keys(transform.parent.observation_spec)
            narrowed |= {key: name for key in wide if key in (transform.in_keys or wide)}
        elif isinstance(transform, NORMALISERS):
            keys = transform.in_keys
            if _is_stock_norm(transform) and device != CPU and (name in pending or _stays_behind(transform, device)):
                cause = f"It follows the cast {cast}, so {listed(keys)} is on {device} and its statistics are not."
                yield Finding("order", name, cause, ready)
            elif early := [key for key in keys if key in narrowed]:
                cause = f"{narrowed[early[0]]} rounds {listed(early)} to float32 before this normaliser removes the "
                yield Finding("order", name, cause + "offset, which loses precision. Normalise first.", ready)


def check_state(stack: Stack, ready: str) -> Iterator[Finding]:
    """No stock transform holds float64 that would move with the env."""
    for name, transform in stack.items():
        state = {} if _is_ours(transform) else tensors_and_specs(transform, name)
        if wide := [path for path, held in state.items() if isinstance(held, Tensor) and held.dtype in NARROW]:
            cause = (
                f"This {type(transform).__name__} holds float64, which MPS lacks. env.to('mps') and "
                "Collector(device='mps') move every transform."
            )
            yield Finding("float64", ", ".join(wide), cause, ready)


def check_normalisers(stack: Stack, pending: Stack, ready: str) -> Iterator[Finding]:
    """Each key is normalised once, with statistics that exist and are read the right way round."""
    normalised: dict[NestedKey, str] = {}
    for name, transform in stack.items():
        keys = transform.in_keys if isinstance(transform, NORMALISERS) else None
        if not keys:
            continue
        if twice := [key for key in keys if key in normalised]:
            cause = f"{normalised[twice[0]]} has normalised {listed(twice)} already. Was a notebook cell run twice?"
            layer = name.rpartition(".transform")[0]
            removal = f"del {name}\n{layer}.empty_cache()" if name.endswith("]") else f"{layer} = {layer}.base_env"
            yield Finding("doubled", name, cause, removal)
        elif name in pending:
            cause = f"The normaliser for {listed(keys)} has no statistics. mps_ready calibrates it."
            yield Finding("uncalibrated", name, cause, ready)
        elif isinstance(transform, envs.ObservationNorm) and _is_read_backwards(transform):
            cause = (
                f"loc and scale look like the mean and the deviation of {listed(keys)}, but without "
                "standard_normal=True the result is x * scale + loc, not (x - loc) / scale."
            )
            repair = f"{name}.standard_normal.fill_(True)  # Or pass standard_normal=True.\n"
            yield Finding("standard-normal", name, cause, f"{repair}{name.rpartition('.transform')[0]}.empty_cache()")
        elif isinstance(transform, envs.ObservationNorm) and (peak := _pixel_peak(transform)) > OUTLIER:
            cause = (
                f"The statistics of {listed(keys)} are for each pixel, and a pixel that hardly changed during "
                f"calibration would give {peak:,.0f} once it does. Pool them over the image."
            )
            yield Finding("per-pixel", name, cause, f"{ready}\nenv.init_stats(key={keys[0]!r})")
        normalised |= dict.fromkeys(transform.out_keys, name)


def check_precision(env: EnvBase, stack: Stack, pending: Stack, ready: str) -> Iterator[Finding]:
    """Float32 keeps the variation of each observation, at the point where it is or would be narrowed."""
    source = next((transform.parent for transform in stack.values() if narrows(transform)), env)
    unknown = {key for norm in pending.values() for key in norm.out_keys}
    keys = [key for key in wide_keys(source.observation_spec) if key not in unknown]
    for key, (mean, std) in _moments(source, keys).items():
        # A cosine or a quaternion at rest is near 1 and all but constant, and nothing is lost there.
        flat = (mean.abs() > 2) & (std < _FEWEST_LEVELS * torch.finfo(torch.float32).eps * mean.abs())
        if flat.any():
            cause = (
                f"The feature at index {flat.nonzero()[0].tolist()} lies near {mean[flat][0]:.3g} and varies by "
                f"{std[flat][0]:.3g}, which float32 rounds away. Remove the offset before narrowing."
            )
            repair = f"{ready[:-1]}, normalize=[{key!r}])"
            stale = any(isinstance(t, envs.ObservationNorm) and key in t.in_keys for t in stack.values())
            yield Finding("flattened", repr(key), cause, repair + f"\nenv.init_stats(key={key!r})" * stale)


def _is_ours(transform: Transform) -> bool:
    return isinstance(transform, ObservationNorm | DeviceCast)


def _is_stock_norm(transform: Transform) -> bool:
    return isinstance(transform, envs.ObservationNorm) and not _is_ours(transform)


def _stays_behind(norm: envs.ObservationNorm, device: torch.device) -> bool:
    return norm.loc.ndim > 0 and norm.loc.device.type != device.type


def _is_read_backwards(norm: envs.ObservationNorm) -> bool:
    """Whether `norm` leaves its data far from standard, and would standardise it with the flag set."""
    if norm.standard_normal:
        return False
    loc, scale = (conform(stat.detach(), torch.float64, CPU) for stat in (norm.loc, norm.scale))
    for mean, std in _moments(norm.parent, norm.in_keys[:1]).values():
        with contextlib.suppress(RuntimeError):  # Statistics of the wrong shape show when the env is stepped.
            as_it_is = ((mean * scale + loc).abs() + (std * scale).log().abs()).nanmean()
            with_flag = (((mean - loc) / scale).abs() + (std / scale).log().abs()).nanmean()
            return bool(with_flag < 1 and as_it_is > 2 * with_flag + 0.25)
    return False


def _pixel_peak(norm: envs.ObservationNorm) -> float:
    """What an image's normaliser gives at most, if any pixel may become as dark or as bright as any other was."""
    loc, scale = torch.broadcast_tensors(*(conform(s.detach(), torch.float64, CPU) for s in (norm.loc, norm.scale)))
    if not (loc.numel() and loc.ndim > 1 and norm.in_keys[0] in image_keys(norm.container, until=norm)):
        return 0
    mean, std = (loc, scale) if norm.standard_normal else (-loc / scale, 1 / scale)
    return (torch.maximum(mean.max() - mean, mean - mean.min()) / std.abs()).max().item()


def _moments(env: EnvBase, keys: Sequence[NestedKey]) -> dict[NestedKey, tuple[Tensor, Tensor]]:
    """The mean and the deviation of `keys` over a few short episodes. A constant feature's deviation is NaN."""
    found, deadline = {}, time.monotonic() + _SECONDS
    with contextlib.suppress(Exception):  # An env that can't run is reported once, by the trial of the whole env.
        all_moments = [Measurement(key, len(env.batch_size)) for key in keys]
        for episode in range(_EPISODES if keys else 0):
            if episode < 2 or time.monotonic() < deadline:
                measure(env, _STEPS * env.batch_size.numel(), all_moments)
        for moments in all_moments:
            mean, std = (result := moments.result()).mean, result.std(moments.dtype)
            found[moments.key] = mean, std.masked_fill(std == 1, torch.nan)
    return found
