"""*Sources*: objects that step and reset a *simulator*, the env under all transforms, for the collector's fast loop.

A source works on *values*, which are flat dicts of NumPy arrays (*leaves* are such dicts of tensors). A step takes
*inputs*, the root entries of TorchRL's tensordict, and gives an *outcome*, the entries under `"next"`. Gymnasium envs
are stepped directly, past TorchRL's wrapper, as long as that wrapper is *stock*: neither subclassed nor patched.
Otherwise the constructor raises `Unsupported`, and the caller falls back to `TensorDictSource`.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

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
from .parts import Parts
from .values import DONE_FLAGS, Leaves, Unsupported, Values, copied, leaves_of, stack, tensordict_of

_GymStep = tuple[Any, Any, Any, Any, Any]  # Gymnasium's observation, reward, terminated, truncated and info.
_DISCRETE_SPECS = (Binary, Categorical, MultiCategorical, OneHot)

_FLAG_ARRAYS = {
    (terminated, truncated): np.array([[terminated or truncated], [terminated], [truncated]])
    for terminated, truncated in itertools.product((False, True), repeat=2)
}
"""The done, terminated and truncated flags of one env, as rows. Copying these is quicker than building three arrays."""


class Source(Protocol):
    """One simulator or a batch of them. The arrays that a source returns share no memory with the simulator."""

    shape: torch.Size  # The env's batch size.
    exposes_inputs: bool  # Whether unknown code gets a step's inputs, and so may read or edit any of them.

    def step(self, inputs: Values, prefilled: Values) -> Values:
        """Return the outcome of a step. `prefilled` is what the policy wrote under `"next"`: recurrent state."""

    def reset(self, mask: np.ndarray) -> Values:
        """Reset the sub-envs in `mask`. For the other sub-envs, return what TorchRL's env would return."""


class GymSource:
    """The source for a wrapped Gymnasium env or vector env. `helpers` counts its extra processes or threads."""

    exposes_inputs = False

    def __init__(self, env: Any) -> None:
        self._adapter = _GymAdapter(env)
        self.shape = env.batch_size
        self.helpers = gymnasium_envs.extra_cores_used_by(self._adapter.gym_env)

    def step(self, inputs: Values, prefilled: Values) -> Values:
        adapter = self._adapter
        result = adapter.step(adapter.convert_action(inputs["action"]))
        if self.shape:
            return adapter.read_steps([result], ())
        # This is `read_steps` for a single env, with a quicker way to the flags.
        observation, reward, terminated, truncated, info = result
        values = adapter.read_observations([observation], [info], ())
        values["reward"] = _to_array([reward], adapter.reward_layout, ())
        flags = _FLAG_ARRAYS[bool(terminated), bool(truncated)].copy()
        values["done"], values["terminated"], values["truncated"] = flags[0], flags[1], flags[2]
        return values

    def reset(self, mask: np.ndarray) -> Values:
        if self.shape:
            observation, info = self._adapter.gym_env.reset(options={"reset_mask": mask.reshape(self.shape).copy()})
        else:
            observation, info = self._adapter.gym_env.reset()
        flags = {key: np.zeros((*self.shape, 1), bool) for key in DONE_FLAGS}
        return self._adapter.read_observations([observation], [info], ()) | flags


