"""Recording the actions that an exported policy must reproduce. `export_policy` checks its result against them.

The *simulator* is the env beneath all TorchRL transforms. An export must not step the user's simulator, so a
`FakeSimulator` with the same specs gives random observations instead. Copies of the user's transforms and policy run
on top of it, in an ordinary `TransformedEnv`. `EnvParts` holds the simulator's specs and the user's transforms.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, TensorSpec, Unbounded
from torchrl.envs import Compose, EnvBase, SerialEnv, Transform, TransformedEnv

from .._transfer.devices import CPU
from .._transforms.norm import ObservationNorm
from .env_parts import (
    EnvParts,
    first_of_batch,
    has_undeclared_keys,
    index_of_raising_transform,
    keys_written,
    name_of,
    refuse,
)

EPISODES = 2
STEPS = 8  # In each episode.

Policy = Callable[[TensorDictBase], TensorDictBase]

_WIDEST_REAL_RANGE = 1e4  # Wider bounds, such as CartPole's 3.4e38, only mean that the observation is unbounded.


class Recording(NamedTuple):
    """What happened in one env, which is the first of a batch. Each tensordict has the shape `(EPISODES, STEPS)`.

    Attributes:
        observations: The simulator's last observation before the policy acted.
        policy_data: What the policy returned, which includes its inputs.
        actions: The first action that the simulator got after the policy acted.
        action_repeats: How many steps the simulator took for each action of the policy, as with a frame skip.
    """

    observations: TensorDictBase
    policy_data: TensorDictBase
    actions: TensorDictBase
    action_repeats: int

    def observations_at(self, time: int) -> dict[NestedKey, Tensor]:
        """Return the simulator's observations at one step, as a batch with a row for each episode."""
        return dict(self.observations[:, time].items(True, True))


def record(parts: EnvParts, policy: Policy | None) -> tuple[EnvParts, Recording]:
    """Play `EPISODES` episodes on a fake simulator, with random actions if `policy` is `None`.

    A transform may fail because it uses the real simulator. If it can't affect the action, the recording starts again
    without it. The parts that are returned list such transforms in `need_simulator`.
    """
    while True:
        copies = parts.copy_transforms()
        try:
            env, simulator = make_fake_env(parts, copies)
            return parts, _play(env, simulator, policy)
        except Exception as error:
            index = index_of_raising_transform(error, copies)
            if index is None or parts.transforms[index] in parts.need_simulator:
                raise
            failed = parts.transforms[index]
            _check_can_be_left_out(parts, failed, error)
            parts = dataclasses.replace(parts, need_simulator=parts.need_simulator | {failed})


def make_fake_env(parts: EnvParts, copies: list[Transform]) -> tuple[EnvBase, FakeSimulator]:
    """Build an env like the user's from fake simulators and `copies`, which are copies of `parts.transforms`.

    Return the env and its fake simulator. If the env has sub-envs, that is the simulator of the first.
    """
    normalisers = [copy for copy in copies if isinstance(copy, ObservationNorm)]
    simulator = FakeSimulator(parts, normalisers)
    inner_copies = copies[: parts.sub_env_transform_count]
    outer_copies = copies[parts.sub_env_transform_count :]
    if not parts.sub_env_count:
        return TransformedEnv(simulator, Compose(*outer_copies)), simulator

    # Only the first sub-env is recorded. The others give the batch the size that the outer transforms expect.
    sub_envs = [TransformedEnv(simulator, Compose(*inner_copies))]
    inner_parts = parts.with_first_transforms(len(inner_copies))
    for _ in range(parts.sub_env_count - 1):
        other_simulator = FakeSimulator(parts, normalisers=[])
        sub_envs.append(TransformedEnv(other_simulator, Compose(*inner_parts.copy_transforms())))
    batch = SerialEnv(parts.sub_env_count, [lambda sub_env=sub_env: sub_env for sub_env in sub_envs])
    return TransformedEnv(batch, Compose(*outer_copies)), simulator


