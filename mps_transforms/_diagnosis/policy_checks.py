"""Faults in a policy: its tensors, its inputs and its operators."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.modules import TanhNormal

from .. import _upstream
from .._envs.policy_inputs import input_keys, missed_inputs, missing_inputs
from .._objects.preserve import tensors_and_specs, walk
from .._transfer.devices import CPU
from .._transfer.layers import unwrap
from .._transfer.paths import is_under, key_of
from .._transfer.tensors import NARROW
from .._transfer.trees import spec_keys, spec_leaves, tensor_leaves
from .._transforms.casts import KeyedDeviceCast, SafeDeviceCast
from .kernels import REFUSALS, Refusal, operators_without_mps_kernel, repair_without_kernel
from .observer import Observer, without_autograd
from .report import SEE_TRACEBACK, Finding, listed

# What works on the device, but makes a learner wait for it.


def advise(policy: Any) -> Iterator[Finding]:
    """Each place where `policy` makes every minibatch wait."""
    if hasattr(TanhNormal.__init__, "__wrapped__"):  # The switch is on.
        return
    for name, node in walk(policy, "policy"):
        if isinstance(node, ProbabilisticTensorDictModule) and node.distribution_class is TanhNormal:
            cause = (
                "TanhNormal checks its bounds on the device whenever it is built, so each minibatch waits 2 to 4 times."
            )
            yield Finding("waits", name, cause, "mps_transforms.install()  # They are then checked on the CPU.")


_NAMED = 4


class _Trial(Observer):
    """One forward and one backward pass, and what they touched."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: dict[str, None] = {}
        self.widening: list[str] = []
        self.read: dict[int, Tensor] = {}
        self.error: Exception | None = None

    def on_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.operators[name] = None
        self.read.update((id(arg), arg) for arg in args if isinstance(arg, Tensor))
        if isinstance(result, Tensor) and result.dtype in NARROW and result.ndim:
            self.widening.append(name)

    def run(self, policy: Any, env: EnvBase, data: TensorDictBase, weights: list[Tensor]) -> None:
        try:
            policy = _upstream.as_policy(policy, env)
            with torch.enable_grad(), self:
                outputs = [leaf.sum() for leaf in tensor_leaves(policy(data)).values() if leaf.requires_grad]
                # The learner needs the backward kernels too. Nothing else about this stand-in loss is a fault.
                try:
                    torch.autograd.grad(outputs, [w for w in weights if w.requires_grad], allow_unused=True)
                except NotImplementedError:
                    raise
                except (RuntimeError, ValueError):
                    pass
        except Exception as error:
            self.error = error


class _Acting(Observer):
    """One pass with no gradient, as in a rollout, and the calls in it that MPS refuses."""

    def __init__(self, modules: dict[str, nn.Module], home: torch.device) -> None:
        super().__init__()
        self.names, self.home = {id(module): name for name, module in modules.items()}, home
        self.refused: dict[tuple[str, Refusal], None] = {}

    def before_operator(self, name: str, args: tuple[Any, ...]) -> None:
        refusal = REFUSALS.get(name)
        # A policy on mps may run a step on the CPU for this very reason.
        if refusal and args[0].device.type == self.home.type and refusal.applies(*args):
            callers = (id(each.frame.f_locals.get("self")) for each in inspect.stack(0))
            self.refused[next((self.names[each] for each in callers if each in self.names), "policy"), refusal] = None

    def on_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        pass

    def run(self, policy: Any, env: EnvBase, data: TensorDictBase) -> None:
        with contextlib.suppress(Exception), without_autograd(), self:  # Any other error is the trial's to report.
            _upstream.as_policy(policy, env)(data)


