"""What lies under an env: its wrappers, their transforms and the simulator."""

from __future__ import annotations

from typing import Any

from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from .users_code import is_users, replaced_methods

STEP_METHODS = frozenset({"step", "reset", "step_and_maybe_reset"})
"""The methods by which a program steps an env."""

METHODS_THAT_COLLECTORS_CALL = STEP_METHODS | {"maybe_reset", "rand_action"}
"""Those, and the others that a collector calls."""


class EnvProxy:
    """An env on the device that only passes on the data of its `host`, which is the same env on the CPU."""

    @property
    def cpu_env(self) -> EnvBase:
        raise NotImplementedError

    @property
    def bridge(self) -> EnvBase:
        """An ordinary env that gives the same data."""
        raise NotImplementedError

    @property
    def reason(self) -> Any:
        """Why the switch has made it."""
        raise NotImplementedError


def cpu_env_of(env: Any) -> Any:
    """`env`, or the env that it stands in for."""
    return env.cpu_env if isinstance(env, EnvProxy) else env


def overridden_step_methods(cls: type) -> list[str]:
    """Those of `METHODS_THAT_COLLECTORS_CALL` that the user's class overrides."""
    return [
        name
        for name in METHODS_THAT_COLLECTORS_CALL
        if any(is_users(base) and name in vars(base) for base in cls.__mro__)
    ]


def layers(env: EnvBase) -> list[Any]:
    """`env` and each env that it wraps. The last is the simulator, and the others are `TransformedEnv`s."""
    return [env, *(layers(env.base_env) if isinstance(env, TransformedEnv) else ())]


def unwrap(env: EnvBase) -> tuple[EnvBase, list[Transform]]:
    """The simulator inside `env`, and its transforms from the innermost. An env with its own steps stays whole."""
    env = cpu_env_of(env)
    if (type(env) is TransformedEnv or hasattr(type(env), "is_plain_wrapper")) and STEP_METHODS.isdisjoint(vars(env)):
        simulator, inner = unwrap(env.base_env)
        return simulator, inner + flatten(env.transform)
    return env, []


def flatten(*transforms: Transform) -> list[Transform]:
    """`transforms` with every `Compose` opened. A subclass with its own behaviour, such as R3M, stays whole."""
    return [leaf for each in transforms for leaf in (flatten(*each) if _is_plain_stack(each) else [each])]


def _is_plain_stack(transform: Transform) -> bool:
    is_stock = type(transform) is Compose and not replaced_methods(transform)
    return is_stock or hasattr(type(transform), "is_plain_stack")
