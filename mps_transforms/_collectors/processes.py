"""The collectors that `make_collector` returns for worker processes: TorchRL's, with workers that never use the GPU.

The base class, `WorkersCollector`, decides when workers start and end, and what they are told. This file carries the
messages, through files in a temporary folder. A file doesn't interrupt a busy worker, and a dead worker holds no lock
on it, whereas a message on TorchRL's own pipe makes a busy worker drop its batch and stop.

| File | Written by | Contents |
| --- | --- | --- |
| `<group>.update` | The parent | The latest policy and transform settings, for a group of workers that share them |
| `<worker>-<time>.reports` | A worker | The frames that its normalisers have seen in a batch |
| `<worker>.request` | The parent | A method for the worker to call, its arguments, and the file for the reply |
| `<worker>-<number>.reply` | A worker | The result of that call |
| `<worker>.error` | A worker | The traceback of its failure |
"""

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

from .in_worker import Update, WorkerCollector, WorkerSettings, write_atomically
from .worker_envs import EnvRecipe
from .worker_transforms import Report
from .workers import WorkersCollector, WorkerSource

_REPLY_POLL_SECONDS = 0.002


class _ProcessCollector(WorkersCollector, MultiCollector):
    """What the synchronous and the asynchronous collector share."""

    def __init__(self, sources: Sequence[WorkerSource], **kwargs: Any) -> None:
        self._temporary_folder = tempfile.TemporaryDirectory(prefix="mps-transforms-")
        self._folder = Path(self._temporary_folder.name)
        self._message_number = 0
        # Shut down at exit, or Python would wait for the workers for ever.
        self._at_exit = functools.partial(_shut_down_at_exit, weakref.ref(self))
        atexit.register(self._at_exit)
        super().__init__(sources, **kwargs)

    def _start_workers(self, recipes: list[EnvRecipe], settings: list[WorkerSettings], options: dict[str, Any]) -> None:
        self._workers_have_iterated = False
        for file in self._folder.iterdir():  # These are from earlier workers.
            file.unlink()
        try:
            # Skip our own constructors, to reach TorchRL's. It gives each worker an env function and a policy factory,
            # and `WorkerCollector` reads its settings from the factory.
            super(WorkersCollector, self).__init__(
                recipes, policy_factory=settings, collector_class=WorkerCollector, **options
            )
        except RuntimeError as error:
            if isinstance(error.__cause__, EOFError):
                error.add_note('A script that starts workers must do so under `if __name__ == "__main__":`.')
            raise

    def _end_workers(self, timeout: float | None, raise_on_error: bool) -> None:
        try:
            # TorchRL's shutdown is expected to fail if a worker has died.
            with contextlib.suppress(Exception) if self._exit_codes() else contextlib.nullcontext():
                super().shutdown(timeout=timeout, raise_on_error=raise_on_error)
        finally:
            for process in self._open_processes().values():  # A shutdown that fails or is interrupted leaves some.
                process.kill()
                process.join()

    def _update_file_of(self, group: int) -> Path:
        return self._folder / f"{group}.update"

    def _send_updates(self, updates_by_group: dict[int, Update]) -> None:
        self._message_number += 1
        first_line = b"%d\n" % self._message_number  # It tells a worker whether the update is new, without unpickling.
        for group, update in updates_by_group.items():
            write_atomically(self._update_file_of(group), first_line + cloudpickle.dumps(update))

    def _take_reports(self) -> dict[int, list[Report]]:
        reports: dict[int, list[Report]] = {}
        for file in sorted(self._folder.glob("*.reports")):
            worker, _time = file.stem.split("-")
            reports.setdefault(int(worker), []).extend(cloudpickle.loads(file.read_bytes()))
            file.unlink()
        return reports

    def _call_workers(self, method: str, arguments_by_worker: list[tuple[Any, ...]]) -> list[bytes]:
        self._message_number += 1  # So that a late reply to an interrupted call isn't taken for a reply to this one.
        reply_files = []
        for worker, arguments in enumerate(arguments_by_worker):
            reply_file = self._folder / f"{worker}-{self._message_number}.reply"
            write_atomically(self._folder / f"{worker}.request", pickle.dumps((method, arguments, reply_file)))
            reply_files.append(reply_file)
        while not all(file.exists() for file in reply_files):
            if self._exit_codes():
                failure = self._describe_dead_worker()
                self._abort_workers()
                raise RuntimeError(failure)
            time.sleep(_REPLY_POLL_SECONDS)
        replies = [file.read_bytes() for file in reply_files]
        for file in reply_files:
            file.unlink()
        return replies

    def iterator(self) -> Iterator[TensorDictBase | None]:
        # TorchRL's workers send their shared buffers only to the first iterator. So a second one needs new workers,
        # which the base class starts when it finds none.
        if self._workers_have_iterated and self._frames < self.total_frames:
            self._abort_workers()
        for batch in super().iterator():
            self._workers_have_iterated = True
            # If a worker has initialised a replay buffer's lazy storage, this process attaches to it at its first
            # `get`. Sampling from a storage with `ndim=2` needs the storage's shape before that, so force a `get`.
            storage: Any = getattr(self.replay_buffer, "storage", None)
            if not getattr(storage, "initialized", True) and len(self.replay_buffer):
                storage.get(0)
            yield batch

    def _describe_failure(self, error: Exception) -> str | None:
        if isinstance(error, OSError | EOFError):
            time.sleep(0.5)  # A pipe breaks a moment before its worker's exit code can be read.
        return self._describe_dead_worker()

    def _describe_dead_worker(self) -> str | None:
        """Return a failed worker's traceback, which TorchRL doesn't give, or else its exit code, or else `None`."""
        error_file = next(self._folder.glob("*.error"), None)
        if error_file is not None:
            return error_file.read_text()
        exit_codes = self._exit_codes()
        if not exit_codes:
            return None
        # When one worker dies, TorchRL ends the others with SIGTERM. So the cause is a worker with another exit code.
        suspects = [worker for worker, code in exit_codes.items() if code != -signal.SIGTERM] or list(exit_codes)
        worker = suspects[0]
        return f"Collector worker {worker} died, with exit code {exit_codes[worker]}."

    def _exit_codes(self) -> dict[int, int]:
        """Return the exit code of each worker that has ended, by its index."""
        codes = {worker: process.exitcode for worker, process in self._open_processes().items()}
        return {worker: code for worker, code in codes.items() if code is not None}

    def _open_processes(self) -> dict[int, Any]:
        """Return the workers' processes by index, less those that TorchRL has closed. Any use of those would raise."""
        processes = getattr(self, "procs", ())  # It is missing if TorchRL's constructor has failed early.
        return {worker: process for worker, process in enumerate(processes) if not process._closed}

    def reset(self, reset_idx: Sequence[bool] | None = None) -> None:
        self._ensure_workers()
        super().reset(reset_idx)

    def _increment_versions(self, workers: Sequence[int]) -> None:
        super()._increment_versions(workers)
        if len(workers) == self.num_workers:
            # Advance TorchRL's `PolicyVersion` in this process too: the user may have passed their own, and read it.
            MultiCollector.increment_version(self)

    def _counters(self) -> dict[str, Any]:
        # TorchRL's `state_dict` would ask the workers, and take the trajectory ids' lock, which a dead worker may hold.
        id_pool = {"traj_id": self._traj_pool._traj_id.clone()}
        return super()._counters() | {"frames": int(self._frames), "iter": self._iter, "traj_pool": id_pool}

    def _load_counters(self, state: dict[str, Any]) -> None:
        super()._load_counters(state)
        self._frames, self._iter = state["frames"], state["iter"]
        if "traj_pool" in state:
            self._traj_pool.load_state_dict(state["traj_pool"])

    def _background_uses_device(self) -> bool:
        """After `start()`, the workers fill the replay buffer by themselves, with no thread in this process."""
        return False

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers, and close the parent's env unless another collector is using it."""
        if self._is_launching:  # TorchRL's constructor calls this if workers fail to start. A later launch may succeed.
            self._end_workers(timeout, raise_on_error)
            return
        try:
            self._shut_down(timeout, close_env, raise_on_error)
        finally:
            atexit.unregister(self._at_exit)
            self._temporary_folder.cleanup()


class SyncWorkers(_ProcessCollector, MultiSyncCollector):
    """Every worker adds to every batch, with the weights of that moment."""


class AsyncWorkers(_ProcessCollector, MultiAsyncCollector):
    """Each batch comes from the first worker to finish, so its weights lag."""


def _shut_down_at_exit(reference: weakref.ref[_ProcessCollector]) -> None:
    collector = reference()
    if collector is not None:
        collector.shutdown(raise_on_error=False)
