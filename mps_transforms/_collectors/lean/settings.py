"""`Settings`: noticing, at each step, that the user has edited an object whose code the lean path doesn't run.

The lean path is the collector's fast loop. It runs a quicker equivalent in the place of a *stock* (unmodified TorchRL
or PyTorch) transform or network. That equivalent is right only while the object has the attributes that it had when the
equivalent was made. *Values* are a step's data as a flat dict of NumPy arrays.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._changes import Watch
from ..._objects.contents import is_container, walk
from .values import Values

GLOBAL_HOOKS = (torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks)
"""The dicts of the hooks that PyTorch runs around the `forward` of every module."""


class Settings:
    """Watches the attributes of `owner` and of all objects inside it, and PyTorch's global hooks.

    Replacing an object in `ignoring` counts as an edit, but a change inside that object doesn't.

    Attributes:
        tensor_ids: The ids of the tensors and arrays in `owner`.
    """

    def __init__(self, owner: Any, ignoring: Iterable[Any] = ()) -> None:
        ignored_ids = {id(value) for value in (*ignoring, *_hooks_unrelated_to_forward(owner))}

        def is_skipped(value: Any) -> bool:
            # A container is a dict, a list, a set or a plain Python object, such as a module. Other objects are
            # skipped: a transform's weak reference, for example, would lead to the whole env around it.
            is_walked = is_container(value) or isinstance(value, tuple | Tensor | np.ndarray)
            return id(value) in ignored_ids or not is_walked

        objects = [visit.value for visit in walk((owner, GLOBAL_HOOKS), skip=is_skipped)]
        arrays = [value for value in objects if isinstance(value, Tensor | np.ndarray)]
        self.tensor_ids = {id(array) for array in arrays}
        self._attributes = Watch()
        self._attributes.add_objects(value for value in objects if is_container(value))
        self._layouts = Watch()
        self._layouts.add_reading(lambda: [_layout(array) for array in arrays])

    def watch_contents(self, tensors: Iterable[Tensor]) -> None:
        """Also count a write to one of `tensors` as an edit. Use this for tensors on which the stock code branches."""
        for tensor in tensors:
            self._attributes.add_reading(tensor.tolist)

    def is_unchanged_since_last_batch(self) -> bool:
        """Check the attributes, and also each tensor's dtype, shape and device, which is too slow for every step."""
        return self._layouts.is_unchanged() and self._attributes.is_unchanged()

    def while_unchanged(self, quick: Callable[..., Values], stock: Callable[..., Values]) -> Callable[..., Values]:
        """Return a function that calls `quick` as long as the attributes are unchanged, and otherwise `stock`."""
        is_unchanged = self._attributes.is_unchanged
        return lambda *values: quick(*values) if is_unchanged() else stock(*values)


def _hooks_unrelated_to_forward(owner: Any) -> Iterator[Any]:
    """Yield the dicts of hooks in `owner` that needn't be watched. They are most of a module's dicts.

    Backward hooks and state-dict hooks don't affect a step. A forward hook's options change only along with the hook.
    """
    modules = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    for module in modules:
        for name, value in vars(module).items():
            if re.fullmatch("_.*(backward|state_dict).*hooks|_forward.*(with_kwargs|always_called)", name):
                yield value


def _layout(array: Any) -> tuple[Any, ...] | None:
    return None if is_lazy(array) else (array.dtype, array.shape, array.device)
