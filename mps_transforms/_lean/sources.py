"""Gymnasium simulators, stepped directly: one, the members of a `SerialEnv`, or a vector env."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torchrl.data import Bounded, Categorical, OneHot, Unbounded
from torchrl.envs import GymEnv, GymWrapper, SerialEnv

from .. import _upstream
from .._builder import gymnasium_envs
from .._transfer.tensors import NUMPY_DTYPES
from .._transfer.trees import path_of
from .._transfer.users_code import is_stock
from .stack import Source
from .values import Unsupported, Values, stack

_FLAGS = ("done", "terminated", "truncated")
_FLAGS_OF = {(a, b): np.array([[a or b], [a], [b]]) for a in (False, True) for b in (False, True)}


class Adapter:
    """What TorchRL's adapter of one Gymnasium env does, less its checks and its tensordicts."""

    def __init__(self, env: Any) -> None:
        _check_code(env)
        _check_specs(env)
        self.gym, self.shape, self._env = _upstream.wrapped(env), env.batch_size, env
        spec, leaves = env.full_action_spec["action"], env.observation_spec.items(True, True)
        self.is_one_hot = type(spec) is OneHot
        choices = spec.shape[:-1] if self.is_one_hot else spec.shape if type(spec) is Categorical else None
        self._is_number = not self.shape and choices is not None and choices.numel() == 1
        self.observations = {key: (NUMPY_DTYPES[leaf.dtype], tuple(leaf.shape)) for key, leaf in leaves}
        self.reward = NUMPY_DTYPES[env.reward_spec.dtype], tuple(env.reward_spec.shape)

    def for_another(self, env: Any) -> Adapter:
        """The adapter of `env`, whose specs are the same."""
        _check_code(env)
        (other := copy.copy(self)).gym, other._env = _upstream.wrapped(env), env
        return other

    def actions(self, action: Any) -> np.ndarray:
        """An array of its own, which the simulator may edit."""
        if type(action) is not np.ndarray:
            action = (action.long() if self.is_one_hot else action).numpy()
        return action.astype(np.int64).argmax(-1) if self.is_one_hot else action.copy()

    def step(self, action: Any) -> tuple[Any, Any, Any, Any]:
        action, total = int(action) if self._is_number else action, 0
        if (repeats := self._env.wrapper_frame_skip) == 1:
            observation, reward, terminated, truncated, _ = self.gym.step(action)
            return observation, total if reward is None else reward, terminated, truncated
        for _ in range(repeats):
            observation, reward, terminated, truncated, _ = self.gym.step(action)
            total = total if reward is None else total + reward
            if np.any(terminated | truncated):
                break
        return observation, total, terminated, truncated

    def read(self, observations: Sequence[Any], batch: tuple[int, ...]) -> Values:
        """A copy of one observation, or of a `batch` of them."""
        if not isinstance(observations[0], Mapping):
            ((key, layout),) = self.observations.items()
            return {key: _array(observations, layout, batch)}
        return {
            key: _array([_at(each, key) for each in observations], it, batch) for key, it in self.observations.items()
        }

    def outcome(self, results: Sequence[tuple[Any, Any, Any, Any]], batch: tuple[int, ...]) -> Values:
        observations, rewards, terminated, truncated = zip(*results, strict=True)
        values = self.read(observations, batch)
        values["reward"] = _array(rewards, self.reward, batch)
        ended, cut = np.array((terminated, truncated), bool).reshape(2, *batch, *self.shape, 1)
        values.update(zip(_FLAGS, (ended | cut, ended, cut), strict=True))
        return values


class Single:
    """One env, which may be a vector env."""

    def __init__(self, env: Any) -> None:
        self._adapter, self.shape = Adapter(env), env.batch_size

    def step(self, now: Values) -> Values:
        adapter = self._adapter
        result = adapter.step(adapter.actions(now["action"]))
        if self.shape:
            return adapter.outcome([result], ())
        observation, reward, terminated, truncated = result
        values = adapter.read([observation], ())
        values["reward"] = _array([reward], adapter.reward, ())
        flags = _FLAGS_OF[bool(terminated), bool(truncated)].copy()
        values["done"], values["terminated"], values["truncated"] = flags[0], flags[1], flags[2]
        return values

    def reset(self, mask: np.ndarray) -> Values:
        options = {"options": {"reset_mask": mask.reshape(self.shape).copy()}} if self.shape else {}
        return self._adapter.read([self._adapter.gym.reset(**options)[0]], ()) | _not_done(self.shape)


