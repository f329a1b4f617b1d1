"""The part of `diagnose` that checks an env's transforms: their order, their state, and what they do to the numbers.

To *narrow* is to convert float64 to float32, and `wide_keys` lists the keys whose spec is still float64. A *cast* is a
transform that moves data to a device: TorchRL's `DeviceCastTransform`, or this package's `DeviceCast`, which narrows
too. A *stock* transform is TorchRL's own: `envs.ObservationNorm` is stock, and `ObservationNorm` is this package's
subclass, which works on any device. Throughout, `uncalibrated` holds the normalisers that came without statistics, and
`ready_call` is the line of code that most findings offer as their repair, such as `env = mps_ready(env)`.
"""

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
from .._objects.preserve import named_objects, tensors_and_specs
from .._transfer.devices import CPU
from .._transfer.layers import flatten, layers
from .._transfer.specs import wide_keys
from .._transfer.tensors import WIDE_TO_NARROW, move_and_convert
from .._transforms.calibration import Measurement, measure
from .._transforms.casts import DeviceCast
from .._transforms.images import image_keys
from .._transforms.key_use import NORMALISERS
from .._transforms.norm import OUTLIER, ObservationNorm
from .report import Finding, listed

Stack = dict[str, Transform]
"""Transforms in the order in which they run, each named by a Python expression such as `env.transform[1]`."""

# Observations are measured over a few short episodes. A slow env stops at the time limit, once it has run the minimum.
_MIN_EPISODES = 2
_MAX_EPISODES = 8
_EPISODE_STEPS = 25
_TIME_LIMIT_SECONDS = 1.0

# A feature loses its variation in float32 if its standard deviation spans fewer representable values than this.
_MIN_FLOAT32_STEPS = 8
# A feature whose mean is no larger than this is exempt: a cosine or a quaternion at rest is near 1 and all but
# constant, and nothing is lost there.
_HARMLESS_OFFSET = 2


def simulator_and_stack(env: EnvBase, env_name: str = "env") -> tuple[EnvBase, Stack]:
    """Split `env` into the simulator, which is the env under all `TransformedEnv`s, and its transforms."""
    *wrappers, simulator = layers(env)  # The outermost comes first.
    stack: Stack = {}
    for depth in reversed(range(len(wrappers))):
        wrapper = wrappers[depth]
        expressions = named_objects(wrapper.transform, f"{env_name}{'.base_env' * depth}.transform")
        # A `Compose` can be indexed, so `transform.transforms[1]` is shortened to `transform[1]`.
        names = {id(node): expression.replace(".transforms[", "[") for expression, node in expressions}
        for transform in flatten(wrapper.transform):
            stack[names[id(transform)]] = transform
    return simulator, stack


def give_placeholder_statistics(stack: Stack) -> Stack:
    """Make each normaliser that has no statistics the identity, so that the env can run. Return those normalisers."""
    uncalibrated = {}
    for name, transform in stack.items():
        if isinstance(transform, envs.ObservationNorm) and not transform.initialized:
            transform.loc = torch.zeros(())
            transform.scale = torch.ones(())
            transform.container.empty_cache()
            uncalibrated[name] = transform
    return uncalibrated


def check_order(stack: Stack, uncalibrated: Stack, ready_call: str) -> Iterator[Finding]:
    """Find transforms that break the right order, which is to normalise, then narrow, then move to the device."""
    narrowed_by: dict[NestedKey, str] = {}
    last_cast = ""
    data_device = CPU
    for name, transform in stack.items():
        if isinstance(transform, DeviceCastTransform) and transform.device.type == "mps":
            # A transform's `parent` is the env with only the transforms before it.
            still_float64 = _affected_keys(transform, wide_keys(transform.parent))
            if still_float64:
                cause = f"{name} moves {listed(still_float64)} to mps while still float64, which MPS lacks."
                yield Finding("order", name, f"{cause} Narrow first.", ready_call)

        if isinstance(transform, DeviceCastTransform | DeviceCast):
            last_cast = name
            data_device = transform.device
        elif narrows(transform):
            for key in _affected_keys(transform, wide_keys(transform.parent.observation_spec)):
                narrowed_by[key] = name
        elif isinstance(transform, NORMALISERS):
            keys = transform.in_keys
            already_narrowed = [key for key in keys if key in narrowed_by]
            if _has_statistics_elsewhere(transform, data_device, name in uncalibrated):
                cause = f"It follows the cast {last_cast}, so {listed(keys)} is on {data_device}"
                yield Finding("order", name, f"{cause} and its statistics are not.", ready_call)
            elif already_narrowed:
                cause = (
                    f"{narrowed_by[already_narrowed[0]]} rounds {listed(already_narrowed)} to float32 before this "
                    "normaliser removes the offset, which loses precision. Normalise first."
                )
                yield Finding("order", name, cause, ready_call)


