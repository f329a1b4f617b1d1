"""The actor in the policy's own process: a CPU copy that follows the policy, and gives back what acting changes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _upstream
from .._transfer.devices import CPU, device_of
from . import object_graph as graph
from .fingerprint import Structure
from .replica import write, write_memory
from .snapshot import DEVICE_NAMES, Link, Reader, Shared, Snapshot, is_dense, read_memory


class _Given(NamedTuple):
    """What a copy was given, and how to tell that no more than the values of tensors has changed since."""

    policy: Any
    copy: Any
    snapshot: Snapshot
    device: torch.device
    policys_structure: Structure
    copys_structure: Structure

    def still_describes(self, policy: Any) -> bool:
        if policy is not self.policy or not self.policys_structure.holds():
            return False
        return not graph.reaches(list(self.snapshot.shared.values()), _needs_a_copy)


class Actor:
    """Keeps a copy of a policy on the CPU.

    Whatever holds nothing of the device is shared, so a policy that is all on the CPU is its own copy. The rest is
    updated in place, so a compiled copy isn't compiled again, and mostly by one packed copy of its tensors. Either
    method may be interrupted at any line.
    """

    def __init__(self) -> None:
        self._originals: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}
        self._given: _Given | None = None  # While the copy is known to have its structure, or has changes to give back.
        self._lent = False

    def refresh(self, policy: Any) -> Any:
        """A copy of `policy` as it is now, after one wait."""
        self.give_back()
        given, self._given = self._given, None
        if given is not None and given.still_describes(policy):
            given.snapshot.memory = read_memory({key: self._originals[key] for key in given.snapshot.memory})
            write_memory(self._copies, given.snapshot)
        elif graph.reaches(policy, _is_of_the_device):
            given = self._rebuild(policy)
        else:
            self._originals, self._copies = {}, {}
            return policy
        self._given, self._lent = given, True
        return given.copy

    def _rebuild(self, policy: Any) -> _Given:
        reader = _PolicyReader(self._originals)
        snapshot = reader.read(policy)
        self._originals = reader.objects
        self._copies = {key: copy for key, copy in self._copies.items() if key in reader.objects}
        copy = write(self._copies, snapshot)
        structures = (
            Structure(root, objects.values(), snapshot.shared)
            for root, objects in ((policy, self._originals), (copy, self._copies))
        )
        return _Given(policy, copy, snapshot, reader.device or CPU, *structures)

    def give_back(self) -> None:
        """Write to the policy what has changed in the copy since `refresh`."""
        if not self._lent or (given := self._given) is None:
            return
        if given.copys_structure.holds():
            memory = read_memory({key: self._copies[key] for key in given.snapshot.memory})
            write_memory(self._originals, Snapshot(memory=memory), given.snapshot)
        else:
            after = _CopyReader(self._copies, given.snapshot).read(given.copy)
            write(self._originals, after, given.snapshot, given.device)
            self._given = None
        self._lent = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # A copy of a collector has another policy, and starts afresh.


def uses_device(policy: Any) -> bool:
    """Whether following `policy` uses the device."""
    return graph.reaches(policy, _are_device_tensors)


class _LocalReader(Reader):
    def pickled(self, value: Any) -> Any:
        try:
            return super().pickled(value)
        except (TypeError, ValueError):  # Python can't copy it. If acting reaches the device through it, that is named.
            return self.share(value)


class _PolicyReader(_LocalReader):
    def shares(self, value: Any) -> bool:
        if isinstance(value, nn.Module) and _upstream.is_compiled(value):
            if device_of(value) not in (CPU, None):
                raise ValueError(
                    "A compiled or scripted module on the device can't be copied to the CPU. Pass the plain module "
                    "with compile_policy=True, or pass act_on='device'."
                )
            return True
        return not graph.reaches(value, _needs_a_copy)


class _CopyReader(_LocalReader):
    """What acting has made goes to the device, as if the policy had made it, unless it replaces data on the CPU."""

    def __init__(self, copies: dict[int, Any], given: Snapshot) -> None:
        super().__init__(copies)
        self._given, self._copies = given, set(map(id, copies.values()))

    def shares(self, value: Any) -> bool:
        if id(value) in self._given.shared or self.is_known(value):
            return not self.is_known(value)
        if is_dense(value):
            return id(value.untyped_storage()) in self._given.shared
        return not graph.reaches(value, self._belongs_on_the_device) or id(value) in self._inside_what_is_shared

    @functools.cached_property
    def _inside_what_is_shared(self) -> set[int]:
        """Acting may put one new object both there and in the policy, and it must remain one."""
        return {id(node) for level, _ in graph.levels(list(self._given.shared.values())) for node in level}

    def is_place(self, value: str | torch.device, name: Any) -> bool:
        return self.is_known(value) or (value == CPU and id(value) not in self._given.shared)

    def encode_entries(self, key: int, state: dict[Any, Any]) -> dict[Any, Any]:
        entries = super().encode_entries(key, state)
        before = getattr(self._given.parts.get(key), "entries", {})
        for (name, encoded), value in zip(entries.items(), state.values(), strict=True) if entries != before else ():
            if (
                before.get(name, encoded) != encoded
                and self._is_host_data(before[name])
                and not self._holds_a_copy(value)
            ):
                entries[name] = self.share(value)
        return entries

    def _belongs_on_the_device(self, cls: type, group: list[Any]) -> bool:
        return _are_placed(cls, group) or any(map(self.is_known, group))

    def _holds_a_copy(self, value: Any) -> bool:
        return graph.reaches(value, lambda cls, group: not self._copies.isdisjoint(map(id, group)))

    def _is_host_data(self, encoded: Any) -> bool:
        if type(encoded) is tuple:
            return any(map(self._is_host_data, encoded)) and not any(type(each) is Link for each in encoded)
        return type(encoded) is Shared and graph.reaches(self._given.shared[encoded], _are_placed)


def _are_device_tensors(cls: type, group: list[Any]) -> bool:
    return issubclass(cls, Tensor) and not all(tensor.is_cpu or tensor.is_meta for tensor in group)


def _is_of_the_device(cls: type, group: list[Any]) -> bool:
    if cls is str:
        return not DEVICE_NAMES.isdisjoint(group)
    return (
        any(each.type in ("mps", "cuda") for each in group) if cls is torch.device else _are_device_tensors(cls, group)
    )


def _needs_a_copy(cls: type, group: list[Any]) -> bool:
    """Every module does, since acting may leave a tensor in it."""
    return (issubclass(cls, nn.Module) and not graph.is_opaque(cls)) or _is_of_the_device(cls, group)


def _are_placed(cls: type, group: list[Any]) -> bool:
    return cls is torch.device or (issubclass(cls, Tensor) and not all(tensor.is_meta for tensor in group))
