"""Hooks on making a collector."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.collectors import AsyncCollector, Collector, MultiAsyncCollector, MultiCollector, MultiSyncCollector
from torchrl.collectors.distributed import RayCollector
from torchrl.envs import EnvBase
from torchrl.modules import RandomPolicy

from .. import _upstream
from .._acting.acting_env import split_at_cast
from .._acting.mentions import code_mentions_mps, holds_mps, is_mps, mentions_mps
from .._buffers.ready import is_local, make_ready
from .._buffers.storage import follows_its_data
from .._builder.assembly import holding, statistics_follow
from .._builder.gymnasium_envs import as_in_torchrl
from .._builder.ready_env import ReadyEnv
from .._builder.simulator import host_of, unwrap
from .._collector.delivery import Delivery
from .._collector.make_collector import make_collector
from .._transfer.devices import CPU, device_of, is_on_device, resolve_device
from .._transfer.simulator_side import home_of
from .envs import asked_device
from .hook import Hook
from .record import record

DEVICES = ("storing_device", "device", "env_device", "policy_device")
"""A collector's arguments that name a device, in the order in which they decide the batch's."""

_MEANS: dict[type, dict[str, Any]] = {
    Collector: {},
    MultiCollector: {"backend": "process"},
    MultiSyncCollector: {"backend": "process", "sync": True},
    MultiAsyncCollector: {"backend": "process", "sync": False},
    AsyncCollector: {"backend": "process", "sync": False},
}


def hooks() -> Iterator[Hook]:
    yield Hook(type(Collector), "__call__", _construct)
    yield Hook(type(MultiCollector), "__call__", _construct)
    yield Hook(RayCollector, "__init__", _construct_on_ray)


def listed(value: Any) -> list[Any]:
    """An argument that may have an entry for each worker, as a list."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def asks_for_mps(options: dict[str, Any]) -> bool:
    """Whether the arguments of a collector put anything on `mps`, as far as that shows without calling them."""
    sources = listed(options.get("create_env_fn"))
    functions = [each for each in sources if not isinstance(each, EnvBase)]
    return (
        any(is_mps(each) for name in DEVICES for each in listed(options.get(name)))
        or any(is_mps(each.device if isinstance(each, EnvBase) else asked_device(each)) for each in sources)
        or holds_mps(options.get("policy"))
        or mentions_mps([functions, options.get("create_env_kwargs"), options.get("policy_factory")])
    )


def _construct(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    if cls not in _MEANS or (options := _options_for_mps(args, kwargs)) is None:
        return stock(cls, *args, **kwargs)
    options |= _MEANS[cls]
    if options.get("backend", "process" if "num_collectors" in options else "direct") != "direct":
        options.setdefault("sync", False)
    else:
        _build_here(options)
        if not asks_for_mps(options):  # Its functions only spoke of mps.
            return stock(cls, **options)
    record.note("collector", cls)
    return _switched(options)


def _construct_on_ray(stock: Callable[..., None], collector: Any, *args: Any, **kwargs: Any) -> None:
    """This class has no metaclass of its own, so the new object turns into ours."""
    if type(collector) is not RayCollector or (options := _options_for_mps(args, kwargs)) is None:
        return stock(collector, *args, **kwargs)
    record.note("collector", collector)
    made = _switched({"sync": False, "backend": "ray"} | options)
    collector.__class__, collector.__dict__, made.__dict__ = type(made), made.__dict__, {}


def _options_for_mps(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """All arguments by name, if they ask for `mps` and for a collector that `make_collector` has."""
    given = dict(kwargs.get("backend_options") or {}) | dict(zip(("create_env_fn", "policy"), args, strict=False))
    options = {name: value for name, value in (given | kwargs).items() if value is not None}
    options.pop("backend_options", None)
    is_stock = options.pop("collector_class", Collector) in (Collector, "single") and len(args) <= 2
    has_backend = options.get("backend", "direct") in ("direct", "process", "ray")
    return options if is_stock and has_backend and asks_for_mps(options) else None


def _switched(options: dict[str, Any]) -> Any:
    """What `make_collector` gives for stock arguments, with the batch where stock TorchRL would put it."""
    named = {name: resolve_device(each) for name in DEVICES for each in listed(options.pop(name, None)) if each}
    sources, in_workers = options.pop("create_env_fn"), "sync" in options
    for env in listed(sources):
        if isinstance(env, EnvBase) and is_mps(named.get("env_device") or named.get("device")):
            env.to("mps")  # As TorchRL does, so that the program can go on with it there.
    named.pop("policy_device", None)
    device = next(iter(named.values()), None) or device_of_env(listed(sources)[0], options)
    for name in ("weight_sync_schemes", "weight_updater"):
        options.pop(name, None)

    policy, buffer = options.get("policy"), options.get("replay_buffer")
    if type(policy) is RandomPolicy and options["policy"].action_spec is None:
        del options["policy"]
    if not in_workers and _must_act_on_the_device(sources, policy):
        options.update(act_on="device", policy_device=device_of(policy) or resolve_device("mps"))
    if buffer is not None and is_mps(device):
        if is_local(buffer) and follows_its_data(buffer):
            make_ready(buffer).declare(device)
        if not in_workers and mentions_mps(options.get("postproc")):
            options["postproc"] = Delivery(device, options["postproc"])
    hosts = list(map(host_of, sources)) if isinstance(sources, list | tuple) else host_of(sources)
    with holding(statistics_follow, True), holding(as_in_torchrl, True):  # Nothing is calibrated or mended unasked.
        return make_collector(hosts, device=device, **options)


def _build_here(options: dict[str, Any]) -> None:
    """Call the functions of a collector without workers, as it would."""
    (env,), arguments = listed(options["create_env_fn"]), options.pop("create_env_kwargs", {})
    if not isinstance(env, EnvBase):
        env = env(**arguments)
    elif arguments:
        env.update_kwargs(arguments)
    options["create_env_fn"] = env
    if "policy_factory" in options and "policy" not in options:
        options["policy"] = options.pop("policy_factory")()


def device_of_env(source: Any, options: dict[str, Any]) -> torch.device:
    """The device of an env, or of the one that a function makes."""
    if isinstance(source, EnvBase):
        return source.device or CPU
    arguments: dict[str, Any] = next(iter(listed(options.get("create_env_kwargs"))), {})
    if (device := asked_device(source)) is not None or not mentions_mps([source, arguments]):
        return device or CPU
    with torch.random.fork_rng(devices=[]):
        env = source(**arguments)
    env.close(raise_if_closed=False)
    return env.device or CPU


def _must_act_on_the_device(env: EnvBase, policy: Any) -> bool:
    """Whether the simulator or a transform is there, or the policy can't be copied off it."""
    simulator, transforms = unwrap(env)
    weights = [weight for transform in transforms for weight in transform.parameters()]
    if home_of(simulator) != CPU or any(map(is_on_device, weights)) or code_mentions_mps(transforms):
        return True
    parts = list(policy.modules()) if isinstance(policy, torch.nn.Module) else []
    compiled = any(_upstream.is_compiled(part) and holds_mps(part) for part in parts)
    return compiled or code_mentions_mps(policy) or bool(isinstance(env, ReadyEnv) and split_at_cast(env)[1])
