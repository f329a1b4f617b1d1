"""`make_collector`: it decides where the policy acts and where batches arrive, and builds a collector to match.

By default the policy is *offloaded*: moved to the CPU for each batch, so that no step waits for the GPU. The *lean
path* is this package's faster replacement for TorchRL's rollout loop. An env from `mps_ready`, a `ReadyEnv`, has a
*cast*, the transform that moves its data to the GPU; the *simulator* is the env beneath all transforms. A collector
steps an `ActingEnv`, which shares the simulator and the transforms of the user's env, but casts to the policy's device.
"""

from __future__ import annotations

import functools
import logging
import operator
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Literal, ParamSpec

import torch
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase, TransformedEnv, VecNorm
from torchrl.modules.utils.utils import _compute_missing_env_transforms

from .._envs.policy_inputs import input_keys
from .._envs.ready_env import ReadyEnv
from .._envs.simulator import make_env
from .._transfer.devices import CPU, device_of, refuse_default_device, resolve_device
from .._transfer.layers import unwrap
from .._transfer.simulator_side import data_device_of
from . import arguments
from .acting_env import ActingEnv, shareable_env, split_at_cast
from .delivery import Delivery, check_batch_size
from .local import LocalCollector
from .offload import Offload, fallback_reason, shares_spec_with_simulator
from .policy import explain_policy_errors, materialize
from .processes import AsyncWorkers, SyncWorkers
from .worker_envs import shares_memory
from .workers import WorkerSource

_Arguments = ParamSpec("_Arguments")


