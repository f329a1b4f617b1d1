"""Closing a `ParallelEnv` that is still open when the program ends."""

from __future__ import annotations

import contextlib
import weakref
from multiprocessing.util import Finalize

from torchrl.envs import EnvBase, ParallelEnv

_registered: weakref.WeakSet[ParallelEnv] = weakref.WeakSet()


def close_at_exit(simulator: EnvBase) -> None:
    """If `simulator` is a `ParallelEnv`, close it before Python waits for its workers, which would never end.

    A stock collector closes its env when it is dropped, whereas this package's collectors leave it open. Garbage
    collection can't be relied on to close it: TorchRL keeps the `ImportError` of an optional library in a global, and
    that error's traceback holds the first env that the program has built.
    """
    if isinstance(simulator, ParallelEnv) and simulator not in _registered:
        _registered.add(simulator)
        # A finaliser with a priority runs just before that wait. Unlike `atexit`, it runs in worker processes too.
        Finalize(simulator, _close, args=(weakref.ref(simulator),), exitpriority=0)


def _close(reference: weakref.ref[ParallelEnv]) -> None:
    simulator = reference()
    if simulator is not None:
        with contextlib.suppress(OSError, EOFError, RuntimeError):  # Ctrl-C has ended the workers already.
            simulator.close(raise_if_closed=False)
