"""`make_collector`: from the user's arguments to a placement, and to the collector for it."""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable
from typing import Any, Literal, ParamSpec

import torch
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase, TransformedEnv

from .. import _upstream
from .._envs.policy_inputs import input_keys
from .._envs.ready_env import ReadyEnv
from .._envs.simulator import make_env
from .._transfer.devices import CPU, device_of, refuse_default_device, resolve_device
from .._transfer.layers import unwrap
from .._transfer.simulator_side import data_device_of
from . import arguments
from .acting_env import ActingEnv, split_at_cast, usable_env
from .delivery import Delivery, check_batch_size
from .local import LocalCollector
from .offload import Offload, fallback_reason
from .policy import explaining, materialize
from .processes import AsyncWorkers, SyncWorkers
from .worker_envs import shares_memory
from .worker_transforms import warn_of_running_statistics
from .workers import WorkerSource

_Arguments = ParamSpec("_Arguments")


def _also_as_create_env_fn(function: Callable[_Arguments, BaseCollector]) -> Callable[_Arguments, BaseCollector]:
    @functools.wraps(function)
    def renaming(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> BaseCollector:
        if "create_env_fn" in kwargs:
            if args or "env" in kwargs:
                raise TypeError("create_env_fn is TorchRL's name for env. Give one of the two.")
            kwargs["env"] = kwargs.pop("create_env_fn")
        return function(*args, **kwargs)

    return renaming


@_also_as_create_env_fn
def make_collector(
    env: Any,
    policy: Any = None,
    *,
    act_on: Literal["cpu", "device"] | None = None,
    lean: bool | None = None,
    **collector_kwargs: Any,
) -> BaseCollector:
    """A TorchRL collector that acts with current weights and delivers each batch to the device at once.

    Args:
        env: Anything that `mps_ready` takes, or a list of those, one for each worker. TorchRL's name for it,
            `create_env_fn`, works too.
        policy: As in TorchRL. It is back on its device after each batch, and needs no `update_policy_weights_()`.
        act_on: `"cpu"` moves the policy to the CPU for each batch, and refuses a policy that can't act there.
            `"device"` leaves the policy where it is, and moves its inputs at each step. By default the policy acts
            on the CPU if it can, and otherwise on the device, with one line in the log that says why.
        lean: `None` takes the lean path where it can, which gives TorchRL's batch several times as fast. `True`
            insists on it, and `False` never takes it. `print(collector)` says which is taken, and why.
        **collector_kwargs: Those of TorchRL's `Collector`. `num_collectors=n` runs workers, synchronously unless
            `sync=False`, and `backend="ray"` runs them on Ray. The batch arrives on `storing_device`, else on
            `device`, else on the env's device; with `replay_buffer=` it stays on the CPU.

    Returns:
        A subclass of TorchRL's single-process, multi-process or Ray collector.
    """
    return build_collector(operator.call, env, policy, act_on=act_on, lean=lean, **collector_kwargs)


def build_collector(
    construct: Callable[..., BaseCollector],
    env: Any,
    policy: Any,
    act_on: str | None = None,
    lean: bool | None = None,
    **collector_kwargs: Any,
) -> BaseCollector:
    """`make_collector`, where `construct` is called with the collector's class and its arguments."""
    refuse_default_device()
    if act_on not in (None, "cpu", "device"):
        raise ValueError(f"Unknown act_on={act_on!r}. Use 'cpu', or 'device' to act wherever the policy is.")
    if lean is not None and not isinstance(lean, bool):
        raise ValueError(f"Unknown lean={lean!r}. Use True or False, or leave it out for the lean path where it works.")
    given = dict(collector_kwargs.pop("backend_options", None) or {}) | collector_kwargs
    kwargs = {name: value for name, value in given.items() if value is not None}
    backend = arguments.take_backend(kwargs, env)
    arguments.keep_applicable(kwargs, backend)
    count = backend.workers or 1
    devices = arguments.take_devices(kwargs, count)
    policies = arguments.take_policies(kwargs, policy, count)
    functions = arguments.take_env_functions(kwargs, env, count)
    owners = _owners(arguments.for_each("env", env, count), functions, devices, backend.workers)
    learner = devices.get("device") or _device_of(owners[0])
    if act_on is None and not backend.workers and devices.get("policy_device") != CPU:
        act_on = choose_act_on(policies[0], owners[0], device_of(policies[0]) or learner)
    acts_on = (device_of(policies[0]) or devices.get("policy_device")) if act_on == "device" else CPU
    _check_placement(devices, acts_on, backend.workers, kwargs)

    acting: dict[TransformedEnv, ActingEnv] = {}
    for owner in dict.fromkeys(owners):
        its_policies = [each for each, its_owner in zip(policies, owners, strict=True) if its_owner is owner]
        acting[owner] = _acting_env(owner, its_policies, acts_on or learner, kwargs)
    stored_on = CPU if "replay_buffer" in kwargs else devices.get("storing_device", learner)
    if "mps" in (stored_on.type, (acts_on or learner).type):
        frames = kwargs["frames_per_batch"]
        check_batch_size(acting[owners[0]], policies[0], sum(frames) if isinstance(frames, list | tuple) else frames)
    if "replay_buffer" not in kwargs or acting[owners[0]].transform.cast.device != CPU:
        kwargs["postproc"] = Delivery(stored_on, kwargs.get("postproc"))

    receivers = kwargs.pop("weight_recv_schemes", None)
    if backend.workers:
        warn_of_running_statistics(owners[0], shares_memory(functions[0]))
        sources = [
            WorkerSource(*each) for each in zip(policies, map(acting.__getitem__, owners), functions, strict=True)
        ]
        kwargs |= {"sync": backend.sync} if backend.name == "ray" else {}
        collector = construct(_workers_class(backend), sources, lean=lean, **kwargs)
    else:
        kwargs["return_same_td"] = "replay_buffer" not in kwargs  # Delivery has made a copy, so TorchRL needn't.
        offload = Offload() if acts_on == CPU else None
        collector = construct(LocalCollector, acting[owners[0]], policies[0], offload, lean, **kwargs)
        for each in (env, owners[0]):
            if isinstance(each, EnvBase):
                _upstream.set_collector(each, collector)
    if receivers:  # Only now, so that they find the user's policy.
        collector.register_scheme_receiver(receivers)
    return collector


def choose_act_on(policy: Any, env: EnvBase, device: torch.device) -> str:
    """Return `"cpu"` if `policy` can act on the CPU in `env`. Otherwise log why it can't, and return `"device"`."""
    if device == CPU:
        return "cpu"
    _, device_transforms = split_at_cast(env)
    if device_transforms:
        reason: str | None = f"the env's {type(device_transforms[0]).__name__} runs there"
    else:
        reason = fallback_reason(policy, env, device)
    if reason is None:
        return "cpu"
    logging.getLogger("mps_transforms").warning(
        "The policy acts on %s, as in stock TorchRL, and waits for it at each step, because %s.", device.type, reason
    )
    return "device"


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
            "let ready_buffer(buffer, device) move its samples."
        )


