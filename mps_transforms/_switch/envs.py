"""Hooks on making an env, moving it, and adding transforms to it."""

from __future__ import annotations

import contextvars
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchrl.envs import DeviceCastTransform, EnvBase, EnvCreator, EnvMetaData, Transform, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._acting.loan import uses_device
from .._acting.mentions import code_mentions_mps, holds_mps, is_mps
from .._acting.object_graph import methods_of
from .._builder.adoption import place
from .._builder.simulator import OnHost, host_of
from .._builder.stepping import CastEnv
from .._transfer.devices import CPU, resolve_device
from .._transfer.users_code import is_users
from .._transforms.stack import flatten
from .face import Face, give_face, take_face_off, with_face
from .hook import Hook, overriding

_members: contextvars.ContextVar[list[torch.device]] = contextvars.ContextVar("members")
"""While a batched env is made, the devices of the faces that it has asked for their specs."""


def hooks() -> Iterator[Hook]:
    yield from (Hook(meta, "__call__", _construct) for meta in overriding(type(EnvBase), "__call__"))
    yield from (Hook(cls, "to", _to) for cls in overriding(EnvBase, "to"))
    yield Hook(EnvMetaData, "metadata_from_env", _describe)
    yield Hook(EnvCreator, "init_", _try_creator)
    yield Hook(TransformedEnv, "append_transform", _add_transform)
    yield Hook(TransformedEnv, "insert_transform", _add_transform)


def asked_device(function: Any) -> torch.device | None:
    """The device of the face that an `EnvCreator` makes."""
    return getattr(function.meta_data, "asked_device", None) if isinstance(function, EnvCreator) else None


def on_host(function: Any) -> Any:
    """An env, or a function that makes one, on the CPU. A creator still shares its transforms' state."""
    if isinstance(function, EnvCreator):
        (function := copy.copy(function)).create_env_fn = OnHost(function.create_env_fn)
        return function
    return host_of(function) if isinstance(function, EnvBase) else OnHost(function)


