"""TorchRL's Ray collector: the learner stays here while other machines simulate."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
import torch
from tensordict import TensorDictBase
from torchrl.collectors.distributed import RayCollector

from .. import _upstream
from .mirror import refuse_background
from .parent import Parent
from .worker import WorkerCollector

# Arguments of a single-process collector that `RayCollector` takes only inside `collector_kwargs`.
_FOR_WORKERS = (
    *("auto_register_policy_transforms", "compact_obs", "compile_policy", "extend_buffer"),
    *("set_truncated", "track_policy_version", "use_buffers"),
)


@contextlib.contextmanager
def local_ray(workers: int) -> Iterator[dict[str, Any]]:
    """Yield arguments with which `ray.init`, within the block, starts a Ray that contacts nothing but loopback."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with mock.patch.dict(os.environ, variables), _upstream.ray_on_loopback():
        # A count of TPUs spares the query for one. Workers ask for a CPU each, so there must be enough.
        cpus = max(workers, os.cpu_count() or 1)
        yield {"address": "local", "include_dashboard": False, "num_cpus": cpus, "resources": {"TPU": 0}}


class RayWorkers(RayCollector):
    """Sends each idle worker the current weights before it starts on a batch."""

    def __init__(self, parent: Parent, sync: bool, total_frames: int | None = -1, **kwargs: Any) -> None:
        self._parent = parent
        recipes = parent.recipes()
        for_workers = {name: kwargs.pop(name) for name in _FOR_WORKERS if name in kwargs}
        if kwargs.get("replay_buffer") is not None:
            for_workers["postproc"] = kwargs.pop("postproc", None)
        kwargs["collector_kwargs"] = for_workers | kwargs.get("collector_kwargs", {})
        kwargs.setdefault("remote_configs", {"num_cpus": 1})
        kwargs.update(collector_class=WorkerCollector, update_after_each_batch=not sync, weight_sync_schemes={})
        config = {
            name: value for name, value in (kwargs.pop("ray_init_config", None) or {}).items() if value is not None
        }
        joins = ray.is_initialized() or config.get("address", os.environ.get("RAY_ADDRESS", "local")) != "local"
        with contextlib.ExitStack() as starting:
            local = {} if joins else starting.enter_context(local_ray(len(recipes)))
            super().__init__(
                recipes,
                torch.nn.Module(),  # The recipes hold the policy; TorchRL warns if it isn't given a module.
                num_collectors=len(recipes),
                sync=sync,
                total_frames=sys.maxsize if total_frames is None or total_frames < 0 else total_frames,
                ray_init_config=local | config,
                **kwargs,
            )
        self.requested_frames_per_batch = self.frames_per_batch
        self._batches = 0
        self._weight_sync_initialized = True

    def update_policy_weights_(self, policy_or_weights: Any = None, *, worker_ids: Any = None, **given: Any) -> None:
        """Not needed, since every batch starts with current weights. Weights given here go into the policy."""
        for weights in (policy_or_weights, given.get("weights"), given.get("policy")):
            self._parent.load_weights(weights)
        if isinstance(worker_ids, int):  # From TorchRL's asynchronous loop, for the worker that is idle.
            self._send([self.remote_collectors[worker_ids]])
        else:
            self._parent.version += 1

    def _send(self, workers: list[Any]) -> None:
        update = ray.put(self._parent.update())
        ray.get([worker.follow.remote(update) for worker in workers])

    def iterator(self) -> Iterator[TensorDictBase]:
        try:
            self._send(self.remote_collectors)
            for batch in super().iterator():
                self._batches += 1
                yield batch
                if not self.update_after_each_batch:
                    self._send(self.remote_collectors)
        except ray.exceptions.RayActorError as error:
            actors = [_upstream.ray_actor_id(actor) for actor in self.remote_collectors]
            index = actors.index(error.actor_id) if error.actor_id in actors else "?"
            raise RuntimeError(f"Collector worker {index} died: {error}") from error
        except KeyboardInterrupt:
            self.shutdown()
            raise

    def next(self) -> TensorDictBase | None:
        return _upstream.next_batch(self)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        seed = super().set_seed(seed, static_seed)
        self.map_fn("reset")  # As worker processes do.
        return seed

    def start(self) -> None:
        refuse_background(self._parent.mirror.is_copy)
        super().start()

    def state_dict(self) -> dict[str, Any]:
        """The current weights, statistics and counters, on the CPU."""
        return self._parent.state_dict(self.collected_frames, self._batches)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load weights into the policy, statistics into the env, and the counters."""
        self._parent.load_state_dict(state_dict)
        self.collected_frames, self._batches = state_dict["frames"], state_dict["iter"] + 1

    def shutdown(self, timeout: float | None = None, shutdown_ray: bool = False, close_env: bool = True) -> None:
        """End the workers, and Ray too if this collector started it."""
        super().shutdown(timeout, shutdown_ray)
        self._parent.env.release(close_env)
