"""What the normalisers in a worker have counted, and how the parent takes that into its own."""

from __future__ import annotations

from typing import Any

from torchrl.envs import Transform

from .. import _upstream
from .._transforms.norm import ObservationNorm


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
