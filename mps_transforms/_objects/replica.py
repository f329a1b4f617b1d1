"""Bringing objects to the state of a snapshot. That keeps the policy of a worker or of a thread current."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._transfer.devices import CPU
from .._transfer.tensors import NARROW, move
from . import graph
from .snapshot import Link, Node, Pickled, Place, Shared, Snapshot, View, bytes_of, layout_of, place_like


def write(
    objects: dict[int, Any], snapshot: Snapshot, since: Snapshot | None = None, device: torch.device = CPU
) -> Any:
    """Update `objects` in place, make those that are missing on `device`, and return the root.

    With `since`, only what differs from that snapshot is written, so other changes to the objects stay. A call that
    was interrupted can be repeated.
    """
    run = _Writer(objects, snapshot, since or Snapshot(), device).run
    # What is made in inference mode can't be updated outside it.
    return torch.inference_mode(False)(run)() if torch.is_inference_mode_enabled() else run()


def unpickle(data: bytes, links: list[Any]) -> Any:
    """The object in `data`, which refers to `links` by their index."""
    return _LinkedUnpickler(data, links).load()


class _Writer:
    def __init__(self, objects: dict[int, Any], snapshot: Snapshot, since: Snapshot, device: torch.device) -> None:
        self.objects, self.snapshot, self.since, self.device = objects, snapshot, since, device
        self.visited: set[int] = set()
        self.rewritten: set[int] = set()

    def run(self) -> Any:
        self._write_memory()
        root = self._resolve(self.snapshot.root)
        for key in self.snapshot.parts:
            self._object(key)
        self._count_versions()
        return root

    def _count_versions(self) -> None:
        """A cache of what the copy's weights gave may go by their versions. On the device, that would break a graph."""
        for key, part in self.snapshot.parts.items() if self.rewritten else ():
            if type(part) is View and part.memory.key in self.rewritten and self.objects[key].is_cpu:
                torch.autograd.graph.increment_version(self.objects[key])

    def _write_memory(self) -> None:
        changed: dict[torch.device, dict[int, Tensor]] = {}
        for key, values in self.snapshot.memory.items():
            storage = self.objects.get(key)
            device = self.device if storage is None else storage.device
            known = self.since.memory.get(key)
            if known is None and storage is not None and device == CPU:
                known = bytes_of(storage).numpy()
            if storage is None or known is None or not np.array_equal(values, known):
                changed.setdefault(device, {})[key] = torch.from_numpy(values)
        for device, group in changed.items():
            for key, arrived in zip(group, move(list(group.values()), device), strict=True):
                if key in self.objects and self.objects[key].nbytes() == len(arrived):
                    bytes_of(self.objects[key]).copy_(arrived)
                else:
                    self.objects[key] = arrived.clone().untyped_storage()
                self.rewritten.add(key)

    def _resolve(self, value: Any) -> Any:
        cls = type(value)
        if cls is Link:
            return self._object(value.key)
        if cls is Shared:
            return self.snapshot.shared[value]
        return tuple(map(self._resolve, value)) if cls is tuple else value

    def _object(self, key: int) -> Any:
        if key in self.visited:
            return self.objects[key]
        part = self.snapshot.parts[key]
        before = self.since.parts.get(key) if key in self.objects else None
        if _is_unchanged(part, before):
            self.visited.add(key)
        elif isinstance(part, Node):
            self._write_node(key, part, before)
        elif isinstance(part, View):
            self._write_view(key, part, before)
        else:
            made = self._unpickle(part) if isinstance(part, Pickled) else self._place(key, part)
            if key not in self.visited:  # What it links to may have led back to it.
                self.objects[key] = made
                self.visited.add(key)
        return self.objects[key]

    def _write_node(self, key: int, part: Node, before: Any) -> None:
        cls = self._resolve(part.cls)
        if is_new := key not in self.objects:
            self.objects[key] = graph.blank(cls, part.maxlen)
        self.visited.add(key)
        node = self.objects[key]
        if type(node) is not cls:  # A lazy layer changes its class, and so does a parametrised one.
            object.__setattr__(node, "__class__", cls)
        if not part.by_protocol:
            graph.fill(node, self._merged({} if before is None else graph.entries(node), part, before))
            return
        current = {} if is_new else node.__getstate__()
        merged = self._merged(current, part, before)
        for name in current.keys() - merged.keys():
            vars(node).pop(name, None)
        node.__setstate__(merged)

    def _write_view(self, key: int, part: View, before: Any) -> None:
        cls, tensor, storage = self._resolve(part.cls), self.objects.get(key), self.objects[part.memory.key]
        if part.dtype in NARROW and storage.device.type == "mps":  # Acting made it, on the CPU.
            wide = torch.from_numpy(self.snapshot.memory[part.memory.key]).untyped_storage()
            data = move([_view(wide, part)], storage.device)[0]
        elif type(tensor) is cls and _is_view(tensor, storage, part):
            data = None
        else:
            data = _view(storage, part)
        if tensor is None:
            tensor = self.objects[key] = _as(cls, data)
        elif data is not None:  # In place, since an optimiser may hold it.
            tensor.requires_grad = False
            tensor.data, tensor.__class__ = data, cls
        self.visited.add(key)
        if tensor.requires_grad != part.requires_grad and tensor.is_leaf:
            tensor.requires_grad = part.requires_grad
        if part.entries or vars(tensor):
            tensor.__dict__ = self._merged(vars(tensor), part, before)

    def _merged(self, current: dict[Any, Any], part: Node | View, before: Any) -> dict[Any, Any]:
        """The entries of `part`, except that those which it has left as they were `before` are taken from `current`."""
        if before is None:
            return {self._resolve(name): self._resolve(value) for name, value in part.entries.items()}
        old, merged = getattr(before, "entries", {}), {}
        for name, value in part.entries.items():
            own = name if type(name) is str else self._resolve(name)
            kept = name in old and old[name] == value and own in current
            merged[own] = current[own] if kept else self._resolve(value)
        removed = {self._lookup(name) for name in old if name not in part.entries}
        return merged | {name: value for name, value in current.items() if name not in merged and name not in removed}

    def _lookup(self, name: Any) -> Any:
        """An entry's name in the earlier snapshot, whose objects may be gone from this one."""
        if type(name) is tuple:
            return tuple(map(self._lookup, name))
        if type(name) is Link:
            return self.objects.get(name.key)
        return self.since.shared[name] if type(name) is Shared else name

    def _unpickle(self, part: Pickled) -> Any:
        return unpickle(part.data, [self._resolve(link) for link in part.links])

    def _place(self, key: int, part: Place) -> str | torch.device:
        return self.objects.get(key) or place_like(part.cls, self.device)


class _LinkedUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, links: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._links = links

    def persistent_load(self, index: int) -> Any:
        return self._links[index]


def _as(cls: type, data: Any) -> Tensor:
    return data if cls is Tensor else nn.Parameter(data, False) if cls is nn.Parameter else data.as_subclass(cls)


def _is_view(tensor: Any, storage: torch.UntypedStorage, part: View) -> bool:
    form = tensor.dtype, layout_of(tensor), tensor.is_conj()
    return tensor.untyped_storage() is storage and form == (part.dtype, part.layout, part.is_conj)


def _is_unchanged(part: Any, before: Any) -> bool:
    """Equal dicts may differ in order, and a `Sequential` runs its layers in that order."""
    return part == before and list(getattr(part, "entries", ())) == list(getattr(before, "entries", ()))


def _view(storage: torch.UntypedStorage, part: View) -> Tensor:
    view = torch.empty(0, dtype=part.dtype, device=storage.device).set_(storage, *part.layout)
    return view.conj() if part.is_conj else view
