"""The hook that keeps an `Evaluator` on the CPU, where its background thread is harmless."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import nn
from torchrl.collectors import Evaluator
from torchrl.envs import EnvBase

from .._acting.actor import Actor
from .._acting.mentions import code_mentions_mps
from .._acting.shipping import dumps
from .._builder.mps_ready import mps_ready
from .._builder.simulator import DevicesMeanCPU, OnHost, host_of
from .._collector.policy import materialize
from .._collector.weights import load_weights
from .._transfer.devices import CPU
from .._transfer.mixing import mixed
from .._transfer.pytrees import brought_down
from .._transfer.simulator_side import home_of
from .collectors import DEVICES, asks_for_mps
from .hook import Hook
from .record import record


def hooks() -> Iterator[Hook]:
    yield Hook(Evaluator, "__init__", _construct)


class _Following(Evaluator):
    """Hands the copy that it evaluates the weights of the program's policy, on the thread that asks."""

    followed: nn.Module

    def _prepare_weights_dict(self, weights: Any, weights_dict: dict[str, Any] | None) -> Any:
        given = dict(weights_dict or {})
        load_weights(self.followed, given.pop("policy", weights))  # TorchRL leaves them in the policy too.
        return super()._prepare_weights_dict(brought_down(TensorDict.from_module(self.followed).data), given)


class _InTheForeground(Evaluator):
    def trigger_eval(self, *args: Any, **kwargs: Any) -> bool:
        raise RuntimeError(
            "trigger_eval would use mps from a second thread, because the policy's own code names the device or the "
            "env computes there. Call evaluate() instead, or have the policy follow its input's device."
        )


@dataclass
class _Shipped:
    """A function for another process, which makes on the CPU whatever it would make on the device."""

    function: bytes

    def __call__(self, *args: Any) -> Any:
        with DevicesMeanCPU():
            return pickle.loads(self.function)(*args)


def _construct(stock: Callable[..., None], evaluator: Any, env: Any, policy: Any = None, **options: Any) -> None:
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
        evaluator.__class__, evaluator.followed = mixed(type(evaluator), _Following), policy
    return stock(evaluator, host, copy, **options | on_the_cpu)
