"""`Watch`: noticing cheaply that Python objects have been edited.

The package caches work that depends on the user's objects, such as the list of a policy's tensors. Each such cache has
a `Watch`, and does the work again when the watch reports a change. Some watches are checked at every step of an env.
"""

from __future__ import annotations

import gc
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any


class Watch:
    """Remembers the present state of whatever is added to it. `is_unchanged` compares the later state with that."""

    def __init__(self) -> None:
        self._objects: list[Any] = []
        self._references: list[Any] = []
        # These three lists have one item for each watched key: its dict, the key, and the value that it had.
        self._dicts: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._readings: list[tuple[Callable[[], Any], Any]] = []

    def add_objects(self, objects: Iterable[Any]) -> None:
        """Watch which objects each of `objects` refers to directly: its attributes, its items and its class.

        Rebinding, adding or removing a reference is a change. An edit inside a referenced object is not, and neither
        is an edit that leaves the same references in the same order, such as renaming the last key of a dict.
        """
        added = []
        for value in objects:
            added.append(value)
            if isinstance(value, type):
                added.append(dict_of_class(value))
            elif type(value).__dictoffset__ and type(value) is not OrderedDict:
                # The instance has a `__dict__`. That of an `OrderedDict` is empty, and would only cost time.
                added.append(object.__getattribute__(value, "__dict__"))
        self._objects += added
        self._references += gc.get_referents(*added)

    def add_keys(self, table: dict[str, Any], keys: Iterable[str]) -> None:
        """Watch which objects `table` has under `keys`, and ignore the rest of `table`."""
        for key in keys:
            self._dicts.append(table)
            self._keys.append(key)
            self._values.append(table.get(key))

    def add_reading(self, read: Callable[[], Any]) -> None:
        """Watch the result of calling `read`, which is compared with `==`."""
        self._readings.append((read, read()))

    def is_unchanged(self) -> bool:
        # The garbage collector lists the references of any kind of object. It and `map` loop in C, which is what makes
        # this method cheap enough for every step.
        references = gc.get_referents(*self._objects)
        if len(references) != len(self._references) or not all(map(operator.is_, references, self._references)):
            return False
        if self._keys and not all(map(operator.is_, map(dict.get, self._dicts, self._keys), self._values)):
            return False
        for read, first_result in self._readings:  # noqa: SIM110 (a generator is slower)
            if read() != first_result:
                return False
        return True


def dict_of_class(cls: type) -> dict[str, Any]:
    """Return the dict in which `cls` keeps its attributes. `vars(cls)` gives only a read-only proxy of that dict."""
    (table,) = gc.get_referents(vars(cls))
    return table
