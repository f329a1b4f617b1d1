"""A step's data as a plain dict of leaves, and what the lean path may take the place of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_leaf_nontensor

from .. import _upstream
from .._acting.mentions import is_users

Values = dict[NestedKey, Any]


class Unsupported(Exception):
    """Something that only TorchRL's own loop can run. The message says what."""


def as_values(data: TensorDictBase) -> Values:
    """The leaves of `data`."""
    return dict(data.items(True, True, is_leaf=is_leaf_nontensor))


def as_tensordict(values: Values, shape: torch.Size) -> TensorDict:
    """`values` for code that needs a tensordict."""
    if all(type(key) is str for key in values):
        return _upstream.plain_tensordict(dict(values), shape)
    return TensorDict(values, shape)


def through_tensordicts(method: Callable[..., TensorDictBase], shape: torch.Size) -> Callable[..., Values]:
    """`method`, which takes and returns tensordicts, as a function of values."""
    return lambda *given: as_values(method(*(as_tensordict(values, shape) for values in given)))


def is_unchanged(thing: object) -> bool:
    """Whether the user has put no function of their own in the place of one of the methods of `thing`."""
    cls = type(thing)
    replaced = [value for name, value in vars(thing).items() if callable(value) and callable(getattr(cls, name, None))]
    return all(getattr(each, "__self__", None) is thing and not is_users(each) for each in replaced)
