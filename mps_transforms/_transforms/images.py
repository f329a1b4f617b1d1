"""Recognising images by their specs, so that a normaliser can keep statistics for each channel and not each pixel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.data import Bounded, Composite, TensorSpec

from .._transfer.paths import key_of
from .._transfer.trees import spec_leaves
from .stack import specs_before

_IMAGE_TRANSFORMS = (envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.Crop, envs.CenterCrop)


def image_keys(env: envs.TransformedEnv, until: envs.Transform | None = None) -> set[NestedKey]:
    """Return the keys that are images in the input of the transform `until`, or by default in the output of `env`.

    A key is an image if its spec looks like one, if an image transform writes it, or if it is computed from an image.
    """
    images: set[NestedKey] = set()
    for transform, spec in specs_before(env):
        images |= _keys_with_image_specs(spec["full_observation_spec"])
        if transform is until:
            return images
        makes_images = isinstance(transform, _IMAGE_TRANSFORMS)
        key_pairs = zip(transform.in_keys or (), transform.out_keys or (), strict=False)
        images |= {out_key for in_key, out_key in key_pairs if makes_images or in_key in images}
    return images | _keys_with_image_specs(env.observation_spec)


def image_dims(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the negative indices of the height and the width in the `shape` of one image."""
    if len(shape) < 2:
        return ()
    is_channels_last = len(shape) > 2 and shape[-1] < min(shape[-3], shape[-2])
    return (-3, -2) if is_channels_last else (-2, -1)


def _keys_with_image_specs(observation_spec: Composite) -> set[NestedKey]:
    leaves = spec_leaves(observation_spec)
    return {key_of(path) for path, spec in leaves if _looks_like_an_image(spec, observation_spec.ndim)}


def _looks_like_an_image(spec: TensorSpec, batch_dims: int) -> bool:
    """Whether a frame of `spec` has a height and a width, and is uint8 or has the bounds of pixels."""
    frame_dims = len(spec.shape) - batch_dims
    if frame_dims < 2:
        return False
    if spec.dtype == torch.uint8:
        return True
    has_variable_size = -1 in spec.shape
    if not isinstance(spec, Bounded) or has_variable_size or spec.low.any():
        return False
    # Any matrix may lie between 0 and 1, so those bounds count only if there is a third dimension, for channels.
    has_channels = frame_dims > 2
    return bool((spec.high == 255).all() or (has_channels and (spec.high == 1).all()))
