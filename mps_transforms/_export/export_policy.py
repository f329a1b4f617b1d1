"""`export_policy`: one `ExportedProgram` that goes from raw observations to the action, checked by running it.

The *simulator* is the env beneath all TorchRL transforms, and its observations are the *raw* ones. An export has
three stages. First it makes a `Recording`: TorchRL runs copies of the transforms and of the policy on random raw
observations, which gives the expected actions. Then it builds a `Step`, a module that does the same work with its
state as an argument, and traces that with `torch.export`. The `Step` and the traced program must both reproduce the
recording, or else the export is *refused*: a `ValueError` names the transform or module at fault.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey
from torch import nn
from torch._dynamo.exc import UserError
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torchrl.envs import EnvBase, set_exploration_type
from torchrl.envs.utils import ExplorationType
from torchrl.modules import set_recurrent_mode

from .. import _upstream
from .._objects.copies import copy_for_the_cpu
from .._objects.preserve import preserved, preserved_random_state
from .._transfer.layers import cpu_env_of
from .._transfer.paths import is_under
from .check import (
    AttributeSnapshot,
    Problem,
    advance_counter,
    compare_program,
    compare_step,
    name_of_policy,
    refuse_faulty_part,
    refuse_hidden_state,
)
from .env_parts import has_undeclared_keys, name_of, read_env_parts, refuse
from .memory import make_recurrent_modules_traceable
from .program import find_needed_inputs, trace
from .recording import Recording, record
from .step import HAS_STARTED, State, Step, refuse_untraceable

# What `torch.export` raises for code that branches on a tensor's value or on the size of the batch.
_TRACING_ERRORS = (GuardOnDataDependentSymNode, UserError)


def export_policy(env: EnvBase, policy: Any) -> ExportedProgram:
    """Export `policy` and the transforms of `env`, with their current statistics, as one program for the CPU.

    Call the program as `program.module()(observation=raw)`, with one observation or a batch. Each argument is named
    after its key. `_` joins the names of a nested key, and replaces any character that an identifier can't have. A key
    such as `"0"` becomes `key_0`. The program returns the deterministic action in the form of the simulator's action
    spec, clipped to its bounds. Several actions are returned as a dict.

    If the action depends on a recurrent module, an `InitTracker`, a `TensorDictPrimer` or a `CatFrames`, the program
    also takes `memory=` and returns `(action, memory)`. The memory is one float32 vector for each env, and zeros start
    an episode. Its size is `program.example_inputs[1]["memory"].shape[-1]`.

    Args:
        env: The env that the policy was trained on, or an env that shares its normalisation statistics. It is not
            stepped.
        policy: A policy that `env.rollout` would take. It is copied, and the original stays on its device.

    Returns:
        A program for `torch.export.save` or `torch.onnx.export`. Loading it needs only PyTorch.

    Raises:
        ValueError: The program would act differently than the policy does in the env, or the env has Gymnasium's
            `NormalizeObservation` wrapper. The message names the part at fault and the repair.

    Example:
        env = mps_ready("Pendulum-v1")
        policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"]).to(env.device)
        action = export_policy(env, policy).module()(observation=torch.zeros(3))
    """
    if not isinstance(env, EnvBase) or not callable(policy):
        raise TypeError("export_policy takes an env and then a policy: export_policy(env, policy).")
    _check_has_weights(policy)
    env = cpu_env_of(env)  # After `mps_transforms.install()`, an env on `mps` may be a proxy for an env on the CPU.
    deterministic = set_exploration_type(ExplorationType.DETERMINISTIC)
    with preserved_random_state(), torch.no_grad(), deterministic, set_recurrent_mode(False):
        torch.default_generator.manual_seed(0)  # Every export is then checked on the same random observations.
        parts = read_env_parts(env, policy)
        recorded_policy = _copy_policy(policy, env)
        traced_policy = _copy_policy(policy, env)
        make_recurrent_modules_traceable(traced_policy)
        # A copy may share a list, such as a log, with the user's object. `preserved` undoes changes to all that its
        # arguments refer to, so the user's objects end up as they were.
        with preserved(recorded_policy, parts.copy_transforms()):
            parts, recording = record(parts, recorded_policy)
            program = _trace_and_check(Step(parts, traced_policy), recording)
    if recording.action_repeats > 1:
        logging.getLogger("mps_transforms").warning(
            "The env repeats each action for %d steps, and the exported program doesn't. Repeat it where that runs.",
            recording.action_repeats,
        )
    return program


def _check_has_weights(policy: Any) -> None:
    """Refuse a policy with a lazy module that has never run."""
    if not isinstance(policy, nn.Module):
        return
    for module in policy.modules():
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters(recurse=False)):
            raise ValueError(f"{type(module).__name__} has no weights yet. Run the policy once, or load its state.")


def _copy_policy(policy: Any, env: EnvBase) -> Any:
    """Copy `policy` to the CPU in evaluation mode, wrapped to take a tensordict as `env.rollout` would wrap it."""
    copy = _upstream.as_policy(copy_for_the_cpu(policy), env)
    return copy.eval() if isinstance(copy, nn.Module) else copy


def _trace_and_check(step: Step, recording: Recording) -> ExportedProgram:
    """Trace `step` into a program. Refuse the export unless both the step and the program reproduce `recording`."""
    snapshot = AttributeSnapshot(step)
    with preserved(step.policy, list(step.transforms)):
        problem = _find_problem(compare_step, step, recording)
        changed_attributes = snapshot.changed_attributes()
        if problem is not None:
            refuse_faulty_part(step, problem, changed_attributes)
        # An attribute that changed may be a counter that affects the action only after many steps. So advance each
        # such attribute far beyond the length of the recording, and compare again.
        for attribute in changed_attributes:
            advance_counter(attribute)
            if _find_problem(compare_step, step, recording) is not None:
                refuse_hidden_state(attribute)

    program = _trace_or_refuse(step, recording)
    problem = _find_problem(compare_program, program, step, recording)
    if problem is not None:
        refuse_faulty_part(step, problem, changed_attributes)
    return program


def _find_problem(compare: Callable[..., Problem | None], *arguments: Any) -> Problem | None:
    """Return the difference that `compare` finds or the error that it raises, or `None` if all is well."""
    try:
        return compare(*arguments)
    except Exception as error:
        return error


def _trace_or_refuse(step: Step, recording: Recording) -> ExportedProgram:
    """Trace `step`. If that fails, name the policy or the transform that can't be traced."""
    skipped_before = set(step.skipped)
    try:
        keys, example_state = _choose_inputs(step, recording)
        return trace(step, keys, example_state)
    except _TRACING_ERRORS as error:
        refuse_untraceable(name_of_policy(step.policy), error)
    except Exception:
        # A step skips any transform that raises. If a transform raised only while it was traced, the present error
        # comes from a later part that lacks its output, and that transform is the real cause.
        newly_skipped = step.skipped.keys() - skipped_before
        if not newly_skipped:
            raise
        index = min(newly_skipped)
        refuse_untraceable(name_of(step.parts.transforms[index]), step.skipped[index])


