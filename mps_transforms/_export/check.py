"""Comparing a step, and then its exported program, with a recording of the real transforms and the real policy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.export import ExportedProgram
from torchrl.envs import TensorDictPrimer

from .._transfer.paths import path_of
from .playback import EPISODES, STEPS, Recording
from .program import MEMORY, argument_name
from .step import Slot, Step, within_bounds

_TOLERANCE = 1e-3  # Relative to the largest value of a tensor. A batch is rounded differently than a single frame.


class Difference(Enum):
    POLICY_DATA = auto()  # The policy reads or writes other values than in the recording.
    ACTIONS = auto()  # The policy's data is right, but the simulator would get other actions.
    TRACE = auto()  # The step is right, but its exported program isn't.


def observations_at(recording: Recording, time: int) -> dict[NestedKey, Tensor]:
    """The raw observations of one step, as a batch with a row for each episode."""
    return dict(recording.observations[:, time].items(True, True))


def replay(
    recording: Recording, take_step: Callable[[dict, dict], tuple[Any, dict[Slot, Tensor]]]
) -> Iterator[tuple[int, Any]]:
    """Yield the time and the result of `take_step(observations, state)` for each step, and then for each backwards.

    On the way back, each step gets the state that it had on the way forth. So a part that keeps a state of its own
    gives another result then, even if it clears that state at the start of an episode.
    """
    states: list[dict[Slot, Tensor]] = [{}]
    for time in range(STEPS):
        result, state = take_step(observations_at(recording, time), states[time])
        states.append(state)
        yield time, result
    for time in reversed(range(STEPS)):
        yield time, take_step(observations_at(recording, time), states[time])[0]


def difference_of_step(step: Step, recording: Recording) -> Difference | None:
    """Where `step` first differs from the recording, if it does.

    The policy's own data is compared too. It shows a difference that a discrete or a clipped action may hide.
    """

    def take_step(observations: dict, state: dict) -> tuple[Any, dict[Slot, Tensor]]:
        outcome = step(observations, state)
        return outcome, outcome.state

    for time, outcome in replay(recording, take_step):
        if differing_keys(outcome.policy_data, recording.policy_data[:, time], _keys_to_compare(step)):
            return Difference.POLICY_DATA
        if not _actions_agree(step, outcome.actions, recording.actions[:, time]):
            return Difference.ACTIONS
    return None


def difference_of_program(program: ExportedProgram, step: Step, recording: Recording) -> Difference | None:
    """Whether `program` gives other actions than the recorded ones, for a batch of episodes or for a single one."""
    act, examples = program.module(), program.example_inputs[1]
    has_memory = program.call_spec.out_spec.type is tuple
    for rows in (slice(EPISODES), EPISODES - 1):
        memory = {MEMORY: torch.zeros_like(examples[MEMORY][rows])} if has_memory else {}
        for time in range(STEPS):
            raw = {argument_name(key): value[rows] for key, value in observations_at(recording, time).items()}
            inputs = raw | memory
            action = act(**{name: inputs[name] for name in examples})
            if has_memory:
                action, memory[MEMORY] = action
            right = recording.actions[rows, time]
            keys = right.keys(True, True)
            actions = {key: action[argument_name(key)] if isinstance(action, dict) else action for key in keys}
            if not _actions_agree(step, actions, right):
                return Difference.TRACE
    return None


def _keys_to_compare(step: Step) -> list[NestedKey]:
    """The actions, and the keys that the policy says it reads or writes.

    A primer's keys are left out, since they may hold noise for exploration. So are log-probabilities, which rounding
    changes too much near a bound.
    """
    primers = [each for each in step.front.transforms if isinstance(each, TensorDictPrimer)]
    primed = {key for primer in primers for key in primer.primers.keys(True)}
    keys = list(step.front.actions.keys(True, True))
    keys += [*getattr(step.policy, "in_keys", ()), *getattr(step.policy, "out_keys", ())]
    return [key for key in keys if key not in primed and not path_of(key)[-1].endswith("log_prob")]


def differing_keys(ours: TensorDictBase, right: TensorDictBase, keys: list[NestedKey]) -> list[NestedKey]:
    """Those of `keys` that both tensordicts have, with different tensors."""
    ours, right = (data.select(*keys, strict=False) for data in (ours, right))
    shared = [key for key in ours.keys(True, True) if key in right.keys(True, True)]
    return [key for key in shared if not _is_close(ours.get(key), right.get(key))]


def _actions_agree(step: Step, actions: dict[NestedKey, Tensor], right: TensorDictBase) -> bool:
    specs = step.front.actions
    return all(_is_close(value, within_bounds(right[key], specs[key])) for key, value in actions.items())


def _is_close(ours: Tensor, right: Tensor) -> bool:
    if ours.numel() != right.numel():
        return False
    ours = ours.reshape(right.shape)
    if not right.is_floating_point() or not right.numel():
        return torch.equal(ours.to(right.dtype), right)
    largest = right.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(ours.double(), right.double(), rtol=0, atol=_TOLERANCE * largest + 1e-6, equal_nan=True)
