"""A policy as a function of values. The user's modules, functions and hooks run at every step."""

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
from torchrl.modules import (
    MLP,
    ConvNet,
    DuelingCnnDQNet,
    EGreedyModule,
    GRUModule,
    LSTMModule,
    QValueModule,
    SafeProbabilisticModule,
    TanhModule,
)
from torchrl.modules.models.utils import SquashDims

from ... import _upstream
from ..._transfer.users_code import is_stock
from .parts import Parts
from .settings import Settings
from .values import Leaves, Values, as_leaf, as_value, leaves_of, on_values, tensordict_of

Step = Callable[[Values], Values]

_SAMPLERS = (ProbabilisticTensorDictModule, SafeProbabilisticModule)
_LAYERS = (
    *(nn.Sequential, MLP, nn.Linear, nn.LayerNorm, nn.Identity),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Softplus),
    *(ConvNet, DuelingCnnDQNet, SquashDims, nn.Conv2d, nn.Flatten, nn.LSTM, nn.GRU),
    *(NormalParamExtractor, AddStateIndependentNormalScale, biased_softplus),
)


def step_of(policy: Any, shape: torch.Size, parts: Parts) -> Step:
    """What to call for one action."""
    whole, name = _as_it_is(policy, shape), f"the policy's {getattr(policy, '__name__', type(policy).__name__)}"
    if not _is_stock(policy):
        return on_values(whole) if policy is None else parts.as_it_is(whole, name)
    if _is_sequence(policy):
        members = _upstream.parts_of(policy)
        in_turn = functools.partial(_in_turn, [step_of(member, shape, parts) for member in members])
        return parts.replaced(Settings(policy, members), in_turn, on_values(whole))
    if type(policy).forward is TensorDictModule.forward and _upstream.calls_by_position(policy):
        if _is_pure_network(policy.module):
            return parts.recorded(whole, policy, "policy")
        direct = _Wrapper(policy, on_values(whole), shape)
        return parts.replaced(Settings(policy, [policy.module]), direct, on_values(whole))
    return parts.recorded(whole, policy, "policy") if _is_pure(policy) else parts.as_it_is(whole, name)


def _in_turn(steps: list[Step], values: Values) -> Values:
    for step in steps:
        values = step(values)
    return values


def _as_it_is(policy: Callable[[TensorDictBase], Any], shape: torch.Size) -> Callable[[Leaves], Leaves]:
    def step(leaves: Leaves) -> Leaves:
        result = policy(given := tensordict_of(leaves, shape))
        return leaves_of(given) if result is given else leaves_of(given) | leaves_of(result)

    return step


class _Wrapper:
    """A `TensorDictModule`: its first call checks the outputs, and later ones go straight to what it wraps."""

    def __init__(self, wrapper: TensorDictModule, whole: Step, shape: torch.Size) -> None:
        self._module, self._reads, self._writes = wrapper.module, list(wrapper.in_keys), list(wrapper.out_keys)
        self._whole, self._shape, self._is_direct = whole, shape, False

    def __call__(self, values: Values) -> Values:
        if not self._is_direct:
            self._is_direct = all(type(values.get(key)) in (np.ndarray, Tensor) for key in self._reads)
            values = self._whole(values)
            self._is_direct &= all(key in values or key == "_" for key in self._writes)  # Not inside a whole group.
            return values
        result = self._module(*[as_leaf(values[key]) for key in self._reads])
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(self._writes) or any(type(each) is not Tensor for each in results):
            return on_values(_as_it_is(TensorDictModule(lambda: result, [], self._writes), self._shape))(values)
        values.update(zip(self._writes, map(as_value, results), strict=True))
        values.pop("_", None)
        return values


def _is_stock(policy: Any) -> bool:
    """Whether `policy` is a library's module, and nothing of the user's runs around its `forward`."""
    return isinstance(policy, nn.Module) and is_stock(policy) and not (_upstream.has_hooks(policy) or skip_existing())


def _is_sequence(policy: nn.Module) -> bool:
    if type(policy).forward not in (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward):
        return False
    in_place = all(getattr(part, "inplace", None) in (None, True) for part in (policy, *_upstream.parts_of(policy)))
    return in_place and _upstream.runs_every_part(policy)


def _is_pure_network(net: Any) -> bool:
    """Whether `net` is made of stock layers alone."""
    return isinstance(net, nn.Module) and all(type(layer) in _LAYERS and _is_stock(layer) for layer in net.modules())


def _is_pure(module: Any) -> bool:
    """Whether the library code of `module` changes nothing but tensors."""
    if type(module) in _SAMPLERS:
        return not _upstream.has_own_generator(module)
    if type(module) is EGreedyModule:
        return module.action_mask_key is None
    if type(module) in (LSTMModule, GRUModule):
        return all(map(_is_pure_network, module.children()))
    return type(module) in (QValueModule, TanhModule)
