"""Hooks on making an env, moving it, and adding transforms to it."""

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
from .._envs.simulator import has_members_on_the_device, on_cpu, on_its_own_device
from .._envs.stepping import CastEnv
from .._hook import Hook, overriding
from .._objects.mentions import code_mentions_mps, mentions_mps
from .._transfer.devices import CPU, device_of, is_mps, resolve_device
from .._transfer.layers import EnvProxy, cpu_env_of, flatten, layers, overridden_step_methods
from .._transfer.narrowing import keep_narrowing, narrowing
from .._transfer.paths import Path
from .._transfer.simulator_side import data_device_of
from .._transfer.specs import wide_keys
from .._transfer.tensors import NARROW
from .._transfer.trees import accelerator_of, downloaded, map_spec, tensors_in, uploaded
from .._transfer.users_code import is_users
from .._transforms.stack import env_of
from .log import log
from .proxy import Face, give_face, take_face_off, with_face

# An env that stays stock on `mps`: only its float64 is narrowed.


_SPECS = [f"full_{part}_spec" for part in ("observation", "reward", "action", "state")]


def narrowed(env: Any) -> Any:
    """`env` itself, with float32 in its specs and its steps from now on, if it is on `mps`."""
    for layer in layers(env) if isinstance(env, EnvBase) else ():
        if is_mps(layer.device) and not isinstance(layer, EnvProxy):
            log.note_use()
            keep_narrowing(layer, "_step", "_reset", call=_with_narrow_output)
            keep_narrowing(layer, *overridden_step_methods(type(layer)))
            for name in _SPECS if not isinstance(layer, TransformedEnv) and wide_keys(layer) else ():
                setattr(layer, name, narrowing(map_spec, getattr(layer, name), _narrow_spec, layer.device))
    return env


def _narrow_spec(path: Path, leaf: TensorSpec) -> TensorSpec:
    return leaf.to(NARROW[leaf.dtype]) if leaf.dtype in NARROW else leaf


