"""A mirror is an up-to-date CPU copy of an object, such as a policy. Worker processes and threads act with one.

A `Source` takes snapshots of the original, and a `Copy` applies them, in the same process or in another:

    source, copy = Source(), Copy()
    policy_on_the_cpu = copy.update(source.snapshot(policy))

A snapshot describes each object in the policy as a *part*, under a key that stays the same from one snapshot to the
next. `Copy.update` writes only what differs between two snapshots, and writes it in place. So the copy takes the
program's edits, and keeps what it has changed itself, such as a step counter or the state of a random generator.

`copy.deepcopy` can't do this job. It gives views on `mps` separate memory, tensordict's classes bypass its memo, and
a fresh copy would lose the state that the last copy has built up.
"""

from __future__ import annotations

import functools
import io
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from tensordict import is_tensor_collection
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from .._transfer.devices import CPU, names_the_device
from .._transfer.trees import refusing_depth
from . import contents
from .pickling import CPUPickler, dumps, loads_with_references
from .storages import Layout, bytes_of, download_bytes, is_dense, layout_of, view_of

_new_keys = itertools.count()


class CannotCopy(ValueError):
    """A `shares` function raises this for an object that can be neither shared nor copied."""


@dataclass(frozen=True, slots=True)
class Ref:
    """Refers to the part with this key. An *encoded* value is a number or other atom, a `Ref`, or a tuple of them."""

    key: Hashable


class ContainerPart(NamedTuple):
    """A module, a dict, a list or another container, as contents.py defines that. It is updated entry by entry."""

    cls: Ref
    entries: dict[Any, Any]  # Both the names and the values are encoded.
    maxlen: int | None  # Only a deque has this.
    uses_setstate: bool  # The entries come from `__getstate__`, and go to `__setstate__`.


class TensorPart(NamedTuple):
    """A tensor, whose values are in the snapshot's `storages`. It is updated in place."""

    cls: Ref
    entries: dict[Any, Any]  # Its Python attributes.
    storage: Hashable
    layout: Layout
    requires_grad: bool


class PickledPart(NamedTuple):
    """Any other object, such as a function or an array. It gets a new key when its pickle changes, and is replaced."""

    data: bytes


class SharedPart(NamedTuple):
    """An object that a copy in the same process uses as it is."""

    value: Any


@dataclass
class Snapshot:
    """The state of an object at one moment. `root` is that object, encoded."""

    root: Any = None
    parts: dict[Hashable, ContainerPart | TensorPart | PickledPart | SharedPart] = field(default_factory=dict)
    storages: dict[Hashable, np.ndarray] = field(default_factory=dict)


class Source:
    """Takes snapshots, and changes nothing in the original.

    Args:
        shares: For a copy in this process, picks the objects that the copy uses as they are, such as a lock. For a
            copy in another process, leave it out. Objects then decide by their `__getstate__` what is sent.
    """

    def __init__(self, shares: Callable[[Any], bool] | None = None) -> None:
        self._shares = shares
        # By id, each object of the last snapshot with its key. Keeping the object alive keeps its id unique.
        self._known: dict[int, tuple[Any, int]] = {}

    @refusing_depth("An attribute of the policy")
    def snapshot(self, root: Any, substitutes: dict[int, Any] | None = None) -> Snapshot:
        """Describe `root` as it is now, with one GPU synchronisation.

        `substitutes` maps the id of an object in `root` to another object, which the copy is to use in its place.
        """
        reader = _Reader(self._known, self._shares, substitutes or {})
        snapshot = reader.snapshot
        snapshot.root = reader.encode(root)
        downloaded = download_bytes(list(reader.storages.values()))
        for (key, storage), values in zip(reader.storages.items(), downloaded, strict=True):
            is_programs_memory = storage.device == CPU  # The program may write to it while the snapshot waits.
            snapshot.storages[key] = values.numpy().copy() if is_programs_memory else values.numpy()
        self._known = reader.known
        return snapshot


