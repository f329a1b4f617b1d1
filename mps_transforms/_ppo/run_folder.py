"""The folder in which the `ppo` command saves a run, and the format of its checkpoints.

The folder has `checkpoint.pt` (the latest state), `best.pt` (the state with the best evaluation), `metrics.csv`,
`settings.json` and `curve.png`. A checkpoint's *score* is the mean return of its evaluation.
Each file is replaced atomically or appended to, so a killed process or a full disk leaves the last good version.
Users may edit, move or delete the files at any time. A file that the run can't use is renamed, and never overwritten.
"""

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
from typing import Any, NamedTuple, Self

import torch
from filelock import FileLock, Timeout
from torchrl.modules import RunningValueNorm

from . import metrics
from .settings import Settings, is_same_task

CHECKPOINT_FILE = "checkpoint.pt"
BEST_FILE = "best.pt"
_METRICS_FILE = "metrics.csv"
_CURVE_FILE = "curve.png"
_SETTINGS_FILE = "settings.json"
_RUN_FILES = (CHECKPOINT_FILE, BEST_FILE, _METRICS_FILE, _CURVE_FILE, _SETTINGS_FILE)
_LOCK_FILE = ".lock"

FORMAT = "mps-transforms ppo"
# Version 1 also stored the rows of the metrics, under "metrics". `_upgrade_wide_critic` describes version 3.
FORMAT_VERSION = 3
_SCORE_KEY = "eval_return"  # Only `best.pt` has this entry.
_REQUIRED_ENTRIES = {"settings": dict, "frames": int, "env": dict, "actor": dict, "critic": dict, "optimizer": dict}
_ADVICE_ON_DAMAGE = "Restore it from a copy, or start a new run in another --out."

Evaluate = Callable[[dict[str, Any]], float]
"""A function that plays the policy of a checkpoint, and returns its score."""


class _Evaluation(NamedTuple):
    file_content: bytes
    score: float


