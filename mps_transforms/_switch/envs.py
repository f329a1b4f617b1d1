"""The hooks that `install()` puts on making an env, moving it to `mps`, and adding transforms to it.

An env that asks for `mps` goes one of two ways, and `reason_for` decides which:

- With a reason, such as a NumPy simulator, the env is built on the CPU (the *CPU env*). The program gets a *proxy* of
  it, which has the same attributes but gives float32 data and specs on `mps`.
- With no reason, the env is built on `mps` as usual, and only its float64 is *narrowed* to float32, since `mps` has no
  float64. `narrowing(function, ...)` calls a function, and retries each operation that `mps` refuses: in float32, or
  with its CPU inputs uploaded.

Each handler gets `stock`, the unpatched method, followed by that method's own arguments.
"""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.data import TensorSpec
from torchrl.envs import (
    DeviceCastTransform,
    EnvBase,
    EnvCreator,
    EnvMetaData,
    ObservationNorm,
    Transform,
    TransformedEnv,
    VecNormV2,
)
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._diagnosis.reasons import Call, Move, Reason, asked_device, needs_the_device, reason_for
from .._envs.adoption import move_state_to
from .._envs.simulator import has_sub_envs_on_the_device, on_compute_device, on_cpu
from .._envs.stepping import CastEnv
from .._hook import Hook, classes_defining
from .._objects.code import code_mentions_mps, mentions_mps
from .._transfer.devices import CPU, device_of, is_mps, resolve_device
from .._transfer.layers import EnvProxy, cpu_env_of, flatten, layers, overridden_step_methods
from .._transfer.narrowing import keep_narrowing, narrowing
from .._transfer.paths import Path
from .._transfer.simulator_side import data_device_of
from .._transfer.specs import wide_keys
from .._transfer.tensors import WIDE_TO_NARROW
from .._transfer.trees import accelerator_of, downloaded, map_spec, tensors_in, uploaded
from .._transfer.users_code import is_users
from .._transforms.stack import env_of
from .log import log
from .proxy import Proxy, make_proxy, turn_into_plain_env, turn_into_proxy

_SPECS_TO_NARROW = ("full_observation_spec", "full_reward_spec", "full_action_spec", "full_state_spec")

# While a batched env is being built: the device of each sub-env that has turned out to be a proxy.
_sub_env_devices: contextvars.ContextVar[list[torch.device]] = contextvars.ContextVar("sub_env_devices")


def hooks() -> Iterator[Hook]:
    for metaclass in classes_defining(type(EnvBase), "__call__"):
        yield Hook(metaclass, "__call__", _construct_env)
    for cls in classes_defining(EnvBase, "to"):
        yield Hook(cls, "to", _move_env)
    for cls in classes_defining(Transform, "set_extra_state"):
        yield Hook(cls, "set_extra_state", _load_transform_state)
    yield Hook(ObservationNorm, "_apply_transform", _normalise)
    yield Hook(ObservationNorm, "_inv_apply_transform", _normalise)
    yield Hook(torch._utils, "_rebuild_tensor", _load_float64_on_cpu)
    yield Hook(EnvBase, "rollout", _rollout)
    yield Hook(EnvMetaData, "metadata_from_env", _metadata_from_env)
    yield Hook(EnvCreator, "init_", _init_creator)
    yield Hook(TransformedEnv, "append_transform", _add_transform)
    yield Hook(TransformedEnv, "insert_transform", _add_transform)


# Making an env.


