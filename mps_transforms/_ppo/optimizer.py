"""Adam and gradient clipping on one tensor. On MPS, each of their list operations is a kernel for each parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

MAX_GRAD_NORM = 1.0

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdam:
    """It makes `parameters` views of one vector. Its state dict is that of a plain Adam over them."""

    def __init__(self, parameters: Sequence[nn.Parameter], lr: float) -> None:
        self._parameters, self._vector = parameters, parameters_to_vector(parameters).detach()
        vector_to_parameters(self._vector, parameters)
        self._adam = torch.optim.Adam([self._vector], lr, fused=True)

    def set_rate(self, lr: float) -> None:
        self._adam.param_groups[0]["lr"] = lr

    def descend(self, loss: Tensor) -> None:
        gradient = parameters_to_vector(torch.autograd.grad(loss, self._parameters))
        self._vector.grad = gradient.div_((gradient.norm() / MAX_GRAD_NORM).clamp_min(1))
        self._adam.step()

    def state_dict(self) -> dict[str, Any]:
        flat, sizes = self._adam.state_dict(), [each.numel() for each in self._parameters]
        state = {}
        if whole := flat["state"].get(0):
            parts = {name: whole[name].split(sizes) for name in _MOMENTS}
            for index, each in enumerate(self._parameters):
                state[index] = {"step": whole["step"]} | {name: parts[name][index].view_as(each) for name in _MOMENTS}
        return {"state": state, "param_groups": [flat["param_groups"][0] | {"params": list(range(len(sizes)))}]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if parts := [saved["state"][index] for index in sorted(saved["state"])]:
            whole = {name: torch.cat([part[name].flatten() for part in parts]) for name in _MOMENTS}
            self._adam.load_state_dict(self._adam.state_dict() | {"state": {0: whole | {"step": parts[0]["step"]}}})
