"""The part of `diagnose` that checks a policy: its tensors, its inputs and its operators.

The policy runs twice on the env's data, under an `Observer`, which is a dispatch mode that reports each operator. The
first pass is forward and backward, as in training, and the second has no gradient, as in a rollout. Neither needs an
Apple GPU, since the operators are looked up in tables of what MPS lacks. A *refusal* is a call on which an MPS kernel
raises, although the CPU runs it. A *wide* dtype is one that MPS lacks: float64 or complex128. Findings name things by
Python expressions, such as `policy.module[0].weight`, so that their repairs can be run as they are.
"""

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
from .._envs.policy_inputs import input_keys, missing_inputs, missing_inputs_behind_error
from .._objects.preserve import named_objects, tensors_and_specs
from .._transfer.devices import CPU
from .._transfer.layers import unwrap
from .._transfer.paths import is_under, key_of
from .._transfer.tensors import WIDE_TO_NARROW
from .._transfer.trees import spec_keys, spec_leaves, tensor_leaves
from .._transforms.casts import KeyedDeviceCast, SafeDeviceCast
from .kernels import REFUSALS, Refusal, operators_without_mps_kernel, repair_without_kernel
from .observer import Observer, without_autograd
from .report import SEE_TRACEBACK, Finding, listed

_MAX_NAMES = 4  # How many tensors a finding names in its heading.


def check_policy(
    policy: Any, env: EnvBase | None, data: TensorDictBase | None, device: torch.device | None, for_mps: bool
) -> list[Finding]:
    """Find the faults of `policy`.

    Args:
        policy: The user's policy. It is run, so the caller must restore its state.
        env: The env that the policy acts in, or `None` if it couldn't be built.
        data: What the env's reset gave. With `None`, the policy isn't run, and only its tensors are checked.
        device: Where the policy should be. `None` means the GPU that its weights or `data` are on, or else the CPU.
        for_mps: Whether to look for refusals and for operators that have no MPS kernel.
    """
    contents = _Contents(policy)
    if device is None:
        device = contents.device
        if device == CPU and data is not None:
            device = _first_gpu_or_cpu(list(tensor_leaves(data).values()))

    findings: list[Finding] = []
    training = _TrainingPass()
    if env is not None and data is not None:
        # The policy is tried where its weights are, even if that is the wrong device, to find its other faults too.
        trial_device = contents.device if contents.weights else device
        to_trial_device = SafeDeviceCast(trial_device)
        training.run(policy, env, to_trial_device(data.clone()), contents.weights)
        missing_input = _check_missing_inputs(policy, env, data, training.error)
        findings += missing_input
        if contents.weights:
            findings += _check_input_devices(policy, env, data, device)
        if missing_input:
            training = _TrainingPass()  # Discard the pass: its error is explained, and it shows nothing else reliably.
        elif for_mps:
            acting = _ActingPass(contents.modules, trial_device)
            acting.run(policy, env, to_trial_device(data.clone()))
            findings += acting.findings(training.error)

    # An error of the training pass is attached to the findings that may explain it, or else gets its own finding.
    failed_operator = _operator_without_kernel(training.error)
    is_explained = failed_operator is not None or any(finding.error for finding in findings)
    error = None if is_explained else training.error
    findings += _check_stored_float64(contents, error) or _check_computed_float64(training, error)
    findings += _check_devices(contents, device, training.tensor_ids_read, error)
    if error is not None and not any(finding.error for finding in findings):
        findings.append(Finding("policy-error", "policy", "The policy fails on the env's data.", SEE_TRACEBACK, error))

    unsupported = [] if failed_operator is None else [failed_operator]
    if for_mps and contents.device.type != "mps":  # On `mps`, an operator without a kernel has raised already.
        unsupported += _look_up_missing_kernels(training.operators)
    for operator in unsupported:
        cause = f"The policy runs this operator, and PyTorch {torch.__version__} has no MPS kernel for it."
        kernel_error = training.error if failed_operator else None
        findings.append(Finding("no-kernel", f"aten::{operator}", cause, repair_without_kernel(operator), kernel_error))
    return findings