def check_state(stack: Stack, ready_call: str) -> Iterator[Finding]:
    """Find transforms with float64 tensors, on which a move of the whole env to `mps` would fail."""
    for name, transform in stack.items():
        if isinstance(transform, ObservationNorm | DeviceCast):  # This package's transforms move safely.
            continue
        state = tensors_and_specs(transform, name)
        # The keys of `WIDE_TO_NARROW` are the dtypes that MPS lacks: float64 and complex128.
        float64_names = [
            path for path, item in state.items() if isinstance(item, Tensor) and item.dtype in WIDE_TO_NARROW
        ]
        if float64_names:
            cause = (
                f"This {type(transform).__name__} holds float64, which MPS lacks. env.to('mps') and "
                "Collector(device='mps') move every transform."
            )
            yield Finding("float64", ", ".join(float64_names), cause, ready_call)


def check_normalisers(stack: Stack, uncalibrated: Stack, ready_call: str) -> Iterator[Finding]:
    """Find keys that are normalised twice, and normalisers whose statistics are missing or unsuitable."""
    normalised_by: dict[NestedKey, str] = {}
    for name, transform in stack.items():
        if not isinstance(transform, NORMALISERS) or not transform.in_keys:
            continue
        doubled = [key for key in transform.in_keys if key in normalised_by]
        if doubled:
            earlier = normalised_by[doubled[0]]
            cause = f"{earlier} has normalised {listed(doubled)} already. Was a notebook cell run twice?"
            yield Finding("doubled", name, cause, _code_that_removes(name))
        elif name in uncalibrated:
            cause = f"The normaliser for {listed(transform.in_keys)} has no statistics. mps_ready calibrates it."
            yield Finding("uncalibrated", name, cause, ready_call)
        elif isinstance(transform, envs.ObservationNorm):
            yield from _check_statistics(name, transform, ready_call)
        for key in transform.out_keys:
            normalised_by[key] = name


def check_precision(env: EnvBase, stack: Stack, uncalibrated: Stack, ready_call: str) -> Iterator[Finding]:
    """Find float64 observations whose variation is so small, beside their offset, that narrowing rounds it away."""
    # Measure the data where it enters the first transform that narrows, or at the end if no transform does.
    before_narrowing = next((transform.parent for transform in stack.values() if narrows(transform)), env)
    keys = wide_keys(before_narrowing.observation_spec)
    for norm in uncalibrated.values():  # Once it is calibrated, it will remove the offset from its keys.
        keys = [key for key in keys if key not in norm.out_keys]

    norms = [transform for transform in stack.values() if isinstance(transform, envs.ObservationNorm)]
    for key, (mean, std) in _measure_mean_and_std(before_narrowing, keys).items():
        float32_step = torch.finfo(torch.float32).eps * mean.abs()
        is_flat = (mean.abs() > _HARMLESS_OFFSET) & (std < _MIN_FLOAT32_STEPS * float32_step)
        if not is_flat.any():
            continue
        cause = (
            f"The feature at index {is_flat.nonzero()[0].tolist()} lies near {mean[is_flat][0]:.3g} and varies by "
            f"{std[is_flat][0]:.3g}, which float32 rounds away. Remove the offset before narrowing."
        )
        repair = ready_call.removesuffix(")") + f", normalize=[{key!r}])"  # The same call, with one more argument.
        if any(key in norm.in_keys for norm in norms):  # Its statistics were measured on the rounded data.
            repair += f"\nenv.init_stats(key={key!r})"
        yield Finding("flattened", repr(key), cause, repair)


def _affected_keys(transform: Transform, keys: list[NestedKey]) -> list[NestedKey]:
    """Select the `keys` on which a device or dtype transform acts. Without `in_keys`, it acts on all."""
    return [key for key in keys if not transform.in_keys or key in transform.in_keys]


def _has_statistics_elsewhere(norm: Transform, data_device: torch.device, is_uncalibrated: bool) -> bool:
    """Whether `norm` is a stock `ObservationNorm` that gets data on a GPU, and has no statistics on that GPU."""
    is_stock = isinstance(norm, envs.ObservationNorm) and not isinstance(norm, ObservationNorm)
    if not is_stock or data_device == CPU:
        return False
    # Scalar statistics work with data on any device.
    return is_uncalibrated or (norm.loc.ndim > 0 and norm.loc.device.type != data_device.type)


def _env_name(transform_name: str) -> str:
    """Cut an expression such as `env.base_env.transform[1]` down to its env, `env.base_env`."""
    return transform_name.rpartition(".transform")[0]


def _code_that_removes(transform_name: str) -> str:
    """Write code that takes a transform out of its env."""
    env_name = _env_name(transform_name)
    is_in_compose = transform_name.endswith("]")
    if is_in_compose:
        return f"del {transform_name}\n{env_name}.empty_cache()"
    return f"{env_name} = {env_name}.base_env"


