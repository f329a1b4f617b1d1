"""`ready_buffer`, which makes a TorchRL replay buffer *ready*: it stores frames on the CPU, and samples on a device.

The buffer stays the same object, and gets a new class with the bases `(Ready, the original class, _FinishesSamples)`.
`Ready` downloads all arguments, so that *stock* (unmodified) TorchRL code sees only CPU data. Results go back through
the buffer's `SamplePath`, which splits the transforms in two. *Early* transforms use only the CPU, and run inside
TorchRL's read, perhaps on a prefetching thread. `SamplePath.finish` then runs the *late* transforms and uploads the
sample, on the caller's thread, since only one thread may use `mps`.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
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
from .storage import has_no_named_device, like_the_stored_frames, move_storage_to_cpu, stored_on

FRAME_WRITES = ("add", "extend", "__setitem__", "set_", "set_at_", "update_", "write_all")
"""The methods of a buffer that take frames."""

WRITES = (*FRAME_WRITES, "mark_update", "update_priority", "update_if_present", "submit_update_if_present")
"""The methods of a buffer that take frames, indices or priorities."""

# The buffer that this thread is reading on the CPU, if any. See `_cpu_read`.
_buffer_being_read: contextvars.ContextVar[Any] = contextvars.ContextVar("buffer_being_read", default=None)


def ready_buffer(
    buffer: ReplayBuffer, device: DeviceLike | None = None, *, stats: EnvBase | None = None
) -> ReplayBuffer:
    """Make `buffer` take frames from any device, and give float32 samples on `device`.

    Frames are stored on the CPU, in the dtypes that they have. Indices and priority weights arrive with a sample, and
    `update_priority` takes them back. Prefetching reads on the CPU, and only the calling thread uses the device.

    Args:
        buffer: A TorchRL replay buffer, empty or not. A storage that is on a device moves to the CPU.
        device: Where samples go. `None` means `mps`, else `cuda`, else the CPU.
        stats: An env from `mps_ready(..., keep_raw=True)`, whose frames have their values from before normalising
            under `"raw"`. The buffer then stores those raw values, and normalises each sample with that env's current
            statistics. Frames without `"raw"` entries, such as a dataset's, count as raw already.

    Returns:
        `buffer` itself, whose class is now a subclass of what it was.

    Example:
        buffer = ready_buffer(ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4))
        buffer.extend(GymEnv("Pendulum-v1").rollout(10))
        print(buffer.sample().device)  # mps:0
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
    # All that can fail comes first, so that an error leaves the buffer as it was.
    sample_device = resolve_device(device)
    live_stats = None if stats is None else LiveStats(stats)
    if live_stats is not None:
        _check_has_no_normalised_frames(buffer)

    path = make_ready(buffer)
    path.device = sample_device
    if live_stats is not None:
        path.live_stats = live_stats
        for sub_buffer in _upstream.sub_buffers(buffer):  # An ensemble's frames are written to these, and must be raw.
            sub_path = make_ready(sub_buffer)
            sub_path.live_stats = live_stats
    return buffer


def make_ready(buffer: ReplayBuffer) -> SamplePath:
    """Give `buffer` the ready class and a storage on the CPU, and return its `SamplePath`.

    Until the path's `device` is set, samples end up where stock TorchRL would put them.
    """
    _drop_prefetched(buffer)  # Those samples have been through the late transforms, which `finish` would run again.
    storage_device = stored_on(buffer)
    move_storage_to_cpu(buffer)
    if not isinstance(buffer, Ready):
        buffer.sample_path = SamplePath()
        buffer.__class__ = subclass_with(type(buffer), Ready, _FinishesSamples)
    buffer.sample_path.declare(storage_device)  # Sets `declared`: where stock TorchRL would keep the storage.
    _sync(buffer)
    return buffer.sample_path


def is_local(buffer: ReplayBuffer) -> bool:
    """Whether `buffer` samples in the process that asks."""
    return not isinstance(buffer, RayReplayBuffer | RemoteTensorDictReplayBuffer)


def _check_has_no_normalised_frames(buffer: ReplayBuffer) -> None:
    """Refuse a buffer whose frames still have their `"raw"` group, since their other entries are then normalised."""
    buffers = _upstream.sub_buffers(buffer) or [buffer]
    for each in buffers:
        first_frame: Any = each.storage[0] if len(each) else None
        if is_tensor_collection(first_frame) and RAW in first_frame:
            raise ValueError(
                "This buffer holds normalised frames already. Call ready_buffer(buffer, stats=env) before you fill it."
            )


