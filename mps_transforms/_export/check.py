"""Checking an export against a recording, and naming the part at fault when they differ. `export_policy` calls this.

A `Recording` holds random observations, and what the env's transforms and the policy made of them in an ordinary
TorchRL env. A `Step` is a module that does the same work with its state as an argument, and the *program* is the
`ExportedProgram` traced from it. Both must reproduce the recording, or the export is *refused* with a `ValueError`.
A common cause is *hidden state*: an attribute that one of the user's modules changes as it runs, which a program can't
carry from step to step. The *simulator* is the env beneath all transforms.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.export import ExportedProgram
from torchrl.envs import TensorDictPrimer, Transform

from .._objects.pickling import dumps
from .._transfer.paths import is_under, path_of
from .._transfer.users_code import is_users
from .env_parts import name_of, refuse
from .program import MEMORY, argument_name
from .recording import EPISODES, STEPS, Recording, record
from .step import State, Step, StepResult, clip_to_spec

# A batch is rounded differently than a single frame, so the comparison has a tolerance.
_RELATIVE_TOLERANCE = 1e-3  # Relative to the largest value in the tensor.
_ABSOLUTE_TOLERANCE = 1e-6

_MANY_STEPS = 10**7

# Attributes that are never hidden state: those of every module, and the two by which a transform refers to its env.
_IGNORED_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_parent", "_container"}

_HOW_TO_DECLARE_STATE = (
    "For past observations, use CatFrames. For any other memory, add a TensorDictPrimer for its key, and let the "
    "policy write the next value under ('next', key), as an LSTMModule does"
)


class Difference(Enum):
    """Where an export first departs from the recording."""

    POLICY_DATA = auto()  # The policy reads or writes other values than in the recording.
    ACTIONS = auto()  # The policy's data is right, but the simulator would get other actions.
    TRACE = auto()  # The step is right, but the program isn't.


Problem = Difference | Exception
"""Why a comparison failed: the difference that it found, or the error that the step or the program raised."""


def compare_step(step: Step, recording: Recording) -> Difference | None:
    """Return the first difference between `step` and the recording, or `None` if there is none.

    The policy's inputs and outputs are compared too, since a discrete or a clipped action may hide a difference.
    """

    def take_step(observations: dict[NestedKey, Tensor], state: State) -> tuple[StepResult, State]:
        result = step(observations, state)
        return result, result.state

    keys = _keys_to_compare(step)
    for time, result in _replay(recording, take_step):
        if _any_key_differs(result.policy_data, recording.policy_data[:, time], keys):
            return Difference.POLICY_DATA
        if not _actions_agree(step, result.actions, recording.actions[:, time]):
            return Difference.ACTIONS
    return None


def compare_program(program: ExportedProgram, step: Step, recording: Recording) -> Difference | None:
    """Run `program` on all recorded episodes as a batch, and on one alone. Return `TRACE` if any action differs."""
    act = program.module()
    _, example_arguments = program.example_inputs
    has_memory = program.call_spec.out_spec.type is tuple  # Such a program returns `(action, memory)`.
    all_episodes = slice(EPISODES)
    last_episode = EPISODES - 1  # Indexing with an int gives inputs with no batch dimension.
    for episodes in (all_episodes, last_episode):
        memory = torch.zeros_like(example_arguments[MEMORY][episodes]) if has_memory else None
        for time in range(STEPS):
            inputs = {argument_name(key): value[episodes] for key, value in recording.observations_at(time).items()}
            if memory is not None:
                inputs[MEMORY] = memory
            output = act(**{name: inputs[name] for name in example_arguments})
            if has_memory:
                output, memory = output
            expected = recording.actions[episodes, time]
            actions = {}
            for key in expected.keys(True, True):
                actions[key] = output[argument_name(key)] if isinstance(output, dict) else output
            if not _actions_agree(step, actions, expected):
                return Difference.TRACE
    return None


def _replay(
    recording: Recording, take_step: Callable[[dict[NestedKey, Tensor], State], tuple[Any, State]]
) -> Iterator[tuple[int, Any]]:
    """Call `take_step` on each recorded step in order, and then on each again in reverse. Yield the time and result.

    `take_step(observations, state)` returns a result and the next state. In the reverse pass, each step gets the same
    state as in the forward pass, so a pure function repeats its result. A module with hidden state doesn't, even if it
    clears that state at the start of each episode.
    """
    states: list[State] = [{}]
    for time in range(STEPS):
        result, next_state = take_step(recording.observations_at(time), states[time])
        states.append(next_state)
        yield time, result
    for time in reversed(range(STEPS)):
        result, _ = take_step(recording.observations_at(time), states[time])
        yield time, result


def _keys_to_compare(step: Step) -> list[NestedKey]:
    """Return the action keys, and the policy's `in_keys` and `out_keys`.

    A primer's keys are left out, since they may hold noise for exploration. So are log-probabilities, which rounding
    changes too much near the bound of an action.
    """
    primer_keys: set[NestedKey] = set()
    for transform in step.parts.transforms:
        if isinstance(transform, TensorDictPrimer):
            primer_keys.update(transform.primers.keys(True))
    keys = list(step.parts.action_spec.keys(True, True))
    keys += getattr(step.policy, "in_keys", ())
    keys += getattr(step.policy, "out_keys", ())
    return [key for key in keys if key not in primer_keys and not path_of(key)[-1].endswith("log_prob")]


def _any_key_differs(actual: TensorDictBase, expected: TensorDictBase, keys: list[NestedKey]) -> bool:
    """Whether the tensordicts have different values for any of `keys`. A key that either lacks is ignored."""
    actual = actual.select(*keys, strict=False)
    expected = expected.select(*keys, strict=False)
    shared_keys = [key for key in actual.keys(True, True) if key in expected.keys(True, True)]
    return not all(_is_close(actual.get(key), expected.get(key)) for key in shared_keys)


def _actions_agree(step: Step, actions: dict[NestedKey, Tensor], expected: TensorDictBase) -> bool:
    """Whether `actions` match the recorded actions, once those are clipped to their bounds as an export's are."""
    specs = step.parts.action_spec
    return all(_is_close(action, clip_to_spec(expected[key], specs[key])) for key, action in actions.items())


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.numel() != expected.numel():
        return False
    actual = actual.reshape(expected.shape)
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual.to(expected.dtype), expected)
    largest_finite = expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()
    tolerance = _RELATIVE_TOLERANCE * largest_finite + _ABSOLUTE_TOLERANCE
    return torch.allclose(actual.double(), expected.double(), rtol=0, atol=tolerance, equal_nan=True)