def _check_statistics(name: str, norm: envs.ObservationNorm, ready_call: str) -> Iterator[Finding]:
    """Find a forgotten `standard_normal=True`, or else statistics of an image that are kept for each pixel."""
    keys = norm.in_keys
    if _lacks_standard_normal(norm):
        cause = (
            f"loc and scale look like the mean and the deviation of {listed(keys)}, but without "
            "standard_normal=True the result is x * scale + loc, not (x - loc) / scale."
        )
        repair = f"{name}.standard_normal.fill_(True)  # Or pass standard_normal=True.\n{_env_name(name)}.empty_cache()"
        yield Finding("standard-normal", name, cause, repair)
        return
    peak = _largest_normalised_pixel(norm)
    if peak > OUTLIER:  # No sound statistics give a normalised value as large as this.
        cause = (
            f"The statistics of {listed(keys)} are for each pixel, and a pixel that hardly changed during "
            f"calibration would give {peak:,.0f} once it does. Pool them over the image."
        )
        yield Finding("per-pixel", name, cause, f"{ready_call}\nenv.init_stats(key={keys[0]!r})")


def _lacks_standard_normal(norm: envs.ObservationNorm) -> bool:
    """Whether the output of `norm` is far from mean 0 and deviation 1, and would be close with `standard_normal`."""
    if norm.standard_normal:
        return False
    loc, scale = _loc_and_scale(norm)
    measured = _measure_mean_and_std(norm.parent, norm.in_keys[:1])  # All its keys share `loc` and `scale`.
    if not measured:
        return False
    [(mean, std)] = measured.values()
    try:
        distance_without = _distance_from_standard(mean * scale + loc, std * scale)
        distance_with = _distance_from_standard((mean - loc) / scale, std / scale)
    except RuntimeError:  # The statistics have the wrong shape, which is reported when the env is stepped.
        return False
    # The measurement is short and noisy. So the flag must bring the data close, and be better by a wide margin.
    is_close = distance_with < 1
    is_clearly_better = distance_without > 2 * distance_with + 0.25
    return bool(is_close and is_clearly_better)


def _distance_from_standard(mean: Tensor, std: Tensor) -> Tensor:
    """Average `|mean| + |log(std)|` over the features that vary. The result is 0 for standardised data."""
    return (mean.abs() + std.log().abs()).nanmean()


def _largest_normalised_pixel(norm: envs.ObservationNorm) -> float:
    """Estimate the largest output of `norm`, if any pixel may become as dark or as bright as any other is on average.

    The result is 0 unless `norm` normalises an image, with statistics that have at least two dimensions.
    """
    loc, scale = torch.broadcast_tensors(*_loc_and_scale(norm))
    if loc.numel() == 0 or loc.ndim < 2:
        return 0
    if norm.in_keys[0] not in image_keys(norm.container, until=norm):
        return 0
    # Without `standard_normal` the output is `x * scale + loc`. Rewrite that as `(x - mean) / std`.
    mean, std = (loc, scale) if norm.standard_normal else (-loc / scale, 1 / scale)
    largest_change = torch.maximum(mean.max() - mean, mean - mean.min())
    return (largest_change / std.abs()).max().item()


def _loc_and_scale(norm: envs.ObservationNorm) -> tuple[Tensor, Tensor]:
    """Give the statistics of `norm` in float64, on the CPU."""
    return move_and_convert(norm.loc.detach(), torch.float64, CPU), move_and_convert(
        norm.scale.detach(), torch.float64, CPU
    )


def _measure_mean_and_std(env: EnvBase, keys: Sequence[NestedKey]) -> dict[NestedKey, tuple[Tensor, Tensor]]:
    """Measure the mean and the standard deviation of `keys` under random actions.

    A constant feature gets a deviation of NaN, so that the checks skip it. If the env fails, the result is empty: the
    error is reported once, when `diagnose` steps the whole env.
    """
    results: dict[NestedKey, tuple[Tensor, Tensor]] = {}
    if not keys:
        return results
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    with contextlib.suppress(Exception):
        measurements = [Measurement(key, len(env.batch_size)) for key in keys]
        for episode in range(_MAX_EPISODES):
            if episode >= _MIN_EPISODES and time.monotonic() >= deadline:
                break
            measure(env, _EPISODE_STEPS * env.batch_size.numel(), measurements)  # Resets the env, then steps it.
        for measurement in measurements:
            moments = measurement.result()
            std = moments.std(measurement.dtype)
            is_constant = std == 1  # `Moments.std` gives exactly 1 for a constant feature, to spare a division by 0.
            results[measurement.key] = moments.mean, std.masked_fill(is_constant, torch.nan)
    return results
