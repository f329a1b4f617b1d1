"""Finding one's way in a stack of transforms."""

from __future__ import annotations

from torchrl.envs import Compose, EnvBase, Transform

from .. import _upstream


def flatten(*transforms: Transform) -> list[Transform]:
    """`transforms` with every `Compose` opened. A subclass with its own behaviour, such as R3M, stays whole."""
    return [leaf for each in transforms for leaf in (flatten(*each) if _is_plain_stack(each) else [each])]


def env_of(transform: Transform) -> EnvBase | None:
    """The env that holds `transform`. Unlike `container`, this doesn't raise in a replay buffer."""
    holder = _upstream.holder(transform)
    return env_of(holder) if isinstance(holder, Transform) else holder if isinstance(holder, EnvBase) else None


def _is_plain_stack(transform: Transform) -> bool:
    return type(transform) is Compose or getattr(type(transform), "is_plain_stack", False)