def _with_narrow_output(method: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> Any:
    """A simulator that computes in NumPy may leave the move of its output to TorchRL."""
    output = narrowing(method, env, *args, **kwargs)
    leaves = tensors_in(output)
    is_left = any(leaf.dtype in NARROW for leaf in leaves) or all(leaf.is_cpu for leaf in leaves)
    return uploaded(output, env.device) if is_left and is_mps(env.device) else output


_members: contextvars.ContextVar[list[torch.device]] = contextvars.ContextVar("members")
"""While a batched env is made, the devices of the faces that it has asked for their specs."""


def hooks() -> Iterator[Hook]:
    yield from (Hook(meta, "__call__", _construct) for meta in overriding(type(EnvBase), "__call__"))
    yield from (Hook(cls, "to", _to) for cls in overriding(EnvBase, "to"))
    yield from (Hook(cls, "set_extra_state", _load) for cls in overriding(Transform, "set_extra_state"))
    yield from (Hook(ObservationNorm, name, _normalise) for name in ("_apply_transform", "_inv_apply_transform"))
    yield _upstream.load_float64_on_the_cpu()  # The transforms of an env that is taken over save float64 state.
    yield Hook(EnvBase, "rollout", _roll_out)
    yield Hook(EnvMetaData, "metadata_from_env", _describe)
    yield Hook(EnvCreator, "init_", _try_creator)
    yield Hook(TransformedEnv, "append_transform", _add_transform)
    yield Hook(TransformedEnv, "insert_transform", _add_transform)


def _construct(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    if issubclass(cls, CastEnv) or torch.get_default_device() != CPU:
        return stock(cls, *args, **kwargs)
    if cls is TransformedEnv:
        return _transformed(stock, *args, **kwargs)
    named = _default_device(cls, args) | kwargs
    reason = reason_for(Call(cls, args, named))
    if issubclass(cls, BatchedEnvBase):
        return _batched(stock, cls, reason is not None, args, named)
    if reason is not None:
        host = stock(cls, *map(_as_cpu, args), **{name: _as_cpu(value) for name, value in named.items()})
        return with_face(host, resolve_device("mps"), reason=reason)
    given = (*args, *named.values())
    if any(is_mps(asked_device(each) or each) for each in given) or (is_users(cls) and _may_name_mps(cls, given)):
        return narrowed(narrowing(stock, cls, *args, **kwargs))
    return stock(cls, *args, **kwargs)


def _default_device(cls: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    default = inspect.signature(cls.__init__).parameters.get("device") if is_users(cls) and not args else None
    return {"device": default.default} if default and is_mps(default.default) else {}


def _may_name_mps(cls: Any, given: Any) -> bool:
    return code_mentions_mps(cls.__init__) or mentions_mps(given)


def _batched(stock: Callable[..., Any], cls: type, asked: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    """Whether its members are on the device shows only as TorchRL builds one for its specs."""
    devices: list[Any] = []
    token = _members.set(devices)
    try:
        batch = stock(cls, *args, **{name: _as_cpu(value) for name, value in kwargs.items()})
    finally:
        _members.reset(token)
    if isinstance(batch, Face) or not isinstance(batch, BatchedEnvBase):
        return batch.to("mps") if asked else batch
    if reason_for(Move(batch)) is None:
        return narrowing(batch.to, "mps") if asked else batch
    if has_members_on_the_device(batch):
        devices, batch = [resolve_device("mps")], on_its_own_device(batch)
    elif devices or (devices := list(filter(is_mps, map(asked_device, batch.create_env_fn)))):
        batch.create_env_fn = on_cpu(batch.create_env_fn)
    is_on_mps = asked or (devices and kwargs.get("device") is None)
    return with_face(batch, resolve_device("mps"), reason=Reason.BATCH) if is_on_mps else batch


def _describe(stock: Callable[..., Any], env: EnvBase) -> EnvMetaData:
    """Members of a batch run on the CPU, so their specs are the host's."""
    described = stock(cpu_env_of(env))
    if isinstance(env, Face):
        described.asked_device = env.device
        _members.get([]).append(env.device)
    return described


def _try_creator(stock: Callable[..., Any], creator: EnvCreator) -> EnvCreator:
    """A creator notes its env's class, and a face's can't be pickled."""
    stock(creator)
    creator.env_type = getattr(creator.env_type, "stock_class", creator.env_type)
    return creator


def _transformed(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    options = dict(zip(("base_env", "transform", "cache_specs"), args, strict=False)) | kwargs
    base, transform, named = options.get("base_env"), options.get("transform"), options.get("device")
    if not isinstance(base, EnvBase) or isinstance(base, CastEnv):
        return stock(TransformedEnv, *args, **kwargs)
    if not (is_mps(named or base.device) or _casts_to_mps(transform)):
        return stock(TransformedEnv, *args, **kwargs)
    if (reason := reason_for(Move(base))) is None or needs_the_device(transform):
        return narrowed(narrowing(stock, TransformedEnv, *args, **kwargs))
    device = resolve_device("mps")
    if is_mps(named) and device != CPU:
        give_face(base, device, reason)
    _idle_casts(transform)
    host = stock(TransformedEnv, **options | {"base_env": cpu_env_of(base), "device": None})
    if host.base_env is not cpu_env_of(base):  # TorchRL has merged the two stacks.
        base = base.base_env
    return with_face(host, device, base if isinstance(base, Face) else None, reason)


def _to(stock: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> EnvBase:
    if not any(map(is_mps, (*args, *kwargs.values()))) or (device := resolve_device("mps")) == CPU:
        return stock(env, *args, **kwargs)
    if torch.get_default_device() == CPU and (reason := reason_for(Move(env))) is not None:
        give_face(env, device, reason)
        return env
    if isinstance(env, TransformedEnv) and reason_for(Move(layers(env)[-1])) is not None:
        _ready_for_the_device(env.transform)
    return narrowed(narrowing(stock, env, *args, **kwargs))


def _roll_out(stock: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> Any:
    """TorchRL itself moves the float64 of an env on the CPU, to store it or to give it to the policy."""
    policy = args[1] if len(args) > 1 else kwargs.get("policy")
    moves = is_mps(kwargs.get("storing_device")) or (kwargs.get("auto_cast_to_device") and is_mps(device_of(policy)))
    if moves and not is_mps(env.device):
        log.note_use()
        return narrowing(stock, env, *args, **kwargs)
    return stock(env, *args, **kwargs)


def _add_transform(stock: Callable[..., Any], env: Any, *args: Any, **kwargs: Any) -> EnvBase:
    transform = kwargs.get("transform") or args[-1]
    if _casts_to_mps(transform) and not needs_the_device(transform) and isinstance(env.to("mps"), Face):
        _idle_casts(transform)
    elif isinstance(env, Face) and needs_the_device(transform):
        _move_stack(env)
    if is_mps(cpu_env_of(env).device):
        return narrowing(stock, env, *args, **kwargs)
    stock(cpu_env_of(env), *args, **kwargs)
    return env


def _move_stack(face: Any) -> None:
    """Leave only the simulator behind a face, and run the transforms on the device, as stock TorchRL does."""
    if not isinstance(base := face.base_env, Face):
        base = with_face(base, face.device, reason=face.reason)
    take_face_off(face).base_env = base
    _ready_for_the_device(face.transform)
    face.empty_cache()


def _ready_for_the_device(stack: Transform) -> None:
    for transform in flatten(stack):
        move_state_to(transform, resolve_device("mps"))


def _load(stock: Callable[..., Any], transform: Transform, state: Any) -> Any:
    """A running normaliser keeps the tensors that it loads, and `map_location` may have put them on the device."""
    env = env_of(transform)
    if env is None or data_device_of(layers(env)[-1]) != CPU or accelerator_of(state) is None:
        return stock(transform, state)
    stock(transform, downloaded(state))
    return _upstream.match_running_stats(transform) if isinstance(transform, VecNormV2) else None


def _normalise(stock: Callable[..., Any], norm: ObservationNorm, data: Any) -> Any:
    """The statistics of a host are on the CPU, and the program may use them on its own data."""
    is_apart = getattr(data, "is_mps", False) and norm.initialized and norm.loc.is_cpu
    return narrowing(stock, norm, data) if is_apart else stock(norm, data)


def _casts_to_mps(transform: Any) -> list[DeviceCastTransform]:
    parts = flatten(transform) if isinstance(transform, Transform) else []
    return [each for each in parts if type(each) is DeviceCastTransform and is_mps(each.device) and not each.in_keys]


def _idle_casts(transform: Any) -> None:
    for cast in _casts_to_mps(transform):
        _upstream.make_idle(cast)


def _as_cpu(value: Any) -> Any:
    return value if not is_mps(value) else "cpu" if isinstance(value, str) else CPU
