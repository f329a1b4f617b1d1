"""A snapshot: all that a policy is at one moment, as a table on the CPU that compares by value.

Each object keeps its key from one snapshot to the next, so two snapshots show what has changed between them.
"""

from __future__ import annotations

import functools
import io
import itertools
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from .. import _upstream
from .._transfer.devices import CPU, names_the_device
from .._transfer.tensors import move
from .._transfer.trees import refusing_depth
from . import graph

BULK = 1000
"""A collection with this many members is data, and is taken whole where it can be."""

_new_keys = itertools.count(2**62)  # So that no tuple of a user's equals a link.


class Link(NamedTuple):
    """Stands for the object with this key. `edition` changes when that object can't be updated, only replaced."""

    key: int
    edition: int = 0


class Shared(int):
    """Stands, by its id, for an object that both sides use, and that therefore can't go stale."""

    __slots__ = ()


class Node(NamedTuple):
    """An object that is updated entry by entry: through its `__setstate__`, if `by_protocol`."""

    cls: Any
    entries: dict[Any, Any]
    maxlen: int | None = None
    by_protocol: bool = False


class View(NamedTuple):
    """A tensor. Its values are in `memory`, which others may view too."""

    cls: Any
    entries: dict[Any, Any]
    memory: Link
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # The offset, the shape and the strides.
    is_conj: bool
    requires_grad: bool


class Pickled(NamedTuple):
    """Any other object, as Python's copy protocol gives it, around `links` to what it holds."""

    data: bytes
    links: tuple[Any, ...]


class Place(NamedTuple):
    """The device, as a `torch.device` or as its name."""

    cls: type


@dataclass
class Snapshot:
    """`root` and each entry is an atom, a `Link`, a `Shared` or a tuple of those."""

    root: Any = None
    parts: dict[int, Node | View | Pickled | Place] = field(default_factory=dict)
    memory: dict[int, np.ndarray] = field(default_factory=dict)  # The bytes of each storage.
    shared: dict[int, Any] = field(default_factory=dict)  # By id.


