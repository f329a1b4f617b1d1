"""Adapters that let TorchRL reset single sub-envs of a user's vector env. `mps_ready` applies them.

TorchRL resets a sub-env as soon as its episode ends, by passing `options={"reset_mask": ...}`. Gymnasium's default
autoreset mode, NextStep, instead uses up the following step for the reset. `ResetOnRequest` reconciles the two. `Pool`
gives masked resets to a *pool*, which is a vector env from the EnvPool library. Importing this imports Gymnasium.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import make_vec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, create_empty_array
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

from .. import _upstream

# These wrappers may clear these arrays for all sub-envs, even when a reset has a mask.
_ARRAYS_CLEARED_BY_RESET = {
    NormalizeReward: ("accumulated_reward",),
    RecordEpisodeStatistics: ("episode_start_times", "episode_returns", "episode_lengths"),
}

_REPAIR = "Build it with gymnasium.make_vec(..., vectorization_mode='sync')"

_SEED_LIMIT = 2**30  # EnvPool adds a sub-env's index to the seed, and the sum must fit a signed 32-bit integer.


class ResetOnRequest(VectorWrapper):
    """Presents a vector env in NextStep mode as an env with autoreset disabled, without changing its settings.

    TorchRL refuses NextStep mode. But a masked reset cancels a sub-env's pending autoreset, and TorchRL always makes
    that reset before the next step. So no autoreset ever happens. Any other mode is reported as it is.
    """

    def __init__(self, env: VectorEnv) -> None:
        inner: Any = env.unwrapped
        mode = AutoresetMode(getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep"))
        if mode == AutoresetMode.NEXT_STEP:
            if not hasattr(inner, "autoreset_mode"):  # `SyncVectorEnv`, `AsyncVectorEnv` and `Pool` all have it.
                env = _remake_as_sync_vector_env(env)
            elif isinstance(inner, AsyncVectorEnv) and not inner.shared_memory:
                raise ValueError(
                    "With shared_memory=False, an AsyncVectorEnv spends a step on resetting a sub-env that has been "
                    "reset already. Add autoreset_mode='Disabled' to its arguments, or leave shared_memory out."
                )
        super().__init__(env)
        self.autoreset_mode = AutoresetMode.DISABLED if mode == AutoresetMode.NEXT_STEP else mode
        self.metadata = {**env.metadata, "autoreset_mode": self.autoreset_mode}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the sub-envs in the mask, and keep what the wrappers have accumulated for the other sub-envs."""
        if options is None or "reset_mask" not in options:
            return super().reset(seed=seed, options=options)
        is_running = ~options["reset_mask"]
        saved = [(wrapper, name, getattr(wrapper, name)[is_running]) for wrapper, name in self._arrays_to_keep()]
        result = super().reset(seed=seed, options=options)
        for wrapper, name, values in saved:
            getattr(wrapper, name)[is_running] = values
        return result

    def _arrays_to_keep(self) -> Iterator[tuple[Any, str]]:
        """Yield the wrapper and the attribute name of each array that a masked reset may clear."""
        for layer in layers_of(self.env):
            for wrapper_class, names in _ARRAYS_CLEARED_BY_RESET.items():
                if isinstance(layer, wrapper_class):
                    yield from ((layer, name) for name in names)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":  # During unpickling there is no `env` yet, which would recurse.
            raise AttributeError(name)
        return getattr(self.env, name)


def layers_of(env: VectorEnv) -> list[Any]:
    """List `env` and each vector env that it wraps, from the outermost."""
    if isinstance(env, VectorWrapper):
        return [env, *layers_of(env.env)]
    return [env]


def _remake_as_sync_vector_env(env: VectorEnv) -> VectorEnv:
    """Replace a natively vectorised env, such as `make_vec` gives for CartPole, since it ignores a reset mask.

    The replacement is built from the env's spec. So `env` is refused if the user has wrapped or edited it.
    """
    cause = f"{type(env.unwrapped).__name__} can't reset its sub-envs one by one"
    if env is not env.unwrapped or env.spec is None:
        raise ValueError(f"{cause}, and spends a step on each reset. {_REPAIR}.")
    unedited = vars(make_vec(env.spec.id, **env.spec.kwargs))
    for name, value in vars(env).items():
        is_setting = not name.startswith("_") and (isinstance(value, int | float | str) or callable(value))
        if is_setting and unedited.get(name) != value:
            raise ValueError(f"{cause}, and making it again would lose your {name}. {_REPAIR}, and use its set_attr.")
    options: dict[str, Any] = {**env.spec.kwargs, "vectorization_mode": "sync", "num_envs": env.num_envs}
    return make_vec(env.spec.id, **options)


