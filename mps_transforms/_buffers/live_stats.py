"""`ready_buffer(buffer, stats=env)`: the buffer stores raw frames, and each sample gets the env's latest statistics."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl import envs
from torchrl.envs import EnvBase, Transform

from .. import _upstream
from .._envs.adoption import duplicate
from .._transfer.layers import unwrap
from .._transfer.tensors import conform
from .._transforms.key_use import NORMALISERS, KeyUse, use_of
from .._transforms.norm import ObservationNorm
from .._transforms.raw import RAW, KeepRaw, raw_key

_WORK_ON_ONE_FRAME = (
    *(envs.ClipTransform, envs.SignTransform, envs.DTypeCastTransform),
    *(envs.FlattenObservation, envs.UnsqueezeTransform, envs.PermuteTransform),
)
"""The transforms after a normaliser that a buffer can repeat on its samples."""

_LARGEST_ERROR = 0.05  # In standard deviations: how much storing a raw value in float32 may change a sample.


class _Recipe(NamedTuple):
    """How the env turns the raw value of `key` into what the policy sees."""

    key: NestedKey
    norm: Transform
    norm_key: NestedKey  # The key of the normaliser's statistics, which is its in key.
    then: list[Transform]


class LiveStats:
    """Normalises samples as `env` would normalise their frames now. A pickled copy has fixed statistics."""

    def __init__(self, env: EnvBase) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"stats= takes the env whose frames the buffer stores, and got a {type(env).__name__}.")
        self._env: EnvBase | None = env
        self._stack: list[Transform] = []
        self._recipes: list[_Recipe] = []
        self._revisions: list[int] = []  # Those of the statistics whose offsets have been checked.
        self._follow_env()

    def normalise(self, data: Any) -> Any:
        """A copy of the sample `data`, normalised at its top level and under `"next"`. No frame is counted."""
        if isinstance(data, list):
            return [self.normalise(each) for each in data]
        if not is_tensor_collection(data):
            raise TypeError("A buffer with stats= finds its frames by their keys, so they must be tensordicts.")
        self._follow_env()
        data = data.copy()
        for level in _levels(data):
            for recipe in self._recipes:
                value = level.get(recipe.key, None)
                if value is not None:
                    level.set(recipe.key, _apply(recipe, value))
        return data

    def _follow_env(self) -> None:
        """Work the recipes out again if the env has other transforms than before."""
        if self._env is not None and self._stack != unwrap(self._env)[1]:
            self._recipes = _recipes_of(self._env)
            self._stack = unwrap(self._env)[1]
            self._revisions = []
        if not self._recipes:
            raise ValueError("The env that is given as stats= has no normaliser. Build it with normalize=True.")
        ours = [recipe for recipe in self._recipes if isinstance(recipe.norm, ObservationNorm)]
        revisions = [recipe.norm.stats.revision for recipe in ours]
        if revisions != self._revisions:
            for recipe in ours:
                _check_offset(recipe.norm, recipe.key)
            self._revisions = revisions

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the env. The transforms are replaced by duplicates, since the originals refer to the env."""
        self._follow_env()
        recipes = [
            _Recipe(key, duplicate(norm), norm_key, [duplicate(each) for each in then])
            for key, norm, norm_key, then in self._recipes
        ]
        return {"_env": None, "_stack": [], "_revisions": [], "_recipes": recipes}


def as_raw(frames: Any) -> Any:
    """`frames` with each entry of `"raw"` in the place of its normalised value. Frames without one are raw already."""

    def swap(data: Any) -> Any:
        if not is_tensor_collection(data) or not any(RAW in level for level in _levels(data)):
            return data
        is_from_multi_step = ("next", "original_reward") in data
        if is_from_multi_step and ("next", RAW, "reward") in data:
            _refuse("MultiStep has summed normalised rewards", "Give the buffer a MultiStepTransform instead")
        data = data.copy()
        for level in _levels(data):
            raw = level.pop(RAW, None)
            for key, value in () if raw is None else raw.items(True, True):
                if key in level:  # The top level has a placeholder for the raw reward, and no reward.
                    level.set(key, value)
        return data

    return _upstream.tree_map(swap, frames, is_leaf=is_tensor_collection)