class RunFolder:
    """The folder of one run, at `path`.

    With no `path`, a new run takes the first free folder of runs/ppo, runs/ppo-2 and so on. A run that resumes or
    overwrites takes the most recently written of those folders.

    From `claim` to the end of the `with` block, the folder is locked against other runs. The operating system releases
    the lock if the process dies.
    """

    def __init__(self, path: Path | None, resume: bool, overwrite: bool) -> None:
        self._resumes = resume
        self._accepts_existing_run = resume or overwrite
        self._picks_free_folder = path is None and not self._accepts_existing_run  # `claim` then replaces `path`.
        self.path = _latest_default_folder() if path is None else path.expanduser()
        self._lock: FileLock | None = None
        self._is_first_save = True
        self._resumed_checkpoint: dict[str, Any] = {}
        self._saved_frames = 0
        self._table: metrics.Table | None = None  # metrics.csv as this run left it.
        self._rows_written = 0
        # Release 0.1.0 saved no score in best.pt. Such a file is evaluated once, and the result is cached here.
        self._best_evaluation: _Evaluation | None = None
        if not self._picks_free_folder:
            self._check_usable()

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT_FILE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._unlock()

    def claim(self) -> None:
        """Create the folder and lock it. This is separate from the constructor so that bad options leave no folder."""
        if self._picks_free_folder:
            self._claim_free_folder()
            return
        if self._lock is None and not self._try_lock():
            raise ValueError(f"Another run is using {self.path}. Wait for it to end, or pass another --out.")
        self._check_usable()  # Another run may have written here since the constructor's check.

    def load(self) -> dict[str, Any]:
        """Claim the folder, and return its checkpoint with the rows of `metrics.csv` under "metrics"."""
        if not self.checkpoint.is_file():
            raise ValueError(f"There is no {self.checkpoint} to resume. Check --out, or leave --resume out.")
        self.claim()
        checkpoint = read_checkpoint(self.checkpoint)
        self._resumed_checkpoint = checkpoint
        self._saved_frames = checkpoint["frames"]
        rows = {row["frames"]: row for row in metrics.read(self.path / _METRICS_FILE, self._saved_frames)}
        for row in checkpoint.get("metrics", []):  # Format version 1 has its rows in the checkpoint too.
            rows[row["frames"]] = row
        return checkpoint | {"metrics": [rows[frames] for frames in sorted(rows)]}

    def save(self, state: dict[str, Any], score: float | None = None, evaluate: Evaluate | None = None) -> None:
        """Write the checkpoint and the new rows of the metrics, and `best.pt` if `score` beats the score in that file.

        Args:
            state: The entries of the checkpoint, and all rows of the metrics so far under "metrics".
            score: The mean return of the policy in `state`, if it has just been evaluated.
            evaluate: Computes the score of an existing `best.pt` that was saved without a score.
        """
        content = _serialize(state)
        starts_new_run = self._is_first_save and not self._resumes
        if starts_new_run:  # This checkpoint replaces any earlier run, so it is written before the other files.
            self._write(CHECKPOINT_FILE, content, obsolete=(BEST_FILE, _METRICS_FILE, _CURVE_FILE))
        # Any later checkpoint is written last. If the process is killed in between, the metrics have a row too many,
        # which the next resume removes. The other order could leave a checkpoint whose row or best policy is lost.
        self._update_metrics(state["metrics"])
        if self._is_first_save:
            self._rescue_renamed_best()
            self._write_settings(state["settings"])
            self._is_first_save = False
        # A score of NaN or minus infinity fails the first comparison, so it leaves best.pt alone.
        if score is not None and score > -math.inf and score > self._best_score(state, evaluate):
            self._write(BEST_FILE, _serialize(state | {_SCORE_KEY: score}))
        if not starts_new_run:
            self._write(CHECKPOINT_FILE, content)
        self._saved_frames = state["frames"]

    def plot(self, env_id: str, rows: metrics.Rows) -> None:
        """Draw the learning curve."""
        self._write(_CURVE_FILE, metrics.plot_returns(env_id, rows))

    def _claim_free_folder(self) -> None:
        """Lock the first default folder that is free, and make it `self.path`."""
        for path in _default_folders():
            self.path = path
            if path.is_file() or _contains_a_run(path) or not self._try_lock():
                continue
            if not _contains_a_run(path):
                return
            self._unlock()  # Another run started and finished between the first check and the lock.

    def _try_lock(self) -> bool:
        """Create the folder and lock it. Return false if another run has the lock."""
        lock = FileLock(self.path / _LOCK_FILE)
        with _explain_write_errors(self.path), contextlib.suppress(Timeout):
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
            self._lock = lock
        return self._lock is not None

    def _unlock(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                (self.path / _LOCK_FILE).unlink()
            self._lock.release()
            self._lock = None

    def _check_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. Give --out a folder.")
        if _contains_a_run(self.path) and not self._accepts_existing_run:
            raise ValueError(f"{self.path} already holds a run. Pass --resume, --overwrite or another --out.")

    def _rescue_renamed_best(self) -> None:
        """Write `best.pt` again if the user has renamed it to `checkpoint.pt`, which is about to be replaced."""
        if _SCORE_KEY in self._resumed_checkpoint and not (self.path / BEST_FILE).exists():
            self._write(BEST_FILE, _serialize(self._resumed_checkpoint))

    def _write_settings(self, settings: dict[str, Any]) -> None:
        """Write `settings.json`, and remove the curve, which is out of date until the run ends."""
        text = json.dumps(dataclasses.asdict(Settings(**settings)), indent=2, ensure_ascii=False)
        self._write(_SETTINGS_FILE, f"{text}\n".encode(), obsolete=(_CURVE_FILE,))

    def _best_score(self, state: dict[str, Any], evaluate: Evaluate | None) -> float:
        """Return the score of `best.pt`. Without a usable file, that is minus infinity, which any policy beats."""
        path = self.path / BEST_FILE
        if not path.exists():
            return -math.inf
        try:
            best = read_checkpoint(path)
        except ValueError:
            self._set_aside(BEST_FILE, "is damaged, or isn't a checkpoint that this release can read")
            return -math.inf
        if not is_same_task(best["settings"], state["settings"]):
            # The scores aren't comparable, and evaluating the file could import a module that the user hasn't named.
            self._set_aside(BEST_FILE, "was trained on another env, or with other env arguments")
            return -math.inf
        score = best.get(_SCORE_KEY)
        if not isinstance(score, float) and evaluate is not None:
            content = path.read_bytes()
            if self._best_evaluation is None or self._best_evaluation.file_content != content:
                self._best_evaluation = _Evaluation(content, evaluate(best))
            score = self._best_evaluation.score
        if not isinstance(score, float) or math.isnan(score):
            self._set_aside(BEST_FILE, "has no score that is a number")
            return -math.inf
        return score

    def _update_metrics(self, rows: metrics.Rows) -> None:
        """Append the rows that `metrics.csv` lacks. Somebody may have edited, replaced or removed the file."""
        try:
            content = (self.path / _METRICS_FILE).read_bytes()
        except FileNotFoundError:
            content = b""
        if self._table is not None and self._table.content == content:
            missing = rows[self._rows_written :]
        else:
            self._table = self._prepare_table(content)
            missing = [row for row in rows if row["frames"] not in self._table.rows]
        self._append(_METRICS_FILE, self._table.append(missing))
        self._rows_written = len(rows)

    def _prepare_table(self, content: bytes) -> metrics.Table:
        """Parse the `content` of `metrics.csv`, and remove any rows after the checkpoint, with a backup of the file."""
        version_1_rows = self._resumed_checkpoint.get("metrics")
        if version_1_rows is not None and metrics.is_unedited(content, version_1_rows):
            content = b""  # Format version 1 wrote fewer columns. Start afresh, so that its rows get the full header.
        try:
            table = metrics.Table(content, self._saved_frames)
        except ValueError as error:
            self._set_aside(_METRICS_FILE, str(error))
            content = b""
            table = metrics.Table(content, self._saved_frames)
        if content and table.content != content:
            backup_name = self._free_name(_METRICS_FILE)
            self._write(backup_name, content)
            print(
                f"{self.path / _METRICS_FILE} had rows after the checkpoint at {self._saved_frames} frames. "
                f"They are removed, and the whole file is kept as {backup_name}.",
                file=sys.stderr,
            )
        if table.content != content:
            self._write(_METRICS_FILE, table.content)
        return table

    def _set_aside(self, name: str, reason: str) -> None:
        """Rename a file that the run can't use and mustn't overwrite, and say so."""
        path = self.path / name
        new_name = self._free_name(name)
        with _explain_write_errors(self.path / new_name):
            path.rename(self.path / new_name)
        print(f"{path} {reason}. It is kept as {new_name}, and the run starts a new {name}.", file=sys.stderr)

    def _free_name(self, name: str) -> str:
        """Return an unused name for a backup of the file `name`, such as `metrics-kept-1.csv` for `metrics.csv`."""
        stem, suffix = os.path.splitext(name)
        candidates = (f"{stem}-kept-{number}{suffix}" for number in itertools.count(1))
        return next(candidate for candidate in candidates if not (self.path / candidate).exists())

    def _append(self, name: str, content: bytes) -> None:
        with _explain_write_errors(self.path / name), (self.path / name).open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _write(self, name: str, content: bytes, obsolete: Sequence[str] = ()) -> None:
        """Replace a file atomically. The `obsolete` files are removed first, but only once `content` is on the disk."""
        target = self.path / name
        partial = self.path / f".{name}.partial"
        with _explain_write_errors(target):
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


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load, validate and upgrade a checkpoint, without running any code from the file."""
    content = path.read_bytes()
    try:
        # A checkpoint is a zip archive, whose checksums `torch.load` doesn't verify.
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
            raise zipfile.BadZipFile
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is truncated, damaged or not a checkpoint. {_ADVICE_ON_DAMAGE}") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"{path} wasn't written by mps-transforms ppo. {_ADVICE_ON_DAMAGE}")
    _check_entries(path, state)
    if state["format_version"] < 3 and "returns" in state:  # Only a run of `--preset wide` has "returns".
        try:
            _upgrade_wide_critic(state)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: its critic or 'returns' is invalid. {_ADVICE_ON_DAMAGE}") from error
    return state


def _upgrade_wide_critic(state: dict[str, Any]) -> None:
    """Edit the critic in an older checkpoint, so that it predicts the same values under format version 3.

    `state["returns"]` has running statistics, which give a `mean` and a `scale`. Before version 3, a value was
    `output * scale + mean`. In version 3 a value is `output * scale`, so `mean / scale` is added to the output.

    The statistics stay as they are, since a new `scale` would change every value. They were measured on the critic's
    targets, whereas a resumed run updates them with running returns. That mix only alters the size of later targets.
    """
    statistics = RunningValueNorm()
    statistics.load_state_dict(state["returns"])
    *_, output_bias = state["critic"].values()  # A state dict is in the order of the layers.
    output_bias += statistics.mean / statistics.scale()


def _check_entries(path: Path, state: dict[str, Any]) -> None:
    """Raise if the checkpoint `state`, which was read from `path`, is damaged or comes from a newer release."""

    def damaged(fault: str) -> ValueError:
        return ValueError(f"{path} is damaged: {fault}. {_ADVICE_ON_DAMAGE}")

    version = state.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise damaged(f"its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this release's {FORMAT_VERSION}. "
            "Upgrade mps-transforms."
        )
    required = {**_REQUIRED_ENTRIES, "metrics": list} if version == 1 else _REQUIRED_ENTRIES
    for name, kind in required.items():
        if not isinstance(state.get(name), kind):
            raise damaged(f"it has no '{name}'")

    settings = state["settings"]
    unknown = sorted(settings.keys() - dataclasses.asdict(Settings()).keys())
    if unknown:
        raise ValueError(f"{path} has the settings {unknown}, which this release lacks. Upgrade mps-transforms.")
    for name, kind in {"env": str, "env_args": dict}.items():
        if name in settings and not isinstance(settings[name], kind):
            raise damaged(f"its setting '{name}' is no {kind.__name__}")
    if not all(isinstance(weight, torch.Tensor) and weight.isfinite().all() for weight in state["actor"].values()):
        raise damaged("its actor has weights that are NaN or infinite")


def _serialize(state: dict[str, Any]) -> bytes:
    """Return the bytes of a checkpoint for `state`. The metrics are left out, since they grow with the run."""
    entries = {name: value for name, value in state.items() if name != "metrics"}
    file = io.BytesIO()
    torch.save(entries | {"format": FORMAT, "format_version": FORMAT_VERSION}, file)
    return file.getvalue()


@contextlib.contextmanager
def _explain_write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Can't write {target}: {error.strerror}. What was saved before is whole; "
            "make room or choose another --out."
        ) from error


def _default_folders() -> Iterator[Path]:
    yield Path("runs", "ppo")
    for number in itertools.count(2):
        yield Path("runs", f"ppo-{number}")


def _latest_default_folder() -> Path:
    """Return the default folder whose checkpoint was written last, or runs/ppo if none has a checkpoint."""
    candidates = Path("runs").glob(f"ppo*/{CHECKPOINT_FILE}")
    checkpoints = [file for file in candidates if re.fullmatch(r"ppo(-[1-9]\d*)?", file.parent.name)]
    if not checkpoints:
        return next(_default_folders())
    # If two times are equal, the higher number wins. Comparing lengths first puts ppo-10 after ppo-9.
    latest = max(checkpoints, key=lambda file: (file.stat().st_mtime_ns, len(str(file)), file))
    return latest.parent


def _contains_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in _RUN_FILES)
