"""Hooks on what acts from a thread of its own, `Evaluator` and `AsyncBatchedCollector`: they get a CPU copy."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchrl.collectors import AsyncBatchedCollector, Evaluator
from torchrl.envs import EnvBase, VecNormV2

from .. import _upstream
from .._collectors.arguments import DEVICES
from .._collectors.base import load_weights, requested_updates
from .._collectors.delivery import Delivery
from .._collectors.policy import materialize
from .._diagnosis.reasons import Call, needs_the_device, reason_for
from .._envs.mps_ready import mps_ready
from .._envs.simulator import DevicesMeanCPU, OnCPU, on_cpu
from .._hook import Hook
from .._objects.code import walk_into_envs
from .._objects.copies import ThreadCopy, needs_a_copy
from .._objects.pickling import dumps
from .._transfer.devices import CPU, resolve_device
from .._transfer.layers import cpu_env_of
from .._transfer.simulator_side import data_device_of
from .._transfer.users_code import subclass_with
from .._transforms.stats import RunningStats
from .collectors import device_of_env
from .log import log


def hooks() -> Iterator[Hook]:
    yield Hook(Evaluator, "__init__", _construct_evaluator)
    yield Hook(AsyncBatchedCollector, "__init__", _construct_batched)


class _FollowingEvaluator(Evaluator):
    """Reads the program's policy on the thread that asks, and updates its copy just before each evaluation."""

    followed: Any
    copy: ThreadCopy

    def _prepare_weights_dict(self, weights: Any, weights_dict: dict[str, Any] | None) -> Any:
        given = dict(weights_dict or {})
        load_weights(self.followed, given.pop("policy", weights))  # TorchRL leaves them in the policy too.
        return (super()._prepare_weights_dict(None, given) or {}) | {"policy": self.copy.read(self.followed)}


class _InTheForeground(Evaluator):
    def trigger_eval(self, *args: Any, **kwargs: Any) -> bool:
        raise RuntimeError(
            "trigger_eval would use mps from a second thread, because the policy's own code names the device or the "
            "env computes there. Call evaluate() instead, or have the policy follow its input's device."
        )


class _FollowingCollector(AsyncBatchedCollector):
    """Updates its server's copy of the program's policy before each batch, and when it is told to."""

    followed: Any
    copy: ThreadCopy

    def update_policy_weights_(self, policy_or_weights: Any = None, **named: Any) -> None:
        load_weights(self.followed, requested_updates(policy_or_weights, **named)["policy"])
        _upstream.between_inferences(self, self.copy.read(self.followed))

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
    if options.get("backend", "thread") != "thread" and not options.get("weight_sync_schemes"):
        _refuse_running_statistics(env, options["backend"])
    for_collector = options.get("collector_kwargs") or {}
    named = for_collector | options | {"create_env_fn": env, "policy": policy}
    if (reason := reason_for(Call(Evaluator, (), named))) is None:
        return stock(evaluator, env, policy, **options)
    log.note("evaluator", evaluator, reason)
    on_the_cpu = {"device": CPU, "collector_kwargs": {k: v for k, v in for_collector.items() if k not in DEVICES}}
    factory = options.pop("policy_factory", None)
    if options.get("backend", "thread") != "thread" or options.get("weight_sync_schemes"):
        shipped = factory and _Shipped(dumps(factory, "policy factory"))
        made = env if isinstance(env, EnvBase) else _Shipped(dumps(OnCPU(env), "env function"))
        return stock(evaluator, made, policy, policy_factory=shipped, **options | on_the_cpu)

    env = env if isinstance(env, EnvBase) else env()
    policy = factory(env) if policy is None and factory else policy
    host = cpu_env_of(env) if data_device_of(cpu_env_of(env)) == CPU else mps_ready(env, device=CPU)
    acting, copy = policy, ThreadCopy(host)
    if can_leave := data_device_of(host.base_env if hasattr(host, "base_env") else host) == CPU:
        materialize(policy, host)
        acting = copy.read(policy)() if needs_a_copy(policy) else policy
    if not can_leave or needs_the_device(acting):
        evaluator.__class__ = subclass_with(type(evaluator), _InTheForeground)
        return stock(evaluator, env, policy, **options)
    stock(evaluator, host, acting, **options | on_the_cpu)
    if acting is not policy:
        evaluator.__class__, evaluator.followed, evaluator.copy = (
            subclass_with(type(evaluator), _FollowingEvaluator),
            policy,
            copy,
        )
        _upstream.update_policy_by_call(evaluator)


def _refuse_running_statistics(env: Any, backend: str) -> None:
    """An evaluator in another process gets a copy of `env`, whose statistics would stay those of its start."""
    objects = [visit.value for visit in walk_into_envs(env)]
    is_counting = any(isinstance(each, RunningStats) and each.counting_process is not None for each in objects)
    reads_anothers = any(isinstance(each, VecNormV2) and getattr(each, "is_read_only", False) for each in objects)
    if is_counting or reads_anothers:
        raise ValueError(
            f"With backend={backend!r}, an Evaluator has a copy of its env, which can't follow the running statistics "
            "of the env that is given as stats=. Use backend='thread', which evaluates with those of the moment."
        )


def _construct_batched(stock: Callable[..., None], collector: Any, create_env_fn: Any, **options: Any) -> None:
    config = options.get("device_config")
    devices = {name: getattr(config, name, None) or options.get(name) for name in DEVICES}
    named = options | devices | {"create_env_fn": create_env_fn}
    if (reason := reason_for(Call(AsyncBatchedCollector, (), named))) is None:
        return stock(collector, create_env_fn, **options)
    log.note("collector", collector, reason)
    if options.get("replay_buffer") is None:
        device = devices["storing_device"] or devices["env_device"] or device_of_env(create_env_fn[0], options)
        options["postproc"] = Delivery(resolve_device(device), options.get("postproc"))
    if (factory := options.get("policy_factory")) is not None:
        options["policy_factory"] = _Shipped(dumps(factory, "policy factory"))
    elif needs_a_copy(policy := options.get("policy")):
        collector.__class__ = subclass_with(type(collector), _FollowingCollector)
        collector.followed, collector.copy = policy, ThreadCopy()
        options["policy"] = collector.copy.read(policy)()
    return stock(collector, on_cpu(create_env_fn), **options | {"device": None, "device_config": None})
