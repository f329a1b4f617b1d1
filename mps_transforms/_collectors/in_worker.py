"""The worker's side: it builds its env on the CPU, and follows the parent's policy and transforms."""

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
from .worker_transforms import Entries, FollowingEnv, Report, WrapperStatsUpdate

_SECONDS_BETWEEN_LOOKS = 0.05


class Update(NamedTuple):
    """What a worker follows."""

    policy: bytes  # With the copies of the env's action spec, of which it may hold one.
    transforms: Entries
    wrapper_stats: WrapperStatsUpdate
    versions: list[int]  # For each worker, the count of calls to `update_policy_weights_`.
    loads: int  # How often the counters have been loaded. The ids of trajectories under way may then be taken.


@dataclass
class WorkerSettings:
    """A worker's policy factory: what it starts with and, for a process, the file that holds the latest update."""

    first: Update
    statistics: Entries
    is_alike: bool  # Its env is made as the parent's was, so statistics that it has measured itself give way.
    seed: int
    keeps_seed: bool  # One that its function sets holds. A worker that replaces another would repeat its episodes.
    file: Path | None
    lean: bool | None

    def __post_init__(self) -> None:
        self._serial: bytes | None = None

    def __call__(self) -> WorkerSettings:
        return self

    def news(self) -> Update | None:
        """The update in the file, unless it has been read."""
        if self.file is None or not self.file.exists():
            return None
        with self.file.open("rb") as file:
            serial, self._serial = self._serial, file.readline()
            return None if serial == self._serial else pickle.load(file)


class WorkerCollector(LocalCollector):
    """The collector that runs in a worker, on a policy that it is sent."""

    def __init__(
        self, create_env_fn: Callable[[], EnvBase], policy_factory: Callable[[], WorkerSettings], **kwargs: Any
    ) -> None:
        self._settings, self._index = policy_factory(), kwargs["worker_idx"]
        self._reports: list[Report] = []
        self._collecting = threading.Lock()
        self._receiver, self._loads = Receiver(), self._settings.first.loads
        if self._settings.file is not None:  # Ctrl-C reaches all of a terminal's processes. The parent decides.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            threading.Thread(target=_end_with_the_parent, args=[self._settings.file.parent], daemon=True).start()
            threading.Thread(target=self._answer_requests, args=[self._settings.file.parent], daemon=True).start()
        with self._reporting():
            _seed_generators(self._settings.seed)
            with seeds_given() as seeds:
                env = create_env_fn()
            if not (seeds and self._settings.keeps_seed):
                env.set_seed(self._settings.seed)
            self._following = FollowingEnv(env, self._index)
            self._following.take_statistics(self._settings.statistics, also_own=self._settings.is_alike)
            self._following.take(self._settings.first.transforms)
            self._acting_env, self.policy = ActingEnv(env), None
            self.follow(self._settings.first)
            kwargs.pop("policy", None)
            super().__init__(self._acting_env, self.policy, None, self._settings.lean, **kwargs)
            self._take_version(self._settings.first)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            report = f"Collector worker {self._index} failed:\n\n{traceback.format_exc()}"
            if self._settings.file is not None:  # Ray carries an exception to the parent; a process, an exit code.
                self._settings.file.with_name(f"{self._index}.error").write_text(report)
            raise RuntimeError(report) from error

    def follow(self, update: Update) -> None:
        """Take the parent's policy, and what has changed in its transforms."""
        synced_specs = synced_specs_of(self._acting_env)
        synced_specs.sync()
        policy, specs = self._receiver.unpack(update.policy)
        synced_specs.add_copies(specs)
        synced_specs.sync(outranked={id(leaf) for _, leaf in specs})  # The parent's masks are of another episode.
        if policy is not None:
            self.policy = policy
        self._following.take(update.transforms)
        self._following.take_wrapper_stats(update.wrapper_stats)
        if update.loads != self._loads:
            self._loads = update.loads
            self._load_counters({"frames": self._frames, "iter": self._iter})
        self._take_version(update)

    def _take_version(self, update: Update) -> None:
        if getattr(self, "policy_version_tracker", None) is not None:
            self.policy_version_tracker.version = update.versions[self._index]

    def _catch_up(self) -> None:
        if (update := self._settings.news()) is not None:
            self.follow(update)

    def rollout(self) -> TensorDictBase:
        with self._reporting(), self._collecting:
            self._catch_up()
            batch = super().rollout()
            self._reports += self._following.take_reports()
            if (file := self._settings.file) is not None and (reports := self.take_reports()):
                write_whole(file.with_name(f"{self._index}-{time.time_ns()}.counted"), cloudpickle.dumps(reports))
            return batch

    def take_reports(self) -> list[Report]:
        """What has been counted in finished batches since the last call. Ray's parent asks, and others read files."""
        reports, self._reports = self._reports, []
        return reports

    def _answer_requests(self, folder: Path) -> None:
        """In a worker process, call the methods that the parent asks for in a file. No batch is collected meanwhile."""
        request, taken = folder / f"{self._index}.request", folder / f"{self._index}.taken"
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if request.exists():
                method, arguments, reply_file = pickle.loads(request.replace(taken).read_bytes())
                with self._collecting:
                    write_whole(reply_file, getattr(self, method)(*arguments))

    def count_simulators(self) -> bytes:
        """A reply with the number of this worker's simulators."""
        return pack_reply(mapping.count_simulators, self._acting_env)

    def map_own_simulators(self, request: bytes) -> bytes:
        """Carry out this worker's part of the parent's `map_simulators`, and reply with the results."""
        return pack_reply(lambda: mapping.map_simulators(self._acting_env, *pickle.loads(request)[1]))

    def cascade_execute(self, attr_path: str, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return super().cascade_execute(attr_path, *args, **kwargs)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        _seed_generators(seed)
        return super().set_seed(seed, static_seed)


def write_whole(file: Path, content: bytes) -> None:
    """Write `file` so that another process never sees a part of it."""
    partial = file.with_name(f"{file.name}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def _end_with_the_parent(folder: Path) -> None:
    """A parent that is killed tells nobody, and forked siblings keep its pipes open."""
    parent, first_parent_id = multiprocessing.parent_process(), os.getppid()
    while parent is not None and parent.is_alive() and os.getppid() == first_parent_id:
        parent.join(0.5)
    for child in multiprocessing.active_children():
        child.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)


def _seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # Not torch.manual_seed, which starts up the device to seed it too.
    np.random.seed(seed % 2**32)
