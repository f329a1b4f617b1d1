"""A Gymnasium vector env whose members TorchRL resets. Importing this imports Gymnasium."""

from __future__ import annotations

from typing import Any

from gymnasium import make_vec
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics


class ResetOnRequest(VectorWrapper):
    """Lets TorchRL reset the members of `env`, which stays as the user made it.

    TorchRL refuses Gymnasium's default mode, which spends a step on each reset. A member that has been reset by a mask
    spends none, so that mode serves as the one in which nothing resets by itself.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not hasattr(env.unwrapped, "autoreset_mode"):
            # A hand-vectorised simulator, such as make_vec's default for CartPole, can't reset single members.
            if env is not env.unwrapped or env.spec is None:
                raise ValueError(
                    f"{type(env.unwrapped).__name__} has no autoreset_mode, so its members can't be reset one by one. "
                    "Build it with gymnasium.make_vec(..., vectorization_mode='sync')."
                )
            options: dict[str, Any] = {"vectorization_mode": "sync", "num_envs": env.num_envs}
            env = make_vec(env.spec.id, **env.spec.kwargs | options)
        super().__init__(env)
        mode = env.unwrapped.autoreset_mode  # type: ignore[attr-defined]
        self.autoreset_mode = AutoresetMode.DISABLED if mode == AutoresetMode.NEXT_STEP else mode

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if options is None or "reset_mask" not in options:
            return super().reset(seed=seed, options=options)
        # Left alone, these two wrappers would take a reset of some members for a reset of all.
        running = ~options["reset_mask"]
        returns = [(each, each.accumulated_reward[running]) for each in self._wrappers(NormalizeReward)]
        result = super().reset(
            seed=seed, options=_Lasting(options) if self._wrappers(RecordEpisodeStatistics) else options
        )
        for wrapper, kept in returns:
            wrapper.accumulated_reward[running] = kept
        return result

    def _wrappers(self, kind: type) -> list[Any]:
        chain = [self.env]
        while isinstance(chain[-1], VectorWrapper):
            chain.append(chain[-1].env)
        return [each for each in chain if isinstance(each, kind)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


class _Lasting(dict):
    """Options that a vector env can't take the mask out of before its wrappers have read it."""

    def pop(self, key: str, *default: Any) -> Any:
        return self[key] if key == "reset_mask" else super().pop(key, *default)
