"""Hooks on what acts from a thread of its own, `Evaluator` and `AsyncBatchedCollector`: they get a CPU copy."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import nn
from torchrl.collectors import AsyncBatchedCollector, Evaluator
from torchrl.envs import EnvBase

from .._acting.actor import Actor
from .._acting.mentions import code_mentions_mps
from .._acting.shipping import dumps
from .._builder.mps_ready import mps_ready
from .._builder.simulator import DevicesMeanCPU, OnHost, host_of
from .._collector.delivery import Delivery
from .._collector.policy import materialize
from .._collector.weights import load_weights, requested_updates
from .._transfer.devices import CPU, resolve_device
from .._transfer.mixing import mixed
from .._transfer.pytrees import brought_down
from .._transfer.simulator_side import home_of
from .collectors import DEVICES, asks_for_mps, device_of_env
from .envs import on_host
from .hook import Hook
from .record import record


def hooks() -> Iterator[Hook]:
    yield Hook(Evaluator, "__init__", _construct_evaluator)
    yield Hook(AsyncBatchedCollector, "__init__", _construct_batched)


class _FollowingEvaluator(Evaluator):
    """Hands the copy that it evaluates the weights of the program's policy, on the thread that asks."""

    followed: nn.Module

    def _prepare_weights_dict(self, weights: Any, weights_dict: dict[str, Any] | None) -> Any:
        given = dict(weights_dict or {})
        load_weights(self.followed, given.pop("policy", weights))  # TorchRL leaves them in the policy too.
        return super()._prepare_weights_dict(_weights_of(self.followed), given)


class _InTheForeground(Evaluator):
    def trigger_eval(self, *args: Any, **kwargs: Any) -> bool:
        raise RuntimeError(
            "trigger_eval would use mps from a second thread, because the policy's own code names the device or the "
            "env computes there. Call evaluate() instead, or have the policy follow its input's device."
        )


class _FollowingCollector(AsyncBatchedCollector):
    """Sends its server the weights of the program's policy before each batch, and when it is told to."""

    followed: nn.Module

    def update_policy_weights_(self, policy_or_weights: Any = None, **named: Any) -> None:
        load_weights(self.followed, requested_updates(policy_or_weights, **named)["policy"])
        super().update_policy_weights_(_weights_of(self.followed))

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        self.update_policy_weights_()
        for batch in batches:
            yield batch
            self.update_policy_weights_()


@dataclass
class _Shipped:
    """A function for another process, which makes on the CPU whatever it would make on the device."""

    function: bytes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with DevicesMeanCPU():
            return pickle.loads(self.function)(*args, **kwargs)


def _construct_evaluator(
    stock: Callable[..., None], evaluator: Any, env: Any, policy: Any = None, **options: Any
) -> None:
    for_collector = options.get("collector_kwargs") or {}
    if not asks_for_mps(for_collector | options | {"create_env_fn": env, "policy": policy}):
        return stock(evaluator, env, policy, **options)
    record.note("evaluator", evaluator)
    on_the_cpu = {"device": CPU, "collector_kwargs": {k: v for k, v in for_collector.items() if k not in DEVICES}}
    factory = options.pop("policy_factory", None)
    if options.get("backend", "thread") != "thread" or options.get("weight_sync_schemes"):
        shipped = factory and _Shipped(dumps(factory, "policy factory"))
        made = env if isinstance(env, EnvBase) else _Shipped(dumps(OnHost(env), "env function"))
        return stock(evaluator, made, policy, policy_factory=shipped, **options | on_the_cpu)

    env = env if isinstance(env, EnvBase) else env()
    policy = factory(env) if policy is None and factory else policy
    host = host_of(env) if home_of(host_of(env)) == CPU else mps_ready(env, device=CPU)
    if code_mentions_mps(policy) or home_of(host.base_env if hasattr(host, "base_env") else host) != CPU:
        evaluator.__class__ = mixed(type(evaluator), _InTheForeground)
        return stock(evaluator, env, policy, **options)
    materialize(policy, host)
    copy = Actor().refresh(policy)
    if copy is not policy and isinstance(policy, nn.Module):
        evaluator.__class__, evaluator.followed = mixed(type(evaluator), _FollowingEvaluator), policy
    return stock(evaluator, host, copy, **options | on_the_cpu)


def _construct_batched(stock: Callable[..., None], collector: Any, create_env_fn: Any, **options: Any) -> None:
    config = options.get("device_config")
    devices = {name: getattr(config, name, None) or options.get(name) for name in DEVICES}
    if not asks_for_mps(options | devices | {"create_env_fn": create_env_fn}):
        return stock(collector, create_env_fn, **options)
    record.note("collector", collector)
    if options.get("replay_buffer") is None:
        named = devices["storing_device"] or devices["env_device"] or device_of_env(create_env_fn[0], options)
        options["postproc"] = Delivery(resolve_device(named), options.get("postproc"))
    if (factory := options.get("policy_factory")) is not None:
        options["policy_factory"] = _Shipped(dumps(factory, "policy factory"))
    elif (copy := Actor().refresh(policy := options.get("policy"))) is not policy:
        collector.__class__, collector.followed = mixed(type(collector), _FollowingCollector), policy
        options["policy"] = copy
    return stock(collector, list(map(on_host, create_env_fn)), **options | {"device": None, "device_config": None})


def _weights_of(policy: nn.Module) -> TensorDict:
    return brought_down(TensorDict.from_module(policy).data)