class FakeSimulator(EnvBase):
    """An env with the simulator's specs. It gives random observations, and keeps the actions that it gets.

    The statistics of `normalisers` tell it the scale of the real observations. Its episodes never end.
    """

    def __init__(self, parts: EnvParts, normalisers: list[ObservationNorm]) -> None:
        super().__init__(batch_size=parts.observation_spec.shape, device=CPU)
        self.full_observation_spec = parts.observation_spec.clone()
        self.full_action_spec = parts.action_spec.clone()
        self.full_reward_spec = parts.reward_spec.clone()
        self.full_done_spec = parts.done_spec.clone()
        # If two normalisers read one key, only the first sees the simulator's values. In reverse order, it wins.
        self._normaliser_by_key = {norm.in_keys[0]: norm for norm in reversed(normalisers) if norm.in_keys}
        self.last_observation = self.full_observation_spec.zero()
        self.actions: list[TensorDictBase] = []

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        return self._observe()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.actions.append(tensordict.select(*self.action_keys).clone())
        return self._observe().update(self.full_reward_spec.rand())

    def _set_seed(self, seed: int | None) -> None:
        """Do nothing, since the observations come from PyTorch's global generator."""

    def _observe(self) -> TensorDictBase:
        """Draw a new observation, and return a copy of it with all done flags false."""
        self.last_observation = self.full_observation_spec.zero()
        for key, spec in self.full_observation_spec.items(True, True):
            if not isinstance(self.last_observation.get(key), Tensor):
                continue
            if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
                value = self._random_floats(key, spec)
            else:
                value = self._random_discrete(spec)
            self.last_observation.set(key, spec.project(value))
        return self.last_observation.clone().update(self.full_done_spec.zero())

    def _random_floats(self, key: NestedKey, spec: TensorSpec) -> Tensor:
        """Draw values on the scale that the policy was trained on. A saturated policy would hide a wrong export."""
        standard_normal = torch.randn(spec.shape, dtype=spec.dtype)
        frame_shape = spec.shape[self.ndim :]
        norm = self._normaliser_by_key.get(key)
        if norm is not None and norm.initialized and norm.loc.shape == frame_shape:
            return norm._inv_apply_transform(standard_normal)  # The normaliser turns this into `standard_normal` again.
        if isinstance(spec, Bounded) and (spec.space.high - spec.space.low).max() < _WIDEST_REAL_RANGE:
            return spec.rand()
        return standard_normal

    def _random_discrete(self, spec: TensorSpec) -> Tensor:
        """Draw a value from `spec`. No vector is all zeros, since it may be an action mask, which must allow one."""
        value = spec.rand()
        if value.ndim > self.ndim:
            is_all_zeros = ~value.bool().any(-1)
            value[..., 0] += is_all_zeros
        return value


def _play(env: EnvBase, simulator: FakeSimulator, policy: Policy | None) -> Recording:
    observations, policy_data, actions = [], [], []
    for _ in range(EPISODES):
        data = env.reset()
        for _ in range(STEPS):
            observations.append(first_of_batch(simulator.last_observation))
            data.update(policy(data) if policy is not None else env.full_action_spec.rand())
            policy_data.append(first_of_batch(data.clone()))
            simulator.actions.clear()
            data = env.step_mdp(env.step(data))
            actions.append(first_of_batch(simulator.actions[0]))
    action_repeats = len(simulator.actions)
    return Recording(_stack_steps(observations), _stack_steps(policy_data), _stack_steps(actions), action_repeats)


def _stack_steps(steps: list[TensorDictBase]) -> TensorDictBase:
    """Stack the keys that all `steps` have. An episode's first step lacks any key that only `env.step` writes."""
    keys_by_step = [set(step.keys(True, True)) for step in steps]
    common_keys = set.intersection(*keys_by_step)
    return torch.stack([step.select(*common_keys) for step in steps]).view(EPISODES, STEPS)


def _check_can_be_left_out(parts: EnvParts, transform: Transform, error: Exception) -> None:
    """Refuse the export if `transform`, which has raised `error`, might change an observation or an action."""
    if has_undeclared_keys(transform):
        # Only its methods show what it does. A transform that overrides none of these acts only at a reset.
        step_methods = ("_call", "_step", "_inv_call")
        may_matter = any(getattr(type(transform), name) is not getattr(Transform, name) for name in step_methods)
    else:
        # It matters if it overwrites an existing key other than a reward or a done flag. If it only adds a key and the
        # policy needs that, the policy fails on the missing key, so no wrong action goes unnoticed.
        existing_keys = {*parts.observation_spec.keys(True), *parts.action_spec.keys(True), *(transform.in_keys or ())}
        reward_and_done_keys = {*parts.reward_spec.keys(True), *parts.done_spec.keys(True)}
        overwritten_keys = existing_keys & set(keys_written(transform))
        may_matter = bool(overwritten_keys - reward_and_done_keys)
    if may_matter:
        refuse(
            name_of(transform),
            f"it fails without the real simulator, with {error!r:.200}",
            "If the policy needs what it reads, let the simulator give that as an observation. If it changes only "
            "rewards, give it in_keys=['reward'] and out_keys=['reward']",
        )
