"""The transforms of the parent's env as workers follow them: each takes what the parent changes, and nothing else."""

from __future__ import annotations

import collections
import pickle
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torchrl import envs
from torchrl.envs import EnvBase, Transform

from .. import _upstream
from .._envs.state import learnt_state, load_learnt_state
from .._objects import contents
from .._objects.pickling import dumps
from .._simulators import saved_stats
from .._transforms import running
from .._transforms.norm import ObservationNorm
from .._transforms.stats import RunningStats
from .acting_env import split_at_cast

# What the normalisers in a worker have counted, and how the parent takes that into its own.


class Counter:
    """A worker's side, for one transform."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        if isinstance(transform, ObservationNorm):
            transform.stop_sharing()
            transform.stats.is_in_worker = True
            transform.stats.pending.take()
        self.start()

    def start(self) -> None:
        """Count from the present state, which may have come from the parent."""
        self._before = [stats.clone() for stats in _upstream.running_stats(self._transform)]

    def report(self) -> Any:
        """What has been counted since the last report, or `None`."""
        if isinstance(self._transform, ObservationNorm):
            moments = self._transform.stats.pending.take()
            return moments if moments.frames else None
        before = self._before
        self.start()
        return (before, self._before) if before and (before[2] != self._before[2]).any() else None


def merge(transform: Transform, report: Any) -> None:
    """Take a `report` into `transform`, as if it had seen those frames itself, after all that it has seen."""
    if isinstance(transform, ObservationNorm):
        if transform.is_counting:
            transform.stats.pending.add_moments(report)
    elif (own := _upstream.running_stats(transform)) and not transform.frozen:
        _merge_decayed(own, report[0], report[1], transform.decay)


def _merge_decayed(own: list[Any], before: list[Any], after: list[Any], decay: float) -> None:
    for key, count in own[2].items(True, True):
        had, first, last = int(count), int(before[2][key]), int(after[2][key])
        if last > first:
            total, left = had + last - first, decay ** (last - first)
            weights = (had / total, first / total, last / total) if decay == 1 else (left, left, 1)
            for index in (0, 1):
                ours, old, new = (each[index][key].double() for each in (own, before, after))
                own[index][key].copy_(weights[0] * ours - weights[1] * old + weights[2] * new)
            count.fill_(total)


class Entry(NamedTuple):
    """Names a value in any env with that transform, also if another has more casts or other transforms around it."""

    kind: str  # The name of the transform's class.
    rank: int  # How many of that class come before it.
    name: str
    is_state: bool  # In the state dict. Otherwise it is an attribute, such as a step limit.


Entries = dict[Entry, bytes]

Report = dict[tuple[Any, ...], Any]
"""What each normaliser of a worker has counted during a batch."""

_WRAPPERS = "gymnasium"
"""A report has the statistics of Gymnasium's normalisers under this name and the worker's index."""


class WrapperStatsUpdate(NamedTuple):
    """The statistics of Gymnasium's normalisers as the program last set them, and how often it has done so."""

    revision: int
    stats: saved_stats.AllStats


class FollowedEnv:
    """The parent's side. With `shares_memory`, workers see what is in shared memory for themselves."""

    def __init__(self, env: EnvBase, shares_memory: bool) -> None:
        self._env, self._shares_memory = env, shares_memory
        self._at_start, self._changed = self._entries(), set[Entry]()
        self._wrapper_update = WrapperStatsUpdate(0, saved_stats.read_all(env))
        self._known_wrapper_stats = self._wrapper_update.stats
        self._wrapper_stats_by_worker: dict[int, saved_stats.AllStats] = {}

    def wrapper_stats(self) -> WrapperStatsUpdate:
        """What workers are sent of Gymnasium's normalisers. It changes when the program has loaded other statistics."""
        now = saved_stats.read_all(self._env)
        if not saved_stats.are_equal(now, self._known_wrapper_stats):
            self._wrapper_update = WrapperStatsUpdate(self._wrapper_update.revision + 1, now)
            self._known_wrapper_stats = now
            self._wrapper_stats_by_worker.clear()
        return self._wrapper_update

    def restart_wrapper_stats(self) -> None:
        """Have new workers start from the statistics that the parent has now."""
        self._known_wrapper_stats = {}

    def _merge_wrapper_stats(self, worker: int, reported: WrapperStatsUpdate) -> None:
        """Give the parent's wrappers the pooled statistics of all workers, so that its state dict has them."""
        if reported.revision != self.wrapper_stats().revision:  # The program has loaded others since.
            return
        self._wrapper_stats_by_worker[worker] = reported.stats
        everyone = self._wrapper_stats_by_worker.values()
        rows = {name: [row for stats in everyone for row in stats.get(name, ())] for name in reported.stats}
        saved_stats.write_all(self._env, rows)
        self._known_wrapper_stats = saved_stats.read_all(self._env)

    def changes(self) -> Entries:
        """The present value of all that has ever been changed."""
        now = self._entries()
        self._changed.update(entry for entry, value in now.items() if value != self._at_start.get(entry))
        return {entry: value for entry, value in now.items() if entry in self._changed}

    def merge(self, reports: Iterable[Report]) -> None:
        """Take in what workers have counted."""
        named = _named(self._env)
        for report in reports:
            for name, counted in report.items():
                if name[0] == _WRAPPERS:
                    self._merge_wrapper_stats(name[1], counted)
                elif name in named and not (self._shares_memory and _is_shared(learnt_state(named[name]))):
                    merge(named[name], counted)
        running.release(list(named.values()))

    def statistics(self) -> Entries:
        """The state of each `ObservationNorm`."""
        norms = {name for name, each in _named(self._env).items() if isinstance(each, envs.ObservationNorm)}
        return {entry: value for entry, value in self._entries().items() if entry[:2] in norms and entry.is_state}

    def _entries(self) -> Entries:
        return {
            Entry(kind, rank, name, is_state): dumps(value, "env's state", comparable=True)
            for (kind, rank), transform in _named(self._env).items()
            for is_state, values in ((True, learnt_state(transform).items()), (False, _settings(transform)))
            for name, value in values
            if not (self._shares_memory and _is_shared(value))
        }


