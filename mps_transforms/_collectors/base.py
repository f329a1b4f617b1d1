"""`CurrentCollector`: what all collectors from `make_collector` share, with or without workers.

A TorchRL collector may act with a copy of the policy, which the user must update. These collectors always act with the
current weights of the user's own policy. So every way of giving them weights writes into that policy, and their state
dict is read from the user's policy and env, never from a worker.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector

from .._envs.state import copy_to_cpu
from .._simulators.mapping import arguments_by_simulator, count_simulators, map_simulators
from .._transfer.tensors import move_and_convert
from .acting_env import ActingEnv

END = object()
"""Marks the end of the batches. It isn't `None`, which a collector that fills a replay buffer yields for each batch."""


class CurrentCollector(BaseCollector):
    """Acts with the policy as it is at the start of each batch. `collector.policy` is the user's own object."""

    policy: Any
    _batches: Iterator[TensorDictBase | None] | None = None

    def _policies(self) -> list[Any]:
        """List the policy of each worker, as an object of this process. With no workers, list the one policy."""
        raise NotImplementedError

    def _envs(self) -> list[ActingEnv]:
        """List this process's env for each worker, wrapped in an `ActingEnv`. With no workers, list the one env."""
        raise NotImplementedError

    def _counters(self) -> dict[str, Any]:
        """Return the collector's own part of its state dict, such as the number of frames so far."""
        raise NotImplementedError

    def _load_counters(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _increment_versions(self, workers: Sequence[int]) -> None:
        """Add 1 to the policy version of each of `workers`, for TorchRL's `track_policy_version`."""
        raise NotImplementedError

    def _publish(self) -> None:
        """Send the current policy and transforms to the workers or the background thread, if there are any."""

    def _background_uses_device(self) -> bool:
        """Tell whether the thread that `start()` creates would use the GPU."""
        raise NotImplementedError

    def path(self) -> str:
        """Say whether batches come from TorchRL's loop or from this package's faster one, the lean path, and why."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nIt takes {self.path()}."

    def action_keys(self) -> list[NestedKey]:
        return self._envs()[0].action_keys

    def map_simulators(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        """Call `function(simulator, *its_values)` for each simulator that this collector steps, in workers too.

        A simulator is a single env beneath the transforms, such as a Gymnasium env. Each of `values` is a list with an
        item for each simulator, as in `env.map_simulators`. The results are in the order of the workers, and within
        each worker in the order of its simulators. An edit counts from the next step that is collected.
        """
        env = self._envs()[0]
        arguments = arguments_by_simulator(function, values, count_simulators(env))
        return map_simulators(env, function, arguments)

    def __iter__(self) -> Iterator[TensorDictBase | None]:
        while True:
            batch = self._next_or_end()
            if batch is END:
                return
            yield batch
            del batch  # Free its memory before the next batch is collected.

    def next(self) -> TensorDictBase | None:
        """Return the next batch, on its device, or `None` after the last."""
        batch = self._next_or_end()
        return None if batch is END else batch

    def _next_or_end(self) -> Any:
        """Advance the one iterator that `next` and all `for` loops share. After an exception, start a new one."""
        batches = self._batches or self._new_iterator()
        self._batches = None  # It stays `None` if the next line raises.
        batch = next(batches, END)
        if batch is not END:
            self._batches = batches
        return batch

    def _new_iterator(self) -> Iterator[TensorDictBase | None]:
        """Choose an iterator as TorchRL's `__iter__` does. That method would also shut the collector down on errors."""
        self._iteration_started = True
        # TorchRL sets this flag only on collectors with worker processes.
        workers_write_trajectories = getattr(self, "_trajectory_writes_in_workers", False)
        writes_trajectories = self.replay_write_mode == "trajectory" and not workers_write_trajectories
        if writes_trajectories or self.trajs_per_batch:
            return self._iter_by_trajectories()
        return self.iterator()

    def start(self) -> None:
        """Fill the replay buffer in the background."""
        if self._background_uses_device():
            raise RuntimeError(
                "collector.start() would act on the device from a second thread, and MPS supports only one thread. "
                "Iterate over the collector instead, or act on the CPU, with a simulator there and act_on='cpu'."
            )
        self._publish()
        super().start()

    def get_model(self, model_id: str) -> Any:
        """Return the policy, or what a path such as `"policy.module"` leads to in this process."""
        return BaseCollector.get_distant_attr(self, model_id)  # A subclass's version would ask the workers.

    def update_policy_weights_(self, policy_or_weights: Any = None, *, worker_ids: Any = None, **named: Any) -> None:
        """Put any given weights into the policy. A call with no weights is needed only after `start()`."""
        if self.weight_updater is not None:
            raise ValueError("make_collector keeps the weights current itself. Set weight_updater back to None.")
        workers = self._worker_indices(worker_ids)
        updates = requested_updates(policy_or_weights, **named)
        for model_id, weights in updates.items():
            if model_id == "policy":
                for policy, policy_weights in self._weights_for_each_policy(weights, workers):
                    load_weights(policy, policy_weights)
            else:
                load_weights(self._find_model(model_id), weights)
        if "policy" in updates:
            self._increment_versions(workers)
        self._publish()

    def receive_weights(self, policy_or_weights: Any = None, **named: Any) -> None:
        """Put the given weights into the policy. With none given, take them from the `weight_recv_schemes`."""
        weights = requested_updates(policy_or_weights, **named)["policy"]
        if weights is None:
            super().receive_weights()
        else:
            load_weights(self.policy, weights)
        self._publish()

    def _worker_indices(self, worker_ids: Any) -> list[int]:
        """Turn TorchRL's `worker_ids` into a list. A device among them selects all workers, since they share one."""
        all_workers = list(range(len(self._policies())))
        ids = list(worker_ids) if isinstance(worker_ids, list | tuple | set | range) else [worker_ids]
        if worker_ids is None or any(isinstance(each, torch.device) for each in ids):
            return all_workers
        if not set(ids) <= set(all_workers):
            raise ValueError(f"worker_ids={worker_ids!r} names a worker that doesn't exist. Use some of {all_workers}.")
        return ids

    def _find_model(self, model_id: str) -> Any:
        try:
            return self.get_model(model_id)
        except (AttributeError, LookupError) as error:
            raise KeyError(
                f"model_id={model_id!r} names nothing here. Use 'policy', or a path such as 'policy.module'."
            ) from error

    def _weights_for_each_policy(self, weights: Any, workers: list[int]) -> list[tuple[Any, Any]]:
        """Pair each distinct policy with its new weights, or with `None` if it keeps its own.

        `weights` are for all of `workers`, unless they are a dict from a worker's index to that worker's weights.
        """
        if isinstance(weights, dict) and weights and all(isinstance(key, int) for key in weights):
            by_worker = {worker: weights[worker] for worker in self._worker_indices(list(weights))}
        else:
            by_worker = dict.fromkeys(workers, weights)
        pairs: dict[int, tuple[Any, Any]] = {}
        for worker, policy in enumerate(self._policies()):
            new_weights = by_worker.get(worker)
            if new_weights is policy:
                new_weights = None
            _, first_workers_weights = pairs.setdefault(id(policy), (policy, new_weights))
            if new_weights is not first_workers_weights:
                raise ValueError(
                    "These workers share one policy, so worker_ids can't give some of them other weights. Leave "
                    "worker_ids out, or give each worker a policy of its own: policy_factory=[make, make, ...]."
                )
        return list(pairs.values())

    def state_dict(self) -> dict[str, Any]:
        """Return the weights, statistics and counters, on the CPU. Any collector from `make_collector` can load them.

        The first worker's env and policy are at the top level. Another worker has a section, such as `"worker1"`, only
        if it has an env or a policy of its own.
        """
        state = self._counters()
        for worker, key, module in self._stateful_modules():
            section = state if worker == 0 else state.setdefault(f"worker{worker}", {})
            section[key] = module.state_dict()
        return copy_to_cpu(state)

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load weights into the policy, statistics into the env, and the counters."""
        state = copy_to_cpu(dict(state_dict))
        to_load = []  # Filled first, so that a missing key raises before anything has changed.
        for worker, key, module in self._stateful_modules():
            section = state.get(f"worker{worker}", {})
            module_state = section.get(key, state.get(key))
            if module_state is not None:
                to_load.append((module, module_state))
            elif kwargs.get("strict", True):
                raise KeyError(f"The state has no {key!r}. Load a collector's state_dict(), or pass strict=False.")
        for module, module_state in to_load:
            module.load_state_dict(module_state, **kwargs)
            _invalidate_caches(module)
        self._load_counters(state)
        self._publish()

    def _stateful_modules(self) -> Iterator[tuple[int, str, nn.Module]]:
        """Yield `(the first worker that uses it, its key in a state dict, module)` for each distinct env and policy."""
        for key, modules in (("env_state_dict", self._envs()), ("policy_state_dict", self._policies())):
            for worker, module in enumerate(modules):
                if isinstance(module, nn.Module) and not any(module is earlier for earlier in modules[:worker]):
                    yield worker, key, module

    def __del__(self) -> None:
        try:
            self.shutdown(close_env=False)  # The user may still need the env, for example for a new collector.
        except Exception:  # Not `contextlib.suppress`: while Python exits, that module may be gone already.
            return


def requested_updates(
    policy_or_weights: Any = None,
    *,
    weights: Any = None,
    policy: Any = None,
    policy_weights: Any = None,
    model_id: str | None = None,
    weights_dict: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Turn the arguments of TorchRL's `update_policy_weights_` into a dict from a model's id to its new weights.

    The first four arguments are synonyms. A value of `None` in the result means that the model keeps its weights.
    """
    given = [each for each in (policy_or_weights, weights, policy, policy_weights) if each is not None]
    if len(given) > 1 or (weights_dict is not None and (given or model_id is not None)):
        raise ValueError("Give the weights once: by position, as weights= or policy=, or as weights_dict= alone.")
    if weights_dict is not None:
        return dict(weights_dict)
    return {model_id or "policy": given[0] if given else None}


def load_weights(model: Any, weights: Any) -> None:
    """Copy `weights` into `model`, from any device. They may be a module, a tensordict, a state dict or `None`."""
    if weights is not None and weights is not model:
        if not isinstance(model, nn.Module):
            raise TypeError(f"A {type(model).__name__} has no weights to replace. Load them into its network.")
        if isinstance(weights, TensorDictBase):
            _copy_weights(weights, model)
        elif isinstance(weights, nn.Module):
            _copy_weights(TensorDict.from_module(weights), model)
        else:
            model.load_state_dict(copy_to_cpu(weights))
    _invalidate_caches(model)


@torch.no_grad()
def _copy_weights(weights: TensorDictBase, model: nn.Module) -> None:
    targets = dict(TensorDict.from_module(model).items(include_nested=True, leaves_only=True))
    sources = dict(weights.items(include_nested=True, leaves_only=True))
    for key, source in sources.items():
        if key not in targets or targets[key].shape != source.shape:
            raise ValueError(
                f"The weights hold {key!r}, of shape {tuple(source.shape)}, and the model has no such tensor. "
                "Give weights from a model of the same structure: TensorDict.from_module(model)."
            )
    for key, source in copy_to_cpu(sources).items():  # This downloads all of them with one GPU synchronisation.
        target = targets[key]
        target.data.copy_(move_and_convert(source, target.dtype, target.device))


def _invalidate_caches(model: Any) -> None:
    """Tell the modules that cache results of their weights, as TorchRL's transformer does, that the weights are new."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            mark_weight_update = getattr(type(module), "mark_weight_update", None)
            if mark_weight_update is not None:
                mark_weight_update(module)
