"""Tracing a `Step` into the `ExportedProgram` that `export_policy` returns.

A `Step` is a module that takes a dict of observations and a dict of state tensors, all with one batch dimension, and
returns the actions and the next state. The program has a simpler interface. It takes each observation as a keyword
argument, and the whole state as one flat float32 vector, the *memory*. It takes either a batch or a single *frame*,
which is the data of one env with no batch dimension.
"""

from __future__ import annotations

import keyword
import re
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torch._dynamo.source import ConstantSource
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimDynamic

from .._transfer.paths import path_of
from .._transfer.tensors import narrow
from .._transfer.trees import spec_keys
from .step import State, StateKey, Step

MEMORY = "memory"
"""The name of the program's argument for the memory."""

_EXAMPLE_BATCH_SIZE = 3  # With an example batch of 0 or 1, `torch.export` would allow only that size.


def trace(step: Step, keys: list[NestedKey], example_state: State) -> ExportedProgram:
    """Trace a program that takes the observations `keys`, and a memory unless `example_state` is empty."""
    module = _WithUserInterface(step, keys, example_state).eval().requires_grad_(False)
    examples = {}
    for key, name in module.argument_names.items():
        zeros = step.parts.observation_spec[key].zero([_EXAMPLE_BATCH_SIZE])
        examples[name] = narrow(zeros)  # A float64 example becomes float32.
    if example_state:
        examples[MEMORY] = torch.zeros(_EXAMPLE_BATCH_SIZE, sum(module.state_sizes))
    # Nest the shapes under the name of `forward`'s `**inputs`. Otherwise a key called "inputs" would be misread.
    dynamic_shapes = {"inputs": {name: {0: Dim.AUTO} for name in examples}}
    program = torch.export.export(module, (), examples, dynamic_shapes=dynamic_shapes, strict=False)
    _allow_single_frames(program)
    return program


def argument_name(key: NestedKey) -> str:
    """Turn `key` into a Python identifier, which names its argument or its result in the program."""
    name = re.sub(r"\W", "_", "_".join(path_of(key)))
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"key_{name}"


def find_needed_inputs(
    step: Step, observations: dict[NestedKey, Tensor], state: State
) -> tuple[list[NestedKey], State]:
    """Find the observations and the state tensors on which an action depends, in this step or in a later step.

    Trace `step` on these example inputs, and walk the graph backwards from the actions. Return the keys of the
    observations that the walk reaches, and the part of `state` that it reaches.
    """
    module = _WithFlatArguments(step, list(observations), list(state))
    tensors = tuple(value.clone() for value in (*observations.values(), *state.values()))
    traced = torch.export.export(module, tensors, strict=False)
    traced = traced.run_decompositions({})  # In-place writes become new values, so the graph's edges show them.
    nodes = {node.name: node for node in traced.graph.nodes}
    inputs = [nodes[name] for name in traced.graph_signature.user_inputs]
    outputs = [nodes[name] for name in traced.graph_signature.user_outputs]
    observation_inputs, state_inputs = inputs[: len(observations)], inputs[len(observations) :]
    state_outputs, action_outputs = outputs[: len(state)], outputs[len(state) :]
    state_output_by_input = dict(zip(state_inputs, state_outputs, strict=True))

    needed_nodes = set()
    to_visit = list(action_outputs)
    while to_visit:
        node = to_visit.pop()
        if node in needed_nodes:
            continue
        needed_nodes.add(node)
        to_visit += node.all_input_nodes
        if node in state_output_by_input:  # This state came out of the previous step, so its sources are needed too.
            to_visit.append(state_output_by_input[node])
    needed_keys = [key for key, node in zip(observations, observation_inputs, strict=True) if node in needed_nodes]
    needed_state = {key: state[key] for key, node in zip(state, state_inputs, strict=True) if node in needed_nodes}
    return needed_keys, needed_state


class _WithFlatArguments(nn.Module):
    """A step that takes the observations and then the state, and returns the next state and then the actions."""

    def __init__(self, step: Step, keys: list[NestedKey], state_keys: list[StateKey]) -> None:
        super().__init__()
        self.step = step
        self.keys = keys
        self.state_keys = state_keys

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        observations = dict(zip(self.keys, tensors[: len(self.keys)], strict=True))
        state = dict(zip(self.state_keys, tensors[len(self.keys) :], strict=True))
        result = self.step(observations, state)
        next_state = [result.state[key] for key in self.state_keys]
        return *next_state, *result.actions.values()


