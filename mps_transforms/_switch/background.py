"""The hooks that `install()` puts on `Evaluator` and `AsyncBatchedCollector`, which act in the background.

Only one thread may use `mps`, the *device*, and the program trains there. So if `reason_for` finds that such an object
would use the device, its hook gives it an env on the CPU and a CPU copy of the policy. A `ThreadCopy` keeps that copy
current in two steps: `read(policy)` takes a snapshot on the program's thread, and returns an *update function*, which
any thread can call to apply the snapshot and get the copy. Each handler gets `stock`, the unpatched `__init__`.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchrl.collectors import AsyncBatchedCollector, Evaluator
from torchrl.envs import EnvBase, VecNormV2

from .._collectors.arguments import DEVICE_ARGUMENTS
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
    yield Hook(Evaluator, "__init__", _init_evaluator)
    yield Hook(AsyncBatchedCollector, "__init__", _init_batched_collector)


def _init_evaluator(stock: Callable[..., None], evaluator: Any, env: Any, policy: Any = None, **options: Any) -> None:
    """Make the evaluator run on the CPU, in a thread or in another process, if it would use the device."""
    backend = options.get("backend", "thread")
    has_sync_schemes = options.get("weight_sync_schemes") is not None  # TorchRL then evaluates in a process.
    if backend != "thread" and not has_sync_schemes:
        _refuse_running_statistics(env, backend)
    arguments = (options.get("collector_kwargs") or {}) | options | {"create_env_fn": env, "policy": policy}
    reason = reason_for(Call(Evaluator, args=(), options=arguments))
    if reason is None:
        return stock(evaluator, env, policy, **options)
    log.report_takeover("evaluator", evaluator, reason)

    policy_factory = options.pop("policy_factory", None)
    if backend != "thread" or has_sync_schemes:  # The other process builds the env and the policy from factories.
        if policy_factory is not None:
            policy_factory = _CPUFactory(dumps(policy_factory, what="policy factory"))
        if not isinstance(env, EnvBase):
            env = _CPUFactory(dumps(OnCPU(env), what="env function"))
        return stock(evaluator, env, policy, policy_factory=policy_factory, **_with_cpu_device(options))
    if not isinstance(env, EnvBase):
        env = env()
    if policy is None and policy_factory is not None:
        policy = policy_factory(env)
    return _init_thread_evaluator(stock, evaluator, env, policy, options)


def _init_thread_evaluator(
    stock: Callable[..., None], evaluator: Any, env: EnvBase, policy: Any, options: dict[str, Any]
) -> None:
    """Make `evaluator` act on the CPU. If the env or the policy can't, allow only evaluation on the caller's thread."""
    cpu_env = cpu_env_of(env)  # An env that `install()` put on `mps` is only a proxy for an env on the CPU.
    if data_device_of(cpu_env) != CPU:
        cpu_env = mps_ready(env, device=CPU)  # This brings the data to the CPU, even if the base env computes on `mps`.
    simulates_on_cpu = data_device_of(getattr(cpu_env, "base_env", cpu_env)) == CPU
    thread_copy = ThreadCopy(cpu_env)
    cpu_policy = policy
    if simulates_on_cpu:
        materialize(policy, cpu_env)  # Lazy layers must get their weights before they are copied.
        if needs_a_copy(policy):
            update = thread_copy.read(policy)
            cpu_policy = update()
    if not simulates_on_cpu or needs_the_device(cpu_policy):
        evaluator.__class__ = subclass_with(type(evaluator), _ForegroundEvaluator)
        return stock(evaluator, env, policy, **options)
    stock(evaluator, cpu_env, cpu_policy, **_with_cpu_device(options))
    if cpu_policy is not policy:
        evaluator.__class__ = subclass_with(type(evaluator), _SyncedEvaluator)
        evaluator.source_policy = policy
        evaluator.thread_copy = thread_copy
        _accept_update_functions(evaluator._backend)


def _with_cpu_device(options: dict[str, Any]) -> dict[str, Any]:
    """Return an evaluator's `options` with the CPU as its device, and with no device named for its inner collector."""
    given = options.get("collector_kwargs") or {}
    return options | {
        "device": CPU,
        "collector_kwargs": {name: given[name] for name in given if name not in DEVICE_ARGUMENTS},
    }


def _accept_update_functions(backend: Any) -> None:
    """Patch an evaluator's backend to take an update function as the policy's weights, and call it to evaluate."""
    stock_load_weights = type(backend)._load_weights
    weak_backend: Any = weakref.proxy(backend)  # The backend will own the function below, so this avoids a cycle.

    def patched_load_weights(weights: dict[str, Any], direct: bool = False) -> None:
        update = weights.pop("policy")
        weak_backend._policy = update()
        stock_load_weights(weak_backend, weights, direct)

    backend._load_weights = patched_load_weights


