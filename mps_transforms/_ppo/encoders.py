"""From what an env observes to the vector that a network takes: an image by convolutions, and the rest as it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from .._transfer.paths import path_of

_SMALLEST_SIDE = 6  # The convolutions shrink an image until it is no larger.


def inputs_of(env: EnvBase) -> dict[NestedKey, TensorSpec]:
    """What the networks read, in a fixed order."""
    leaves = dict(env.full_observation_spec_unbatched.items(True, True))
    return {key: leaves[key] for key in sorted(leaves, key=path_of) if key != "episode_reward"}


def is_image(spec: TensorSpec) -> bool:
    return spec.ndim == 3 or (spec.ndim == 2 and spec.dtype == torch.uint8)


def encoded(specs: Iterable[TensorSpec], network: Callable[[int], nn.Module]) -> nn.Module:
    """A module that takes a tensor for each of `specs`. `network` makes its last part, for so many features."""
    first, *others = specs = list(specs)
    if not others and first.ndim == 1 and first.dtype == torch.float32:
        return network(first.shape[0])
    encoders = [(Convolutions if is_image(spec) else Flat)(spec) for spec in specs]
    return Encoded(encoders, network(sum(each.features for each in encoders)))


class Encoded(nn.Module):
    def __init__(self, encoders: Iterable[nn.Module], network: nn.Module) -> None:
        super().__init__()
        self.encoders, self.network = nn.ModuleList(encoders), network

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(torch.cat([encode(each) for encode, each in zip(self.encoders, inputs, strict=True)], -1))


class Flat(nn.Module):
    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.dims, self.features = spec.ndim, math.prod(spec.shape)

    def forward(self, value: Tensor) -> Tensor:
        return (value.flatten(-self.dims) if self.dims else value.unsqueeze(-1)).float()


class Convolutions(nn.Module):
    """Takes an image with its channels first, last or absent. Bytes become floats only here, on the device."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.shape, self.top = tuple(spec.shape), 255 if spec.dtype == torch.uint8 else 1
        self.has_channels_last = spec.ndim == 3 and spec.shape[2] <= spec.shape[0]
        channels, *sides = self._planes(torch.empty(self.shape, device="meta")).shape[1:]
        self.layers = nn.Sequential()
        while not self.layers or max(sides) > _SMALLEST_SIDE:
            stride, width = 4 if min(sides) >= 48 else 2, 32 if self.layers else 16
            self.layers.extend([nn.Conv2d(channels, width, 2 * stride - 1, stride, stride - 1), nn.ReLU()])
            channels, sides = width, [math.ceil(side / stride) for side in sides]
        self.features = channels * math.prod(sides)

    def forward(self, image: Tensor) -> Tensor:
        features = self.layers(self._planes(image).contiguous() / self.top)
        return features.reshape(*image.shape[: -len(self.shape)], self.features)

    def _planes(self, image: Tensor) -> Tensor:
        images = image.reshape(-1, *[1] * (3 - len(self.shape)), *self.shape)
        return images.permute(0, 3, 1, 2) if self.has_channels_last else images