class SerialSource:
    """The source for a `SerialEnv`. `make_source` builds the source of a sub-env."""

    def __init__(self, env: SerialEnv, make_source: Callable[[Any], Source]) -> None:
        sub_envs = _upstream.sub_envs_of(env)
        self.shape = env.batch_size
        has_one_buffer = env._use_buffers and env._single_task  # `_single_task` means that the specs are all equal.
        if len(self.shape) > 1 or not is_stock(env) or not has_one_buffer:
            raise Unsupported("it has batched or differing sub-envs, no buffers, or a replaced method")
        # This buffer has what each sub-env gave at its last reset, and under "next" its last step.
        buffer = env.shared_tensordict_parent
        reset_keys = (*env.observation_spec.keys(True, True), *env.done_keys)
        self._last_resets = {key: buffer[key].numpy() for key in reset_keys}
        self._outcome_templates = {key: buffer["next"][key].numpy() for key in (*reset_keys, *env.reward_keys)}

        # Only one of these lists is filled. Adapters are quicker, but can't run a sub-env's own transforms.
        self._adapters: list[_GymAdapter] = []
        self._sources: list[Source] = []
        if all(type(sub_env) in (GymEnv, GymWrapper) for sub_env in sub_envs):
            first_adapter = _GymAdapter(sub_envs[0])
            self._adapters = [first_adapter.copy_for(sub_env) for sub_env in sub_envs]
        else:
            self._sources = [make_source(sub_env) for sub_env in sub_envs]
        self.exposes_inputs = any(source.exposes_inputs for source in self._sources)

    def step(self, inputs: Values, prefilled: Values) -> Values:
        adapters = self._adapters
        if adapters:
            # The specs are equal, so the first adapter converts the data of all sub-envs at once.
            actions = adapters[0].convert_action(inputs["action"])
            results = list(map(_GymAdapter.step, adapters, actions))  # This runs at every step, and `map` loops in C.
            return adapters[0].read_steps(results, (len(adapters),))
        outcomes = [source.step(_row(inputs, i), _row(prefilled, i)) for i, source in enumerate(self._sources)]
        stacked = {}
        for key, template in self._outcome_templates.items():
            stacked[key] = stack([outcome[key] for outcome in outcomes], out=np.empty_like(template))
        return stacked

    def reset(self, mask: np.ndarray) -> Values:
        """Reset the sub-envs in `mask`. The others show their last reset again, as they do in `SerialEnv`.

        A transform with running statistics counts those stale rows too, so they must be the same as TorchRL's.
        """
        indices = np.flatnonzero(mask.reshape(len(mask), -1).any(-1)).tolist()
        if self._adapters:
            results = [self._adapters[index].gym_env.reset() for index in indices]
            observations, infos = zip(*results, strict=True)
            new_rows = self._adapters[0].read_observations(observations, infos, (len(indices),))
            for key, rows in new_rows.items():
                self._last_resets[key][indices] = rows
        else:
            outputs = [self._sources[index].reset(mask[index]) for index in indices]
            for key, last_reset in self._last_resets.items():
                if key in outputs[0]:
                    last_reset[indices] = stack([output[key] for output in outputs])
        return {key: value.copy() for key, value in self._last_resets.items()}


def _row(values: Values, index: int) -> Values:
    """Select the values of one sub-env. A `torch.Size` is a nested tensordict's batch size, which loses a dimension."""
    return {key: value[1:] if type(value) is torch.Size else value[index, ...] for key, value in values.items()}


class TensorDictSource:
    """The source for any other simulator, which gets tensordicts. `reason` says why no quicker source fits."""

    exposes_inputs = True

    def __init__(self, env: Any, parts: Parts, reason: str) -> None:
        def call(method: str, leaves: Leaves) -> Leaves:
            # This is how `TransformedEnv` calls the env inside it: past the public method, and filling in done flags.
            output = getattr(env, method)(tensordict_of(leaves, env.batch_size, env.device))
            env._complete_done(env.full_done_spec, output)
            return leaves_of(output)

        name = f"the simulator {type(env).__name__}"
        if reason:
            name += f", because {reason}"
        self.shape = env.batch_size
        # `parts.called` converts between values and leaves, and lists `name` in `print(collector)`.
        self._call_step = parts.called(functools.partial(call, "_step"), name)
        self._call_reset = parts.called(functools.partial(call, "_reset"), name)

    def step(self, inputs: Values, prefilled: Values) -> Values:
        return {key: copied(value) for key, value in self._call_step(inputs).items()}

    def reset(self, mask: np.ndarray) -> Values:
        return {key: copied(value) for key, value in self._call_reset({"_reset": mask.copy()}).items()}


