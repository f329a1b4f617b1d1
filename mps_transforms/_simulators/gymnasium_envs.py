"""Gymnasium's envs as TorchRL can read them. Gymnasium itself is imported only when one turns up."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torchrl.envs import EnvBase, GymEnv, GymWrapper, set_gym_backend

from .. import _upstream

as_in_torchrl = contextvars.ContextVar("as_in_torchrl", default=False)
"""Set while the switch makes a collector. Its program may have allowed for how TorchRL reads a space."""


def is_env(source: object) -> bool:
    """Whether `source` is a Gymnasium env or vector env, or an EnvPool pool."""
    gymnasium = sys.modules.get("gymnasium")
    return _is_pool(source) or (
        gymnasium is not None and isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv)
    )


def is_single_env(source: object) -> bool:
    """Whether `source` is one Gymnasium env, and neither a vector env nor a pool."""
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium is not None and isinstance(source, gymnasium.Env) and not _is_pool(source.unwrapped)


def from_id(name: str) -> EnvBase:
    """The env that is registered as `name`."""
    import gymnasium

    from .spaces import readable_by_torchrl, refuse_misread_observations

    try:
        with set_gym_backend("gymnasium"), _naming_spaces(name):
            env = GymEnv(name)
    except TypeError:  # TorchRL tries the argument `frameskip`, and knows only one way in which that is refused.
        return wrap(gymnasium.make(name, disable_env_checker=True))
    except (gymnasium.error.Error, ImportError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"Can't make the env {name!r}: {cause} gymnasium.pprint_registry() lists the ids, such as 'Pendulum-v1'."
        ) from error
    refuse_misread_observations(made := _upstream.wrapped(env))
    return env if readable_by_torchrl(made) is made else wrap(made)


def wrap(env: Any) -> EnvBase:
    """A Gymnasium env or vector env as a TorchRL env."""
    import gymnasium

    from . import spaces

    name = type(getattr(env, "unwrapped", env)).__name__
    if _is_pool(env) or isinstance(env, gymnasium.vector.VectorEnv):
        env = spaces.counted_from_zero(_vector_env(env))
    elif _is_pool(env.unwrapped):
        raise ValueError(f"{type(env).__name__} wraps one env, and a pool has several. Use gymnasium.wrappers.vector.")
    else:
        env = spaces.readable_by_torchrl(env)
    spaces.refuse_misread_observations(env)
    with _naming_spaces(name):
        return GymWrapper(env)


def count_from_zero(simulator: EnvBase) -> None:
    """Mend the spaces of an adapter that the user has made, unless the program must get TorchRL's own numbers."""
    if isinstance(simulator, GymWrapper) and is_env(env := _upstream.wrapped(simulator)) and not as_in_torchrl.get():
        from .spaces import counted_from_zero

        _upstream.set_wrapped(simulator, counted_from_zero(env))


def helpers_of(env: Any) -> int:
    """How many more cores than the caller's `env` steps on. A pool's default is a thread for each member."""
    from .batch import SimulatorBatch

    if isinstance(env, SimulatorBatch):
        return env.processes - 1
    pool = vars(env.unwrapped).get("pool")
    return (pool.config["num_threads"] or pool.num_envs) - 1 if pool is not None and _is_pool(pool) else 0


def _vector_env(env: Any) -> Any:
    from gymnasium.wrappers.vector import FlattenObservation

    from .spaces import is_mixed_tuple
    from .vector_envs import Pool, ResetOnRequest, layers_of

    *wrappers, innermost = layers_of(env)
    if _is_pool(innermost):
        if wrappers:
            wrappers[-1].env = Pool(innermost)
        else:
            env = Pool(env)
    return ResetOnRequest(FlattenObservation(env) if is_mixed_tuple(env.single_observation_space) else env)


def _is_pool(source: object) -> bool:
    pools = sys.modules.get("envpool.python.envpool")
    return pools is not None and isinstance(source, pools.EnvPoolMixin)


@contextlib.contextmanager
def _naming_spaces(name: str) -> Iterator[None]:
    """TorchRL looks up each space and each dtype in a table, and a miss is a bare `KeyError`."""
    try:
        yield
    except KeyError as error:
        missed = error.args[0] if error.args else None
        if not (isinstance(missed, np.dtype) or "gym space" in str(missed)):
            raise
        raise ValueError(
            f"TorchRL can't read a space of {name}: {str(missed).rstrip('.')}. Convert that part or leave it out, "
            "for example with gymnasium.wrappers.DtypeObservation or FilterObservation."
        ) from error
