"""The worker's side: it builds its env on the CPU, and follows the parent's policy and transforms."""

from __future__ import annotations

import contextlib
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from .._acting.acting_env import ActingEnv, split_at_cast
from .._acting.shipping import Receiver
from .._builder.assembly import statistics_follow
from .._builder.mps_ready import mps_ready
from .._builder.simulator import OnHost
from .._builder.state import learnt_states, load_learnt_state
from .._transfer.devices import CPU
from .single import LocalCollector


class Update(NamedTuple):
    """What a worker follows."""

    policy: bytes
    statistics: bytes  # The state of each transform that has any. A worker takes it only when it differs.
    settings: dict[tuple[int, type, str], Any]  # By position, type and name, those that the user has changed.
    versions: list[int]  # For each worker, the count of calls to `update_policy_weights_`.
    loads: int  # How often the counters have been loaded. The ids of trajectories under way may then be taken.


@dataclass
class EnvRecipe:
    """A worker's env function. It is pickled already, so that it holds nothing of the device and suits `fork` too."""

    function: bytes

    def __call__(self) -> EnvBase:
        token = statistics_follow.set(True)
        try:
            return mps_ready(OnHost(pickle.loads(self.function))(), device=CPU, keys=[])
        finally:
            statistics_follow.reset(token)


@dataclass
class Feed:
    """A worker's policy factory: the first update and, for a process, the file that holds the latest."""

    first: Update
    seed: int
    file: Path | None
    lean: bool | None

    def __post_init__(self) -> None:
        self._serial: bytes | None = None

    def __call__(self) -> Feed:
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

    def __init__(self, create_env_fn: Callable[[], EnvBase], policy_factory: Callable[[], Feed], **kwargs: Any) -> None:
        self._feed, self._index = policy_factory(), kwargs["worker_idx"]
        self._receiver, self._loads = Receiver(), self._feed.first.loads
        self._statistics: bytes | None = None
        if self._feed.file is not None:  # Ctrl-C reaches all of a terminal's processes. The parent decides.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        with self._reporting():
            env = create_env_fn()
            self._transforms = split_at_cast(env)[0]
            self.policy = None
            self.follow(self._feed.first)
            env.set_seed(self._feed.seed)
            _seed_generators(self._feed.seed)
            kwargs.pop("policy", None)
            super().__init__(ActingEnv(env), self.policy, None, self._feed.lean, **kwargs)
            self._take_version(self._feed.first)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            report = f"Collector worker {self._index} failed:\n\n{traceback.format_exc()}"
            if self._feed.file is not None:  # Ray carries an exception to the parent; a process, an exit code.
                self._feed.file.with_name(f"{self._index}.error").write_text(report)
            raise RuntimeError(report) from error

    def follow(self, update: Update) -> None:
        """Take the parent's policy, and what has changed in its transforms."""
        if (policy := self._receiver.unpack(update.policy)) is not None:
            self.policy = policy
        if update.statistics != self._statistics:
            self._statistics = update.statistics
            for transform, state in zip(learnt_states(self._transforms), pickle.loads(update.statistics), strict=True):
                load_learnt_state(transform, state)
        for (index, cls, name), value in update.settings.items():
            for transform in self._transforms[index : index + 1]:
                if isinstance(transform, cls):
                    setattr(transform, name, value)
        if update.loads != self._loads:
            self._loads = update.loads
            self._load_counters({"frames": self._frames, "iter": self._iter})
        self._take_version(update)

    def _take_version(self, update: Update) -> None:
        if getattr(self, "policy_version_tracker", None) is not None:
            self.policy_version_tracker.version = update.versions[self._index]

    def _catch_up(self) -> None:
        if (update := self._feed.news()) is not None:
            self.follow(update)

    def rollout(self) -> TensorDictBase:
        with self._reporting():
            self._catch_up()
            return super().rollout()

    def cascade_execute(self, attr_path: str, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return super().cascade_execute(attr_path, *args, **kwargs)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        _seed_generators(seed)
        return super().set_seed(seed, static_seed)


def _seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # Not torch.manual_seed, which starts up the device to seed it too.
    np.random.seed(seed % 2**32)
