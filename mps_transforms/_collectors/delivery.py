"""Moving a collector's finished batch to the device where the user wants it, and checking that it will fit there."""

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
    """The `postproc` that `make_collector` gives to TorchRL. It copies the batch to `device`, then runs the user's own.

    Attributes:
        crossing: Does the copying. It converts float64 to float32, and makes one transfer for each dtype.
        keeps_ids_on_cpu: Whether trajectory ids stay on the CPU, as in TorchRL without a `storing_device`.
            `mps_transforms.install()` sets this, so that a program written for TorchRL finds them where it expects.
    """

    keeps_ids_on_cpu = False

    def __init__(self, device: torch.device, postproc: Callable[[TensorDictBase], TensorDictBase] | None) -> None:
        self.crossing = Crossing(device)
        # On the GPU, a `MultiStep` would synchronise three times. So it runs on the CPU, before the copy.
        self._runs_on_cpu = type(postproc) is MultiStep
        if postproc is not None and hasattr(postproc, "to") and not self._runs_on_cpu:
            postproc = postproc.to(device)
        self._postproc = postproc

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if self._postproc is None:
            return self.send(batch)
        if self._runs_on_cpu:
            return self.send(self._postproc(downloaded(batch)))
        return self._postproc(self.send(batch))

    def send(self, batch: TensorDictBase) -> TensorDictBase:
        """Copy `batch` to the device. A tensor that is there already is copied too, since the collector reuses it."""
        if not (self.keeps_ids_on_cpu and "collector" in batch):
            return self.crossing.send(batch, copy=True)
        moved = self.crossing.send(batch.exclude("collector"), copy=True)
        moved.clear_device_()  # Otherwise `set` would move the ids to the tensordict's device.
        return moved.set("collector", batch["collector"].clone())


def check_batch_size(env: EnvBase, policy: Any, frames: int) -> None:
    """Refuse a batch with a tensor that is too large for `mps`, before time and memory go into collecting it."""
    num_envs = env.batch_size.numel()
    steps = math.ceil(frames / num_envs)
    specs = [(spec, num_envs) for spec in (*env.output_spec.values(), *env.input_spec.values())]
    policy_spec = getattr(policy, "spec", None)
    if isinstance(policy_spec, Composite):
        specs.append((policy_spec, policy_spec.shape.numel()))  # It may lack the env's batch dimensions.
    for spec, frames_in_spec in specs:
        for path, leaf in spec_leaves(spec):
            if isinstance(leaf, NonTensor) or -1 in leaf.shape:  # Its size isn't known in advance.
                continue
            elements_per_frame = math.prod(leaf.shape) // max(frames_in_spec, 1)
            elements_per_step = elements_per_frame * num_envs
            if elements_per_step * steps > MAX_ELEMENTS:
                most_frames = MAX_ELEMENTS // elements_per_step * num_envs
                raise ValueError(
                    f"A batch's {key_of(path)!r} would have {elements_per_step * steps:,} elements, and MPS can return "
                    f"wrong values past {MAX_ELEMENTS:,}. Use frames_per_batch={most_frames} or less, or keep the "
                    "frames on the CPU with storing_device='cpu' or replay_buffer=, and act_on='cpu'."
                )
