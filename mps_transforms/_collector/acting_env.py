"""The user's env as the actor sees it: the same simulator and transform objects, with another cast."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

from torchrl import envs
from torchrl.envs import EnvBase, Transform, TransformedEnv

from .. import _upstream
from .._builder.adoption import as_transforms, place
from .._builder.mps_ready import mps_ready
from .._builder.ready_env import ReadyEnv
from .._builder.simulator import is_misplaced, unwrap
from .._builder.state import load_state, state_of
from .._transfer.devices import CPU, DeviceLike, is_on_device
from .._transforms.casts import KeyedDeviceCast, SafeDeviceCast
from .._transforms.crossing import DeviceCast
from .._transforms.simulator_side import home_of

_open: weakref.WeakSet[ActingEnv] = weakref.WeakSet()


def usable_env(env: Any, device: DeviceLike | None) -> TransformedEnv:
    """`env` itself if a collector can share its transforms as they are, and else `mps_ready(env)`."""
    if type(env) is TransformedEnv:
        simulator, transforms = unwrap(env)
        elsewhere = any(isinstance(t, DeviceCast | envs.DeviceCastTransform) for t in transforms)
        uncalibrated = any(isinstance(t, envs.ObservationNorm) and not t.initialized for t in transforms)
        in_order = not (elsewhere or uncalibrated or is_misplaced(simulator)) and home_of(env) == CPU
        if in_order and not any(map(is_on_device, env.transform.parameters())):
            return env
    return env if isinstance(env, ReadyEnv) else mps_ready(env, device=device)


def split_at_cast(env: EnvBase) -> tuple[list[Transform], list[Transform]]:
    """The transforms of `env` before its cast, and those after it."""
    transforms = unwrap(env)[1]
    index = transforms.index(env._cast) if isinstance(env, ReadyEnv) else len(transforms)
    return transforms[:index], transforms[index + 1 :]


class ActingEnv(ReadyEnv):
    """Steps `owner`'s simulator and transforms, so statistics are shared and nothing is copied.

    What a collector adds, such as a step limit, is added here only. `owner` keeps working between batches.
    """

    def __init__(self, owner: TransformedEnv, cast: DeviceCast) -> None:
        super().__init__(unwrap(owner)[0])
        self.__dict__.update(owner=owner, _acting_cast=cast, _extra=[], _borrowed=None, _lent=False)
        self._follow_owner()
        _open.add(self)

    @classmethod
    def on_host(cls, owner: TransformedEnv) -> Self:
        """`owner` for an actor on the CPU."""
        for transform in split_at_cast(owner)[1]:
            raise ValueError(
                f"{type(transform).__name__} runs on the device, after the cast, so the actor must be there too. "
                "Pass act_on='device' and use no workers, or keep that transform on the CPU."
            )
        # A keyed cast leaves the data without a device, which spares the collector a `to` at every step.
        return cls(owner, KeyedDeviceCast(CPU, []) if home_of(unwrap(owner)[0]) == CPU else SafeDeviceCast(CPU))

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Within the block, the owner's transforms see this env's specs, as action masks and counters need to."""
        if self._lent:
            yield
            return
        self._follow_owner()
        holders = [(transform, _upstream.holder(transform)) for transform in self._borrowed]
        self.__dict__["_lent"] = True
        try:
            for transform, _ in holders:
                _upstream.set_holder(transform, self.transform)
            yield
        finally:
            self.__dict__["_lent"] = False
            for transform, holder in holders:
                _upstream.set_holder(transform, holder)

    def _follow_owner(self, force: bool = False) -> None:
        before, after = split_at_cast(self.owner)
        if force or self._borrowed != before + after:
            self.__dict__["_borrowed"] = before + after
            own = [*self._extra, self._acting_cast]
            self._hold([*before, *own, *after], own)

    def insert_transform(self, index: int, transform: Any) -> Self:
        for added in as_transforms([transform]):
            place(added, home_of(self.base_env))
            self._extra.append(added)
        self._follow_owner(force=True)
        return self

    def state_dict(self, **kwargs: Any) -> dict[str, Any]:
        return state_of(self.owner.transform, **kwargs)

    def load_state_dict(self, state_dict: Any, **kwargs: Any) -> None:
        load_state(self.owner.transform, state_dict, **kwargs)
        self.empty_cache()

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Leave the simulator open: TorchRL calls this after the last batch, and when a collector is replaced."""

    def release(self, close: bool) -> None:
        """Stop using the simulator and, if asked, close it unless another collector is using it."""
        _open.discard(self)
        if close and not self.is_closed and not any(other.base_env is self.base_env for other in _open):
            self.owner.close(raise_if_closed=False)
