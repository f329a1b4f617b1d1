"""`WorkerCollector`: the collector that runs inside a worker, which is a child process or a Ray actor.

A worker never uses the GPU. It builds its own env on the CPU, and acts with a CPU copy of the parent's policy. Before a
batch it applies the parent's latest `Update`. Afterwards it has `Report`s of the frames that its normalisers have seen,
which the parent merges into its own statistics.

On Ray, the parent calls this class's methods directly. A child process instead shares a temporary folder with its
parent. It reads an `.update` file there, and writes `.reports` files, and an `.error` file with a traceback if it
fails. To have a method called, the parent writes a `.request` file, and the worker answers in a `.reply` file.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from .._envs.simulator import seeds_given
from .._objects.copies import Receiver
from .._simulators import mapping
from .._simulators.helper import pack_reply
from .._transfer.action_specs import synced_specs_of
from .acting_env import ActingEnv
from .local import LocalCollector
from .worker_transforms import PickledValues, Report, WorkerTransforms, WrapperStats

_REQUEST_POLL_SECONDS = 0.05
_PARENT_POLL_SECONDS = 0.5


class Update(NamedTuple):
    """The state of the parent, as far as a worker needs it. A worker may skip updates, so each is complete."""

    policy: bytes  # The policy, pickled with the parent's copies of the action spec, since it may refer to a copy.
    transforms: PickledValues  # The values that the user has changed in the env's transforms.
    wrapper_stats: WrapperStats  # The statistics of Gymnasium's normalising wrappers.
    policy_versions: list[int]  # For each worker, the number of calls of `update_policy_weights_`.
    state_loads: int  # How often the parent has loaded a state. Each load may rewind the next free trajectory id.


@dataclass
class WorkerSettings:
    """What a worker starts with. TorchRL passes no custom arguments to a worker, so this poses as `policy_factory`."""

    first_update: Update
    statistics: PickledValues  # The state of the parent's normalisers.
    overwrites_statistics: bool  # Whether `statistics` also replace any that the worker's env has of its own.
    seed: int
    keeps_own_seed: bool  # Whether an env that its function has seeded keeps that seed, and ignores `seed`.
    update_file: Path | None  # `None` on Ray.
    lean: bool | None  # `True` requires this package's faster rollout loop, `False` forbids it, `None` allows it.

    def __call__(self) -> WorkerSettings:
        return self


class WorkerCollector(LocalCollector):
    """A single-process collector that takes its policy and the settings of its transforms from the parent."""

    def __init__(
        self, create_env_fn: Callable[[], EnvBase], policy_factory: Callable[[], WorkerSettings], **kwargs: Any
    ) -> None:
        settings = policy_factory()
        self._index = kwargs["worker_idx"]
        self._update_file = settings.update_file
        self._folder = None if settings.update_file is None else settings.update_file.parent
        self._last_update_number: bytes | None = None
        self._state_loads = settings.first_update.state_loads
        self._policy_receiver = Receiver()
        self._reports: list[Report] = []
        self._batch_lock = threading.Lock()
        if self._folder is not None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process. Only the parent handles it.
            threading.Thread(target=_exit_with_the_parent, args=[self._folder], daemon=True).start()
            threading.Thread(target=self._answer_requests, args=[self._folder], daemon=True).start()
        with self._reporting_errors():
            env = _make_seeded_env(create_env_fn, settings)
            self._transforms = WorkerTransforms(env)
            self._transforms.load_statistics(settings.statistics, overwrite=settings.overwrites_statistics)
            self._transforms.load_changes(settings.first_update.transforms)  # Before `ActingEnv` reads the specs.
            self._acting_env = ActingEnv(env)
            self.policy = None
            self.apply_update(settings.first_update)
            kwargs.pop("policy", None)
            super().__init__(self._acting_env, self.policy, offload=None, lean=settings.lean, **kwargs)
            self._set_policy_version(settings.first_update)  # Again, now that TorchRL has made its version tracker.

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Pass the traceback of an error in the block on to the parent."""
        try:
            yield
        except Exception as error:
            message = f"Collector worker {self._index} failed:\n\n{traceback.format_exc()}"
            if self._folder is not None:  # Ray carries an exception to the parent, but a process only has an exit code.
                (self._folder / f"{self._index}.error").write_text(message)
            raise RuntimeError(message) from error

    def rollout(self) -> TensorDictBase:
        with self._reporting_errors(), self._batch_lock:
            self._read_update_file()
            batch = super().rollout()
            self._reports += self._transforms.take_reports()
            if self._folder is not None and self._reports:
                file = self._folder / f"{self._index}-{time.time_ns()}.reports"
                write_atomically(file, cloudpickle.dumps(self.take_reports()))
            return batch

    def take_reports(self) -> list[Report]:
        """Return the reports of the batches that have been finished since the last call."""
        reports, self._reports = self._reports, []
        return reports

    def _read_update_file(self) -> None:
        """Apply the update in the file, if it is new. The file has a line with a serial number, and then a pickle."""
        if self._update_file is None or not self._update_file.exists():
            return
        with self._update_file.open("rb") as file:
            number = file.readline()
            if number == self._last_update_number:
                return
            self._last_update_number = number
            update = pickle.load(file)
        self.apply_update(update)

    def apply_update(self, update: Update) -> None:
        """Take over the parent's policy, and what has changed in the parent's transforms."""
        # The env's wrappers and the policy each have a copy of the action spec. `sync` gives all the copies the action
        # mask and the bounds that were most recently written to any of them.
        synced_specs = synced_specs_of(self._acting_env)
        synced_specs.sync()
        policy, parents_specs = self._policy_receiver.unpack(update.policy)
        synced_specs.add_copies(parents_specs)
        # The parent's masks belong to an episode of the parent's env, so this worker's own masks take precedence.
        synced_specs.sync(low_priority_ids={id(spec) for _, spec in parents_specs})
        if policy is not None:  # Otherwise the actions are random.
            self.policy = policy
        self._transforms.load_changes(update.transforms)
        self._transforms.load_wrapper_stats(update.wrapper_stats)
        if update.state_loads != self._state_loads:
            self._state_loads = update.state_loads
            # The ids of the trajectories under way may now be given out again. Loading any counters, even the current
            # ones, makes TorchRL give those trajectories new ids.
            self._load_counters({"frames": self._frames, "iter": self._iter})
        self._set_policy_version(update)

    def _set_policy_version(self, update: Update) -> None:
        if getattr(self, "policy_version_tracker", None) is not None:  # It is missing before TorchRL's constructor.
            self.policy_version_tracker.version = update.policy_versions[self._index]

    def _answer_requests(self, folder: Path) -> None:
        """Run for ever in a thread, and call each method that the parent asks for, between two batches."""
        request_file = folder / f"{self._index}.request"
        while True:
            time.sleep(_REQUEST_POLL_SECONDS)
            if request_file.exists():
                claimed_file = request_file.replace(folder / f"{self._index}.claimed")  # So it is answered only once.
                method, arguments, reply_file = pickle.loads(claimed_file.read_bytes())
                with self._batch_lock:
                    write_atomically(reply_file, getattr(self, method)(*arguments))

    def count_simulators(self) -> bytes:
        """Count this worker's *simulators*, the single envs beneath its transforms. Pickle the count, or any error."""
        return pack_reply(mapping.count_simulators, self._acting_env)

    def map_own_simulators(self, request: bytes) -> bytes:
        """Call the function that the user gave to the parent's `map_simulators` on each simulator of this worker."""

        def run() -> list[Any]:
            _command, (function, arguments) = pickle.loads(request)  # The command is always "map".
            return mapping.map_simulators(self._acting_env, function, arguments)

        return pack_reply(run)

    def cascade_execute(self, attr_path: str, *args: Any, **kwargs: Any) -> Any:
        """Serve a query of the parent's, such as `get_distant_attr`, with the latest policy."""
        self._read_update_file()
        return super().cascade_execute(attr_path, *args, **kwargs)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        _seed_generators(seed)
        return super().set_seed(seed, static_seed)


def write_atomically(file: Path, content: bytes) -> None:
    """Write `file` so that another process never sees a part of it."""
    partial = file.with_name(f"{file.name}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def _make_seeded_env(create_env_fn: Callable[[], EnvBase], settings: WorkerSettings) -> EnvBase:
    _seed_generators(settings.seed)
    with seeds_given() as own_seeds:  # The list collects any seed that the user's function gives to an env.
        env = create_env_fn()
    if not (own_seeds and settings.keeps_own_seed):
        env.set_seed(settings.seed)
    return env


def _seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # Not `torch.manual_seed`, which would start up the GPU to seed it too.
    np.random.seed(seed % 2**32)


def _exit_with_the_parent(folder: Path) -> None:
    """Wait until the parent has died. Then remove `folder`, and kill this process and its children.

    A parent that is killed tells nobody. `is_alive` watches a pipe, which forked siblings keep open, so the parent's
    process id is watched too: it changes when this process is orphaned.
    """
    parent = multiprocessing.parent_process()
    parent_id = os.getppid()
    while parent is not None and parent.is_alive() and os.getppid() == parent_id:
        parent.join(_PARENT_POLL_SECONDS)
    for child in multiprocessing.active_children():
        child.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)
