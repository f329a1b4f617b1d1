"""A policy as a list of functions of values. The user's modules, functions and hooks run at every step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum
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
from torchrl.modules import MLP, EGreedyModule, QValueModule, SafeProbabilisticModule, TanhModule

from .. import _upstream
from .._acting.mentions import is_users
from .recording import Recorded
from .values import Leaves, Values, as_leaf, as_value, is_unchanged, leaves_of, on_values, tensordict_of

Step = Callable[[Values], Values]

_SAMPLERS = (ProbabilisticTensorDictModule, SafeProbabilisticModule)
_LAYERS = (
    *(nn.Sequential, MLP, nn.Linear, nn.LayerNorm, nn.Identity),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
    *(NormalParamExtractor, AddStateIndependentNormalScale, biased_softplus),
)
_PLAIN = (Tensor, bool, int, float, str, Enum, type(None))


def steps_of(policy: Any, shape: torch.Size, records: bool) -> Iterator[Step]:
    """What to call in turn for one action."""
    whole = _as_it_is(policy, shape)
    if not _is_stock(policy):
        yield on_values(whole)
    elif _is_sequence(policy):
        for part in _upstream.parts_of(policy):
            yield from steps_of(part, shape, records)
    elif type(policy).forward is TensorDictModule.forward and _upstream.calls_by_position(policy):
        is_stock = records and _is_pure_network(policy.module)
        yield Recorded(whole, policy) if is_stock else _Wrapper(policy, on_values(whole), shape)
    elif records and _is_pure(policy):
        yield Recorded(whole, policy)
    else:
        yield on_values(whole)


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
            return self._whole(values)
        result = self._module(*[as_leaf(values[key]) for key in self._reads])
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(self._writes) or any(type(each) is not Tensor for each in results):
            return on_values(_as_it_is(TensorDictModule(lambda: result, [], self._writes), self._shape))(values)
        values.update(zip(self._writes, map(as_value, results), strict=True))
        values.pop("_", None)
        return values


def _is_stock(policy: Any) -> bool:
    """Whether `policy` is a library's module, and nothing of the user's runs around its `forward`."""
    if not isinstance(policy, nn.Module) or is_users(type(policy)) or skip_existing():
        return False
    return is_unchanged(policy) and not _upstream.has_hooks(policy)


def _is_sequence(policy: nn.Module) -> bool:
    if type(policy).forward not in (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward):
        return False
    in_place = all(getattr(part, "inplace", None) in (None, True) for part in (policy, *_upstream.parts_of(policy)))
    return in_place and _upstream.runs_every_part(policy)


def _is_pure_network(net: Any) -> bool:
    """Whether `net` is made of stock layers alone, which hold no function of the user's."""
    return isinstance(net, nn.Module) and all(
        type(layer) in _LAYERS and _is_stock(layer) and getattr(layer, "scale_mapping", None) in _scale_mappings(layer)
        for layer in net.modules()
    )


def _scale_mappings(layer: nn.Module) -> tuple[Any, ...]:
    return None, "exp", torch.exp, nn.functional.softplus, *layer.children()


def _is_pure(module: Any) -> bool:
    """Whether `module` runs only library code, which changes nothing but tensors."""
    if type(module) in _SAMPLERS:
        kind, options = module.distribution_class, dict(module.distribution_kwargs).values()
        is_library = isinstance(kind, type) and not is_users(kind) and all(isinstance(each, _PLAIN) for each in options)
        return is_library and not _upstream.has_own_generator(module)
    if type(module) is EGreedyModule:
        return module.action_mask_key is None and not any(is_users(type(each)) for each in module.spec.values())
    return type(module) in (QValueModule, TanhModule)
