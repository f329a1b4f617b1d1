"""The user's own `step` and `reset` on an env. TorchRL's wrappers go past both, straight to `_step` and `_reset`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from .._transfer.devices import CPU
from .._transfer.pytrees import brought_down
from .._transfer.simulator_side import home_of
from .._transfer.users_code import is_users

_entered: list[tuple[int, Any]] = []  # An override may call an env that wraps its own.


def overrides(env: EnvBase, name: str) -> bool:
    """Whether the method `name` of `env` is the user's. A patch of `EnvBase` itself runs for the wrapper already."""
    return _next_override(env, name) is not None


def call(env: EnvBase, name: str, *args: Any, **kwargs: Any) -> Any:
    """The result of that method, where `env` has its data."""
    entry = id(env), (method := _next_override(env, name))
    try:
        _entered.append(entry)
        result = method(*args, **kwargs)
    finally:
        _entered[:] = [each for each in _entered if each is not entry]
    return brought_down(result) if home_of(env) == CPU else result


def _next_override(env: EnvBase, name: str) -> Any:
    found = [vars(env)[name]] if name in vars(env) else []
    if (method := getattr(type(env), name)) is not getattr(EnvBase, name) and is_users(method):
        found.append(method.__get__(env))
    return next((each for each in found if (id(env), each) not in _entered), None)


@contextlib.contextmanager
def diverted(env: EnvBase, name: str, entrance: Callable[..., TensorDictBase]) -> Iterator[None]:
    """Within the block, the next call of the private method for `name` goes to `entrance`."""
    own, private = vars(env), f"_{name}"
    earlier = {private: own[private]} if private in own else {}

    def restore() -> None:
        own.pop(private, None)
        own.update(earlier)

    def once(*args: Any, **kwargs: Any) -> TensorDictBase:
        restore()
        return entrance(*args, **kwargs)

    try:
        own[private] = once
        yield
    finally:
        restore()
