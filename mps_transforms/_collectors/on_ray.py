"""TorchRL's Ray collector: the learner stays here while other machines simulate."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from torchrl.collectors.distributed import RayCollector

from .. import _upstream
from .._objects.code import has_device_tensor
from .arguments import for_each
from .in_worker import Update, WorkerCollector, WorkerSettings
from .worker_envs import EnvRecipe
from .worker_transforms import Report
from .workers import WorkersCollector


@contextlib.contextmanager
def local_ray(workers: int) -> Iterator[dict[str, Any]]:
    """Yield arguments with which `ray.init`, within the block, starts a Ray that contacts nothing but loopback."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with mock.patch.dict(os.environ, variables), _upstream.ray_on_loopback():
        # A count of TPUs spares the query for one. Workers ask for a CPU each, so there must be enough.
        cpus = max(workers, os.cpu_count() or 1)
        yield {"address": "local", "include_dashboard": False, "num_cpus": cpus, "resources": {"TPU": 0}}


class RayWorkers(WorkersCollector, RayCollector):
    """Sends each idle worker the current policy before it starts on a batch."""

    def _start_workers(self, recipes: list[EnvRecipe], settings: list[WorkerSettings], options: dict[str, Any]) -> None:
        own = inspect.signature(RayCollector.__init__).parameters  # It takes the others inside `collector_kwargs`.
        for_workers = {name: options.pop(name) for name in list(options) if name not in own}
        if "replay_buffer" in options:
            for_workers["postproc"] = options.pop("postproc", None)
        given = for_each("collector_kwargs", options.get("collector_kwargs", {}), len(recipes))
        config = {name: value for name, value in options.get("ray_init_config", {}).items() if value is not None}
        joins = ray.is_initialized() or config.get("address", os.environ.get("RAY_ADDRESS", "local")) != "local"
        with contextlib.ExitStack() as starting, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The policy is not an nn.Module")
            options.setdefault("remote_configs", {"num_cpus": 1})
            options.update(
                collector_class=WorkerCollector,
                collector_kwargs=[for_workers | each for each in given],
                ray_init_config=({} if joins else starting.enter_context(local_ray(len(recipes)))) | config,
                total_frames=sys.maxsize if options.get("total_frames", -1) < 0 else options["total_frames"],
                update_after_each_batch=not options["sync"],
                max_weight_update_interval=-1,
                weight_sync_schemes={},
            )
            RayCollector.__init__(self, recipes, policy_factory=settings, num_collectors=len(recipes), **options)
        self.requested_frames_per_batch = self.frames_per_batch
        self._weight_sync_initialized = True
        self._idle = list(range(len(recipes)))

    def _end_workers(self, timeout: float | None, raise_on_error: bool) -> None:
        if hasattr(self, "remote_collectors"):
            if not ray.is_initialized():  # The user has ended it. Ending a worker now would start a new one.
                self.remote_collectors.clear()
            RayCollector.shutdown(self, timeout)

    def _publish(self) -> None:
        if self._running and self._idle:
            self._gather()
            self._send(self._updates())

    def _reports(self, workers: list[int] | None = None) -> Iterator[tuple[int, list[Report]]]:
        asked = self._idle if workers is None else workers
        return zip(asked, ray.get([self.remote_collectors[i].take_reports.remote() for i in asked]), strict=True)

    def _replies(self, method: str, arguments: list[tuple[Any, ...]]) -> list[bytes]:
        return self.map_fn(method, arguments)

    def _send(self, updates: dict[int, Update]) -> None:
        stored = {leader: ray.put(update) for leader, update in updates.items()}
        ray.get([self.remote_collectors[index].follow.remote(stored[self._leaders[index]]) for index in self._idle])

    def iterator(self) -> Iterator[Any]:
        self._idle = list(range(len(self._sources)))
        for batch in super().iterator():
            if self.update_after_each_batch:  # From here on, TorchRL's loop says when a worker is idle.
                self._idle = []
            yield batch

    def update_policy_weights_(self, policy_or_weights: Any = None, *, worker_ids: Any = None, **named: Any) -> None:
        if self._idle or not isinstance(worker_ids, int) or policy_or_weights is not None or named:
            return super().update_policy_weights_(policy_or_weights, worker_ids=worker_ids, **named)
        for _, reports in self._reports([worker_ids]):
            self._followed[self._sources[worker_ids].env].merge(reports)
        ray.get(self.remote_collectors[worker_ids].follow.remote(self._updates()[self._leaders[worker_ids]]))

    def _explained(self, error: Exception) -> str | None:
        if not isinstance(error, ray.exceptions.RayActorError):
            return None
        actors = [_upstream.ray_actor_id(actor) for actor in self.remote_collectors]
        return f"Collector worker {actors.index(error.actor_id) if error.actor_id in actors else '?'} died: {error}"

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        seed = super().set_seed(seed, static_seed)
        self.map_fn("reset")  # As worker processes do.
        return seed

    def add_collectors(self, *args: Any, **kwargs: Any) -> None:
        if not self._launching:
            raise RuntimeError("add_collectors would add workers that follow no policy. Pass a larger num_collectors.")
        super().add_collectors(*args, **kwargs)

    def local_policy(self) -> Any:
        return self.policy

    def _counters(self) -> dict[str, Any]:
        frames = int(self.collected_frames)
        return super()._counters() | {"frames": frames, "iter": frames // self.frames_per_batch - 1}

    def _load_counters(self, state: dict[str, Any]) -> None:
        super()._load_counters(state)
        self.collected_frames = state["frames"]

    def _background_uses_device(self) -> bool:
        return has_device_tensor(self._policies())

    def shutdown(self, timeout: float | None = None, shutdown_ray: bool = False, close_env: bool = True) -> None:
        """End the workers, and Ray too if this collector started it."""
        self._shut_down(timeout, close_env, raise_on_error=True)
        if shutdown_ray:
            ray.shutdown()
