"""What a collector of ours does wherever it collects: iterating, starting, saving, and taking weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import BaseCollector

from .. import _upstream
from .._envs.state import portable
from .._simulators.mapping import arguments_by_simulator, count_simulators, map_simulators
from .._transfer.tensors import conform
from .acting_env import ActingEnv

# Weights in the forms that TorchRL's collectors take them.


def requested_updates(
    policy_or_weights: Any = None,
    *,
    weights: Any = None,
    policy: Any = None,
    policy_weights: Any = None,
    model_id: str | None = None,
    weights_dict: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """By model, the weights that the arguments of `update_policy_weights_` give, or `None` for its own."""
    given = [each for each in (policy_or_weights, weights, policy, policy_weights) if each is not None]
    if len(given) > 1 or (weights_dict is not None and (given or model_id is not None)):
        raise ValueError("Give the weights once: by position, as weights= or policy=, or as weights_dict= alone.")
    return dict(weights_dict) if weights_dict is not None else {model_id or "policy": given[0] if given else None}


def load_weights(model: Any, weights: Any) -> None:
    """Put a module's weights, a tensordict of them or a state dict into `model`, from any device."""
    if weights is not None and weights is not model:
        if not isinstance(model, nn.Module):
            raise TypeError(f"A {type(model).__name__} has no weights to replace. Load them into its network.")
        if isinstance(weights, nn.Module | TensorDictBase):
            _copy(TensorDict.from_module(weights) if not isinstance(weights, TensorDictBase) else weights, model)
        else:
            model.load_state_dict(portable(weights))
    announce_update(model)


