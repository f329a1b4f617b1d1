"""The running statistics of Gymnasium's `NormalizeObservation` and `NormalizeReward`. This imports no PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Which of Gymnasium's wrappers around an env may change its observations or actions. This imports no PyTorch.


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


OBSERVATIONS, RETURNS = "obs_rms", "return_rms"
"""The attributes under which those wrappers keep their `RunningMeanStd`."""


class Stats(NamedTuple):
    """A copy of one `RunningMeanStd`."""

    mean: np.ndarray
    var: np.ndarray
    frames: np.ndarray


WrapperStats = dict[str, Stats]
"""The statistics in one env, by the name of their attribute."""


def read_stats(env: Any) -> WrapperStats:
    """Copy the statistics from the wrappers of `env`, which is a Gymnasium env or vector env."""
    return {name: Stats(*map(np.array, (rms.mean, rms.var, rms.count))) for name, rms in _find(env).items()}


def write_stats(env: Any, stats: WrapperStats) -> None:
    """Give the wrappers of `env` these statistics. A wrapper that `stats` doesn't name keeps its own."""
    for name, rms in _find(env).items():
        if name in stats:
            rms.mean = stats[name].mean.copy()
            rms.var = stats[name].var.copy()
            rms.count = float(stats[name].frames)


def pooled(parts: Sequence[Stats]) -> Stats:
    """The mean and the variance of all frames in `parts`, for an env that stands for several.

    The count is the average, and not the sum. Otherwise it would multiply each time that envs are pooled again.
    """
    if len(parts) == 1:
        return parts[0]
    means, variances, counts = (np.stack(column) for column in zip(*parts, strict=True))
    mean = np.average(means, axis=0, weights=counts)
    var = np.average(variances + (means - mean) ** 2, axis=0, weights=counts)
    return Stats(np.asarray(mean, means.dtype), np.asarray(var, variances.dtype), np.asarray(counts.mean()))


def _find(env: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while "env" in vars(env) and env.unwrapped is not env:  # While it is a wrapper.
        for name in (OBSERVATIONS, RETURNS):
            if name in vars(env):
                found.setdefault(name, vars(env)[name])
        env = env.env
    return found
