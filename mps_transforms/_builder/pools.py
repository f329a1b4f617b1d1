"""An EnvPool pool as a Gymnasium vector env whose members TorchRL resets. Importing this imports Gymnasium."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .. import _upstream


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

    def step(self, actions: Any) -> Any:
        self._observations, *outcome, info = self.pool.step(actions)
        return self._latest(), *outcome, _for_each_env(info)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._make_again(seed)
        mask = (options or {}).get("reset_mask")
        if mask is None or seed is not None or self._observations is None:
            self._observations, info = self.pool.reset()
            return self._latest(), _for_each_env(info)
        fresh, info = self.pool.reset(np.flatnonzero(mask))
        rows = info["env_id"]
        self._observations = _upstream.tree_map(lambda old, new: _replaced(old, rows, new), self._observations, fresh)
        return self._latest(), _upstream.tree_map(lambda new: self._spread(new, rows), _for_each_env(info))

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

    def _spread(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return _replaced(np.zeros((self.num_envs, *values.shape[1:]), values.dtype), rows, values)


def _for_each_env(info: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if name != "players"}


def _replaced(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    (merged := old.copy())[rows] = new
    return merged
