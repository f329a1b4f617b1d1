"""The files of a `ppo` run. Each is replaced whole, so a kill or a full disk leaves the last good one."""

from __future__ import annotations

import csv
import io
import itertools
import os
import shlex
import zipfile
from pathlib import Path
from typing import Any

import torch

from .._builder.state import portable

FORMAT = "mps-transforms ppo"
FORMAT_VERSION = 1

_FILES = ("checkpoint.pt", "metrics.csv", "curve.png")
_ENTRIES = {
    "settings": dict,
    "frames": int,
    "metrics": list,
    "env": dict,
    "actor": dict,
    "critic": dict,
    "optimizer": dict,
}


class RunFolder:
    """`path`, or by default the next free one of runs/ppo, runs/ppo-2, ... and the latest of them to resume."""

    def __init__(self, path: Path | None, resume: bool, overwrite: bool) -> None:
        if path is None:
            names = (Path("runs", "ppo" if number == 1 else f"ppo-{number}") for number in itertools.count(1))
            path = latest = next(names)
            while _holds_a_run(path):
                latest, path = path, next(names)
            path = latest if resume or overwrite else path
        self.path = path.expanduser()
        self.checkpoint = self.path / "checkpoint.pt"
        self.quoted = shlex.quote(str(self.path))
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. Give --out a folder.")
        if _holds_a_run(self.path) and not (resume or overwrite):
            raise ValueError(f"{self.path} already holds a run. Pass --resume, --overwrite or another --out.")

    def load(self) -> dict[str, Any]:
        """The checkpoint, read without running any code from it."""
        if not self.checkpoint.is_file():
            raise ValueError(f"There is no {self.checkpoint} to resume. Check --out, or leave --resume out.")
        advice = "Restore it from a copy, or start a new run in another --out."
        try:
            with zipfile.ZipFile(self.checkpoint) as archive:
                if archive.testzip() is not None:  # PyTorch doesn't read the checksums that it writes.
                    raise zipfile.BadZipFile
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except PermissionError:
            raise
        except Exception as error:
            raise ValueError(f"{self.checkpoint} is truncated, damaged or not a checkpoint. {advice}") from error
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise ValueError(f"{self.checkpoint} wasn't written by mps-transforms ppo. {advice}")
        version = state.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise ValueError(f"{self.checkpoint} is damaged: its format version is {version!r}. {advice}")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self.checkpoint} has format version {version}, which is newer than this release's "
                f"{FORMAT_VERSION}. Upgrade mps-transforms."
            )
        for name, kind in _ENTRIES.items():
            if not isinstance(state.get(name), kind):
                raise ValueError(f"{self.checkpoint} is damaged: it has no '{name}'. {advice}")
        return state

    def save(self, state: dict[str, Any]) -> None:
        """Write the checkpoint, with every tensor on the CPU, and the metrics."""
        checkpoint, table = io.BytesIO(), io.StringIO()
        tensors = portable({name: value for name, value in state.items() if name != "metrics"})
        torch.save({"format": FORMAT, "format_version": FORMAT_VERSION} | state | tensors, checkpoint)
        writer = csv.DictWriter(table, ["frames", "mean_return", "episodes", "loss"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(state["metrics"])
        self._write("checkpoint.pt", checkpoint.getvalue())
        self._write("metrics.csv", table.getvalue().encode())

    def plot(self, title: str, metrics: list[dict[str, Any]]) -> None:
        """Draw the learning curve."""
        from matplotlib.figure import Figure

        rows = [row for row in metrics if row["mean_return"] is not None]
        figure, image = Figure(figsize=(7, 4), layout="constrained"), io.BytesIO()
        axes = figure.add_subplot(xlabel="Frames", ylabel="Mean return of training episodes")
        axes.set_title(f"PPO on {title}", parse_math=False)
        axes.plot([row["frames"] for row in rows], [row["mean_return"] for row in rows], marker=".")
        axes.grid(alpha=0.3)
        figure.savefig(image, format="png", dpi=120)
        self._write("curve.png", image.getvalue())

    def _write(self, name: str, content: bytes) -> None:
        target, partial = self.path / name, self.path / f".{name}.partial"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            raise OSError(
                f"Can't write {target}: {error.strerror}. What was saved before is whole; "
                "make room or choose another --out."
            ) from error


def _holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in _FILES)
