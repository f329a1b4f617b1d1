"""The lean loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from .advance import TRAJECTORY, Advance
from .columns import Columns
from .steps import Step
from .values import Values


def run(
    advance: Advance, now: Values, steps: int, act: Step, new_ids: Callable[[int], np.ndarray], columns: Columns
) -> Values:
    """Put `steps` steps from `now` into `columns`, and return where the next step starts."""
    for _ in range(steps):
        given, outcome, now, ends = advance(act(now))
        columns.add(given, outcome)
        if (ended := np.count_nonzero(ends)) and TRAJECTORY in now:
            now[TRAJECTORY] = ids = now[TRAJECTORY].copy()
            ids[ends.reshape(ids.shape)] = new_ids(int(ended))
    return now


def id_source(lock: AbstractContextManager[Any], counter: Tensor) -> Callable[[int], np.ndarray]:
    """A function that takes so many trajectory ids from a collector's `counter`."""
    free = counter.numpy()

    def take(number: int) -> np.ndarray:
        with lock:
            free[()] = (first := int(free)) + number
        return np.arange(first, first + number)

    return take