def _accept_create_env_fn(function: Callable[_Arguments, BaseCollector]) -> Callable[_Arguments, BaseCollector]:
    """Let callers of `function` pass its `env` under TorchRL's name, `create_env_fn`."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> BaseCollector:
        if "create_env_fn" in kwargs:
            if args or "env" in kwargs:
                raise TypeError("create_env_fn is TorchRL's name for env. Give one of the two.")
            kwargs["env"] = kwargs.pop("create_env_fn")
        return function(*args, **kwargs)

    return wrapper


@_accept_create_env_fn
def make_collector(
    env: Any,
    policy: Any = None,
    *,
    act_on: Literal["cpu", "device"] | None = None,
    lean: bool | None = None,
    **collector_kwargs: Any,
) -> BaseCollector:
    """Make a TorchRL collector that acts with current weights and delivers each batch to the device at once.

    Args:
        env: Anything that `mps_ready` takes, or a list of those, one for each worker. TorchRL's name for it,
            `create_env_fn`, works too.
        policy: As in TorchRL. It is back on its device after each batch, and needs no `update_policy_weights_()`.
        act_on: `"cpu"` moves the policy to the CPU for each batch, and refuses a policy that can't act there.
            `"device"` leaves the policy where it is, and moves its inputs at each step. By default the policy acts
            on the CPU if it can, and otherwise on the device, with one line in the log that says why.
        lean: The lean path is a faster loop than TorchRL's, which gives the same batch. `None` takes it where it can,
            `True` requires it, and `False` never takes it. `print(collector)` says which loop is taken, and why.
        **collector_kwargs: Those of TorchRL's `Collector`. `num_collectors=n` runs workers, synchronously unless
            `sync=False`, and `backend="ray"` runs them on Ray. The batch arrives on `storing_device`, else on
            `device`, else on the env's device; with `replay_buffer=` it stays on the CPU.

    Returns:
        A subclass of TorchRL's single-process, multi-process or Ray collector.

    Example:
        env = mps_ready("Pendulum-v1")
        policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"]).to(env.device)
        for batch in make_collector(env, policy, frames_per_batch=10, total_frames=20):
            print(batch.shape, batch.device)  # torch.Size([10]) mps:0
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
    """Do the work of `make_collector`. The collector is made by `construct(cls, *args, **kwargs)`.

    `mps_transforms.install()` passes a `construct` that turns an existing TorchRL collector into a `cls`, in place.
    """
    refuse_default_device()  # After `torch.set_default_device("mps")`, the simulator would end up on the GPU.
    if act_on not in (None, "cpu", "device"):
        raise ValueError(f"Unknown act_on={act_on!r}. Use 'cpu', or 'device' to act wherever the policy is.")
    if lean is not None and not isinstance(lean, bool):
        raise ValueError(f"Unknown lean={lean!r}. Use True or False, or leave it out for the lean path where it works.")
    given = dict(collector_kwargs.pop("backend_options", None) or {}) | collector_kwargs
    kwargs = {name: value for name, value in given.items() if value is not None}
    backend = arguments.pop_backend(kwargs, env)
    arguments.check_options(kwargs, backend)

    # Each list below has an item for every worker, or a single item if there are no workers.
    count = backend.num_workers or 1
    devices = arguments.pop_devices(kwargs, count)
    policies = arguments.pop_policies(kwargs, policy, count)
    env_functions = arguments.pop_env_functions(kwargs, env, count)
    user_envs = _user_envs(arguments.per_worker("env", env, count), env_functions, devices, backend)

    learner_device = devices.get("device") or _default_device(user_envs[0])
    if act_on is None and not backend.num_workers and devices.get("policy_device") != CPU:
        act_on = choose_act_on(policies[0], user_envs[0], device_of(policies[0]) or learner_device)
    elif act_on != "device" and not backend.num_workers and shares_spec_with_simulator(policies[0], user_envs[0]):
        raise ValueError(
            "The policy can't act on the CPU, because it shares its action spec with a simulator on the device. "
            "Pass act_on='device', or give the policy env.action_spec.clone()."
        )
    policy_device: torch.device | None = CPU
    if act_on == "device":  # The result is `None` for a policy that has no tensors, if no device is named for it.
        policy_device = device_of(policies[0]) or devices.get("policy_device")
    _check_devices(devices, policy_device, backend, kwargs)
    actor_device = policy_device or learner_device

    kwargs.setdefault("auto_register_policy_transforms", False)
    acting_envs = _acting_envs(user_envs, policies, actor_device, kwargs["auto_register_policy_transforms"])
    has_buffer = "replay_buffer" in kwargs
    batch_device = CPU if has_buffer else devices.get("storing_device", learner_device)
    if "mps" in (batch_device.type, actor_device.type):
        frames = sum(arguments.as_list(kwargs["frames_per_batch"]))
        check_batch_size(acting_envs[0], policies[0], frames)
    if not has_buffer or acting_envs[0].actor_device != CPU:  # Frames on the CPU go straight into a buffer.
        kwargs["postproc"] = Delivery(batch_device, kwargs.get("postproc"))

    weight_receivers = kwargs.pop("weight_recv_schemes", None)
    if backend.num_workers:
        _warn_of_unmerged_statistics(user_envs[0], env_functions[0])
        sources = [WorkerSource(*source) for source in zip(policies, acting_envs, env_functions, strict=True)]
        if backend.name == "ray":
            kwargs["sync"] = backend.sync
        collector = construct(_workers_class(backend), sources, lean=lean, **kwargs)
    else:
        kwargs["return_same_td"] = not has_buffer  # `Delivery` copies each batch, so TorchRL needn't.
        offload = Offload() if policy_device == CPU else None
        collector = construct(LocalCollector, acting_envs[0], policies[0], offload, lean, **kwargs)
        _register_collector(user_envs[0], collector)
        if isinstance(env, EnvBase):
            _register_collector(env, collector)
    if weight_receivers:  # In TorchRL's constructor, they might bind to something other than the user's policy.
        collector.register_scheme_receiver(weight_receivers)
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
    log_fallback(device, reason)
    return "device"


def log_fallback(device: torch.device, reason: str) -> None:
    """Tell the user that the policy acts on `device`. `reason` is worded to come after "because"."""
    logging.getLogger("mps_transforms").warning(
        "The policy acts on %s, as in stock TorchRL, and waits for it at each step, because %s.", device.type, reason
    )


def _user_envs(
    sources: list[Any],
    functions: list[Callable[[], Any] | None],
    devices: dict[str, torch.device],
    backend: arguments.Backend,
) -> list[TransformedEnv]:
    """Return, for each worker, the env in this process whose transforms the worker's own are synced with.

    Workers that were given functions all share one env here, which the first of those functions makes.
    """
    made: dict[int | str, TransformedEnv] = {}
    user_envs = []
    for source, function in zip(sources, functions, strict=True):
        key = "from a function" if function else id(source)
        if key not in made:
            made[key] = shareable_env(make_env(function or source), devices.get("device"))
        simulator, _ = unwrap(made[key])
        simulator_device = data_device_of(simulator)
        asks_for_a_move = devices.get("env_device", simulator_device) != simulator_device
        if asks_for_a_move or (backend.num_workers and simulator_device != CPU):
            raise ValueError(
                f"The simulator runs on {simulator_device}, and make_collector never moves it. Leave env_device out; "
                "with workers, build the simulator on the CPU."
            )
        user_envs.append(made[key])
    return user_envs


