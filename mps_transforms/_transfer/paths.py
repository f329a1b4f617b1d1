"""Keys, and the places of leaves. This imports no PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensordict import NestedKey

MAX_DEPTH = 32

Path = tuple[str | int, ...]
"""A leaf's place: the names of its key, with the index of each lazy stack that it lies in."""


def key_of(path: Path | NestedKey) -> NestedKey:
    """`path` as users write it."""
    names = (path,) if isinstance(path, str) else tuple(name for name in path if isinstance(name, str))
    return names[0] if len(names) == 1 else names


def path_of(key: NestedKey) -> tuple[str, ...]:
    """`key` as a tuple, also when it is one name."""
    return (key,) if isinstance(key, str) else tuple(key)


def is_under(leaf: Path | NestedKey, key: NestedKey) -> bool:
    """Whether `leaf` is `key`, or lies in the group that `key` names."""
    prefix = path_of(key)
    return path_of(key_of(leaf))[: len(prefix)] == prefix


def check_depth(path: Path) -> None:
    """Refuse what lies deeper than recursion can safely go."""
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"The keys under {key_of(path[:3])!r} nest more than {MAX_DEPTH} levels deep, which is the limit. "
            "Flatten them with flatten_keys()."
        )
