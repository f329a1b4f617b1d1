"""`SamplePath`: how a sample gets from a ready buffer's CPU storage, through its transforms, to the device.

A *ready* buffer is one that `ready_buffer` has changed to store its frames on the CPU. With `prefetch=`, TorchRL reads
and transforms samples on background threads, but only one thread may use `mps`. So the buffer's transforms are split
in two. The *early* transforms use only the CPU, and run on whichever thread reads the sample. The first transform that
needs the device and all after it are *late*, and run on the thread that asked for the sample.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from tensordict import is_tensor_collection
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torch import Tensor
from torchrl.envs import DeviceCastTransform, Transform

from .. import _upstream
from .._objects.code import code_mentions_mps, has_device_tensor
from .._transfer.devices import CPU, available_device, resolve_device
from .._transfer.tensors import keep_until_wait, move_and_convert
from .._transfer.trees import accelerator_of, tensors_in, uploaded
from .._transfer.users_code import is_users
from .._transforms.casts import DeviceCast, SafeDeviceCast
from .live_stats import LiveStats


class SamplePath:
    """Splits a ready buffer's transforms into early and late ones, and runs both parts.

    While TorchRL reads a sample, the buffer shows it this object in place of its `Compose`. So `__call__`, `__len__`
    and `transforms` imitate a `Compose` of the early transforms. The buffer then passes the sample to `finish`.

    Attributes:
        device: Where samples end up. With `None` they end up where unmodified TorchRL would leave them.
        declared: The accelerator on which unmodified TorchRL would keep the storage, if any. The user's own transforms
            expect their data there.
        early: How many of the transforms are early.
        generator_state: If the buffer has a random generator on the device, its state after the last sample. The
            buffer compares with this to notice that the user has seeded the generator again.
        live_stats: What normalises each sample after the transforms, if the buffer was given `stats=`.
    """

    generator_state: bytes | None = None
    live_stats: LiveStats | None = None
    _ahead = 0  # 1 if the sample being read has been through the first late transform already. See `__call__`.

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.declared: torch.device | None = None
        self.early = 0
        self._transforms: list[Transform] = []  # Early and late.
        self._tried = False  # Whether a sample has been through the current early transforms.

    @functools.cached_property
    def edits(self) -> Edits:
        """The tracker of in-place edits. It is made on first use, since an unpickled path may have none."""
        return Edits()

    def set_transforms(self, transforms: list[Transform]) -> None:
        """Take the buffer's current `transforms`. If they have changed, find the first late one again."""
        if transforms == self._transforms:
            return
        self._transforms = transforms
        self._tried = False
        late_indices = (index for index, transform in enumerate(transforms) if self._needs_device(transform))
        self.early = next(late_indices, len(transforms))

    def declare(self, device: torch.device | None) -> None:
        """Note that unmodified TorchRL would keep the storage on `device`."""
        if device is not None and device != self.declared:
            self.declared = device
            # The split depends on `declared`, so have the next `set_transforms` work it out again.
            self._transforms = []
            self.early = 0

    def _needs_device(self, transform: Transform) -> bool:
        """Whether `transform` may use the device, as far as that can be told without running it."""
        modules = list(transform.modules())
        if any(isinstance(module, DeviceCast | DeviceCastTransform) for module in modules):
            return True
        if self.declared is not None and any(_runs_users_code(module) for module in modules):
            return True
        detached = transform.clone()  # A clone has no container, so the searches below stay within this transform.
        return has_device_tensor(detached) or code_mentions_mps(detached)

    # The early part, which TorchRL runs as if it were the buffer's `Compose`.

    @property
    def transforms(self) -> list[Transform]:
        return self._transforms[: self.early]

    def __len__(self) -> int:
        return self.early

    def __call__(self, data: Any) -> Any:
        """Run the early transforms.

        `_needs_device` can miss a transform, so the first sample is a trial: a transform that puts it on the device
        becomes the first late one. That is safe, since TorchRL reads a first sample on the calling thread.
        """
        for index, transform in enumerate(self.transforms):
            data = transform(data)
            if not self._tried and accelerator_of(data) is not None:
                self.early = index
                self._ahead = 1  # `finish` must not run this transform on this sample again.
                break
        self._tried = True
        return data

    # The late part.

    def only_uploads(self) -> bool:
        """Whether `finish` has no late transform to run, and no normalising to do."""
        return self.early == len(self._transforms) and self.live_stats is None

    def finish(self, data: Any, info: Any = None) -> tuple[Any, Any]:
        """Run the late transforms on the sample `data`, normalise it, and upload it with its `info`.

        `info` has the sample's indices and priority weights. Every upload also converts float64 to float32.
        """
        data, info = self._run_late_part(data, info)
        if self.live_stats is not None:
            self.live_stats.remember_delivered(data)  # The buffer then refuses to store this sample as raw frames.
        return data, info

    def _run_late_part(self, data: Any, info: Any) -> tuple[Any, Any]:
        """Do the work of `finish`, and return the tensors that the program will get."""
        late, input_device = self._plan_late_part(data)
        if not late:
            data = self._normalised(data)
            device = self.device or input_device
            return (data, info) if device is None else uploaded((data, info), device)

        data = uploaded(data, input_device or CPU)
        if input_device is None and torch.backends.mps.is_available():
            # A late transform may call `to("mps", non_blocking=True)`, which reads these tensors after it has returned.
            # So keep them alive until the next GPU synchronisation.
            keep_until_wait(tensors_in(data))
        data = self._normalised(_run_transforms(late, data))
        if self.device is not None:
            return uploaded((data, info), self.device)
        return data, uploaded(info, accelerator_of(data) or CPU)

    def _plan_late_part(self, data: Any) -> tuple[list[Transform], torch.device | None]:
        """Return the transforms still to run on `data`, and the device of their input, where `None` means the CPU."""
        late = self._transforms[self.early + self._ahead :]
        input_device = accelerator_of(data) if self._ahead else self.declared
        self._ahead = 0
        if not late:
            return late, input_device
        first, *rest = late
        if _moves_everything(first):  # Skip this cast: the upload in `finish` does its work, in fewer transfers.
            return rest, resolve_device(first.device)
        if has_device_tensor(first.clone()):  # A transform with tensors on the device needs its input there too.
            return late, input_device or self.device
        return late, input_device

    def _normalised(self, data: Any) -> Any:
        return data if self.live_stats is None else self.live_stats.normalise(data)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickled path. If this machine lacks a saved device, use the best device that it has."""
        vars(self).update(state)
        if self.device is not None:
            self.device = available_device(self.device)
        if self.declared is not None:
            self.declared = available_device(self.declared)


def _runs_users_code(transform: Transform) -> bool:
    """Whether `transform` is of the user's class, or is TorchRL's wrapper around a plain function, `func`."""
    return is_users(type(transform)) or hasattr(transform, "func")


def _moves_everything(transform: Transform) -> bool:
    return isinstance(transform, SafeDeviceCast) or (type(transform) is DeviceCastTransform and not transform.in_keys)


def _run_transforms(transforms: list[Transform], data: Any) -> Any:
    # As in TorchRL's buffers, turn `@dispatch` off for plain tensors. It would take them for the values of `in_keys`.
    with _set_dispatch_td_nn_modules(is_tensor_collection(data)):
        for transform in transforms:
            data = transform(data)
    return data


class _TrackedCopy(NamedTuple):
    """A tensor that the program has on the device, and its counterpart in the CPU storage."""

    on_device: Tensor
    stored: Tensor
    version: int | None  # PyTorch's count of in-place writes to `on_device`, when the two were last equal.
    is_view: bool  # Whether `stored` is a view of rows of the storage, rather than an item of a `ListStorage`.


class Edits:
    """Carries a program's in-place edits of frames on the device over to the storage on the CPU.

    With a storage on the device, TorchRL shares memory with the program in two cases. A read such as `buffer[:10]`
    is a view, so `buffer[:10]["reward"].mul_(2)` changes the stored rewards. And a `ListStorage` keeps the very
    tensors that were added, so a later edit of those changes the stored frames.

    In a ready buffer, the program's tensor and the stored tensor are separate copies, and such an edit would be lost.
    So the buffer calls `track` for each such pair, and calls `write_back` before each read, write or save.
    """

    def __init__(self) -> None:
        self._copies: list[_TrackedCopy] = []

    def track(self, on_device: Any, stored: Any, are_views: bool) -> None:
        """Pair each tensor in `on_device` with the tensor at the same place in `stored`, which has the same nesting."""
        for device_tensor, stored_tensor in zip(tensors_in(on_device), tensors_in(stored), strict=True):
            if device_tensor is not stored_tensor:
                version = _upstream.version(device_tensor)
                self._copies.append(_TrackedCopy(device_tensor, stored_tensor, version, are_views))

    def write_back(self) -> None:
        """Download each edited tensor into the storage, and stop tracking the tensors that the program has dropped."""
        self._download_edited()
        # Strong references were needed until here: a program may edit a temporary and drop it at once. To find out
        # which tensors it still has, swap them for weak references, which frees all the others.
        weak_copies = [(weakref.ref(copy.on_device), copy.stored, copy.is_view) for copy in self._copies]
        self._copies = []
        for reference, stored, is_view in weak_copies:
            on_device = reference()
            if on_device is not None:
                self._copies.append(_TrackedCopy(on_device, stored, _upstream.version(on_device), is_view))

    @torch.no_grad()
    def _download_edited(self) -> None:
        for copy in self._copies:
            if _upstream.version(copy.on_device) != copy.version:
                copy.stored.copy_(move_and_convert(copy.on_device, copy.stored.dtype, CPU))

    def forget_views(self) -> None:
        """Stop tracking views before a write, or a later edit could overwrite new frames in the same rows."""
        self._copies = [copy for copy in self._copies if not copy.is_view]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty tracker, since the program has no tensors of the unpickled buffer."""
        return type(self), ()
