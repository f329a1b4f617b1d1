"""One step of TorchRL's recurrent modules, written so that it traces for a batch of any size.

Their own `forward` reshapes the tensordict, which fixes the size of the batch in a trace. So does PyTorch's fused LSTM.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.modules import GRUModule, LSTMModule


def make_cells_traceable(policy: Any) -> None:
    """Change each `LSTMModule` and `GRUModule` in `policy`, which must be a copy."""
    parts: list[Any] = list(policy.modules()) if isinstance(policy, nn.Module) else []
    for part in parts:
        if type(part).forward in (LSTMModule.forward, GRUModule.forward):
            part.make_python_based().eval()
            part.forward = types.MethodType(_one_step, part)


def _one_step(module: LSTMModule | GRUModule, data: TensorDictBase) -> TensorDictBase:
    state_keys = module.out_keys[1:]
    is_first = data["is_init"].view(-1, 1, 1)
    # The data has a state as (batch, layer, feature), and the cell takes it as (layer, batch, feature).
    states = [torch.where(is_first, 0, data[key]).transpose(0, 1) for key in module.in_keys[1 : 1 + len(state_keys)]]
    sequence = data[module.in_keys[0]].unsqueeze(1)
    if isinstance(module, LSTMModule):
        output, states = module.lstm(sequence, tuple(states))
    else:
        output, state = module.gru(sequence, states[0])
        states = [state]
    data.set(module.out_keys[0], output.squeeze(1))
    for key, state in zip(state_keys, states, strict=True):
        data.set(key, state.transpose(0, 1))
    return data
