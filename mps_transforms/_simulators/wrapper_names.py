"""Which of Gymnasium's wrappers around an env may change its observations or actions. This imports no PyTorch."""

from __future__ import annotations

from typing import Any, NamedTuple

from .wrapper_stats import OBSERVATIONS

_CHANGE_NEITHER = {
    *("PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "Autoreset", "DictInfoToList"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering"),
    *("NormalizeReward", "ClipReward", "TransformReward"),
}


class Wrapper(NamedTuple):
    name: str
    normalises_observations: bool


def wrappers_of(env: Any) -> list[Wrapper]:
    """The wrappers of a Gymnasium env or vector env from the outermost, but for those known to change neither."""
    found = []
    while "env" in vars(env) and env.unwrapped is not env:
        cls = type(env)
        if not (cls.__module__.startswith("gymnasium.") and cls.__name__ in _CHANGE_NEITHER):
            found.append(Wrapper(cls.__name__, OBSERVATIONS in vars(env)))
        env = env.env
    return found
