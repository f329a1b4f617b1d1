"""Saving and loading the running statistics of Gymnasium's `NormalizeObservation` and `NormalizeReward` wrappers.

Those wrappers are inside the Gymnasium envs, where TorchRL's `state_dict` doesn't see them. The envs of `mps_ready`,
and the collectors, call this module to put their statistics in a state dict. A *simulator* is a single Gymnasium env.
A `BatchEnv` is this package's batch of simulators, which may be in other processes, so it reads and writes for them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from .. import _upstream
from .._transfer.devices import CPU
from .._transfer.tensors import move_and_convert
from .batch_env import BatchEnv
from .mapping import innermost, local_simulators
from .wrappers import OBSERVATIONS, Stats, pooled, read_stats, write_stats

PREFIX = "gymnasium."
"""In a state dict, the statistics have names such as `gymnasium.obs_rms.mean`, with a row for each wrapper."""

AllStats = dict[str, list[Stats]]
"""Maps `"obs_rms"` and `"return_rms"` to the statistics of each wrapper that has that attribute."""


def read_all(env: EnvBase) -> AllStats:
    """Copy the statistics of every wrapper under `env`."""
    env = innermost(env)
    if isinstance(env, BatchEnv):
        stats_by_env = _upstream.wrapped(env).read_stats()
    else:
        stats_by_env = [read_stats(gymnasium_env) for gymnasium_env in _gymnasium_envs(env)]
    all_stats: AllStats = {}
    for env_stats in stats_by_env:
        for name, stats in env_stats.items():
            all_stats.setdefault(name, []).append(stats)
    return all_stats


def write_all(env: EnvBase, saved: AllStats) -> None:
    """Load `saved` into the wrappers under `env`, in the order in which `read_all` lists them.

    If `saved` is from a different number of simulators, every wrapper gets the mean and the variance of all of them.
    """
    env = innermost(env)
    queues: dict[str, Iterator[Stats]] = {}  # For each attribute name, the statistics that no wrapper has taken yet.
    for name, current in read_all(env).items():
        if name not in saved:
            continue
        if len(saved[name]) == len(current):
            queues[name] = iter(saved[name])
        else:
            queues[name] = iter([pooled(saved[name])] * len(current))
    if not queues:
        return
    if isinstance(env, BatchEnv):  # All its simulators have the same wrappers.
        stats_by_simulator = []
        for _ in range(env.numel()):
            stats_by_simulator.append({name: next(queue) for name, queue in queues.items()})
        _upstream.wrapped(env).write_stats(stats_by_simulator)
        return
    for gymnasium_env in _gymnasium_envs(env):
        names = [name for name in read_stats(gymnasium_env) if name in queues]
        write_stats(gymnasium_env, {name: next(queues[name]) for name in names})


def are_equal(first: AllStats, second: AllStats) -> bool:
    first_entries, second_entries = to_entries(first), to_entries(second)
    if first_entries.keys() != second_entries.keys():
        return False
    return all(torch.equal(value, second_entries[name]) for name, value in first_entries.items())


def to_entries(stats: AllStats) -> dict[str, torch.Tensor]:
    """Convert `stats` to entries of a state dict."""
    entries = {}
    for name, rows in stats.items():
        for field in Stats._fields:
            column = [getattr(row, field) for row in rows]
            entries[f"{PREFIX}{name}.{field}"] = torch.from_numpy(np.stack(column))
    return entries


def from_entries(state: Mapping[str, Any]) -> AllStats:
    """Read the statistics that `to_entries` has put in a state dict, and ignore its other entries."""
    names = set()
    for key in state:
        if key.startswith(PREFIX):
            name, _, _ = key.removeprefix(PREFIX).partition(".")
            names.add(name)
    stats = {}
    for name in names:
        tensors = [state[f"{PREFIX}{name}.{field}"] for field in Stats._fields]
        columns = [
            move_and_convert(tensor, tensor.dtype, CPU).numpy() for tensor in tensors
        ]  # They may be on any device.
        rows = zip(*columns, strict=True)
        stats[name] = [Stats(np.array(mean), np.array(var), np.array(frames)) for mean, var, frames in rows]
    return stats


def check_fit(env: EnvBase, saved: AllStats, strict: bool) -> None:
    """Refuse saved observation statistics that `env` can't use.

    Reward statistics for which `env` has no wrapper are accepted. That lets an env for evaluation, which doesn't
    normalise its rewards, load the state of the env for training.
    """
    if OBSERVATIONS not in saved:
        return
    current = read_all(env).get(OBSERVATIONS)
    if current is None and strict:
        raise ValueError(
            "The state dict has the statistics of Gymnasium's NormalizeObservation, and this env has no such wrapper. "
            "Nothing was loaded. Wrap the env in the same way, or pass strict=False."
        )
    if current is not None and current[0].mean.shape != saved[OBSERVATIONS][0].mean.shape:
        raise ValueError(
            f"The state dict's NormalizeObservation has statistics of shape {saved[OBSERVATIONS][0].mean.shape}, and "
            f"this env's of shape {current[0].mean.shape}. Nothing was loaded. Load a state dict of the same env."
        )


def _gymnasium_envs(env: EnvBase) -> list[Any]:
    """List the envs in this process whose wrappers may have statistics: a vector env, and each simulator."""
    if not isinstance(env, GymWrapper | SerialEnv):
        return []
    if isinstance(env, SerialEnv) and env.is_closed:  # It has no sub-envs, and asking for them would start it.
        return []
    is_vector_env = isinstance(env, GymWrapper) and bool(env.batch_size)
    found = [_upstream.wrapped(env)] if is_vector_env else []
    with contextlib.suppress(TypeError):  # The simulators aren't Python objects in this process, as with EnvPool.
        found += local_simulators(env)
    return found
