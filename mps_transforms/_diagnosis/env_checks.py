"""The part of `diagnose` that runs an env for a few random steps.

It finds errors, float64 data that no spec declares, and data that contradicts its spec. Throughout, `ready_call` is the
line of code that a finding offers as its repair, such as `env = mps_ready(env)`.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, NonTensor, TensorSpec
from torchrl.envs import Compose, EnvBase, Transform

from .._transfer.devices import device_fault, why_no_mps
from .._transfer.paths import key_of
from .._transfer.specs import wide_keys
from .._transfer.tensors import WIDE_TO_NARROW
from .._transfer.trees import dtype_of, spec_leaves, tensor_leaves
from .report import SEE_TRACEBACK, Finding, listed

_STEPS = 25
_BOUND_TOLERANCE = 1e-4  # Both absolute and relative. Rounding may put a value just outside its bounds.
_ANY_SIZE = -1  # In the shape of a spec, this marks a dimension whose size varies.


class _Mismatch(NamedTuple):
    """How the data under one key contradicts its spec. `tensor` is `None` if the data lacks the key."""

    cause: str
    tensor: Tensor | None


@torch.no_grad()
def try_env(env: EnvBase, ready_call: str) -> tuple[TensorDictBase | None, list[Finding]]:
    """Reset and step `env`. Return the data of the reset, or `None` if the reset fails, and the faults found."""
    findings = []
    reset_data = None
    steps = []
    try:
        data = env.reset()
        reset_data = data.clone()
        for _ in range(_STEPS):
            stepped, data = env.step_and_maybe_reset(env.rand_action(data))
            steps.append(stepped["next"].clone())
    except Exception as error:
        findings.append(finding_for_error("reset" if reset_data is None else "step", error, ready_call))
    if reset_data is not None:
        findings += _check_undeclared_float64(env, [reset_data, *steps], ready_call)
        findings += _check_specs(env, reset_data, steps)
    return reset_data, findings


def finding_for_error(stage: str, error: Exception, ready_call: str) -> Finding:
    """Make the finding for an env that raised `error`. `stage` is a verb, such as `"build"` or `"step"`."""
    where = _failing_transform(error) or "env"
    fails = f"The env fails to {stage}"
    mps_is_missing = "MPS" in str(error) and why_no_mps() is not None
    if mps_is_missing:
        repair = f"# Remove device='mps' and the casts to it, so that the best device here is picked:\n{ready_call}"
        return Finding("env-error", where, f"{fails}: it names mps, which is unavailable here.", repair, error)
    if device_fault(error) in ("float64", "device"):
        cause = f"{fails}: float64 reaches the device, or data is on two devices."
        return Finding("env-error", where, cause, ready_call, error)
    return Finding("env-error", where, f"{fails}, for a reason of its own.", SEE_TRACEBACK, error)


def _failing_transform(error: Exception) -> str | None:
    """Name the class of the innermost transform that has a method in the traceback of `error`."""
    name = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        instance = frame.f_locals.get("self")
        if isinstance(instance, Transform) and not isinstance(instance, Compose):
            name = type(instance).__name__
    return name


def _check_undeclared_float64(env: EnvBase, outputs: list[TensorDictBase], ready_call: str) -> Iterator[Finding]:
    """Find keys that are float64 in the `outputs` of `env`, although no spec declares them as float64."""
    declared = wide_keys(env)  # The keys whose spec is float64 or complex128, the two dtypes in `WIDE_TO_NARROW`.
    undeclared = []
    for data in outputs:
        for path, tensor in tensor_leaves(data).items():
            if tensor.dtype in WIDE_TO_NARROW and key_of(path) not in declared:
                undeclared.append(key_of(path))
    if undeclared:
        cause = "The data holds float64 that no spec declares. MPS lacks float64, and DoubleToFloat goes by the specs."
        yield Finding("float64", listed(undeclared), cause, ready_call)


def _check_specs(env: EnvBase, reset_data: TensorDictBase, steps: list[TensorDictBase]) -> Iterator[Finding]:
    """Report each key whose data contradicts its spec, with code that corrects the spec."""
    mismatches = _find_mismatches(env, reset_data, steps)
    # TorchRL caches an env's specs. A mismatch that goes away when they are computed again came from a stale cache.
    env.empty_cache()
    with_fresh_specs = _find_mismatches(env, reset_data, steps) if mismatches else {}
    for key, (cause, tensor) in mismatches.items():
        if key not in with_fresh_specs:
            cause += " The spec was cached before a transform changed."
            repair = "env.empty_cache()"
        elif tensor is not None:
            repair = "# In the env or the transform that declares it:\n"
            repair += f"spec[{key!r}] = Unbounded({tuple(tensor.shape)}, dtype={tensor.dtype})"
        elif _is_dropped_on_purpose(env, key):
            continue
        else:
            repair = f"del spec[{key!r}]  # In the env or the transform that declares it."
        yield Finding("spec", repr(key), cause, repair)


def _is_dropped_on_purpose(env: EnvBase, key: NestedKey) -> bool:
    """Whether a transform removes `key` from each step, and declares that by removing it from `fake_tensordict` too."""
    expected = tensor_leaves(env.fake_tensordict()["next"])
    return key not in [key_of(path) for path in expected]


def _find_mismatches(
    env: EnvBase, reset_data: TensorDictBase, steps: list[TensorDictBase]
) -> dict[NestedKey, _Mismatch]:
    """Compare the data with the observation, reward and done specs of `env`. Keep the first mismatch of each key."""
    specs = []
    for composite in env.output_spec.values():
        specs += [(path, spec) for path, spec in spec_leaves(composite) if not isinstance(spec, NonTensor)]

    mismatches: dict[NestedKey, _Mismatch] = {}
    for data in (reset_data, *steps):
        # A path is a nested key that may also hold the index of a member of a lazy stack. `key_of` drops the index.
        tensors = tensor_leaves(data)
        keys = {key_of(path) for path in tensors}
        for path, spec in specs:
            key = key_of(path)
            if path in tensors:
                cause = _describe_mismatch(spec, tensors[path])
                if cause is not None:
                    mismatches.setdefault(key, _Mismatch(cause, tensors[path]))
            elif key not in keys and data is not reset_data:  # A reset may lack keys, such as the reward.
                mismatches.setdefault(key, _Mismatch("The spec declares it, and a step's data lacks it.", None))
    return mismatches


def _describe_mismatch(spec: TensorSpec, tensor: Tensor) -> str | None:
    """Say how `tensor` contradicts the dtype, shape, device or bounds of `spec`, or return `None` if it fits."""
    if dtype_of(spec) != tensor.dtype:
        return f"The spec says {dtype_of(spec)}, and the data is {tensor.dtype}."
    sizes_fit = all(declared in (actual, _ANY_SIZE) for declared, actual in zip(spec.shape, tensor.shape, strict=False))
    if len(spec.shape) != tensor.ndim or not sizes_fit:
        return f"The spec says shape {tuple(spec.shape)}, and the data has shape {tuple(tensor.shape)}."
    if spec.device is not None and spec.device.type != tensor.device.type:
        return f"The spec says {spec.device}, and the data is on {tensor.device}."
    if isinstance(spec, Bounded) and _ANY_SIZE not in spec.shape:
        low, high = spec.space
        below = tensor < low - _BOUND_TOLERANCE * (1 + low.abs())
        above = tensor > high + _BOUND_TOLERANCE * (1 + high.abs())
        outside = below | above
        if outside.any():
            return f"The data at index {outside.nonzero()[0].tolist()} is outside the spec's bounds."
    return None
