"""`make_collector`: from the user's arguments to a placement, and to the collector for it."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, Literal

import torch
import torchrl
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase, StepCounter, TransformedEnv

from .. import _upstream
from .._builder.policy_inputs import input_keys
from .._builder.ready_env import ReadyEnv
from .._builder.simulator import make_env, unwrap
from .._transfer.devices import CPU, device_of, refuse_default_device, resolve_device
from .._transfer.trees import path_of, spec_keys
from .._transforms.casts import KeyedDeviceCast, SafeDeviceCast
from .._transforms.simulator_side import home_of
from .acting_env import ActingEnv, split_at_cast, usable_env
from .delivery import Delivery
from .mirror import Mirror
from .parent import Parent
from .policy import check_inputs, materialize
from .processes import AsyncWorkers, SyncWorkers
from .single import LocalCollector

_DEVICE_ARGUMENTS = ("device", "storing_device", "policy_device", "env_device")


def make_collector(
    env: Any, policy: Any = None, *, act_on: Literal["cpu", "device"] = "cpu", **collector_kwargs: Any
) -> BaseCollector:
    """A TorchRL collector that acts with current weights and delivers each batch to the device at once.

    Args:
        env: Anything that `mps_ready` takes, or a list of env functions, one for each worker.
        policy: As in TorchRL. It stays where it is, and needs no `update_policy_weights_()`.
        act_on: `"cpu"` acts with a CPU copy of the policy. `"device"` acts with the policy itself, and moves its
            inputs at each step.
        **collector_kwargs: Those of TorchRL's `Collector`. `num_collectors=n` runs workers, synchronously unless
            `sync=False`, and `backend="ray"` runs them on Ray. The batch arrives on `storing_device`, else on
            `device`, else on the env's device; with `replay_buffer=` it stays on the CPU.

    Returns:
        A subclass of TorchRL's single-process, multi-process or Ray collector.
    """
    refuse_default_device()
    if act_on not in ("cpu", "device"):
        raise ValueError(f"Unknown act_on={act_on!r}. Use 'cpu' for a CPU copy of the policy, or 'device' for itself.")
    kwargs = dict(collector_kwargs.pop("backend_options", None) or {}) | collector_kwargs
    backend, workers, sync = _backend(kwargs, len(env) if isinstance(env, list | tuple) else None)
    devices = {name: resolve_device(value) for name in _DEVICE_ARGUMENTS if (value := kwargs.pop(name, None))}
    if (factory := kwargs.pop("policy_factory", None)) is not None and policy is None:
        policy = factory()
    acts_on = (device_of(policy) or devices.get("policy_device")) if act_on == "device" else CPU
    _check_placement(devices, acts_on, workers, kwargs)

    functions = _env_functions(env, workers or 1, kwargs.pop("create_env_kwargs", None))
    owner = usable_env(make_env(functions[0] or env), devices.get("device"))
    home = home_of(unwrap(owner)[0])
    if devices.get("env_device", home) != home or (workers and home != CPU):
        raise ValueError(
            f"The simulator runs on {home}, and make_collector never moves it. Leave env_device out; "
            "with workers, build the simulator on the CPU."
        )
    learner = devices.get("device") or (owner._cast.device if isinstance(owner, ReadyEnv) else resolve_device(None))
    stays_on_cpu = kwargs.get("replay_buffer") is not None
    if not stays_on_cpu:
        kwargs["postproc"] = Delivery(devices.get("storing_device", learner), kwargs.get("postproc"))
    elif acts_on != CPU:
        kwargs.update(postproc=Delivery(CPU, kwargs.get("postproc")), extend_buffer=True)

    if kwargs.setdefault("auto_register_policy_transforms", False):
        _upstream.add_policy_transforms(owner, policy)
    if not kwargs.get("trust_policy"):
        check_inputs(policy, owner)
    acting = _acting_env(owner, acts_on or learner, input_keys(policy, owner), policy is None)
    materialize(policy, acting)
    mirror = Mirror(policy) if acts_on == CPU else None
    if workers:
        assert mirror is not None
        return _with_workers(Parent(acting, mirror, functions), backend, sync, kwargs)

    _limit_episodes(acting, kwargs.pop("max_frames_per_traj", None))
    kwargs.pop("update_at_each_batch", None)
    # Delivery has already given the batch memory of its own, so TorchRL needn't clone it.
    kwargs.update(no_cuda_sync=True, return_same_td=not stays_on_cpu)
    return LocalCollector(acting, policy, mirror, **kwargs)


def _backend(kwargs: dict[str, Any], env_count: int | None) -> tuple[str, int, bool]:
    """Take the backend, the number of workers (0 for none) and `sync` out of `kwargs`."""
    backend, workers, sync = (kwargs.pop(name, None) for name in ("backend", "num_collectors", "sync"))
    if workers is not None and (isinstance(workers, bool) or not isinstance(workers, int) or workers < 1):
        raise ValueError(f"num_collectors={workers!r} must be a whole number of at least 1, or be left out.")
    if env_count is not None and (not env_count or workers not in (None, env_count)):
        raise ValueError(f"There are {env_count} env functions for num_collectors={workers}. Give one for each worker.")
    workers = workers or env_count
    backend = backend or ("process" if workers else "direct")
    if backend not in ("direct", "process", "ray"):
        raise ValueError(f"Unknown backend={backend!r}. Use 'process' or 'ray', or leave it out.")
    if backend == "direct" and (sync is not None or (workers or 1) > 1):
        raise ValueError("sync= and several collectors need workers. Pass num_collectors=n, and leave backend= out.")
    if backend == "ray" and (importlib.util.find_spec("ray") is None or torchrl.__version__.startswith("0.14")):
        raise ImportError(
            "backend='ray' needs Ray and TorchRL 0.15. In a clone of mps-transforms: pip install '.[ray]'"
        )
    for name in ("weight_sync_schemes", "weight_updater", "collector_class"):
        if kwargs.get(name) is not None:
            raise ValueError(f"make_collector keeps the weights current itself. Leave {name} out, or use Collector.")
    return backend, 0 if backend == "direct" else workers or 1, sync is None or sync


def _check_placement(
    devices: dict[str, torch.device], acts_on: torch.device | None, workers: int, kwargs: dict[str, Any]
) -> None:
    if acts_on is not None and devices.get("policy_device", acts_on) != acts_on:
        raise ValueError(
            f"policy_device='{devices['policy_device']}' contradicts act_on, which has the actor on {acts_on}. Leave "
            "policy_device out: act_on='cpu' acts on the CPU, and act_on='device' wherever the policy is."
        )
    if workers and acts_on != CPU:
        raise ValueError("Workers never use the device. Use act_on='cpu', or batch envs with ParallelEnv instead.")
    if kwargs.get("replay_buffer") is not None and devices.get("storing_device", CPU) != CPU:
        raise ValueError(
            "storing_device contradicts replay_buffer=, which is filled on the CPU. Leave storing_device out, and "
            "give the buffer transform=SafeDeviceCast(device) to move its samples."
        )


def _env_functions(env: Any, count: int, arguments: Any) -> list[Callable[[], Any] | None]:
    """For each worker, the user's function that makes its env, or `None` where an env was given."""
    sources = list(env) if isinstance(env, list | tuple) else [env] * count
    if all(callable(source) and not isinstance(source, EnvBase) for source in sources):
        each = arguments if isinstance(arguments, list | tuple) else [arguments] * len(sources)
        return [functools.partial(make, **given) if given else make for make, given in zip(sources, each, strict=True)]
    if arguments or isinstance(env, list | tuple):
        raise ValueError("A list of envs, and create_env_kwargs, need functions that make envs: lambda: GymEnv(...).")
    return [None] * count


def _acting_env(owner: TransformedEnv, device: torch.device, keys: list[Any] | None, random: bool) -> ActingEnv:
    runs_on_device = bool(split_at_cast(owner)[1])
    if device == CPU or (random and not runs_on_device):
        return ActingEnv.on_host(owner)
    return ActingEnv(owner, SafeDeviceCast(device) if keys is None or runs_on_device else KeyedDeviceCast(device, keys))


def _limit_episodes(env: ActingEnv, max_frames: int | None) -> None:
    """TorchRL would wrap the env in another, which puts the counter after the cast."""
    if max_frames is not None and max_frames > 0:
        if any("step_count" in path_of(key) for key in spec_keys(env.observation_spec)):
            raise ValueError("The env already counts steps. Use StepCounter(max_steps=n), not max_frames_per_traj.")
        env.append_transform(StepCounter(max_steps=max_frames))


def _with_workers(parent: Parent, backend: str, sync: bool, kwargs: dict[str, Any]) -> BaseCollector:
    if backend == "ray":
        from .on_ray import RayWorkers

        return RayWorkers(parent, sync, **kwargs)
    return (SyncWorkers if sync else AsyncWorkers)(parent, **kwargs)