def _construct(stock: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    if issubclass(cls, CastEnv):
        return stock(cls, *args, **kwargs)
    if cls is TransformedEnv:
        return _transformed(stock, *args, **kwargs)
    if is_users(cls) and not any(map(is_mps, args)):
        default = inspect.signature(cls.__init__).parameters.get("device")
        kwargs = ({"device": default.default} if default and is_mps(default.default) and not args else {}) | kwargs
    asked = any(map(is_mps, (*args, *kwargs.values())))
    if issubclass(cls, BatchedEnvBase):
        return _batched(stock, cls, asked, args, kwargs)
    if not asked or holds_mps([args, kwargs]):
        return stock(cls, *args, **kwargs)
    host = stock(cls, *map(_as_cpu, args), **{name: _as_cpu(value) for name, value in kwargs.items()})
    return stock(cls, *args, **kwargs) if _needs_the_device(host) else with_face(host, resolve_device("mps"))


def _batched(stock: Callable[..., Any], cls: type, asked: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    devices: list[torch.device] = []
    token = _members.set(devices)
    try:
        batch = stock(cls, *args, **{name: _as_cpu(value) for name, value in kwargs.items()})
    finally:
        _members.reset(token)
    if isinstance(batch, BatchedEnvBase) and not isinstance(batch, Face):
        devices += filter(None, map(asked_device, batch.create_env_fn))
        if devices and not vars(batch).get("members_on_host"):
            hosted = {function: on_host(function) for function in batch.create_env_fn}
            vars(batch).update(create_env_fn=list(map(hosted.get, batch.create_env_fn)), members_on_host=True)
    follows_members = devices and kwargs.get("device") is None and not isinstance(batch, Face)
    return with_face(host_of(batch), resolve_device("mps")) if asked or follows_members else batch


def _describe(stock: Callable[..., Any], env: EnvBase) -> EnvMetaData:
    """Members of a batch run on the CPU, so their specs are the host's."""
    described = stock(host_of(env))
    if isinstance(env, Face) and is_mps(env.device):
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
    base: Any = options.get("base_env")
    transform, named = options.get("transform"), options.get("device")
    is_face = isinstance(base, Face)
    on_mps = is_mps(named or (base.device if is_face else None))
    if not (on_mps or _casts_to_mps(transform)) or isinstance(base, CastEnv) or _needs_the_device(host_of(base)):
        return stock(TransformedEnv, *args, **kwargs)
    if _works_on_the_device(transform):
        return stock(TransformedEnv, *args, **kwargs)
    device = resolve_device("mps")
    _idle_casts(transform)
    host = stock(TransformedEnv, **options | {"base_env": host_of(base), "device": None})
    if is_face and host.base_env is not host_of(base):  # TorchRL has merged the two stacks.
        base = base.base_env
    return with_face(host, device, base if isinstance(base, Face) else None)


def _to(stock: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> EnvBase:
    asked = any(map(is_mps, (*args, *kwargs.values())))
    if asked and not is_mps(env.device) and (device := resolve_device("mps")) != CPU and not _needs_the_device(env):
        give_face(env, device)
        return env
    if asked and isinstance(env, TransformedEnv):
        _ready_for_the_device(env.transform)
    return stock(env, *args, **kwargs)


def _add_transform(stock: Callable[..., Any], env: Any, *args: Any, **kwargs: Any) -> EnvBase:
    transform = kwargs.get("transform") or args[-1]
    if _works_on_the_device(transform):
        if isinstance(env, Face) and is_mps(env.device):
            _move_stack(env)
    elif _casts_to_mps(transform) and isinstance(env.to("mps"), Face):
        _idle_casts(transform)
    stock(host_of(env), *args, **kwargs)
    return env


def _move_stack(face: Any) -> None:
    """Leave only the simulator behind a face, and run the transforms on the device, as stock TorchRL does."""
    host, device, base = face.host, face.device, face.base_env
    stack, moved = host.transform, object.__new__(TransformedEnv)
    moved.__init__(base if isinstance(base, Face) else with_face(base, device))
    _ready_for_the_device(stack)
    stack.reset_parent()
    moved.transform = stack
    take_face_off(face, moved)


def _ready_for_the_device(stack: Transform) -> None:
    for transform in flatten(stack):
        place(transform, resolve_device("mps"))


def _needs_the_device(env: Any) -> bool:
    """Whether `env` computes with networks or with tensors that are on the device already, as a world model does."""
    if not isinstance(env, EnvBase):
        return True
    if isinstance(env, TransformedEnv):
        return _works_on_the_device(env.transform) or _needs_the_device(host_of(env.base_env))
    has_weights = next(env.parameters(), None) is not None
    return has_weights or holds_mps(vars(env)) or code_mentions_mps(list(methods_of(type(env))))


def _works_on_the_device(transform: Any) -> bool:
    """Whether `transform` has weights, which the program may share with its learner, or the user's code on `mps`."""
    if not isinstance(transform, Transform):
        return code_mentions_mps(transform)
    parts = [each.clone() for each in flatten(transform)]
    holds_more = any(uses_device(part) for part in parts if is_users(type(part)))
    return next(transform.parameters(), None) is not None or holds_more or code_mentions_mps(parts)


def _casts_to_mps(transform: Any) -> list[DeviceCastTransform]:
    parts = flatten(transform) if isinstance(transform, Transform) else []
    return [each for each in parts if type(each) is DeviceCastTransform and is_mps(each.device) and not each.in_keys]


def _idle_casts(transform: Any) -> None:
    for cast in _casts_to_mps(transform):
        _upstream.make_idle(cast)


def _as_cpu(value: Any) -> Any:
    return value if not is_mps(value) else "cpu" if isinstance(value, str) else CPU