def _owners(
    sources: list[Any], functions: list[Callable[[], Any] | None], devices: dict[str, torch.device], workers: int
) -> list[TransformedEnv]:
    """The env that each worker follows: the one that it was given, or what the first of the functions makes here."""
    made: dict[int | None, TransformedEnv] = {}
    owners = []
    for source, function in zip(sources, functions, strict=True):
        if (key := None if function else id(source)) not in made:
            made[key] = usable_env(make_env(function or source), devices.get("device"))
        home = data_device_of(unwrap(made[key])[0])
        if devices.get("env_device", home) != home or (workers and home != CPU):
            raise ValueError(
                f"The simulator runs on {home}, and make_collector never moves it. Leave env_device out; "
                "with workers, build the simulator on the CPU."
            )
        owners.append(made[key])
    return owners


def _device_of(env: TransformedEnv) -> torch.device:
    return env.transform.cast.device if isinstance(env, ReadyEnv) else resolve_device(None)


def _acting_env(owner: TransformedEnv, policies: list[Any], device: torch.device, kwargs: dict[str, Any]) -> ActingEnv:
    """`owner` as it is for `policies`, which are made ready to act in it."""
    distinct = list({id(policy): policy for policy in policies}.values())
    for policy in distinct:
        if kwargs.setdefault("auto_register_policy_transforms", False):
            _upstream.add_policy_transforms(owner, policy)
        inputs = input_keys(policy, owner)
    draws_on_the_cpu = policies[0] is None and not split_at_cast(owner)[1]
    acting = ActingEnv(owner, CPU if draws_on_the_cpu else device, inputs)
    for policy in distinct:
        with explaining(policy, acting):
            materialize(policy, acting)
    return acting


def _workers_class(backend: arguments.Backend) -> type:
    if backend.name == "ray":
        from .on_ray import RayWorkers

        return RayWorkers
    return SyncWorkers if backend.sync else AsyncWorkers
