"""What every collector of ours does with a finished batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, MultiStep, NonTensor
from torchrl.envs import EnvBase

from .._transfer.crossing import Crossing
from .._transfer.paths import key_of
from .._transfer.tensors import MAX_ELEMENTS
from .._transfer.trees import downloaded, spec_leaves


class Delivery:
    """A collector's `postproc`: it moves the batch once, into memory of its own, then runs the user's `postproc`.

    With `leaves_ids`, the ids of the trajectories stay on the CPU, as in TorchRL when no device to store on is named.
    """

    leaves_ids = False

    def __init__(self, device: torch.device, then: Callable[[TensorDictBase], TensorDictBase] | None) -> None:
        self.crossing = Crossing(device)
        self.goes_first = type(then) is MultiStep  # On the device it would wait three times.
        self.then = then.to(device) if then is not None and hasattr(then, "to") and not self.goes_first else then

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        then = self.then
        if then is not None and self.goes_first:
            batch, then = then(downloaded(batch)), None
        batch = self.send(batch)
        return batch if then is None else then(batch)

    def send(self, batch: TensorDictBase) -> TensorDictBase:
        """A copy, since a leaf that needn't move is still in the collector's buffer, which is used again."""
        if not (self.leaves_ids and "collector" in batch):
            return self.crossing.send(batch, copy=True)
        moved = self.crossing.send(batch.exclude("collector"), copy=True).clear_device_()
        return moved.set("collector", batch["collector"].clone())


def check_batch_size(env: EnvBase, policy: Any, frames: int) -> None:
    """Refuse a batch that is too large for `mps`, before time and memory go into collecting it."""
    members = env.batch_size.numel()
    sizes = [
        (path, leaf, members)
        for spec in (*env.output_spec.values(), *env.input_spec.values())
        for path, leaf in spec_leaves(spec)
    ]
    if isinstance(spec := getattr(policy, "spec", None), Composite):
        sizes += [(path, leaf, spec.shape.numel()) for path, leaf in spec_leaves(spec)]
    for path, leaf, count in sizes:
        each = 0 if isinstance(leaf, NonTensor) or -1 in leaf.shape else math.prod(leaf.shape) // max(count, 1)
        if (total := each * members * math.ceil(frames / members)) > MAX_ELEMENTS:
            raise ValueError(
                f"A batch's {key_of(path)!r} would have {total:,} elements, and MPS can return wrong values past "
                f"{MAX_ELEMENTS:,}. Use frames_per_batch={MAX_ELEMENTS // (each * members) * members} or less, or keep "
                "the frames on the CPU with storing_device='cpu' or replay_buffer=, and act_on='cpu'."
            )