class Ready(ReplayBuffer):
    """The first base of a ready buffer's class, whose methods therefore wrap those of the original class.

    Besides the methods here, it has one for each name in `WRITES`. Those are added below the class.

    Attributes:
        sample_path: What runs the transforms and uploads samples. Its `declared` is the accelerator on which stock
            TorchRL would keep the storage, or `None`. Its `edits` copies the program's in-place edits of frames on
            that accelerator into the CPU storage.
        stock_class: The original class.
    """

    sample_path: SamplePath
    stock_class: type

    # Reading.

    @property
    def _transform(self) -> Any:
        """The buffer's `Compose`. During a CPU read, TorchRL gets `sample_path`, which runs only early transforms."""
        return self.sample_path if _buffer_being_read.get() is self else vars(self)["_transform"]

    @_transform.setter
    def _transform(self, transform: Any) -> None:
        self.__dict__["_transform"] = transform

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        """Read a sample on the CPU. TorchRL calls this from `sample`, or from a prefetching thread."""
        with _cpu_read(self):
            return super()._sample(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        if _buffer_being_read.get() is self:  # TorchRL calls this within its own read, which must stay on the CPU.
            return super().__getitem__(index)
        _sync(self)
        path = self.sample_path
        index = downloaded(index)
        if _indexes_a_full_read(index) and not path.only_uploads():
            # Late transforms and normalising need whole frames. TorchRL gets those by calling `self[:]`.
            return super().__getitem__(index)
        with _cpu_read(self):
            on_cpu = super().__getitem__(index)
        result, _ = path.finish(on_cpu)
        stock_gives_a_view = path.declared is not None and not len(self.transform) and path.live_stats is None
        if stock_gives_a_view:  # The program may then edit the result in order to change the storage.
            path.edits.track(result, on_cpu, are_views=True)
        return result

    def query(self, predicate: Any = None, **options: Any) -> list[Any]:
        """Return the trajectories for which `predicate` is true. Both it and the caller get them on the device."""
        _sync(self)
        path = self.sample_path

        def finished(trajectory: Any) -> Any:
            data, _ = path.finish(trajectory.data)
            return type(trajectory)(data)

        def predicate_on_device(trajectory: Any) -> Any:
            with _cpu_read(None):  # If the user's predicate reads this buffer, it must get finished frames.
                return predicate(finished(trajectory))

        # TorchRL's own predicates work on any device, so they need no upload unless finishing changes the values.
        is_torchrls_predicate = hasattr(predicate, "required_keys")
        can_test_on_cpu = predicate is None or (is_torchrls_predicate and path.only_uploads())
        with _cpu_read(self):
            found = super().query(predicate if can_test_on_cpu else predicate_on_device, **options)
        return [finished(trajectory) for trajectory in found]

    @property
    def storage(self) -> Any:
        """The storage, which is on the CPU.

        The constructors of TorchRL's trainers get a stand-in with no device. They read only `storage.device`, and would
        move every sample there, back to the CPU (pytorch/rl#4366). Only the call stack shows that a trainer is asking.
        """
        caller = sys._getframe(1)
        is_in_constructor = caller.f_code.co_name == "__init__"
        if is_in_constructor and caller.f_globals["__name__"].startswith("torchrl.trainers.algorithms"):
            return types.SimpleNamespace(device=None)
        return super().storage

    # Changing.

    def set_storage(self, *args: Any, **kwargs: Any) -> Any:
        previous_storage = super().set_storage(*args, **kwargs)
        make_ready(self)
        return previous_storage

    def set_rng(self, generator: torch.Generator | None) -> None:
        super().set_rng(generator)
        self.sample_path.generator_state = None  # The next sample is then seeded from the new generator.

    @property
    def update_tensordict_priority(self) -> Callable[[TensorDictBase], None]:
        """The original class's method of this name, with its argument downloaded first.

        Trainers test for this method with `hasattr`. As a property, it raises AttributeError if that class lacks it.
        """
        original = super().update_tensordict_priority

        def update(data: TensorDictBase) -> None:
            if is_users(original):  # The user's override may read any entry.
                original(downloaded(data))
                return
            # TorchRL's method reads only these keys, and does nothing without a prioritised sampler.
            keys = (self.priority_key, "index", "anchor_index", "validity_mask")
            sampler = getattr(self, "prioritized_sampler", self.sampler)
            if isinstance(sampler, PrioritizedSampler):
                original(downloaded(data.select(*keys, strict=False).detach()))

        return update

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        _sync(self)
        return super().state_dict()

    def dumps(self, path: Any) -> None:
        _sync(self)
        super().dumps(path)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _sync(self)
        super().load_state_dict(downloaded(state_dict))
        move_storage_to_cpu(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle by the original class. The ready class is made at run time, so pickle can't find it by name."""
        _sync(self)
        return _blank, (self.stock_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "route" in state:  # The name of `sample_path` in pickles of earlier releases.
            state["sample_path"] = state.pop("route")
        super().__setstate__(state)


def _blank(original_class: type) -> Any:
    """Make an empty ready buffer for pickle to fill. Users' pickles name this function."""
    return object.__new__(subclass_with(original_class, Ready, _FinishesSamples))


# Writing.


def call_with_cpu_arguments(buffer: Ready, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `stock`, the original class's method `name`, with its arguments on the CPU. `name` is one of `WRITES`."""
    _sync(buffer)
    path = buffer.sample_path
    given = (args, kwargs)
    if path.live_stats is not None:
        args, kwargs = as_raw(given)
        path.live_stats.check_are_not_samples((args, kwargs))
    args, kwargs = downloaded((args, kwargs))
    if name in ("add", "extend", "__setitem__"):
        args, kwargs = like_the_stored_frames((args, kwargs), buffer)

    path.edits.forget_views()  # Otherwise a later edit of an earlier read could overwrite the new frames.
    if name in ("add", "extend") and has_no_named_device(buffer):
        path.declare(accelerator_of(given))  # Stock TorchRL would keep such a storage on the device of the frames.
        # A stock ListStorage would keep the given tensors themselves, and so see the program's later edits of them.
        stock_keeps_the_tensors = isinstance(buffer.storage, ListStorage) and not len(buffer.transform)
        if stock_keeps_the_tensors and path.live_stats is None:
            path.edits.track(given, (args, kwargs), are_views=False)

    # For `buffer[key] = value`, TorchRL assigns into `buffer[:]`, which must be the CPU storage and not an upload.
    assigns_into_a_read = name == "__setitem__" and _indexes_a_full_read(index=args[0])
    with _cpu_read(buffer) if assigns_into_a_read else contextlib.nullcontext():
        result = stock(buffer, *args, **kwargs)

    # With a storage on an accelerator, these two stock methods return their result on the device of the frames.
    if name in ("extend", "update_if_present") and path.declared is not None:
        frames_device = accelerator_of(given)
        if frames_device is not None:
            return uploaded(result, frames_device)
    return result


def _make_write_method(name: str) -> Callable[..., Any]:
    def write(self: Ready, *args: Any, **kwargs: Any) -> Any:
        return call_with_cpu_arguments(self, name, getattr(self.stock_class, name), *args, **kwargs)

    return write


for _name in WRITES:
    setattr(Ready, _name, _make_write_method(_name))


# Sampling.


class _FinishesSamples(ReplayBuffer):
    """The last base of a ready buffer's class, between the original class and `ReplayBuffer`.

    A subclass's own `sample` therefore gets the frames and their indices on the device from `super().sample()`.
    """

    def sample(self, batch_size: int | None = None, return_info: bool = False, **options: Any) -> Any:
        _sync(self)
        _seed_from_device_generator(self)
        path = self.sample_path
        data, info = super().sample(batch_size, return_info=True, **options)
        # Stock TorchRL leaves `info` on the CPU if there is no transform and the storage names no device.
        info_stays_on_cpu = path.device is None and not len(self.transform) and has_no_named_device(self)
        if return_info and not info_stays_on_cpu:
            return path.finish(data, info)
        data, _ = path.finish(data)
        return (data, info) if return_info else data


def _seed_from_device_generator(buffer: Any) -> None:
    """If the user gave `buffer` a generator on the device, have the sampler use a CPU generator seeded from its state.

    Seeding the user's generator, or loading its state, then decides the samples, as it does in stock TorchRL.
    """
    generator = _upstream.generator_of(buffer)
    if generator is None or generator.device == CPU:
        return
    path = buffer.sample_path
    state = generator.get_state().numpy().tobytes()
    if _upstream.prefetches(buffer) and state == path.generator_state:
        return  # Seeding discards the prefetched samples, so do it only when the user has changed the state.
    _drop_prefetched(buffer)
    cpu_generator = torch.Generator().manual_seed(zlib.crc32(state))
    for part in (buffer.storage, buffer.sampler, buffer.writer):
        part._rng = cpu_generator  # The public `set_rng` would replace the user's generator in the buffer too.
    torch.rand((), generator=generator, device=generator.device)  # Advance the state, so that the next seed differs.
    path.generator_state = generator.get_state().numpy().tobytes()


def _drop_prefetched(buffer: ReplayBuffer) -> None:
    """Wait for the samples that are being prefetched, and discard them."""
    futures = buffer._prefetch_queue
    while futures:
        futures.popleft().exception()  # This waits like `result()`, but doesn't raise.


def _sync(buffer: Any) -> None:
    """Catch up with the program, which may have changed the transforms of `buffer`, or edited frames in place."""
    buffer.sample_path.set_transforms(flatten(buffer.transform))
    buffer.sample_path.edits.write_back()


@contextlib.contextmanager
def _cpu_read(buffer: Ready | None) -> Iterator[None]:
    """Within the block, this thread's reads of `buffer` stay on the CPU and run only the early transforms.

    With `None`, the block suspends an enclosing `_cpu_read`.
    """
    token = _buffer_being_read.set(buffer)
    try:
        yield
    finally:
        _buffer_being_read.reset(token)


def _indexes_a_full_read(index: Any) -> bool:
    """Whether TorchRL treats `buffer[index]` as `buffer[:][index]`. It does for a key, and for several dimensions."""
    if isinstance(index, tuple):
        return len(index) > 1 or isinstance(index[0], str)
    return isinstance(index, str)
