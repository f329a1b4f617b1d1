"""`export_policy`: from raw observations to the action, as one `ExportedProgram` that has been checked by running."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torch.export import ExportedProgram
from torchrl.envs import EnvBase, set_exploration_type
from torchrl.envs.utils import ExplorationType
from torchrl.modules import set_recurrent_mode

from .. import _upstream
from .._objects.preserve import preserved, preserved_random_state
from .._objects.thread_copy import copy_for_the_cpu
from .._transfer.layers import cpu_env_of
from .._transfer.paths import is_under
from .blame import OwnState, blame, name_of_policy, refuse_own_memory, skip_ahead
from .check import Difference, difference_of_program, difference_of_step, observations_at
from .front import Front, front_of, hides_its_keys, name_of, refuse
from .memory import make_cells_traceable
from .playback import Recording, record
from .program import inputs_that_matter, trace
from .step import Slot, Step, refuse_untraceable


def export_policy(env: EnvBase, policy: Any) -> ExportedProgram:
    """`policy` behind the transforms of `env`, with their statistics of this moment, as a program for the CPU.

    Call it as `program.module()(observation=raw)`, with one observation or a batch. A nested key's names are joined by
    `_`, which also stands for any sign that an argument can't have, and a key such as `"0"` becomes `key_0`. It gives
    the deterministic action as the simulator's spec has it, within its bounds; several come as a dict.

    If the action depends on a recurrent module, an `InitTracker`, a `TensorDictPrimer` or a `CatFrames`, the program
    also takes `memory=` and returns `(action, memory)`. The memory is one float32 vector for each env, and zeros start
    an episode. Its size is `program.example_inputs[1]["memory"].shape[-1]`.

    Args:
        env: The env that the policy was trained on, or one that follows its statistics. It is not stepped.
        policy: As for `env.rollout`. It is copied, and stays where it is.

    Returns:
        What `torch.export.save` and `torch.onnx.export` take. Loading it needs only PyTorch.

    Raises:
        ValueError: The program would act differently than the policy does in the env, or Gymnasium's
            `NormalizeObservation` lies under the env. The message names the part and the repair.
    """
    if not isinstance(env, EnvBase) or not callable(policy):
        raise TypeError("export_policy takes an env and then a policy: export_policy(env, policy).")
    for part in policy.modules() if isinstance(policy, nn.Module) else ():
        if any(map(nn.parameter.is_lazy, part.parameters(recurse=False))):
            raise ValueError(f"{type(part).__name__} has no weights yet. Run the policy once, or load its state.")
    env = cpu_env_of(env)
    deterministic = set_exploration_type(ExplorationType.DETERMINISTIC)
    with preserved_random_state(), torch.no_grad(), deterministic, set_recurrent_mode(False):
        torch.default_generator.manual_seed(0)  # The check meets the same observations each time.
        front = front_of(env, policy)
        real_policy, traced_policy = _copy_of(policy, env), _copy_of(policy, env)
        make_cells_traceable(traced_policy)
        with preserved(real_policy, front.copies()):  # A copy shares a list such as a log with the user's object.
            front, recording = record(front, real_policy)
            program = _checked_program(front, Step(front, traced_policy), recording)
    if recording.simulator_steps > 1:
        message = (
            "The env repeats each action for %d steps, and the exported program doesn't. Repeat it where that runs."
        )
        logging.getLogger("mps_transforms").warning(message, recording.simulator_steps)
    return program


def _checked_program(front: Front, step: Step, recording: Recording) -> ExportedProgram:
    own_state = OwnState(step)
    with preserved(step.policy, list(step.transforms)):
        problem = _problem_of(difference_of_step, step, recording)
        changed = own_state.changed()
        if problem is not None:
            blame(front, step, problem, changed)
        for attribute in changed:  # A counter may change the action only after many steps.
            skip_ahead(attribute)
            if _problem_of(difference_of_step, step, recording) is not None:
                refuse_own_memory(attribute)

    left_out_before = set(step.left_out)
    try:
        program = trace(step, *_inputs_of(step, recording))
    except _upstream.TRACING_ERRORS as error:
        refuse_untraceable(name_of_policy(step.policy), error)
    except Exception:
        for index in step.left_out.keys() - left_out_before:  # Something has missed that transform's output.
            refuse_untraceable(name_of(front.transforms[index]), step.left_out[index])
        raise
    problem = _problem_of(difference_of_program, program, step, recording)
    if problem is not None:
        blame(front, step, problem, changed)
    return program


def _problem_of(compare: Callable[..., Difference | None], *arguments: Any) -> Difference | Exception | None:
    """The difference that `compare` finds, or the error that it raises."""
    try:
        return compare(*arguments)
    except Exception as error:
        return error


def _inputs_of(step: Step, recording: Recording) -> tuple[list[NestedKey], dict[Slot, Tensor]]:
    """The observations that the program takes, and an example of each tensor in its memory.

    It takes those that the action depends on, and those that the policy says it reads. If the policy or one of the
    user's transforms doesn't say what it reads, the program takes all.
    """
    observations = observations_at(recording, 0)
    state = step.observe(observations, {})[1]
    if len(observations) == 1 and not step.has_declared_state:
        return list(observations), {}
    needed, slots = inputs_that_matter(step, observations, state)
    for index, key in slots:
        if index >= 0 and step.front.transforms[index] in step.front.lacking:
            refuse(
                name_of_policy(step.policy),
                f"it reads its state from {key!r}, which no TensorDictPrimer of the env carries from step to step",
                "Add the recurrent module's make_tensordict_primer() to the env",
            )
    kept = [each for index, each in enumerate(step.front.transforms) if index not in step.left_out]
    declared = getattr(step.policy, "in_keys", None)
    if declared is None or any(map(hides_its_keys, kept)):
        declared = list(observations)
    keys = [key for key in observations if key in needed or any(is_under(key, each) for each in declared)]
    return keys or list(observations)[:1], {slot: state[slot] for slot in slots}


def _copy_of(policy: Any, env: EnvBase) -> Any:
    copy = _upstream.as_policy(copy_for_the_cpu(policy), env)
    return copy.eval() if isinstance(copy, nn.Module) else copy