def blame_tensors(policy: Any, error: Exception) -> list[Finding]:
    """Find the tensors of `policy` that may have caused `error` on `mps`, without running the policy again."""
    contents = _Contents(policy)
    # The message about a missing kernel mentions mps, which would wrongly put the blame on every tensor on the CPU.
    tensor_error = None if _operator_without_kernel(error) else error
    float64_findings = _check_stored_float64(contents, tensor_error)
    return float64_findings + _check_devices(contents, torch.device("mps"), set(), tensor_error)


def speed_advice(policy: Any) -> Iterator[Finding]:
    """Find the modules of `policy` that make each minibatch wait, that is, synchronise with the GPU."""
    if hasattr(TanhNormal.__init__, "__wrapped__"):  # `install()` has patched it, and so removed the waits.
        return
    cause = "TanhNormal checks its bounds on the device whenever it is built, so each minibatch waits 2 to 4 times."
    for name, node in named_objects(policy, "policy"):
        if isinstance(node, ProbabilisticTensorDictModule) and node.distribution_class is TanhNormal:
            yield Finding("waits", name, cause, "mps_transforms.install()  # They are then checked on the CPU.")


class _Contents:
    """What a policy refers to, through attributes, containers, closures and globals.

    Attributes:
        items: Its tensors and specs, by expression.
        modules: Its modules, by expression, the outermost first.
        owners: For the `id` of each parameter and buffer, the expression for the outermost module that has it.
        weights: Its parameters and buffers.
        device: The GPU that any of the weights is on, or else the CPU.
    """

    def __init__(self, policy: Any) -> None:
        self.items = tensors_and_specs(policy, "policy")
        self.modules = {name: node for name, node in named_objects(policy, "policy") if isinstance(node, nn.Module)}
        self.owners: dict[int, str] = {}
        for name, module in self.modules.items():
            for weight in (*module.parameters(), *module.buffers()):
                self.owners.setdefault(id(weight), name)
        self.weights = [item for item in self.items.values() if self.is_weight(item)]
        self.device = _first_gpu_or_cpu(self.weights)

    def is_weight(self, item: Tensor | TensorSpec) -> bool:
        return id(item) in self.owners

    def conversion_code(self, names: list[str], target: str) -> str:
        """Write code that calls `.to(target)` on the items with these `names`. A weight is converted by its module."""
        lines = []
        for name in names:
            owner = self.owners.get(id(self.items[name]))
            line = f"{name} = {name}.to({target})" if owner is None else f"{owner}.to({target})"
            if line not in lines:
                lines.append(line)
        return "\n".join(lines)


