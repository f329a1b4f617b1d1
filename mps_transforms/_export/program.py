"""Tracing a `Step` into the program that the user gets: observations by keyword, and the state as one flat vector."""

from __future__ import annotations

import keyword
import re
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from .. import _upstream
from .._transfer.paths import path_of
from .._transfer.tensors import narrow
from .._transfer.trees import spec_keys
from .step import Slot, Step

# Letting an exported program take its inputs with or without a batch dimension, which a trace can't express.


def take_one_or_a_batch(program: ExportedProgram) -> ExportedProgram:
    """Change `program`, which reshapes each input into a batch first, to ask nothing of an input's own shape."""
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    for node in inputs:
        batch = next(user for user in node.users if user.target is torch.ops.aten.reshape.default)
        inputs[-1].append(batch)
        for user in list(node.users):
            if user.target is torch.ops.aten.sym_size.int:
                user.replace_input_with(node, batch)
    _upstream.forget_input_shapes(program, inputs)
    program.graph_module.recompile()
    return program


MEMORY = "memory"

_EXAMPLES = 3  # A trace would take a batch of 0 or 1 as the only size.


def argument_name(key: NestedKey) -> str:
    """`key` as the name of an argument."""
    name = re.sub(r"\W", "_", "_".join(path_of(key)))
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"key_{name}"


def trace(step: Step, keys: list[NestedKey], state: dict[Slot, Tensor]) -> ExportedProgram:
    """A program that takes the observations `keys`, and a memory for tensors like those in `state`."""
    program = _Program(step, keys, state).eval().requires_grad_(False)
    examples = {name: narrow(step.front.observations[key].zero([_EXAMPLES])) for key, name in program.names.items()}
    if state:
        examples[MEMORY] = torch.zeros(_EXAMPLES, sum(program.sizes))
    # The shapes go under the name of `forward`'s `**inputs`, so that a key may be called "inputs" too.
    shapes = {"inputs": {name: {0: Dim.AUTO} for name in examples}}
    return take_one_or_a_batch(torch.export.export(program, (), examples, dynamic_shapes=shapes, strict=False))


def inputs_that_matter(
    step: Step, observations: dict[NestedKey, Tensor], state: dict[Slot, Tensor]
) -> tuple[list[NestedKey], list[Slot]]:
    """The observations and the slots of the state on which an action depends, in this step or a later one."""
    tensors = tuple(value.clone() for value in (*observations.values(), *state.values()))
    traced = torch.export.export(_WithFlatArguments(step, list(observations), list(state)), tensors, strict=False)
    traced = traced.run_decompositions({})  # This turns writes in place into new values, which the graph shows.
    nodes = {node.name: node for node in traced.graph.nodes}
    inputs = [nodes[name] for name in traced.graph_signature.user_inputs]
    outputs = [nodes[name] for name in traced.graph_signature.user_outputs]
    state_inputs = inputs[len(observations) :]
    next_value_of = dict(zip(state_inputs, outputs[: len(state)], strict=True))

    needed, pending = set(), outputs[len(state) :]
    while pending:
        node = pending.pop()
        if node not in needed:
            needed.add(node)
            pending += node.all_input_nodes
            if node in next_value_of:
                pending.append(next_value_of[node])
    keys = [key for key, node in zip(observations, inputs, strict=False) if node in needed]
    return keys, [slot for slot, node in zip(state, state_inputs, strict=True) if node in needed]


class _WithFlatArguments(nn.Module):
    """Takes the observations and then the state, and returns the next state and then the actions."""

    def __init__(self, step: Step, keys: list[NestedKey], slots: list[Slot]) -> None:
        super().__init__()
        self.step, self.keys, self.slots = step, keys, slots

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        observations = dict(zip(self.keys, tensors, strict=False))
        state = dict(zip(self.slots, tensors[len(self.keys) :], strict=True))
        outcome = self.step(observations, state)
        return *(outcome.state[slot] for slot in self.slots), *outcome.actions.values()


class _Program(nn.Module):
    def __init__(self, step: Step, keys: list[NestedKey], state: dict[Slot, Tensor]) -> None:
        super().__init__()
        self.step = step
        self.names = {key: argument_name(key) for key in keys}
        self.layout = {slot: (value.shape[1:], value.dtype) for slot, value in state.items()}
        self.sizes = [shape.numel() for shape, _ in self.layout.values()]
        arguments = [*self.names.values(), *([MEMORY] if state else [])]
        if len(set(arguments)) < len(arguments):
            raise ValueError(f"The program's arguments {arguments} must have names of their own. Rename one of them.")

    def forward(self, **inputs: Tensor) -> Any:
        state = self._unpacked(inputs[MEMORY]) if self.layout else {}
        outcome = self.step(self._observations(inputs), state)
        column = self._column(inputs)
        specs = self.step.front.actions
        actions = {
            argument_name(key): _shaped(outcome.actions[key], specs[key].shape, column) for key in spec_keys(specs)
        }
        action = actions if len(actions) > 1 else next(iter(actions.values()))
        if not self.layout:
            return action
        pieces = [outcome.state[slot].reshape(-1, size) for slot, size in zip(self.layout, self.sizes, strict=True)]
        memory = torch.cat([piece.to(torch.float32) for piece in pieces], -1)
        return action, _shaped(memory, memory.shape[1:], column)

    def _observations(self, inputs: dict[str, Tensor]) -> dict[NestedKey, Tensor]:
        """The observations as a batch, in the simulator's dtypes. Zeros stand for those that no action depends on."""
        specs, observations = self.step.front.observations, {}
        for key, name in self.names.items():
            batch = inputs[name].reshape(-1, *specs[key].shape)
            observations[key] = _as_dtype(batch, specs[key].dtype)
        for key, zero in specs.zero().items(True, True):
            if key not in observations and isinstance(zero, Tensor):
                observations[key] = zero.expand(batch.shape[0], *zero.shape)
        return observations

    def _unpacked(self, memory: Tensor) -> dict[Slot, Tensor]:
        pieces = memory.reshape(-1, sum(self.sizes)).split(self.sizes, -1)
        return {
            slot: _as_dtype(piece.reshape(-1, *shape), dtype)
            for (slot, (shape, dtype)), piece in zip(self.layout.items(), pieces, strict=True)
        }

    def _column(self, inputs: dict[str, Tensor]) -> Tensor:
        """One number for each frame. Its shape is `(1,)` if the caller gave one frame, and `(n, 1)` for a batch."""
        key, name = next(iter(self.names.items()))
        frame_dims = len(self.step.front.observations[key].shape)
        return inputs[name].flatten(-frame_dims).narrow(-1, 0, 1) if frame_dims else inputs[name].unsqueeze(-1)


def _as_dtype(value: Tensor, dtype: torch.dtype) -> Tensor:
    """A sum takes any dtype, where a trace of `to` alone would insist on the dtype of the example."""
    return (value + torch.zeros(1, dtype=torch.float64)).to(dtype)


def _shaped(batch: Tensor, frame_shape: torch.Size, column: Tensor) -> Tensor:
    """`batch` with a batch dimension only if `column` has one."""
    if not frame_shape:
        return batch.reshape_as(column.squeeze(-1))
    for _ in frame_shape[1:]:
        column = column.unsqueeze(-1)
    return batch.reshape_as(column * torch.zeros(frame_shape))
