"""The hooks that `install()` puts on the constructors of TorchRL's collectors, for use on `mps`, the *device*.

If `reason_for` gives a reason, the hook *takes over* the collector: the object becomes one of this package's, as from
`make_collector`, which acts on the CPU where it can and uploads each batch once. Otherwise the collector stays *stock*,
that is, TorchRL's own. A *source* is an env, or a function that makes an env. An `EnvProxy` is an env that `install()`
shows on the device while a *CPU env* behind it does the work. A function *mentions* `mps` if its constants, closure or
globals lead to that device's name or to a tensor on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.collectors import Collector, MultiCollector
from torchrl.collectors.distributed import RayCollector
from torchrl.envs import EnvBase, StepCounter, Transform, TransformedEnv
from torchrl.modules import RandomPolicy

from .._collectors.arguments import DEVICE_ARGUMENTS, as_list, backend_of
from .._collectors.base import CurrentCollector
from .._collectors.delivery import Delivery
from .._collectors.local import counts_steps
from .._collectors.make_collector import build_collector, choose_act_on, log_fallback
from .._collectors.policy import output_keys
from .._diagnosis.reasons import Call, asked_device, asks_for_mps, needs_the_device, reason_for
from .._envs.assembly import skips_calibration, temporarily_set
from .._envs.simulator import on_cpu
from .._hook import Hook
from .._objects.code import mentions_mps
from .._simulators.gymnasium_envs import keeps_stock_spaces
from .._transfer.crossing import Crossing
from .._transfer.devices import CPU, device_of, is_mps, is_on_device, resolve_device
from .._transfer.layers import EnvProxy, cpu_env_of, unwrap
from .._transfer.narrowing import keep_narrowing, narrowing
from .._transfer.paths import path_of
from .._transfer.simulator_side import data_device_of
from .._transfer.specs import wide_keys
from .._transfer.users_code import is_users
from .buffers import prepare_for_collector
from .log import log

_POSITIONAL_PARAMETERS = ("create_env_fn", "policy")


def hooks() -> Iterator[Hook]:
    """Yield hooks on `__init__`, by which time TorchRL's `Collector(...)` has chosen the class for its backend."""
    for cls in (Collector, MultiCollector, RayCollector):
        yield Hook(cls, "__init__", _init_collector)


def device_of_env(source: Any, options: dict[str, Any]) -> torch.device:
    """Return the device of the env from `source`. A function is called to find out only if it mentions `mps`."""
    device = asked_device(source)
    if device is not None:
        return device
    kwargs_by_worker = as_list(options.get("create_env_kwargs")) or [None]
    env_kwargs = kwargs_by_worker[0] or {}
    if not mentions_mps([source, env_kwargs]):
        return CPU
    with torch.random.fork_rng(devices=[]):  # This extra env must not change the program's random numbers.
        env = source(**env_kwargs)
    env.close(raise_if_closed=False)
    return env.device or CPU


def _init_collector(stock: Callable[..., None], collector: Any, *args: Any, **kwargs: Any) -> None:
    """Take over `collector`, or pass it to `stock`, the unpatched `__init__`."""
    options = dict(zip(_POSITIONAL_PARAMETERS, args, strict=False)) | kwargs
    is_ours = isinstance(collector, CurrentCollector)  # This package's collectors get here by `super().__init__`.
    is_unsupported = len(args) > len(_POSITIONAL_PARAMETERS) or torch.get_default_device() != CPU
    if is_ours or is_unsupported or not asks_for_mps(options):
        return stock(collector, *args, **kwargs)
    if isinstance(collector, Collector):  # A user's subclass is never taken over, so leave its env for TorchRL to move.
        _call_factories(options, move_env=not is_users(type(collector)))
    reason = reason_for(Call(type(collector), args=(), options=options))
    if reason is not None:
        log.report_takeover("collector", collector, reason)
        return _take_over(collector, {name: value for name, value in options.items() if value is not None})
    if not asks_for_mps(options):  # A factory mentioned `mps`, but turned out to build on the CPU.
        return stock(collector, **options)
    if not isinstance(collector, RayCollector):
        # This makes TorchRL's copies blocking. Otherwise it would read data from `mps` before that has arrived.
        options["no_cuda_sync"] = True
    env = options["create_env_fn"]
    if isinstance(env, EnvBase) and wide_keys(env):
        # The env has float64 specs, which `mps` lacks. *Narrowing* retries each refused operation in float32, both in
        # the constructor and in later calls of these two methods.
        keep_narrowing(collector, "rollout", "reset")
        return narrowing(stock, collector, **options)
    return stock(collector, **options)


def _call_factories(options: dict[str, Any], move_env: bool) -> None:
    """Build the env and the policy in `options` as a single-process collector would, so that they can be inspected."""
    env = options["create_env_fn"]
    env_kwargs = options.pop("create_env_kwargs", None) or {}
    if not isinstance(env, EnvBase):
        env = env(**env_kwargs)
    elif env_kwargs:
        env.update_kwargs(env_kwargs)
    if options.get("policy") is None and options.get("policy_factory") is not None:
        options["policy"] = options.pop("policy_factory")()
    device = options.get("env_device") or options.get("device")
    if move_env and device and (is_mps(device) or isinstance(env, EnvProxy)):  # The move is to `mps`, or from it.
        env = env.to(device)
    options["create_env_fn"] = env


