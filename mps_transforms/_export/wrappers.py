"""Gymnasium's wrappers lie below the env that an export sees. One that normalises is refused, and others are named."""

from __future__ import annotations

import contextlib
import logging

from torchrl.envs import EnvBase, GymWrapper

from .. import _upstream
from .._simulators.batch_env import BatchEnv
from .._simulators.gymnasium_envs import is_env
from .._simulators.mapping import innermost
from .._simulators.wrapper_names import Wrapper, wrappers_of


def check_wrappers(simulator: EnvBase) -> None:
    """Refuse Gymnasium's `NormalizeObservation` under `simulator`, and log the wrappers that the user must apply."""
    wrappers = _wrappers_under(innermost(simulator))
    for wrapper in wrappers:
        if wrapper.normalises_observations:
            raise ValueError(
                f"Gymnasium's NormalizeObservation can't be exported: this {wrapper.name} lies below the env's "
                "transforms, so the program would lack its statistics. Build the env without it, and pass "
                "ObservationNorm(rms.mean, (rms.var + 1e-8) ** 0.5, ['observation'], standard_normal=True) to "
                "mps_ready, where rms is the wrapper's obs_rms. For a new training, use normalize=True."
            )
    if wrappers:
        names = ", ".join(dict.fromkeys(wrapper.name for wrapper in wrappers))
        logging.getLogger("mps_transforms").warning(
            "These Gymnasium wrappers are not in the exported program: %s. If one changes observations or actions, "
            "apply it where the program runs.",
            names,
        )


def _wrappers_under(simulator: EnvBase) -> list[Wrapper]:
    if isinstance(simulator, BatchEnv):
        return _upstream.wrapped(simulator).wrappers
    if not (isinstance(simulator, GymWrapper) and is_env(_upstream.wrapped(simulator))):
        return []

    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    env = _upstream.wrapped(simulator)
    wrappers = wrappers_of(env)
    if isinstance(env.unwrapped, SyncVectorEnv):
        for member in env.unwrapped.envs:
            wrappers += wrappers_of(member)
    elif isinstance(env.unwrapped, AsyncVectorEnv):  # Its members are in other processes, so look at a new one.
        with contextlib.closing(env.unwrapped.env_fns[0]()) as member:
            wrappers += wrappers_of(member)
    return wrappers
