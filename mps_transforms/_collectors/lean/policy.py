"""`policy_step`: turning a policy into a function for the lean path, which is the collector's fast loop.

The function takes and returns *values*, which are flat dicts of NumPy arrays (*leaves* are such dicts of tensors). A
module is *stock* if it is unmodified TorchRL or PyTorch code. Stock containers are replaced by plain calls of what they
contain. Stock networks and samplers are *recorded*: they run once, and later steps only repeat their tensor operations.
The user's own modules, functions and hooks are called at every step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    AddStateIndependentNormalScale,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    biased_softplus,
    skip_existing,
)
from torch import Tensor, nn
from torchrl import modules as rl
from torchrl.modules.models.utils import SquashDims

from ..._transfer.users_code import is_stock
from .parts import Parts
from .settings import GLOBAL_HOOKS, Settings
from .values import Leaves, Values, as_leaf, as_value, leaves_of, on_values, tensordict_of

PolicyStep = Callable[[Values], Values]

_RECORDABLE_LAYERS = (
    *(nn.Sequential, rl.MLP, nn.Linear, nn.LayerNorm, nn.Identity),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Softplus),
    *(rl.ConvNet, rl.DuelingCnnDQNet, SquashDims, nn.Conv2d, nn.Flatten, nn.LSTM, nn.GRU),
    *(NormalParamExtractor, AddStateIndependentNormalScale, biased_softplus),
)
_DISCARDED_KEY = "_"  # A `TensorDictModule` drops the output that has this key.


def policy_step(policy: Any, shape: torch.Size, parts: Parts) -> PolicyStep:
    """Return the quickest function that does what `policy` does to a tensordict with the batch size `shape`.

    `parts` wraps each module as replaced, recorded or called. A replacement serves only until its `Settings` notice
    that the user has edited the module. After that, the module itself is called.
    """
    on_leaves = _on_leaves(policy, shape)
    original = on_values(on_leaves)
    if policy is None:  # The caller only wants to describe a collector with random actions, and won't run the result.
        return original
    if _is_stock_module(policy):
        if _is_plain_sequence(policy):
            modules = list(policy._module_iter())  # The sequence may keep them in a list or by name.
            steps = [policy_step(module, shape, parts) for module in modules]
            return parts.replaced(Settings(policy, ignoring=modules), functools.partial(_run_in_turn, steps), original)
        if _is_plain_wrapper(policy):
            if _is_recordable_network(policy.module):
                return parts.recorded(on_leaves, policy, "forward")
            direct_call = _DirectCall(policy, original, shape)
            return parts.replaced(Settings(policy, ignoring=[policy.module]), direct_call, original)
        if _is_recordable_module(policy):
            return parts.recorded(on_leaves, policy, "forward")
    name = getattr(policy, "__name__", type(policy).__name__)
    return parts.called(on_leaves, f"the policy's {name}")


def _on_leaves(policy: Callable[[TensorDictBase], Any], shape: torch.Size) -> Callable[[Leaves], Leaves]:
    """Wrap `policy`, which edits its tensordict or returns a new one, as a function of leaves."""

    def call(leaves: Leaves) -> Leaves:
        data = tensordict_of(leaves, shape)
        result = policy(data)
        return leaves_of(data) if result is data else leaves_of(data) | leaves_of(result)

    return call


def _run_in_turn(steps: list[PolicyStep], values: Values) -> Values:
    for step in steps:
        values = step(values)
    return values


class _DirectCall:
    """Stands in for `wrapper`, a `TensorDictModule`, by calling the wrapped module with no tensordict.

    `call_wrapper` runs `wrapper` itself. It is used until a call shows that all inputs and outputs are plain keys.
    """

    def __init__(self, wrapper: TensorDictModule, call_wrapper: PolicyStep, shape: torch.Size) -> None:
        self._module = wrapper.module
        self._in_keys = list(wrapper.in_keys)
        self._out_keys = list(wrapper.out_keys)
        self._call_wrapper = call_wrapper
        self._shape = shape
        self._is_direct = False

    def __call__(self, values: Values) -> Values:
        if not self._is_direct:
            # A key is missing from `values` if it names a nested tensordict, or lies in a tensorclass or a lazy stack.
            has_plain_inputs = all(type(values.get(key)) in (np.ndarray, Tensor) for key in self._in_keys)
            values = self._call_wrapper(values)
            has_plain_outputs = all(key in values or key == _DISCARDED_KEY for key in self._out_keys)
            self._is_direct = has_plain_inputs and has_plain_outputs
            return values
        result = self._module(*[as_leaf(values[key]) for key in self._in_keys])
        outputs = result if isinstance(result, tuple) else (result,)
        if len(outputs) != len(self._out_keys) or any(type(output) is not Tensor for output in outputs):
            # Let a `TensorDictModule` store or refuse this result, such as a dict, without running the module again.
            store_result = TensorDictModule(lambda: result, in_keys=[], out_keys=self._out_keys)
            return on_values(_on_leaves(store_result, self._shape))(values)
        values.update(zip(self._out_keys, map(as_value, outputs), strict=True))
        values.pop(_DISCARDED_KEY, None)
        return values


def _is_stock_module(module: Any) -> bool:
    """Whether `module` is stock, and calling it runs its `forward` and nothing else."""
    if not (isinstance(module, nn.Module) and is_stock(module)):
        return False
    has_hooks = any((module._forward_hooks, module._forward_pre_hooks, *GLOBAL_HOOKS))
    is_compiled = module._compiled_call_impl is not None
    return not (has_hooks or is_compiled or skip_existing())  # In that mode, tensordict may skip a module's `forward`.


def _is_plain_sequence(module: Any) -> bool:
    """Whether `module` is a `TensorDictSequential` that only calls all its modules in turn, on one tensordict."""
    if type(module).forward not in (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward):
        return False
    is_in_place = all(getattr(part, "inplace", None) in (None, True) for part in (module, *module._module_iter()))
    # Only a probabilistic sequence has `_requires_sample`. If that is false, its last module doesn't sample.
    skips_modules = module.partial_tolerant or not getattr(module, "_requires_sample", True)
    return is_in_place and not skips_modules and not module._select_before_return


def _is_plain_wrapper(module: Any) -> bool:
    """Whether `module` is a `TensorDictModule` that passes its inputs by position, and writes all outputs in place."""
    if type(module).forward is not TensorDictModule.forward:
        return False
    has_call_options = module._kwargs is not None or module.method or module.method_kwargs or module._get_kwargs
    keeps_all_outputs = module.out_keys == module.out_keys_source  # They differ after `select_out_keys`.
    return not has_call_options and module.inplace is True and keeps_all_outputs


def _is_recordable_network(network: Any) -> bool:
    """Whether `network` consists only of stock layers that do nothing but tensor operations."""
    if not isinstance(network, nn.Module):
        return False
    return all(type(layer) in _RECORDABLE_LAYERS and _is_stock_module(layer) for layer in network.modules())


def _is_recordable_module(module: Any) -> bool:
    """Whether the stock tensordict module `module` does nothing but tensor operations."""
    if type(module) in (ProbabilisticTensorDictModule, rl.SafeProbabilisticModule):
        # A sampler with its own generator swaps out the global random state while it samples, which isn't recorded.
        return module._generator is None and module._generator_key is None
    if type(module) is rl.EGreedyModule:
        return module.action_mask_key is None  # With a mask, it updates its spec at each step.
    if type(module) in (rl.LSTMModule, rl.GRUModule):
        return all(_is_recordable_network(child) for child in module.children())
    return type(module) in (rl.QValueModule, rl.TanhModule)
