"""A Gymnasium vector env whose members TorchRL resets. Importing this imports Gymnasium."""

from __future__ import annotations

from typing import Any

from gymnasium import make_vec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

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
