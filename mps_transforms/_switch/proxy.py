"""An env that the switch has taken over. The program holds its *face*, on the device; its *host* is on the CPU.

The two share their attributes. The face is of the host's class, so the user's own methods run on it, with data on the
device. Data crosses to the host at `_step` and `_reset`, and TorchRL's other methods are passed on to it.
"""

from __future__ import annotations

import functools
import operator
import weakref
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._diagnosis.reasons import Reason
from .._envs.pipeline import Pipeline
from .._envs.ready_env import ReadyEnv
from .._transfer.action_specs import synced_specs_of
from .._transfer.devices import CPU, is_mps, resolve_device
from .._transfer.layers import EnvProxy, cpu_env_of, layers, overridden_step_methods
from .._transfer.narrowing import narrowing
from .._transfer.trees import accelerator_of, downloaded, uploaded
from .._transfer.users_code import is_users, subclass_with
from .._transforms.casts import SafeDeviceCast
from .log import log

# The passage between a face and its host: the host with a cast after it.


_Leaves = dict[NestedKey, TensorSpec]


class Bridge(ReadyEnv):
    """Has the specs of `host` on `device`, and takes a step's or a reset's data there and back."""

    def __init__(self, host: EnvBase, device: torch.device) -> None:
        super().__init__(host, Pipeline())
        cast = [SafeDeviceCast(device)]
        self.transform.hold(cast, cast)
        self.__dict__.update(followed=(None, None), theirs={}, ours={})

    def follow_specs(self, leaves_too: bool = False) -> None:
        """Take the host's specs again if it has new ones. With `leaves_too`, pass edits on in both directions."""
        host = self.base_env
        if leaves_too and isinstance(host, TransformedEnv) and not _upstream.has_output_spec(host):
            return  # It has dropped its specs, and can't make new ones before its normalisers have statistics.
        if not _upstream.has_input_spec(simulator := layers(host)[-1]):
            _renew_specs(simulator)
        specs = host.input_spec, host.output_spec
        is_same = all(map(operator.is_, specs, self.followed))
        if is_same and leaves_too:
            self._pass_edits_down()
            is_same = not _edited(_leaves_of(host), self.theirs) and self.is_spec_locked == host.is_spec_locked
        if not is_same:
            self.empty_cache()
            self.set_spec_lock_(host.is_spec_locked)
            self.__dict__.update(followed=specs, theirs=_leaves_of(host), ours=_leaves_of(self))

    def _pass_edits_down(self) -> None:
        host, ours = self.base_env, _leaves_of(self)
        if edited := _edited(ours, self.ours):
            was_locked = host.is_spec_locked
            host.set_spec_lock_(False)
            for side, *key in edited:
                if (leaf := ours.get((side, *key))) is None:
                    del getattr(host, side)[tuple(key)]
                else:
                    getattr(host, side)[tuple(key)] = leaf.to(CPU)
            host.set_spec_lock_(was_locked)

    @torch.compiler.disable
    def cross_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The host's `_step`. One that the program has put on the object has run already, on the face."""
        host, given = self.base_env, self.transform.inv(tensordict)
        output = type(host)._step(host, given)
        return self.transform._step(given, host._complete_done(host.full_done_spec, output))

    @torch.compiler.disable
    def cross_reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        """The host's `_reset`, with all of the caller's keys."""
        host = self.base_env
        given = None if tensordict is None else self.transform._reset_env_preprocess(tensordict.copy())
        output = host._complete_done(host.full_done_spec, type(host)._reset(host, given, **kwargs))
        return self.transform._reset(output.empty() if given is None else given, output)

    def draw(self, rand_action: Any, tensordict: TensorDictBase | None) -> TensorDictBase:
        """A random action, drawn on the CPU, so that a seed gives the actions of a program that runs there."""
        synced_specs_of(self).sync(on_device=False)
        host = self.base_env
        drawn = rand_action(host, None if tensordict is None else self.transform.inv(tensordict.exclude("next")))
        actions = self.transform.cast.crossing.to_device(drawn.select(*host.action_keys))
        return actions if tensordict is None else tensordict.update(actions)


def _renew_specs(batch: Any) -> None:
    """A batch drops its specs as it closes. On the CPU it can't make them again, because it has locked their source."""
    if isinstance(batch, BatchedEnvBase) and not isinstance(batch.meta_data, list):
        batch.meta_data.specs = batch.meta_data.specs.clone()


