"""The parent's env as workers get it: a function that builds it again, and what has changed in it since."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable
from typing import Any

from torchrl import envs
from torchrl.envs import EnvBase, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._acting.acting_env import ActingEnv, split_at_cast
from .._acting.shipping import dumps
from .._builder.adoption import duplicate
from .._builder.mps_ready import mps_ready
from .._builder.simulator import batch_recipe, make_env, unwrap
from .._builder.state import learnt_states
from .._transfer.devices import CPU


class FollowedEnv:
    """The statistics and the settings of the transforms that `env` has now."""

    def __init__(self, env: ActingEnv) -> None:
        self.env = env
        self._transforms = self._warned_of = split_at_cast(env.owner)[0]
        self._at_start = _settings(self._transforms)
        self._changed: dict[tuple[int, type, str], Any] = {}

    def changes(self) -> tuple[bytes, dict[tuple[int, type, str], Any]]:
        """The statistics, and each setting that has been changed. It warns of another stack, which workers miss."""
        if (now := split_at_cast(self.env.owner)[0]) != self._warned_of:
            self._warned_of = now
            warnings.warn(
                "Workers have built their envs, so they miss the change to the env's list of transforms. "
                "Make a new collector.",
                stacklevel=2,
            )
        for name, value in _settings(self._transforms).items():
            if name in self._changed or self._at_start.get(name, value) != value:
                self._changed[name] = value
        return dumps(list(learnt_states(self._transforms).values()), "env's state"), dict(self._changed)


def warn_of_running_statistics(env: EnvBase) -> None:
    """Tell the caller of `make_collector` of statistics that workers would update apart."""
    for transform in split_at_cast(env)[0]:
        if isinstance(transform, envs.VecNormV2 | envs.VecNorm) and not transform.frozen:
            warnings.warn(
                f"{type(transform).__name__} keeps updating in each worker, and nothing flows back, so the "
                "parent's statistics will differ. Freeze it, or use normalize=True.",
                stacklevel=4,
            )


def pickled_env(env: EnvBase, function: Callable[[], Any] | None) -> bytes:
    """A pickled function that builds `env` again: the user's own if there is one."""
    if function is not None:
        return dumps(function, "env function")
    simulator, _ = unwrap(env)
    try:
        source = batch_recipe(simulator) if isinstance(simulator, BatchedEnvBase) else simulator
        make_simulator = dumps(source, "simulator")
    except ValueError:
        if (source := getattr(env.transform, "source", None)) is None:
            raise
        make_simulator = dumps(source, "env function")
    transforms = [duplicate(transform) for transform in split_at_cast(env)[0]]

    def build() -> EnvBase:
        _upstream.renew_counters(transforms)
        return mps_ready(unwrap(make_env(pickle.loads(make_simulator)))[0], *transforms, device=CPU)

    return dumps(build, "env's stack")


def _settings(transforms: list[Transform]) -> dict[tuple[int, type, str], Any]:
    """The public numbers, flags and names of `transforms`, such as a step limit."""
    return {
        (index, type(transform), name): value
        for index, transform in enumerate(transforms)
        for name, value in vars(transform).items()
        if not name.startswith("_") and isinstance(value, bool | int | float | str | None)
    }