class FollowingEnv:
    """A worker's side."""

    def __init__(self, env: EnvBase, worker: int) -> None:
        self._env, self._worker, self._wrapper_revision = env, worker, -1
        self._transforms, self._taken = _named(env), Entries()
        self._counters = {name: Counter(each) for name, each in self._transforms.items()}
        self._reports: list[Report] = []

    def take_reports(self) -> list[Report]:
        """What has been counted since the last call."""
        self._count()
        reports, self._reports = self._reports, []
        stats = saved_stats.read_all(self._env)
        if stats:
            reports.append({(_WRAPPERS, self._worker): WrapperStatsUpdate(self._wrapper_revision, stats)})
        return reports

    def take_wrapper_stats(self, update: WrapperStatsUpdate) -> None:
        """Give Gymnasium's normalisers the statistics in `update`, unless they have had those already."""
        if update.revision != self._wrapper_revision:
            self._wrapper_revision = update.revision
            saved_stats.write_all(self._env, update.stats)

    def _count(self) -> None:
        if report := {name: news for name, each in self._counters.items() if (news := each.report()) is not None}:
            self._reports.append(report)

    def take_statistics(self, statistics: Entries, also_own: bool) -> None:
        """Give them to the normalisers that have none, or `also` to those that have their `own`."""
        lacking = {name for name, each in self._transforms.items() if not getattr(each, "initialized", True)}
        self._load({entry: value for entry, value in statistics.items() if also_own or entry[:2] in lacking})

    def take(self, changes: Entries) -> None:
        """Take those of `changes` that are new."""
        self._load({entry: value for entry, value in changes.items() if self._taken.get(entry) != value})
        self._taken = changes

    def _load(self, entries: Entries) -> None:
        self._count()
        states: dict[Transform, dict[str, Any]] = collections.defaultdict(dict)
        for entry, value in entries.items():
            if (transform := self._transforms.get(entry[:2])) is None:
                continue
            if entry.is_state:
                states[transform][entry.name] = pickle.loads(value)
            else:
                part, _, name = entry.name.rpartition(".")
                setattr(transform.get_submodule(part), name, pickle.loads(value))
        for transform, state in states.items():
            load_learnt_state(transform, learnt_state(transform) | state)
        for counter in self._counters.values():
            counter.start()


def warn_of_running_statistics(env: EnvBase, shares_memory: bool) -> None:
    """Tell the caller of `make_collector` of statistics that workers would update apart."""
    for transform in split_at_cast(env)[0]:
        if isinstance(transform, envs.VecNorm) and not (shares_memory or transform.frozen):
            warnings.warn(
                f"{type(transform).__name__} keeps updating in each worker, and nothing flows back, so the parent's "
                "statistics will differ. Use VecNormV2, or normalize=True with stats='running'.",
                stacklevel=5,
            )


def _named(env: EnvBase) -> dict[tuple[Any, ...], Transform]:
    named: dict[tuple[Any, ...], Transform] = {}
    for transform in split_at_cast(env)[0]:
        kind = type(transform).__name__
        named[kind, sum(name[0] == kind for name in named)] = transform
    return named


def _settings(transform: Transform) -> Iterator[tuple[str, Any]]:
    """The public attributes of `transform` and its parts that hold plain data."""
    for prefix, part in transform.named_modules():
        for name, value in () if isinstance(part, RunningStats) else vars(part).items():  # The state dict has those.
            if (
                not name.startswith("_")
                and name not in ("latest", "is_read_only")
                and not contents.leads_to(value, _is_not_data)
            ):
                yield f"{prefix}.{name}", value


def _is_not_data(value: Any) -> bool:
    plain_types = (*contents.ATOMS, *contents.COLLECTIONS, tuple, np.ndarray, Tensor)
    return type(value) not in plain_types and not isinstance(value, np.generic)


def _is_shared(value: Any) -> bool:
    return any(isinstance(each, Tensor) and each.is_shared() for each in _upstream.tree_flatten(value)[0])
