"""Keeping the transforms in a collector's workers in sync with those of the user's env, in the parent process.

Each worker has its own copy of the transforms. Before a batch, it gets the values that the user has changed in the
parent, and keeps all others, such as its own counters. After a batch, it sends back a `Report` of the frames that its
normalisers have seen, and the parent merges those into the user's normalisers.

There are three kinds of running normaliser: this package's `ObservationNorm`, TorchRL's `VecNormV2`, and Gymnasium's
`NormalizeObservation` and `NormalizeReward`. The last two aren't transforms, and are called the *wrappers* here.
"""

from __future__ import annotations

import collections
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase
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

# An `ObservationNorm`'s last raw observation, and whether it reads another env's statistics. Each process has its own.
_UNSYNCED_ATTRIBUTES = ("latest", "is_read_only")


class TransformId(NamedTuple):
    """Names a transform in both processes. An index wouldn't do, since a worker's env may have other transforms too."""

    class_name: str
    occurrence: int  # How many transforms of that class come before it.


class ValueId(NamedTuple):
    """Names one value of a transform."""

    transform: TransformId
    name: str
    in_state_dict: bool  # Otherwise it is a plain attribute, such as a step limit.


PickledValues = dict[ValueId, bytes]


class WrapperStats(NamedTuple):
    """The statistics of the wrappers. `revision` goes up whenever they are set in the parent, as by loading a state."""

    revision: int
    stats: saved_stats.AllStats


class Report(NamedTuple):
    """What a worker's normalisers have seen."""

    by_transform: dict[TransformId, Any]  # Each value is a result of `_FrameTracker.take`.
    wrappers: WrapperStats | None = None


class ParentTransforms:
    """The parent's side: finds what the user has changed in `env`, and merges the workers' reports into `env`.

    With `shares_memory`, as under an `EnvCreator`, tensors in shared memory are the workers' too, and aren't synced.
    """

    def __init__(self, env: EnvBase, shares_memory: bool) -> None:
        self._env = env
        self._shares_memory = shares_memory
        self._first_values = self._read_values()
        self._ever_changed: set[ValueId] = set()
        self._wrapper_stats_to_send = WrapperStats(0, saved_stats.read_all(env))
        self._expected_wrapper_stats = self._wrapper_stats_to_send.stats  # Any difference from these is the user's.
        self._wrapper_stats_by_worker: dict[int, saved_stats.AllStats] = {}

    def changed_values(self) -> PickledValues:
        """Return the current value of everything that has ever changed, since a worker may skip an update or be new."""
        values = self._read_values()
        self._ever_changed.update(key for key, value in values.items() if value != self._first_values.get(key))
        return {key: value for key, value in values.items() if key in self._ever_changed}

    def statistics(self) -> PickledValues:
        """Return the state dict of each `ObservationNorm`, for a worker that is starting."""
        transforms = _transforms_by_id(self._env)
        return {
            key: value
            for key, value in self._read_values().items()
            if key.in_state_dict and isinstance(transforms[key.transform], envs.ObservationNorm)
        }

    def _read_values(self) -> PickledValues:
        """Pickle each transform's state and plain attributes, in such a way that equal values give equal bytes."""
        values = {}
        for transform_id, transform in _transforms_by_id(self._env).items():
            for name, value in learnt_state(transform).items():
                values[ValueId(transform_id, name, in_state_dict=True)] = value
            for name, value in _plain_attributes(transform):
                values[ValueId(transform_id, name, in_state_dict=False)] = value
        return {
            key: dumps(value, "env's state", comparable=True)
            for key, value in values.items()
            if not (self._shares_memory and _has_shared_tensor(value))
        }

    def wrapper_stats(self) -> WrapperStats:
        """Return the wrappers' statistics to send. They are a new revision only if the user has changed them."""
        current = saved_stats.read_all(self._env)
        if not saved_stats.are_equal(current, self._expected_wrapper_stats):
            self._wrapper_stats_to_send = WrapperStats(self._wrapper_stats_to_send.revision + 1, current)
            self._expected_wrapper_stats = current
            self._wrapper_stats_by_worker.clear()
        return self._wrapper_stats_to_send

    def invalidate_wrapper_stats(self) -> None:
        """Force a new revision, so that new workers start from the statistics that the parent's wrappers have now."""
        self._expected_wrapper_stats = {}

    def merge(self, reports_by_worker: dict[int, list[Report]]) -> None:
        """Update the parent's normalisers with the frames that the workers have seen."""
        transforms = _transforms_by_id(self._env)
        for worker, reports in reports_by_worker.items():
            for report in reports:
                for transform_id, frames in report.by_transform.items():
                    if transform_id in transforms and not self._is_updated_by_workers(transforms[transform_id]):
                        _merge_frames(transforms[transform_id], frames)
                if report.wrappers is not None:
                    self._merge_wrapper_stats(worker, report.wrappers)
        running.resume(list(transforms.values()))  # Each `ObservationNorm` now merges the frames that it has queued.

    def _is_updated_by_workers(self, transform: Transform) -> bool:
        return self._shares_memory and _has_shared_tensor(learnt_state(transform))

    def _merge_wrapper_stats(self, worker: int, reported: WrapperStats) -> None:
        """Give the parent's wrappers the pooled statistics of all workers, so that its state dict has them."""
        if reported.revision != self.wrapper_stats().revision:  # The user has set other statistics since.
            return
        self._wrapper_stats_by_worker[worker] = reported.stats
        # For each kind of wrapper, list the statistics of every sub-env of every worker. `write_all` pools them.
        joined: saved_stats.AllStats = {name: [] for name in reported.stats}
        for worker_stats in self._wrapper_stats_by_worker.values():
            for name in joined:
                joined[name] += worker_stats.get(name, [])
        saved_stats.write_all(self._env, joined)
        self._expected_wrapper_stats = saved_stats.read_all(self._env)


