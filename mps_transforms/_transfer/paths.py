"""Converting between tensordict keys and *paths*, which locate a leaf (a tensor or a spec) in nested data.

A path is always a tuple. Unlike a key, it also has the index of each lazy stack on the way to the leaf: the path
`("agents", 2, "reward")` has the key `("agents", "reward")`, and the path `("done",)` has the key `"done"`.
This module imports no PyTorch, so that processes which only step simulators can use it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensordict import NestedKey

Path = tuple[str | int, ...]

MAX_DEPTH = 32
"""How deep keys may nest. Nested data is walked by recursion, which must stay well within Python's limit."""

_LEVELS_IN_MESSAGE = 3


def key_of(path: Path | NestedKey) -> NestedKey:
    """Convert `path` to a key as users write it: without indices, and a plain string if it is one name."""
    if isinstance(path, str):
        return path
    names = tuple(name for name in path if isinstance(name, str))
    return names[0] if len(names) == 1 else names


def path_of(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def is_under(leaf: Path | NestedKey, key: NestedKey) -> bool:
    """Whether `leaf` is `key`, or lies in the group that `key` names."""
    prefix = path_of(key)
    names = path_of(key_of(leaf))  # The round trip drops the indices of lazy stacks.
    return names[: len(prefix)] == prefix


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        start = key_of(path[:_LEVELS_IN_MESSAGE])
        raise ValueError(
            f"The keys under {start!r} nest more than {MAX_DEPTH} levels deep, which is the limit. "
            "Flatten them with flatten_keys()."
        )
