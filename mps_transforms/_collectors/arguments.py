"""Reading and checking the arguments of TorchRL's collectors, for `make_collector`.

Each `pop_...` function removes its arguments from `kwargs`, and what remains is passed to TorchRL's constructor.
`backend_of` and `supports_options` serve `mps_transforms.install()`, which replaces the collectors that an unmodified
TorchRL program constructs with those of `make_collector`.
"""

from __future__ import annotations

import difflib
import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torchrl.collectors import Collector, MultiCollector, MultiSyncCollector
from torchrl.envs import EnvBase

from .._transfer.devices import resolve_device

DEVICE_ARGUMENTS = ("storing_device", "device", "env_device", "policy_device")
"""The arguments that name a device. In TorchRL, the first that is given decides the batch's device."""

# These would replace our own way of sending weights to workers, so any value but the `_HARMLESS_VALUES` is refused.
_WEIGHT_SYNC_OPTIONS = ("weight_sync_schemes", "weight_updater", "collector_class")
_HARMLESS_VALUES: tuple[Any, ...] = ({}, Collector, "single")  # No schemes, and TorchRL's two names for its default.
# These are dropped: we always give a batch its own memory, finish its transfer, and build a worker's env once.
_IGNORED_OPTIONS = ("return_same_td", "no_cuda_sync", "use_env_creator")
_RAY_ONLY = (
    "collector_kwargs",
    "max_weight_update_interval",
    "num_workers_per_collector",
    "ray_init_config",
    "remote_configs",
    "update_after_each_batch",
)
_NOT_ON_RAY = ("interruptor", "worker_idx")


class Backend(NamedTuple):
    name: str  # "direct" (in this process), "process" or "ray".
    num_workers: int  # 0 for "direct".
    sync: bool


def pop_backend(kwargs: dict[str, Any], env: Any) -> Backend:
    """Read `backend`, `sync` and the number of workers, which a list as `env` also gives."""
    name = kwargs.pop("backend", None)
    sync = kwargs.pop("sync", None)
    num_workers = _pop_num_workers(kwargs, env)
    name = name or ("process" if num_workers else "direct")
    if name not in ("direct", "process", "ray"):
        raise ValueError(f"Unknown backend={name!r}. Use 'process' or 'ray', or leave it out.")
    num_workers = num_workers or 1
    if name == "direct":
        if sync is not None or num_workers > 1:
            raise ValueError(
                "sync= and several collectors need workers. Pass num_collectors=n, and leave backend= out."
            )
        num_workers = 0
    if name == "ray" and importlib.util.find_spec("ray") is None:
        raise ImportError("backend='ray' needs Ray. In a clone of mps-transforms: pip install '.[ray]'")
    return Backend(name, num_workers, sync=True if sync is None else sync)


def _pop_num_workers(kwargs: dict[str, Any], env: Any) -> int | None:
    num_workers = None
    for option in ("num_collectors", "num_workers"):  # Synonyms. If both are given, the first counts.
        if option in kwargs:
            count = kwargs.pop(option)
            if isinstance(count, bool) or not isinstance(count, int) or count < 1:
                raise ValueError(f"{option}={count!r} must be a whole number of at least 1, or be left out.")
            num_workers = num_workers or count
    if not isinstance(env, list | tuple):
        return num_workers
    if not env or num_workers not in (None, len(env)):
        raise ValueError(f"There are {len(env)} envs for num_collectors={num_workers}. Give one for each worker.")
    return len(env)


def check_options(kwargs: dict[str, Any], backend: Backend) -> None:
    """Raise for an argument that `backend` can't honour, and remove from `kwargs` any that would have no effect."""
    single_parameters = inspect.signature(Collector.__init__).parameters
    multi_parameters = inspect.signature(MultiCollector.__init__).parameters
    accepted = {
        "direct": {*single_parameters, "traj_pool"},  # `Collector` reads `traj_pool` from its **kwargs.
        "process": set(multi_parameters),
        "ray": {*single_parameters, *_RAY_ONLY}.difference(_NOT_ON_RAY),
    }
    for name, value in list(kwargs.items()):
        if name in _WEIGHT_SYNC_OPTIONS:
            if value not in _HARMLESS_VALUES:
                raise ValueError(
                    f"make_collector keeps the weights current itself. Leave {name} out, or use Collector."
                )
            del kwargs[name]
        elif name in _IGNORED_OPTIONS or (name == "update_at_each_batch" and backend.name != "process"):
            del kwargs[name]
        elif name not in accepted[backend.name]:
            parameter = single_parameters.get(name) or multi_parameters.get(name)
            if parameter is None or value != parameter.default:  # Another backend's default value does no harm.
                _refuse_option(name, backend.name, accepted)
            del kwargs[name]
    if "frames_per_batch" not in kwargs:
        raise TypeError("make_collector needs frames_per_batch=, such as 1000.")
    if isinstance(kwargs["frames_per_batch"], list | tuple) and backend.name != "process":
        raise TypeError("A list as frames_per_batch needs worker processes. Give one number.")
    if kwargs.get("num_workers_per_collector", 1) != 1:
        raise ValueError("num_workers_per_collector must be 1. Raise num_collectors, or batch envs with ParallelEnv.")


