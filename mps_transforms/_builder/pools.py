"""An EnvPool pool as a Gymnasium vector env whose members TorchRL resets. Importing this imports Gymnasium."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .. import _upstream


class Pool(VectorEnv):
    """Left alone, a pool spends the step after an episode's end on a reset. A member that is reset at once doesn't."""

    autoreset_mode = AutoresetMode.DISABLED

    def __init__(self, pool: Any) -> None:
        self.pool: Any = pool
        if not isinstance(pool, VectorEnv):
            raise ValueError("This pool has dm_env's interface. Make it with envpool.make_gymnasium(...).")
        if self.pool.is_async or self.pool.config["max_num_players"] != 1:
            raise ValueError(
                "This pool answers for only some of its envs, or for several players, and a batch needs one answer "
                "from each env. Leave batch_size and max_num_players out of envpool.make."
            )
        self.num_envs, self.metadata = pool.num_envs, {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)
        self._observations: Any = None

    def step(self, actions: Any) -> Any:
        self._observations, *outcome, _ = self.pool.step(actions)
        return self._observations, *outcome, {}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:  # A pool takes its seed only when it is made, and gives each member the next number.
            spec = type(self.pool.spec)
            self.pool = type(self.pool)(spec(spec.gen_config(**self.pool.config | {"seed": seed % 2**30})))
        mask = (options or {}).get("reset_mask")
        if mask is None or seed is not None or self._observations is None:
            self._observations = self.pool.reset()[0]
        else:
            fresh, info = self.pool.reset(np.flatnonzero(mask))
            self._observations = _upstream.tree_map(
                lambda old, new: _replaced(old, info["env_id"], new), self._observations, fresh
            )
        return self._observations, {}

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()


def _replaced(old: np.ndarray, rows: np.ndarray, new: np.ndarray) -> np.ndarray:
    (merged := old.copy())[rows] = new
    return merged
