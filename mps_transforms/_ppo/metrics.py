"""The rows of `metrics.csv`, as text and as a curve."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Any

COLUMNS = (
    *("frames", "mean_return", "episodes", "loss", "frames_per_second", "collect_seconds", "learn_seconds"),
    *("kl", "clip_fraction", "entropy", "value_loss", "eval_return"),
)

Rows = list[dict[str, Any]]


def encode(rows: Rows, has_header: bool) -> bytes:
    writer = csv.DictWriter(table := io.StringIO(), COLUMNS, lineterminator="\n")
    if has_header:
        writer.writeheader()
    writer.writerows(rows)
    return table.getvalue().encode()


def read(path: Path, frames: int) -> Rows:
    """The rows up to `frames`. A run that was killed may have begun one more."""
    if not path.exists():
        return []
    try:
        table = list(csv.DictReader(io.StringIO(text := path.read_text("utf-8-sig"))))
        if table and not text.endswith("\n") and table[-1]["frames"] != str(frames):
            table.pop()
        if unknown := {str(name) for row in table for name in row} - set(COLUMNS):
            raise ValueError(f"it has the columns {sorted(unknown)}")
        rows = [{name: _number(name, cell) for name, cell in row.items()} for row in table]
        return [row for row in rows if row["frames"] <= frames]
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise ValueError(f"{path} has been edited or damaged: {error}. Restore it, or move it away.") from error


def curve(title: str, rows: Rows) -> bytes:
    """A PNG of the returns."""
    from matplotlib.figure import Figure

    figure, image = Figure(figsize=(7, 4), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot(xlabel="Frames", ylabel="Mean return")
    axes.set_title(f"PPO on {title}", parse_math=False)
    for name, label in (("mean_return", "training episodes"), ("eval_return", "evaluation")):
        if points := [(row["frames"], row[name]) for row in rows if row.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
            axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _number(name: str, cell: str | None) -> Any:
    return None if not cell else int(cell) if name in ("frames", "episodes") else float(cell)
