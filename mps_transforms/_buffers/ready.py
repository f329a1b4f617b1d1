"""What a ready buffer's class has, around the methods of the class that the user chose."""

from __future__ import annotations

import contextlib
import contextvars
import types
from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import PrioritizedSampler, RayReplayBuffer, RemoteTensorDictReplayBuffer, ReplayBuffer

from .. import _upstream
from .._transfer.mixing import mixed
from .._transfer.pytrees import accelerator_of, brought_down
from .._transfer.users_code import is_users
from .._transforms.stack import flatten
from .route import Route
from .storage import bring_down, follows_its_data, stored_on

WRITES = (
    *("add", "extend", "__setitem__", "set_", "set_at_", "update_", "write_all", "mark_update"),
    *("update_priority", "update_if_present", "submit_update_if_present"),
)
"""The methods that take frames, indices or priorities."""

_reading: contextvars.ContextVar[Any] = contextvars.ContextVar("reading", default=None)


class Ready(ReplayBuffer):
    """Comes before the user's class. All that is written comes down first, so TorchRL's own code sees only the CPU."""

    route: Route
    stock_class: type

    @property
    def _transform(self) -> Any:
        """TorchRL runs this as it reads, on whichever thread, and then it is only the part that is safe there."""
        return self.route if _reading.get() is self else vars(self)["_transform"]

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
                stock(brought_down(data))
            elif isinstance(getattr(self, "prioritized_sampler", self.sampler), PrioritizedSampler):
                keys = self.priority_key, "index", "anchor_index", "validity_mask"
                stock(brought_down(data.select(*keys, strict=False).detach()))

        return update

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        with _read(self):
            return super()._sample(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        if _reading.get() is self:
            return super().__getitem__(index)
        route, index = _current_route(self), brought_down(index)
        if _goes_through_a_read(index) and not route.is_plain():
            return super().__getitem__(index)
        with _read(self):
            data = super().__getitem__(index)
        return route.finish(data)[0]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.stock_class,), self.__getstate__()


def write_down(buffer: Ready, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `stock`, which is the method `name` of a stock buffer, with its arguments on the CPU."""
    if name in ("add", "extend") and follows_its_data(buffer):
        buffer.route.declare(accelerator_of((args, kwargs)))
    args, kwargs = brought_down((args, kwargs))
    with _read(buffer) if name == "__setitem__" and _goes_through_a_read(args[0]) else contextlib.nullcontext():
        return stock(buffer, *args, **kwargs)


def _writing(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: write_down(self, name, getattr(self.stock_class, name), *args, **kwargs)


for _name in WRITES:
    setattr(Ready, _name, _writing(_name))


class _Delivering(ReplayBuffer):
    """Comes after the user's class, which so finds a sample on the device with its indices, as TorchRL gives them."""

    def sample(self, batch_size: int | None = None, return_info: bool = False, **options: Any) -> Any:
        route = _current_route(self)
        data, info = super().sample(batch_size, return_info=True, **options)
        return route.finish(data, info) if return_info else route.finish(data)[0]


def is_local(buffer: ReplayBuffer) -> bool:
    """Whether `buffer` samples in the process that asks."""
    return not isinstance(buffer, RayReplayBuffer | RemoteTensorDictReplayBuffer)


def make_ready(buffer: ReplayBuffer) -> Route:
    """Give `buffer` the ready class and a storage on the CPU. Its samples stay where stock TorchRL would put them."""
    _upstream.drop_prefetched(buffer)  # They have been through all the transforms.
    declared = stored_on(buffer)
    bring_down(buffer)
    if not isinstance(buffer, Ready):
        buffer.route = Route()
        buffer.__class__ = mixed(type(buffer), Ready, _Delivering)
    buffer.route.declare(declared)
    return _current_route(buffer)


def _goes_through_a_read(index: Any) -> bool:
    """Whether TorchRL finds `index` in `buffer[:]`, as it does a key."""
    return isinstance(index, str) or (isinstance(index, tuple) and (len(index) > 1 or isinstance(index[0], str)))


def _current_route(buffer: Any) -> Route:
    buffer.route.follow(flatten(buffer.transform))
    return buffer.route


@contextlib.contextmanager
def _read(buffer: Ready) -> Iterator[None]:
    token = _reading.set(buffer)
    try:
        yield
    finally:
        _reading.reset(token)


def _blank(cls: type) -> Any:
    return object.__new__(mixed(cls, Ready, _Delivering))