class _Reader:
    """Builds one snapshot."""

    def __init__(
        self,
        known_before: dict[int, tuple[Any, int]],
        shares: Callable[[Any], bool] | None,
        substitutes: dict[int, Any],
    ) -> None:
        self.snapshot = Snapshot()
        self.storages: dict[Hashable, torch.UntypedStorage] = {}
        self.known: dict[int, tuple[Any, int]] = {}
        self._known_before = known_before
        self._shares = shares
        self._is_for_another_process = shares is None
        self._substitutes = substitutes
        self._refs: dict[int, Ref] = {}  # By id, the objects that have a part already.

    def encode(self, value: Any, name: Any = None) -> Any:
        """Encode `value`, which is the entry `name` of its container, and add the parts that it needs."""
        if type(value) in (str, torch.device) and names_the_device(value, name):
            return "cpu" if type(value) is str else CPU
        if type(value) in contents.ATOMS or type(value) is torch.device:
            return value
        if type(value) is tuple:
            return tuple(self.encode(element) for element in value)
        if id(value) in self._refs:
            return self._refs[id(value)]
        if id(value) in self._substitutes:
            return self._add_shared(self._substitutes[id(value)])
        if self._shares is not None and self._shares(value):
            return self._add_shared(value)
        if is_dense(value):
            return self._add_tensor(value)
        entries = self._entries_of(value)
        return self._add_pickled(value) if entries is None else self._add_container(value, entries)

    def needs_own_part(self, value: Any) -> bool:
        """Tell whether `value`, which lies inside a pickled object, gets a part of its own.

        A plain list or dict there gets none, because `__reduce__` may have made it just for this pickle. It would get a
        new key in each snapshot, so the pickle would seem to change, and the copy would lose its own state.
        """
        if type(value) in contents.ATOMS or type(value) in (tuple, torch.device):
            return False
        if id(value) in self._refs or isinstance(value, Tensor | type):
            return True
        if contents.is_container(value) and type(value) not in contents.COLLECTIONS:
            return True
        return self._shares is not None and self._shares(value)

    def _key_of(self, value: Any) -> int:
        """Return the key that `value` had in the last snapshot, or a new key."""
        if id(value) not in self.known:
            self.known[id(value)] = self._known_before.get(id(value)) or (value, next(_new_keys))
        _, key = self.known[id(value)]
        return key

    def _new_ref(self, value: Any, key: Hashable) -> Ref:
        self._refs[id(value)] = Ref(key)
        return self._refs[id(value)]

    def _encode_entries(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        return {self.encode(name): self.encode(value, name) for name, value in entries.items()}

    def _add_shared(self, value: Any) -> Ref:
        # The key differs from that of a copied part, because an object may be shared now and be copied later.
        ref = self._new_ref(value, (self._key_of(value), "shared"))
        self.snapshot.parts[ref.key] = SharedPart(value)
        return ref

    def _add_tensor(self, tensor: Tensor) -> Ref:
        ref = self._new_ref(tensor, self._key_of(tensor))
        storage = tensor.untyped_storage()
        storage_key = (self._key_of(storage), storage.nbytes())  # A storage that is resized counts as a new storage.
        self.storages[storage_key] = storage
        self.snapshot.parts[ref.key] = TensorPart(
            cls=self.encode(type(tensor)),
            entries=self._encode_entries(vars(tensor)),
            storage=storage_key,
            layout=layout_of(tensor),
            requires_grad=tensor.requires_grad and tensor.is_leaf,
        )
        return ref

    def _add_container(self, container: Any, entries: dict[Any, Any]) -> Ref:
        ref = self._new_ref(container, self._key_of(container))
        if isinstance(container, nn.Module):
            # Give the module's dicts of parameters, buffers and submodules their parts now, before `encode` could
            # share an empty one. A buffer that the copy registers would otherwise appear in the original too.
            for name in contents.MODULE_TABLES:
                table = entries.get(name)
                if type(table) is dict and id(table) not in self._refs:
                    self._add_container(table, contents.entries(table))
        is_from_getstate = self._is_for_another_process and _has_getstate(container)
        self.snapshot.parts[ref.key] = ContainerPart(
            cls=self.encode(type(container)),
            entries=self._encode_entries(entries),
            maxlen=container.maxlen if isinstance(container, deque) else None,
            uses_setstate=is_from_getstate and hasattr(container, "__setstate__"),
        )
        return ref

    def _entries_of(self, value: Any) -> dict[Any, Any] | None:
        """Return the entries by which `value` can be updated, or `None` if it must be pickled whole."""
        cls = type(value)
        base = contents.builtin_base(cls)
        if base is None:
            return None
        if cls is base or not self._is_for_another_process:
            return contents.entries(value)
        # For another process, respect how the class wants to be pickled. It may leave out a lock or an open file.
        has_own_reduce = cls.__reduce_ex__ is not base.__reduce_ex__ or cls.__reduce__ is not base.__reduce__
        if has_own_reduce or cls in cloudpickle.Pickler.dispatch_table:
            return None
        if not _has_getstate(value):
            return contents.entries(value)
        state = value.__getstate__()
        is_dict_of_attributes = base is object and type(state) is dict
        return state if is_dict_of_attributes else None

    def _add_pickled(self, value: Any) -> Ref:
        try:
            data = self._pickle(value)
        except (TypeError, ValueError) as error:
            if self._is_for_another_process or isinstance(error, CannotCopy):
                raise
            return self._add_shared(value)  # Python can't copy it, but a copy in this process can use it.
        ref = self._new_ref(value, (self._key_of(value), hash(data)))
        self.snapshot.parts[ref.key] = PickledPart(data)
        return ref

    def _pickle(self, value: Any) -> bytes:
        if isinstance(value, type):  # A class can't refer to parts, since it is needed to make them.
            return dumps(value, "policy", comparable=True)
        # Encoding an object first gives it a part, so that the pickle below refers to that part and doesn't contain it.
        if isinstance(value, functools.partial):
            self.encode(value.keywords)  # In a container's part, `device="mps"` becomes `device="cpu"`.
        elif type(value) is weakref.ref:
            self.encode(value())  # A referent that existed only inside the pickle would die as soon as it is loaded.
        file = io.BytesIO()
        _PartPickler(file, self, value).dump(value)
        return file.getvalue()


class _PartPickler(CPUPickler):
    """Pickles `root`. In the place of each tensor, module or other part within `root`, it writes that part's key."""

    def __init__(self, file: io.BytesIO, reader: _Reader, root: Any) -> None:
        super().__init__(file)
        self._reader = reader
        self._root = root

    def persistent_id(self, value: Any) -> Hashable | None:
        if value is self._root or not self._reader.needs_own_part(value):
            return None
        return self._reader.encode(value).key

    def reducer_override(self, value: Any) -> Any:
        if type(value) is weakref.ref:
            referent = value()
            return weakref.ref, (set() if referent is None else referent,)  # The set dies at once, as the referent has.
        return super().reducer_override(value)


def _has_getstate(value: Any) -> bool:
    """Tell whether `value` has a `__getstate__` of its own that a mirror can use.

    That of a `TensorDictModule` pickles the wrapped function by itself, which would duplicate a network in its closure.
    That of a hook's handle fails once the hooked module is gone, and that of a parametrised module always fails.
    A tensordict's `__setstate__` works only on a new object, and so can't update one.
    """
    unusable = (object.__getstate__, TensorDictModule.__getstate__, RemovableHandle.__getstate__)
    if type(value).__getstate__ in unusable or is_tensor_collection(value):
        return False
    return not (isinstance(value, nn.Module) and is_parametrized(value))


class Copy:
    """The copy on the CPU, which `update` builds from a first snapshot and keeps current with later ones."""

    def __init__(self) -> None:
        self._objects: dict[Hashable, Any] = {}  # By key, the copy's objects and storages.
        self._last = Snapshot()
        self._next = Snapshot()
        self._updated: set[Hashable] = set()

    @torch.inference_mode(False)  # A tensor that is made in inference mode can't be updated outside it.
    def update(self, snapshot: Snapshot) -> Any:
        """Apply what differs between the last snapshot and `snapshot`, and return the copy of the root."""
        self._next = snapshot
        self._updated = set()
        changed_storages = self._update_storages()
        root = self._decode(snapshot.root)
        for key, part in snapshot.parts.items():
            value = self._object(key)
            if isinstance(part, TensorPart) and part.storage in changed_storages:
                torch.autograd.graph.increment_version(value)  # This invalidates caches that are keyed on the version.
        self._objects = {key: self._objects[key] for key in (*snapshot.parts, *snapshot.storages)}
        self._last = snapshot
        return root

    def _update_storages(self) -> set[Hashable]:
        """Write the storages whose bytes the original has changed, and return their keys."""
        changed = set()
        for key, values in self._next.storages.items():
            if key not in self._last.storages:
                self._objects[key] = torch.from_numpy(values).clone().untyped_storage()
                changed.add(key)
            elif not np.array_equal(values, self._last.storages[key]):
                bytes_of(self._objects[key]).copy_(torch.from_numpy(values))
                changed.add(key)
        return changed

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) is Ref:
            return self._object(encoded.key)
        if type(encoded) is tuple:
            return tuple(self._decode(element) for element in encoded)
        return encoded

    def _object(self, key: Hashable) -> Any:
        """Return the copy's object for `key`, after making or updating it if that hasn't been done yet."""
        if key in self._updated:
            return self._objects[key]
        part = self._next.parts[key]
        before = self._last.parts.get(key)
        if isinstance(part, SharedPart):
            self._objects[key] = part.value
        elif isinstance(part, PickledPart):
            if before is None:
                loaded = loads_with_references(part.data, self._object)
                # If the pickle refers to a container that refers back to it, then filling that container has loaded
                # the pickle a second time. The container has that second object, so keep it.
                self._objects.setdefault(key, loaded)
        elif part != before or list(part.entries) != list(before.entries):
            # The order of entries is compared too, because it decides the order of the layers in a `Sequential`.
            if isinstance(part, TensorPart):
                self._update_tensor(key, part, before)
            else:
                self._update_container(key, part, before)
        self._updated.add(key)
        return self._objects[key]

    def _update_container(self, key: Hashable, part: ContainerPart, before: Any) -> None:
        cls = self._decode(part.cls)
        if before is None:
            self._objects[key] = contents.empty_container(cls, part.maxlen)
        container = self._objects[key]
        self._updated.add(key)  # An entry may lead back to this container.
        if type(container) is not cls:  # A lazy layer changes its class at its first call.
            object.__setattr__(container, "__class__", cls)
        if not part.uses_setstate:
            contents.set_entries(container, self._merged(contents.entries(container), part, before))
            return
        current = {} if before is None else container.__getstate__()
        merged = self._merged(current, part, before)
        for name in current.keys() - merged.keys():  # `__setstate__` only adds attributes.
            vars(container).pop(name, None)
        container.__setstate__(merged)

    def _update_tensor(self, key: Hashable, part: TensorPart, before: Any) -> None:
        cls = self._decode(part.cls)
        data = view_of(self._objects[part.storage], part.layout)
        if before is None:
            self._objects[key] = data.as_subclass(cls) if cls is not nn.Parameter else nn.Parameter(data, False)
        tensor = self._objects[key]
        self._updated.add(key)
        tensor.requires_grad = False  # Otherwise PyTorch refuses data of an integer dtype.
        tensor.data = data
        tensor.__class__ = cls
        tensor.requires_grad = part.requires_grad
        tensor.__dict__ = self._merged(vars(tensor), part, before)

    def _merged(self, current: dict[Any, Any], part: ContainerPart | TensorPart, before: Any) -> dict[Any, Any]:
        """Return the copy's `current` entries with the changes that lead from the part `before` to `part`."""
        old_entries = {} if before is None else before.entries
        merged = {}
        for encoded_name, encoded in part.entries.items():
            name = self._decode(encoded_name)
            is_unchanged = encoded_name in old_entries and old_entries[encoded_name] == encoded
            merged[name] = current[name] if is_unchanged and name in current else self._decode(encoded)
        removed = {self._old_name(name) for name in old_entries if name not in part.entries}
        added_by_the_copy = {
            name: value for name, value in current.items() if name not in merged and name not in removed
        }
        return merged | added_by_the_copy

    def _old_name(self, encoded: Any) -> Any:
        """Decode an entry's name from the last snapshot. A dict's key may be an object that the new snapshot lacks."""
        if type(encoded) is tuple:
            return tuple(self._old_name(element) for element in encoded)
        return self._objects[encoded.key] if type(encoded) is Ref else encoded
