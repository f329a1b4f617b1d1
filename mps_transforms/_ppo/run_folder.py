"""The files of a `ppo` run. Each is replaced whole or added to, so a kill or a full disk leaves the last good one."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout

from . import metrics
from .settings import Settings, is_same_task

# The format of `checkpoint.pt`.


FILE, BEST = "checkpoint.pt", "best.pt"
FORMAT = "mps-transforms ppo"
FORMAT_VERSION = 2
SCORE = "eval_return"
"""The optional entry in which `best.pt` has the mean return of its evaluation."""

_ENTRIES = {
    "settings": dict,
    "frames": int,
    "env": dict,
    "actor": dict,
    "critic": dict,
    "optimizer": dict,
}


def encode(state: dict[str, Any]) -> bytes:
    """The file for `state`, less its metrics, which grow with the run."""
    kept = {name: value for name, value in state.items() if name != "metrics"}
    torch.save(kept | {"format": FORMAT, "format_version": FORMAT_VERSION}, file := io.BytesIO())
    return file.getvalue()


def read(path: Path) -> dict[str, Any]:
    """What the file holds. None of its code is run."""
    advice = "Restore it from a copy, or start a new run in another --out."
    content = path.read_bytes()
    try:
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:  # PyTorch doesn't read its own checksums.
            raise zipfile.BadZipFile
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is truncated, damaged or not a checkpoint. {advice}") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"{path} wasn't written by mps-transforms ppo. {advice}")
    version = state.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path} is damaged: its format version is {version!r}. {advice}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this release's {FORMAT_VERSION}. "
            "Upgrade mps-transforms."
        )
    for name, kind in (_ENTRIES | ({"metrics": list} if version == 1 else {})).items():
        if not isinstance(state.get(name), kind):
            raise ValueError(f"{path} is damaged: it has no '{name}'. {advice}")
    if unknown := sorted(state["settings"].keys() - dataclasses.asdict(Settings()).keys()):
        raise ValueError(f"{path} has the settings {unknown}, which this release lacks. Upgrade mps-transforms.")
    usual = Settings()
    for name in ("env", "env_args"):
        if not isinstance(state["settings"].get(name, value := getattr(usual, name)), type(value)):
            raise ValueError(f"{path} is damaged: its setting '{name}' is no {type(value).__name__}. {advice}")
    if not all(isinstance(each, torch.Tensor) and each.isfinite().all() for each in state["actor"].values()):
        raise ValueError(f"{path} is damaged: its actor has weights that are NaN or infinite. {advice}")
    return state


_METRICS, _CURVE, _SETTINGS = "metrics.csv", "curve.png", "settings.json"
_FILES = (FILE, BEST, _METRICS, _CURVE, _SETTINGS)
_LOCK = ".lock"

Evaluate = Callable[[dict[str, Any]], float]
"""A function that plays the policy of a checkpoint, and returns its mean return."""


class RunFolder:
    """The folder of one run, at `path`.

    With no `path`, a new run takes the first free folder of runs/ppo, runs/ppo-2 and so on. A run that resumes or
    overwrites takes the one of them that was written last.

    From `claim` to the end of the `with` block it is locked against other runs. A lock ends with its process too.
    """

    def __init__(self, path: Path | None, resume: bool, overwrite: bool) -> None:
        self._may_hold_a_run = resume or overwrite
        self._any_free_one = path is None and not self._may_hold_a_run
        self.path = _latest_run() if path is None else path.expanduser()
        self._lock: FileLock | None = None
        self._resumes = resume
        self._has_begun = False
        self._loaded: dict[str, Any] = {}  # The checkpoint that this run resumes.
        self._saved_frames = 0
        self._table: metrics.Table | None = None  # metrics.csv as this run left it.
        self._rows_in_table = 0
        # Release 0.1.0 saved no score in best.pt. This is the content of such a file, and the result of evaluating it.
        self._evaluated_best: tuple[bytes, float] | None = None
        if not self._any_free_one:
            self._check()

    @property
    def checkpoint(self) -> Path:
        return self.path / FILE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                (self.path / _LOCK).unlink()
            self._lock.release()
            self._lock = None

    def claim(self) -> None:
        """Make the folder and lock it. A new run checks its options first, so that bad input leaves no folder."""
        if self._any_free_one:
            for self.path in _default_paths():
                if not (self.path.is_file() or _holds_a_run(self.path)) and self._try_lock():
                    if not _holds_a_run(self.path):
                        return
                    self.__exit__()  # Another run has come and gone in between.
        if self._lock is None and not self._try_lock():
            raise ValueError(f"Another run is using {self.path}. Wait for it to end, or pass another --out.")
        self._check()

    def _try_lock(self) -> bool:
        lock = FileLock(self.path / _LOCK)
        with _explaining(self.path), contextlib.suppress(Timeout):
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
            self._lock = lock
        return self._lock is not None

    def _check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. Give --out a folder.")
        if _holds_a_run(self.path) and not self._may_hold_a_run:
            raise ValueError(f"{self.path} already holds a run. Pass --resume, --overwrite or another --out.")

    def load(self) -> dict[str, Any]:
        """Claim the folder, and read its checkpoint without running any code from it."""
        if not self.checkpoint.is_file():
            raise ValueError(f"There is no {self.checkpoint} to resume. Check --out, or leave --resume out.")
        self.claim()
        self._loaded = read(self.checkpoint)
        self._saved_frames = self._loaded["frames"]
        rows = {row["frames"]: row for row in metrics.read(self.path / _METRICS, self._saved_frames)}
        for row in self._loaded.get("metrics", []):  # Format version 1 has its rows in the checkpoint too.
            rows[row["frames"]] = row
        return self._loaded | {"metrics": [rows[frames] for frames in sorted(rows)]}

    def save(self, state: dict[str, Any], score: float | None = None, evaluate: Evaluate | None = None) -> None:
        """Write the checkpoint and the new rows of the metrics, and `best.pt` if `score` beats the score in that file.

        Args:
            state: What `Training.state` returns.
            score: The mean return of the policy in `state`, if it has just been evaluated.
            evaluate: Finds the score of a `best.pt` that doesn't have one.
        """
        content = encode(state)
        is_new_run = not self._has_begun and not self._resumes
        if is_new_run:  # Its first checkpoint replaces any earlier run, so it is written before the other files.
            self._write(FILE, content, obsolete=(BEST, _METRICS, _CURVE))
        # The checkpoint of a run in progress is written last. A kill then leaves a row too many, which the next resume
        # removes, and never a checkpoint whose row or best policy is lost.
        self._update_metrics(state["metrics"])
        if not self._has_begun:
            self._begin(state)
        if score is not None and score > -math.inf and score > self._best_score(state, evaluate):  # NaN is never best.
            self._write(BEST, encode(state | {SCORE: score}))
        if not is_new_run:
            self._write(FILE, content)
        self._saved_frames = state["frames"]

    def plot(self, title: str, rows: metrics.Rows) -> None:
        """Draw the learning curve."""
        self._write(_CURVE, metrics.curve(title, rows))

    def _begin(self, state: dict[str, Any]) -> None:
        """Write the settings, and remove the curve, which is out of date until the run ends."""
        if SCORE in self._loaded and not (self.path / BEST).exists():
            # best.pt was renamed to pt, so the only copy of the best policy is about to be replaced.
            self._write(BEST, encode(self._loaded))
        settings = json.dumps(dataclasses.asdict(Settings(**state["settings"])), indent=2, ensure_ascii=False)
        self._write(_SETTINGS, f"{settings}\n".encode(), obsolete=(_CURVE,))
        self._has_begun = True

    def _best_score(self, state: dict[str, Any], evaluate: Evaluate | None) -> float:
        """Return the score of `best.pt`. Without a usable file, that is minus infinity, which any policy beats."""
        path = self.path / BEST
        if not path.exists():
            return -math.inf
        try:
            best = read(path)
        except ValueError:
            self._set_aside(BEST, "is damaged, or isn't a checkpoint that this release can read")
            return -math.inf
        if not is_same_task(best["settings"], state["settings"]):  # Evaluating it could also import a foreign module.
            self._set_aside(BEST, "was trained on another env, or with other env arguments")
            return -math.inf
        score = best.get(SCORE)
        if not isinstance(score, float) and evaluate is not None:
            content = path.read_bytes()
            if self._evaluated_best is None or self._evaluated_best[0] != content:
                self._evaluated_best = content, evaluate(best)
            _, score = self._evaluated_best
        if not isinstance(score, float) or math.isnan(score):
            self._set_aside(BEST, "has no score that is a number")
            return -math.inf
        return score

    def _update_metrics(self, rows: metrics.Rows) -> None:
        """Append the rows that `metrics.csv` lacks. Somebody may have edited, replaced or removed the file."""
        try:
            content = (self.path / _METRICS).read_bytes()
        except FileNotFoundError:
            content = b""
        if self._table is not None and self._table.content == content:
            missing = rows[self._rows_in_table :]
        else:
            self._table = self._prepare_table(content)
            missing = [row for row in rows if row["frames"] not in self._table.rows]
        self._add(_METRICS, self._table.append(missing))
        self._rows_in_table = len(rows)

    def _prepare_table(self, content: bytes) -> metrics.Table:
        """Make `metrics.csv`, which has this `content`, ready for new rows. Keep a copy if anything has to go."""
        if "metrics" in self._loaded and metrics.is_plain_copy(content, self._loaded["metrics"]):
            content = b""  # Format version 1 wrote fewer columns. Its rows are written again, under today's header.
        try:
            table = metrics.Table(content, self._saved_frames)
        except ValueError as error:
            self._set_aside(_METRICS, str(error))
            content = b""
            table = metrics.Table(content, self._saved_frames)
        if content and table.content != content:
            copy = self._free_name(_METRICS)
            self._write(copy, content)
            print(
                f"{self.path / _METRICS} had rows after the checkpoint at {self._saved_frames} frames. "
                f"They are removed, and the whole file is kept as {copy}.",
                file=sys.stderr,
            )
        if table.content != content:
            self._write(_METRICS, table.content)
        return table

    def _set_aside(self, name: str, reason: str) -> None:
        """Rename a file that the run can't use and mustn't overwrite, and say so."""
        path, new_name = self.path / name, self._free_name(name)
        with _explaining(self.path / new_name):
            path.rename(self.path / new_name)
        print(f"{path} {reason}. It is kept as {new_name}, and the run starts a new {name}.", file=sys.stderr)

    def _free_name(self, name: str) -> str:
        """Return the first of `metrics-kept-1.csv`, `metrics-kept-2.csv`, ... that isn't in the folder."""
        stem, suffix = os.path.splitext(name)
        candidates = (f"{stem}-kept-{number}{suffix}" for number in itertools.count(1))
        return next(candidate for candidate in candidates if not (self.path / candidate).exists())

    def _add(self, name: str, content: bytes) -> None:
        with _explaining(self.path / name), (self.path / name).open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _write(self, name: str, content: bytes, obsolete: Sequence[str] = ()) -> None:
        """Replace a file whole. The `obsolete` files are removed first, but only once `content` is on the disk."""
        target, partial = self.path / name, self.path / f".{name}.partial"
        with _explaining(target):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                for obsolete_name in obsolete:
                    (self.path / obsolete_name).unlink(missing_ok=True)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _explaining(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Can't write {target}: {error.strerror}. What was saved before is whole; "
            "make room or choose another --out."
        ) from error


def _default_paths() -> Iterator[Path]:
    return (Path("runs", "ppo" if number == 1 else f"ppo-{number}") for number in itertools.count(1))


def _latest_run() -> Path:
    """The default folder whose checkpoint was written last, whatever its number."""
    files = Path("runs").glob(f"ppo*/{FILE}")
    ours = [file for file in files if re.fullmatch(r"ppo(-[1-9]\d*)?", file.parent.name)]
    # If two times are equal, the higher number wins. Comparing lengths first puts ppo-10 after ppo-9.
    latest = max(ours, key=lambda file: (file.stat().st_mtime_ns, len(str(file)), file), default=None)
    return next(_default_paths()) if latest is None else latest.parent


def _holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in _FILES)