class Reader:
    """Takes one snapshot, and changes nothing. A subclass says which objects are shared.

    Attributes:
        objects: By key, the objects that were read. The next reader is given them, and keeps their keys.
    """

    def __init__(self, earlier: dict[int, Any]) -> None:
        self.snapshot = Snapshot()
        self.objects: dict[int, Any] = {}
        self._keys = {id(value): key for key, value in earlier.items()}
        self._links: dict[int, Link] = {}
        self._memory: list[int] = []

    @refusing_depth("An attribute of the policy")
    def read(self, root: Any) -> Snapshot:
        """The snapshot of `root`, after one wait."""
        self.snapshot.root = self.encode(root)
        self.snapshot.memory = read_memory({key: self.objects[key] for key in self._memory})
        return self.snapshot

    def shares(self, value: Any) -> bool:
        """Whether the other side uses `value` itself."""
        raise NotImplementedError

    def is_place(self, value: str | torch.device, name: Any) -> bool:
        """Whether `value`, the entry `name`, says that something is on the device."""
        return names_the_device(value, name)

    def encode(self, value: Any, name: Any = None) -> Any:
        """What stands for `value` in the snapshot."""
        cls = type(value)
        if (cls is str or cls is torch.device) and self.is_place(value, name):
            self.snapshot.parts[(place := self.link(value)).key] = Place(cls)
            return place
        if cls in graph.ATOMS:
            return value
        if (link := self._links.get(id(value))) is not None:
            return link
        if cls is tuple and (len(value) < BULK or name == graph.MEMBERS):
            return tuple(map(self.encode, value))
        return self.share(value) if self.shares(value) else self.copy(value)

    def share(self, value: Any) -> Shared:
        self.snapshot.shared[id(value)] = value
        if issubclass(type(value), Tensor) and is_dense(value):  # So is any view of it.
            self.share(value.untyped_storage())
        return Shared(id(value))

    def copy(self, value: Any) -> Any:
        """A link to a new part for `value`."""
        if is_dense(value):
            return self._view(value)
        if type(value) is tuple:
            return tuple(map(self.encode, value))
        if graph.base_of(type(value)) is None or (state := self.state_of(value)) is None:
            return self.pickled(value)
        link = self.link(value)
        for name in _upstream.MODULE_TABLES if isinstance(value, nn.Module) else ():
            # Also while they are empty, since acting may register something.
            if type(table := state.get(name)) is dict and id(table) not in self._links:
                self.copy(table)
        maxlen = value.maxlen if isinstance(value, deque) else None
        entries = self._entries(state)
        self.snapshot.parts[link.key] = Node(self.encode(type(value)), entries, maxlen, self.by_protocol(value))
        return link

    def state_of(self, value: Any) -> dict[Any, Any] | None:
        """The entries of `value`, or `None` if it must be taken whole."""
        return graph.entries(value)

    def by_protocol(self, value: Any) -> bool:
        return False

    def _entries(self, state: dict[Any, Any]) -> dict[Any, Any]:
        encode = self.encode
        return {name if type(name) is str else encode(name): encode(value, name) for name, value in state.items()}

    def pickled(self, value: Any) -> Any:
        """A link to `value` as a whole. What Python can't copy is shared."""
        try:
            return self.pickled_or_refused(value)
        except (TypeError, ValueError):
            return self.share(value)

    def pickled_or_refused(self, value: Any) -> Link:
        if isinstance(value, functools.partial):  # Its keywords may name the device.
            self.encode(value.keywords)
        elif type(value) is weakref.ref:  # A referent inside the pickle would die at once.
            self.encode(value())
        pickler = _LinkingPickler(file := io.BytesIO(), self, value)
        pickler.dump(value)
        return self.add_whole(value, Pickled(file.getvalue(), tuple(pickler.links)))

    def add_whole(self, value: Any, part: Pickled) -> Link:
        link = self.link(value, hash(part))
        self.snapshot.parts[link.key] = part
        return link

    def stands_apart(self, value: Any) -> bool:
        """Whether `value`, met inside a pickle, is linked. A plain container there may be made for the occasion."""
        if id(value) in self._links or isinstance(value, Tensor | torch.device):
            return True
        return graph.base_of(type(value)) not in (None, type(value)) or self.shares(value)

    def link(self, value: Any, edition: int = 0) -> Link:
        if (key := self._keys.get(id(value))) is None:
            key = self._keys[id(value)] = next(_new_keys)
        self.objects[key] = value
        link = self._links[id(value)] = Link(key, edition)
        return link

    def _view(self, tensor: Tensor) -> Link:
        link, storage = self.link(tensor), tensor.untyped_storage()
        memory = self.link(storage, storage.nbytes())
        self._memory.append(memory.key)
        self.snapshot.parts[link.key] = View(
            self.encode(type(tensor)),
            self._entries(vars(tensor)) if vars(tensor) else {},
            *(memory, tensor.dtype, layout_of(tensor), tensor.is_conj(), tensor.requires_grad and tensor.is_leaf),
        )
        return link


class _LinkingPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, reader: Reader, whole: Any) -> None:
        super().__init__(file)
        self._reader, self._whole = reader, whole
        self.links: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if value is self._whole or type(value) in graph.ATOMS or type(value) is tuple:
            return None
        if not self._reader.stands_apart(value):
            return None
        self.links.append(self._reader.encode(value))
        return len(self.links) - 1

    def reducer_override(self, value: Any) -> Any:
        if type(value) is weakref.ref:
            return weakref.ref, (set() if value() is None else value(),)
        return super().reducer_override(value)


def place_like(cls: type, device: torch.device) -> str | torch.device:
    """`device` as a new object of `cls`, whose identity tells it from any other mention of that device."""
    return "".join(list(str(device))) if cls is str else torch.device(str(device))


def read_memory(storages: dict[int, torch.UntypedStorage]) -> dict[int, np.ndarray]:
    """The bytes of each of `storages`, after one wait."""
    arrived = move(list(map(bytes_of, storages.values())), CPU)
    return {key: values.numpy() for key, values in zip(storages, arrived, strict=True)}


def is_dense(value: Any) -> bool:
    """Whether `value` is a tensor that its storage and its layout describe."""
    cls = type(value)
    if not issubclass(cls, Tensor) or cls.__reduce_ex__ not in (Tensor.__reduce_ex__, nn.Parameter.__reduce_ex__):
        return False
    plain = cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and value.layout == torch.strided
    return plain and not (value.is_meta or value.is_nested or value.is_quantized)


def layout_of(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    """All of `storage`. As bytes, a policy's tensors travel in one pack, and NaNs compare as equal."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