class _TrainingPass(Observer):
    """Runs a policy forward and backward, and records what happens.

    Attributes:
        operators: The name of each operator that ran, once, in order.
        tensor_ids_read: The `id` of each tensor that an operator was given.
        made_float64: Whether an operator returned float64, other than as a scalar.
        error: What the policy raised, if anything.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []
        self.tensor_ids_read: set[int] = set()
        self.made_float64 = False
        self.error: Exception | None = None

    def run(self, policy: Any, env: EnvBase, data: TensorDictBase, weights: list[Tensor]) -> None:
        try:
            policy = _upstream.as_policy(policy, env)  # Wraps a plain module, as `env.rollout` does.
            with torch.enable_grad(), self:
                self._run_backward(policy(data), weights)
        except Exception as error:
            self.error = error

    def _run_backward(self, output: TensorDictBase, weights: list[Tensor]) -> None:
        """Differentiate the sums of the outputs, since a learner needs the backward kernels too."""
        losses = [tensor.sum() for tensor in tensor_leaves(output).values() if tensor.requires_grad]
        trainable = [weight for weight in weights if weight.requires_grad]
        try:
            torch.autograd.grad(losses, trainable, allow_unused=True)
        except NotImplementedError:  # A kernel is missing. This is a `RuntimeError` too, so it must be caught first.
            raise
        except (RuntimeError, ValueError):  # These losses are made up, so their other errors aren't the policy's fault.
            pass

    def on_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if name not in self.operators:
            self.operators.append(name)
        self.tensor_ids_read.update(id(arg) for arg in args if isinstance(arg, Tensor))
        if isinstance(result, Tensor) and result.dtype in WIDE_TO_NARROW and result.ndim > 0:
            self.made_float64 = True


class _ActingPass(Observer):
    """Runs a policy on `device` with no gradient, as in a rollout, and records the calls that MPS would refuse."""

    def __init__(self, modules: dict[str, nn.Module], device: torch.device) -> None:
        super().__init__()
        self._module_names = {id(module): name for name, module in modules.items()}
        self._device = device
        self._refused_calls: list[tuple[str, Refusal]] = []  # Each with the expression for the calling module.

    def run(self, policy: Any, env: EnvBase, data: TensorDictBase) -> None:
        # Errors are ignored. A refusal is recorded before it is raised, and the training pass reports all others.
        with contextlib.suppress(Exception), without_autograd(), self:
            _upstream.as_policy(policy, env)(data)

    def findings(self, training_error: Exception | None) -> Iterator[Finding]:
        """Report each refused call, with `training_error` attached if that is the error of the same refusal."""
        for module_name, refusal in self._refused_calls:
            error = training_error if refusal.message in str(training_error) else None
            yield Finding("refused", module_name, refusal.cause, refusal.repair, error)

    def before_operator(self, name: str, args: tuple[Any, ...]) -> None:
        refusal = REFUSALS.get(name)
        if refusal is None:
            return
        # A policy on `mps` may move this one input to the CPU in order to avoid the refusal. That is no fault.
        is_on_policy_device = args[0].device.type == self._device.type
        if is_on_policy_device and refusal.applies(*args):
            call = self._running_module(), refusal
            if call not in self._refused_calls:
                self._refused_calls.append(call)

    def _running_module(self) -> str:
        """Name the innermost module of the policy that has a method on the call stack.

        Forward hooks could tell that too, but PyTorch's transformer layers run other operators when they have hooks.
        """
        for caller in inspect.stack(context=0):
            instance = caller.frame.f_locals.get("self")
            if id(instance) in self._module_names:
                return self._module_names[id(instance)]
        return "policy"


def _check_missing_inputs(policy: Any, env: EnvBase, data: TensorDictBase, error: Exception | None) -> list[Finding]:
    """Find the `in_keys` of `policy` that the env doesn't supply, if their absence has caused `error`."""
    absent = missing_inputs(policy, input_keys(policy, env))
    missing = [key for key in absent if key not in data.keys(include_nested=True)]
    if error is None or not missing:
        return []
    # An input may be optional. It is to blame only if the module that raised `error` is one that reads it.
    read_by_failing_module = missing_inputs_behind_error(policy, env, error)
    if not read_by_failing_module:
        return []
    observations = spec_keys(env.observation_spec)
    cause = f"The policy reads this, and the env's observations are {listed(observations)}."
    return [Finding("missing-input", listed(missing), cause, _code_that_supplies(policy, missing, observations))]


def _code_that_supplies(policy: Any, missing: list[NestedKey], observations: list[NestedKey]) -> str:
    """Write code that adds transforms to the env, so that it supplies the `missing` inputs of `policy`."""
    modules = [node for _, node in named_objects(policy, "") if isinstance(node, nn.Module)]
    is_recurrent = any(hasattr(module, "make_tensordict_primer") for module in modules)
    if is_recurrent:
        transforms = []
        if "is_init" in missing:
            transforms.append("InitTracker()")
        if any(key != "is_init" for key in missing):
            transforms.append("get_primers_from_module(policy)")
        return f"env = mps_ready(env, {', '.join(transforms)})"

    # The policy probably has another name for an observation. Suggest the observation whose name is most alike.
    by_name = {str(key): key for key in observations}
    closest = []
    for key in missing:
        closest += [by_name[name] for name in difflib.get_close_matches(str(key), by_name, n=1, cutoff=0)]
    rename = f"RenameTransform({closest}, {missing}, create_copy=True)"
    return f"# Change the policy's in_keys, or supply what it asks for:\nenv = mps_ready(env, {rename})"


def _check_input_devices(policy: Any, env: EnvBase, data: TensorDictBase, device: torch.device) -> list[Finding]:
    """Find the inputs of `policy` that the env delivers elsewhere than on `device`."""
    declared = input_keys(policy, env)  # `None` if the policy has no `in_keys`.
    inputs = list(env.observation_spec.keys()) if declared is None else declared
    device_types = {}
    for path, tensor in tensor_leaves(data).items():
        if any(is_under(path, key) for key in inputs):
            device_types[key_of(path)] = tensor.device.type
    # `mps_ready(env, keys=...)` moves only some keys to the device. A policy without `in_keys` may read only those.
    if declared is None and device.type in device_types.values():
        return []
    misplaced = [key for key, device_type in device_types.items() if device_type != device.type]
    if not misplaced:
        return []
    _, transforms = unwrap(env)
    moves_some_keys = any(isinstance(transform, KeyedDeviceCast) for transform in transforms)
    keys_argument = f", keys={declared or misplaced}" if moves_some_keys else ""
    cause = f"The policy reads this on {device.type}, and the env delivers it on {device_types[misplaced[0]]}."
    repair = f"env = mps_ready(env, device={device.type!r}{keys_argument})"
    return [Finding("device", listed(misplaced), cause, repair)]


