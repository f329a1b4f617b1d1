"""Finding one's way in a stack of transforms."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform, TransformedEnv

from .. import _upstream
from .._transfer.layers import flatten


def env_of(transform: Transform) -> EnvBase | None:
    """The env that holds `transform`. Unlike `container`, this doesn't raise in a replay buffer."""
    holder = _upstream.holder(transform)
    return env_of(holder) if isinstance(holder, Transform) else holder if isinstance(holder, EnvBase) else None


def specs_before(env: TransformedEnv) -> Iterator[tuple[Transform, Composite]]:
    """Each transform of `env` with the output spec that it gets, which the next one may change.

    A transform's `parent` has that spec too, and takes time in the square of its position to build.
    """
    spec = env.base_env.output_spec.clone()
    for transform in flatten(env.transform):
        yield transform, spec
        spec = transform.transform_output_spec(spec)


def unshare_lazy_buffers(transform: Transform) -> None:
    """A clone shares its original's lazy buffers, and by using one first would make the original's float32."""
    for name, buffer in transform.named_buffers(recurse=False):
        if nn.parameter.is_lazy(buffer):
            setattr(transform, name, nn.UninitializedBuffer())
