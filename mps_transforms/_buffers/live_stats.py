"""`ready_buffer(buffer, stats=env)`: the buffer stores raw frames, and each sample gets the env's latest statistics.

A *raw* value is one that hasn't been normalised. An env from `mps_ready(..., keep_raw=True)` delivers it under
`("raw", key)`, beside the normalised `key`. `as_raw` prepares frames for writing, and `LiveStats` normalises samples.
A *recipe* says how the env turns the raw value of one key into what the policy sees. An env is refused if the buffer
can't reproduce that from a single stored frame.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl import envs
from torchrl.envs import EnvBase, Transform

from .. import _upstream
from .._envs.adoption import duplicate
from .._transfer.layers import unwrap
from .._transfer.tensors import move_and_convert
from .._transfer.trees import tensors_in
from .._transforms.key_use import NORMALISERS, KeyUse, use_of
from .._transforms.norm import ObservationNorm
from .._transforms.raw import RAW, KeepRaw, raw_key
from .._transforms.stats import real_dtype

_REPEATABLE = (
    *(envs.ClipTransform, envs.SignTransform, envs.DTypeCastTransform),
    *(envs.FlattenObservation, envs.UnsqueezeTransform, envs.PermuteTransform),
)
"""The transforms after a normaliser that a buffer can repeat on its samples, since they need only one frame."""

_LARGEST_ERROR = 0.05  # In standard deviations: how much storing a raw value in float32 may change a sample.

# The storages of the normalised tensors that buffers have given to the program. A slice has the same storage.
_delivered: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class LiveStats:
    """Normalises samples as `env` would normalise their frames now. A pickled copy has fixed statistics."""

    def __init__(self, env: EnvBase) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"stats= takes the env whose frames the buffer stores, and got a {type(env).__name__}.")
        self._env: EnvBase | None = env  # `None` in an unpickled copy.
        self._stack: list[Transform] = []  # The env's transforms at the time when the recipes were made.
        self._recipes: list[_Recipe] = []
        self._revisions: list[int] = []  # The change counters of the statistics at the last check of their precision.
        self._sync_with_env()

    def normalise(self, data: Any) -> Any:
        """Return a copy of the sample `data`, normalised at its top level and under `"next"`. No statistics change."""
        if isinstance(data, list):
            return [self.normalise(item) for item in data]
        if not is_tensor_collection(data):
            raise TypeError("A buffer with stats= finds its frames by their keys, so they must be tensordicts.")
        self._sync_with_env()
        data = data.copy()
        for level in _root_and_next(data):
            for recipe in self._recipes:
                value = level.get(recipe.key, None)
                if value is not None:
                    level.set(recipe.key, recipe.apply(value))
        return data

    def remember_delivered(self, sample: Any) -> None:
        """Note that the program is getting `sample`, so that `check_are_not_samples` recognises it and its slices."""
        _delivered.update(tensor.untyped_storage() for tensor in self._tensors_with_a_recipe(sample))

    def check_are_not_samples(self, frames: Any) -> None:
        """Refuse to store what a buffer has delivered. It would be taken for raw, and be normalised a second time."""
        if any(tensor.untyped_storage() in _delivered for tensor in self._tensors_with_a_recipe(frames)):
            raise ValueError(
                "These frames were read from a buffer with stats=, so they are normalised, but this buffer stores raw "
                "frames. To copy or edit whole frames, read them with buffer.storage[index]. To change one entry, "
                "call buffer.set_at_(key, value, index)."
            )

    def _tensors_with_a_recipe(self, tree: Any) -> Iterator[Tensor]:
        """Yield the tensors whose keys have a recipe. `tree` may nest its tensordicts in lists, tuples and dicts."""
        keys = [recipe.key for recipe in self._recipes]
        next_keys = [("next", key) for key in keys]
        for data in _upstream.tree_leaves(tree, is_leaf=is_tensor_collection):
            if is_tensor_collection(data):
                yield from tensors_in(data.select(*keys, *next_keys, strict=False))

    def _sync_with_env(self) -> None:
        """Renew the recipes if the env's transforms have changed. Check that float32 suffices for new statistics."""
        if self._env is not None:
            _, stack = unwrap(self._env)
            if stack != self._stack:
                self._recipes = _make_recipes(self._env, stack)
                self._stack = stack
                self._revisions = []
        if not self._recipes:
            raise ValueError("The env that is given as stats= has no normaliser. Build it with normalize=True.")
        # A VecNormV2 doesn't count its changes, so only an ObservationNorm is checked.
        checked = [recipe for recipe in self._recipes if isinstance(recipe.norm, ObservationNorm)]
        revisions = [recipe.norm.stats.revision for recipe in checked]
        if revisions != self._revisions:
            for recipe in checked:
                _check_float32_is_enough(recipe.norm, recipe.key)
            self._revisions = revisions

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the env. The transforms are replaced by duplicates, since the originals refer to the env."""
        self._sync_with_env()
        recipes = []
        for key, norm, in_key, later_transforms in self._recipes:
            duplicates = [duplicate(transform) for transform in later_transforms]
            recipes.append(_Recipe(key, duplicate(norm), in_key, duplicates))
        return {"_env": None, "_stack": [], "_revisions": [], "_recipes": recipes}


def as_raw(frames: Any) -> Any:
    """Return `frames` with each entry of `"raw"` moved into the place of its normalised value.

    `frames` may be nested in lists, tuples and dicts. A tensordict with no `"raw"` group counts as raw already.
    """
    return _upstream.tree_map(_with_raw_values, frames, is_leaf=is_tensor_collection)


def _with_raw_values(data: Any) -> Any:
    if not is_tensor_collection(data) or not any(RAW in level for level in _root_and_next(data)):
        return data
    is_from_multi_step = ("next", "original_reward") in data
    if is_from_multi_step and ("next", RAW, "reward") in data:
        _refuse("MultiStep has summed normalised rewards", "Give the buffer a MultiStepTransform instead")
    data = data.copy()
    for level in _root_and_next(data):
        raw = level.pop(RAW, None)
        if raw is None:
            continue
        for key, value in raw.items(include_nested=True, leaves_only=True):
            if key in level:  # A raw reward counts as an observation, so the root has one too, but no "reward".
                level.set(key, value)
    return data


def _root_and_next(data: TensorDictBase) -> list[TensorDictBase]:
    return [data, data.get("next")] if "next" in data else [data]


class _Recipe(NamedTuple):
    """How the env turns the raw value of `key` into what the policy sees."""

    key: NestedKey  # The normaliser's out key.
    norm: Transform
    in_key: NestedKey  # The normaliser's in key, under which a VecNormV2 keeps the statistics.
    later_transforms: list[Transform]  # The transforms after the normaliser that change `key`.

    def apply(self, value: Tensor) -> Tensor:
        # A transform's public `forward` would transform all its keys, and a VecNormV2's would update the statistics.
        if isinstance(self.norm, envs.VecNormV2):
            dtype = real_dtype(value.dtype)
            loc = move_and_convert(self.norm.loc[self.in_key], dtype, value.device)
            scale = move_and_convert(self.norm.scale[self.in_key], dtype, value.device)
            value = (value - loc) / scale
        else:
            value = self.norm._apply_transform(value)
        for transform in self.later_transforms:
            value = transform._apply_transform(value)
        return value


def _make_recipes(env: EnvBase, stack: list[Transform]) -> list[_Recipe]:
    """Make a recipe for each key that a normaliser writes. `stack` lists the transforms of `env`."""
    raw_keys = set()
    for transform in stack:
        if isinstance(transform, KeepRaw):
            raw_keys.update(transform.out_keys)
    recipes = []
    for index, norm in enumerate(stack):
        if not isinstance(norm, NORMALISERS):
            continue
        is_supported = isinstance(norm, ObservationNorm) or (type(norm) is envs.VecNormV2 and norm.stateful)
        if not is_supported:
            _refuse(f"it has a {type(norm).__name__}", "Use normalize=True with stats='running', or a VecNormV2")
        for in_key, key in zip(norm.in_keys, norm.out_keys, strict=True):
            if raw_key(key) not in raw_keys:
                _refuse(f"it delivers {key!r} only normalised", "Build it with mps_ready(..., keep_raw=True)")
            frame_dims = env.observation_spec[raw_key(key)].ndim - len(env.batch_size)
            _check_is_shared_by_all_envs(norm, in_key, frame_dims)
            later_transforms = _transforms_to_repeat(stack[index + 1 :], key)
            recipes.append(_Recipe(key, norm, in_key, later_transforms))
    return recipes


def _transforms_to_repeat(transforms: list[Transform], key: NestedKey) -> list[Transform]:
    """Return the `transforms` that change `key` in place. Raise if one uses `key` in a way that can't be repeated."""
    repeated = []
    for transform in transforms:
        use = use_of(transform, key)
        if use is KeyUse.REWRITES and isinstance(transform, _REPEATABLE):
            repeated.append(transform)
        elif use is not KeyUse.NONE:
            name = type(transform).__name__
            _refuse(
                f"its {name} uses {key!r} after the normaliser, and a buffer can't repeat that on a single frame",
                f"Put the normaliser after it: mps_ready(env, {name}(...), ObservationNorm(in_keys=[{key!r}], "
                "standard_normal=True), keep_raw=True)",
            )
    return repeated