class _Layout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


def _layout_of(spec: Any) -> _Layout:
    return _Layout(NUMPY_DTYPES[spec.dtype], tuple(spec.shape))


class _GymAdapter:
    """Does what `env`, a `GymWrapper`, does around its Gymnasium env, but without checks and tensordicts.

    The `read_` methods take a list of results. With `batch=(n,)` they stack the results of `n` envs. With `batch=()`
    the list has one result, which gains no dimension.
    """

    def __init__(self, env: Any) -> None:
        _check_wrapper(env)
        _check_specs(env)
        self._env = env
        self._shape = env.batch_size
        self.gym_env = _upstream.wrapped(env)
        self.reward_layout = _layout_of(env.reward_spec)

        action_spec = env.full_action_spec["action"]
        self._action_is_one_hot = type(action_spec) is OneHot
        index_shape = action_spec.shape[:-1] if self._action_is_one_hot else action_spec.shape
        is_one_index = type(action_spec) in (OneHot, Categorical) and index_shape.numel() == 1
        self._action_is_int = is_one_index and not self._shape

        # The observation spec also lists the entries that the info reader, if there is one, takes from `info`.
        self._info_reader = next(iter(env.info_dict_reader), None)
        info_keys = () if self._info_reader is None else self._info_reader.info_spec.keys(True, True)
        specs = dict(env.observation_spec.items(True, True))
        self._observation_layouts = {key: _layout_of(spec) for key, spec in specs.items() if key not in info_keys}
        self._one_hot_keys = [key for key, spec in specs.items() if type(spec) is OneHot]

    def copy_for(self, env: Any) -> _GymAdapter:
        """Return an adapter for `env`, which has the same specs. This is quicker than reading the specs again."""
        _check_wrapper(env)
        adapter = copy.copy(self)
        adapter._env = env
        adapter.gym_env = _upstream.wrapped(env)
        return adapter

    def convert_action(self, action: Any) -> np.ndarray:
        """Return `action` in Gymnasium's encoding. The array is new, since the simulator may edit it."""
        if type(action) is not np.ndarray:  # It is still a tensor, because of a dtype such as bfloat16.
            action = action.long().numpy() if self._action_is_one_hot else action.numpy()
        return action.astype(np.int64).argmax(-1) if self._action_is_one_hot else action.copy()

    def step(self, action: Any) -> _GymStep:
        """Step the Gymnasium env, several times if the wrapper has a frame skip. A reward of `None` counts as 0."""
        if self._action_is_int:
            action = int(action)
        repeats = self._env.wrapper_frame_skip
        if repeats == 1:
            observation, reward, terminated, truncated, info = self.gym_env.step(action)
            return observation, 0 if reward is None else reward, terminated, truncated, info
        total_reward = 0
        for _ in range(repeats):
            observation, reward, terminated, truncated, info = self.gym_env.step(action)
            if reward is not None:
                total_reward = total_reward + reward
            has_ended = np.any(terminated | truncated) if self._shape else (terminated or truncated)
            if has_ended:
                break
        return observation, total_reward, terminated, truncated, info

    def read_steps(self, results: Sequence[_GymStep], batch: tuple[int, ...]) -> Values:
        """Convert results of `step` to an outcome."""
        observations, rewards, all_terminated, all_truncated, infos = zip(*results, strict=True)
        values = self.read_observations(observations, infos, batch)
        values["reward"] = _to_array(rewards, self.reward_layout, batch)
        both_flags = np.array((all_terminated, all_truncated), bool)
        terminated, truncated = both_flags.reshape(2, *batch, *self._shape, 1)
        values["done"] = terminated | truncated
        values["terminated"] = terminated
        values["truncated"] = truncated
        return values

    def read_observations(self, observations: Sequence[Any], infos: Sequence[Any], batch: tuple[int, ...]) -> Values:
        """Copy `observations`, and the entries of `infos` that the info reader names, into new arrays."""
        values = {}
        is_dict = isinstance(observations[0], Mapping)
        for key, layout in self._observation_layouts.items():
            rows = [_entry_of(observation, key) for observation in observations] if is_dict else observations
            convert = _to_one_hot if key in self._one_hot_keys else _to_array
            values[key] = convert(rows, layout, batch)
        if self._info_reader is not None:
            info_rows = [self._info_reader.read(info) for info in infos]
            for key, first_value in info_rows[0].items():
                values[key] = np.array([row[key] for row in info_rows]) if batch else first_value
        return values


