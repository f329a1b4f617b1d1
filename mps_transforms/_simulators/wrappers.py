"""Looking into the Gymnasium wrappers around an env or a vector env.

`export_policy` needs to know which wrappers may change observations or actions, since an export doesn't contain them.
State dicts need the running statistics of `NormalizeObservation` and `NormalizeReward`. This module imports no PyTorch,
because the small child processes that step a batch's envs use it too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

OBSERVATIONS = "obs_rms"
"""The attribute in which `NormalizeObservation` keeps its `RunningMeanStd`."""

RETURNS = "return_rms"
"""The attribute in which `NormalizeReward` keeps its `RunningMeanStd`."""

# Gymnasium's wrappers that change neither observations nor actions.
_HARMLESS_WRAPPERS = {
    "Autoreset",
    "ClipReward",
    "DictInfoToList",
    "HumanRendering",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "TransformReward",
}


class Wrapper(NamedTuple):
    """A description of one wrapper. `name` is the name of its class."""

    name: str
    normalises_observations: bool


def wrappers_of(env: Any) -> list[Wrapper]:
    """Describe the wrappers of `env` that may change observations or actions, from the outermost."""
    found = []
    for wrapper in _walk_wrappers(env):
        cls = type(wrapper)
        is_harmless = cls.__module__.startswith("gymnasium.") and cls.__name__ in _HARMLESS_WRAPPERS
        if not is_harmless:
            found.append(Wrapper(cls.__name__, normalises_observations=OBSERVATIONS in vars(wrapper)))
    return found


class Stats(NamedTuple):
    """A copy of one `RunningMeanStd`. `frames` is its `count`."""

    mean: np.ndarray
    var: np.ndarray
    frames: np.ndarray


WrapperStats = dict[str, Stats]
"""The statistics in one env, under the keys `OBSERVATIONS` and `RETURNS`."""


def read_stats(env: Any) -> WrapperStats:
    """Copy the statistics from the wrappers of `env`, which is a Gymnasium env or vector env."""
    stats = {}
    for name, rms in _find_running_stats(env).items():
        stats[name] = Stats(np.array(rms.mean), np.array(rms.var), np.array(rms.count))
    return stats


def write_stats(env: Any, stats: WrapperStats) -> None:
    """Give the wrappers of `env` these statistics. A wrapper that `stats` doesn't name keeps its own."""
    for name, rms in _find_running_stats(env).items():
        if name in stats:
            rms.mean = stats[name].mean.copy()
            rms.var = stats[name].var.copy()
            rms.count = float(stats[name].frames)


def pooled(parts: Sequence[Stats]) -> Stats:
    """Combine the statistics of several envs into the mean and the variance of all their frames.

    The count is the average, and not the sum. Every env of a batch may get the result, so a sum would multiply the
    count each time that the batch is saved and pooled again.
    """
    if len(parts) == 1:
        return parts[0]
    means = np.stack([part.mean for part in parts])
    variances = np.stack([part.var for part in parts])
    counts = np.stack([part.frames for part in parts])
    mean = np.average(means, axis=0, weights=counts)
    var = np.average(variances + (means - mean) ** 2, axis=0, weights=counts)
    return Stats(np.asarray(mean, means.dtype), np.asarray(var, variances.dtype), np.asarray(counts.mean()))


def _find_running_stats(env: Any) -> dict[str, Any]:
    """Map each attribute name to the `RunningMeanStd` of the outermost wrapper that has that attribute."""
    found: dict[str, Any] = {}
    for wrapper in _walk_wrappers(env):
        for name in (OBSERVATIONS, RETURNS):
            if name in vars(wrapper):
                found.setdefault(name, vars(wrapper)[name])
    return found


def _walk_wrappers(env: Any) -> Iterator[Any]:
    """Yield each wrapper of `env`, from the outermost. It reads `vars`, since a wrapper may forward attributes."""
    while "env" in vars(env) and env.unwrapped is not env:
        yield env
        env = env.env
