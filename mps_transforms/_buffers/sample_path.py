"""A sample's way from the storage to the learner: which transforms may run on any thread, and where it goes up."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrl.envs import DeviceCastTransform, Transform

from .. import _upstream
from .._objects.code import code_mentions_mps, has_device_tensor
from .._transfer.devices import CPU, available_device, resolve_device
from .._transfer.tensors import conform, keep_until_wait
from .._transfer.trees import accelerator_of, tensors_in, uploaded
from .._transfer.users_code import is_users
from .._transforms.casts import DeviceCast, SafeDeviceCast
from .live_stats import LiveStats

# Edits in place to frames on the device, which a storage on the device would have seen for itself.


class _Pair(NamedTuple):
    held: Tensor  # The program's, on the device.
    stored: Tensor
    version: int | None
    is_view: bool


class Edits:
    """Pairs each tensor that the program may still edit with the stored one on the CPU that it stands for."""

    def __init__(self) -> None:
        self._pairs: list[_Pair] = []

    def watch(self, held: Any, stored: Any, are_views: bool = True) -> None:
        """Take two trees of one structure. With `are_views`, `stored` is part of a storage's own tensors."""
        pairs = zip(tensors_in(held), tensors_in(stored), strict=True)
        self._pairs += [
            _Pair(one, other, _upstream.version(one), are_views) for one, other in pairs if one is not other
        ]

    @torch.no_grad()
    def write_back(self) -> None:
        """Bring down what has been edited, and let go of what the program no longer holds."""
        for pair in self._pairs:
            if _upstream.version(pair.held) != pair.version:
                pair.stored.copy_(conform(pair.held, pair.stored.dtype, CPU))
        loose = [(weakref.ref(pair.held), pair.stored, pair.is_view) for pair in self._pairs]
        self._pairs, pair = [], None  # type: ignore[assignment]
        for reference, stored, is_view in loose:
            if (held := reference()) is not None:
                self._pairs.append(_Pair(held, stored, _upstream.version(held), is_view))

    def forget_views(self) -> None:
        """A write may put other frames in their place."""
        self._pairs = [pair for pair in self._pairs if not pair.is_view]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class SamplePath:
    """The first `early` transforms run on the CPU as a sample is read, and the rest on the thread that asks for it.

    Attributes:
        device: Where samples end up. With `None` they stay where the transforms leave them.
        declared: The device that the storage was asked to be on. The user's own transforms get their data there.
        generator_state: That of the buffer's generator on the device, as the last sample left it.
        live_stats: What normalises each sample after the transforms, if the buffer was given `stats=`.
    """

    generator_state: bytes | None = None
    live_stats: LiveStats | None = None
    _ahead = 0  # How many late transforms the sample that is on its way has been through.

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.declared: torch.device | None = None
        self.early = 0
        self._transforms: list[Transform] = []
        self._tried = False

    @functools.cached_property
    def edits(self) -> Edits:
        return Edits()

    @property
    def transforms(self) -> list[Transform]:
        """The early ones."""
        return self._transforms[: self.early]

    def follow(self, transforms: list[Transform]) -> None:
        """Take the buffer's transforms of this moment."""
        if transforms != self._transforms:
            self._transforms, self._tried = transforms, False
            self.early = next((i for i, each in enumerate(transforms) if self._is_late(each)), len(transforms))

    def declare(self, device: torch.device | None) -> None:
        """Note that the storage stands in for one on `device`."""
        if device not in (None, self.declared):
            self.declared, self._transforms, self.early = device, [], 0

    def __len__(self) -> int:
        return self.early

    def __call__(self, data: Any) -> Any:
        """Run the early transforms. TorchRL reads a first sample itself, which shows if one reaches the device."""
        for index, transform in enumerate(self.transforms):
            data = transform(data)
            if not self._tried and accelerator_of(data) is not None:
                self.early, self._ahead = index, 1
                break
        self._tried = True
        return data

    def is_plain(self) -> bool:
        """Whether no transform is left for `finish`, and no normalising."""
        return self.early == len(self._transforms) and self.live_stats is None

    def finish(self, data: Any, info: Any = None) -> tuple[Any, Any]:
        """A sample that has been read, and its indices and weights, as the learner gets them."""
        late, start = self._transforms[self.early + self._ahead :], self.declared
        if self._ahead:
            start, self._ahead = accelerator_of(data), 0
        if late and _moves_everything(late[0]):
            start, late = resolve_device(late[0].device), late[1:]
        elif late and has_device_tensor(late[0].clone()):
            start = start or self.device
        if not late:
            data = self._normalised(data)
            return (data, info) if (end := self.device or start) is None else uploaded((data, info), end)
        data = uploaded(data, start or CPU)
        if start is None and torch.backends.mps.is_available():
            keep_until_wait(tensors_in(data))  # The user's `to(..., non_blocking=True)` doesn't.
        data = self._normalised(_upstream.transform_sample(late, data))
        if self.device is not None:
            return uploaded((data, info), self.device)
        return data, uploaded(info, accelerator_of(data) or CPU)

    def _normalised(self, data: Any) -> Any:
        return data if self.live_stats is None else self.live_stats.normalise(data)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The machine that loads a buffer may lack the device of the machine that saved it."""
        vars(self).update(state)
        self.device = self.device and available_device(self.device)
        self.declared = self.declared and available_device(self.declared)

    def _is_late(self, transform: Transform) -> bool:
        parts = list(transform.modules())
        if any(isinstance(each, DeviceCast | DeviceCastTransform) for each in parts):
            return True
        if self.declared is not None and any(is_users(type(each)) or hasattr(each, "func") for each in parts):
            return True
        return has_device_tensor(lone := transform.clone()) or code_mentions_mps(lone)


def _moves_everything(transform: Transform) -> bool:
    return isinstance(transform, SafeDeviceCast) or (type(transform) is DeviceCastTransform and not transform.in_keys)
