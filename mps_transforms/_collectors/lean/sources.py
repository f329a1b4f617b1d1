"""Simulators: Gymnasium's, stepped directly, singly or in a batch; and any other, called as it is."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from torchrl.envs import GymEnv, GymWrapper, SerialEnv

from ... import _upstream
from ..._simulators import gymnasium_envs
from ..._simulators.batch_env import BatchEnv
from ..._simulators.info import NamedInfo
from ..._transfer.paths import path_of
from ..._transfer.tensors import NUMPY_DTYPES
from ..._transfer.users_code import is_stock
from .loop import FLAGS
from .parts import Parts
from .stack import Source
from .values import Leaves, Unsupported, Values, copied, leaves_of, stack, tensordict_of

_CHOICES = (Binary, Categorical, MultiCategorical, OneHot)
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
        self.is_number = not self.shape and choices is not None and choices.numel() == 1
        self._info_reader = next(iter(env.info_dict_reader), None)
        reported = () if self._info_reader is None else self._info_reader.info_spec.keys(True, True)
        self.observations = {
            key: (NUMPY_DTYPES[leaf.dtype], tuple(leaf.shape)) for key, leaf in leaves if key not in reported
        }
        self._one_hot = [key for key, leaf in env.observation_spec.items(True, True) if type(leaf) is OneHot]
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

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        action, total = int(action) if self.is_number else action, 0
        if (repeats := self._env.wrapper_frame_skip) == 1:
            observation, reward, terminated, truncated, info = self.gym.step(action)
            return observation, total if reward is None else reward, terminated, truncated, info
        for _ in range(repeats):
            observation, reward, terminated, truncated, info = self.gym.step(action)
            total = total if reward is None else total + reward
            if np.any(terminated | truncated) if self.shape else terminated or truncated:
                break
        return observation, total, terminated, truncated, info

    def read(self, observations: Sequence[Any], infos: Sequence[Any], batch: tuple[int, ...]) -> Values:
        """A copy of one observation and of the named entries of its `info`, or of a `batch` of them."""
        values, is_dict = {}, isinstance(observations[0], Mapping)
        for key, layout in self.observations.items():
            column = [_at(each, key) for each in observations] if is_dict else observations
            values[key] = (_one_hot if key in self._one_hot else _array)(column, layout, batch)
        if self._info_reader is not None:
            entries = [self._info_reader.read(info) for info in infos]
            for key, first in entries[0].items():
                values[key] = np.array([each[key] for each in entries]) if batch else first
        return values

    def outcome(self, results: Sequence[tuple[Any, Any, Any, Any, Any]], batch: tuple[int, ...]) -> Values:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        values = self.read(observations, infos, batch)
        values["reward"] = _array(rewards, self.reward, batch)
        ended, cut = np.array((terminated, truncated), bool).reshape(2, *batch, *self.shape, 1)
        values.update(zip(FLAGS, (ended | cut, ended, cut), strict=True))
        return values


class Single:
    """One env, which may be a vector env."""

    takes_input = False

    def __init__(self, env: Any) -> None:
        self._adapter, self.shape = Adapter(env), env.batch_size
        self.helpers = gymnasium_envs.helpers_of(self._adapter.gym)

    def step(self, now: Values, ahead: Values) -> Values:
        adapter = self._adapter
        result = adapter.step(adapter.actions(now["action"]))
        if self.shape:
            return adapter.outcome([result], ())
        observation, reward, terminated, truncated, info = result
        values = adapter.read([observation], [info], ())
        values["reward"] = _array([reward], adapter.reward, ())
        flags = _FLAGS_OF[bool(terminated), bool(truncated)].copy()
        values["done"], values["terminated"], values["truncated"] = flags[0], flags[1], flags[2]
        return values

    def reset(self, mask: np.ndarray) -> Values:
        options = {"options": {"reset_mask": mask.reshape(self.shape).copy()}} if self.shape else {}
        observation, info = self._adapter.gym.reset(**options)
        return self._adapter.read([observation], [info], ()) | _not_done(self.shape)


class Serial:
    """A `SerialEnv`, whose members are bare simulators or sources of their own."""

    def __init__(self, env: SerialEnv, make: Callable[[Any], Source]) -> None:
        members, self.shape = _upstream.members_of(env), env.batch_size
        if len(self.shape) > 1 or not is_stock(env) or (kept := _upstream.last_resets(env)) is None:
            raise Unsupported("has batched or unlike members, or no buffers, or a replaced method")
        self._kept = {key: kept[key].numpy() for key in (*env.observation_spec.keys(True, True), *env.done_keys)}
        self._outputs = {key: kept["next"][key].numpy() for key in (*self._kept, *env.reward_keys)}
        is_bare = all(type(member) in (GymEnv, GymWrapper) for member in members)
        self._adapters = list(map(Adapter(members[0]).for_another, members)) if is_bare else []
        self._members = [] if is_bare else [make(member) for member in members]
        self.takes_input = any(member.takes_input for member in self._members)
        self.helpers = 0

    def step(self, now: Values, ahead: Values) -> Values:
        if adapters := self._adapters:
            first, actions = adapters[0], adapters[0].actions(now["action"])
            return first.outcome(list(map(Adapter.step, adapters, actions)), (len(adapters),))
        outcomes = [member.step(_row(now, i), _row(ahead, i)) for i, member in enumerate(self._members)]
        return {key: stack([each[key] for each in outcomes], 0, np.empty_like(it)) for key, it in self._outputs.items()}

    def reset(self, mask: np.ndarray) -> Values:
        """A member that goes on shows its last reset again, which running statistics count as TorchRL's do."""
        indices = np.flatnonzero(mask.reshape(len(mask), -1).any(-1)).tolist()
        if adapters := self._adapters:
            observations, infos = zip(*(adapters[i].gym.reset() for i in indices), strict=True)
            fresh = adapters[0].read(observations, infos, (len(indices),))
        else:
            each = [self._members[i].reset(mask[i]) for i in indices]
            fresh = {key: stack([values[key] for values in each]) for key in self._kept if key in each[0]}
        for key, value in fresh.items():
            self._kept[key][indices] = value
        return {key: value.copy() for key, value in self._kept.items()}


