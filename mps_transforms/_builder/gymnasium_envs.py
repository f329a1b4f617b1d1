"""Gymnasium's envs as TorchRL can read them. Gymnasium itself is imported only when one turns up."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from torchrl.envs import EnvBase, GymEnv, GymWrapper, set_gym_backend


def is_env(source: object) -> bool:
    """Whether `source` is a Gymnasium env or vector env, or an EnvPool pool."""
    gymnasium = sys.modules.get("gymnasium")
    return _is_pool(source) or (
        gymnasium is not None and isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv)
    )


def from_id(name: str) -> EnvBase:
    """The env that is registered as `name`."""
    import gymnasium

    try:
        with set_gym_backend("gymnasium"), _naming_spaces(name):
            env = GymEnv(name)
    except (gymnasium.error.Error, ImportError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(
            f"Can't make the env {name!r}: {cause} gymnasium.pprint_registry() lists the ids, such as 'Pendulum-v1'."
        ) from error
    return wrap(gymnasium.make(name)) if _is_mixed_tuple(env.observation_space) else env


def wrap(env: Any) -> EnvBase:
    """A Gymnasium env or vector env as a TorchRL env."""
    import gymnasium

    if _is_pool(env):
        from .pools import Pool

        env = Pool(env)
    elif isinstance(env, gymnasium.vector.VectorEnv):
        from .vector_envs import ResetOnRequest

        env = ResetOnRequest(env)
    elif _is_mixed_tuple(env.observation_space):
        env = gymnasium.wrappers.FlattenObservation(env)
    with _naming_spaces(type(env.unwrapped).__name__):
        return GymWrapper(env)


def warn_of_offsets(simulator: EnvBase) -> None:
    """TorchRL counts every discrete space from 0, and says nothing when Gymnasium's starts elsewhere."""
    if isinstance(simulator, GymWrapper):
        for kind in ("Action", "Observation"):
            name = f"{kind.lower()}_space"
            for space in _leaf_spaces(getattr(simulator, name)):
                if np.any(getattr(space, "start", 0)):
                    warnings.warn(
                        f"The {name} holds {space}, and TorchRL counts its values from 0, so they are off by `start`. "
                        f"Shift them in a gymnasium.wrappers.Transform{kind} whose space starts at 0.",
                        stacklevel=3,
                    )


def _is_pool(source: object) -> bool:
    pools = sys.modules.get("envpool.python.envpool")
    return pools is not None and isinstance(source, pools.EnvPoolMixin)


def _leaf_spaces(space: Any) -> Iterator[Any]:
    if (members := getattr(space, "spaces", None)) is None:
        yield space
    else:
        for member in members.values() if isinstance(members, dict) else members:
            yield from _leaf_spaces(member)


def _is_mixed_tuple(space: Any) -> bool:
    """TorchRL can't read a tuple of unlike spaces, such as Blackjack's. Flattened, it is one vector."""
    from gymnasium import spaces

    return isinstance(space, spaces.Tuple) and any(member != space[0] for member in space)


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