def _levels(data: TensorDictBase) -> list[TensorDictBase]:
    return [data, data.get("next")] if "next" in data else [data]


def _apply(recipe: _Recipe, value: Tensor) -> Tensor:
    if isinstance(recipe.norm, envs.VecNormV2):
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        loc, scale = (
            conform(each[recipe.norm_key], dtype, value.device) for each in (recipe.norm.loc, recipe.norm.scale)
        )
        value = (value - loc) / scale
    else:
        value = _upstream.apply_transform(recipe.norm, value)
    for transform in recipe.then:
        value = _upstream.apply_transform(transform, value)
    return value


def _recipes_of(env: EnvBase) -> list[_Recipe]:
    stack = unwrap(env)[1]
    kept = {key for transform in stack if isinstance(transform, KeepRaw) for key in transform.out_keys}
    recipes = []
    for index, norm in enumerate(stack):
        if not isinstance(norm, NORMALISERS):
            continue
        if not (isinstance(norm, ObservationNorm) or (type(norm) is envs.VecNormV2 and norm.stateful)):
            _refuse(f"it has a {type(norm).__name__}", "Use normalize=True with stats='running', or a VecNormV2")
        for norm_key, key in zip(norm.in_keys, norm.out_keys, strict=True):
            if raw_key(key) not in kept:
                _refuse(f"it delivers {key!r} only normalised", "Build it with mps_ready(..., keep_raw=True)")
            frame_dims = env.observation_spec[raw_key(key)].ndim - len(env.batch_size)
            _check_is_shared_by_all_envs(norm, norm_key, frame_dims)
            recipes.append(_Recipe(key, norm, norm_key, _rewriters(stack[index + 1 :], key)))
    return recipes


def _rewriters(later: list[Transform], key: NestedKey) -> list[Transform]:
    """Those of the transforms after a normaliser that change `key`. One that a buffer can't repeat is refused."""
    rewriters = []
    for transform in later:
        use = use_of(transform, key)
        if use is KeyUse.REWRITES and isinstance(transform, _WORK_ON_ONE_FRAME):
            rewriters.append(transform)
        elif use is not KeyUse.NONE:
            name = type(transform).__name__
            _refuse(
                f"its {name} uses {key!r} after the normaliser, and a buffer can't repeat that on a single frame",
                f"Put the normaliser after it: mps_ready(env, {name}(...), ObservationNorm(in_keys=[{key!r}], "
                "standard_normal=True), keep_raw=True)",
            )
    return rewriters


def _check_is_shared_by_all_envs(norm: Transform, key: NestedKey, frame_dims: int) -> None:
    """Refuse statistics that differ between the envs of a batch, since a stored frame doesn't say which env gave it."""
    if isinstance(norm, envs.VecNormV2):
        _upstream.ensure_running_stats(norm)
        loc = norm.loc[key]
    elif norm.initialized:
        loc = norm.loc
    else:
        return
    batch_shape = loc.shape[: max(loc.ndim - frame_dims, 0)]
    if batch_shape.numel() > 1:
        _refuse(f"each of its envs has statistics of {key!r} of its own", "Pass reduce_batch_dims=True to VecNormV2")


def _check_offset(norm: ObservationNorm, key: NestedKey) -> None:
    """Refuse a feature whose mean is so far from 0 that float32 can't hold its variation."""
    if not norm.initialized or norm.loc.dtype != torch.float64:  # Otherwise the env has no more digits than the buffer.
        return
    offset_in_stds = norm.loc.abs() / norm.scale if norm.standard_normal else norm.loc.abs()
    error = offset_in_stds.max().item() * torch.finfo(torch.float32).eps / 2
    if error > _LARGEST_ERROR:
        _refuse(
            f"{key!r} has so large an offset that storing it raw, in float32, would blur it by {error:.2g} "
            "standard deviations",
            "Subtract the offset in a wrapper or a transform",
        )


def _refuse(cause: str, repair: str) -> NoReturn:
    raise ValueError(f"This env can't be a buffer's stats=, because {cause}. {repair}.")