class Called:
    """Any other simulator, with a tensordict."""

    takes_input = True

    def __init__(self, env: Any, parts: Parts, reason: str) -> None:
        def call(role: str, given: Leaves) -> Leaves:
            return leaves_of(_upstream.call_simulator(env, role, tensordict_of(given, env.batch_size, env.device)))

        self.shape, name = env.batch_size, f"the simulator {type(env).__name__}" + (reason and f", which {reason}")
        self._step, self._reset = (parts.as_it_is(functools.partial(call, role), name) for role in ("step", "reset"))

    def step(self, now: Values, ahead: Values) -> Values:
        return {key: copied(value) for key, value in self._step(now).items()}

    def reset(self, mask: np.ndarray) -> Values:
        return {key: copied(value) for key, value in self._reset({"_reset": mask.copy()}).items()}


def _row(values: Values, index: int) -> Values:
    return {key: it[1:] if type(it) is torch.Size else it[index, ...] for key, it in values.items()}


def _check_code(env: Any) -> None:
    if type(env) not in (GymEnv, GymWrapper, BatchEnv):
        raise Unsupported("")
    gym = _upstream.wrapped(env)
    if not gymnasium_envs.is_env(gym) or not is_stock(env) or not _upstream.takes_arrays(env):
        raise Unsupported("is from the old gym, takes tensors, or has a replaced method")
    if any(type(reader) is not NamedInfo for reader in env.info_dict_reader):
        raise Unsupported("has an info reader")
    if env.batch_size and getattr(getattr(gym, "autoreset_mode", None), "name", None) != "DISABLED":
        raise Unsupported("resets its members itself")


def _check_specs(env: Any) -> None:
    if env.action_keys != ["action"] or env.reward_keys != ["reward"] or set(env.done_keys) != set(FLAGS):
        raise Unsupported(f"has the keys {env.action_keys + env.reward_keys + env.done_keys}")
    action = env.full_action_spec["action"]
    if not is_stock(action):
        raise Unsupported("has an action spec of your own")
    if type(action) not in (Categorical, OneHot) and not isinstance(action, Bounded | Unbounded):
        raise Unsupported(f"has an action that is a {type(action).__name__}")
    for key, leaf in env.observation_spec.items(True, True):
        if not isinstance(leaf, Bounded | Unbounded) and type(leaf) not in _CHOICES:
            raise Unsupported(f"has a {type(leaf).__name__} as {key!r}")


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


def _one_hot(values: Sequence[Any], layout: tuple[np.dtype, tuple[int, ...]], batch: tuple[int, ...]) -> np.ndarray:
    hot = np.reshape(values, (*batch, *layout[1][:-1], 1)) == np.arange(layout[1][-1])
    if np.count_nonzero(hot) * layout[1][-1] != hot.size:
        raise ValueError(f"The observation {values} is outside its space of {layout[1][-1]} choices.")
    return hot.astype(layout[0])


def _not_done(shape: torch.Size) -> Values:
    return {key: np.zeros((*shape, 1), bool) for key in FLAGS}
