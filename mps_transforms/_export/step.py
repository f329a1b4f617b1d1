"""`Step`: the module that `export_policy` traces. It goes from the simulator's observations to its actions.

The *simulator* is the env beneath all TorchRL transforms, and `EnvParts` holds its specs and those transforms. A step
must be a pure function to be traced. So each stateful transform that the export knows, such as `CatFrames`, is
replaced by a `StatelessEquivalent`, and the state is an argument and a result. To *narrow* is to convert float64 to
float32, which this package's `DeviceCast` transform does before the policy sees the data.
"""

from __future__ import annotations

from collections import UserDict
from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl import envs
from torchrl.data import Bounded, TensorSpec
from torchrl.envs import Compose, Transform

from .._transfer.layers import flatten
from .._transfer.tensors import WIDE_TO_NARROW, narrow
from .._transfer.trees import spec_keys
from .._transforms.casts import DeviceCast
from .env_parts import EnvParts, first_of_batch, has_undeclared_keys, index_of_raising_transform, name_of, refuse
from .memory import StatelessEquivalent, TransformState, stateless_equivalent_of
from .recording import make_fake_env


class StateKey(NamedTuple):
    """The name of one tensor in a step's state: the transform that it belongs to, and its key in the env's data."""

    transform_index: int
    key: NestedKey


State = dict[StateKey, Tensor]

HAS_STARTED = StateKey(-1, "has_started")
"""A flag in the state that is false at an episode's first step. It belongs to no transform, hence the index -1."""


class StepResult(NamedTuple):
    """The actions for the simulator, the state for the next step, and the tensordict as the policy left it."""

    actions: dict[NestedKey, Tensor]
    state: State
    policy_data: TensorDictBase


class Step(nn.Module):
    """Runs copies of an env's transforms, then a policy, then the inverse transforms. Data has one batch dimension.

    A transform that raises when it gets only an observation, as `RewardSum` does, is skipped from then on. The caller
    must check that the actions are right without it.

    Attributes:
        parts: The specs of a single env, and the user's own transforms.
        batched_parts: The parts as they were given, with the env's batch dimensions and sub-envs.
        transforms: A copy of each of the user's transforms, at the same index.
        skipped: Maps the index of each transform that is skipped for observations to the error that it raised.
    """

    def __init__(self, parts: EnvParts, policy: Any) -> None:
        super().__init__()
        self.batched_parts = parts
        self.parts = parts.unbatched()
        self.policy = policy
        copies = self.parts.copy_transforms()
        for copy in copies:
            if isinstance(copy, envs.TensorDictPrimer):  # Its specs have the batch dimensions of the user's env.
                copy.primers = first_of_batch(copy.primers)
        # Transforms refer to their env weakly, so keep it alive. As a submodule, it would become part of the trace.
        vars(self)["_env"] = _make_parent_env(self.parts, copies)
        self._equivalents: dict[int, StatelessEquivalent] = {}  # By the index of the transform that each replaces.
        for index, copy in enumerate(copies):
            equivalent = stateless_equivalent_of(copy)
            if equivalent is not None:
                self._equivalents[index] = equivalent
        self.transforms = nn.ModuleList(_make_traceable(copy) for copy in copies)
        # After a trace, `torch.export` restores each plain dict of a module. A `UserDict` keeps what the trace added.
        self.skipped: UserDict[int, Exception] = UserDict()
        self._skipped_for_actions: UserDict[int, Exception] = UserDict()

    @property
    def has_state(self) -> bool:
        return bool(self._equivalents)

    def forward(self, observations: dict[NestedKey, Tensor], state: State) -> StepResult:
        """Take one step. Any tensor that `state` lacks gets the value with which an episode starts."""
        data, state = self.observe(observations, state)
        data.update(self.policy(data))
        policy_data = data.copy()
        for index, equivalent in self._equivalents.items():
            next_state = equivalent.after_policy(data, _get_transform_state(state, index))
            _set_transform_state(state, index, next_state)
        for index in reversed(range(len(self.transforms))):
            data = self._run_transform(index, data, is_inverse=True)
        specs = self.parts.action_spec
        actions = {key: clip_to_spec(data[key], specs[key]) for key in spec_keys(specs)}
        return StepResult(actions, state, policy_data)

    def observe(self, observations: dict[NestedKey, Tensor], state: State) -> tuple[TensorDictBase, State]:
        """Run the transforms on `observations`. Return the policy's input, and the state after the transforms."""
        batch_size = next(iter(observations.values())).shape[:1]
        data = TensorDict({key: value.clone() for key, value in observations.items()}, batch_size)
        has_started = state.get(HAS_STARTED, torch.zeros(batch_size, dtype=torch.bool))
        new_state = {HAS_STARTED: torch.ones(batch_size, dtype=torch.bool)}
        for index in range(len(self.transforms)):
            if index in self._equivalents:
                old_state = _get_transform_state(state, index)
                transform_state = self._equivalents[index].before_policy(data, old_state, is_first=~has_started)
                _set_transform_state(new_state, index, transform_state)
            else:
                data = self._run_transform(index, data, is_inverse=False)
        return data, new_state

    def _run_transform(self, index: int, data: TensorDictBase, is_inverse: bool) -> TensorDictBase:
        """Run one transform on observations, or with `is_inverse` on actions. Skip it if it raises, or has before."""
        transform: Transform = self.transforms[index]
        original = self.parts.transforms[index]
        if isinstance(transform, DeviceCast):  # All data is on the CPU, so narrowing is all that it has to do.
            return data if is_inverse else data.apply(narrow)
        skipped = self._skipped_for_actions if is_inverse else self.skipped
        if index not in skipped:
            try:
                if is_inverse:
                    return transform.inv(data)
                # An env calls `_step`, whereas `forward` is for replay buffers. The previous step's data is unknown.
                return transform._step(data.empty(), data.copy())
            except Exception as error:
                # The user's code ran before the trace, so it probably branches on a value. It may have an effect on
                # values that the export's check doesn't meet, and with undeclared keys nothing would reveal that.
                if torch.compiler.is_exporting() and has_undeclared_keys(original):
                    refuse_untraceable(name_of(original), error)
                skipped[index] = error
        # Remove the skipped transform's outputs, so that whatever needs them fails and can't use untransformed values.
        output_keys = original.in_keys_inv if is_inverse else original.out_keys
        return data.exclude(*(output_keys or ()))


