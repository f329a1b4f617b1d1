"""Saving and loading the statistics of Gymnasium's normalising wrappers, for all the simulators under a TorchRL env."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from .. import _upstream
from .._transfer.devices import CPU
from .._transfer.tensors import conform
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
        by_env = _upstream.wrapped(env).read_stats()
    else:
        by_env = [read_stats(wrapped) for wrapped in _gymnasium_envs(env)]
    found: AllStats = {}
    for stats in by_env:
        for name, each in stats.items():
            found.setdefault(name, []).append(each)
    return found


def write_all(env: EnvBase, saved: AllStats) -> None:
    """Load `saved`. If it is from another number of simulators, each wrapper gets the pooled statistics."""
    env = innermost(env)
    remaining = {}
    for name, own in read_all(env).items():
        if name in saved:
            rows = saved[name] if len(saved[name]) == len(own) else [pooled(saved[name])] * len(own)
            remaining[name] = iter(rows)
    if not remaining:
        return
    if isinstance(env, BatchEnv):
        rows_by_simulator = [{name: next(rows) for name, rows in remaining.items()} for _ in range(env.numel())]
        _upstream.wrapped(env).write_stats(rows_by_simulator)
        return
    for wrapped in _gymnasium_envs(env):
        write_stats(wrapped, {name: next(remaining[name]) for name in read_stats(wrapped) if name in remaining})


def are_equal(first: AllStats, second: AllStats) -> bool:
    first_entries, second_entries = to_entries(first), to_entries(second)
    if first_entries.keys() != second_entries.keys():
        return False
    return all(torch.equal(value, second_entries[name]) for name, value in first_entries.items())


def to_entries(stats: AllStats) -> dict[str, torch.Tensor]:
    """`stats` as entries of a state dict."""
    entries = {}
    for name, rows in stats.items():
        for field, column in zip(Stats._fields, zip(*rows, strict=True), strict=True):
            entries[f"{PREFIX}{name}.{field}"] = torch.from_numpy(np.stack(column))
    return entries


def from_entries(state: Mapping[str, Any]) -> AllStats:
    """The statistics among the entries of a state dict."""
    names = {key.removeprefix(PREFIX).partition(".")[0] for key in state if key.startswith(PREFIX)}
    stats = {}
    for name in names:
        tensors = [state[f"{PREFIX}{name}.{field}"] for field in Stats._fields]
        columns = [conform(tensor, tensor.dtype, CPU).numpy() for tensor in tensors]
        stats[name] = [Stats(*map(np.array, row)) for row in zip(*columns, strict=True)]
    return stats


def check_fit(env: EnvBase, saved: AllStats, strict: bool) -> None:
    """Refuse statistics of observations that `env` can't use. Spare statistics of rewards are accepted.

    That lets an env for evaluation, which doesn't normalise its rewards, load the state of the env for training.
    """
    if OBSERVATIONS not in saved:
        return
    own = read_all(env).get(OBSERVATIONS)
    if own is None and strict:
        raise ValueError(
            "The state dict has the statistics of Gymnasium's NormalizeObservation, and this env has no such wrapper. "
            "Nothing was loaded. Wrap the env in the same way, or pass strict=False."
        )
    if own is not None and own[0].mean.shape != saved[OBSERVATIONS][0].mean.shape:
        raise ValueError(
            f"The state dict's NormalizeObservation has statistics of shape {saved[OBSERVATIONS][0].mean.shape}, and "
            f"this env's of shape {own[0].mean.shape}. Nothing was loaded. Load a state dict of the same env."
        )


def _gymnasium_envs(env: EnvBase) -> list[Any]:
    """The Gymnasium envs in this process whose wrappers may have statistics: a vector env, and each single env."""
    if not isinstance(env, GymWrapper | SerialEnv) or (isinstance(env, SerialEnv) and env.is_closed):
        return []
    found = [_upstream.wrapped(env)] if isinstance(env, GymWrapper) and env.batch_size else []
    with contextlib.suppress(TypeError):  # The single envs are out of reach, as in an EnvPool pool.
        found += local_simulators(env)
    return found
