"""An env's specs as they are after a cast.

A *cast* is the transform that moves an env's data to the device and *narrows* it: float64 becomes float32 and
complex128 becomes complex64, since `mps` lacks those *wide* dtypes. A cast keeps its device and its keys in a
`Crossing`. The *path* of a spec's leaf is its key as a tuple.
"""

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
from .tensors import WIDE_TO_NARROW, check_size, move_and_convert
from .trees import dtype_of, map_spec, spec_leaves


def cast_spec(spec: TensorSpec, crossing: Crossing, moves: Callable[[Path], bool]) -> Any:
    """Return a narrowed copy of `spec`. Each leaf for which `moves(path)` is true goes to the device of `crossing`."""

    def cast_leaf(path: Path, leaf: TensorSpec) -> TensorSpec:
        copy = leaf.to(WIDE_TO_NARROW[leaf.dtype]) if leaf.dtype in WIDE_TO_NARROW else leaf.clone()
        if moves(path):
            if not isinstance(leaf, NonTensor):
                check_size(key_of(path), torch.Size(leaf.shape), crossing.device)
            copy = copy.to(crossing.device)
        _copy_options_and_mask(leaf, copy)
        return copy

    result = map_spec(spec, cast_leaf, crossing.data_device)
    # Action bounds are later compared on the CPU. Linking each copy to its original saves downloading them for that.
    for (path, leaf), (_, copy) in zip(spec_leaves(spec), spec_leaves(result), strict=True):
        if path and path[0] == "full_action_spec":
            remember_cpu_bounds(leaf, copy)
    return result


def wide_keys(described: EnvBase | TensorSpec) -> list[NestedKey]:
    """List the keys that a spec, or any spec of an env, declares as float64 or complex128."""
    specs = [described]
    if isinstance(described, EnvBase):
        specs = [*described.output_spec.values(), *described.input_spec.values()]
    keys = []
    for spec in specs:
        keys += [key_of(path) for path, leaf in spec_leaves(spec) if dtype_of(leaf) in WIDE_TO_NARROW]
    return list(dict.fromkeys(keys))


def _copy_options_and_mask(leaf: TensorSpec, copy: TensorSpec) -> None:
    """Give `copy` what a spec's `clone` and `to` drop: the mask, and options such as `remove_singleton=False`."""
    options = {name: value for name, value in vars(leaf).items() if isinstance(value, bool | str)}
    vars(copy).update(options)
    if getattr(leaf, "mask", None) is not None:  # Only discrete specs have the attribute.
        copy.mask = move_and_convert(leaf.mask, torch.bool, copy.device or leaf.mask.device)
