"""`Crossing`: the one point where data passes between a simulator and the device, and the owner of its state."""

from __future__ import annotations

import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _upstream
from .devices import CPU
from .paths import Path, key_of, path_of
from .simulator_side import SimulatorSide
from .tensors import NARROW, may_be_infinite, move, move_entries, narrow
from .trees import KeySet, downloaded, flat_entries, tensor_leaves, with_leaves

# The float64 values behind narrowed ones, for a simulator and transforms that read their last output again.


class ExactValues:
    """Knows the source of each narrowed tensor that is still in use and, for a copy of one, the latest of each key."""

    def __init__(self) -> None:
        self._latest: dict[Path, Tensor] = {}
        self._sources = WeakTensorKeyDictionary()

    def keep(
        self, path: Path, wide: Tensor, narrowed: Tensor | None = None, resets: Mapping[NestedKey, Tensor] | None = None
    ) -> None:
        """Remember `wide`, which nobody else may change. After `resets`, the members that go on keep their values."""
        if narrowed is not None:
            self._sources[narrowed] = wide
        masks = [mask for key, mask in (resets or {}).items() if path[: len(group := path_of(key)[:-1])] == group]
        if masks and (earlier := self._latest.get(path)) is not None and earlier.shape == wide.shape:
            mask = masks[0].to(wide.device)  # The outermost one decides, as in TorchRL.
            wide = torch.where(expand_as_right(mask.squeeze(-1) if mask.ndim else mask, wide), wide, earlier)
        self._latest[path] = wide

    def has(self, path: Path) -> bool:
        return path in self._latest

    def widened(self, path: Path, value: Tensor, given: Tensor | None = None) -> Tensor:
        """`value`, which came as `given`, in its source's dtype, with the source's digits wherever it is unchanged."""
        if path not in self._latest:
            return value
        wide = self._latest[path] if given is None else self._sources.get(given, self._latest[path])
        if value.dtype != (rounded := narrow(wide)).dtype or value.device != wide.device:
            return value
        if value.shape != wide.shape or value.requires_grad:
            return value.to(wide.dtype)
        return torch.where(value == rounded, wide, value.to(wide.dtype))


_NO_KEY, _EVERY_KEY = KeySet(()), KeySet(None)


