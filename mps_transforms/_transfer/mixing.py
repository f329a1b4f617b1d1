"""Giving one of the user's objects another class, which is still its own by name and by `isinstance`."""

from __future__ import annotations

from typing import Any

_made: dict[tuple[type, ...], type] = {}


def mixed(cls: type, before: type, *after: type) -> Any:
    """A subclass of `cls` whose methods `before` overrides, and whose calls to `super()` reach `after`."""
    bases = [before, *([] if any(issubclass(each, cls) for each in after) else [cls]), *after]
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "stock_class": cls}
    if (key := (cls, before, *after)) not in _made:
        _made[key] = type(cls.__name__, tuple(bases), names)
    return _made[key]
