"""The collector that `make_collector` returns for `backend="ray"`. It is imported only then, since Ray is optional.

The base class, `WorkersCollector`, decides when workers start and end, and what they are told. This file carries the
messages, as calls of the workers' methods. An `Update` takes the policy and the transforms' settings to a *group* of
workers that share them, and a `Report` brings back the frames that a worker's normalisers have seen. A call waits
until the worker's current batch is finished, so only idle workers are called.
"""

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

from .._objects.code import has_device_tensor
from .arguments import per_worker
from .in_worker import Update, WorkerCollector, WorkerSettings
from .worker_envs import EnvRecipe
from .worker_transforms import Report
from .workers import WorkersCollector


class RayWorkers(WorkersCollector, RayCollector):
    """TorchRL's `RayCollector`, which here sends each worker the current policy before it starts on a batch."""

    def _start_workers(self, recipes: list[EnvRecipe], settings: list[WorkerSettings], options: dict[str, Any]) -> None:
        num_workers = len(recipes)
        options["collector_kwargs"] = _pop_worker_options(options, num_workers)
        options.setdefault("remote_configs", {"num_cpus": 1})
        if options.get("total_frames", -1) < 0:  # `RayCollector` would take -1 for a limit that it has reached.
            options["total_frames"] = sys.maxsize
        options.update(
            collector_class=WorkerCollector,
            # With this, TorchRL's asynchronous loop calls `update_policy_weights_` for each worker that becomes idle.
            update_after_each_batch=not options["sync"],
            # These two turn off TorchRL's own sending of weights.
            max_weight_update_interval=-1,
            weight_sync_schemes={},
        )
        config = {name: value for name, value in options.get("ray_init_config", {}).items() if value is not None}
        address = config.get("address", os.environ.get("RAY_ADDRESS", "local"))
        joins_a_cluster = ray.is_initialized() or address != "local"
        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            # Each worker reads its settings from its `policy_factory`. TorchRL warns that this gives no module.
            warnings.filterwarnings("ignore", "The policy is not an nn.Module")
            defaults = {} if joins_a_cluster else stack.enter_context(local_ray(num_workers))
            options["ray_init_config"] = defaults | config
            RayCollector.__init__(self, recipes, policy_factory=settings, num_collectors=num_workers, **options)
        self.requested_frames_per_batch = self.frames_per_batch  # TorchRL's base class reads it, and Ray's lacks it.
        self._weight_sync_initialized = True  # Otherwise TorchRL warns that the workers have no weights yet.
        self._idle_workers = list(range(num_workers))

    def _end_workers(self, timeout: float | None, raise_on_error: bool) -> None:
        if hasattr(self, "remote_collectors"):  # It is missing if TorchRL's constructor has failed early.
            if not ray.is_initialized():  # The user has shut Ray down. Any call to a worker would start a new Ray.
                self.remote_collectors.clear()
            RayCollector.shutdown(self, timeout)

    def iterator(self) -> Iterator[Any]:
        self._idle_workers = list(range(len(self._sources)))
        for batch in super().iterator():
            if self.update_after_each_batch:  # Asynchronous workers are all busy from the first batch on.
                self._idle_workers = []
            yield batch

    def update_policy_weights_(self, policy_or_weights: Any = None, *, worker_ids: Any = None, **named: Any) -> None:
        """Load any given weights. TorchRL's asynchronous loop calls this with only the id of a newly idle worker."""
        has_weights = policy_or_weights is not None or bool(named)
        if not self._idle_workers and isinstance(worker_ids, int) and not has_weights:
            self._sync_worker(worker_ids)
        else:
            super().update_policy_weights_(policy_or_weights, worker_ids=worker_ids, **named)

    def _sync_worker(self, worker: int) -> None:
        """Merge one worker's reports into the parent's env, and send that worker the current update."""
        env = self._sources[worker].env
        self._transforms_of_env[env].merge(self._reports_of([worker]))
        update = self._make_updates()[self._group_of_worker[worker]]
        ray.get(self.remote_collectors[worker].apply_update.remote(update))

    def _publish(self) -> None:
        """Merge the idle workers' reports, and update those workers. With none idle, don't pack the policy at all."""
        if self._has_workers and self._idle_workers:
            super()._publish()

    def _send_updates(self, updates_by_group: dict[int, Update]) -> None:
        stored = {group: ray.put(update) for group, update in updates_by_group.items()}
        calls = []
        for worker in self._idle_workers:
            update = stored[self._group_of_worker[worker]]
            calls.append(self.remote_collectors[worker].apply_update.remote(update))
        ray.get(calls)

    def _take_reports(self) -> dict[int, list[Report]]:
        return self._reports_of(self._idle_workers)

    def _reports_of(self, workers: list[int]) -> dict[int, list[Report]]:
        calls = [self.remote_collectors[worker].take_reports.remote() for worker in workers]
        return dict(zip(workers, ray.get(calls), strict=True))

    def _call_workers(self, method: str, arguments_by_worker: list[tuple[Any, ...]]) -> list[bytes]:
        return self.map_fn(method, arguments_by_worker)

    def _describe_failure(self, error: Exception) -> str | None:
        if not isinstance(error, ray.exceptions.RayActorError):
            return None
        actor_ids = [actor._actor_id.hex() for actor in self.remote_collectors]  # Ray's errors use this private id.
        worker = actor_ids.index(error.actor_id) if error.actor_id in actor_ids else "?"
        return f"Collector worker {worker} died: {error}"

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        seed = super().set_seed(seed, static_seed)
        self.map_fn("reset")  # TorchRL's worker processes reset after seeding, and its Ray workers don't.
        return seed

    def add_collectors(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_launching:  # TorchRL's constructor makes the first workers with this method.
            raise RuntimeError("add_collectors would add workers that get no policy. Pass a larger num_collectors.")
        super().add_collectors(*args, **kwargs)

    def local_policy(self) -> Any:
        return self.policy

    def _counters(self) -> dict[str, Any]:
        frames = int(self.collected_frames)
        last_batch_index = frames // self.frames_per_batch - 1
        return super()._counters() | {"frames": frames, "iter": last_batch_index}

    def _load_counters(self, state: dict[str, Any]) -> None:
        super()._load_counters(state)
        self.collected_frames = state["frames"]

    def _background_uses_device(self) -> bool:
        """After `start()`, a thread of this process reads the policies for each update. It may not use the GPU."""
        return has_device_tensor(self._policies())

    def shutdown(self, timeout: float | None = None, shutdown_ray: bool = False, close_env: bool = True) -> None:
        """End the workers. End Ray too if this collector has started it, or with `shutdown_ray`."""
        self._shut_down(timeout, close_env, raise_on_error=True)
        if shutdown_ray:
            ray.shutdown()


def _pop_worker_options(options: dict[str, Any], num_workers: int) -> list[dict[str, Any]]:
    """Return each worker's `collector_kwargs`, and move there the `options` that `RayCollector` doesn't take."""
    ray_parameters = inspect.signature(RayCollector.__init__).parameters
    common = {name: options.pop(name) for name in list(options) if name not in ray_parameters}
    if "replay_buffer" in options:  # Batches then go from the workers to the buffer, and never reach this process.
        common["postproc"] = options.pop("postproc", None)
    given = per_worker("collector_kwargs", options.get("collector_kwargs", {}), num_workers)
    return [common | worker_options for worker_options in given]


@contextlib.contextmanager
def local_ray(workers: int) -> Iterator[dict[str, Any]]:
    """Yield arguments with which `ray.init`, within the block, starts a Ray that contacts nothing but loopback."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with mock.patch.dict(os.environ, variables), ray_on_loopback():
        # Each worker asks for a CPU, so there must be enough. Setting "TPU" stops Ray querying cloud metadata.
        cpus = max(workers, os.cpu_count() or 1)
        yield {"address": "local", "include_dashboard": False, "num_cpus": cpus, "resources": {"TPU": 0}}


@contextlib.contextmanager
def ray_on_loopback() -> Iterator[None]:
    """Within the block, a Ray that starts binds to loopback and has no API server.

    With the dashboard and usage statistics off, that server's only work is to ask cloud metadata addresses which cloud
    this is, and no setting prevents that. The flag for loopback is patched, because Ray reads it only at its import.
    """
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield
