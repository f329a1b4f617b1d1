"""The three ways in which the lean path, the collector's fast loop, can run a *part*: a simulator, transform or module.

A *plan* turns each part of an env and a policy into a function of *values*, which are a step's data as a flat dict of
NumPy arrays. *Leaves* are that dict with tensors. *Stock* code, that is, unmodified TorchRL or PyTorch, is either
*replaced* by a quicker equivalent, or *recorded*: it runs once, and later calls only repeat its tensor operations.
Any other code is *called* unchanged, with a tensordict.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .recording import LibraryWatch, RecordedFunction
from .settings import Settings
from .values import Leaves, Values, layout_of, on_values


class Parts:
    """Makes the functions of one plan, and keeps notes about them. If `recordings` is `None`, nothing is recorded.

    Attributes:
        called_names: The names of the called parts, for `print(collector)`.
        settings: For each replaced part, a `Settings`, which notices when the user edits the part's attributes.
        helpers: How many other processes or threads step the plan's simulators.
    """

    def __init__(self, recordings: Recordings | None) -> None:
        self._recordings = recordings
        self.called_names: list[str] = []
        self.settings: list[Settings] = []
        self.helpers = 0

    def replaced(
        self, settings: Settings, quick: Callable[..., Values], stock: Callable[..., Values]
    ) -> Callable[..., Values]:
        """Return a function that calls `quick` until `settings` notices an edit of the part, and then `stock`."""
        self.settings.append(settings)
        return settings.while_unchanged(quick, stock)

    def recorded(self, function: Callable[..., Leaves], owner: Any, method: str) -> Callable[..., Values]:
        """Record `function`, which runs the stock `method` of `owner`. All state of `owner` must be in tensors."""
        if self._recordings is None:
            return on_values(function)
        return self._recordings.reuse_or_make(function, owner, method)

    def called(self, function: Callable[..., Leaves], name: str) -> Callable[..., Values]:
        """Run `function` at every step, since it may do anything. `name` describes the part to the user."""
        self.called_names.append(name)
        if self._recordings is None:
            return on_values(function)
        return self._recordings.watch_output(on_values(function))


class _Entry(NamedTuple):
    owner: Any
    method: str
    function: RecordedFunction


class Recordings:
    """The recorded functions of one collector. Recording is slow, so a new plan reuses the previous plan's functions.

    Attributes:
        library_watch: Notices a patch of the library code that has been recorded.
    """

    def __init__(self) -> None:
        self.library_watch = LibraryWatch()
        self._previous: list[_Entry] = []
        self._current: list[_Entry] = []

    def start_plan(self) -> None:
        """Set the current functions aside for reuse, or drop them if a library has been patched."""
        self._previous = self._current
        self._current = []
        if not self.library_watch.is_unchanged():
            self.library_watch = LibraryWatch()
            self._previous = []

    def reuse_or_make(self, function: Callable[..., Leaves], owner: Any, method: str) -> RecordedFunction:
        """Return the recorded form of `function`, which runs `method` of `owner`."""
        # Each plan visits the parts in the same order, so only the next entry of the previous plan is a candidate.
        entry = self._previous.pop(0) if self._previous else None
        if entry is not None and entry.owner is owner and entry.method == method:
            entry.function.request_check()
        else:
            lock = getattr(owner, "lock", None)  # A `VecNormV2` takes its lock while it updates shared statistics.
            entry = _Entry(owner, method, RecordedFunction(function, owner, lock, self.library_watch))
        self._current.append(entry)
        return entry.function

    def request_checks(self) -> None:
        """Have each function check, at its next call, that its recording still fits its owner and its arguments."""
        for entry in self._current:
            entry.function.request_check()

    def watch_output(self, function: Callable[..., Values]) -> Callable[..., Values]:
        """Wrap an unrecorded function. When the keys, dtypes or shapes of its output change, check every recording."""
        last_layout: dict[Any, Any] = {}

        def watched(*arguments: Values) -> Values:
            nonlocal last_layout
            output = function(*arguments)
            layout = layout_of(output)
            if layout != last_layout:
                last_layout = layout
                self.request_checks()
            return output

        return watched
