"""`export_policy`: from raw observations to the action, as one `ExportedProgram`."""

from __future__ import annotations

import keyword
import re
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torchrl.data import Bounded
from torchrl.envs import EnvBase, set_exploration_type
from torchrl.envs.utils import ExplorationType

from .. import _upstream
from .._acting.thread_copy import ThreadCopy
from .._builder.policy_inputs import input_keys, missing_inputs
from .._transfer.layers import host_of
from .._transfer.paths import path_of
from .._transfer.tensors import NARROW, narrow
from .._transfer.trees import spec_keys
from .._transforms.casts import DeviceCast
from .any_batch import take_one_or_a_batch
from .front import Front, check_has_no_memory, front_of

_EXAMPLES = 3


def export_policy(env: EnvBase, policy: Any) -> ExportedProgram:
    """`policy` behind the transforms of `env`, with their statistics of this moment, as a program for the CPU.

    Call it as `program.module()(observation=raw)`, with one observation or a batch. A nested key's names are joined by
    `_`, which also stands for any sign that an argument can't have, and a key such as `"0"` becomes `key_0`. It gives
    the deterministic action as the simulator's spec has it, within its bounds; several come as a dict.

    Args:
        env: The env that the policy was trained on, or one that follows its statistics.
        policy: As for `env.rollout`. It is copied, and stays where it is.

    Returns:
        What `torch.export.save` and `torch.onnx.export` take. Loading it needs only PyTorch.

    Raises:
        ValueError: The policy, or a transform that it depends on, has a memory. The message names it.
    """
    if not isinstance(env, EnvBase) or not callable(policy):
        raise TypeError("export_policy takes an env and then a policy: export_policy(env, policy).")
    env = host_of(env)
    for part in policy.modules() if isinstance(policy, nn.Module) else ():
        if hasattr(part, "make_tensordict_primer") and not part.__module__.endswith("exploration"):
            raise ValueError(f"{type(part).__name__} can't be exported: it has a memory. Export a policy without one.")
        if any(map(nn.parameter.is_lazy, part.parameters(recurse=False))):
            raise ValueError(f"{type(part).__name__} has no weights yet. Run the policy once, or load its state.")
    acting = _upstream.as_policy(ThreadCopy().read(policy)(), env)
    found = input_keys(acting, env)
    read = spec_keys(env.observation_spec) if found is None else [key for key in found if key in acting.in_keys]
    program = _Program(front_of(env, read + missing_inputs(acting, found)), acting).eval().requires_grad_(False)

    examples = {name: narrow(program.front.observations[key].zero([_EXAMPLES])) for key, name in program.names.items()}
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC), torch.random.fork_rng(devices=[]):
        program.observed(examples, check=True)
        # The shapes go under the name of `forward`'s `**observations`, so that a key may be called "observations" too.
        shapes = {"observations": {name: {0: Dim.AUTO} for name in examples}}
        exported = torch.export.export(program, (), examples, dynamic_shapes=shapes, strict=False)
    return take_one_or_a_batch(exported)


class _Program(nn.Module):
    def __init__(self, front: Front, policy: Any) -> None:
        super().__init__()
        self.front, self.policy = front, policy
        self.parts = nn.ModuleList(
            each for each in (*front.transforms, *front.inverses) if not isinstance(each, DeviceCast)
        )
        self.names = {key: _name_of(key) for key in spec_keys(front.observations)}
        if len(set(self.names.values())) < len(self.names) or not self.names:
            raise ValueError(f"The observations {list(self.names)} must have names of their own. Rename one of them.")

    def observed(self, observations: dict[str, Tensor], check: bool = False) -> TensorDictBase:
        """What the policy gets, with one dimension for the batch."""
        rows = {}
        for key, name in self.names.items():
            spec = self.front.observations[key]
            value = observations[name].reshape(-1, *spec.shape)
            # A sum takes any dtype, where a trace of `to` would insist on that of the example.
            rows[key] = (value + torch.zeros(1, dtype=torch.float64)).to(spec.dtype)
        data = TensorDict(rows, batch_size=value.shape[:1])
        for transform in self.front.transforms:
            if isinstance(transform, DeviceCast):
                data = data.apply(narrow)
                continue
            if check:
                check_has_no_memory(transform, data)
            data = transform._call(data)
        return data.apply(narrow)

    def forward(self, **observations: Tensor) -> Tensor | dict[str, Tensor]:
        data = self.observed(observations)
        data = self.policy(data)
        for transform in self.front.inverses:
            data = transform._inv_call(data)
        key, name = next(iter(self.names.items()))
        ndim = len(self.front.observations[key].shape)
        column = observations[name].flatten(-ndim).narrow(-1, 0, 1) if ndim else observations[name].unsqueeze(-1)
        actions = {_name_of(key): self._action(key, data, column) for key in spec_keys(self.front.actions)}
        return actions if len(actions) > 1 else next(iter(actions.values()))

    def _action(self, key: NestedKey, data: TensorDictBase, column: Tensor) -> Tensor:
        """Within its bounds, and with a batch dimension only if `column`, which has one number for each frame, has."""
        spec, action = self.front.actions[key], data.get(key)
        if isinstance(spec, Bounded):
            low, high = (end.to(NARROW.get(end.dtype, end.dtype)) for end in spec.space)
            action = action.to(low.dtype).maximum(low).minimum(high)
        for _ in spec.shape[1:]:
            column = column.unsqueeze(-1)
        return action.reshape_as(column * torch.zeros(spec.shape) if spec.shape else column.squeeze(-1))


def _name_of(key: NestedKey) -> str:
    """`key` as an argument's name."""
    name = re.sub(r"\W", "_", "_".join(path_of(key)))
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"key_{name}"