def _take_over(collector: Any, options: dict[str, Any]) -> None:
    """Turn `collector` into what `make_collector` gives for `options`, with its batches where TorchRL puts them."""
    is_single_process = isinstance(collector, Collector)
    sources = options.pop("create_env_fn")  # This is one env for a single process, and may be a list for workers.
    policy = options.pop("policy", None)
    if type(policy) is RandomPolicy and policy.action_spec is None:
        policy = None  # Both mean random actions from the env's own spec.
    devices = _pop_devices(options)
    storing_device = devices.get("storing_device") or devices.get("device")
    if storing_device is None and devices.get("env_device") == devices.get("policy_device"):
        storing_device = devices.get("env_device")  # TorchRL infers it when those two agree.
    batch_device = storing_device or devices.get("env_device") or device_of_env(as_list(sources)[0], options)

    episode_limit = options.get("max_frames_per_traj", 0)
    if is_single_process and episode_limit > 0 and not counts_steps(sources):
        # TorchRL enforces the limit by such a wrapper, which the program then sees as `collector.env`.
        sources = TransformedEnv(sources, StepCounter(options.pop("max_frames_per_traj")))
    options |= _where_to_act(policy, sources) if is_single_process else {"act_on": "cpu"}
    buffer = options.get("replay_buffer")
    if buffer is not None:
        prepare_for_collector(buffer, batch_device)
        if is_single_process and is_mps(batch_device) and mentions_mps(options.get("postproc")):
            # This `postproc` expects its batch on the device, and `Delivery` moves the batch there before calling it.
            options["postproc"] = Delivery(batch_device, options["postproc"])

    options |= backend_of(type(collector), options) | {"device": batch_device}
    # Unlike `make_collector`, TorchRL neither initialises a normaliser's statistics nor shifts a `Discrete` space to
    # start at 0. These two context variables turn both off.
    with temporarily_set(skips_calibration, True), temporarily_set(keeps_stock_spaces, True):
        build_collector(functools.partial(_construct_in_place, collector), _cpu_sources(sources), policy, **options)
    if is_single_process:  # Show the program the values that a stock collector would have.
        collector.env = sources
        collector.max_frames_per_traj = episode_limit
    if buffer is None and storing_device is None:
        _deliver_like_stock(collector, batch_device, devices.get("policy_device"))


def _pop_devices(options: dict[str, Any]) -> dict[str, torch.device]:
    """Remove the device arguments from `options`, and return those that name a device."""
    devices = {}
    for name in DEVICE_ARGUMENTS:
        for device in as_list(options.pop(name, None)):  # `reason_for` has checked that a list's devices agree.
            if device:
                devices[name] = resolve_device(device)
    return devices


def _where_to_act(policy: Any, env: EnvBase) -> dict[str, Any]:
    """Return the arguments of `make_collector` that put the policy on the CPU if possible, and else on the device."""
    mps = resolve_device("mps")
    part = _part_on_the_device(env)
    if part is not None:
        log_fallback(mps, f"the env's {type(part).__name__} runs there")
    elif choose_act_on(policy, cpu_env_of(env), mps) == "cpu":
        return {"act_on": "cpu"}
    return {"act_on": "device", "policy_device": device_of(policy) or mps}


def _part_on_the_device(env: EnvBase) -> EnvBase | Transform | None:
    """Return the base env of `env` if it computes on the device, or else the first transform that does, or `None`."""
    base_env, transforms = unwrap(env)
    if data_device_of(base_env) != CPU:
        return base_env
    # `needs_the_device` is true of any transform with weights, but one whose weights are on the CPU computes there.
    without_cpu_weights = [each for each in transforms if all(map(is_on_device, each.parameters()))]
    return next(filter(needs_the_device, without_cpu_weights), None)


def _cpu_sources(sources: Any) -> Any:
    """Replace each proxy by its CPU env, and each function that mentions `mps` by a version that builds on the CPU."""
    functions = [each for each in as_list(sources) if not isinstance(each, EnvBase) and mentions_mps(each)]
    cpu_functions = dict(zip(map(id, functions), on_cpu(functions), strict=True))  # By the id of the original.
    replaced = [cpu_functions.get(id(each), cpu_env_of(each)) for each in as_list(sources)]
    return replaced if isinstance(sources, list | tuple) else replaced[0]


def _construct_in_place(collector: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `cls(*args, **kwargs)`, but reuse `collector`, since an `__init__` can't return another object."""
    collector.__class__ = cls
    collector.__init__(*args, **kwargs)
    return collector


def _deliver_like_stock(collector: Any, env_device: torch.device, policy_device: torch.device | None) -> None:
    """Imitate TorchRL with no storing device: each entry of a batch is on the device of whatever produced it."""
    delivery = collector.postproc  # `build_collector` has put a `Delivery` here, which moves the batch to `env_device`.
    delivery.keeps_ids_on_cpu = env_device != CPU  # These are the trajectory ids.
    if env_device == CPU and policy_device not in (CPU, None):
        policy_outputs = {*output_keys(collector.policy), *collector.action_keys()}
        # Entries under "next", such as a recurrent state, come back through the env, and so stay on the CPU.
        moved_keys = [key for key in policy_outputs if path_of(key)[0] != "next"]
        delivery.crossing = Crossing(policy_device, moved_keys)  # A `Crossing` moves only the keys that it is given.
