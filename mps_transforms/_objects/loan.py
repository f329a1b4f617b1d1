"""Lending a policy to the CPU: it stays the same objects, whose device tensors point at CPU twins for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchrl.data import TensorSpec

from .. import _upstream
from .._transfer.action_specs import SyncedSpecs
from .._transfer.devices import CPU, device_of, is_on_device, names_the_device
from .._transfer.tensors import move
from .._transfer.trees import refusing_depth, tensors_in
from .._transfer.users_code import is_users
from . import graph
from .links import Links
from .replica import write
from .snapshot import Reader, bytes_of, is_dense, layout_of, place_like, read_memory

_NO_BLOCK = contextlib.nullcontext()


class Loan:
    """`lend` and `give_back` may be interrupted at any line. Calling `give_back` again then finishes the job."""

    def __init__(self) -> None:
        self._policy: Any = None
        self._is_out = self._is_recalled = False
        self._lent: _Lent | None = None
        self._repairs: list[Callable[[], Any]] | None = None
        self._last: _Lent | None = None
        self._sharing: _Sharing | None = None

    def lend(self, policy: Any) -> None:
        """Put `policy` on the CPU, after one wait. It is there already if it holds nothing of the device."""
        self.give_back()
        self._policy = policy
        if self._last is None or not self._last.is_of(policy):
            self._last = self._sharing = None
            with refusing_depth("An attribute of the policy"):
                self._last = _Lent(policy) if graph.reaches(policy, is_of_the_device) else None
        if self._last is not None:
            self._last.download()
            self._lent = self._last
            self._lent.point_at_the_cpu()
            self._is_out = True

    def give_back(self) -> None:
        """Put the policy back on its device, with all that has changed in it meanwhile."""
        self._is_out = self._is_recalled = False
        if self._lent is not None:
            if self._repairs is None:
                self._repairs = self._lent.repairs()
            for repair in self._repairs:
                repair()
            lent, self._lent = self._lent, None
            lent.drop_twins()
        self._repairs = None

    def resume(self, twins: SyncedSpecs) -> None:
        """Lend the policy again, if other code has needed it on the device."""
        if self._is_recalled:
            self.lend(self._policy)
            twins.sync(on_device=False)

    def shared_with(self, others: Any, twins: SyncedSpecs) -> contextlib.AbstractContextManager[Any]:
        """A block, to be entered any number of times, in which code of `others` can use the policy on the device."""
        if self._lent is not None and (self._sharing is None or not self._sharing.is_of(others)):
            self._sharing = _Sharing(self._lent, others)
        return _RecallingMode(self, twins) if self._lent and self._sharing and self._sharing.is_shared else _NO_BLOCK

    def recall_for(self, tensors: Iterable[Tensor], twins: SyncedSpecs) -> None:
        """Give the policy back if it owns any of `tensors`."""
        if self._is_out and self._lent is not None and self._lent.has_any(tensors):
            twins.sync(on_device=False)
            self.give_back()
            twins.mark_as_synced()  # It may hold one of them.
            self._is_recalled = True

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def uses_device(policy: Any) -> bool:
    """Whether `policy` holds a tensor on the device."""
    return graph.reaches(policy, _are_device_tensors)


def is_of_the_device(cls: type, group: list[Any]) -> bool:
    """Whether any of `group` is a tensor on the device, or names the device."""
    return _are_device_tensors(cls, group) or _are_places(cls, group)


def may_be_of_the_device(cls: type, group: list[Any]) -> bool:
    """The same, or a module: acting may leave a tensor in one."""
    return (issubclass(cls, nn.Module) and not graph.is_opaque(cls)) or is_of_the_device(cls, group)


def refuse_compiled(module: Any) -> None:
    """Its code may have been made for the device."""
    if _upstream.is_compiled(module) and device_of(module) not in (CPU, None):
        raise ValueError(
            "A compiled or scripted module on the device can't act on the CPU. Pass the plain module with "
            "compile_policy=True, or pass act_on='device'."
        )


class _Lent:
    """What a policy had when it was lent. Making one changes nothing."""

    def __init__(self, policy: Any) -> None:
        self._policy, self._held = policy, list[Tensor]()
        self._holders: list[tuple[Any, dict[Any, Any]]] = []  # What leads to the device, with its entries on the CPU.
        self._apart: list[Any] = []  # What doesn't.
        self._known: dict[int, Any] = {}
        self._places: dict[int, tuple[Any, Any]] = {}  # By the id of a name for the CPU: itself, and the device's.
        self._to_rename: list[tuple[Any, dict[Any, Any]]] = []
        self._visit(policy)
        groups = [each for _, groups in graph.levels(policy) for each in groups.items()]
        self._nodes = [node for cls, group in groups if graph.is_walked(cls, False) for node in group]
        self._every_tensor = [node for cls, group in groups if issubclass(cls, Tensor) for node in group]
        self._links, self._devices = Links(self._nodes + self._every_tensor), self._current_devices()

    def is_of(self, policy: Any) -> bool:
        """Whether `policy` is made of the same objects, on the same devices."""
        return policy is self._policy and self._links.hold() and self._devices == self._current_devices()

    def _current_devices(self) -> list[torch.device]:
        return [tensor.device for tensor in self._every_tensor]

    def download(self) -> None:
        self._tensors = [(tensor, tensor.data) for tensor in self._held]  # Each with its data on the device.
        self._storages = {id(storage := data.untyped_storage()): storage for _, data in self._tensors}
        self._bytes = read_memory(self._storages)
        self._twins = {key: torch.from_numpy(values).clone().untyped_storage() for key, values in self._bytes.items()}
        self._originals = {id(twin): self._storages[key] for key, twin in self._twins.items()}
        self._links_as_lent: Links | None = None

    def drop_twins(self) -> None:
        for held in (self._tensors, self._storages, self._bytes, self._twins, self._originals):
            held.clear()

    def has_any(self, objects: Iterable[Any]) -> bool:
        return not self._known.keys().isdisjoint(map(id, objects))

    def is_used_by(self, cls: type, group: list[Any]) -> bool:
        return self.has_any(group) and not issubclass(cls, TensorSpec)  # Those have twins.

    def point_at_the_cpu(self) -> None:
        for tensor, data in self._tensors:
            tensor.data = _view(self._twins[id(data.untyped_storage())], data)
        for node, entries in self._to_rename:
            graph.fill(node, entries)
        self._links_as_lent = Links(self._nodes)

    def repairs(self) -> list[Callable[[], Any]]:
        """Upload what has changed or is new, and return the steps that put all back. Each can be repeated."""
        changed = [key for key, twin in self._twins.items() if not np.array_equal(bytes_of(twin), self._bytes[key])]
        for key in changed:
            storage, twin = self._storages[key], bytes_of(self._twins[key])
            bytes_of(storage).resize_(len(twin)).copy_(move([twin], storage.device)[0])
        steps: list[Callable[[], Any]] = []
        for tensor, data in self._tensors:
            steps.append(functools.partial(setattr, tensor, "data", self._on_the_device(tensor.data, data)))
        news = []
        is_as_lent = self._links_as_lent is not None and self._links_as_lent.hold()
        for node, before in self._to_rename if is_as_lent else self._holders:
            now = graph.entries(node)
            made = [name for name in now if _differs(now[name], before.get(name)) and self._goes_up(name, now, before)]
            if made or self._places.keys() & map(id, now.values()) or isinstance(node, TensorDictBase):
                news.append((node, now, made))
        arrived = self._sent([now[name] for _, now, made in news for name in made])
        for node, now, made in news:
            entries = {name: self._renamed_back(value) for name, value in now.items()}
            steps.append(functools.partial(graph.fill, node, entries | {name: next(arrived) for name in made}))
        return steps

    def _visit(self, node: Any) -> None:
        if id(node) in self._known:
            return
        if isinstance(node, Tensor) and is_on_device(node) and is_dense(node.data):
            self._held.append(node)
        elif isinstance(node, nn.Module):
            refuse_compiled(node)
        self._known[id(node)] = node
        if graph.base_of(type(node)) is None:
            held = [vars(node)] if isinstance(node, Tensor) and vars(node) else graph.referents(type(node), [node])
            return self._visit_all(held)
        entries = graph.entries(node)
        named = {name: value for name, value in entries.items() if isinstance(value, str | torch.device | tuple)}
        renamed = {name: self._renamed(value, name) for name, value in named.items() if _may_be_a_place(value, name)}
        self._holders.append((node, entries | renamed))
        if any(value is not entries[name] for name, value in renamed.items()) or isinstance(node, TensorDictBase):
            self._to_rename.append(self._holders[-1])
        for name in _upstream.MODULE_TABLES if isinstance(node, nn.Module) else ():
            self._visit(entries[name])  # Also while it is empty, since acting may register something.
        self._visit_all([*entries.values(), *(name[0] for name in entries if type(name) is tuple and name)])

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in graph.ATOMS or type(value) is torch.device or id(value) in self._known:
                continue
            is_empty = type(value) in graph.COLLECTIONS and not value  # As most of a module's tables of hooks are.
            if not is_empty and graph.reaches(value, may_be_of_the_device):
                self._visit(value)
            else:
                self._apart.append(value)

    def _renamed(self, value: Any, name: Any) -> Any:
        if names_the_device(value, name):
            new: Any = place_like(type(value), CPU)
        elif isinstance(value, tuple) and _differs(
            members := tuple(self._renamed(each, None) for each in value), value
        ):
            new = tuple.__new__(type(value), members)
        else:
            return value
        self._places[id(new)] = new, value
        return new

    def _renamed_back(self, value: Any) -> Any:
        if id(value) in self._places:
            return self._places[id(value)][1]
        if type(value) is tuple and _differs(members := tuple(map(self._renamed_back, value)), value):
            return members
        return value

    def _on_the_device(self, data: Tensor, before: Tensor) -> Tensor:
        if not data.is_cpu:
            return data
        if (storage := self._originals.get(id(data.untyped_storage()))) is None:
            return move([data], before.device)[0]
        is_same = storage is before.untyped_storage() and (data.dtype, data.is_conj()) == (
            before.dtype,
            before.is_conj(),
        )
        return before if is_same and layout_of(data) == layout_of(before) else _view(storage, data)

    def _goes_up(self, name: Any, now: dict[Any, Any], before: dict[Any, Any]) -> bool:
        """What acting has made goes to the device, as if it had been made there, unless it replaces data on the CPU."""
        if type(now[name]) in graph.ATOMS:
            return False
        old = before.get(name)
        was_on_the_cpu = graph.reaches(old, _are_placed) and not graph.reaches(old, self._has_any_of)
        return not was_on_the_cpu or graph.reaches(now[name], self._has_any_of)

    def _has_any_of(self, cls: type, group: list[Any]) -> bool:
        return (cls is not tuple and self.has_any(group)) or not self._places.keys().isdisjoint(map(id, group))

    def _sent(self, values: list[Any]) -> Iterator[Any]:
        """Copies, since the batch or the program may hold the same objects."""
        if not values:
            return iter(())
        device = next((data.device for _, data in self._tensors), None) or torch.device(
            next(old for _, old in self._places.values() if not isinstance(old, tuple))
        )
        reader = _NewsReader(self._known, self._apart, self._places)
        snapshot = reader.read(tuple(values))
        objects = {
            key: self._originals[id(each)] for key, each in reader.objects.items() if id(each) in self._originals
        }
        snapshot.memory = {key: values for key, values in snapshot.memory.items() if key not in objects}
        return iter(write(objects, snapshot, device=device))


class _Sharing:
    """Whether the code of `others` leads to what is lent."""

    def __init__(self, lent: _Lent, others: Any) -> None:
        self._lent, self._others = lent, others
        groups = [each for _, groups in graph.levels(others, through_code=True) for each in groups.items()]
        self.is_shared = any(lent.is_used_by(cls, group) for cls, group in groups)
        self._functions = [each for cls, group in groups if cls is FunctionType for each in group if is_users(each)]
        self._named = self._current_names()
        self._links = Links(each for cls, group in groups if graph.is_walked(cls, True) for each in group)

    def is_of(self, others: Any) -> bool:
        named = self._current_names()
        news = [new for new, old in zip(named, self._named, strict=False) if new is not old]
        is_same = others == self._others and len(named) == len(self._named) and all(map(self._is_harmless, news))
        return is_same and self._links.hold(self._is_harmless)

    def _current_names(self) -> list[Any]:
        return [value for function in self._functions for _, value in graph.variables_of(function)]

    def _is_harmless(self, value: Any) -> bool:
        if type(value) in (tuple, list) and not self._lent.has_any([value]):
            return all(map(self._is_harmless, value))
        is_a_leaf = type(value) in graph.ATOMS or isinstance(value, np.ndarray | np.generic | Tensor)
        return is_a_leaf and not self._lent.has_any([value])


class _NewsReader(Reader):
    """Reads what acting has made. All that the policy had before stays itself."""

    def __init__(self, known: dict[int, Any], apart: list[Any], places: dict[int, tuple[Any, Any]]) -> None:
        super().__init__({})
        self._known, self._places = known, places
        others = [node for level, _ in graph.levels(apart) for node in level]
        self._others = {*map(id, others), *(id(each.untyped_storage()) for each in others if is_dense(each))}

    def encode(self, value: Any, name: Any = None) -> Any:
        return self.share(self._places[id(value)][1]) if id(value) in self._places else super().encode(value, name)

    def shares(self, value: Any) -> bool:
        if id(value) in self._known or id(value) in self._others:
            return True
        if is_dense(value):
            return not value.is_cpu or id(value.untyped_storage()) in self._others
        return not graph.reaches(value, _are_placed)

    def is_place(self, value: Any, name: Any) -> bool:
        return value == CPU and id(value) not in self._others


class _RecallingMode(TorchFunctionMode):
    """Where the policy meets data on the device, it goes back there. What it has given on the CPU is sent after it."""

    def __init__(self, loan: Loan, twins: SyncedSpecs) -> None:
        super().__init__()
        self._loan, self._twins = loan, twins

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        if kind is None:
            self._loan.resume(self._twins)

    @torch.compiler.disable
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for value in (*args, *kwargs.values()) for each in _tensors_among(value)]
        if len(tensors) < 2 or (there := next(filter(is_on_device, tensors), None)) is None:
            return func(*args, **kwargs)
        self._loan.recall_for(tensors, self._twins)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if func.__name__.endswith("_") and tensors[0].is_cpu:  # A copy of its target would take the result.
                raise
        args, kwargs = _upstream.tree_map(lambda each: _beside(each, there), (args, kwargs))
        return func(*args, **kwargs)


def _tensors_among(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else tensors_in(value) if isinstance(value, list | tuple) else []


def _beside(value: Any, other: Tensor) -> Any:
    return move([value], other.device)[0] if isinstance(value, Tensor) else value


def _view(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    with torch.inference_mode(like.is_inference()):
        view = torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage, *layout_of(like))
        return view.conj() if like.is_conj() else view


def _differs(new: Any, old: Any) -> bool:
    if new is old or not (type(new) is tuple and isinstance(old, tuple)):
        return new is not old
    return len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=True))


def _may_be_a_place(value: Any, name: Any) -> bool:
    return names_the_device(value, name) or (isinstance(value, tuple) and graph.reaches(value, _are_places))


def _are_device_tensors(cls: type, group: list[Any]) -> bool:
    return issubclass(cls, Tensor) and not all(tensor.is_cpu or tensor.is_meta for tensor in group)


def _are_places(cls: type, group: list[Any]) -> bool:
    return cls in (str, torch.device) and any(names_the_device(each, "device") for each in set(group))


def _are_placed(cls: type, group: list[Any]) -> bool:
    return cls is torch.device or (issubclass(cls, Tensor) and not all(tensor.is_meta for tensor in group))
