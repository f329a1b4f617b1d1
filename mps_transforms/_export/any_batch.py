"""Letting an exported program take its inputs with or without a batch dimension, which a trace can't express."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram

from .. import _upstream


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