def _refuse_option(name: str, backend_name: str, accepted: dict[str, set[str]]) -> NoReturn:
    """Raise an error that names the backends that accept the argument `name`, or else the closest known argument."""
    other_backends = [repr(other) for other, names in accepted.items() if name in names]
    if other_backends:
        choices = " or ".join(other_backends)
        raise TypeError(f"{name} needs backend={choices}, and this is {backend_name!r}. Leave it out.")
    close_names = difflib.get_close_matches(name, list(accepted[backend_name]), n=1)
    hint = f" Did you mean {close_names[0]}?" if close_names else ""
    raise TypeError(f"Unknown argument {name!r}.{hint}")


def pop_devices(kwargs: dict[str, Any], count: int) -> dict[str, torch.device]:
    """Read the device arguments, by name. One process gets every batch, so a list must name one device throughout."""
    devices = {}
    for name in DEVICE_ARGUMENTS:
        given = per_worker(name, kwargs.pop(name, None), count)
        distinct = {resolve_device(device) for device in given if device}
        if len(distinct) > 1:
            raise ValueError(
                f"{name} lists {sorted(map(str, distinct))}, and all workers act on the CPU and deliver to one device. "
                "Name one device."
            )
        if distinct:
            devices[name] = distinct.pop()
    return devices


def pop_policies(kwargs: dict[str, Any], policy: Any, count: int) -> list[Any]:
    """Return a policy for each worker. A `policy_factory` is called in this process, so its result can be trained."""
    factory = kwargs.pop("policy_factory", None)
    if policy is not None or factory is None:
        return [policy] * count
    if isinstance(factory, list | tuple):
        return [make() for make in per_worker("policy_factory", factory, count)]
    return [factory()] * count


def pop_env_functions(kwargs: dict[str, Any], env: Any, count: int) -> list[Callable[[], Any] | None]:
    """Return the function that makes each worker's env, with `create_env_kwargs` bound, or `None` if there is none.

    Workers with the same function and arguments get the same object, so callers can compare functions with `is`.
    """
    kwargs_by_worker = per_worker("create_env_kwargs", kwargs.pop("create_env_kwargs", None), count)
    functions: list[Callable[[], Any] | None] = []
    known_functions: dict[tuple[int, int], Callable[[], Any]] = {}
    for source, env_kwargs in zip(per_worker("env", env, count), kwargs_by_worker, strict=True):
        if callable(source) and not isinstance(source, EnvBase):
            function = functools.partial(source, **env_kwargs) if env_kwargs else source
            functions.append(known_functions.setdefault((id(source), id(env_kwargs)), function))
        elif env_kwargs:
            raise ValueError("create_env_kwargs needs a function that makes the env: lambda **kwargs: GymEnv(...).")
        else:
            functions.append(None)
    return functions


def per_worker(name: str, value: Any, count: int) -> list[Any]:
    """Return a list of `count` values for the argument `name`, which is either such a list or one value for all."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} worker(s). Give one for each, or one for all.")
    return list(value)


def as_list(value: Any) -> list[Any]:
    """Return a list for an argument that is a list or a tuple, one value, or `None` for no values."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def backend_of(cls: type, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which `make_collector` makes the same kind of collector as TorchRL's class `cls`."""
    if issubclass(cls, MultiCollector):
        return {"backend": "process", "sync": issubclass(cls, MultiSyncCollector)}
    if issubclass(cls, Collector):
        return {}
    return {"backend": "ray", "sync": options.get("sync", False)}


def supports_options(cls: type, options: dict[str, Any]) -> bool:
    """Tell whether all of `options` have the same effect in `make_collector` as in TorchRL's class `cls`."""
    kwargs = {name: value for name, value in options.items() if value is not None} | backend_of(cls, options)
    if kwargs.get("return_same_td"):  # The program may rely on each batch overwriting the last.
        return False
    if issubclass(cls, Collector) and "worker_idx" in kwargs:  # It is a worker inside one of TorchRL's collectors.
        return False
    try:
        env = kwargs.pop("create_env_fn", None)
        backend = pop_backend(kwargs, env)
        check_options(kwargs, backend)
        for name in DEVICE_ARGUMENTS:
            devices = per_worker(name, kwargs.get(name), backend.num_workers or 1)
            device_types = {str(device).partition(":")[0] for device in devices if device}
            if len(device_types) > 1:
                return False
    except (TypeError, ValueError, ImportError):
        return False
    return True
