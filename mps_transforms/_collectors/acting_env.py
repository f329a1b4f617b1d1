"""The user's env as the actor sees it: the same simulator and transform objects, with another cast."""

from __future__ import annotations

import weakref
from typing import Any, Self

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.envs import EnvBase, Transform, TransformedEnv

from .. import _upstream
from .._envs.adoption import as_transforms, move_state_to
from .._envs.mps_ready import mps_ready
from .._envs.pipeline import Pipeline
from .._envs.ready_env import ReadyEnv
from .._envs.simulator import calls_public_step, computes_on_cpu_but_reports_device
from .._envs.state import load_state, state_of
from .._simulators.gymnasium_envs import count_from_zero
from .._transfer.action_specs import link_action_specs
from .._transfer.devices import CPU, DeviceLike, is_on_device
from .._transfer.layers import unwrap
from .._transfer.simulator_side import data_device_of
from .._transforms.casts import DeviceCast, cast_to

_open: weakref.WeakSet[ActingEnv] = weakref.WeakSet()


def usable_env(env: Any, device: DeviceLike | None) -> TransformedEnv:
    """`env` itself if a collector can share its transforms as they are, and else `mps_ready(env)`."""
    if type(env) is TransformedEnv:
        simulator, transforms = unwrap(env)
        elsewhere = any(isinstance(t, DeviceCast | envs.DeviceCastTransform) for t in transforms)
        uncalibrated = any(isinstance(t, envs.ObservationNorm) and not t.initialized for t in transforms)
        in_order = (
            not (elsewhere or uncalibrated or computes_on_cpu_but_reports_device(simulator))
            and data_device_of(env) == CPU
        )
        if in_order and not any(map(is_on_device, env.transform.parameters())):
            count_from_zero(simulator)
            return env
    return env if isinstance(env, ReadyEnv) else mps_ready(env, device=device)


def split_at_cast(env: EnvBase) -> tuple[list[Transform], list[Transform]]:
    """The transforms of `env` before its cast, and those after it."""
    transforms = unwrap(env)[1]
    index = transforms.index(env.transform.cast) if isinstance(env, ReadyEnv) and transforms else len(transforms)
    return transforms[:index], transforms[index + 1 :]


class ActingEnv(ReadyEnv):
    """Steps `owner`'s simulator and transforms for an actor on `device` that reads `keys`, or everything.

    So statistics are shared and nothing is copied. What a collector adds, such as a step limit, is added here only.
    `owner` keeps working between batches.
    """

    base_env: EnvBase

    def __init__(self, owner: TransformedEnv, device: torch.device = CPU, keys: list[NestedKey] | None = None) -> None:
        simulator, after = unwrap(owner)[0], split_at_cast(owner)[1]
        if after and device == CPU:
            raise ValueError(
                f"{type(after[0]).__name__} runs on the device, after the cast, so the actor must be there too. "
                "Pass act_on='device' and use no workers, or keep that transform on the CPU."
            )
        super().__init__(simulator, Pipeline())
        self.__dict__.update(owner=owner, _side=(device, None if after else keys), _borrowed=None, _holders=[])
        self.__dict__["_own"] = [self._cast_for(simulator)]
        self._follow_owner()
        _open.add(self)

    def _cast_for(self, simulator: EnvBase) -> DeviceCast:
        device, keys = self._side
        if device == CPU:  # A keyed cast leaves the data without a device, which spares the collector a `to` a step.
            keys = [] if data_device_of(simulator) == CPU else None
        return cast_to(device, keys)

    def borrow(self) -> None:
        """Until `give_back`, the owner's transforms see this env's specs, as action masks and counters need to."""
        self.give_back()
        self._follow_owner()
        link_action_specs(self.owner)
        self._holders.extend([(transform, _upstream.holder(transform)) for transform in self._borrowed])
        for transform in self._borrowed:
            _upstream.set_holder(transform, self.transform)

    def give_back(self) -> None:
        """Undo `borrow`, or as much of it as took place."""
        for transform, holder in self._holders:
            _upstream.set_holder(transform, holder)
        self._holders.clear()

    def _follow_owner(self) -> None:
        before, after = split_at_cast(self.owner)
        self.transform.enters_publicly = calls_public_step(self.owner)
        if (simulator := unwrap(self.owner)[0]) is not self.base_env:  # The owner has gained or lost steps of its own.
            self._own[-1], self.base_env = self._cast_for(simulator), simulator
            self.__dict__.update(base_env=simulator, _borrowed=None)
        if self._borrowed != before + after:
            self.transform.hold([*before, *self._own, *after], self._own)
            self.__dict__["_borrowed"] = before + after

    def insert_transform(self, index: int, transform: Any) -> Self:
        return self.append_transform(transform)

    def append_transform(self, transform: Any) -> Self:
        for added in as_transforms([transform]):
            move_state_to(added, data_device_of(self.base_env))
            self._own.insert(-1, added)
        self.__dict__["_borrowed"] = None
        self._follow_owner()
        return self

    def state_dict(self, **kwargs: Any) -> dict[str, Any]:
        return state_of(self.owner, **kwargs)

    def load_state_dict(self, state_dict: Any, **kwargs: Any) -> None:
        load_state(self.owner, state_dict, **kwargs)
        self.empty_cache()

    def __getstate__(self) -> dict[str, Any]:
        """Less TorchRL's weak reference to the collector, which can't be pickled."""
        return {name: None if type(value) is weakref.ref else value for name, value in super().__getstate__().items()}

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Leave the simulator open: TorchRL calls this after the last batch, and when a collector is replaced."""

    def release(self, close: bool) -> None:
        """Stop using the simulator and, if asked, close it unless another collector is using it."""
        _open.discard(self)
        if close and not self.is_closed and not any(other.base_env is self.base_env for other in _open):
            self.owner.close(raise_if_closed=False)