class WorkerTransforms:
    """A worker's side: loads the parent's values into the worker's `env`, and reports what its normalisers see."""

    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self._transforms = _transforms_by_id(env)
        self._trackers = {key: _FrameTracker(transform) for key, transform in self._transforms.items()}
        self._loaded_changes: PickledValues = {}
        self._wrapper_revision = -1  # The parent's first revision is 0.
        self._reports: list[Report] = []

    def load_statistics(self, statistics: PickledValues, overwrite: bool) -> None:
        """Load the parent's `statistics` into the normalisers that have none or, with `overwrite`, into all."""
        empty = {key for key, transform in self._transforms.items() if not getattr(transform, "initialized", True)}
        self._load({key: value for key, value in statistics.items() if overwrite or key.transform in empty})

    def load_changes(self, changes: PickledValues) -> None:
        """Load the values in `changes` that differ from those of the last call."""
        self._load({key: value for key, value in changes.items() if self._loaded_changes.get(key) != value})
        self._loaded_changes = changes

    def _load(self, values: PickledValues) -> None:
        self._queue_report()  # First, because loading may overwrite the statistics of frames that aren't reported yet.
        states: dict[Transform, dict[str, Any]] = collections.defaultdict(dict)
        for key, pickled in values.items():
            transform = self._transforms.get(key.transform)
            if transform is None:
                continue
            if key.in_state_dict:
                states[transform][key.name] = pickle.loads(pickled)
            else:
                submodule, _, attribute = key.name.rpartition(".")
                setattr(transform.get_submodule(submodule), attribute, pickle.loads(pickled))
        for transform, state in states.items():
            load_learnt_state(transform, learnt_state(transform) | state)
        for tracker in self._trackers.values():
            tracker.restart()

    def load_wrapper_stats(self, parents: WrapperStats) -> None:
        """Give the wrappers the parent's statistics, once for each revision."""
        if parents.revision != self._wrapper_revision:
            self._wrapper_revision = parents.revision
            saved_stats.write_all(self._env, parents.stats)

    def take_reports(self) -> list[Report]:
        """Return what the normalisers have seen since the last call."""
        self._queue_report()
        reports, self._reports = self._reports, []
        stats = saved_stats.read_all(self._env)
        if stats:
            reports.append(Report({}, wrappers=WrapperStats(self._wrapper_revision, stats)))
        return reports

    def _queue_report(self) -> None:
        by_transform = {}
        for transform_id, tracker in self._trackers.items():
            frames = tracker.take()
            if frames is not None:
                by_transform[transform_id] = frames
        if by_transform:
            self._reports.append(Report(by_transform))


class _VecNormStats(NamedTuple):
    """The statistics of a `VecNormV2`. Each tensordict has an entry for every key that is normalised."""

    means: TensorDictBase
    means_of_squares: TensorDictBase
    counts: TensorDictBase


