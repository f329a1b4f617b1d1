"""Looking up a transform's env, its neighbours and its specs. A *stack* is the flat list of an env's transforms."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform, TransformedEnv

from .. import _upstream
from .._transfer.layers import flatten


def env_of(transform: Transform) -> EnvBase | None:
    """Return the env that contains `transform`, if any. Unlike `container`, this doesn't raise in a replay buffer."""
    container = _upstream.direct_container(transform)  # A `Compose`, an env, a replay buffer or `None`.
    if isinstance(container, Transform):
        return env_of(container)
    return container if isinstance(container, EnvBase) else None


def stack_of(env: EnvBase | None) -> list[Transform]:
    """Return the transforms of `env`, with each `Compose` opened. Only a `TransformedEnv` has any."""
    return flatten(env.transform) if isinstance(env, TransformedEnv) else []


def transforms_before(transform: Transform) -> list[Transform]:
    stack = stack_of(env_of(transform))
    return stack[: stack.index(transform)] if transform in stack else []


def transforms_after(transform: Transform) -> list[Transform]:
    stack = stack_of(env_of(transform))
    return stack[stack.index(transform) + 1 :] if transform in stack else []


def specs_before(env: TransformedEnv) -> Iterator[tuple[Transform, Composite]]:
    """Yield each transform of `env` with the output spec of all that comes before it.

    Read each spec before asking for the next, since a transform may change the spec in place. `transform.parent` has
    the same spec, but building a parent takes time quadratic in the transform's position.
    """
    spec = env.base_env.output_spec.clone()
    for transform in flatten(env.transform):
        yield transform, spec
        spec = transform.transform_output_spec(spec)


def unshare_lazy_buffers(transform: Transform) -> None:
    """Give `transform`, which is a clone, uninitialised buffers of its own.

    A clone shares its original's lazy buffers. Initialising one through the clone would fix the original's as float32.
    """
    for name, buffer in transform.named_buffers(recurse=False):
        if nn.parameter.is_lazy(buffer):
            setattr(transform, name, nn.UninitializedBuffer())
