"""Running copies of the real transforms and the real policy on made-up observations, to learn the right actions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, TensorSpec, Unbounded
from torchrl.envs import Compose, EnvBase, SerialEnv, Transform, TransformedEnv

from .. import _upstream
from .._transfer.devices import CPU
from .._transforms.norm import ObservationNorm
from .front import Front, hides_its_keys, keys_written, name_of, raiser_of, refuse

EPISODES, STEPS = 2, 8

Policy = Callable[[TensorDictBase], TensorDictBase]

_WIDEST_RANGE = 1e4  # Wider bounds only say that there are none, as CartPole's 3.4e38 does.


class Recording(NamedTuple):
    """What happened in one env. Each tensordict has the shape `(EPISODES, STEPS)`.

    Attributes:
        observations: The simulator's last observation before the policy acted.
        policy_data: What the policy returned, which includes its inputs.
        actions: The first action that the simulator got after that.
        simulator_steps: How many steps the simulator took for each action of the policy.
    """

    observations: TensorDictBase
    policy_data: TensorDictBase
    actions: TensorDictBase
    simulator_steps: int


class Playback(EnvBase):
    """Takes the place of the simulator. It gives random observations, and notes the actions that it gets."""

    def __init__(self, front: Front, normalisers: list[ObservationNorm]) -> None:
        super().__init__(batch_size=front.observations.shape, device=CPU)
        self.full_observation_spec = front.observations.clone()
        self.full_action_spec = front.actions.clone()
        self.full_reward_spec = front.rewards.clone()
        self.full_done_spec = front.dones.clone()
        self._normaliser_of = {norm.in_keys[0]: norm for norm in reversed(normalisers) if norm.in_keys}
        self.last_observation = self.full_observation_spec.zero()
        self.actions: list[TensorDictBase] = []

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        self.last_observation = self.full_observation_spec.zero()
        for key, spec in self.full_observation_spec.items(True, True):
            if isinstance(self.last_observation.get(key), Tensor):
                self.last_observation.set(key, self._random_value(key, spec))
        return self.last_observation.clone().update(self.full_done_spec.zero())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.actions.append(tensordict.select(*self.action_keys).clone())
        return self._reset(None).update(self.full_reward_spec.rand())

    def _set_seed(self, seed: int | None) -> None:
        """The values come from PyTorch's global generator."""

    def _random_value(self, key: NestedKey, spec: TensorSpec) -> Tensor:
        """A value on the scale that the policy is used to, since a saturated policy would hide a difference."""
        if not (isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point):
            value = spec.rand()
            if value.ndim > self.ndim:  # It may be a mask of actions, which must allow one.
                value[..., 0] += ~value.bool().any(-1)
            return spec.project(value)
        value = torch.randn(spec.shape, dtype=spec.dtype)
        norm = self._normaliser_of.get(key)
        if norm is not None and norm.initialized and norm.loc.shape == spec.shape[self.ndim :]:
            value = _upstream.invert_transform(norm, value)
        elif isinstance(spec, Bounded) and (spec.space.high - spec.space.low).max() < _WIDEST_RANGE:
            value = spec.rand()
        return spec.project(value)


def env_around_playback(front: Front, copies: list[Transform]) -> tuple[EnvBase, Playback]:
    """An env with `copies` in the place of the transforms of `front`, and the playback of its first member."""
    playback = Playback(front, [each for each in copies if isinstance(each, ObservationNorm)])
    inner, outer = copies[: front.member_transforms], copies[front.member_transforms :]
    if not front.members:
        return TransformedEnv(playback, Compose(*outer)), playback
    members = [TransformedEnv(playback, Compose(*inner))]
    for _ in range(front.members - 1):
        members.append(TransformedEnv(Playback(front, []), Compose(*front.with_first(len(inner)).copies())))
    batch = SerialEnv(front.members, [lambda member=member: member for member in members])
    return TransformedEnv(batch, Compose(*outer)), playback


def record(front: Front, policy: Policy | None) -> tuple[Front, Recording]:
    """Play two episodes, with random actions if `policy` is `None`.

    The front that is returned says which transforms had to be left out.
    """
    while True:
        copies = front.copies()
        try:
            return front, _play(*env_around_playback(front, copies), policy)
        except Exception as error:
            index = raiser_of(error, copies)
            if index is None or front.transforms[index] in front.needs_simulator:
                raise
            _check_may_be_left_out(front, front.transforms[index], error)
            front = dataclasses.replace(front, needs_simulator=front.needs_simulator | {front.transforms[index]})


def _play(env: EnvBase, playback: Playback, policy: Policy | None) -> Recording:
    observations, policy_data, actions = [], [], []
    for _ in range(EPISODES):
        data = env.reset()
        for _ in range(STEPS):
            observations.append(_first_env(playback.last_observation))
            data.update(policy(data) if policy is not None else env.full_action_spec.rand())
            policy_data.append(_first_env(data.clone()))
            playback.actions.clear()
            data = env.step_mdp(env.step(data))
            actions.append(_first_env(playback.actions[0]))
    return Recording(_stacked(observations), _stacked(policy_data), _stacked(actions), len(playback.actions))


def _first_env(data: TensorDictBase) -> TensorDictBase:
    return data[(0,) * data.ndim] if data.ndim else data


def _stacked(steps: list[TensorDictBase]) -> TensorDictBase:
    """The tensors that all `steps` have. A first step has none of what a step leaves for the next."""
    keys = set.intersection(*(set(step.keys(True, True)) for step in steps))
    return torch.stack([step.select(*keys) for step in steps]).view(EPISODES, STEPS)


def _check_may_be_left_out(front: Front, transform: Transform, error: Exception) -> None:
    """Refuse a transform that can't be run here, unless it can't change an observation or an action."""
    if hides_its_keys(transform):
        may_matter = _upstream.acts_at_each_step(transform)
    else:
        existing = {*front.observations.keys(True), *front.actions.keys(True), *(transform.in_keys or ())}
        outcomes = {*front.rewards.keys(True), *front.dones.keys(True)}
        may_matter = bool((existing - outcomes) & set(keys_written(transform)))
    if may_matter:
        refuse(
            name_of(transform),
            f"it fails without the real simulator, with {error!r:.200}",
            "If the policy needs what it reads, let the simulator give that as an observation. If it changes only "
            "rewards, give it in_keys=['reward'] and out_keys=['reward']",
        )
