"""`Step`: one step from raw observations to actions, as a pure function that PyTorch can trace."""

from __future__ import annotations

from collections import UserDict
from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl import envs
from torchrl.data import Bounded, TensorSpec
from torchrl.envs import Compose, Transform

from .. import _upstream
from .._transfer.layers import flatten
from .._transfer.tensors import NARROW, narrow
from .._transfer.trees import spec_keys
from .._transforms.casts import DeviceCast
from .front import Front, hides_its_keys, name_of, raiser_of, refuse, without_batch
from .memory import memory_of
from .playback import env_around_playback

Slot = tuple[int, NestedKey]
"""Names one tensor of the state: the index of its transform, and its key."""

HAS_STARTED: Slot = (-1, "has_started")
"""The tensor of the state that is false at an episode's first step."""


class Outcome(NamedTuple):
    actions: dict[NestedKey, Tensor]
    state: dict[Slot, Tensor]
    policy_data: TensorDictBase


class Step(nn.Module):
    """Copies of an env's transforms around a policy. Every tensor has one batch dimension.

    A transform that can't run on an observation alone, such as one that sums rewards, is left out. Whether the
    actions are right without it is for the caller to check.

    Attributes:
        front: The specs of one env, and the user's transforms.
        transforms: A copy of each of those transforms.
        left_out: By the index of a transform, the error for which it is left out.
    """

    def __init__(self, front: Front, policy: Any) -> None:
        super().__init__()
        self.front = front.of_one_env()
        self.policy = policy
        copies = [_for_one_env(each) for each in self.front.copies()]
        vars(self)["_env"] = _host(self.front, copies)  # It isn't a submodule, so that a trace doesn't look into it.
        self._memories = {index: memory for index, each in enumerate(copies) if (memory := memory_of(each))}
        self.transforms = nn.ModuleList(_traceable(each) for each in copies)
        # After a trace, torch.export restores each plain dict of a module, which would lose what the trace added.
        self.left_out: UserDict[int, Exception] = UserDict()
        self._left_out_of_actions: UserDict[int, Exception] = UserDict()

    @property
    def has_declared_state(self) -> bool:
        return bool(self._memories)

    def forward(self, observations: dict[NestedKey, Tensor], state: dict[Slot, Tensor]) -> Outcome:
        """Take one step. A slot that `state` lacks has the value with which an episode starts."""
        data, state = self.observe(observations, state)
        data.update(self.policy(data))
        policy_data = data.copy()
        for index, memory in self._memories.items():
            own_state = memory.after_policy(data, _state_of(index, state))
            state.update({(index, key): value for key, value in own_state.items()})
        for index in reversed(range(len(self.transforms))):
            data = self._run(index, data, is_inverse=True)
        specs = self.front.actions
        actions = {key: within_bounds(data[key], specs[key]) for key in spec_keys(specs)}
        return Outcome(actions, state, policy_data)

    def observe(
        self, observations: dict[NestedKey, Tensor], state: dict[Slot, Tensor]
    ) -> tuple[TensorDictBase, dict[Slot, Tensor]]:
        """What the policy gets, and the state after the transforms."""
        batch_size = next(iter(observations.values())).shape[:1]
        data = TensorDict({key: value.clone() for key, value in observations.items()}, batch_size)
        has_started = state.get(HAS_STARTED, torch.zeros(batch_size, dtype=torch.bool))
        new_state = {HAS_STARTED: torch.ones(batch_size, dtype=torch.bool)}
        for index in range(len(self.transforms)):
            if index in self._memories:
                own_state = self._memories[index].recall(data, _state_of(index, state), ~has_started)
                new_state.update({(index, key): value for key, value in own_state.items()})
            else:
                data = self._run(index, data, is_inverse=False)
        return data, new_state

    def _run(self, index: int, data: TensorDictBase, is_inverse: bool) -> TensorDictBase:
        """Run one transform on observations, or with `is_inverse` on actions."""
        transform: Transform = self.transforms[index]
        if isinstance(transform, DeviceCast):
            return data if is_inverse else data.apply(narrow)
        failures = self._left_out_of_actions if is_inverse else self.left_out
        if index not in failures:
            try:
                if is_inverse:
                    return transform.inv(data)
                return _upstream.step_transform(transform, data.empty(), data.copy())
            except Exception as error:
                self._check_may_be_left_out(index, error)
                failures[index] = error
        # Without the keys that it would have written, whatever needs them fails, and can't use stale values.
        original = self.front.transforms[index]
        return data.exclude(*((original.in_keys_inv if is_inverse else original.out_keys) or ()))

    def _check_may_be_left_out(self, index: int, error: Exception) -> None:
        """Refuse the user's code if it runs and only can't be traced: it may branch on a value that no check meets."""
        original = self.front.transforms[index]
        if torch.compiler.is_exporting() and hides_its_keys(original):
            refuse_untraceable(name_of(original), error)


def refuse_untraceable(name: str, error: Exception) -> NoReturn:
    cause = str(error).strip().partition("\n")[0]
    refuse(
        name,
        f"torch.export can't trace it ({cause:.200})",
        "Use only tensor operations in it, with torch.where in the place of an `if` on a value",
    )


def within_bounds(action: Tensor, spec: TensorSpec) -> Tensor:
    """`action` clipped to the bounds of `spec`, in a dtype no wider than float32."""
    if not isinstance(spec, Bounded):
        return narrow(action)
    low, high = (end.to(NARROW.get(end.dtype, end.dtype)) for end in spec.space)
    return action.to(low.dtype).maximum(low).minimum(high)


def _state_of(index: int, state: dict[Slot, Tensor]) -> dict[NestedKey, Tensor]:
    return {key: value for (owner, key), value in state.items() if owner == index}


def _for_one_env(transform: Transform) -> Transform:
    if isinstance(transform, envs.TensorDictPrimer):
        transform.primers = without_batch(transform.primers)
    return transform


def _host(front: Front, copies: list[Transform]) -> envs.EnvBase:
    """An env for `copies`, since a transform may read its parent's specs."""
    env, _ = env_around_playback(front, copies)
    try:
        _ = env.specs
    except Exception as error:
        index = raiser_of(error, copies)
        if index is None:
            raise
        cause = f"it fits only a batch of envs ({error!r:.200})"
        refuse(name_of(front.transforms[index]), cause, "Give all envs the same statistics and settings")
    return env


def _traceable(transform: Transform) -> Transform:
    if isinstance(transform, envs.CatFrames) and memory_of(transform) is not None:
        return Transform()  # Its `Memory` does its job, and a trace would fail on its empty buffers.
    if isinstance(transform, envs.VecNormV2) and transform.stateful:
        transform = Compose(*(each.clone() for each in flatten(transform.to_observation_norm())))
    for each in flatten(transform):
        each.set_missing_tolerance(True)
    return transform
