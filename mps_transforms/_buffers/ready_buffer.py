"""`ready_buffer`: the one line for a replay buffer."""

from __future__ import annotations

import contextlib
import contextvars
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torchrl.data import ListStorage, PrioritizedSampler, RayReplayBuffer, RemoteTensorDictReplayBuffer, ReplayBuffer
from torchrl.envs import EnvBase

from .. import _upstream
from .._transfer.devices import CPU, DeviceLike, resolve_device
from .._transfer.layers import flatten
from .._transfer.trees import accelerator_of, downloaded, uploaded
from .._transfer.users_code import is_users, subclass_with
from .._transforms.raw import RAW
from .live_stats import LiveStats, as_raw
from .sample_path import SamplePath
from .storage import bring_down, like_the_stored_frames, stored_on, stores_on_datas_device

# What a ready buffer's class has, around the methods of the class that the user chose.


FRAME_WRITES = ("add", "extend", "__setitem__", "set_", "set_at_", "update_", "write_all")
WRITES = (*FRAME_WRITES, "mark_update", "update_priority", "update_if_present", "submit_update_if_present")
"""The methods that take frames, indices or priorities."""

_reading: contextvars.ContextVar[Any] = contextvars.ContextVar("reading", default=None)


class Ready(ReplayBuffer):
    """Comes before the user's class. All that is written comes down first, so TorchRL's own code sees only the CPU."""

    sample_path: SamplePath
    stock_class: type

    @property
    def _transform(self) -> Any:
        """TorchRL runs this as it reads, on whichever thread, and then it is only the part that is safe there."""
        return self.sample_path if _reading.get() is self else vars(self)["_transform"]

    @_transform.setter
    def _transform(self, transform: Any) -> None:
        self.__dict__["_transform"] = transform

    @property
    def storage(self) -> Any:
        """The storage, on the CPU. TorchRL's trainers ask for its device only to move each sample there."""
        return types.SimpleNamespace(device=None) if _upstream.is_asked_by_a_trainer() else super().storage

    def set_storage(self, *args: Any, **kwargs: Any) -> Any:
        earlier = super().set_storage(*args, **kwargs)
        make_ready(self)
        return earlier

    @property
    def update_tensordict_priority(self) -> Callable[[TensorDictBase], None]:
        """A property, since trainers ask whether a buffer has this method."""
        stock = super().update_tensordict_priority

        def update(data: TensorDictBase) -> None:
            if is_users(stock):
                stock(downloaded(data))
            elif isinstance(getattr(self, "prioritized_sampler", self.sampler), PrioritizedSampler):
                keys = self.priority_key, "index", "anchor_index", "validity_mask"
                stock(downloaded(data.select(*keys, strict=False).detach()))

        return update

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        with _read(self):
            return super()._sample(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        if _reading.get() is self:
            return super().__getitem__(index)
        path, index = _current_path(self), downloaded(index)
        if _goes_through_a_read(index) and not path.is_plain():
            return super().__getitem__(index)
        with _read(self):
            data = super().__getitem__(index)
        read = path.finish(data)[0]
        if path.declared is not None and not len(self.transform) and path.live_stats is None:
            path.edits.watch(read, data)
        return read

    def query(self, predicate: Any = None, **options: Any) -> list[Any]:
        path = _current_path(self)

        def finished(trajectory: Any) -> Any:
            return type(trajectory)(path.finish(trajectory.data)[0])

        def holds_for(trajectory: Any) -> Any:
            with _read(None):
                return predicate(finished(trajectory))

        stays = predicate is None or (hasattr(predicate, "required_keys") and path.is_plain())  # TorchRL's own.
        with _read(self):
            found = super().query(predicate if stays else holds_for, **options)
        return list(map(finished, found))

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        self.sample_path.generator_state = None

    def state_dict(self) -> dict[str, Any]:
        _current_path(self)
        return super().state_dict()

    def dumps(self, path: Any) -> None:
        _current_path(self)
        super().dumps(path)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _current_path(self)
        super().load_state_dict(downloaded(state_dict))
        bring_down(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        _current_path(self)
        return _blank, (self.stock_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"sample_path" if name == "route" else name: value for name, value in state.items()})


def call_with_cpu_arguments(buffer: Ready, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `stock`, which is the method `name` of a stock buffer, with its arguments on the CPU."""
    path, given = _current_path(buffer), (args, kwargs)
    args, kwargs = downloaded(given if path.live_stats is None else as_raw(given))
    if name in ("add", "extend", "__setitem__"):
        args, kwargs = like_the_stored_frames((args, kwargs), buffer)
    path.edits.forget_views()
    if name in ("add", "extend") and stores_on_datas_device(buffer):
        path.declare(accelerator_of(given))
        keeps_the_objects = isinstance(buffer.storage, ListStorage) and not len(buffer.transform)
        if keeps_the_objects and path.live_stats is None:
            path.edits.watch(given, (args, kwargs), are_views=False)
    with _read(buffer) if name == "__setitem__" and _goes_through_a_read(args[0]) else contextlib.nullcontext():
        result = stock(buffer, *args, **kwargs)
    there = name in ("extend", "update_if_present") and buffer.sample_path.declared and accelerator_of(given)
    return uploaded(result, there) if there else result  # TorchRL answers on the device of the frames.


def _writing(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: call_with_cpu_arguments(
        self, name, getattr(self.stock_class, name), *args, **kwargs
    )


for _name in WRITES:
    setattr(Ready, _name, _writing(_name))


class _Delivering(ReplayBuffer):
    """Comes after the user's class, which so finds a sample on the device with its indices, as TorchRL gives them."""

    def sample(self, batch_size: int | None = None, return_info: bool = False, **options: Any) -> Any:
        path = _current_path(self)
        _follow_generator(self)
        data, info = super().sample(batch_size, return_info=True, **options)
        if return_info and (path.device or len(self.transform) or not stores_on_datas_device(self)):
            return path.finish(data, info)
        return (path.finish(data)[0], info) if return_info else path.finish(data)[0]


def is_local(buffer: ReplayBuffer) -> bool:
    """Whether `buffer` samples in the process that asks."""
    return not isinstance(buffer, RayReplayBuffer | RemoteTensorDictReplayBuffer)


def make_ready(buffer: ReplayBuffer) -> SamplePath:
    """Give `buffer` the ready class and a storage on the CPU. Its samples stay where stock TorchRL would put them."""
    _upstream.drop_prefetched(buffer)  # They have been through all the transforms.
    declared = stored_on(buffer)
    bring_down(buffer)
    if not isinstance(buffer, Ready):
        buffer.sample_path = SamplePath()
        buffer.__class__ = subclass_with(type(buffer), Ready, _Delivering)
    buffer.sample_path.declare(declared)
    return _current_path(buffer)


def _goes_through_a_read(index: Any) -> bool:
    """Whether TorchRL finds `index` in `buffer[:]`, as it does a key."""
    return isinstance(index, str) or (isinstance(index, tuple) and (len(index) > 1 or isinstance(index[0], str)))


def _current_path(buffer: Any) -> SamplePath:
    buffer.sample_path.follow(flatten(buffer.transform))
    buffer.sample_path.edits.write_back()
    return buffer.sample_path


def _follow_generator(buffer: Any) -> None:
    """Draw on the CPU with a seed that the state of the user's generator on the device decides, and advance that."""
    own, path = _upstream.generator_of(buffer), buffer.sample_path
    if own is None or own.device == CPU:
        return
    state = own.get_state().numpy().tobytes()
    if state != path.generator_state or not _upstream.prefetches(buffer):  # Threads draw ahead from one seed.
        _upstream.drop_prefetched(buffer)
        _upstream.draw_with(buffer, torch.Generator().manual_seed(zlib.crc32(state)))
        torch.rand((), generator=own, device=own.device)
        path.generator_state = own.get_state().numpy().tobytes()


@contextlib.contextmanager
def _read(buffer: Ready | None) -> Iterator[None]:
    token = _reading.set(buffer)
    try:
        yield
    finally:
        _reading.reset(token)


def _blank(cls: type) -> Any:
    return object.__new__(subclass_with(cls, Ready, _Delivering))


def ready_buffer(
    buffer: ReplayBuffer, device: DeviceLike | None = None, *, stats: EnvBase | None = None
) -> ReplayBuffer:
    """Make `buffer` take frames from any device, and give float32 samples on `device`.

    Frames are stored on the CPU, in the dtypes that they have. Indices and priority weights arrive with a sample, and
    `update_priority` takes them back. Prefetching reads on the CPU, and only the calling thread uses the device.

    Args:
        buffer: A TorchRL replay buffer, empty or not. A storage that is on a device moves to the CPU.
        device: Where samples go. `None` means `mps`, else `cuda`, else the CPU.
        stats: An env from `mps_ready(..., keep_raw=True)`. The buffer then stores raw frames, and normalises each
            sample with that env's statistics of the moment. Frames without `"raw"` entries, such as a dataset's, count
            as raw already.

    Returns:
        `buffer` itself, whose class is now a subclass of what it was.
    """
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(
            f"Expected a TorchRL replay buffer, got {type(buffer).__name__}. "
            "Write ready_buffer(TensorDictReplayBuffer(storage=LazyTensorStorage(size)))."
        )
    if not is_local(buffer):
        raise TypeError(
            f"A {type(buffer).__name__} samples in another process, which can't use this one's device. Leave it as it "
            "is, write SafeDeviceCast('cpu')(batch) to it, and move each sample with SafeDeviceCast(device)(sample)."
        )
    target = resolve_device(device)
    live_stats = None if stats is None else LiveStats(stats)
    if live_stats is not None:
        _check_holds_raw_frames(buffer)
    make_ready(buffer).device = target
    if live_stats is not None:
        buffer.sample_path.live_stats = live_stats
        for member in _upstream.members(buffer):  # Frames are written to the members, and the ensemble samples them.
            make_ready(member).live_stats = live_stats
    return buffer


def _check_holds_raw_frames(buffer: ReplayBuffer) -> None:
    for part in _upstream.members(buffer) or [buffer]:
        first: Any = part.storage[0] if len(part) else None
        if is_tensor_collection(first) and RAW in first:
            raise ValueError(
                "This buffer holds normalised frames already. Call ready_buffer(buffer, stats=env) before you fill it."
            )