def _check_is_shared_by_all_envs(norm: Transform, key: NestedKey, frame_dims: int) -> None:
    """Refuse statistics that differ between sub-envs, since a stored frame doesn't say which sub-env gave it."""
    if isinstance(norm, envs.VecNormV2):
        _upstream.ensure_vecnorm_stats(norm)  # A VecNormV2 otherwise has no `loc` until its first frame.
        loc = norm.loc[key]
    elif norm.initialized:
        loc = norm.loc
    else:
        return
    batch_shape = loc.shape[: max(loc.ndim - frame_dims, 0)]
    if batch_shape.numel() > 1:
        _refuse(f"each of its envs has statistics of {key!r} of its own", "Pass reduce_batch_dims=True to VecNormV2")


def _check_float32_is_enough(norm: ObservationNorm, key: NestedKey) -> None:
    """Refuse a float64 feature whose mean is so far from 0 that its raw float32 copy would lose the variation."""
    if not norm.initialized or norm.loc.dtype != torch.float64:
        return  # Without float64, the env has no more digits than the buffer.
    # Without `standard_normal`, `loc` is `-mean / std` already.
    offset_in_stds = norm.loc.abs() / norm.scale if norm.standard_normal else norm.loc.abs()
    relative_rounding = torch.finfo(torch.float32).eps / 2
    error = offset_in_stds.max().item() * relative_rounding
    if error > _LARGEST_ERROR:
        _refuse(
            f"{key!r} has so large an offset that storing it raw, in float32, would blur it by {error:.2g} "
            "standard deviations",
            "Subtract the offset in a wrapper or a transform",
        )


def _refuse(cause: str, repair: str) -> NoReturn:
    raise ValueError(f"This env can't be a buffer's stats=, because {cause}. {repair}.")