def _check_wrapper(env: Any) -> None:
    """Raise `Unsupported` unless `env` is a stock Gymnasium wrapper, with no option that `_GymAdapter` lacks."""
    if type(env) not in (GymEnv, GymWrapper, BatchEnv):  # `BatchEnv` wraps this package's own vector env.
        raise Unsupported("")  # No reason is needed: `TensorDictSource` shows users the name of the class.
    gym_env = _upstream.wrapped(env)
    resets_itself = vars(env).get("_torchrl_native_autoreset")  # TorchRL sets this only where it applies.
    if not gymnasium_envs.is_env(gym_env) or not is_stock(env) or not env._convert_actions_to_numpy or resets_itself:
        raise Unsupported("it is from the old gym, takes tensors, or has a replaced method")
    if any(type(reader) is not NamedInfo for reader in env.info_dict_reader):  # `mps_ready(info=...)` adds `NamedInfo`.
        raise Unsupported("it has an info reader")
    if env.batch_size:
        autoreset_mode = getattr(gym_env, "autoreset_mode", None)
        if getattr(autoreset_mode, "name", None) != "DISABLED":
            raise Unsupported("it resets its sub-envs itself")


def _check_specs(env: Any) -> None:
    """Raise `Unsupported` unless `_GymAdapter` can convert all the data of `env`."""
    if env.action_keys != ["action"] or env.reward_keys != ["reward"] or set(env.done_keys) != set(DONE_FLAGS):
        raise Unsupported(f"its action, reward and done keys are {env.action_keys + env.reward_keys + env.done_keys}")
    action_spec = env.full_action_spec["action"]
    if not is_stock(action_spec):
        raise Unsupported("it has an action spec of your own")
    if type(action_spec) not in (Categorical, OneHot) and not isinstance(action_spec, Bounded | Unbounded):
        raise Unsupported(f"its action spec is a {type(action_spec).__name__}")
    for key, spec in env.observation_spec.items(True, True):
        if not isinstance(spec, Bounded | Unbounded) and type(spec) not in _DISCRETE_SPECS:
            raise Unsupported(f"its spec for {key!r} is a {type(spec).__name__}")


def _entry_of(observation: Mapping[str, Any], key: NestedKey) -> Any:
    """Look up TorchRL's `key` in a Gymnasium observation of nested dicts."""
    first, *rest = path_of(key)
    if first == "observation" and first not in observation:
        first = "state"  # TorchRL renames an entry "state" to "observation".
    for name in (first, *rest):
        observation = observation[name]
    return observation


def _to_array(rows: Sequence[Any], layout: _Layout, batch: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.array(rows, layout.dtype)
    except ValueError:  # The shapes differ, as when a reward is a number for one sub-env and an array for another.
        array = np.array([np.reshape(row, layout.shape) for row in rows], layout.dtype)
    return array.reshape(batch + layout.shape)


def _to_one_hot(indices: Sequence[Any], layout: _Layout, batch: tuple[int, ...]) -> np.ndarray:
    choices = layout.shape[-1]
    one_hot = np.reshape(indices, (*batch, *layout.shape[:-1], 1)) == np.arange(choices)
    if np.count_nonzero(one_hot) * choices != one_hot.size:  # Some index has matched no choice.
        raise ValueError(f"The observation {indices} is outside its space of {choices} choices.")
    return one_hot.astype(layout.dtype)
