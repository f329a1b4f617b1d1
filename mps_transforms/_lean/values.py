"""A step's data as a plain dict of arrays, and what the lean path may take the place of.

A simulator's step leaves NumPy's code in the processor's caches, and pushes PyTorch's out. So a small operation takes
several times as long on a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_leaf_nontensor
from torch import Tensor, nn

from .. import _upstream
from .._acting.mentions import is_users

Values = dict[NestedKey, Any]
"""An array for each key. What NumPy can't hold, such as bfloat16 or text, is as a tensordict has it."""

Leaves = dict[NestedKey, Any]
"""The same with tensors."""

_SHARED = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED.split()}


class Unsupported(Exception):
    """Something that only TorchRL's own loop can run. The message says what."""


def fits_numpy(leaf: Any) -> bool:
    return type(leaf) in (Tensor, nn.Parameter) and leaf.dtype in NUMPY_DTYPES and leaf.is_cpu and not leaf.is_sparse


def as_value(leaf: Any) -> Any:
    """`leaf` as an array on the same memory, if it can be one."""
    return (leaf.detach() if leaf.requires_grad else leaf).numpy() if fits_numpy(leaf) else leaf


def as_leaf(value: Any) -> Any:
    """The reverse of `as_value`."""
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def to_values(leaves: Leaves) -> Values:
    return {key: as_value(leaf) for key, leaf in leaves.items()}


def to_leaves(values: Values) -> Leaves:
    return {key: as_leaf(value) for key, value in values.items()}


def leaves_of(data: TensorDictBase) -> Leaves:
    return dict(data.items(True, True, is_leaf=is_leaf_nontensor))


def tensordict_of(leaves: Leaves, shape: torch.Size) -> TensorDict:
    if all(type(key) is str for key in leaves):
        return _upstream.plain_tensordict(dict(leaves), shape)
    return TensorDict(leaves, shape)


def stack(column: Sequence[Any], axis: int = 0, out: Any = None) -> Any:
    """`np.stack`, also for what is no array."""
    if all(type(each) is np.ndarray for each in (*column, *([] if out is None else [out]))):
        return np.stack(column, axis, out=out)
    return as_value(torch.stack(list(map(as_leaf, column)), axis, **{} if out is None else {"out": as_leaf(out)}))


def on_values(function: Callable[..., Leaves]) -> Callable[..., Values]:
    """`function`, which takes and returns leaves, as a function of values."""
    return lambda *given: to_values(function(*map(to_leaves, given)))


def is_unchanged(thing: object) -> bool:
    """Whether the user has put no function of their own in the place of one of the methods of `thing`."""
    cls = type(thing)
    replaced = [value for name, value in vars(thing).items() if callable(value) and callable(getattr(cls, name, None))]
    return all(getattr(each, "__self__", None) is thing and not is_users(each) for each in replaced)
