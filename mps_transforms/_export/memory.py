"""The state that TorchRL declares, as tensors that an exported program takes and returns.

Each class here does the job of one stock transform. The transform keeps its state in itself or in the env's data, and
the class gets it as an argument. Every tensor has one batch dimension.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl import envs
from torchrl.envs import Transform
from torchrl.modules import GRUModule, LSTMModule

from .._transfer.users_code import is_stock

# One step of TorchRL's recurrent modules, written so that it traces for a batch of any size.
#
# Their own `forward` reshapes the tensordict, which fixes the size of the batch in a trace.
# So does PyTorch's fused LSTM.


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


State = dict[NestedKey, Tensor]
"""What one transform remembers, by the key that each tensor belongs to."""


class Memory(Protocol):
    def recall(self, data: TensorDictBase, state: State, is_first: Tensor) -> State:
        """Write into `data` what the transform would, and return the state after this observation.

        `state` is empty in the call that finds out which tensors there are. `is_first` is true at an episode's start.
        """

    def after_policy(self, data: TensorDictBase, state: State) -> State:
        """The state for the next step, given the result of `recall` and what the policy has returned."""
        return state


def memory_of(transform: Transform) -> Memory | None:
    """What stands for `transform` in a program, if it is a stock one with a declared state. It must be in an env."""
    kinds: dict[type, Callable[[Any], Memory]] = {
        envs.InitTracker: _FirstStep,
        envs.TensorDictPrimer: _Primed,
        envs.CatFrames: _Frames,
    }
    kind = kinds.get(type(transform))
    return kind(transform) if kind is not None and is_stock(transform) else None


class _FirstStep(Memory):
    """An `InitTracker`."""

    def __init__(self, tracker: envs.InitTracker) -> None:
        self._specs = {key: tracker.container.observation_spec[key] for key in tracker.init_keys}

    def recall(self, data: TensorDictBase, state: State, is_first: Tensor) -> State:
        for key, spec in self._specs.items():
            data.set(key, is_first.view(-1, *[1] * spec.ndim).expand(-1, *spec.shape))
        return {}


class _Primed(Memory):
    """A `TensorDictPrimer`, whose keys the policy carries from step to step, as a recurrent module does."""

    def __init__(self, primer: envs.TensorDictPrimer) -> None:
        first_frame = primer.container.reset()
        self._first_values = {
            key: first_frame.get(key, spec.zero()).to(spec.dtype) for key, spec in primer.primers.items(True, True)
        }

    def recall(self, data: TensorDictBase, state: State, is_first: Tensor) -> State:
        for key, first_value in self._first_values.items():
            first_values = first_value.expand(*data.shape, *first_value.shape)
            earlier = state.get(key, first_values)
            data.set(key, torch.where(expand_as_right(is_first, earlier), first_values, earlier))
        return {key: data.get(key) for key in self._first_values}

    def after_policy(self, data: TensorDictBase, state: State) -> State:
        return {key: data.get(("next", key), data.get(key, value)) for key, value in state.items()}


class _Frames(Memory):
    """A `CatFrames`. It remembers the frames of its stack but the oldest, which the next frame pushes out."""

    def __init__(self, stacker: envs.CatFrames) -> None:
        self._stacker = stacker

    def recall(self, data: TensorDictBase, state: State, is_first: Tensor) -> State:
        stacker, new_state = self._stacker, {}
        for in_key, out_key in zip(stacker.in_keys, stacker.out_keys, strict=True):
            frame = data.get(in_key, None)
            if frame is None:
                continue
            if stacker.N > 1:
                filler = frame if stacker.padding == "same" else torch.full_like(frame, stacker.padding_value)
                padding = torch.cat([filler] * (stacker.N - 1), stacker.dim)
                earlier = torch.where(expand_as_right(is_first, padding), padding, state.get(in_key, padding))
                stack = torch.cat([earlier, frame], stacker.dim)
                new_state[in_key] = stack.narrow(stacker.dim, frame.shape[stacker.dim], earlier.shape[stacker.dim])
                frame = stack
            data.set(out_key, frame)
        return new_state