def check_policy(
    policy: Any,
    env: EnvBase | None,
    data: TensorDictBase | None,
    device: torch.device | None,
    for_mps: bool,
    raised: Exception | None = None,
) -> Iterator[Finding]:
    """Try `policy` on `data`, or explain what it has `raised` elsewhere.

    With no `device`, it belongs on the accelerator that it or the env uses, if any.
    """
    held = tensors_and_specs(policy, "policy")
    modules = {name: node for name, node in walk(policy, "policy") if isinstance(node, nn.Module)}
    owners = {
        id(t): name for name, module in reversed(modules.items()) for t in (*module.parameters(), *module.buffers())
    }
    weights = [tensor for tensor in held.values() if id(tensor) in owners]
    home = next((weight.device for weight in weights if not weight.is_cpu), CPU)
    leaves = {} if data is None else tensor_leaves(data)
    device = device or next((leaf.device for leaf in leaves.values() if home == CPU and not leaf.is_cpu), home)

    trial, acting = _Trial(), _Acting(modules, home if weights else device)
    trial.error = raised
    findings: list[Finding] = []
    if env is not None and data is not None:
        trial.run(policy, env, SafeDeviceCast(acting.home)(data.clone()), weights)
        findings += _check_inputs(policy, env, data, device if weights else None, trial.error)
        if any(finding.kind == "missing-input" for finding in findings):
            trial = _Trial()
        elif for_mps:
            acting.run(policy, env, SafeDeviceCast(acting.home)(data))
    lacking = re.findall(r"aten::(\w+)", str(trial.error))[:1] if isinstance(trial.error, NotImplementedError) else []
    for where, refusal in acting.refused:
        raised_here = trial.error if refusal.error in str(trial.error) else None
        findings.append(Finding("refused", where, refusal.cause, refusal.repair, raised_here))
    error = None if lacking or any(finding.error for finding in findings) else trial.error

    # A scalar works beside tensors of any dtype and device, but `to` moves one that is a parameter or a buffer.
    wide = {name: item for name, item in held.items() if _is_wide(item) and (id(item) in owners or _has_size(item))}
    is_blamed = error is not None and re.search(f"{device.type}|to be on gpu", str(error).lower())
    stray = {
        name: item
        for name, item in held.items()
        if _has_size(item) and item.device is not None and item.device.type != device.type
        if id(item) in owners or id(item) in trial.read or is_blamed
    }
    if wide:
        cause = "The policy holds float64, which MPS lacks."
        findings.append(Finding("float64", _names(wide), cause, _conversion(wide, owners, "torch.float32"), error))
    elif trial.widening or (error is not None and "float64" in str(error)):
        cause = "The policy makes a float64 tensor as it runs, which MPS lacks. NumPy arrays are float64 by default."
        repair = "x = x.float()  # In place of .double() or dtype=torch.float64, and before any move to the device."
        findings.append(Finding("float64", "policy", cause, repair, error))
    if stray:
        cause = f"This is not on {device.type}. policy.to(...) moves parameters and buffers, and no other tensor."
        findings.append(Finding("device", _names(stray), cause, _conversion(stray, owners, repr(device.type)), error))
    if error is not None and not any(finding.error for finding in findings):
        findings.append(Finding("policy-error", "policy", "The policy fails on the env's data.", SEE_TRACEBACK, error))
    yield from findings

    if for_mps and home.type != "mps" and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") != "1":
        with contextlib.suppress(OSError, ImportError):  # A PyTorch that is packaged without its table.
            lacking += [name for name in trial.operators if name in operators_without_mps_kernel()]
    for name in lacking:
        cause = f"The policy runs this operator, and PyTorch {torch.__version__} has no MPS kernel for it."
        yield Finding("no-kernel", f"aten::{name}", cause, repair_without_kernel(name), None if error else trial.error)


def _check_inputs(
    policy: Any, env: EnvBase, data: TensorDictBase, device: torch.device | None, error: Exception | None
) -> Iterator[Finding]:
    declared = input_keys(policy, env)
    missing = [key for key in missing_inputs(policy, declared) if key not in data.keys(True)]
    if error is not None and missing and missed_inputs(policy, env, error):
        known = spec_keys(env.observation_spec)
        cause = f"The policy reads this, and the env's observations are {listed(known)}."
        yield Finding("missing-input", listed(missing), cause, _supply(policy, missing, known))
    inputs = list(env.observation_spec.keys()) if declared is None else declared
    places = {
        key_of(path): leaf.device.type
        for path, leaf in tensor_leaves(data).items()
        if any(is_under(path, key) for key in inputs)
    }
    # A policy that doesn't say what it reads may need only the keys that a keyed cast moves.
    if device is None or (declared is None and device.type in places.values()):
        return
    if away := [key for key, place in places.items() if place != device.type]:
        keyed = any(isinstance(transform, KeyedDeviceCast) for transform in unwrap(env)[1])
        keys = f", keys={declared or away}" if keyed else ""
        cause = f"The policy reads this on {device.type}, and the env delivers it on {places[away[0]]}."
        yield Finding("device", listed(away), cause, f"env = mps_ready(env, device={device.type!r}{keys})")


def _supply(policy: Any, missing: list[NestedKey], known: list[NestedKey]) -> str:
    """Code that makes the env deliver `missing`."""
    if any(hasattr(node, "make_tensordict_primer") for _, node in walk(policy, "") if isinstance(node, nn.Module)):
        primed = any(key != "is_init" for key in missing)
        added = ["InitTracker()"] * ("is_init" in missing) + ["get_primers_from_module(policy)"] * primed
        return f"env = mps_ready(env, {', '.join(added)})"
    by_name = {str(key): key for key in known}
    nearest = [by_name[name] for key in missing for name in difflib.get_close_matches(str(key), by_name, 1, 0)]
    rename = f"RenameTransform({nearest}, {missing}, create_copy=True)"
    return f"# Change the policy's in_keys, or supply what it asks for:\nenv = mps_ready(env, {rename})"


def _is_wide(item: Tensor | TensorSpec) -> bool:
    return item.dtype in NARROW if isinstance(item, Tensor) else any(s.dtype in NARROW for _, s in spec_leaves(item))


def _has_size(item: Tensor | TensorSpec) -> bool:
    return not isinstance(item, Tensor) or nn.parameter.is_lazy(item) or item.ndim > 0


def _names(items: dict[str, Any]) -> str:
    return ", ".join(list(items)[:_NAMED]) + (f" and {len(items) - _NAMED} more" if len(items) > _NAMED else "")


def _conversion(items: dict[str, Any], owners: dict[int, str], to: str) -> str:
    lines = (f"{owners[id(v)]}.to({to})" if id(v) in owners else f"{k} = {k}.to({to})" for k, v in items.items())
    return "\n".join(dict.fromkeys(lines))
