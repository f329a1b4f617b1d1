"""What a plan is made with, and what it has had to leave as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .recording import Recordings
from .settings import Settings
from .values import Leaves, Values, on_values


class Parts:
    """Turns each part of an env or a policy into a function of values. With no `records`, nothing is recorded.

    Attributes:
        called: The names of the parts that are called with a tensordict.
        settings: Those of the parts that are replaced.
        helpers: How many other processes or threads step simulators.
    """

    def __init__(self, records: Recordings | None) -> None:
        self._records = records
        self.called: list[str] = []
        self.settings: list[Settings] = []
        self.helpers = 0

    def recorded(self, function: Callable[..., Leaves], owner: Any, role: str) -> Callable[..., Values]:
        """`function`, which is library code that keeps all its state in the tensors of `owner`."""
        if self._records is None:
            return on_values(function)
        return self._records.of(function, owner, role, getattr(owner, "lock", None))

    def replaced(
        self, settings: Settings, quick: Callable[..., Values], stock: Callable[..., Values]
    ) -> Callable[..., Values]:
        """`quick` in the place of `stock`, as long as `settings` hold."""
        self.settings.append(settings)
        return settings.while_unchanged(quick, stock)

    def as_it_is(self, function: Callable[..., Leaves], name: str) -> Callable[..., Values]:
        """`function`, which may do anything."""
        self.called.append(name)
        return on_values(function) if self._records is None else self._records.watching(on_values(function))
