"""Faults that show when an env is tried: errors, float64, and specs that the data contradicts."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, NonTensor, TensorSpec
from torchrl.envs import Compose, EnvBase, Transform

from .._transfer.devices import device_fault, why_no_mps
from .._transfer.paths import key_of
from .._transfer.specs import wide_keys
from .._transfer.tensors import NARROW
from .._transfer.trees import dtype_of, spec_leaves, tensor_leaves
from .report import SEE_TRACEBACK, Finding, listed

_STEPS = 25
_TOLERANCE = 1e-4


def failure(stage: str, error: Exception, ready: str) -> Finding:
    """The finding for an env that raised `error`, naming the transform that was at work."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    culprits = [type(each).__name__ for each in owners if isinstance(each, Transform) and not isinstance(each, Compose)]
    where, cause = culprits[-1] if culprits else "env", f"The env fails to {stage}"
    if "MPS" in str(error) and why_no_mps() is not None:
        repair = "# Remove device='mps' and the casts to it, so that the best device here is picked:\n" + ready
        return Finding("env-error", where, f"{cause}: it names mps, which is unavailable here.", repair, error)
    if device_fault(error) in ("float64", "device"):
        cause += ": float64 reaches the device, or data is on two devices."
        return Finding("env-error", where, cause, ready, error)
    return Finding("env-error", where, f"{cause}, for a reason of its own.", SEE_TRACEBACK, error)


@torch.no_grad()
def try_env(env: EnvBase, ready: str) -> tuple[TensorDictBase | None, list[Finding]]:
    """The data of a reset, if the env gets that far, and what a few random steps show."""
    first, stage, steps, findings = None, "reset", [], []
    try:
        data = env.reset()
        first, stage = data.clone(), "step"
        for _ in range(_STEPS):
            stepped, data = env.step_and_maybe_reset(env.rand_action(data))
            steps.append(stepped["next"].clone())
    except Exception as error:
        findings.append(failure(stage, error, ready))
    if first is not None:
        findings += [*_check_dtypes(env, [first, *steps], ready), *_check_specs(env, first, steps)]
    return first, findings


def _check_dtypes(env: EnvBase, steps: list[TensorDictBase], ready: str) -> Iterator[Finding]:
    declared = wide_keys(env)
    wide = [key_of(path) for data in steps for path, tensor in tensor_leaves(data).items() if tensor.dtype in NARROW]
    if keys := [key for key in wide if key not in declared]:
        cause = "The data holds float64 that no spec declares. MPS lacks float64, and DoubleToFloat goes by the specs."
        yield Finding("float64", listed(keys), cause, ready)


def _check_specs(env: EnvBase, first: TensorDictBase, steps: list[TensorDictBase]) -> Iterator[Finding]:
    faults = _disagreements(env, first, steps)
    env.empty_cache()
    lasting = _disagreements(env, first, steps) if faults else {}
    lacking = any(tensor is None for _, tensor in lasting.values())
    stepped = set(map(key_of, tensor_leaves(env.fake_tensordict()["next"]))) if lacking else set()
    for key, (cause, tensor) in faults.items():
        if key not in lasting:
            cause, repair = f"{cause} The spec was cached before a transform changed.", "env.empty_cache()"
        elif tensor is None:
            if key not in stepped:
                continue  # A transform drops it from each step, and says so.
            repair = f"del spec[{key!r}]  # In the env or the transform that declares it."
        else:
            repair = "# In the env or the transform that declares it:\n"
            repair += f"spec[{key!r}] = Unbounded({tuple(tensor.shape)}, dtype={tensor.dtype})"
        yield Finding("spec", repr(key), cause, repair)


def _disagreements(
    env: EnvBase, first: TensorDictBase, steps: list[TensorDictBase]
) -> dict[NestedKey, tuple[str, Tensor | None]]:
    faults: dict[NestedKey, tuple[str, Tensor | None]] = {}
    specs = [leaf for spec in env.output_spec.values() for leaf in spec_leaves(spec)]
    for data in (first, *steps):
        leaves = tensor_leaves(data)
        for path, spec in specs:
            if path in leaves and (cause := _disagreement(spec, leaves[path])):
                faults.setdefault(key_of(path), (cause, leaves[path]))
            elif data is not first and not isinstance(spec, NonTensor) and key_of(path) not in map(key_of, leaves):
                faults.setdefault(key_of(path), ("The spec declares it, and a step's data lacks it.", None))
    return faults


def _disagreement(spec: TensorSpec, tensor: Tensor) -> str | None:
    if isinstance(spec, NonTensor):
        return None
    if dtype_of(spec) != tensor.dtype:
        return f"The spec says {dtype_of(spec)}, and the data is {tensor.dtype}."
    if len(spec.shape) != tensor.ndim or any(a not in (b, -1) for a, b in zip(spec.shape, tensor.shape, strict=True)):
        return f"The spec says shape {tuple(spec.shape)}, and the data has shape {tuple(tensor.shape)}."
    if spec.device is not None and spec.device.type != tensor.device.type:
        return f"The spec says {spec.device}, and the data is on {tensor.device}."
    if isinstance(spec, Bounded) and -1 not in spec.shape:
        low, high = spec.space
        outside = (tensor < low - _TOLERANCE * (1 + low.abs())) | (tensor > high + _TOLERANCE * (1 + high.abs()))
        if outside.any():
            return f"The data at index {outside.nonzero()[0].tolist()} is outside the spec's bounds."
    return None
