"""Loading an `ObservationNorm` from a pickle of release 0.1.0.

In such a pickle, `loc`, `scale` and `standard_normal` are buffers of the normaliser itself, and the counts of running
statistics are in its attribute `tally`. `ObservationNorm.__setstate__` needs all of them in a `RunningStats` submodule.
"""

from __future__ import annotations

from typing import Any

from .stats import RunningStats


class Tally:
    """A stand-in for the class of the old `tally` attribute. Unpickling fills in its attributes.

    Attributes:
        used: The moments behind `loc` and `scale`.
        revision: How often the statistics had changed.
        _news: The moments of pending frames, which had been counted and were not in `used` yet.
        _rows: Further pending frames, as arrays.
        waiting: The number of all pending frames.
        _frame: The shape of one frame.
        _shape: The shape of the statistics.
    """

    upgraded: RunningStats | None = None  # Kept here, so that normalisers that shared a tally share the result.


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled attributes of a normaliser, with its statistics in a `RunningStats`."""
    if "stats" in state["_modules"]:
        return state
    state = dict(state)
    state.pop("follows", None)  # An old attribute that nothing reads.
    tally = state.pop("tally", Tally())
    if tally.upgraded is None:
        buffers = state["_buffers"]
        tally.upgraded = RunningStats(buffers["loc"], buffers["scale"], buffers["standard_normal"])
        _copy_counts(vars(tally), tally.upgraded)
    return state | {"_buffers": {}, "_modules": {"stats": tally.upgraded}, "latest": {}}


def _copy_counts(tally: dict[str, Any], stats: RunningStats) -> None:
    """Copy the moments and the pending frames from the attributes of a `Tally` into `stats`."""
    if "used" not in tally:  # The oldest pickles have no running statistics.
        return
    stats.moments = tally["used"]
    stats.revision = tally["revision"]
    stats.pending.set_shapes(frame_shape=tally["_frame"], stats_shape=tally["_shape"])
    stats.pending.add_moments(tally["_news"])
    for values in tally["_rows"]:
        stats.pending.add_frames(values, count=0)  # The total is set below.
    stats.pending.frames = tally["waiting"]
