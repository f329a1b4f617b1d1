"""A step's data as a plain dict of arrays, and what the lean path may take the place of.

A simulator's step leaves NumPy's code in the processor's caches, and pushes PyTorch's out. So a small operation takes
several times as long on a tensor.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from ... import _upstream
from ..._transfer.tensors import fits_numpy

Values = dict[NestedKey, Any]
"""An array for each key. What NumPy can't hold, such as bfloat16 or text, is as a tensordict has it."""

Leaves = dict[NestedKey, Any]
"""The same with tensors."""

BATCH_SIZE = "<batch size>"
"""Under this name a group keeps a batch size that isn't its parent's, such as one with a dimension for agents."""


class Unsupported(Exception):
    """Something that only TorchRL's own loop can run. The message says what."""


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


def leaves_of(data: TensorDictBase, group: tuple[str, ...] = ()) -> Leaves:
    """A plain group is opened, and gives its batch size too if it has one of its own. Any other stays whole."""
    leaves: Leaves = {}
    for name, value in data.items():
        if type(value) is not TensorDict:
            leaves[(*group, name) if group else name] = value
            continue
        leaves |= leaves_of(value, (*group, name))
        if value.batch_size != data.batch_size:
            leaves[*group, name, BATCH_SIZE] = value.batch_size
    return leaves


def tensordict_of(leaves: Leaves, shape: torch.Size, device: torch.device | None = None) -> TensorDict:
    """The reverse of `leaves_of`. A group that stayed whole is copied, since an earlier frame may hold it."""
    entries: Leaves = {}
    groups: dict[str, Leaves] = {}
    for key, leaf in leaves.items():
        if type(key) is not str:
            groups.setdefault(key[0], entries.setdefault(key[0], {}))[key[1] if len(key) == 2 else key[1:]] = leaf
        else:
            entries[key] = leaf if type(leaf) is Tensor or not is_tensor_collection(leaf) else leaf.copy()
    for name, group in groups.items():
        entries[name] = tensordict_of(group, group.pop(BATCH_SIZE, shape), device)
    return _upstream.plain_tensordict(entries, shape, device)


def layout_of(values: Values) -> dict[Any, Any]:
    return {key: (getattr(each, "dtype", type(each)), getattr(each, "shape", None)) for key, each in values.items()}


def copied(value: Any) -> Any:
    """`value` in memory of its own, with the same strides: a kernel's rounding can depend on them."""
    return value.copy("K") if type(value) is np.ndarray else value if type(value) is torch.Size else value.clone()


def stack(column: Sequence[Any], axis: int = 0, out: Any = None) -> Any:
    """`np.stack`, also for what is no array."""
    if set(map(type, column)) == {np.ndarray} and (out is None or type(out) is np.ndarray):
        stacked = np.array(column) if len(column) > 1 else column[0][None]  # For small rows, np.stack is far slower.
        stacked = np.moveaxis(stacked, 0, axis) if axis else stacked
        if out is not None:
            np.copyto(out, stacked)
        return stacked.copy() if out is None else out
    return as_value(torch.stack(list(map(as_leaf, column)), axis, **{} if out is None else {"out": as_leaf(out)}))


def on_values(function: Callable[..., Leaves]) -> Callable[..., Values]:
    """`function`, which takes and returns leaves, as a function of values."""
    return lambda *given: to_values(function(*map(to_leaves, given)))


def with_errstate(function: Callable[..., Any], **handling: Any) -> Callable[..., Any]:
    """`function` under `np.errstate`, which is entered once, in a context of its own. Entering it is slow."""
    context = contextvars.Context()
    context.run(np.seterr, **handling)
    return functools.partial(context.run, function)
