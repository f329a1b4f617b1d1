"""Taking an env apart into its `TransformedEnv` wrappers, their transforms, and the *simulator*, the innermost env.

The *switch* (`mps_transforms.install()`) makes an unchanged TorchRL program work on `mps`. When the program asks for an
env on `mps`, the switch builds a *CPU env* instead, and hands the program a *proxy* that presents the CPU env's data on
the device. The proxy's interface is declared here, so that code can recognise a proxy without importing the switch.
"""

from __future__ import annotations

from typing import Any

from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from .users_code import is_users, replaced_methods

STEP_METHODS = frozenset({"step", "reset", "step_and_maybe_reset"})
"""The methods by which a program steps an env."""

METHODS_THAT_COLLECTORS_CALL = STEP_METHODS | {"maybe_reset", "rand_action"}


def layers(env: EnvBase) -> list[Any]:
    """List `env` and each env that it wraps. The last is the simulator, and the others are `TransformedEnv`s."""
    found = [env]
    while isinstance(env, TransformedEnv):
        env = env.base_env
        found.append(env)
    return found


def unwrap(env: EnvBase) -> tuple[EnvBase, list[Transform]]:
    """Split `env` into the simulator and its transforms, innermost first. A proxy counts as its CPU env.

    A wrapper that may step in its own way isn't split, since that would lose its behaviour. It is returned in the place
    of the simulator.
    """
    env = cpu_env_of(env)
    if not _only_applies_transforms(env):
        return env, []
    simulator, inner_transforms = unwrap(env.base_env)
    return simulator, inner_transforms + flatten(env.transform)


def flatten(*transforms: Transform) -> list[Transform]:
    """List `transforms` with each `Compose` replaced by its children, recursively.

    A `Compose` that is patched, or a subclass with its own behaviour such as `R3MTransform`, stays whole.
    """
    flat = []
    for transform in transforms:
        if _only_runs_children(transform):
            flat.extend(flatten(*transform))
        else:
            flat.append(transform)
    return flat


def overridden_step_methods(cls: type) -> list[str]:
    """List the `METHODS_THAT_COLLECTORS_CALL` that `cls` defines or inherits in classes written by the user."""
    users_names: set[str] = set()
    for base in cls.__mro__:
        if is_users(base):
            users_names.update(vars(base))
    return [name for name in METHODS_THAT_COLLECTORS_CALL if name in users_names]


class EnvProxy:
    """The base class of proxies: envs on the device that pass every step and reset on to a CPU env."""

    @property
    def cpu_env(self) -> EnvBase:
        """The env that does the work."""
        raise NotImplementedError

    @property
    def bridge(self) -> EnvBase:
        """An ordinary `TransformedEnv` around the CPU env, which moves data to the device and back for this proxy."""
        raise NotImplementedError

    @property
    def reason(self) -> Any:
        """The record of why the switch built this env on the CPU, such as a float64 spec."""
        raise NotImplementedError


def cpu_env_of(env: Any) -> Any:
    return env.cpu_env if isinstance(env, EnvProxy) else env


def _only_applies_transforms(env: EnvBase) -> bool:
    """Whether `env` is a wrapper that adds nothing to its base env but its transforms."""
    # This package's subclasses of `TransformedEnv` say that they are such wrappers by a class attribute.
    has_plain_class = type(env) is TransformedEnv or hasattr(type(env), "is_plain_wrapper")
    return has_plain_class and STEP_METHODS.isdisjoint(vars(env))  # A program may assign `env.step = ...`.


def _only_runs_children(transform: Transform) -> bool:
    """Whether `transform` is a `Compose` that adds nothing to its children."""
    if type(transform) is Compose and not replaced_methods(transform):
        return True
    return hasattr(type(transform), "is_plain_stack")  # This package's subclass of `Compose` has that attribute.
