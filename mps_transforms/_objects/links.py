"""Telling, in a fraction of the time of a walk, that objects still hold what they held. Small batches depend on it."""

from __future__ import annotations

import gc
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any


class Links:
    """The objects that `nodes` refer to at this moment."""

    def __init__(self, nodes: Iterable[Any]) -> None:
        self._nodes = list(nodes)
        self._links = gc.get_referents(*self._nodes)

    def hold(self, is_harmless: Callable[[Any], bool] = lambda new: False) -> bool:
        """Whether each reference is as it was, or leads to something new that `is_harmless`."""
        links = gc.get_referents(*self._nodes)
        news = itertools.compress(links, map(operator.is_not, links, self._links))
        return len(links) == len(self._links) and all(map(is_harmless, news))


def table_of(cls: type) -> Any:
    """The dict behind `vars(cls)`."""
    return gc.get_referents(vars(cls))[0]
