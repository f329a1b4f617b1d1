"""The files of a `ppo` run. Each is replaced whole or added to, so a kill or a full disk leaves the last good one."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from . import checkpoint, metrics
from .settings import Settings

_METRICS, _CURVE, _SETTINGS = "metrics.csv", "curve.png", "settings.json"
_FILES = (checkpoint.FILE, checkpoint.BEST, _METRICS, _CURVE, _SETTINGS)
_LOCK = ".lock"


class RunFolder:
    """`path`, or by default the next free one of runs/ppo, runs/ppo-2, ... and the one last written to resume.

    From `claim` to the end of the `with` block it is locked against other runs. A lock ends with its process too.
    """

    def __init__(self, path: Path | None, resume: bool, overwrite: bool) -> None:
        self._may_hold_a_run = resume or overwrite
        self._any_free_one = path is None and not self._may_hold_a_run
        self.path = _latest_run() if path is None else path.expanduser()
        self._lock: FileLock | None = None
        self._resumes = resume
        self._rows: int | None = None  # How many this run has in its metrics.csv.
        if not self._any_free_one:
            self._check()

    @property
    def checkpoint(self) -> Path:
        return self.path / checkpoint.FILE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                (self.path / _LOCK).unlink()
            self._lock.release()
            self._lock = None

    def claim(self) -> None:
        """Make the folder and lock it. A new run does that last, so that bad input leaves nothing behind."""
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
        saved = checkpoint.read(self.checkpoint)
        return saved if "metrics" in saved else saved | {"metrics": metrics.read(self.path / _METRICS, saved["frames"])}

    def save(self, state: dict[str, Any], is_best: bool = False) -> None:
        """Write the checkpoint and the new rows of the metrics."""
        content, rows = checkpoint.encode(state), state["metrics"]
        if self._rows is None:
            self._begin(content, state)
        if is_best:
            self._write(checkpoint.BEST, content)
        if self._rows is not None:  # The row goes first: one too many is dropped by `load`, and one too few is lost.
            self._add(_METRICS, metrics.encode(rows[self._rows :], has_header=False))
            self._write(checkpoint.FILE, content)
        self._rows = len(rows)

    def plot(self, title: str, rows: metrics.Rows) -> None:
        """Draw the learning curve."""
        self._write(_CURVE, metrics.curve(title, rows))

    def _begin(self, content: bytes, state: dict[str, Any]) -> None:
        """Take the place of an earlier run, or of this one's earlier part, whose checkpoint may hold its metrics."""
        files = [(checkpoint.FILE, content), (_METRICS, metrics.encode(state["metrics"], has_header=True))]
        for name, each in reversed(files) if self._resumes else files:
            self._write(name, each)
        for name in (_CURVE,) if self._resumes else (_CURVE, checkpoint.BEST):
            with _explaining(self.path / name):
                (self.path / name).unlink(missing_ok=True)
        settings = json.dumps(dataclasses.asdict(Settings(**state["settings"])), indent=2, ensure_ascii=False)
        self._write(_SETTINGS, f"{settings}\n".encode())

    def _add(self, name: str, content: bytes) -> None:
        with _explaining(self.path / name), (self.path / name).open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _write(self, name: str, content: bytes) -> None:
        target, partial = self.path / name, self.path / f".{name}.partial"
        with _explaining(target):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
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
    files = Path("runs").glob(f"ppo*/{checkpoint.FILE}")
    ours = [file for file in files if re.fullmatch(r"ppo(-[1-9]\d*)?", file.parent.name)]
    latest = max(ours, key=lambda file: (file.stat().st_mtime_ns, len(str(file)), file), default=None)
    return next(_default_paths()) if latest is None else latest.parent


def _holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in _FILES)
