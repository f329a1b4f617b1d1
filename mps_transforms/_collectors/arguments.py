"""From the arguments of TorchRL's collectors to a backend, its devices, and a source for each worker."""

from __future__ import annotations

import difflib
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torchrl.collectors import Collector, MultiCollector, MultiSyncCollector
from torchrl.envs import EnvBase

from .._transfer.devices import resolve_device

DEVICES = ("storing_device", "device", "env_device", "policy_device")
"""The arguments that name a device, in the order in which they decide the batch's."""

_KEEPS_CURRENT = "make_collector keeps the weights current itself. Leave {} out, or use Collector."
_REFUSED = dict.fromkeys(("weight_sync_schemes", "weight_updater", "collector_class"), _KEEPS_CURRENT)
# Every batch has memory of its own and current weights, and a worker builds its env once, whatever these say.
_ALWAYS_SO = ("return_same_td", "no_cuda_sync", "use_env_creator")
_RAY_ONLY = (
    *("collector_kwargs", "max_weight_update_interval", "num_workers_per_collector"),
    *("ray_init_config", "remote_configs", "update_after_each_batch"),
)
_NOT_ON_RAY = ("interruptor", "worker_idx")


class Backend(NamedTuple):
    name: str
    workers: int  # 0 in one process.
    sync: bool


