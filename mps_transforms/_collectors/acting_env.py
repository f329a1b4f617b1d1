"""`ActingEnv`: the env that a collector steps. It shares the simulator and the transform objects of the user's env.

The *simulator* is the env beneath all transforms. An env from `mps_ready`, a `ReadyEnv`, has a *cast* among its
transforms, which converts float64 to float32 and moves the data to the GPU. A collector's policy, the *actor*, usually
runs on the CPU instead. So an `ActingEnv` has a cast of its own, to the actor's device, in the place of the user's.
"""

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
from .._envs.state import env_state_dict, load_state
from .._simulators.gymnasium_envs import shift_discrete_spaces
from .._transfer.action_specs import link_action_specs
from .._transfer.devices import CPU, DeviceLike, is_on_device
from .._transfer.layers import unwrap
from .._transfer.simulator_side import data_device_of
from .._transforms.casts import DeviceCast, cast_to

_in_use: weakref.WeakSet[ActingEnv] = weakref.WeakSet()
"""The envs of all collectors that haven't been shut down. Several may share one simulator."""


class ActingEnv(ReadyEnv):
    """Steps the simulator and the transforms of `user_env`, which keeps working between batches.

    Nothing is copied, so the two envs share their statistics. A transform that a collector appends, such as a step
    limit, goes into this env only.

    Args:
        user_env: A result of `shareable_env`.
        device: The actor's device.
        keys: The keys that the actor reads, which are then the only ones to go to the GPU. `None` means all.
    """

    base_env: EnvBase
    _shared_transforms: Any

    def __init__(
        self, user_env: TransformedEnv, device: torch.device = CPU, keys: list[NestedKey] | None = None
    ) -> None:
        simulator, _ = unwrap(user_env)
        _, after_cast = split_at_cast(user_env)
        if after_cast and device == CPU:
            raise ValueError(
                f"{type(after_cast[0]).__name__} runs on the device, after the cast, so the actor must be there too. "
                "Pass act_on='device' and use no workers, or keep that transform on the CPU."
            )
        super().__init__(simulator, Pipeline())
        # Writing to `__dict__` keeps `nn.Module` from registering `user_env` as a submodule.
        self.__dict__.update(
            user_env=user_env,
            actor_device=device,
            _moved_keys=None if after_cast else keys,  # A transform after the cast may read any key.
            _shared_transforms=None,  # The user's transforms in `self.transform`. `None` forces a rebuild.
            _original_containers=[],  # Each attached transform, with the `Compose` or env that it came from.
        )
        self.__dict__["_own_transforms"] = [self._make_cast(simulator)]  # The cast is always the last.
        self._sync_with_user_env()
        _in_use.add(self)

    def _make_cast(self, simulator: EnvBase) -> DeviceCast:
        if self.actor_device != CPU:
            return cast_to(self.actor_device, self._moved_keys)
        if data_device_of(simulator) == CPU:
            # Nothing needs to move. A cast of no keys only converts dtypes, and leaves the tensordict's device unset,
            # which spares TorchRL's collector a call of `to` at each step.
            return cast_to(CPU, keys=[])
        return cast_to(CPU, keys=None)

    def _sync_with_user_env(self) -> None:
        """Rebuild this env's transforms if the user has added, removed or replaced any of theirs."""
        before_cast, after_cast = split_at_cast(self.user_env)
        # If the user's env calls an overridden `step` or `reset` of its simulator, this env must call it too.
        self.transform.enters_publicly = calls_public_step(self.user_env)
        # `unwrap` splits an env into its simulator and transforms, but treats a wrapper with an overridden `step` as
        # the simulator. So the simulator changes when the user patches such a method on their env, or removes a patch.
        simulator, _ = unwrap(self.user_env)
        if simulator is not self.base_env:
            self._shared_transforms = None
            self._own_transforms[-1] = self._make_cast(simulator)
            self.base_env = simulator  # This registers the submodule.
            self.__dict__["base_env"] = simulator  # This makes it quick to read, without `nn.Module.__getattr__`.
        if self._shared_transforms != before_cast + after_cast:
            # The `Compose` gets all these transforms, but becomes the container of those in `own` only.
            self.transform.set_transforms([*before_cast, *self._own_transforms, *after_cast], own=self._own_transforms)
            self._shared_transforms = before_cast + after_cast

    def attach_transforms(self) -> None:
        """Make this env the container of the user's transforms, until `detach_transforms`.

        Action masks and step counters read their container's specs, and those must be on the actor's device.
        """
        self.detach_transforms()
        self._sync_with_user_env()
        link_action_specs(self.user_env)  # A mask that this env writes then reaches the user's action specs too.
        self._original_containers.extend(
            [(transform, _upstream.direct_container(transform)) for transform in self._shared_transforms]
        )
        for transform in self._shared_transforms:
            _upstream.set_direct_container(transform, self.transform)

    def detach_transforms(self) -> None:
        """Undo `attach_transforms`, even if Ctrl-C has interrupted it."""
        for transform, container in self._original_containers:
            _upstream.set_direct_container(transform, container)
        self._original_containers.clear()

    def append_transform(self, transform: Any) -> Self:
        """Add `transform` just before the cast, where it runs on the simulator's device."""
        for added in as_transforms([transform]):
            move_state_to(added, data_device_of(self.base_env))
            self._own_transforms.insert(-1, added)
        self._shared_transforms = None
        self._sync_with_user_env()
        return self

    def insert_transform(self, index: int, transform: Any) -> Self:
        """Ignore `index`: the user's transforms stay together, so a collector's can only come after them."""
        return self.append_transform(transform)

    def state_dict(self, **kwargs: Any) -> dict[str, Any]:
        return env_state_dict(self.user_env, **kwargs)

    def load_state_dict(self, state_dict: Any, **kwargs: Any) -> None:
        load_state(self.user_env, state_dict, **kwargs)
        self.empty_cache()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out TorchRL's weak reference to the collector, which can't be pickled."""
        return {name: None if type(value) is weakref.ref else value for name, value in super().__getstate__().items()}

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Leave the simulator open: TorchRL calls this after the last batch, and when a collector is replaced."""

    def release(self, close: bool) -> None:
        """Stop using the simulator. With `close`, also close it, unless another collector is using it."""
        _in_use.discard(self)
        if close and not self.is_closed and not any(other.base_env is self.base_env for other in _in_use):
            self.user_env.close(raise_if_closed=False)


