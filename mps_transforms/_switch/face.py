"""An env that a program has put on `mps`: all that the program built, on the CPU, behind a face on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, TransformedEnv

from .. import _upstream
from .._builder.pipeline import Pipeline
from .._builder.ready_env import ReadyEnv
from .._builder.simulator import StandIn
from .._transfer.devices import CPU, resolve_device
from .._transfer.mixing import mixed
from .._transfer.twins import twins_of
from .._transforms.casts import SafeDeviceCast
from .record import record

_OWN = frozenset({"__class__", "__reduce_ex__", "host", "bridge", "to", "append_transform", "insert_transform"})
_CROSSING = frozenset(
    {"step", "reset", "rollout", "rand_step", "rand_action", "all_actions", "step_and_maybe_reset", "maybe_reset"}
    | {"any_done", "step_mdp", "fake_tensordict", "check_env_specs", "specs", "_step", "_reset"}
    | {
        f"{whole}{part}_spec{batch}"
        for whole in ("", "full_")
        for part in ("input", "output", "observation", "action", "reward", "done", "state")
        for batch in ("", "_unbatched")
    }
)


class _Bridge(ReadyEnv):
    """`host` with a cast after it, and its own transforms left inside it."""

    def __init__(self, host: EnvBase, device: torch.device) -> None:
        super().__init__(host, Pipeline())
        cast = [SafeDeviceCast(device)]
        self.transform.enters_publicly = True
        self.transform.hold(cast, cast)

    def follow_specs(self) -> None:
        """Forget the specs if the host has made its own again, as it does when its transforms change."""
        specs = self.base_env.input_spec, self.base_env.output_spec
        if any(new is not old for new, old in zip(specs, vars(self).get("followed", (None, None)), strict=True)):
            self.empty_cache()
            self.__dict__["followed"] = specs

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Drawn on the CPU, so that a seed gives the actions, and leaves the generator, as in a program on the CPU."""
        twins_of(self).follow(on_device=False)
        crossing, host = self.transform.cast.crossing, self.base_env
        drawn = host.rand_action(None if tensordict is None else self.transform.inv(tensordict.exclude("next")))
        actions = crossing.to_device(drawn.select(*host.action_keys))
        return actions if tensordict is None else tensordict.update(actions)


class Face(StandIn):
    """Data and specs are on the device, and every other attribute is the host's, `transform` and `state_dict` too.

    A face is an instance of its host's class, so that the program and TorchRL treat it as they would that env.
    """

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        own = _own(self)
        if own["device"] == CPU:  # It has been moved back.
            pass
        elif name == "device" or (name == "base_env" and own["base_env"] is not None):
            return own[name]
        elif name in _CROSSING:
            return getattr(self.bridge, name)
        value = getattr(own["host"], name)
        return _keeping_the_face(self, value) if type(value) is MethodType else value

    @property
    def bridge(self) -> EnvBase:
        own = _own(self)
        if own["device"] == CPU:
            return own["host"]
        if own["bridge"] is None:
            own["bridge"] = _Bridge(own["host"], own["device"])
        own["bridge"].follow_specs()
        return own["bridge"]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            object.__setattr__(self, name, value)
        else:
            setattr(self.host, name, value.to(CPU) if name in _CROSSING and hasattr(value, "to") else value)
            _own(self)["bridge"] = None

    def __delattr__(self, name: str) -> None:
        delattr(self.host, name)

    def to(self, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Send the data to `device` from now on."""
        if not isinstance(device, str | torch.device):
            self.host.to(device, *args, **kwargs)
        elif (target := resolve_device(device)) != _own(self)["device"]:
            _own(self).update(device=target, bridge=None)
            if (base := _own(self)["base_env"]) is not None:
                base.to(target)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return with_face, (self.host, _own(self)["device"], _own(self)["base_env"])

    def __del__(self) -> None:
        """The host may still be in use, and closes itself."""


def with_face(host: EnvBase, device: torch.device, base_env: EnvBase | None = None) -> Any:
    """`host` as an env on `device`. `base_env` is the face that the program has wrapped, if it has."""
    return host if device == CPU else _fill(object.__new__(mixed(type(host), Face)), host, device, base_env)


def give_face(env: EnvBase, device: torch.device) -> None:
    """Make `env` itself a face, since `to` works in place. What it held goes to a new host."""
    host = object.__new__(type(env))
    _hand_over(vars(env), host)
    env.__class__ = mixed(type(env), Face)
    _fill(env, host, device, None)


def take_face_off(face: Any, env: TransformedEnv) -> None:
    """Make `face` itself the plain `env`, which is of no use afterwards."""
    _own(face).clear()
    face.__class__ = type(env)
    _hand_over(vars(env), face)


def _hand_over(attributes: dict[str, Any], env: EnvBase) -> None:
    vars(env).update(attributes)
    attributes.clear()
    if isinstance(env, TransformedEnv):
        _upstream.set_holder(env.transform, env)


def _fill(face: Any, host: EnvBase, device: torch.device, base_env: EnvBase | None) -> Any:
    record.note("env", host)
    _own(face).update(host=host, device=device, base_env=base_env, bridge=None)
    return face


def _own(face: Any) -> dict[str, Any]:
    return object.__getattribute__(face, "__dict__")


def _keeping_the_face(face: Any, method: MethodType) -> Callable[..., Any]:
    """Methods such as `eval` and `auto_register_info_dict` return an env, which must be on the device too."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if result is face.host:
            return face
        is_new_env = isinstance(result, EnvBase) and not isinstance(result, Face)
        return with_face(result, _own(face)["device"]) if is_new_env else result

    return call
