"""TorchRL's multi-process collectors, with workers that never touch the device."""

from __future__ import annotations

import atexit
import contextlib
import functools
import pickle
import signal
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
from tensordict import TensorDictBase
from torchrl.collectors import MultiAsyncCollector, MultiCollector, MultiSyncCollector

from .. import _upstream
from .in_worker import Update, WorkerCollector, WorkerSettings, write_whole
from .worker_envs import EnvRecipe
from .worker_transforms import Report
from .workers import WorkersCollector, WorkerSource


class _ProcessCollector(WorkersCollector, MultiCollector):
    """Updates go through a file, replaced whole: a busy worker isn't interrupted, and a dead one holds no lock."""

    def __init__(self, sources: Sequence[WorkerSource], **kwargs: Any) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="mps-transforms-")
        self._folder, self._serial = Path(self._temporary.name), 0
        # Without this, an exit would wait for the workers for ever.
        self._at_exit = functools.partial(_shut_down, weakref.ref(self))
        atexit.register(self._at_exit)
        super().__init__(sources, **kwargs)

    def _start_workers(self, recipes: list[EnvRecipe], settings: list[WorkerSettings], options: dict[str, Any]) -> None:
        self._iterated = False
        for file in self._folder.iterdir():
            file.unlink()
        try:
            super(WorkersCollector, self).__init__(
                recipes, policy_factory=settings, collector_class=WorkerCollector, **options
            )
        except RuntimeError as error:
            if isinstance(error.__cause__, EOFError):
                error.add_note('A script that starts workers must do so under `if __name__ == "__main__":`.')
            raise

    def _end_workers(self, timeout: float | None, raise_on_error: bool) -> None:
        try:
            with contextlib.suppress(Exception) if self._exit_codes() else contextlib.nullcontext():
                super().shutdown(timeout=timeout, raise_on_error=raise_on_error)
        finally:
            for worker in _upstream.open_workers(self).values():  # A shutdown that fails or is interrupted leaves some.
                worker.kill()
                worker.join()

    def _file_for(self, leader: int) -> Path:
        return self._folder / f"{leader}.update"

    def _send(self, updates: dict[int, Update]) -> None:
        self._serial += 1
        for leader, update in updates.items():
            write_whole(self._file_for(leader), b"%d\n" % self._serial + cloudpickle.dumps(update))

    def _reports(self) -> Iterator[tuple[int, list[Report]]]:
        for file in sorted(self._folder.glob("*.counted")):
            yield int(file.stem.partition("-")[0]), cloudpickle.loads(file.read_bytes())
            file.unlink()

    def _replies(self, method: str, arguments: list[tuple[Any, ...]]) -> list[bytes]:
        """Ask through files. A message on TorchRL's own pipe makes a busy worker drop its batch and stop."""
        self._serial += 1
        files = [self._folder / f"{index}-{self._serial}.reply" for index in range(len(arguments))]
        for index, reply_file in enumerate(files):
            write_whole(self._folder / f"{index}.request", pickle.dumps((method, arguments[index], reply_file)))
        while not all(file.exists() for file in files):
            if self._exit_codes():
                failure = self._explained(RuntimeError())
                self._halt()
                raise RuntimeError(failure)
            time.sleep(0.002)
        replies = [file.read_bytes() for file in files]
        for file in files:
            file.unlink()
        return replies

    def iterator(self) -> Iterator[TensorDictBase | None]:
        if self._iterated and self._frames < self.total_frames:  # Workers share their buffers with one iterator only.
            self._halt()
        for batch in super().iterator():
            self._iterated = True
            storage: Any = getattr(self.replay_buffer, "storage", None)
            if not getattr(storage, "initialized", True) and len(self.replay_buffer):
                storage.get(0)  # This finds the storage that a worker laid out. A sample with ndim=2 wouldn't.
            yield batch

    def _explained(self, error: Exception) -> str | None:
        """TorchRL gives no traceback, and ends the other workers with SIGTERM."""
        if isinstance(error, OSError | EOFError):
            time.sleep(0.5)  # A pipe breaks a moment before its worker's exit code can be read.
        if report := next(self._folder.glob("*.error"), None):
            return report.read_text()
        ended = self._exit_codes()
        index = min(ended, key=lambda index: ended[index] == -signal.SIGTERM, default=None)
        return None if index is None else f"Collector worker {index} died, with exit code {ended[index]}."

    def _exit_codes(self) -> dict[int, int]:
        codes = {index: worker.exitcode for index, worker in _upstream.open_workers(self).items()}
        return {index: code for index, code in codes.items() if code is not None}

    def reset(self, reset_idx: Sequence[bool] | None = None) -> None:
        self._revive()
        super().reset(reset_idx)

    def _count_update(self, workers: Sequence[int]) -> None:
        super()._count_update(workers)
        if len(workers) == self.num_workers:
            MultiCollector.increment_version(self)  # The tracker may be the user's own.

    def _counters(self) -> dict[str, Any]:
        return super()._counters() | _upstream.process_counters(self)

    def _load_counters(self, state: dict[str, Any]) -> None:
        super()._load_counters(state)
        self._frames, self._iter = state["frames"], state["iter"]
        if "traj_pool" in state:
            self._traj_pool.load_state_dict(state["traj_pool"])

    def _background_uses_device(self) -> bool:
        return False

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers, and close the parent's env unless another collector is using it."""
        if self._launching:  # TorchRL gives up on workers that didn't start.
            return self._end_workers(timeout, raise_on_error)
        try:
            self._shut_down(timeout, close_env, raise_on_error)
        finally:
            atexit.unregister(self._at_exit)
            self._temporary.cleanup()


class SyncWorkers(_ProcessCollector, MultiSyncCollector):
    """Every worker adds to every batch, with the weights of that moment."""


class AsyncWorkers(_ProcessCollector, MultiAsyncCollector):
    """Each batch comes from the first worker to finish, so its weights lag."""


def _shut_down(reference: weakref.ref[_ProcessCollector]) -> None:
    if (collector := reference()) is not None:
        collector.shutdown(raise_on_error=False)