class _FrameTracker:
    """Summarises the frames that one transform in a worker sees. It does nothing unless that is a normaliser."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        if isinstance(transform, ObservationNorm):
            transform.stop_sharing()  # A copy of a normaliser that reads another's statistics must get its own.
            transform.stats.is_in_worker = True  # New frames then only accumulate in `pending`, for the parent.
            transform.stats.pending.take()  # Discard the frames that were copied from the parent, which has them too.
        self.restart()

    def restart(self) -> None:
        """Remember a `VecNormV2`'s current statistics, as the starting point of the next summary."""
        tensordicts = [stats.clone() for stats in _upstream.vecnorm_stats(self._transform)]
        self._vecnorm_start = _VecNormStats(*tensordicts) if tensordicts else None

    def take(self) -> Any:
        """Summarise the frames since the last call, or return `None` if there were none.

        An `ObservationNorm` gives their moments. A `VecNormV2` gives its statistics before and after them.
        """
        if isinstance(self._transform, ObservationNorm):
            moments = self._transform.stats.pending.take()
            return moments if moments.frames else None
        before = self._vecnorm_start
        self.restart()
        after = self._vecnorm_start
        if before is None or after is None or not (before.counts != after.counts).any():
            return None
        return before, after


def _merge_frames(transform: Transform, frames: Any) -> None:
    """Update `transform` with a result of `_FrameTracker.take`, as if it had just seen those frames itself."""
    if isinstance(transform, ObservationNorm):
        if transform.is_counting:  # Its statistics are running, and not frozen.
            transform.stats.pending.add_moments(frames)
        return
    vecnorm_stats = _upstream.vecnorm_stats(transform)
    if vecnorm_stats and not transform.frozen:
        before, after = frames
        _merge_vecnorm(_VecNormStats(*vecnorm_stats), before, after, transform.decay)


def _merge_vecnorm(parent: _VecNormStats, before: _VecNormStats, after: _VecNormStats, decay: float) -> None:
    """Add to `parent` the frames that have taken a worker's statistics from `before` to `after`.

    The new frames' share of a mean is `after` less what remains of `before`. That share is added to what would remain
    of `parent`. With `decay == 1` the means are plain averages, so each is weighted by its count instead.
    """
    for key, parent_count in parent.counts.items(include_nested=True, leaves_only=True):
        count_before, count_after = int(before.counts[key]), int(after.counts[key])
        new_count = count_after - count_before
        if new_count <= 0:
            continue
        total = int(parent_count) + new_count
        if decay == 1:
            parent_weight = int(parent_count) / total
            before_weight = count_before / total
            after_weight = count_after / total
        else:
            parent_weight = before_weight = decay**new_count
            after_weight = 1.0
        for field in ("means", "means_of_squares"):
            target = getattr(parent, field)[key]
            old = getattr(before, field)[key].double()
            new = getattr(after, field)[key].double()
            target.copy_(parent_weight * target.double() - before_weight * old + after_weight * new)
        parent_count.fill_(total)


def _transforms_by_id(env: EnvBase) -> dict[TransformId, Transform]:
    """Return the transforms of `env` that run on the CPU. A worker has no others."""
    cpu_transforms, _ = split_at_cast(env)
    occurrences: collections.Counter[str] = collections.Counter()
    transforms = {}
    for transform in cpu_transforms:
        class_name = type(transform).__name__
        transforms[TransformId(class_name, occurrences[class_name])] = transform
        occurrences[class_name] += 1
    return transforms


def _plain_attributes(transform: Transform) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each public attribute of `transform` and its submodules that is plain data."""
    for prefix, module in transform.named_modules():
        if isinstance(module, RunningStats):  # The state dict covers this part of an `ObservationNorm`.
            continue
        for name, value in vars(module).items():
            if name.startswith("_") or name in _UNSYNCED_ATTRIBUTES:
                continue
            if not contents.leads_to(value, _is_not_plain_data):  # This looks inside containers too.
                yield f"{prefix}.{name}", value


def _is_not_plain_data(value: Any) -> bool:
    """Tell whether `value` is anything but a number, a string or the like, a built-in container, or an array."""
    plain_types = (*contents.ATOMS, *contents.COLLECTIONS, tuple, np.ndarray, Tensor)
    return type(value) not in plain_types and not isinstance(value, np.generic)


def _has_shared_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_shared() for leaf in _upstream.tree_leaves(value))
