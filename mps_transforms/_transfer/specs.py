"""Specs as they are on the other side of a crossing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey
from torchrl.data import NonTensor, TensorSpec
from torchrl.envs import EnvBase

from .action_specs import remember_cpu_bounds
from .crossing import Crossing
from .paths import Path, key_of
from .tensors import NARROW, check_size, conform
from .trees import dtype_of, map_spec, spec_leaves


def cast_spec(spec: TensorSpec, crossing: Crossing, moves: Callable[[Path], bool]) -> Any:
    """A narrowed copy of `spec`, with the leaves that `moves` picks on the device."""

    def cast(path: Path, leaf: TensorSpec) -> TensorSpec:
        copy = leaf.to(NARROW[leaf.dtype]) if leaf.dtype in NARROW else leaf.clone()
        if moves(path):
            if not isinstance(leaf, NonTensor):
                check_size(key_of(path), torch.Size(leaf.shape), crossing.device)
            copy = copy.to(crossing.device)
        # A spec's `clone` and `to` drop its mask and its options, such as the one that keeps a dimension of 1.
        vars(copy).update({name: value for name, value in vars(leaf).items() if isinstance(value, bool | str)})
        if getattr(leaf, "mask", None) is not None:
            copy.mask = conform(leaf.mask, torch.bool, copy.device or leaf.mask.device)
        return copy

    result = map_spec(spec, cast, crossing.data_device)
    for (path, leaf), (_, copy) in zip(spec_leaves(spec), spec_leaves(result), strict=True):
        if path[:1] == ("full_action_spec",):
            remember_cpu_bounds(leaf, copy)
    return result


def wide_keys(described: EnvBase | TensorSpec) -> list[NestedKey]:
    """The keys that a spec, or any spec of an env, declares in a dtype that MPS lacks."""
    is_env = isinstance(described, EnvBase)
    specs = [*described.output_spec.values(), *described.input_spec.values()] if is_env else [described]
    leaves = [leaf for spec in specs for leaf in spec_leaves(spec)]
    return list(dict.fromkeys(key_of(path) for path, leaf in leaves if dtype_of(leaf) in NARROW))
