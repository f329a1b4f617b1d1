"""Hooks on making a collector. TorchRL has chosen its class by then, and has checked how it was asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.collectors import Collector, MultiCollector
from torchrl.collectors.distributed import RayCollector
from torchrl.envs import EnvBase, StepCounter, TransformedEnv
from torchrl.modules import RandomPolicy

from .._collectors.arguments import DEVICES, as_list, backend_of
from .._collectors.base import CurrentCollector
from .._collectors.delivery import Delivery
from .._collectors.local import counts_steps
from .._collectors.make_collector import build_collector, choose_act_on
from .._collectors.policy import output_keys
from .._diagnosis.reasons import Call, asked_device, asks_for_mps, needs_the_device, reason_for
from .._envs.assembly import skips_calibration, temporarily_set
from .._envs.simulator import on_cpu
from .._hook import Hook
from .._objects.code import mentions_mps
from .._simulators.gymnasium_envs import as_in_torchrl
from .._transfer.crossing import Crossing
from .._transfer.devices import CPU, device_of, is_mps, is_on_device, resolve_device
from .._transfer.layers import EnvProxy, cpu_env_of, unwrap
from .._transfer.narrowing import keep_narrowing, narrowing
from .._transfer.paths import path_of
from .._transfer.simulator_side import data_device_of
from .._transfer.specs import wide_keys
from .._transfer.users_code import is_users
from .buffers import fill_from
from .log import log


def hooks() -> Iterator[Hook]:
    yield from (Hook(cls, "__init__", _construct) for cls in (Collector, MultiCollector, RayCollector))


def device_of_env(source: Any, options: dict[str, Any]) -> torch.device:
    """The device of an env, or of the one that a function makes."""
    arguments: dict[str, Any] = next(iter(as_list(options.get("create_env_kwargs"))), {}) or {}
    if (device := asked_device(source)) is not None or not mentions_mps([source, arguments]):
        return device or CPU
    with torch.random.fork_rng(devices=[]):
        env = source(**arguments)
    env.close(raise_if_closed=False)
    return env.device or CPU


def _construct(stock: Callable[..., None], collector: Any, *args: Any, **kwargs: Any) -> None:
    options = dict(zip(("create_env_fn", "policy"), args, strict=False)) | kwargs
    is_ours = isinstance(collector, CurrentCollector)
    if is_ours or len(args) > 2 or torch.get_default_device() != CPU or not asks_for_mps(options):
        return stock(collector, *args, **kwargs)
    if isinstance(collector, Collector):
        _build_here(options, moves=not is_users(type(collector)))
    if (reason := reason_for(Call(type(collector), (), options))) is not None:
        log.note("collector", collector, reason)
        return _take_over(collector, {name: value for name, value in options.items() if value is not None})
    if not asks_for_mps(options):  # Its functions only spoke of mps.
        return stock(collector, **options)
    if not isinstance(collector, RayCollector):
        options["no_cuda_sync"] = True  # Or TorchRL reads its downloads from mps before they have arrived.
    if isinstance(env := options["create_env_fn"], EnvBase) and wide_keys(env):
        keep_narrowing(collector, "rollout", "reset")
        return narrowing(stock, collector, **options)
    return stock(collector, **options)


def _build_here(options: dict[str, Any], moves: bool) -> None:
    """Call the functions of a collector without workers, and move its env, as it would itself."""
    env, arguments = options["create_env_fn"], options.pop("create_env_kwargs", None) or {}
    if not isinstance(env, EnvBase):
        env = env(**arguments)
    elif arguments:
        env.update_kwargs(arguments)
    if options.get("policy") is None and options.get("policy_factory") is not None:
        options["policy"] = options.pop("policy_factory")()
    device = options.get("env_device") or options.get("device")
    is_moved = moves and device and (is_mps(device) or isinstance(env, EnvProxy))
    options["create_env_fn"] = env.to(device) if is_moved else env


def _take_over(collector: Any, options: dict[str, Any]) -> None:
    """Make `collector` what `make_collector` gives for these arguments, with its batch where TorchRL would put it."""
    named = {name: resolve_device(each) for name in DEVICES for each in as_list(options.pop(name, None)) if each}
    sources, policy_device = options.pop("create_env_fn"), named.pop("policy_device", None)
    device = next(iter(named.values()), None) or device_of_env(as_list(sources)[0], options)
    policy, is_local = options.pop("policy", None), isinstance(collector, Collector)
    limit = options.get("max_frames_per_traj", 0)
    if type(policy) is RandomPolicy and policy.action_spec is None:
        policy = None
    if is_local and limit > 0 and not counts_steps(sources):
        sources = TransformedEnv(sources, StepCounter(options.pop("max_frames_per_traj")))
    options["act_on"] = "cpu"
    if is_local:
        mps = resolve_device("mps")
        if _env_needs_the_device(sources) or choose_act_on(policy, cpu_env_of(sources), mps) == "device":
            options.update(act_on="device", policy_device=device_of(policy) or mps)
    if (buffer := options.get("replay_buffer")) is not None:
        fill_from(buffer, device)
        if is_local and is_mps(device) and mentions_mps(options.get("postproc")):
            options["postproc"] = Delivery(device, options["postproc"])

    options |= backend_of(type(collector), options) | {"device": device}
    with (
        temporarily_set(skips_calibration, True),
        temporarily_set(as_in_torchrl, True),
    ):  # Nothing is calibrated or mended unasked.
        build_collector(functools.partial(_become, collector), _on_the_cpu(sources), policy, **options)
    if is_local:
        collector.env, collector.max_frames_per_traj = sources, limit
    if buffer is None and named.keys() <= {"env_device"} and not (policy_device and policy_device in named.values()):
        _leave_where_made(collector, device, policy_device)


def _leave_where_made(collector: Any, env_device: torch.device, policy_device: torch.device | None) -> None:
    """With no device to store on, TorchRL leaves each entry of a batch on the device of what has made it."""
    collector.postproc.leaves_ids = env_device != CPU
    if env_device == CPU and policy_device not in (CPU, None):
        outputs = {*output_keys(collector.policy), *collector.action_keys()}
        collector.postproc.crossing = Crossing(policy_device, [key for key in outputs if path_of(key)[0] != "next"])


def _become(collector: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    collector.__class__ = cls
    collector.__init__(*args, **kwargs)
    return collector


def _on_the_cpu(sources: Any) -> Any:
    """The host of each env. A function that names the device builds on the CPU, as it will in a worker."""
    functions = [each for each in as_list(sources) if not isinstance(each, EnvBase) and mentions_mps(each)]
    changed = dict(zip(map(id, functions), on_cpu(functions), strict=True))
    hosts = [changed.get(id(each), cpu_env_of(each)) for each in as_list(sources)]
    return hosts if isinstance(sources, list | tuple) else hosts[0]


def _env_needs_the_device(env: EnvBase) -> bool:
    """Tell whether the simulator of `env`, or one of its transforms, computes on the device."""
    simulator, transforms = unwrap(env)
    if data_device_of(simulator) != CPU:
        return True
    without_cpu_weights = [each for each in transforms if all(map(is_on_device, each.parameters()))]
    return any(map(needs_the_device, without_cpu_weights))
