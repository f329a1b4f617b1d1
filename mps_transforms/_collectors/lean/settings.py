"""Noticing, at each step, that the user has edited an object whose code the lean path doesn't run.

The lean path is the collector's fast loop. It runs a quicker equivalent in the place of a stock transform or network.
That equivalent is right only while the object has the attributes that it had when the equivalent was made.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._changes import Watch
from ..._objects.contents import is_container, walk
from .values import Values, as_value

GLOBAL_HOOKS = (torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks)
"""The dicts of the hooks that PyTorch runs around the `forward` of every module."""


class Settings:
    """Watches the attributes of `owner` and of all the objects in it, except for the insides of `parts`.

    Attributes:
        tensors: The ids of the tensors and arrays in `owner`.
    """

    def __init__(self, owner: Any, parts: Iterable[Any] = ()) -> None:
        left_out = {id(part) for part in parts}

        def is_left_out(value: Any) -> bool:
            # Only containers, tuples and tensors are entered. A weak reference may lead to the env around `owner`.
            return id(value) in left_out or not (is_container(value) or isinstance(value, tuple | Tensor | np.ndarray))

        objects = [visit.value for visit in walk((owner, GLOBAL_HOOKS), skip=is_left_out)]
        arrays = [value for value in objects if isinstance(value, Tensor | np.ndarray)]
        self.tensors = {id(array) for array in arrays}
        self._attributes = Watch()
        self._attributes.add_objects(value for value in objects if is_container(value))
        self._layouts = Watch()
        self._layouts.add_reading(lambda: [_layout(array) for array in arrays])

    def with_values_of(self, tensors: Iterable[Tensor]) -> Self:
        """Also count a write to one of `tensors` as an edit. Use this for tensors on whose values the code branches."""
        for tensor in tensors:
            self._attributes.add_reading(lambda tensor=tensor: as_value(tensor).tobytes())  # type: ignore[misc]
        return self

    def is_unchanged_since_last_batch(self) -> bool:
        """Check the attributes, and also the dtype, the shape and the device of each tensor, which takes longer."""
        return self._layouts.is_unchanged() and self._attributes.is_unchanged()

    def while_unchanged(self, quick: Callable[..., Values], stock: Callable[..., Values]) -> Callable[..., Values]:
        """Return a function that calls `quick` as long as the attributes are unchanged, and otherwise `stock`."""
        is_unchanged = self._attributes.is_unchanged
        return lambda *values: quick(*values) if is_unchanged() else stock(*values)


def _layout(array: Any) -> tuple[Any, ...] | None:
    return None if is_lazy(array) else (array.dtype, array.shape, array.device)