def _check_stored_float64(contents: _Contents, error: Exception | None) -> list[Finding]:
    """Find the policy's float64 tensors and specs."""
    names = []
    for name, item in contents.items.items():
        # A float64 scalar on the CPU works with tensors on `mps`. But `policy.to("mps")` fails on one that is a weight.
        if _is_float64(item) and (contents.is_weight(item) or not _is_scalar(item)):
            names.append(name)
    if not names:
        return []
    repair = contents.conversion_code(names, "torch.float32")
    return [Finding("float64", _abbreviate(names), "The policy holds float64, which MPS lacks.", repair, error)]


def _check_computed_float64(training: _TrainingPass, error: Exception | None) -> list[Finding]:
    """Report a float64 tensor that the policy has made, or on `mps` has failed to make."""
    failed_on_float64 = error is not None and "float64" in str(error)
    if not (training.made_float64 or failed_on_float64):
        return []
    cause = "The policy makes a float64 tensor as it runs, which MPS lacks. NumPy arrays are float64 by default."
    repair = "x = x.float()  # In place of .double() or dtype=torch.float64, and before any move to the device."
    return [Finding("float64", "policy", cause, repair, error)]


def _check_devices(
    contents: _Contents, device: torch.device, tensor_ids_read: set[int], error: Exception | None
) -> list[Finding]:
    """Find the policy's tensors and specs that should be on `device`, and are not.

    A tensor that is no weight counts only if an operator has read it, since it may be a mere log. But the arguments of
    an operator that fails are not recorded, so every tensor counts when `error` is about devices.
    """
    is_device_error = error is not None and re.search(f"{device.type}|to be on gpu", str(error).lower())
    names = []
    for name, item in contents.items.items():
        if _is_scalar(item) or item.device is None or item.device.type == device.type:
            continue  # A scalar on the CPU works with tensors on any device.
        if contents.is_weight(item) or id(item) in tensor_ids_read or is_device_error:
            names.append(name)
    if not names:
        return []
    cause = f"This is not on {device.type}. policy.to(...) moves parameters and buffers, and no other tensor."
    return [Finding("device", _abbreviate(names), cause, contents.conversion_code(names, repr(device.type)), error)]


def _operator_without_kernel(error: Exception | None) -> str | None:
    """Name the operator, if `error` is PyTorch's complaint that an operator has no kernel for the device."""
    match = re.search(r"aten::(\w+)", str(error)) if isinstance(error, NotImplementedError) else None
    return match.group(1) if match else None


def _look_up_missing_kernels(operators: list[str]) -> list[str]:
    """Select the `operators` that would raise on `mps` for lack of a kernel."""
    if os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") == "1":  # PyTorch then runs them on the CPU.
        return []
    try:
        return [operator for operator in operators if operator in operators_without_mps_kernel()]
    except (OSError, ImportError):  # This PyTorch was packaged without the file that lists its kernels.
        return []


def _first_gpu_or_cpu(tensors: list[Tensor]) -> torch.device:
    """Give the device of the first tensor that is on a GPU, or else the CPU."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)


def _is_float64(item: Tensor | TensorSpec) -> bool:
    if isinstance(item, Tensor):
        return item.dtype in WIDE_TO_NARROW
    return any(spec.dtype in WIDE_TO_NARROW for _, spec in spec_leaves(item))


def _is_scalar(item: Tensor | TensorSpec) -> bool:
    """Whether `item` is a tensor with no dimensions. A lazy parameter is not, though it has no shape yet."""
    return isinstance(item, Tensor) and not nn.parameter.is_lazy(item) and item.ndim == 0


def _abbreviate(names: list[str]) -> str:
    """Join the first few `names`, and count the rest."""
    shown = ", ".join(names[:_MAX_NAMES])
    return f"{shown} and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else shown
