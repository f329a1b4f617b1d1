"""TorchRL's transforms that only map a step's entries, and so can be run again, or elsewhere."""

from __future__ import annotations

from torchrl import envs
from torchrl.envs import Transform
from torchrl.envs.transforms import ModuleTransform

from .._transfer.users_code import is_stock
from .casts import DeviceCast
from .raw import KeepRaw

_STATELESS = (
    *(envs.ObservationNorm, DeviceCast, envs.DTypeCastTransform, envs.ClipTransform, envs.SignTransform),
    *(envs.CatTensors, envs.Stack, envs.RenameTransform, envs.SelectTransform, envs.ExcludeTransform),
    *(envs.FlattenObservation, envs.UnsqueezeTransform, envs.PermuteTransform, ModuleTransform),
    *(envs.ToTensorImage, envs.GrayScale, envs.Resize, envs.Crop, envs.CenterCrop, KeepRaw),
)


def is_stateless(transform: Transform) -> bool:
    """Whether `transform` is known to give the same for the same input, and to change nothing."""
    return isinstance(transform, _STATELESS) and is_stock(transform)
