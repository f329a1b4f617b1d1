"""Versions of TorchRL's stateful transforms and recurrent modules that `export_policy` can trace.

An exported program is a pure function, so its caller passes in all state, as the argument `memory=`. `InitTracker`,
`TensorDictPrimer` and `CatFrames` keep state in themselves or in the env's data. Each has a `StatelessEquivalent`
here, which does the same job but takes the state as an argument. Every tensor has one batch dimension.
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

TransformState = dict[NestedKey, Tensor]
"""What one transform remembers between steps, by the key of the data that each tensor belongs to."""


class StatelessEquivalent(Protocol):
    """Does the job of one stateful transform, and keeps no state itself."""

    def before_policy(self, data: TensorDictBase, state: TransformState, is_first: Tensor) -> TransformState:
        """Write into `data` what the transform would write, and return the state after this observation.

        `is_first` is true for each env whose episode starts, and the old state of such an env is ignored. `state` may
        be empty if all episodes start. The export makes such a call to find out which tensors the state has.
        """

    def after_policy(self, data: TensorDictBase, state: TransformState) -> TransformState:
        """Return the state for the next step, given the policy's output `data` and the state from `before_policy`."""
        return state


def stateless_equivalent_of(transform: Transform) -> StatelessEquivalent | None:
    """Return the equivalent of `transform`, which must be in an env, or `None` if there is no equivalent.

    A subclass or a patched transform has none, since it may behave differently than TorchRL's own.
    """
    equivalent_classes: dict[type, Callable[[Any], StatelessEquivalent]] = {
        envs.InitTracker: _StatelessInitTracker,
        envs.TensorDictPrimer: _StatelessPrimer,
        envs.CatFrames: _StatelessCatFrames,
    }
    equivalent_class = equivalent_classes.get(type(transform))
    if equivalent_class is None or not is_stock(transform):
        return None
    return equivalent_class(transform)


class _StatelessInitTracker(StatelessEquivalent):
    """Writes `is_first` under the keys of an `InitTracker`, such as `"is_init"`."""

    def __init__(self, tracker: envs.InitTracker) -> None:
        self._specs = {key: tracker.container.observation_spec[key] for key in tracker.init_keys}

    def before_policy(self, data: TensorDictBase, state: TransformState, is_first: Tensor) -> TransformState:
        for key, spec in self._specs.items():
            singleton_dims = [1] * spec.ndim
            data.set(key, is_first.view(-1, *singleton_dims).expand(-1, *spec.shape))
        return {}


class _StatelessPrimer(StatelessEquivalent):
    """Carries the keys of a `TensorDictPrimer` from step to step, such as the hidden state of a recurrent module."""

    def __init__(self, primer: envs.TensorDictPrimer) -> None:
        reset_data = primer.container.reset()
        self._initial_values = {
            key: reset_data.get(key, spec.zero()).to(spec.dtype) for key, spec in primer.primers.items(True, True)
        }

    def before_policy(self, data: TensorDictBase, state: TransformState, is_first: Tensor) -> TransformState:
        for key, initial_value in self._initial_values.items():
            initial_batch = initial_value.expand(*data.shape, *initial_value.shape)
            carried = state.get(key, initial_batch)
            data.set(key, torch.where(expand_as_right(is_first, carried), initial_batch, carried))
        return {key: data.get(key) for key in self._initial_values}

    def after_policy(self, data: TensorDictBase, state: TransformState) -> TransformState:
        """Take each value from `("next", key)`, where a recurrent module writes it, or else from `key` itself."""
        next_state = {}
        for key, old_value in state.items():
            current_value = data.get(key, old_value)
            next_state[key] = data.get(("next", key), current_value)
        return next_state


class _StatelessCatFrames(StatelessEquivalent):
    """Stacks the last N frames, as `CatFrames` does. The state is the last N - 1 frames."""

    def __init__(self, cat_frames: envs.CatFrames) -> None:
        self._cat_frames = cat_frames

    def before_policy(self, data: TensorDictBase, state: TransformState, is_first: Tensor) -> TransformState:
        cat_frames = self._cat_frames
        dim = cat_frames.dim
        new_state = {}
        for in_key, out_key in zip(cat_frames.in_keys, cat_frames.out_keys, strict=True):
            frame = data.get(in_key, None)
            if frame is None:
                continue
            if cat_frames.N <= 1:
                data.set(out_key, frame)
                continue
            padding_frame = frame if cat_frames.padding == "same" else torch.full_like(frame, cat_frames.padding_value)
            padding = torch.cat([padding_frame] * (cat_frames.N - 1), dim)
            past_frames = torch.where(expand_as_right(is_first, padding), padding, state.get(in_key, padding))
            stack = torch.cat([past_frames, frame], dim)
            new_state[in_key] = stack.narrow(dim, frame.shape[dim], past_frames.shape[dim])  # Drop the oldest frame.
            data.set(out_key, stack)
        return new_state


def make_recurrent_modules_traceable(policy: Any) -> None:
    """Change each `LSTMModule` and `GRUModule` in `policy`, so that a trace of it works for a batch of any size.

    Their own `forward` reshapes the tensordict, which fixes the batch size in a trace, and so does PyTorch's fused
    LSTM. The modules are changed in place, so `policy` must be a copy.
    """
    modules: list[Any] = list(policy.modules()) if isinstance(policy, nn.Module) else []
    for module in modules:
        if type(module).forward in (LSTMModule.forward, GRUModule.forward):
            module.make_python_based().eval()
            module.forward = types.MethodType(_forward_one_step, module)


def _forward_one_step(module: LSTMModule | GRUModule, data: TensorDictBase) -> TensorDictBase:
    """Do what the module's own `forward` does for a single time step."""
    input_key, *other_in_keys = module.in_keys
    output_key, *next_state_keys = module.out_keys  # An LSTM has two state tensors, and a GRU has one.
    state_keys = other_in_keys[: len(next_state_keys)]  # The in-key after these is "is_init".
    is_first = data["is_init"].view(-1, 1, 1)
    # The data has a state as (batch, layer, feature), and the network takes it as (layer, batch, feature).
    states = [torch.where(is_first, 0, data[key]).transpose(0, 1) for key in state_keys]
    sequence = data[input_key].unsqueeze(1)
    if isinstance(module, LSTMModule):
        output, next_states = module.lstm(sequence, tuple(states))
    else:
        output, hidden = module.gru(sequence, states[0])
        next_states = [hidden]
    data.set(output_key, output.squeeze(1))
    for key, state in zip(next_state_keys, next_states, strict=True):
        data.set(key, state.transpose(0, 1))
    return data
