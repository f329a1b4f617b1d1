"""The work behind `env.map_simulators(function, *values)`, which calls the user's function on each simulator.

A *simulator* is a single Gymnasium env with its wrappers, or a TorchRL env that wraps no Gymnasium env. It may be one
of many in a `SerialEnv`, a vector env, or a `BatchEnv`. The last is what `mps_ready(..., num_envs=n)` builds, and it
can send a function to simulators in other processes. A collector's `map_simulators` uses this module too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import torch
from torchrl.envs import EnvBase, GymWrapper, SerialEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._transfer.layers import cpu_env_of, layers
from . import gymnasium_envs
from .batch_env import BatchEnv

edited_envs: weakref.WeakSet[EnvBase] = weakref.WeakSet()
"""The envs that `map_simulators` may have edited. A collector won't rebuild them in workers, which loses edits."""

copied_to_workers: weakref.WeakSet[EnvBase] = weakref.WeakSet()
"""The envs that a collector's workers have copies of. `env.map_simulators` warns that it doesn't reach the copies."""


def innermost(env: EnvBase) -> Any:
    """Return the TorchRL env beneath all the transforms of `env`.

    After `mps_transforms.install()`, either of the two may be a proxy on `mps`. The CPU env behind it is used instead.
    """
    simulator = layers(cpu_env_of(env))[-1]
    return cpu_env_of(simulator)


def count_simulators(env: EnvBase) -> int:
    """Count the simulators that `map_simulators` reaches in `env`."""
    env = innermost(env)
    return env.numel() if isinstance(env, BatchEnv) else len(local_simulators(env))


def map_simulators(env: EnvBase, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
    """Call `function` with each simulator of `env` and that simulator's arguments, and return the results."""
    env = innermost(env)
    edited_envs.add(env)
    if isinstance(env, BatchEnv):
        return _upstream.wrapped(env).map_simulators(function, arguments)
    pairs = zip(local_simulators(env), arguments, strict=True)
    return [function(simulator, *simulator_arguments) for simulator, simulator_arguments in pairs]


def arguments_by_simulator(function: Any, values: Sequence[Any], count: int) -> list[tuple[Any, ...]]:
    """Check the user's arguments to `map_simulators`, and return a tuple of arguments for each of `count` simulators.

    `values` has one list for each parameter of `function` after the simulator, with an item for every simulator.
    """
    if not callable(function):
        raise TypeError(f"map_simulators needs a function, such as lambda simulator: ..., and got {function!r:.80}.")
    columns = []
    for position, items in enumerate(values, 1):
        is_scalar_array = getattr(items, "ndim", None) == 0  # It has `__len__`, but `len` raises.
        is_a_list = isinstance(items, Sized) and not isinstance(items, str | Mapping) and not is_scalar_array
        if not is_a_list or len(items) != count:
            given = f"has {len(items)}" if is_a_list else f"is {items!r:.80}"
            raise ValueError(
                f"Each list of values for map_simulators needs one item for each of the {count} simulators, and "
                f"number {position} {given}. To give all the same value, write [value] * {count}."
            )
        columns.append(items.tolist() if isinstance(items, torch.Tensor) else list(items))
    if not columns:
        return [()] * count
    return list(zip(*columns, strict=True))


def local_simulators(env: EnvBase) -> list[Any]:
    """Return the simulators of `env`. Raise `TypeError` if they aren't Python objects in this process."""
    env = innermost(env)
    if isinstance(env, SerialEnv):
        simulators = []
        for sub_env in _upstream.sub_envs_of(env):
            simulators += local_simulators(sub_env)
        return simulators
    if isinstance(env, BatchedEnvBase):
        raise _out_of_reach(f"A {type(env).__name__} keeps its simulators in processes of its own")
    if not (isinstance(env, GymWrapper) and gymnasium_envs.is_env(_upstream.wrapped(env))):
        return [env]  # It wraps no Gymnasium env or vector env, so the TorchRL env is the simulator itself.

    # These imports load Gymnasium, which a program with other envs doesn't need.
    import gymnasium

    from .spaces import without_our_wrappers

    wrapped = _upstream.wrapped(env)
    if isinstance(wrapped, gymnasium.Env):
        return [without_our_wrappers(wrapped)]  # The user expects the env as they made it.
    vector_env = wrapped.unwrapped
    if isinstance(vector_env, gymnasium.vector.SyncVectorEnv):
        return list(vector_env.envs)
    if isinstance(vector_env, gymnasium.vector.AsyncVectorEnv):
        raise _out_of_reach("An AsyncVectorEnv keeps its simulators in processes of its own")
    raise _out_of_reach(f"A {type(vector_env).__name__} steps its envs natively, and has no Python simulator for each")


def _out_of_reach(cause: str) -> TypeError:
    return TypeError(
        f"{cause}, so map_simulators has nothing to call its function on. "
        "Build the batch with mps_ready(id_or_function, num_envs=n, processes='auto')."
    )