class Pool(VectorEnv):
    """A pool as a Gymnasium vector env in NextStep mode, with masked resets and with seeding at a reset.

    A pool uses up the step after an episode's end for a reset. A masked reset does that work at once instead.
    """

    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(self, pool: Any) -> None:
        self.pool: Any = pool
        if not isinstance(pool, VectorEnv):
            raise ValueError("This pool has dm_env's interface. Make it with envpool.make_gymnasium(...).")
        if self.pool.is_async or self.pool.config["max_num_players"] != 1:
            raise ValueError(
                "This pool answers for only some of its envs, or for several players, and a batch needs one answer "
                "from each env. Leave batch_size and max_num_players out of envpool.make."
            )
        self.num_envs = pool.num_envs
        self.metadata = dict(pool.metadata)
        self.render_mode = pool.render_mode
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)
        self._observations: Any = None  # The latest observation of every sub-env.
        self._has_ended = np.zeros(self.num_envs, bool)  # The sub-envs that the pool would reset at their next step.

    def step(self, actions: Any) -> Any:
        self._observations, reward, terminated, truncated, info = self.pool.step(actions)
        self._has_ended = terminated | truncated
        return self._latest_observations(), reward, terminated, truncated, _without_players(info)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._remake_with_seed(seed)
        mask = (options or {}).get("reset_mask")
        if mask is None or seed is not None or self._observations is None:
            self._observations, info = self.pool.reset()
            self._has_ended = np.zeros(self.num_envs, bool)
            return self._latest_observations(), _without_players(info)
        info = {}
        has_ended = mask & self._has_ended
        if has_ended.any():
            observations, new_info = self._trigger_autoreset(np.flatnonzero(has_ended))
            info = self._merge_reset(observations, new_info, info)
        is_cut_short = mask & ~self._has_ended  # For example, by a `StepCounter` that the pool knows nothing of.
        if is_cut_short.any():
            observations, new_info = self.pool.reset(np.flatnonzero(is_cut_short))
            info = self._merge_reset(observations, new_info, info)
        self._has_ended = self._has_ended & ~mask
        return self._latest_observations(), info

    def render(self) -> Any:
        env_ids = None if self.render_mode == "human" else self.pool.all_env_ids  # A window shows only one sub-env.
        frames = self.pool.render(env_ids)
        return None if frames is None else tuple(frames)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()

    def _trigger_autoreset(self, env_ids: np.ndarray) -> tuple[Any, dict[str, Any]]:
        """Step only the sub-envs `env_ids`. Their episodes have ended, so they ignore the action and reset themselves.

        `pool.reset` would start a new game. With Atari's `episodic_life=True`, an autoreset goes on with the next life.
        """
        actions = create_empty_array(self.single_action_space, len(env_ids))
        observations, *_, info = self.pool.step(actions, env_ids.astype(np.int32))
        return observations, info

    def _merge_reset(self, observations: Any, new_info: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
        """Store the `observations` of the sub-envs that were reset, and return `info` with their rows of `new_info`.

        If `info` is empty, the rows of all other sub-envs are zeros.
        """

        def zeros_for_all_envs(values: np.ndarray) -> np.ndarray:
            return np.zeros((self.num_envs, *values.shape[1:]), values.dtype)

        env_ids = new_info["env_id"]
        self._observations = _with_rows(self._observations, env_ids, observations)
        new_info = _without_players(new_info)
        if not info:
            info = _upstream.tree_map(zeros_for_all_envs, new_info)
        return _with_rows(info, env_ids, new_info)

    def _remake_with_seed(self, seed: int | list[int]) -> None:
        """Replace the pool, which takes seeds only when it is made. With a single seed, sub-env i gets `seed + i`."""
        seeds = {"seed": seed % _SEED_LIMIT, "env_seed": []} if isinstance(seed, int) else {"env_seed": list(seed)}
        old_pool = self.pool
        pool_class = type(old_pool)
        spec_class = type(old_pool.spec)
        config = spec_class.gen_config(**(old_pool.config | seeds))
        self.pool = pool_class(spec_class(config))
        for name, value in vars(old_pool).items():
            if name.startswith("_render_"):  # `envpool.make` sets these options on the pool, outside its config.
                vars(self.pool)[name] = value

    def _latest_observations(self) -> Any:
        """Return the observations. A dict is rebuilt around the same arrays, since TorchRL overwrites its entries."""
        if type(self._observations) is dict:
            return _upstream.tree_map(np.asarray, self._observations)
        return self._observations


def _without_players(info: dict[str, Any]) -> dict[str, Any]:
    """Drop EnvPool's entry "players", which has a row for each player and not for each sub-env."""
    return {name: value for name, value in info.items() if name != "players"}


def _with_rows(old: Any, rows: np.ndarray, new: Any) -> Any:
    """Copy `old`, which is an array or a dict of arrays, and write `new` into `rows` of the copy."""

    def replace(old_array: np.ndarray, new_rows: np.ndarray) -> np.ndarray:
        merged = old_array.copy()
        merged[rows] = new_rows
        return merged

    return _upstream.tree_map(replace, old, new)