def refuse_untraceable(name: str, error: Exception) -> NoReturn:
    """Refuse the export of the transform or policy called `name`, which raised `error` while it was traced."""
    first_line, _, _ = str(error).strip().partition("\n")
    refuse(
        name,
        f"torch.export can't trace it ({first_line:.200})",
        "Use only tensor operations in it, with torch.where in the place of an `if` on a value",
    )


def clip_to_spec(action: Tensor, spec: TensorSpec) -> Tensor:
    """Narrow `action`, and clip it to the bounds of `spec` if there are any."""
    if not isinstance(spec, Bounded):
        return narrow(action)
    low, high = (bound.to(WIDE_TO_NARROW.get(bound.dtype, bound.dtype)) for bound in spec.space)
    return action.to(low.dtype).maximum(low).minimum(high)


def _get_transform_state(state: State, index: int) -> TransformState:
    return {name.key: value for name, value in state.items() if name.transform_index == index}


def _set_transform_state(state: State, index: int, transform_state: TransformState) -> None:
    for key, value in transform_state.items():
        state[StateKey(index, key)] = value


def _make_parent_env(parts: EnvParts, copies: list[Transform]) -> envs.EnvBase:
    """Put `copies` in an env with the simulator's specs, since a transform may read the specs of its parent."""
    env, _ = make_fake_env(parts, copies)
    try:
        _ = env.specs  # Making the specs runs each transform on them, which fails if it was set up for a batch.
    except Exception as error:
        index = index_of_raising_transform(error, copies)
        if index is None:
            raise
        cause = f"it fits only a batch of envs ({error!r:.200})"
        refuse(name_of(parts.transforms[index]), cause, "Give all envs the same statistics and settings")
    return env


def _make_traceable(transform: Transform) -> Transform:
    """Return the module that stands for `transform`, which is a copy and may be changed, in the traced step."""
    if isinstance(transform, envs.CatFrames) and stateless_equivalent_of(transform) is not None:
        return Transform()  # Its equivalent does the work, and a trace would fail on its uninitialised buffers.
    if isinstance(transform, envs.VecNormV2) and transform.stateful:
        fixed_normalisers = flatten(transform.to_observation_norm())
        transform = Compose(*(normaliser.clone() for normaliser in fixed_normalisers))
    for leaf in flatten(transform):
        leaf.set_missing_tolerance(True)  # The data has no reward, which a transform may list among its `in_keys`.
    return transform