class Serial:
    """A `SerialEnv`, whose members are bare simulators or sources of their own."""

    def __init__(self, env: SerialEnv, make: Callable[[Any], Source]) -> None:
        members, self.shape = _upstream.members_of(env), env.batch_size
        if len(self.shape) > 1 or not is_stock(env) or (kept := _upstream.last_resets(env)) is None:
            raise Unsupported("the SerialEnv has batched or unlike members, or no buffers, or a replaced method")
        self._kept = {key: kept[key].numpy() for key in (*env.observation_spec.keys(True, True), *env.done_keys)}
        is_bare = all(type(member) in (GymEnv, GymWrapper) for member in members)
        self._adapters = list(map(Adapter(members[0]).for_another, members)) if is_bare else []
        self._members = [] if is_bare else [make(member) for member in members]

    def step(self, now: Values) -> Values:
        if adapters := self._adapters:
            actions = adapters[0].actions(now["action"])
            return adapters[0].outcome(list(map(Adapter.step, adapters, actions)), (len(adapters),))
        given = {key: now[key] for key in ("action", *self._kept) if key in now}
        outcomes = [
            member.step({key: it[i, ...] for key, it in given.items()}) for i, member in enumerate(self._members)
        ]
        return {key: stack([each[key] for each in outcomes]) for key in outcomes[0]}

    def reset(self, mask: np.ndarray) -> Values:
        """A member that goes on shows its last reset again, which running statistics count as TorchRL's do."""
        indices = mask.nonzero()[0]
        if adapters := self._adapters:
            fresh = adapters[0].read([adapters[i].gym.reset()[0] for i in indices.tolist()], (len(indices),))
        else:
            each = [self._members[i].reset(mask[i]) for i in indices]
            fresh = {key: stack([values[key] for values in each]) for key in self._kept}
        for key, value in fresh.items():
            self._kept[key][indices] = value
        return {key: value.copy() for key, value in self._kept.items()}


def _check_code(env: Any) -> None:
    if type(env) not in (GymEnv, GymWrapper):
        raise Unsupported(f"the simulator is a {type(env).__name__}, and no Gymnasium env or SerialEnv of those")
    gym = _upstream.wrapped(env)
    if not gymnasium_envs.is_env(gym) or not is_stock(env) or not _upstream.takes_arrays(env):
        raise Unsupported("the env is from the old gym, takes tensors, or has a replaced method")
    if env.info_dict_reader:
        raise Unsupported("the env reads its info")
    if env.batch_size and getattr(getattr(gym, "autoreset_mode", None), "name", None) != "DISABLED":
        raise Unsupported("the vector env resets its members itself")


def _check_specs(env: Any) -> None:
    if env.action_keys != ["action"] or env.reward_keys != ["reward"] or set(env.done_keys) != set(_FLAGS):
        raise Unsupported(f"the env has the keys {env.action_keys + env.reward_keys + env.done_keys}")
    action = env.full_action_spec["action"]
    if not is_stock(action):
        raise Unsupported("the action's spec is the user's own")
    if type(action) not in (Categorical, OneHot) and not isinstance(action, Bounded | Unbounded):
        raise Unsupported(f"the action is a {type(action).__name__}")
    for key, leaf in env.observation_spec.items(True, True):
        if not isinstance(leaf, Bounded | Unbounded) or -1 in leaf.shape:
            raise Unsupported(f"the observation {key!r} is a {type(leaf).__name__}, and no box of a fixed shape")


def _at(observation: Mapping[str, Any], key: NestedKey) -> Any:
    first, *rest = path_of(key)
    if first == "observation" and first not in observation:
        first = "state"  # TorchRL renames that.
    for name in (first, *rest):
        observation = observation[name]
    return observation


def _array(values: Sequence[Any], layout: tuple[np.dtype, tuple[int, ...]], batch: tuple[int, ...]) -> np.ndarray:
    try:
        return np.array(values, layout[0]).reshape(batch + layout[1])
    except ValueError:  # Such as a reward that is a number for one member, and an array for another.
        return np.array([np.reshape(value, layout[1]) for value in values], layout[0]).reshape(batch + layout[1])


def _not_done(shape: torch.Size) -> Values:
    return {key: np.zeros((*shape, 1), bool) for key in _FLAGS}
