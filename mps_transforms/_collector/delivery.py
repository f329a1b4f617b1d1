"""What every collector of ours does with a finished batch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from .._transfer.trees import tensor_leaves, with_leaves
from .._transforms.casts import SafeDeviceCast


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