class Attribute(NamedTuple):
    """An attribute or a buffer of one of the user's modules."""

    module: nn.Module
    name: str


class AttributeSnapshot:
    """Notes the attributes and buffers of the user's modules within `root`, in order to find hidden state later."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._initial_values = self._pickle_attributes()

    def changed_attributes(self) -> list[Attribute]:
        """Return the attributes that have been added or changed since this snapshot was made."""
        values = self._pickle_attributes()
        return [attribute for attribute, value in values.items() if self._initial_values.get(attribute) != value]

    def _pickle_attributes(self) -> dict[Attribute, bytes]:
        """Pickle each attribute, since bytes can be compared whatever its type is, and show an edit in place."""
        pickles = {}
        for module in self._root.modules():
            if not is_users(type(module)):
                continue
            values = vars(module) | dict(module.named_buffers(recurse=False))
            for name in values.keys() - _IGNORED_ATTRIBUTES:
                with contextlib.suppress(ValueError, TypeError):  # A lock or an open file has no value to compare.
                    pickles[Attribute(module, name)] = dumps(values[name], name, comparable=True)
        return pickles


def advance_counter(attribute: Attribute) -> None:
    """If `attribute` is numeric, add a large number to it, as if it were a counter after many more steps."""
    value = getattr(attribute.module, attribute.name)
    if isinstance(value, int | float | np.number | np.ndarray | Tensor) and not isinstance(value, bool):
        setattr(attribute.module, attribute.name, value + _MANY_STEPS)


def refuse_faulty_part(step: Step, problem: Problem, changed_attributes: list[Attribute]) -> NoReturn:
    """Find the transform or the policy that has caused `problem`, and refuse the export with the cause and a repair.

    `changed_attributes` are the attributes of the user's modules that changed while `step` ran.
    """
    transforms = step.parts.transforms
    faulty_index = _find_first_faulty_transform(step, problem)
    if faulty_index is not None:
        suspect_indices = [faulty_index]
    elif problem is Difference.ACTIONS:
        suspect_indices = [index for index, transform in enumerate(transforms) if _may_change_actions(transform)]
    else:
        suspect_indices = []

    if suspect_indices:
        suspects = [step.transforms[index] for index in suspect_indices]
        name = " or ".join(name_of(transforms[index]) for index in suspect_indices)
    else:  # No transform is at fault, which leaves the policy.
        suspects = [step.policy]
        name = name_of_policy(step.policy)

    for attribute in changed_attributes:
        if any(isinstance(suspect, nn.Module) and attribute.module in suspect.modules() for suspect in suspects):
            refuse_hidden_state(attribute)
    if faulty_index is not None and faulty_index in step.skipped:  # The step skips a transform that has raised.
        refuse(
            name,
            "it needs more than one observation, such as a reward or a memory of earlier steps. "
            f"On one observation it raises {step.skipped[faulty_index]!r:.200}",
            _HOW_TO_DECLARE_STATE,
        )
    if isinstance(problem, Exception) and not suspect_indices:
        refuse(
            name,
            f"on a batch of observations it raises {problem!r:.300}",
            "Let it read only observations, and work on a batch of any size: index from the end, as in x[..., 0]",
        )
    refuse(
        name,
        "it gives other results in the program than in the env. It may have a memory, draw random numbers, mix the "
        "frames of a batch, or treat an episode's first observation differently, as a transform without a _reset does",
        "Make its result depend only on its inputs, and index those from the end, as in x[..., 0]",
    )


def refuse_hidden_state(attribute: Attribute) -> NoReturn:
    """Refuse the export because the action depends on `attribute`, which changes from step to step."""
    cause = f"it has a memory of its own, in its attribute {attribute.name!r}, and the action depends on that"
    refuse(type(attribute.module).__name__, cause, _HOW_TO_DECLARE_STATE)


def name_of_policy(policy: Any) -> str:
    """Describe `policy` for an error. A plain `TensorDictModule` is named after what it wraps."""
    inner = policy.module if type(policy) is TensorDictModule else policy
    return f"The policy ({getattr(inner, '__name__', type(inner).__name__)})"


def _find_first_faulty_transform(step: Step, problem: Problem) -> int | None:
    """Return the index of the first transform after which a step's data has a wrong value or lacks a needed key.

    Record and compare the first transform alone, then the first two, and so on, each time without the policy.
    """
    parts = step.batched_parts
    declared_inputs = list(getattr(step.policy, "in_keys", ()))
    for transform in parts.transforms:
        declared_inputs += transform.in_keys or ()
    # The recording has these keys, but `Step.observe` isn't meant to give them.
    action_and_done_keys = {*parts.action_spec.keys(True), *parts.done_spec.keys(True)}

    def is_needed(key: NestedKey) -> bool:
        is_declared = any(is_under(key, declared) for declared in declared_inputs)
        is_named_in_error = repr(key) in str(problem)  # Code that reads an undeclared key fails with a `KeyError`.
        return key not in action_and_done_keys and (is_declared or is_named_in_error)

    for index in range(len(parts.transforms)):
        partial_parts, recording = record(parts.with_first_transforms(index + 1), policy=None)
        partial_step = Step(partial_parts, policy=None)
        for time, data in _replay(recording, partial_step.observe):
            expected = recording.policy_data[:, time]
            keys = list(expected.keys(True, True))
            missing_keys = [key for key in keys if key not in data]
            if _any_key_differs(data, expected, keys) or any(is_needed(key) for key in missing_keys):
                return index
    return None


def _may_change_actions(transform: Transform) -> bool:
    """Whether `transform` declares keys of actions, or has the user's own code for the inverse direction."""
    package, _, _ = type(transform)._inv_call.__module__.partition(".")
    return bool(transform.in_keys_inv) or package not in ("torchrl", "mps_transforms")
