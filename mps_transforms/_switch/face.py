"""An env that the switch has taken over. The program holds its *face*, on the device; its *host* is on the CPU.

The two share their attributes. The face is of the host's class, so the user's own methods run on it, with data on the
device. Data crosses to the host at `_step` and `_reset`, and TorchRL's other methods are passed on to it.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

from .. import _upstream
from .._diagnosis.reasons import Reason
from .._transfer.devices import CPU, is_mps, resolve_device
from .._transfer.layers import StandIn, host_of, own_entrances
from .._transfer.mixing import mixed
from .._transfer.narrowing import narrowing
from .._transfer.pytrees import accelerator_of, brought_down, sent
from .._transfer.twins import twins_of
from .._transfer.users_code import is_users
from .bridge import Bridge
from .log import log

_RUN_ON_THE_FACE = frozenset(
    {"step", "reset", "rand_step", "maybe_reset", "step_mdp", "all_actions", "check_env_specs", "auto_specs_"}
    | {"append_transform", "insert_transform", "forward", "to", "cardinality"}
)
"""TorchRL's methods that only call others, and so reach the user's overrides as they do in stock TorchRL."""

_ANSWERED_BY_THE_BRIDGE = (
    *("any_done", "fake_tensordict", "_reset_proc_data", "_post_step_mdp_hooks", "_reset_on_native_autoreset"),
)


@dataclass
class _Behind:
    """What only the face has."""

    host: EnvBase
    device: torch.device
    reason: Reason
    base_env: EnvBase | None  # The face that the program has wrapped, if it has.
    bridge: Bridge | None = None


_behind: weakref.WeakKeyDictionary[Any, _Behind] = weakref.WeakKeyDictionary()


class Face(StandIn):
    """Comes before the user's class, whose `_step` and `_reset` so run on the host."""

    stock_class: type
    device: torch.device
    to: Any

    @property
    def host(self) -> EnvBase:
        if (behind := _behind[self]).bridge is not None:
            behind.bridge.follow_specs(leaves_too=True)
        return behind.host

    @property
    def bridge(self) -> Bridge:
        if (behind := _behind[self]).bridge is None:
            behind.bridge = Bridge(behind.host, behind.device)
        behind.bridge.follow_specs()
        return behind.bridge

    @property
    def reason(self) -> Reason:
        return _behind[self].reason

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.bridge.cross_step(tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        return self.bridge.cross_reset(tensordict, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = is_users(self.stock_class) and not _upstream.wraps_a_library(self.stock_class)
        if is_own and isinstance(value, Tensor | torch.nn.Module) and is_mps(_device_of(value)):
            setattr(take_face_off(self), name, value)
            self.to("mps")  # As a stock env, since its own code will compute with that.
        else:
            setattr(self.host, name, _down(value) if isinstance(value, TensorSpec | EnvBase) else value)
            _ = self.host

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        behind = _behind[self]
        return with_face, (self.host, behind.device, behind.base_env, behind.reason)

    def __del__(self) -> None:
        """The host may still be in use, and closes itself."""


class _Beneath:
    """Comes after the user's class and before TorchRL's, so that the user's calls to `super()` arrive here."""

    bridge: Bridge
    library_class: Any

    @property
    def device(self) -> torch.device:
        return _behind[self].device

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return self.bridge.draw(self.library_class.rand_action, tensordict)

    def rollout(self: Any, *args: Any, **kwargs: Any) -> TensorDictBase:
        twins_of(self.bridge).add_copies_in(args[1] if len(args) > 1 else kwargs.get("policy"), self.bridge)
        self.bridge.follow_action_spec()
        return self.library_class.rollout(self, *args, **kwargs)

    def step_and_maybe_reset(self: Any, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        with self.bridge.undisturbed(tensordict) as placed:
            return _upstream.step_and_maybe_reset(self, placed)

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        device = next((each for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device)), None)
        if device is None:
            self.library_class.to(self.host, *args, **kwargs)
        elif resolve_device(device) != self.device:
            self.library_class.to(take_face_off(self), *args, **kwargs)
        return self

    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        """A module that holds this env is being changed. If it moves to the device, the env is there already."""
        return self if fn(torch.empty(0)).is_mps else self.library_class._apply(self, fn, recurse)

    def __getattr__(self, name: str) -> Any:
        behind = _behind[self]
        is_the_hosts = name.startswith("__") or any(name in vars(self)[table] for table in _upstream.MODULE_TABLES)
        if behind.base_env is not None and (name == "base_env" or not is_the_hosts):
            return getattr(behind.base_env, name) if name != "base_env" else behind.base_env
        return getattr(behind.host, name)


def with_face(
    host: EnvBase, device: torch.device, base_env: EnvBase | None = None, reason: Reason = Reason.MOVED
) -> Any:
    """`host` as an env on `device`. `base_env` is the face that the program has wrapped, if it has."""
    if device == CPU:
        return host
    face = object.__new__(_face_class(host.__class__))
    object.__setattr__(face, "__dict__", vars(host))
    _behind[face] = _Behind(host, device, reason, base_env)
    log.note("env", host, reason)
    return face


def give_face(env: Any, device: torch.device, reason: Reason) -> None:
    """Make `env` itself a face, and each env that it wraps, since `to` works in place."""
    if isinstance(env, Face):
        return
    host = _behind[env].host if env in _behind else object.__new__(type(env))
    object.__setattr__(host, "__dict__", vars(env))
    for name, value in vars(env).items():
        if isinstance(value, MethodType) and value.__self__ is env and not is_users(value):
            # `_behind` holds the host for as long as the face lives, so a reference back would keep both for ever.
            vars(env)[name] = MethodType(value.__func__, host)
    base = env.base_env if isinstance(env, TransformedEnv) else None
    if base is not None:
        give_face(base, device, reason)
        _wrap(host, base.host)
    _behind[env] = _Behind(host, device, reason, base)
    object.__setattr__(env, "__class__", _face_class(env.__class__))
    log.note("env", host, reason)


def take_face_off(face: Any) -> Any:
    """Make `face` itself the plain env that its host is. An env that it wraps keeps its own face."""
    _, behind = face.host, _behind[face]  # The entry stays, since the host would close the env as it went.
    object.__setattr__(face, "__class__", face.stock_class)
    if isinstance(face, TransformedEnv):
        _wrap(face, face.base_env if behind.base_env is None else behind.base_env)
    behind.bridge = None
    return face


def _wrap(env: Any, base_env: EnvBase) -> None:
    env.base_env = base_env
    _upstream.set_holder(env.transform, env)
    env.empty_cache()


@functools.cache
def _face_class(cls: type) -> Any:
    face_class = mixed(cls, Face, _beneath(next(each for each in cls.__mro__ if _is_torchrls(each))))
    for name in own_entrances(cls):  # They were written for the CPU, perhaps with float64.
        setattr(face_class, name, functools.partialmethod(_narrowing_call, name))
    return face_class


def _narrowing_call(face: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return narrowing(getattr(super(Face, face), name), *args, **kwargs)


@functools.cache
def _beneath(library: type) -> type:
    """`_Beneath` for one of TorchRL's classes, with the rest of its public methods and properties."""
    members = {name: each for cls in library.__mro__[::-1] if _is_torchrls(cls) for name, each in vars(cls).items()}
    passed: dict[str, Any] = {name: _of_the_bridge(name) for name in _ANSWERED_BY_THE_BRIDGE}
    for name, member in members.items():
        is_public = not name.startswith("_") or name in ("__getitem__", "__setitem__")
        if not is_public or name in passed or name in _RUN_ON_THE_FACE or name in vars(_Beneath):
            continue
        if member is vars(EnvBase)["set_seed"]:  # It calls the user's `_set_seed`, or a wrapper's, which resets.
            continue
        if isinstance(member, property):
            is_spec = name == "specs" or name.removesuffix("_unbatched").endswith("_spec")
            passed[name] = _property(library, name, of_the_bridge=is_spec and hasattr(EnvBase, name))
        elif isinstance(member, FunctionType):
            passed[name] = _passed_to_the_host(library, name)
    return type(library.__name__, (_Beneath, library), passed | {"library_class": library, "__module__": __name__})


def _is_torchrls(cls: type) -> bool:
    return issubclass(cls, EnvBase) and cls.__module__.startswith("torchrl.") and not is_users(cls)


def _of_the_bridge(name: str) -> Any:
    return lambda face, *args, **kwargs: getattr(face.bridge, name)(*args, **kwargs)


def _property(library: type, name: str, of_the_bridge: bool) -> property:
    if of_the_bridge:
        return property(lambda face: getattr(face.bridge, name))
    return property(lambda face: getattr(library, name).__get__(_behind[face].host))


def _passed_to_the_host(library: type, name: str) -> Any:
    @functools.wraps(getattr(library, name))
    def method(face: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: _down(value) for key, value in kwargs.items()}
        result = getattr(library, name)(face.host, *map(_down, args), **kwargs)
        if result is face.host:
            return face
        if isinstance(result, EnvBase) and not isinstance(result, Face):
            wraps_it = isinstance(result, TransformedEnv) and result.base_env is face.host
            return with_face(result, face.device, face if wraps_it else None, face.reason)
        return sent(result, face.device) if isinstance(result, Tensor) or is_tensor_collection(result) else result

    return method


def _down(value: Any) -> Any:
    return value.to(CPU) if isinstance(value, TensorSpec) else brought_down(host_of(value))


def _device_of(value: Tensor | torch.nn.Module) -> torch.device | None:
    return accelerator_of(value if isinstance(value, Tensor) else list(value.parameters()))