def _leaves_of(env: EnvBase) -> _Leaves:
    """A lazy stack makes its leaves anew at each look, so it is left out."""

    def walk(spec: Any, path: tuple[str, ...]) -> _Leaves:
        if type(spec) is not Composite:
            return {} if spec is None or isinstance(spec, Composite) else {path: spec}
        return {key: leaf for name, part in spec.items() for key, leaf in walk(part, (*path, name)).items()}

    return walk(env.input_spec, ("input_spec",)) | walk(env.output_spec, ("output_spec",))


def _edited(now: _Leaves, before: _Leaves) -> list[NestedKey]:
    return [key for key in now | before if now.get(key) is not before.get(key)]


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

    cpu_env: EnvBase
    device: torch.device
    reason: Reason
    base_env: EnvBase | None  # The face that the program has wrapped, if it has.
    bridge: Bridge | None = None


_behind: weakref.WeakKeyDictionary[Any, _Behind] = weakref.WeakKeyDictionary()


class Face(EnvProxy):
    """Comes before the user's class, whose `_step` and `_reset` so run on the host."""

    stock_class: type
    device: torch.device
    to: Any

    @property
    def cpu_env(self) -> EnvBase:
        if (behind := _behind[self]).bridge is not None:
            behind.bridge.follow_specs(leaves_too=True)
        return behind.cpu_env

    @property
    def bridge(self) -> Bridge:
        if (behind := _behind[self]).bridge is None:
            behind.bridge = Bridge(behind.cpu_env, behind.device)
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
            setattr(self.cpu_env, name, _down(value) if isinstance(value, TensorSpec | EnvBase) else value)
            _ = self.cpu_env

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        behind = _behind[self]
        return with_face, (self.cpu_env, behind.device, behind.base_env, behind.reason)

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
        synced_specs_of(self.bridge).add_copies_in(args[1] if len(args) > 1 else kwargs.get("policy"), self.bridge)
        self.bridge.follow_action_spec()
        return self.library_class.rollout(self, *args, **kwargs)

    def step_and_maybe_reset(self: Any, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        with self.bridge.undisturbed(tensordict) as placed:
            return _upstream.step_and_maybe_reset(self, placed)

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        device = next((each for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device)), None)
        if device is None:
            self.library_class.to(self.cpu_env, *args, **kwargs)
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
        return getattr(behind.cpu_env, name)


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
    host = _behind[env].cpu_env if env in _behind else object.__new__(type(env))
    object.__setattr__(host, "__dict__", vars(env))
    for name, value in vars(env).items():
        if isinstance(value, MethodType) and value.__self__ is env and not is_users(value):
            # `_behind` holds the host for as long as the face lives, so a reference back would keep both for ever.
            vars(env)[name] = MethodType(value.__func__, host)
    base = env.base_env if isinstance(env, TransformedEnv) else None
    if base is not None:
        give_face(base, device, reason)
        _wrap(host, base.cpu_env)
    _behind[env] = _Behind(host, device, reason, base)
    object.__setattr__(env, "__class__", _face_class(env.__class__))
    log.note("env", host, reason)


def take_face_off(face: Any) -> Any:
    """Make `face` itself the plain env that its host is. An env that it wraps keeps its own face."""
    _, behind = face.cpu_env, _behind[face]  # The entry stays, since the host would close the env as it went.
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
    face_class = subclass_with(cls, Face, _beneath(next(each for each in cls.__mro__ if _is_torchrls(each))))
    for name in overridden_step_methods(cls):  # They were written for the CPU, perhaps with float64.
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
    return property(lambda face: getattr(library, name).__get__(_behind[face].cpu_env))


def _passed_to_the_host(library: type, name: str) -> Any:
    @functools.wraps(getattr(library, name))
    def method(face: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: _down(value) for key, value in kwargs.items()}
        result = getattr(library, name)(face.cpu_env, *map(_down, args), **kwargs)
        if result is face.cpu_env:
            return face
        if isinstance(result, EnvBase) and not isinstance(result, Face):
            wraps_it = isinstance(result, TransformedEnv) and result.base_env is face.cpu_env
            return with_face(result, face.device, face if wraps_it else None, face.reason)
        return uploaded(result, face.device) if isinstance(result, Tensor) or is_tensor_collection(result) else result

    return method


def _down(value: Any) -> Any:
    return value.to(CPU) if isinstance(value, TensorSpec) else downloaded(cpu_env_of(value))


def _device_of(value: Tensor | torch.nn.Module) -> torch.device | None:
    return accelerator_of(value if isinstance(value, Tensor) else list(value.parameters()))