def _construct_env(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    """Handle `cls(*args, **kwargs)` for every env class."""
    # A `CastEnv` comes from `mps_ready`, and moves its own data. Under another default device, no env can be built on
    # the CPU, because simulators make tensors without naming a device.
    if issubclass(cls, CastEnv) or torch.get_default_device() != CPU:
        return stock(cls, *args, **kwargs)
    if cls is TransformedEnv:
        return _construct_transformed_env(stock, *args, **kwargs)
    options = _default_mps_argument(cls, args) | kwargs
    reason = reason_for(Call(cls, args, options))
    if issubclass(cls, BatchedEnvBase):
        return _construct_batched_env(stock, cls, args, options, asks_for_mps=reason is not None)
    if reason is not None:
        cpu_env = stock(cls, *map(_cpu_for_mps, args), **_with_cpu_for_mps(options))
        return make_proxy(cpu_env, resolve_device("mps"), reason=reason)
    if _may_build_on_mps(cls, (*args, *options.values())):
        return _narrow_env(narrowing(stock, cls, *args, **kwargs))
    return stock(cls, *args, **kwargs)


def _default_mps_argument(cls: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """Return `{"device": "mps"}` if that is the default in the `__init__` of the user's class, and else `{}`."""
    if args or not is_users(cls):  # A positional argument may be the device.
        return {}
    parameter = inspect.signature(cls.__init__).parameters.get("device")
    return {"device": parameter.default} if parameter is not None and is_mps(parameter.default) else {}


def _may_build_on_mps(cls: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether an argument is `mps` or an env on it. For the user's class, any mention of `mps` counts too."""
    if any(is_mps(asked_device(argument) or argument) for argument in arguments):
        return True
    return is_users(cls) and (code_mentions_mps(cls.__init__) or mentions_mps(arguments))


def _construct_batched_env(
    stock: Callable[..., Any], cls: type, args: Any, kwargs: dict[str, Any], asks_for_mps: bool
) -> Any:
    """Build a `SerialEnv` or a `ParallelEnv` on the CPU. Return a proxy if it or its sub-envs ask for `mps`.

    The sub-envs' device shows only when TorchRL builds one to read its specs, which `_metadata_from_env` observes.
    """
    sub_env_devices: list[Any] = []
    token = _sub_env_devices.set(sub_env_devices)
    try:
        batch = stock(cls, *args, **_with_cpu_for_mps(kwargs))
    finally:
        _sub_env_devices.reset(token)
    # TorchRL's metaclasses call one another, so an inner hook may have made the proxy. They may also add a wrapper.
    if isinstance(batch, Proxy) or not isinstance(batch, BatchedEnvBase):
        return batch.to("mps") if asks_for_mps else batch
    if reason_for(Move(batch)) is None:  # This is a `SerialEnv` whose sub-envs compute on the device.
        return narrowing(batch.to, "mps") if asks_for_mps else batch

    if has_sub_envs_on_the_device(batch):  # Workers can't use `mps`, so build the batch again with CPU sub-envs.
        sub_env_devices = [resolve_device("mps")]
        batch = on_compute_device(batch)
    else:
        if not sub_env_devices:  # An `EnvCreator` read its env's specs earlier, and has recorded the device.
            sub_env_devices = [device for device in map(asked_device, batch.create_env_fn) if is_mps(device)]
        if sub_env_devices:
            batch.create_env_fn = on_cpu(batch.create_env_fn)
    inherits_mps = bool(sub_env_devices) and kwargs.get("device") is None
    if asks_for_mps or inherits_mps:
        return make_proxy(batch, resolve_device("mps"), reason=Reason.BATCH)
    return batch


def _metadata_from_env(stock: Callable[..., Any], env: EnvBase) -> EnvMetaData:
    """Describe the CPU env of a proxy, since sub-envs run on the CPU. Record the device that the program asked for."""
    metadata = stock(cpu_env_of(env))
    if isinstance(env, Proxy):
        metadata.asked_device = env.device
        devices_of_current_batch = _sub_env_devices.get([])
        devices_of_current_batch.append(env.device)
    return metadata


def _init_creator(stock: Callable[..., Any], creator: EnvCreator) -> EnvCreator:
    """Make an `EnvCreator` record the class of the CPU env, because the class of a proxy can't be pickled."""
    stock(creator)
    if issubclass(creator.env_type, Proxy):
        creator.env_type = creator.env_type.stock_class
    return creator


def _construct_transformed_env(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Build a `TransformedEnv` on the CPU and return a proxy, unless its base env or a transform needs the device."""
    options = dict(zip(("base_env", "transform", "cache_specs"), args, strict=False)) | kwargs
    base_env = options.get("base_env")
    transform = options.get("transform")
    if not isinstance(base_env, EnvBase) or isinstance(base_env, CastEnv):
        return stock(TransformedEnv, *args, **kwargs)
    if not is_mps(options.get("device") or base_env.device) and not _casts_to_mps_in(transform):
        return stock(TransformedEnv, *args, **kwargs)
    reason = reason_for(Move(base_env))
    if reason is None or needs_the_device(transform):
        return _narrow_env(narrowing(stock, TransformedEnv, *args, **kwargs))

    device = resolve_device("mps")  # Inside an env function that `on_cpu` has wrapped, this gives the CPU.
    if is_mps(options.get("device")) and device != CPU:
        turn_into_proxy(base_env, device, reason)  # TorchRL, too, moves the base env in place.
    _disable_casts_to_mps(transform)
    cpu_options = options | {"base_env": cpu_env_of(base_env), "device": None}
    cpu_env = stock(TransformedEnv, **cpu_options)
    if cpu_env.base_env is not cpu_env_of(base_env):  # TorchRL has unwrapped `base_env`, and taken its transforms.
        base_env = base_env.base_env
    base_proxy = base_env if isinstance(base_env, Proxy) else None
    return make_proxy(cpu_env, device, base_proxy, reason)


def _cpu_for_mps(argument: Any) -> Any:
    """Replace the device `mps` with the CPU, as a string or a `torch.device`. Leave any other argument unchanged."""
    if not is_mps(argument):
        return argument
    return "cpu" if isinstance(argument, str) else CPU


def _with_cpu_for_mps(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: _cpu_for_mps(value) for name, value in kwargs.items()}


# Moving an env or its data, and adding transforms.


def _move_env(stock: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> EnvBase:
    """Handle `env.to("mps")`: turn `env` into a proxy if there is a reason to, and else really move it."""
    if not any(is_mps(argument) for argument in (*args, *kwargs.values())):
        return stock(env, *args, **kwargs)
    device = resolve_device("mps")
    if device == CPU:  # Inside an env function that `on_cpu` has wrapped, every device name means the CPU.
        return stock(env, *args, **kwargs)
    reason = reason_for(Move(env)) if torch.get_default_device() == CPU else None
    if reason is not None:
        turn_into_proxy(env, device, reason)
        return env
    if isinstance(env, TransformedEnv):
        simulator = layers(env)[-1]
        if reason_for(Move(simulator)) is not None:  # Only the simulator will be a proxy; transforms run on `mps`.
            _move_transform_state_to_mps(env.transform)
    return _narrow_env(narrowing(stock, env, *args, **kwargs))


def _rollout(stock: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> Any:
    """Narrow the float64 of an env on the CPU when the rollout itself moves data to `mps`, to store it or to act."""
    policy = args[1] if len(args) > 1 else kwargs.get("policy")  # TorchRL's order is `max_steps, policy`.
    stores_on_mps = is_mps(kwargs.get("storing_device"))
    casts_for_policy = kwargs.get("auto_cast_to_device") and is_mps(device_of(policy))
    if (stores_on_mps or casts_for_policy) and not is_mps(env.device):
        log.record_mps_use()  # Otherwise `mps-transforms run` would say that the program never used `mps`.
        return narrowing(stock, env, *args, **kwargs)
    return stock(env, *args, **kwargs)


def _add_transform(stock: Callable[..., Any], env: Any, *args: Any, **kwargs: Any) -> EnvBase:
    """Handle `append_transform` and `insert_transform`. A proxy adds the transform to its CPU env if it can."""
    transform = kwargs["transform"] if "transform" in kwargs else args[-1]
    if _casts_to_mps_in(transform) and not needs_the_device(transform):
        moved_env = env.to("mps")  # This is in place. If it makes a proxy, that uploads the data instead.
        if isinstance(moved_env, Proxy):
            _disable_casts_to_mps(transform)
    elif isinstance(env, Proxy) and needs_the_device(transform):
        _run_transforms_on_mps(env)
    is_really_on_mps = is_mps(cpu_env_of(env).device)  # `cpu_env_of` returns a non-proxy unchanged.
    if is_really_on_mps:
        return narrowing(stock, env, *args, **kwargs)
    stock(cpu_env_of(env), *args, **kwargs)
    return env


def _run_transforms_on_mps(env: Any) -> None:
    """Change the proxy `env` into an ordinary `TransformedEnv` on `mps`, around a proxy of its base env."""
    base_env = env.base_env
    if not isinstance(base_env, Proxy):
        base_env = make_proxy(base_env, env.device, reason=env.reason)
    turn_into_plain_env(env)
    env.base_env = base_env
    _move_transform_state_to_mps(env.transform)
    env.empty_cache()


def _move_transform_state_to_mps(transforms: Transform) -> None:
    for transform in flatten(transforms):
        move_state_to(transform, resolve_device("mps"))


def _casts_to_mps_in(transform: Any) -> list[DeviceCastTransform]:
    """Return each plain `DeviceCastTransform` in `transform` that moves all of the data to `mps`."""
    parts = flatten(transform) if isinstance(transform, Transform) else []
    return [part for part in parts if type(part) is DeviceCastTransform and is_mps(part.device) and not part.in_keys]


def _disable_casts_to_mps(transform: Any) -> None:
    """Make the program's own casts to `mps` leave the data on the CPU, since the proxy moves it."""
    for cast in _casts_to_mps_in(transform):
        cast.device = torch.device("cpu")
        # The cast would still synchronise the GPU twice a step. `int` serves as a no-op that can be pickled.
        cast._sync_device = int
        cast._sync_orig_device_val = int


# The state of a CPU env's transforms, which the program believes to be on `mps`.


def _load_transform_state(stock: Callable[..., Any], transform: Transform, state: Any) -> Any:
    """Download `state` for a transform that runs on the CPU.

    A running normaliser keeps the very tensors that it loads, and `map_location` may have put them on the device.
    """
    env = env_of(transform)
    runs_on_cpu = env is not None and data_device_of(layers(env)[-1]) == CPU
    if not runs_on_cpu or accelerator_of(state) is None:
        return stock(transform, state)
    stock(transform, downloaded(state))
    if isinstance(transform, VecNormV2):
        _upstream.match_vecnorm_dtypes(transform)  # Statistics from `mps` are float32, but the data may be float64.
    return None


def _load_float64_on_cpu(stock: Callable[..., Any], storage: Any, *layout: Any) -> Any:
    """Make `torch.load(..., map_location="mps")` leave float64 on the CPU. A CPU env's transforms save such state.

    A `map_location` function can't do that: it is given each storage's bytes, and not their dtype.
    """
    if storage.dtype in (torch.float64, torch.complex128) and storage._untyped_storage.device.type == "mps":
        storage._untyped_storage = storage._untyped_storage.cpu()  # In place, so that views go on sharing it.
    return stock(storage, *layout)


def _normalise(stock: Callable[..., Any], norm: ObservationNorm, data: Any) -> Any:
    """Let the program apply a normaliser whose statistics are on the CPU to its own data on `mps`."""
    if getattr(data, "is_mps", False) and norm.initialized and norm.loc.is_cpu:
        return narrowing(stock, norm, data)
    return stock(norm, data)


# An env that really is on `mps`, with no proxy.


def _narrow_env(env: Any) -> Any:
    """Give float32 specs and steps to `env` and to each env inside it, where those are on `mps`. Return `env`."""
    if not isinstance(env, EnvBase):
        return env
    for layer in layers(env):
        if not is_mps(layer.device) or isinstance(layer, EnvProxy):
            continue
        log.record_mps_use()
        # `keep_narrowing` wraps these methods on the instance, with `narrowing` unless `call` is given.
        keep_narrowing(layer, "_step", "_reset", call=_with_narrow_output)
        keep_narrowing(layer, *overridden_step_methods(type(layer)))
        if not isinstance(layer, TransformedEnv) and wide_keys(layer):  # `wide_keys` lists the float64 specs.
            for name in _SPECS_TO_NARROW:
                narrow_spec = narrowing(map_spec, getattr(layer, name), _narrow_leaf_spec, layer.device)
                setattr(layer, name, narrow_spec)
    return env


def _narrow_leaf_spec(path: Path, leaf: TensorSpec) -> TensorSpec:
    return leaf.to(WIDE_TO_NARROW[leaf.dtype]) if leaf.dtype in WIDE_TO_NARROW else leaf


def _with_narrow_output(method: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> Any:
    """Call `_step` or `_reset`, and upload as float32 any output that the simulator has left for TorchRL to move.

    A NumPy simulator may do that, and TorchRL's move would fail on float64. Don't rename: pickles refer to it.
    """
    output = narrowing(method, env, *args, **kwargs)
    leaves = tensors_in(output)
    has_float64 = any(leaf.dtype in WIDE_TO_NARROW for leaf in leaves)
    needs_upload = has_float64 or all(leaf.is_cpu for leaf in leaves)
    return uploaded(output, env.device) if needs_upload and is_mps(env.device) else output