def _choose_inputs(step: Step, recording: Recording) -> tuple[list[NestedKey], State]:
    """Return the keys of the observations that the program takes, and an example of each tensor in its memory.

    The program takes the observations that the action depends on, and those in the policy's `in_keys`. If the policy
    or one of the user's transforms doesn't declare what it reads, the program takes every observation.
    """
    observations = recording.observations_at(0)
    _, state = step.observe(observations, {})
    if len(observations) == 1 and not step.has_state:
        return list(observations), {}

    needed_keys, needed_state = find_needed_inputs(step, observations, state)
    _check_env_carries_state(step, needed_state)

    transforms = [transform for index, transform in enumerate(step.parts.transforms) if index not in step.skipped]
    declared_keys = getattr(step.policy, "in_keys", None)
    if declared_keys is None or any(has_undeclared_keys(transform) for transform in transforms):
        declared_keys = list(observations)
    keys = []
    for key in observations:
        if key in needed_keys or any(is_under(key, declared) for declared in declared_keys):
            keys.append(key)
    if not keys:  # Even a constant policy needs one observation, from which the program reads the size of the batch.
        keys = list(observations)[:1]
    return keys, needed_state


def _check_env_carries_state(step: Step, needed_state: State) -> None:
    """Refuse a recurrent policy if the user's env has no primer for its state.

    The export adds a missing primer so that the policy can run. The program would then carry the state from step to
    step, though the user's env never did, and so would act differently.
    """
    for state_key in needed_state:
        if state_key == HAS_STARTED:
            continue
        if step.parts.transforms[state_key.transform_index] in step.parts.added_for_policy:
            refuse(
                name_of_policy(step.policy),
                f"it reads its state from {state_key.key!r}, which no TensorDictPrimer of the env carries from step "
                "to step",
                "Add the recurrent module's make_tensordict_primer() to the env",
            )
