"""An EnvPool pool as a Gymnasium vector env whose members TorchRL resets. Importing this imports Gymnasium."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import make_vec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, create_empty_array
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

from .. import _upstream

# A Gymnasium vector env whose members TorchRL resets. Importing this imports Gymnasium.


_BY_MEMBER = {
    NormalizeReward: ("accumulated_reward",),
    RecordEpisodeStatistics: ("episode_start_times", "episode_returns", "episode_lengths"),
}
"""These wrappers take a reset of some members for a reset of all, and clear these arrays."""

_REPAIR = "Build it with gymnasium.make_vec(..., vectorization_mode='sync')"


class ResetOnRequest(VectorWrapper):
    """Lets TorchRL reset the members of `env`, which stays as the user made it.

    TorchRL refuses Gymnasium's default mode, which spends a step on each reset. A member that has been reset by a mask
    spends none, so that mode serves as the one in which nothing resets by itself.
    """

    def __init__(self, env: VectorEnv) -> None:
        inner: Any = env.unwrapped
        mode = AutoresetMode(getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep"))
        if mode == AutoresetMode.NEXT_STEP:
            if not hasattr(inner, "autoreset_mode"):
                env = _with_single_members(env)
            elif isinstance(inner, AsyncVectorEnv) and not inner.shared_memory:
                raise ValueError(
                    "With shared_memory=False, an AsyncVectorEnv spends a step on resetting a member that has been "
                    "reset already. Add autoreset_mode='Disabled' to its arguments, or leave shared_memory out."
                )
        super().__init__(env)
        self.autoreset_mode = AutoresetMode.DISABLED if mode == AutoresetMode.NEXT_STEP else mode
        self.metadata = {**env.metadata, "autoreset_mode": self.autoreset_mode}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if options is None or "reset_mask" not in options:
            return super().reset(seed=seed, options=options)
        running = ~options["reset_mask"]
        kept = [
            (wrapper, name, getattr(wrapper, name)[running])
            for wrapper in layers_of(self.env)
            for kind, names in _BY_MEMBER.items()
            for name in (names if isinstance(wrapper, kind) else ())
        ]
        result = super().reset(seed=seed, options=options)
        for wrapper, name, values in kept:
            getattr(wrapper, name)[running] = values
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


def layers_of(env: VectorEnv) -> list[Any]:
    """`env`, and each env that it wraps."""
    return [env, *(layers_of(env.env) if isinstance(env, VectorWrapper) else ())]


def _with_single_members(env: VectorEnv) -> VectorEnv:
    """A hand-vectorised simulator, as make_vec gives for CartPole, can't reset one member. So it is made again."""
    cause = f"{type(env.unwrapped).__name__} can't reset its members one by one"
    if env is not env.unwrapped or env.spec is None:
        raise ValueError(f"{cause}, and spends a step on each reset. {_REPAIR}.")
    as_made = vars(make_vec(env.spec.id, **env.spec.kwargs))
    settings = {
        name: value for name, value in vars(env).items() if isinstance(value, int | float | str) or callable(value)
    }
    if edited := [name for name, value in settings.items() if name[0] != "_" and as_made.get(name) != value]:
        raise ValueError(f"{cause}, and making it again would lose your {edited[0]}. {_REPAIR}, and use its set_attr.")
    options: dict[str, Any] = {**env.spec.kwargs, "vectorization_mode": "sync", "num_envs": env.num_envs}
    return make_vec(env.spec.id, **options)


class Pool(VectorEnv):
    """Left alone, a pool spends the step after an episode's end on a reset. A member that is reset at once doesn't."""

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
        self.num_envs, self.metadata, self.render_mode = pool.num_envs, dict(pool.metadata), pool.render_mode
        self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)
        self._observations: Any = None
        self._has_ended = np.zeros(self.num_envs, bool)  # By the pool's own flags, since each env's last step.

    def step(self, actions: Any) -> Any:
        self._observations, reward, terminated, truncated, info = self.pool.step(actions)
        self._has_ended = terminated | truncated
        return self._latest(), reward, terminated, truncated, _for_each_env(info)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._make_again(seed)
        mask = (options or {}).get("reset_mask")
        if mask is None or seed is not None or self._observations is None:
            self._observations, info = self.pool.reset()
            self._has_ended = np.zeros(self.num_envs, bool)
            return self._latest(), _for_each_env(info)
        info = None
        for rows, restart in ((mask & self._has_ended, self._go_on), (mask & ~self._has_ended, self.pool.reset)):
            if rows.any():
                fresh, fresh_info = restart(np.flatnonzero(rows))
                self._observations = _with_rows(self._observations, fresh_info["env_id"], fresh)
                info = _with_rows(info or self._blank(fresh_info), fresh_info["env_id"], _for_each_env(fresh_info))
        self._has_ended = self._has_ended & ~mask
        return self._latest(), info or {}

    def _go_on(self, rows: np.ndarray) -> tuple[Any, dict[str, Any]]:
        """Have envs that have ended reset themselves, which they do at their next step, whatever its action.

        `pool.reset` would start a new game. With `episodic_life=True`, the pool's own reset goes on with the next life.
        """
        actions = create_empty_array(self.single_action_space, len(rows))
        observations, *_, info = self.pool.step(actions, rows.astype(np.int32))
        return observations, info

    def render(self) -> Any:
        frames = self.pool.render(None if self.render_mode == "human" else self.pool.all_env_ids)
        return None if frames is None else tuple(frames)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()

    def _make_again(self, seed: int | list[int]) -> None:
        """A pool takes its seeds only when it is made. From one, it gives each member the next number."""
        seeds = {"seed": seed % 2**30, "env_seed": []} if isinstance(seed, int) else {"env_seed": list(seed)}
        old, spec = self.pool, type(self.pool.spec)
        self.pool = type(old)(spec(spec.gen_config(**old.config | seeds)))
        vars(self.pool).update(_upstream.render_options(old))

    def _latest(self) -> Any:
        """TorchRL overwrites the entries of a dict that it is given."""
        return (
            _upstream.tree_map(np.asarray, self._observations)
            if type(self._observations) is dict
            else self._observations
        )

    def _blank(self, info: dict[str, Any]) -> dict[str, Any]:
        """Zeros for every env, with the entries of `info`, which is of some envs."""
        return _upstream.tree_map(
            lambda values: np.zeros((self.num_envs, *values.shape[1:]), values.dtype), _for_each_env(info)
        )


def _for_each_env(info: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if name != "players"}


def _with_rows(old: Any, rows: np.ndarray, new: Any) -> Any:
    """A copy of `old`, which is an array or a dict of arrays, with `new` in these rows."""

    def replace(old_array: np.ndarray, new_rows: np.ndarray) -> np.ndarray:
        merged = old_array.copy()
        merged[rows] = new_rows
        return merged

    return _upstream.tree_map(replace, old, new)