def shareable_env(env: Any, device: DeviceLike | None) -> TransformedEnv:
    """Return `env` itself if an `ActingEnv` can share its transforms as they are, and otherwise `mps_ready(env)`."""
    if isinstance(env, ReadyEnv):
        return env
    if type(env) is TransformedEnv and _is_calibrated_and_on_cpu(env):
        simulator, _ = unwrap(env)
        shift_discrete_spaces(simulator)  # TorchRL misreads a discrete space that doesn't start at 0. This corrects it.
        return env
    return mps_ready(env, device=device)


def _is_calibrated_and_on_cpu(env: TransformedEnv) -> bool:
    """Tell whether no part of `env` involves the GPU, and each of its normalisers has statistics."""
    simulator, transforms = unwrap(env)
    if any(isinstance(transform, DeviceCast | envs.DeviceCastTransform) for transform in transforms):
        return False
    if any(isinstance(transform, envs.ObservationNorm) and not transform.initialized for transform in transforms):
        return False
    if computes_on_cpu_but_reports_device(simulator) or data_device_of(env) != CPU:
        return False
    return not any(is_on_device(parameter) for parameter in env.transform.parameters())


def split_at_cast(env: EnvBase) -> tuple[list[Transform], list[Transform]]:
    """Return the transforms of `env` before its cast, and those after it. With no cast, all count as before."""
    _, transforms = unwrap(env)
    if not (isinstance(env, ReadyEnv) and transforms):
        return list(transforms), []
    index = transforms.index(env.transform.cast)
    return transforms[:index], transforms[index + 1 :]
