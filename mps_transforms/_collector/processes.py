"""TorchRL's multi-process collectors, with workers that never touch the device."""

from __future__ import annotations

import atexit
import contextlib
import functools
import signal
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
from tensordict import TensorDictBase
from torchrl.collectors import MultiAsyncCollector, MultiCollector, MultiSyncCollector

from .. import _upstream
from .parent import Parent
from .worker import UPDATE_FILE, WorkerCollector


class _ProcessCollector(MultiCollector):
    """Updates go through a file, replaced whole: a busy worker isn't interrupted, and a dead one holds no lock."""

    def __init__(self, parent: Parent, **kwargs: Any) -> None:
        self._parent, self._serial = parent, 0
        self._temporary = tempfile.TemporaryDirectory(prefix="mps-transforms-")
        self._folder = Path(self._temporary.name)
        self._publish()
        # Without this, an exit would wait for the workers for ever.
        self._at_exit = functools.partial(_shut_down, weakref.ref(self))
        atexit.register(self._at_exit)
        # The recipes hold the policy. A factory tells TorchRL that the workers have one, and that it needn't sync it.
        kwargs.update(collector_class=WorkerCollector, policy_factory=dict)
        try:
            super().__init__(parent.recipes(self._folder), **kwargs)
        except RuntimeError as error:
            if isinstance(error.__cause__, EOFError):
                error.add_note('A script that starts workers must do so under `if __name__ == "__main__":`.')
            raise

    def _publish(self) -> None:
        self._serial += 1
        partial = self._folder / "partial"
        partial.write_bytes(b"%d\n" % self._serial + cloudpickle.dumps(self._parent.update()))
        partial.replace(self._folder / UPDATE_FILE)

    def update_policy_weights_(self, policy_or_weights: Any = None, *, weights: Any = None, policy: Any = None) -> None:
        """Send the current weights, which happens before every batch anyway. Call it after `start()`."""
        for given in (policy_or_weights, weights, policy):
            self._parent.load_weights(given)
        self._parent.version += 1
        self.increment_version()
        self._publish()

    def __iter__(self) -> Iterator[TensorDictBase]:
        try:
            yield from super().__iter__()
        except KeyboardInterrupt:
            self.shutdown(timeout=3, raise_on_error=False)
            raise

    def iterator(self) -> Iterator[TensorDictBase]:
        try:
            self._publish()
            for batch in super().iterator():
                yield batch
                if self._exit_codes():
                    raise RuntimeError("A worker has ended.")
                self._publish()
        except Exception as error:
            if isinstance(error, OSError | EOFError):
                time.sleep(0.5)  # A pipe breaks a moment before its worker's exit code can be read.
            if (failure := self._failure()) is None:
                raise
            raise RuntimeError(failure) from error

    def _exit_codes(self) -> dict[int, int]:
        codes = {index: worker.exitcode for index, worker in _upstream.open_workers(self).items()}
        return {index: code for index, code in codes.items() if code is not None}

    def _failure(self) -> str | None:
        """Which worker failed, and why. TorchRL gives no traceback, and ends the other workers with SIGTERM."""
        if report := next(self._folder.glob("*.error"), None):
            return report.read_text()
        ended = self._exit_codes()
        index = min(ended, key=lambda index: ended[index] == -signal.SIGTERM, default=None)
        return None if index is None else f"Collector worker {index} died, with exit code {ended[index]}."

    def next(self) -> TensorDictBase | None:
        return _upstream.next_batch(self)

    def start(self) -> None:
        self._publish()
        super().start()

    def state_dict(self) -> dict[str, Any]:
        """The current weights, statistics and counters, on the CPU."""
        return self._parent.state_dict(self._frames, self._iter + 1) | {"traj_pool": self._traj_pool.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load weights into the policy, statistics into the env, and the counters."""
        self._parent.load_state_dict(state_dict)
        self._frames, self._iter = state_dict["frames"], state_dict["iter"]
        if "traj_pool" in state_dict:
            self._traj_pool.load_state_dict(state_dict["traj_pool"])
        self._publish()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers, and close the parent's env unless another collector is using it."""
        failed = bool(self._exit_codes())
        try:
            with contextlib.suppress(Exception) if failed else contextlib.nullcontext():
                super().shutdown(timeout=timeout, raise_on_error=raise_on_error)
        finally:
            for worker in _upstream.open_workers(self).values():  # After a failure, TorchRL 0.14 leaves some running.
                worker.kill()
                worker.join()
            atexit.unregister(self._at_exit)
            self._temporary.cleanup()
            self._parent.env.release(close_env)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.shutdown(close_env=False)


class SyncWorkers(_ProcessCollector, MultiSyncCollector):
    """Every worker adds to every batch, with the weights of that moment."""


class AsyncWorkers(_ProcessCollector, MultiAsyncCollector):
    """Each batch comes from the first worker to finish, so its weights lag."""


def _shut_down(reference: weakref.ref[_ProcessCollector]) -> None:
    if (collector := reference()) is not None:
        collector.shutdown(raise_on_error=False)