class _WithUserInterface(nn.Module):
    """A step with the program's interface, as the top of this file describes it.

    A trace can't branch on the number of dimensions. So each input is reshaped into a batch, where a single frame
    becomes a batch of 1, and each result gets its final shape by broadcasting against an input.
    """

    def __init__(self, step: Step, keys: list[NestedKey], example_state: State) -> None:
        super().__init__()
        self.step = step
        self.argument_names = {key: argument_name(key) for key in keys}
        # The memory is these tensors, flattened and concatenated in this order.
        self.state_shapes = {key: value.shape[1:] for key, value in example_state.items()}
        self.state_dtypes = {key: value.dtype for key, value in example_state.items()}
        self.state_sizes = [shape.numel() for shape in self.state_shapes.values()]
        arguments = list(self.argument_names.values())
        if example_state:
            arguments.append(MEMORY)
        if len(set(arguments)) < len(arguments):
            raise ValueError(f"The program's arguments {arguments} must have names of their own. Rename one of them.")

    def forward(self, **inputs: Tensor) -> Any:
        state = self._unpack_memory(inputs[MEMORY]) if self.state_shapes else {}
        result = self.step(self._batch_observations(inputs), state)
        template = self._batch_template(inputs)
        specs = self.step.parts.action_spec
        actions = {}
        for key in spec_keys(specs):
            actions[argument_name(key)] = _match_batch_dim(result.actions[key], specs[key].shape, template)
        action = actions if len(actions) > 1 else next(iter(actions.values()))
        if not self.state_shapes:
            return action
        memory = self._pack_memory(result.state)
        return action, _match_batch_dim(memory, memory.shape[1:], template)

    def _batch_observations(self, inputs: dict[str, Tensor]) -> dict[NestedKey, Tensor]:
        """Return all observations as batches, in the dtypes of their specs.

        The program has no argument for an observation that no action depends on. A transform may still read that
        observation, so it is filled with zeros.
        """
        specs = self.step.parts.observation_spec
        observations = {}
        for key, name in self.argument_names.items():
            batch = inputs[name].reshape(-1, *specs[key].shape)
            observations[key] = _convert_any_dtype(batch, specs[key].dtype)
        batch_size = batch.shape[0]  # There is at least one argument, and all have the same batch size.
        for key, zeros in specs.zero().items(True, True):
            if key not in observations and isinstance(zeros, Tensor):
                observations[key] = zeros.expand(batch_size, *zeros.shape)
        return observations

    def _unpack_memory(self, memory: Tensor) -> State:
        pieces = memory.reshape(-1, sum(self.state_sizes)).split(self.state_sizes, -1)
        state = {}
        for key, piece in zip(self.state_shapes, pieces, strict=True):
            state[key] = _convert_any_dtype(piece.reshape(-1, *self.state_shapes[key]), self.state_dtypes[key])
        return state

    def _pack_memory(self, state: State) -> Tensor:
        pieces = [state[key].reshape(-1, size) for key, size in zip(self.state_shapes, self.state_sizes, strict=True)]
        return torch.cat([piece.to(torch.float32) for piece in pieces], -1)

    def _batch_template(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return a tensor of shape `(1,)` if the caller gave a single frame, or `(n, 1)` for a batch of n.

        It is the first number of each frame of the first observation. Only its shape matters.
        """
        key, name = next(iter(self.argument_names.items()))
        frame_dims = len(self.step.parts.observation_spec[key].shape)
        if frame_dims == 0:
            return inputs[name].unsqueeze(-1)
        return inputs[name].flatten(-frame_dims).narrow(-1, 0, 1)


def _convert_any_dtype(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `value` to `dtype`, in such a way that the traced program accepts a `value` of any dtype.

    A traced `to` asserts that its input has the dtype of the example. An addition asserts nothing, and adding a
    float64 zero promotes every real dtype to float64. So `to` always gets the dtype that it was traced with.
    """
    return (value + torch.zeros(1, dtype=torch.float64)).to(dtype)


def _match_batch_dim(batch: Tensor, frame_shape: torch.Size, template: Tensor) -> Tensor:
    """Reshape `batch` to `frame_shape` if `template` has the shape `(1,)`, or to `(n, *frame_shape)` for `(n, 1)`."""
    if not frame_shape:
        return batch.reshape_as(template.squeeze(-1))
    for _ in range(len(frame_shape) - 1):  # Give the template a dimension of size 1 for each dimension of a frame.
        template = template.unsqueeze(-1)
    return batch.reshape_as(template * torch.zeros(frame_shape))  # The product broadcasts to the shape that is wanted.


def _allow_single_frames(program: ExportedProgram) -> None:
    """Edit `program`, which was traced on a batch, so that it also accepts inputs with no batch dimension.

    `torch.export` has no way to declare an optional dimension. The graph already reshapes each input into a batch, so
    it is enough to stop it from reading or checking the shape of the input itself.
    """
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    for node in inputs:
        # Read the batch size from the reshaped input. The reshape must come first, so move it to just after the inputs.
        reshaped = next(user for user in node.users if user.target is torch.ops.aten.reshape.default)
        inputs[-1].append(reshaped)
        for user in list(node.users):
            if user.target is torch.ops.aten.sym_size.int:
                user.replace_input_with(node, reshaped)

    # `program.module()` checks each input size that is a constant, or that shares its symbol with another size. So give
    # each size a new symbol. Only the first input's batch size keeps its symbol, which the rest of the graph refers to.
    for node in inputs:
        first_dim = 1 if node is inputs[0] else 0
        _give_sizes_new_symbols(program, node, first_dim)
    program._guards_code = []  # These are further checks of the input shapes, as Python source.
    program.graph_module.recompile()


def _give_sizes_new_symbols(program: ExportedProgram, node: torch.fx.Node, first_dim: int) -> None:
    """Make each size of the input `node`, from `first_dim` on, a dynamic size that is unrelated to any other."""
    fake_tensor = node.meta["val"]  # `torch.export` describes an input by a tensor that has a shape and no data.
    shape_env = fake_tensor.fake_mode.shape_env
    sizes = list(fake_tensor.shape)
    for dim in range(first_dim, fake_tensor.ndim):
        example_size = sizes[dim].node.hint if isinstance(sizes[dim], torch.SymInt) else sizes[dim]
        source = ConstantSource(f"{node.name}_{dim}")
        symbol = shape_env.create_symbol(example_size, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        sizes[dim] = shape_env.create_symintnode(symbol, hint=example_size, source=source)
        program.range_constraints[symbol] = shape_env.var_to_range[symbol]
    with fake_tensor.fake_mode:
        node.meta["val"] = fake_tensor.new_empty(sizes)