def _default_device(env: TransformedEnv) -> torch.device:
    """Return the device that `mps_ready` has given to `env`, or else the one that it would choose on this machine."""
    return env.transform.cast.device if isinstance(env, ReadyEnv) else resolve_device(None)


def _check_devices(
    devices: dict[str, torch.device],
    policy_device: torch.device | None,
    backend: arguments.Backend,
    kwargs: dict[str, Any],
) -> None:
    """Refuse device arguments that contradict each other. `policy_device` is the one that follows from `act_on`."""
    if policy_device is not None and devices.get("policy_device", policy_device) != policy_device:
        raise ValueError(
            f"policy_device='{devices['policy_device']}' contradicts act_on, by which the policy acts on "
            f"{policy_device}. Leave policy_device out: act_on='cpu' acts on the CPU, and act_on='device' wherever the "
            "policy is."
        )
    if backend.num_workers and policy_device != CPU:
        raise ValueError("Workers never use the device. Use act_on='cpu', or batch envs with ParallelEnv instead.")
    if "replay_buffer" in kwargs and devices.get("storing_device", CPU) != CPU:
        raise ValueError(
            "storing_device contradicts replay_buffer=, which is filled on the CPU. Leave storing_device out, and "
            "let ready_buffer(buffer, device) move its samples."
        )


def _acting_envs(
    user_envs: list[TransformedEnv], policies: list[Any], device: torch.device, adds_policy_transforms: bool
) -> list[ActingEnv]:
    """Return an `ActingEnv` for each worker, one for each distinct env, and initialise the policies' lazy layers."""
    policies_by_env: dict[TransformedEnv, dict[int, Any]] = {env: {} for env in user_envs}
    for env, policy in zip(user_envs, policies, strict=True):
        policies_by_env[env][id(policy)] = policy  # By id, so that a policy that several workers share is there once.

    acting_envs = {}
    for env, policies_by_id in policies_by_env.items():
        env_policies = list(policies_by_id.values())
        if adds_policy_transforms:  # TorchRL would add them too late for `input_keys` to see their keys.
            for policy in env_policies:
                for transform in _compute_missing_env_transforms(env, policy):
                    env.append_transform(transform)
        _, device_transforms = split_at_cast(env)
        if env_policies[0] is None and not device_transforms:  # Random actions can be drawn on the CPU.
            acting_envs[env] = ActingEnv(env, CPU)
        else:  # The keys matter only on the GPU, where there are no workers and so there is only one policy.
            acting_envs[env] = ActingEnv(env, device, input_keys(env_policies[0], env))
        for policy in env_policies:
            with explain_policy_errors(policy, acting_envs[env]):
                materialize(policy, acting_envs[env])
    return [acting_envs[env] for env in user_envs]


def _warn_of_unmerged_statistics(env: EnvBase, env_function: Callable[[], Any] | None) -> None:
    """Warn of a `VecNorm`, whose statistics in the workers can't be merged into those of `env`."""
    cpu_transforms, _ = split_at_cast(env)
    for transform in cpu_transforms:
        if isinstance(transform, VecNorm) and not (shares_memory(env_function) or transform.frozen):
            warnings.warn(
                f"{type(transform).__name__} keeps updating in each worker, and nothing flows back, so the parent's "
                "statistics will differ. Use VecNormV2, or normalize=True with stats='running'.",
                stacklevel=5,  # The user's call: above `build_collector`, `make_collector` and its decorator.
            )


def _workers_class(backend: arguments.Backend) -> type:
    if backend.name == "ray":
        from .on_ray import RayWorkers  # This imports Ray, which is optional.

        return RayWorkers
    return SyncWorkers if backend.sync else AsyncWorkers


def _register_collector(env: EnvBase, collector: BaseCollector) -> None:
    """Make `env.collector` return `collector`. After TorchRL's `register_collector`, `env` couldn't be pickled."""
    vars(env)["_collector"] = _PicklableReference(collector)


class _PicklableReference(weakref.ref):
    """A weak reference that is pickled and copied as `None`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
