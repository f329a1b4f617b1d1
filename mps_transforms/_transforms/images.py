"""Telling an image from other data, and where its height and width are."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensordict import NestedKey

from .._transfer.trees import path_of

_IMAGE_NAME = re.compile("pixel|image|img|rgb|depth|camera|screen", re.IGNORECASE)
_SHORTEST_SIDE = {2: 32, 3: 5}  # By the number of dimensions. A table of agents and features has two as well.


def image_dims(key: NestedKey, shape: Sequence[int]) -> tuple[int, ...]:
    """The height and the width among the dimensions of one frame, counted from the end. None for other data."""
    if len(shape) < 2:
        return ()
    channels_last = len(shape) > 2 and shape[-1] < min(shape[-3], shape[-2])
    dims = (-3, -2) if channels_last else (-2, -1)
    large = min(shape[dim] for dim in dims) >= _SHORTEST_SIDE[min(len(shape), 3)]
    return dims if large or _IMAGE_NAME.search(" ".join(path_of(key))) else ()
