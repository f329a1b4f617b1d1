"""What every collector of ours does with a finished batch and with its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from .._transfer.devices import CPU, is_on_device
from .._transfer.tensors import move
from .._transfer.trees import tensor_leaves, with_leaves
from .._transforms.casts import SafeDeviceCast
from .._upstream import tree_flatten, tree_unflatten


class Delivery:
    """A collector's `postproc`: it moves the batch once, into memory of its own, then runs the user's `postproc`."""

    def __init__(self, device: torch.device, then: Callable[[TensorDictBase], TensorDictBase] | None) -> None:
        self.cast = SafeDeviceCast(device)
        self.then = then.to(device) if then is not None and hasattr(then, "to") else then

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        originals = tensor_leaves(batch)
        leaves = self.cast._send(dict(originals), lambda path: True)
        # A leaf that didn't move is still in the collector's buffer, which the next batch overwrites.
        leaves = {path: leaf.clone() if leaf is originals[path] else leaf for path, leaf in leaves.items()}
        batch = with_leaves(batch, leaves, self.cast.device)
        return batch if self.then is None else self.then(batch)


def portable(state: Any) -> Any:
    """A copy of a state dict with every tensor on the CPU, so that it loads on any machine."""
    values, layout = tree_flatten(state)
    tensors = [value.detach() for value in values if isinstance(value, Tensor)]
    copies = (new.clone() if new is old else new for old, new in zip(tensors, _to_host(tensors), strict=True))
    return tree_unflatten([next(copies) if isinstance(value, Tensor) else value for value in values], layout)


def refuse_background(uses_device: bool) -> None:
    """`start()` collects on a second thread, which must not use the device."""
    if uses_device:
        raise RuntimeError(
            "collector.start() would read the policy on the device from a second thread, and MPS supports one. "
            "Iterate over the collector instead, or pass num_collectors=1 to collect in a worker process."
        )


def _to_host(tensors: list[Tensor]) -> list[Tensor]:
    moved = iter(move([tensor for tensor in tensors if is_on_device(tensor)], CPU))
    return [next(moved) if is_on_device(tensor) else tensor for tensor in tensors]  # Statistics stay in float64.
