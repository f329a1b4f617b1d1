"""The two forms of a step's data on the lean path, which is the collector's fast loop, and conversions between them.

Both are flat dicts, in which an entry of a *group* (a nested tensordict) has a tuple as its key. *Leaves* contain
tensors, and *values* contain NumPy arrays. The lean path uses values wherever it can. A simulator's step keeps NumPy's
code in the processor's caches and pushes PyTorch's out, so a small operation takes several times as long on a tensor.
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

from ..._transfer.tensors import fits_numpy

Leaves = dict[NestedKey, Any]
"""A tensor for each key. Any other entry of a tensordict, such as text or a tensorclass, is kept whole."""

Values = dict[NestedKey, Any]
"""Leaves, with an array in the place of each tensor that NumPy can represent. A bfloat16 tensor stays a tensor."""

BATCH_SIZE = "<batch size>"
"""If a group's batch size differs from its parent's, it is stored as an entry: `("agents", BATCH_SIZE)`."""

DONE_FLAGS = ("done", "terminated", "truncated")


class Unsupported(Exception):
    """The lean path can't speed something up. The message is the reason, worded to come after "because"."""


def as_value(leaf: Any) -> Any:
    """Return an array that shares the memory of `leaf`, or `leaf` itself if NumPy can't represent it."""
    if not fits_numpy(leaf):
        return leaf
    return leaf.detach().numpy() if leaf.requires_grad else leaf.numpy()


def as_leaf(value: Any) -> Any:
    """Return a tensor that shares the memory of `value`, or `value` itself if it isn't an array."""
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def to_values(leaves: Leaves) -> Values:
    return {key: as_value(leaf) for key, leaf in leaves.items()}


def to_leaves(values: Values) -> Leaves:
    return {key: as_leaf(value) for key, value in values.items()}


def on_values(function: Callable[..., Leaves]) -> Callable[..., Values]:
    """Wrap `function`, which takes and returns leaves, so that it takes and returns values."""
    return lambda *arguments: to_values(function(*map(to_leaves, arguments)))


def leaves_of(data: TensorDictBase, prefix: tuple[str, ...] = ()) -> Leaves:
    """Flatten `data`, putting `prefix` before each key. Only groups of the exact type `TensorDict` are flattened."""
    leaves: Leaves = {}
    for name, entry in data.items():
        if type(entry) is TensorDict:
            leaves |= leaves_of(entry, (*prefix, name))
            if entry.batch_size != data.batch_size:
                leaves[*prefix, name, BATCH_SIZE] = entry.batch_size
        else:
            key = (*prefix, name) if prefix else name
            leaves[key] = entry
    return leaves


def tensordict_of(leaves: Leaves, shape: torch.Size, device: torch.device | None = None) -> TensorDict:
    """Build a tensordict with the batch size `shape` from `leaves`. This reverses `leaves_of`."""
    entries: Leaves = {}
    groups: dict[str, Leaves] = {}
    for key, leaf in leaves.items():
        if type(key) is not str:
            name = key[0]
            if name not in groups:
                groups[name] = entries.setdefault(name, {})  # Adding the group here keeps the order of the keys.
            inner_key = key[1] if len(key) == 2 else key[1:]
            groups[name][inner_key] = leaf
        elif type(leaf) is Tensor or not is_tensor_collection(leaf):
            entries[key] = leaf
        else:
            entries[key] = leaf.copy()  # An earlier step may share this group, and mustn't see keys that are set later.
    for name, group in groups.items():
        group_shape = group.pop(BATCH_SIZE, shape)
        entries[name] = tensordict_of(group, group_shape, device)
    # The public constructor would check every entry, and these are known to fit.
    return TensorDict._new_unsafe(entries, shape, device, nested=False)


def layout_of(values: Values) -> dict[NestedKey, Any]:
    """Return the dtype and the shape under each key. An entry without a dtype gives its type instead."""
    return {key: (getattr(value, "dtype", type(value)), getattr(value, "shape", None)) for key, value in values.items()}


def copied(value: Any) -> Any:
    """Copy `value` into new memory. The strides are kept, because a kernel's rounding can depend on them."""
    if type(value) is np.ndarray:
        return value.copy("K")
    return value if type(value) is torch.Size else value.clone()


def stack(rows: Sequence[Any], axis: int = 0, out: Any = None) -> Any:
    """Stack `rows` as `np.stack` does. Rows that aren't arrays go through `torch.stack`."""
    are_arrays = set(map(type, rows)) == {np.ndarray} and (out is None or type(out) is np.ndarray)
    if not are_arrays:
        options = {} if out is None else {"out": as_leaf(out)}
        return as_value(torch.stack(list(map(as_leaf, rows)), axis, **options))
    # For small rows, `np.stack` is far slower than `np.array`. A single row needs only a view.
    stacked = np.array(rows) if len(rows) > 1 else rows[0][np.newaxis]
    if axis:
        stacked = np.moveaxis(stacked, 0, axis)
    if out is None:
        return stacked.copy()
    np.copyto(out, stacked)
    return out


def with_errstate(function: Callable[..., Any], **handling: Any) -> Callable[..., Any]:
    """Wrap `function` so that it runs as if under `np.errstate(**handling)`, which is too slow to enter at each step.

    NumPy keeps its error handling in a context variable. That is set once, in a context that is reused for each call.
    """
    context = contextvars.Context()
    context.run(np.seterr, **handling)
    return functools.partial(context.run, function)
