"""Turning a Gymnasium env, a vector env, an id or a *pool* into a TorchRL env, for `mps_ready` and the collectors.

A pool is a vector env from the EnvPool library, which steps its sub-envs on C++ threads. TorchRL misreads some
Gymnasium spaces, so an env may first get wrappers that correct them. Programs with other envs shouldn't have to
load Gymnasium, so this module imports it, and the sibling modules that need it, only inside functions.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torchrl.envs import EnvBase, GymEnv, GymWrapper, set_gym_backend

from .. import _upstream

keeps_stock_spaces = contextvars.ContextVar("keeps_stock_spaces", default=False)
"""While this is true, `shift_discrete_spaces` leaves an env alone.

It is set while `mps_transforms.install()` takes over a collector of a program written for plain TorchRL. Such a program
may already compensate for how TorchRL reads a space, so a correction would change its results.
"""


def is_env(source: object) -> bool:
    """Whether `source` is a Gymnasium env or vector env, or an EnvPool pool."""
    if _is_pool(source):
        return True
    gymnasium = sys.modules.get("gymnasium")  # If it has never been imported, there can be no Gymnasium env.
    return gymnasium is not None and isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv)


def is_single_env(source: object) -> bool:
    """Whether `source` is one Gymnasium env, and neither a vector env nor a pool."""
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium is not None and isinstance(source, gymnasium.Env) and not _is_pool(source.unwrapped)


def from_id(name: str) -> EnvBase:
    """Make a TorchRL env of the Gymnasium env that is registered as `name`."""
    import gymnasium

    from .spaces import readable_by_torchrl, refuse_misread_observations

    try:
        with set_gym_backend("gymnasium"), _explaining_unsupported_spaces(name):
            env = GymEnv(name)
    except TypeError:
        # `GymEnv` passes `frameskip` to the env, and retries without it only if the error has the usual wording.
        return wrap(gymnasium.make(name, disable_env_checker=True))
    except (gymnasium.error.Error, ImportError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"Can't make the env {name!r}: {cause} gymnasium.pprint_registry() lists the ids, such as 'Pendulum-v1'."
        ) from error
    gymnasium_env = _upstream.wrapped(env)
    refuse_misread_observations(gymnasium_env)
    needs_wrappers = readable_by_torchrl(gymnasium_env) is not gymnasium_env
    return wrap(gymnasium_env) if needs_wrappers else env


def wrap(env: Any) -> EnvBase:
    """Wrap a Gymnasium env, a vector env or a pool as a TorchRL env."""
    import gymnasium

    from . import spaces

    name = type(getattr(env, "unwrapped", env)).__name__
    if _is_pool(env) or isinstance(env, gymnasium.vector.VectorEnv):
        env = spaces.counted_from_zero(_prepare_vector_env(env))
    elif _is_pool(env.unwrapped):
        raise ValueError(f"{type(env).__name__} wraps one env, and a pool has several. Use gymnasium.wrappers.vector.")
    else:
        env = spaces.readable_by_torchrl(env)
    spaces.refuse_misread_observations(env)
    with _explaining_unsupported_spaces(name):
        return GymWrapper(env)


def shift_discrete_spaces(simulator: EnvBase) -> None:
    """Correct the discrete spaces of a `GymWrapper` that the user has made, by wrapping the Gymnasium env inside it.

    TorchRL assumes that every discrete space starts at 0, so a space with another `start` is shifted.
    """
    if not isinstance(simulator, GymWrapper) or keeps_stock_spaces.get():
        return
    gymnasium_env = _upstream.wrapped(simulator)
    if is_env(gymnasium_env):
        from .spaces import counted_from_zero

        simulator._env = counted_from_zero(gymnasium_env)  # The specs stay valid, since they already start at 0.


def extra_cores_used_by(env: Any) -> int:
    """Count the processes or threads that step the Gymnasium env `env`, less one for the caller's own core."""
    from .batch import SimulatorBatch

    if isinstance(env, SimulatorBatch):
        return env.processes - 1
    pool = vars(env.unwrapped).get("pool")  # The `Pool` adapter keeps the EnvPool object here.
    if pool is None or not _is_pool(pool):
        return 0
    threads = pool.config["num_threads"] or pool.num_envs  # The default, 0, means a thread for each sub-env.
    return threads - 1


def _prepare_vector_env(env: Any) -> Any:
    """Wrap a vector env or a pool, so that TorchRL can read its observations and reset its sub-envs one by one."""
    from gymnasium.wrappers.vector import FlattenObservation

    from .spaces import is_mixed_tuple
    from .vector_envs import Pool, ResetOnRequest, layers_of

    *wrappers, innermost = layers_of(env)
    if _is_pool(innermost):  # The adapter goes directly around the pool, beneath any of the user's wrappers.
        if wrappers:
            wrappers[-1].env = Pool(innermost)
        else:
            env = Pool(env)
    if is_mixed_tuple(env.single_observation_space):
        env = FlattenObservation(env)
    return ResetOnRequest(env)


def _is_pool(source: object) -> bool:
    envpool = sys.modules.get("envpool.python.envpool")
    return envpool is not None and isinstance(source, envpool.EnvPoolMixin)


@contextlib.contextmanager
def _explaining_unsupported_spaces(name: str) -> Iterator[None]:
    """Replace the bare `KeyError` that TorchRL raises for an unknown space or dtype with an error about env `name`."""
    try:
        yield
    except KeyError as error:
        missing_key = error.args[0] if error.args else None
        if not (isinstance(missing_key, np.dtype) or "gym space" in str(missing_key)):
            raise
        raise ValueError(
            f"TorchRL can't read a space of {name}: {str(missing_key).rstrip('.')}. Convert that part or leave it out, "
            "for example with gymnasium.wrappers.DtypeObservation or FilterObservation."
        ) from error
