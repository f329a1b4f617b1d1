"""Telling an image from other data by its spec, and where its height and width are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.data import Bounded, Composite, TensorSpec

from .._transfer.paths import key_of
from .._transfer.trees import spec_leaves
from .stack import specs_before

_MAKE_IMAGES = (envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.Crop, envs.CenterCrop)


def image_keys(env: envs.TransformedEnv, until: envs.Transform | None = None) -> set[NestedKey]:
    """The keys that are images where `until` gets them, or at the end of the stack. What is made from one is one."""
    found: set[NestedKey] = set()
    for transform, spec in specs_before(env):
        found |= _by_spec(spec["full_observation_spec"])
        if transform is until:
            return found
        pairs = zip(transform.in_keys or (), transform.out_keys or (), strict=False)
        found |= {made for read, made in pairs if read in found or isinstance(transform, _MAKE_IMAGES)}
    return found | _by_spec(env.observation_spec)


def image_dims(shape: Sequence[int]) -> tuple[int, ...]:
    """The height and the width among the dimensions of one image, counted from the end."""
    if len(shape) < 2:
        return ()
    return (-3, -2) if len(shape) > 2 and shape[-1] < min(shape[-3], shape[-2]) else (-2, -1)


def _by_spec(observations: Composite) -> set[NestedKey]:
    leaves = spec_leaves(observations)
    return {key_of(path) for path, leaf in leaves if _has_pixels(leaf, len(leaf.shape) - observations.ndim)}


def _has_pixels(spec: TensorSpec, ndim: int) -> bool:
    """A table may well lie between 0 and 1, so those bounds count only beside a dimension of channels."""
    if ndim < 2 or spec.dtype == torch.uint8:
        return ndim >= 2
    if not isinstance(spec, Bounded) or -1 in spec.shape or spec.low.any():
        return False
    return bool((spec.high == 255).all() or (ndim > 2 and (spec.high == 1).all()))