class Crossing:
    """Narrows all data, moves `keys` (by default all) to `device`, and brings a simulator's input back.

    It remembers the source of each leaf that it moves, so that the way back needn't download it. A write through
    `.data` leaves no trace, so a source stands in only for a leaf that the simulator's side doesn't read, or while
    the data is `undisturbed`.

    Attributes:
        data_device: What the data reports. A tensordict with a device would pull every leaf onto it.
        simulator: The env below, or `None` in a replay buffer and on its own.
        exact: The float64 outputs that the simulator's side may read again.
        undisturbed: Set by an env between a step and its reset, when the user has no hand on the data.
        merges_resets: Set by an env while it resets, if it can merge members whose leaves are on two devices.
    """

    def __init__(self, device: torch.device, keys: Sequence[NestedKey] | None = None) -> None:
        self.device = device
        self.data_device = device if keys is None else None
        self.undisturbed = self.merges_resets = False
        self._keys, self.exact = KeySet(keys), ExactValues()
        self._warned: set[NestedKey] = set()
        self.attach(None)

    def attach(self, simulator: SimulatorSide | None) -> None:
        """Serve `simulator` from now on."""
        self.simulator = simulator
        self.spans = simulator is None or simulator.home != self.device  # Whether there are two sides at all.
        self._sources = WeakTensorKeyDictionary()  # For each leaf that crossed: both versions, and its source.

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.device, self._keys.keys)  # All the rest belongs to one env.

    def moves(self, key: Path | NestedKey) -> bool:
        """Whether the leaf at `key` belongs on the device."""
        return key in self._keys

    def send(self, data: TensorDictBase, copy: bool = False) -> TensorDictBase:
        """`data` narrowed and moved. With `copy`, the leaves that needed neither get memory of their own too."""
        leaves = tensor_leaves(data)
        sent = self._send(leaves)
        if copy:
            sent = {path: leaf.clone() if leaf is leaves[path] else leaf for path, leaf in sent.items()}
        return with_leaves(data, sent, self.data_device)

    def from_simulator(self, data: TensorDictBase, resets: Mapping[NestedKey, Tensor] | None = None) -> TensorDictBase:
        """A step's output on the device, in memory of its own: a simulator may write its next one over it."""
        fresh, reread = ((), _NO_KEY) if (side := self.simulator) is None else (side.fresh, side.rereads)
        if not self.spans and data.device == self.data_device and (entries := flat_entries(data)) is not None:
            for name, leaf in entries.items():
                if leaf.dtype in NARROW:
                    entries[name] = self.narrow(name, leaf)
                    if name in reread:
                        self.exact.keep((name,), leaf.detach().clone(), entries[name], resets)
                elif name not in fresh:
                    entries[name] = leaf.clone()
            return _upstream.unchecked_tensordict(data, entries, self.data_device)
        leaves = tensor_leaves(data)
        for path, leaf in leaves.items():
            if leaf.dtype not in NARROW and key_of(path) not in fresh:
                leaves[path] = leaf.clone()
        sent = self._send(leaves, remember=True)
        for path, leaf in leaves.items():
            if leaf.dtype in NARROW and path in reread:
                self.exact.keep(path, leaf.detach().clone(), sent[path], resets)
        return with_leaves(data, sent, self.data_device)

    def to_device(self, data: TensorDictBase, also: Container[NestedKey] = ()) -> TensorDictBase:
        """`data` narrowed, with the leaves that move, and those in `also`, on the device."""
        return with_leaves(data, self._send(tensor_leaves(data), also, remember=True), self.data_device)

    def to_cpu(self, data: TensorDictBase, untouched: bool) -> TensorDictBase:
        """`data` on the CPU, in the dtypes that it has. If it is `untouched` since it crossed, that takes no wait."""
        return with_leaves(data, self._fetch(tensor_leaves(data), CPU, _NO_KEY if untouched else _EVERY_KEY), None)

    def to_simulator(self, data: TensorDictBase, untouched: bool = False, outputs: bool = False) -> TensorDictBase:
        """`data`, which this may change, where the simulator is and in its dtypes: for its `outputs` too, if asked.

        The simulator gets actions and state that it may overwrite.
        """
        side = self.simulator
        if side is None:  # In a replay buffer, frames are kept on the CPU, in the dtypes that they come in.
            return downloaded(data)
        if not (self.spans or side.widens or outputs) and data.device in (side.device, side.home, None):
            if type(data) is TensorDict and side.flat_inputs is not None:
                for name in side.flat_inputs:
                    if type(leaf := data.get(name, None)) is Tensor:
                        _upstream.replace_leaf(data, name, leaf.clone())
                return data
            leaves = tensor_leaves(data)
            return with_leaves(data, {path: side.own(path, leaf) for path, leaf in leaves.items()}, data.device)
        reread = _NO_KEY if untouched else _EVERY_KEY if outputs else side.reads
        leaves = tensor_leaves(data)
        for path, leaf in self._fetch(leaves, side.home, reread, forget_on=side.action_keys).items():
            leaves[path] = side.restore(path, self.exact.widened(path, side.own(path, leaf), leaves[path]), outputs)
        return with_leaves(data, leaves, side.device)

    def start_counters(self, data: TensorDictBase) -> None:
        """Add to a reset's input the step counts that it lacks.

        `StepCounter` would make them from the outer env's spec, on the device, and read the download without waiting.
        """
        if self.spans and self.simulator is not None:
            for key, spec in self.simulator.counters.items():
                if data.get(key, None) is None:
                    data.set(key, spec.zero(data.shape[: data.ndim - self.simulator.batch_dims]))

    @torch.compiler.disable
    def _send(
        self, given: dict[Path, Tensor], also: Container[NestedKey] = (), remember: bool = False
    ) -> dict[Path, Tensor]:
        leaves, crossing = dict(given), []
        for path, leaf in given.items():
            if leaf.device != self.device and (path in self._keys or (also and key_of(path) in also)):
                crossing.append(path)
            if leaf.dtype in NARROW:
                leaves[path] = self.narrow(key_of(path), leaf)
        if crossing:
            sources = [leaves[path] for path in crossing]
            moved = move_entries(list(zip(map(key_of, crossing), sources, strict=True)), self.device)
            for path, source, leaf in zip(crossing, sources, moved, strict=True):
                leaves[path] = leaf
                if remember:
                    self._remember(leaf, source)
        return leaves

    @torch.compiler.disable
    def _fetch(
        self, leaves: dict[Path, Tensor], home: torch.device, reread: KeySet, forget_on: Container[NestedKey] = ()
    ) -> dict[Path, Tensor]:
        """`leaves` at `home`. A key of `forget_on` among them starts a new step, which ends the earlier ones' use."""
        known = self._sources
        if forget_on and any(key_of(path) in forget_on for path in leaves):
            self._sources = WeakTensorKeyDictionary()
        fetched, missing = dict(leaves), []
        for path, leaf in leaves.items():
            if leaf.device == home:
                continue
            versions, source = known.get(leaf, (None, None))
            usable = source is not None and source.device == home and versions == _versions(leaf, source)
            if usable and not leaf.requires_grad and path not in reread:
                fetched[path] = source
            else:
                missing.append(path)
        fetched.update(zip(missing, move([leaves[path] for path in missing], home), strict=True))
        for path, leaf in leaves.items():
            if fetched[path] is not leaf:
                self._remember(leaf, fetched[path])
        return fetched

    def _remember(self, leaf: Tensor, source: Tensor) -> None:
        if None not in (versions := _versions(leaf, source)) and not leaf.requires_grad:
            self._sources[leaf] = (versions, source)

    def narrow(self, key: NestedKey, leaf: Tensor) -> Tensor:
        """`leaf` narrowed, with a warning the first time that makes a value at `key` infinite."""
        narrowed = narrow(leaf)
        if may_be_infinite(narrowed) and key not in self._warned and (narrowed.isinf() > leaf.isinf()).any():
            self._warned.add(key)
            warnings.warn(
                f"{key!r} holds finite {leaf.dtype} values that are infinite in {narrowed.dtype}. "
                "Scale it before the cast, for example with mps_ready(env, normalize=True).",
                RuntimeWarning,
                stacklevel=2,
            )
        return narrowed


def _versions(leaf: Tensor, source: Tensor) -> tuple[int | None, int | None]:
    return _upstream.version(leaf), _upstream.version(source)