def announce_update(model: Any) -> None:
    """Tell the modules that cache what their weights gave, as TorchRL does for its transformer."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if (mark := getattr(type(module), "mark_weight_update", None)) is not None:
            mark(module)


@torch.no_grad()
def _copy(weights: TensorDictBase, model: nn.Module) -> None:
    own, given = (dict(each.items(True, True)) for each in (TensorDict.from_module(model), weights))
    for key, value in given.items():
        if key not in own or own[key].shape != value.shape:
            raise ValueError(
                f"The weights hold {key!r}, of shape {tuple(value.shape)}, and the model has no such tensor. "
                "Give weights from a model of the same structure: TensorDict.from_module(model)."
            )
    for key, value in portable(given).items():
        own[key].data.copy_(conform(value, own[key].dtype, own[key].device))


END = object()


class CurrentCollector(BaseCollector):
    """Acts with the policy as it is at the start of each batch. `collector.policy` is the user's own object.

    A subclass lists a policy and an env for each worker, or one of each if it has no workers.
    """

    policy: Any
    _batches: Iterator[TensorDictBase | None] | None = None

    def _policies(self) -> list[Any]:
        raise NotImplementedError

    def _envs(self) -> list[ActingEnv]:
        raise NotImplementedError

    def _counters(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_counters(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def _count_update(self, workers: Sequence[int]) -> None:
        raise NotImplementedError

    def action_keys(self) -> list[NestedKey]:
        """The keys of the env's actions."""
        return self._envs()[0].action_keys

    def map_simulators(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        """Call `function(simulator, *its_values)` for each simulator that this collector steps, in workers too.

        The arguments are those of `env.map_simulators`. The results are in the order of the workers, and within each
        worker in the order of its simulators. An edit counts from the next step that is collected.
        """
        env = self._envs()[0]
        return map_simulators(env, function, arguments_by_simulator(function, values, count_simulators(env)))

    def path(self) -> str:
        """Which loop collects, and why."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nIt takes {self.path()}."

    def _publish(self) -> None:
        """Tell the workers, if there are any, of the policy and the env as they are now."""

    def _background_uses_device(self) -> bool:
        raise NotImplementedError

    def __iter__(self) -> Iterator[TensorDictBase | None]:
        while (batch := self._advance()) is not END:
            yield batch
            del batch

    def next(self) -> TensorDictBase | None:
        """The next batch, on its device, or `None` after the last."""
        return None if (batch := self._advance()) is END else batch

    def _advance(self) -> Any:
        """Every loop goes on with one iterator. An exception ends that, and the next batch starts another."""
        batches, self._batches = self._batches or _upstream.batches(self), None
        if (batch := next(batches, END)) is not END:
            self._batches = batches
        return batch

    def start(self) -> None:
        """Fill the replay buffer in the background."""
        if self._background_uses_device():
            raise RuntimeError(
                "collector.start() would act on the device from a second thread, and MPS supports one. "
                "Iterate over the collector instead, or act on the CPU, with a simulator there and act_on='cpu'."
            )
        self._publish()
        super().start()

    def get_model(self, model_id: str) -> Any:
        """The policy, or what a path such as `"policy.module"` leads to in this process."""
        return BaseCollector.get_distant_attr(self, model_id)

    def update_policy_weights_(self, policy_or_weights: Any = None, *, worker_ids: Any = None, **named: Any) -> None:
        """Put any given weights into the policy. Without any, it is needed only after `start()`."""
        if self.weight_updater is not None:
            raise ValueError("make_collector keeps the weights current itself. Set weight_updater back to None.")
        workers = self._chosen(worker_ids)
        updates = requested_updates(policy_or_weights, **named)
        for model_id, weights in updates.items():
            for model, given in self._recipients(model_id, weights, workers):
                load_weights(model, given)
        if "policy" in updates:
            self._count_update(workers)
        self._publish()

    def receive_weights(self, policy_or_weights: Any = None, **named: Any) -> None:
        """Put the given weights into the policy or, with none, those that `weight_recv_schemes` bring."""
        if (weights := requested_updates(policy_or_weights, **named)["policy"]) is None:
            super().receive_weights()
        else:
            load_weights(self.policy, weights)
        self._publish()

    def _chosen(self, worker_ids: Any) -> list[int]:
        everyone = list(range(len(self._policies())))
        ids = list(worker_ids) if isinstance(worker_ids, list | tuple | set | range) else [worker_ids]
        if worker_ids is None or any(isinstance(each, torch.device) for each in ids):
            return everyone
        if not set(ids) <= set(everyone):
            raise ValueError(f"worker_ids={worker_ids!r} names a worker that doesn't exist. Use some of {everyone}.")
        return ids

    def _recipients(self, model_id: str, weights: Any, workers: list[int]) -> list[tuple[Any, Any]]:
        """Each model that an update is for, with its weights."""
        if model_id != "policy":
            try:
                return [(self.get_model(model_id), weights)]
            except (AttributeError, LookupError) as error:
                raise KeyError(
                    f"model_id={model_id!r} names nothing here. Use 'policy', or a path such as 'policy.module'."
                ) from error
        by_worker = isinstance(weights, dict) and weights and all(isinstance(key, int) for key in weights)
        given = {i: weights[i] for i in self._chosen(list(weights))} if by_worker else dict.fromkeys(workers, weights)
        recipients: dict[int, tuple[Any, Any]] = {}
        for index, policy in enumerate(self._policies()):
            wanted = None if given.get(index) is policy else given.get(index)
            if recipients.setdefault(id(policy), (policy, wanted))[1] is not wanted:
                raise ValueError(
                    "These workers follow one policy, so worker_ids can't give some of them other weights. Leave "
                    "worker_ids out, or give each worker a policy of its own: policy_factory=[make, make, ...]."
                )
        return list(recipients.values())

    def state_dict(self) -> dict[str, Any]:
        """The current weights, statistics and counters, on the CPU. Every collector of ours loads every other's."""
        state = self._counters()
        for worker, name, holder in self._holders():
            (state.setdefault(f"worker{worker}", {}) if worker else state)[name] = holder.state_dict()
        return portable(state)

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load weights into the policy, statistics into the env, and the counters."""
        state = portable(dict(state_dict))
        parts = []
        for worker, name, holder in self._holders():
            part = state.get(f"worker{worker}", {}).get(name, state.get(name))
            if part is not None:
                parts.append((holder, part))
            elif kwargs.get("strict", True):
                raise KeyError(f"The state has no {name!r}. Load a collector's state_dict(), or pass strict=False.")
        for holder, part in parts:
            holder.load_state_dict(part, **kwargs)
            announce_update(holder)
        self._load_counters(state)
        self._publish()

    def _holders(self) -> Iterator[tuple[int, str, Any]]:
        """Each env and each policy that has a state, with the first worker that uses it."""
        for name, holders in (("env_state_dict", self._envs()), ("policy_state_dict", self._policies())):
            for worker, holder in enumerate(holders):
                if isinstance(holder, nn.Module) and not any(holder is other for other in holders[:worker]):
                    yield worker, name, holder

    def __del__(self) -> None:
        try:
            self.shutdown(close_env=False)  # The env outlives a collector that is merely replaced.
        except Exception:  # At exit, `contextlib` may be gone already.
            return