def backend_of(cls: type, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which `make_collector` gives what TorchRL's class `cls` is."""
    if issubclass(cls, MultiCollector):
        return {"backend": "process", "sync": issubclass(cls, MultiSyncCollector)}
    return {} if issubclass(cls, Collector) else {"backend": "ray", "sync": options.get("sync", False)}


def supports_options(cls: type, options: dict[str, Any]) -> bool:
    """Whether each of `options` has the effect in a collector of ours that it has in TorchRL's class `cls`."""
    kwargs = {name: value for name, value in options.items() if value is not None} | backend_of(cls, options)
    if kwargs.get("return_same_td") or (issubclass(cls, Collector) and "worker_idx" in kwargs):
        return False
    try:
        keep_applicable(kwargs, backend := take_backend(kwargs, kwargs.pop("create_env_fn", None)))
        named = [
            set(map(str, filter(None, for_each(name, kwargs.get(name), backend.workers or 1)))) for name in DEVICES
        ]
    except (TypeError, ValueError, ImportError):
        return False
    return all(len({each.partition(":")[0] for each in devices}) < 2 for devices in named)


def take_backend(kwargs: dict[str, Any], env: Any) -> Backend:
    """Take the backend, the number of workers and `sync` out of `kwargs`."""
    name, sync = kwargs.pop("backend", None), kwargs.pop("sync", None)
    counts = {option: kwargs.pop(option) for option in ("num_collectors", "num_workers") if option in kwargs}
    for option, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{option}={count!r} must be a whole number of at least 1, or be left out.")
    workers = next(iter(counts.values()), None)
    if isinstance(env, list | tuple):
        if not env or workers not in (None, len(env)):
            raise ValueError(f"There are {len(env)} envs for num_collectors={workers}. Give one for each worker.")
        workers = len(env)
    name = name or ("process" if workers else "direct")
    if name not in ("direct", "process", "ray"):
        raise ValueError(f"Unknown backend={name!r}. Use 'process' or 'ray', or leave it out.")
    if name == "direct" and (sync is not None or (workers or 1) > 1):
        raise ValueError("sync= and several collectors need workers. Pass num_collectors=n, and leave backend= out.")
    if name == "ray" and importlib.util.find_spec("ray") is None:
        raise ImportError("backend='ray' needs Ray. In a clone of mps-transforms: pip install '.[ray]'")
    return Backend(name, 0 if name == "direct" else workers or 1, sync is None or sync)


def keep_applicable(kwargs: dict[str, Any], backend: Backend) -> None:
    """Refuse by name what `backend` can't do, and take out of `kwargs` what it needn't be told."""
    single, multi = (inspect.signature(each.__init__).parameters for each in (Collector, MultiCollector))
    takes: dict[str, Iterable[str]] = {
        "direct": {*single, "traj_pool"},  # It takes that one among its **kwargs.
        "process": multi,
        "ray": {*single, *_RAY_ONLY}.difference(_NOT_ON_RAY),
    }
    for name, value in list(kwargs.items()):
        is_idle = name in _REFUSED and value in ({}, Collector, "single")
        if name in _REFUSED and not is_idle:
            raise ValueError(_REFUSED[name].format(name))
        stock = single.get(name) or multi.get(name)
        if is_idle or name in _ALWAYS_SO or (name == "update_at_each_batch" and backend.name != "process"):
            del kwargs[name]
        elif name in takes[backend.name]:
            continue
        elif stock is not None and value == stock.default:
            del kwargs[name]
        elif others := [repr(other) for other, names in takes.items() if name in names]:
            raise TypeError(f"{name} needs backend={' or '.join(others)}, and this is {backend.name!r}. Leave it out.")
        else:
            close = difflib.get_close_matches(name, list(takes[backend.name]), 1)
            raise TypeError(f"Unknown argument {name!r}." + "".join(f" Did you mean {each}?" for each in close))
    if "frames_per_batch" not in kwargs:
        raise TypeError("make_collector needs frames_per_batch=, such as 1000.")
    if isinstance(kwargs["frames_per_batch"], list | tuple) and backend.name != "process":
        raise TypeError("A list as frames_per_batch needs worker processes. Give one number.")
    if kwargs.get("num_workers_per_collector", 1) != 1:
        raise ValueError("num_workers_per_collector must be 1. Raise num_collectors, or batch envs with ParallelEnv.")


def take_devices(kwargs: dict[str, Any], count: int) -> dict[str, torch.device]:
    """Take the devices out of `kwargs`. One process gets the batch, so a list names the same for every worker."""
    devices = {}
    for name in DEVICES:
        named = {resolve_device(each) for each in for_each(name, kwargs.pop(name, None), count) if each}
        if len(named) > 1:
            raise ValueError(
                f"{name} lists {sorted(map(str, named))}, and all workers act on the CPU and deliver to one device. "
                "Name one device."
            )
        if named:
            devices[name] = named.pop()
    return devices


def take_policies(kwargs: dict[str, Any], policy: Any, count: int) -> list[Any]:
    """A policy for each worker. A factory is called here, so that the program can train what it makes."""
    factory = kwargs.pop("policy_factory", None)
    if policy is not None or factory is None:
        return [policy] * count
    if isinstance(factory, list | tuple):
        return [make() for make in for_each("policy_factory", factory, count)]
    return [factory()] * count


def take_env_functions(kwargs: dict[str, Any], env: Any, count: int) -> list[Callable[[], Any] | None]:
    """For each worker, the user's function that makes its env, or `None` where an env was given."""
    functions: list[Callable[[], Any] | None] = []
    arguments = for_each("create_env_kwargs", kwargs.pop("create_env_kwargs", None), count)
    made: dict[tuple[int, int], Callable[[], Any]] = {}  # Workers that are given the same have one function.
    for source, given in zip(for_each("env", env, count), arguments, strict=True):
        if callable(source) and not isinstance(source, EnvBase):
            function = functools.partial(source, **given) if given else source
            functions.append(made.setdefault((id(source), id(given)), function))
        elif given:
            raise ValueError("create_env_kwargs needs a function that makes the env: lambda **kwargs: GymEnv(...).")
        else:
            functions.append(None)
    return functions


def for_each(name: str, value: Any, count: int) -> list[Any]:
    """An argument that may be a list with an entry for each worker, as such a list."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} worker(s). Give one for each, or one for all.")
    return list(value)


def as_list(value: Any) -> list[Any]:
    """An argument that may be such a list, as a list of any length."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
