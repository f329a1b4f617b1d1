"""Opening an `ObservationNorm` that release 0.1.0 has pickled, whose statistics were buffers of its own."""

from __future__ import annotations

from typing import Any

from .stats import RunningStats


class Tally:
    """What such a pickle has in place of a `RunningStats`. Unpickling gives it its attributes."""

    upgraded: RunningStats | None = None


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of a normaliser, with its statistics in a `RunningStats`."""
    if "stats" in state["_modules"]:
        return state
    state = dict(state)
    tally = state.pop("tally", Tally())
    if tally.upgraded is None:  # Normalisers that shared their statistics have the same tally.
        buffers = state["_buffers"]
        tally.upgraded = RunningStats(buffers["loc"], buffers["scale"], buffers["standard_normal"])
        _copy_counts(vars(tally), tally.upgraded)
    state.pop("follows", None)
    return state | {"_buffers": {}, "_modules": {"stats": tally.upgraded}, "latest": {}}


def _copy_counts(old: dict[str, Any], stats: RunningStats) -> None:
    if "used" not in old:  # Format version 1 counted no frames.
        return
    stats.moments, stats.revision = old["used"], old["revision"]
    stats.pending.set_shapes(old["_frame"], old["_shape"])
    stats.pending.add_moments(old["_news"])
    for values in old["_rows"]:
        stats.pending.add_frames(values, count=0)
    stats.pending.frames = old["waiting"]