def _refuse_running_statistics(env: Any, backend: str) -> None:
    """Raise if `env` normalises with statistics that training updates. Its copy in another process would go stale."""
    for visit in walk_into_envs(env):  # This visits every object that `env`, or a factory's closure, leads to.
        part = visit.value
        # `counting_process` is the id of the process that updates the statistics, or `None` if they are fixed.
        is_being_updated = isinstance(part, RunningStats) and part.counting_process is not None
        # `mps_ready(..., stats=training_env)` sets `is_read_only` on a `VecNormV2` that shares that env's statistics.
        shares_statistics = isinstance(part, VecNormV2) and getattr(part, "is_read_only", False)
        if is_being_updated or shares_statistics:
            raise ValueError(
                f"With backend={backend!r}, an Evaluator has a copy of its env, which can't share the running "
                "statistics of the env that is given as stats=. Use backend='thread', which evaluates with the current "
                "statistics."
            )


class _SyncedEvaluator(Evaluator):
    """A mixin that updates the CPU copy of `source_policy`, the program's policy, before each evaluation."""

    source_policy: Any
    thread_copy: ThreadCopy

    def _prepare_weights_dict(self, weights: Any, weights_dict: dict[str, Any] | None) -> Any:
        """Return the weights by model, with an update function for the policy. This runs on the program's thread."""
        other_weights = dict(weights_dict or {})
        policy_weights = other_weights.pop("policy", weights)
        load_weights(self.source_policy, policy_weights)  # TorchRL too loads given weights into the program's policy.
        prepared = super()._prepare_weights_dict(None, other_weights) or {}
        return prepared | {"policy": self.thread_copy.read(self.source_policy)}


class _ForegroundEvaluator(Evaluator):
    """A mixin that refuses to evaluate in the background."""

    def trigger_eval(self, *args: Any, **kwargs: Any) -> bool:
        raise RuntimeError(
            "trigger_eval would use mps from a second thread, because the policy's own code names the device or the "
            "env computes there. Call evaluate() instead, or have the policy use its input's device."
        )


def _init_batched_collector(stock: Callable[..., None], collector: Any, create_env_fn: Any, **options: Any) -> None:
    """Make the collector's envs and its inference server run on the CPU, if they would use the device."""
    config = options.get("device_config")  # TorchRL takes each device either in this object or as an argument.
    devices = {name: getattr(config, name, None) or options.get(name) for name in DEVICE_ARGUMENTS}
    reason = reason_for(Call(AsyncBatchedCollector, (), options | devices | {"create_env_fn": create_env_fn}))
    if reason is None:
        return stock(collector, create_env_fn, **options)
    log.report_takeover("collector", collector, reason)

    if options.get("replay_buffer") is None:
        # `Delivery` moves each finished batch to the device that TorchRL would use, then runs the user's `postproc`.
        device = devices["storing_device"] or devices["env_device"] or device_of_env(create_env_fn[0], options)
        options["postproc"] = Delivery(resolve_device(device), options.get("postproc"))
    policy = options.get("policy")
    if options.get("policy_factory") is not None:
        options["policy_factory"] = _CPUFactory(dumps(options["policy_factory"], what="policy factory"))
    elif needs_a_copy(policy):
        collector.__class__ = subclass_with(type(collector), _SyncedCollector)
        collector.source_policy = policy
        collector.thread_copy = ThreadCopy()
        update = collector.thread_copy.read(policy)
        options["policy"] = update()
    options.update(device=None, device_config=None)
    return stock(collector, on_cpu(create_env_fn), **options)


class _SyncedCollector(AsyncBatchedCollector):
    """A mixin that updates the inference server's CPU copy of `source_policy` before each batch, and on request."""

    source_policy: Any
    thread_copy: ThreadCopy

    def update_policy_weights_(self, policy_or_weights: Any = None, **kwargs: Any) -> None:
        weights_by_model = requested_updates(policy_or_weights, **kwargs)
        load_weights(self.source_policy, weights_by_model["policy"])
        update = self.thread_copy.read(self.source_policy)
        self._server.update_model(lambda model: update())  # The server calls this while no inference is running.

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        self.update_policy_weights_()
        for batch in batches:
            yield batch
            self.update_policy_weights_()


@dataclass
class _CPUFactory:
    """A factory for another process, which builds on the CPU whatever the user's factory would build on the device."""

    pickled_factory: bytes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with DevicesMeanCPU():  # Unpickle in here too, since the factory's closure may contain tensors.
            return pickle.loads(self.pickled_factory)(*args, **kwargs)
