"""Moving whatever a replay buffer takes: tensors and tensordicts, alone or in lists, tuples and dicts."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from .. import _upstream
from .devices import CPU, is_on_device
from .paths import Path, key_of
from .tensors import move_entries
from .trees import refusing_depth, tensor_leaves, with_leaves


def tensors_in(tree: Any) -> list[Tensor]:
    """Every tensor in `tree`."""
    return [tensor for node in _nodes(tree)[0] for tensor in _leaves(node).values()]


def accelerator_of(tree: Any) -> torch.device | None:
    """The device of the first tensor in `tree` that isn't on the CPU."""
    return next((tensor.device for tensor in tensors_in(tree) if is_on_device(tensor)), None)


def sent(tree: Any, device: torch.device) -> Any:
    """A copy of `tree`'s containers, with its tensors narrowed and on `device`, in one transfer for each dtype."""
    return _moved(tree, device, narrows_all=True)


def brought_down(tree: Any) -> Any:
    """`tree` on the CPU, after one wait at most. What is there already stays as it is, float64 too."""
    return tree if accelerator_of(tree) is None else _moved(tree, CPU, narrows_all=False)


def _moved(tree: Any, device: torch.device, narrows_all: bool) -> Any:
    nodes, layout = _nodes(tree)
    leaves = list(map(_leaves, nodes))
    places = [(each, path) for each in leaves for path, leaf in each.items() if narrows_all or leaf.device != device]
    moved = move_entries([(key_of(path), each[path]) for each, path in places], device)
    for (each, path), leaf in zip(places, moved, strict=True):
        each[path] = leaf
    rebuilt = [
        with_leaves(node, each, device) if _is_data(node) else each.get(("data",), node)
        for node, each in zip(nodes, leaves, strict=True)
    ]
    return _upstream.tree_unflatten(rebuilt, layout)


def _nodes(tree: Any) -> tuple[list[Any], Any]:
    with refusing_depth("This data"):
        return _upstream.tree_flatten(tree, is_leaf=is_tensor_collection)


def _leaves(node: Any) -> dict[Path, Tensor]:
    return {("data",): node} if isinstance(node, Tensor) else tensor_leaves(node) if _is_data(node) else {}


def _is_data(node: Any) -> bool:
    return is_tensor_collection(node) and not is_non_tensor(node)
