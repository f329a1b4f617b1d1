"""`Crossing`: the one point where data passes between a simulator, usually on the CPU, and the learner's device.

Each *cast* (`SafeDeviceCast`, `KeyedDeviceCast`) is a thin transform around a `Crossing`, and a collector has another
for its batches. The *simulator* is all that lies below the cast: the base env and the transforms before the cast.
Its outputs are *narrowed* (float64 to float32, complex128 to complex64), since `mps` lacks those *wide* dtypes, and
uploaded; its inputs are downloaded and widened again. A download costs a *wait*, that is, a GPU synchronisation.
A *leaf* is a tensor in a tensordict, and its *path* is its key as a tuple.
"""

from __future__ import annotations

import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _upstream
from .devices import CPU
from .paths import Path, key_of, path_of
from .simulator_side import SimulatorSide
from .tensors import WIDE_TO_NARROW, may_be_infinite, move, move_entries, narrow
from .trees import KeySet, downloaded, flat_entries, tensor_leaves, with_leaves

Leaves = dict[Path, Tensor]
ResetMasks = Mapping[NestedKey, Tensor]
"""The `_reset` entries of a reset's input, by key, outermost first. A mask is true for each sub-env that resets."""

_NO_KEYS = KeySet(())
_ALL_KEYS = KeySet(None)


class Crossing:
    """Narrows all data, uploads `keys` (by default all) to `device`, and brings the simulator's input back.

    To save waits, a crossing remembers the *source* of each uploaded leaf: the CPU tensor with equal values. On the way
    back, the source can replace a download. Version counters reveal most edits to a leaf, but not a write through
    `.data`. So a source is used only if the simulator won't read the leaf, or if no user code has had the leaf yet.

    Attributes:
        data_device: The `device` of the tensordicts that come out. It is `None` if only some keys move, since a
            tensordict with a device would pull every leaf onto that device.
        simulator: What is known of the simulator. It is `None` outside an env, as in a replay buffer.
        changes_device: Whether data may have to change device. It is false if the simulator is on `device` too.
        originals: The wide originals of the narrowed outputs that the simulator may read again.
        untouched: A flag that the env sets from a step until the reset that follows, while no user code runs.
            The env and the cast read it, and pass it to `to_cpu` and `to_simulator` as `untouched`.
        merges_resets: A flag that the env sets during a reset, if it can reset only some sub-envs although their leaves
            are on two devices. Without the flag, `KeyedDeviceCast` refuses such a reset.
    """

    def __init__(self, device: torch.device, keys: Sequence[NestedKey] | None = None) -> None:
        self.device = device
        self.data_device = device if keys is None else None
        self.originals = ExactValues()
        self.untouched = False
        self.merges_resets = False
        self._moved_keys = KeySet(keys)
        self._warned_keys: set[NestedKey] = set()
        self.attach(None)

    def attach(self, simulator: SimulatorSide | None) -> None:
        """Switch to `simulator`, and forget all sources."""
        self.simulator = simulator
        self.changes_device = simulator is None or simulator.data_device != self.device
        self._fresh_outputs: Container[NestedKey] = () if simulator is None else simulator.fresh_outputs
        self._reread_outputs = _NO_KEYS if simulator is None else simulator.reread_keys
        self._sources = WeakTensorKeyDictionary()  # leaf -> (source, the versions of both when they were equal)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # Only the arguments are pickled. The other attributes describe one env, and the cast calls `attach` again.
        return type(self), (self.device, self._moved_keys.keys)

    def moves(self, key: Path | NestedKey) -> bool:
        return key in self._moved_keys

    # Towards the device.

    def send(self, data: TensorDictBase, copy: bool = False) -> TensorDictBase:
        """Narrow and upload data that won't come back, such as a finished batch. No sources are remembered.

        With `copy`, a leaf that needs no change is cloned, so that the result shares no memory with `data`.
        """
        leaves = tensor_leaves(data)
        sent = self._upload(leaves)
        if copy:
            sent = {path: leaf.clone() if leaf is leaves[path] else leaf for path, leaf in sent.items()}
        return with_leaves(data, sent, self.data_device)

    def to_device(self, data: TensorDictBase, also: Container[NestedKey] = ()) -> TensorDictBase:
        """Narrow and upload `data`, and remember the sources. Keys in `also` move in addition to `keys`."""
        sent = self._upload(tensor_leaves(data), also, remember_sources=True)
        return with_leaves(data, sent, self.data_device)

    def from_simulator(self, data: TensorDictBase, resets: ResetMasks | None = None) -> TensorDictBase:
        """Narrow and upload the output of a step, or of a reset with the masks `resets`.

        A simulator may write its next output over this output, so every leaf is copied, unless narrowing makes a copy
        anyway or the leaf is among the *fresh* outputs, which are allocated anew at each step.
        """
        if not self.changes_device and data.device == self.data_device:
            entries = flat_entries(data)
            if entries is not None:
                self._narrow_flat_output(entries, resets)
                return _upstream.unchecked_tensordict(data, entries, self.data_device)
        leaves = tensor_leaves(data)
        for path, leaf in leaves.items():
            if leaf.dtype not in WIDE_TO_NARROW and key_of(path) not in self._fresh_outputs:
                leaves[path] = leaf.clone()
        sent = self._upload(leaves, remember_sources=True)
        for path, leaf in leaves.items():
            if leaf.dtype in WIDE_TO_NARROW and path in self._reread_outputs:
                self.originals.keep(path, leaf.detach().clone(), sent[path], resets)
        return with_leaves(data, sent, self.data_device)

    def _narrow_flat_output(self, entries: dict[str, Tensor], resets: ResetMasks | None) -> None:
        """Do the work of `from_simulator` on `entries`, in place: a fast path for flat data that needn't move."""
        for name, leaf in entries.items():
            if leaf.dtype in WIDE_TO_NARROW:
                entries[name] = self.narrow(name, leaf)
                if name in self._reread_outputs:
                    self.originals.keep((name,), leaf.detach().clone(), entries[name], resets)
            elif name not in self._fresh_outputs:
                entries[name] = leaf.clone()

    def narrow(self, key: NestedKey, leaf: Tensor) -> Tensor:
        """Narrow `leaf`. Warn, once for each key, if a finite value overflows to infinity."""
        narrowed = narrow(leaf)
        needs_check = may_be_infinite(narrowed) and key not in self._warned_keys
        if needs_check and (narrowed.isinf() & ~leaf.isinf()).any():
            self._warned_keys.add(key)
            warnings.warn(
                f"{key!r} holds finite {leaf.dtype} values that are infinite in {narrowed.dtype}. "
                "Scale it before the cast, for example with mps_ready(env, normalize=True).",
                RuntimeWarning,
                stacklevel=2,
            )
        return narrowed

    @torch.compiler.disable
    def _upload(self, leaves: Leaves, also: Container[NestedKey] = (), remember_sources: bool = False) -> Leaves:
        """Return all `leaves` narrowed, with this crossing's `keys` and the keys in `also` on the device."""
        result = dict(leaves)
        moving = []
        for path, leaf in leaves.items():
            if leaf.device != self.device and (path in self._moved_keys or (also and key_of(path) in also)):
                moving.append(path)
            if leaf.dtype in WIDE_TO_NARROW:
                result[path] = self.narrow(key_of(path), leaf)
        if not moving:
            return result
        uploads = move_entries([(key_of(path), result[path]) for path in moving], self.device)
        for path, upload in zip(moving, uploads, strict=True):
            if remember_sources:
                self._remember(upload, source=result[path])
            result[path] = upload
        return result

    # Back from the device.

    def to_cpu(self, data: TensorDictBase, untouched: bool) -> TensorDictBase:
        """Return `data` on the CPU, without widening it.

        `untouched` promises that no user code has had `data` since its upload. The sources then save the wait.
        """
        must_download = _NO_KEYS if untouched else _ALL_KEYS
        return with_leaves(data, self._download(tensor_leaves(data), CPU, must_download), device=None)

    def to_simulator(self, data: TensorDictBase, untouched: bool = False, outputs: bool = False) -> TensorDictBase:
        """Return `data` on the simulator's device and in its dtypes. Actions and state are copies that it may edit.

        Args:
            data: The input of a step or a reset. The tensordict may be changed in place, but not its tensors.
            untouched: A promise that no user code has had `data` since its upload, so that all sources are valid.
            outputs: Whether to restore the simulator's outputs in `data`, such as observations, as well as its inputs.
        """
        simulator = self.simulator
        if simulator is None:  # A write to a replay buffer, which stores frames on the CPU.
            return downloaded(data)
        needs_converting = self.changes_device or simulator.reads_wide_values or outputs
        if not needs_converting and data.device in (simulator.device, simulator.data_device, None):
            return simulator.with_copied_inputs(data)

        if untouched:
            must_download = _NO_KEYS
        elif outputs:
            must_download = _ALL_KEYS
        else:
            must_download = simulator.keys_read  # A stale source does no harm to a key that nothing reads.
        given = tensor_leaves(data)
        leaves = self._download(given, simulator.data_device, must_download, simulator.action_keys)
        for path, leaf in leaves.items():
            leaf = simulator.copy_if_input(path, leaf)
            leaf = self.originals.widened(path, leaf, given[path])
            leaves[path] = simulator.restore(path, leaf, outputs_too=outputs)
        return with_leaves(data, leaves, simulator.device)

    def start_counters(self, data: TensorDictBase) -> None:
        """Add a zero step count to `data`, the input of a reset, for each `StepCounter` that has no count there.

        Left alone, `StepCounter` would make the zero from the outermost env's spec, which is on the device. It would
        then download the zero without blocking, and read it before it has arrived.
        """
        if not self.changes_device or self.simulator is None:
            return
        for key, spec in self.simulator.step_count_specs.items():
            if data.get(key, None) is None:
                extra_dims = data.ndim - self.simulator.batch_dims  # The spec already has the env's batch dimensions.
                data.set(key, spec.zero(data.shape[:extra_dims]))

    @torch.compiler.disable
    def _download(
        self, leaves: Leaves, target: torch.device, must_download: KeySet, action_keys: Container[NestedKey] = ()
    ) -> Leaves:
        """Return `leaves` on `target`. A valid source replaces a leaf's download, except for keys in `must_download`.

        If `leaves` contain one of `action_keys`, a new step is starting, and the sources of all other tensors are
        dropped. A rollout would otherwise keep a CPU copy of each of its steps.
        """
        sources = self._sources
        if action_keys and any(key_of(path) in action_keys for path in leaves):
            self._sources = WeakTensorKeyDictionary()

        result = dict(leaves)
        missing = []
        for path, leaf in leaves.items():
            if leaf.device == target:
                continue
            source, versions = sources.get(leaf, (None, None))
            is_valid = source is not None and source.device == target and versions == _versions(leaf, source)
            # A source isn't connected to the leaf's autograd graph, whereas a download is.
            if is_valid and not leaf.requires_grad and path not in must_download:
                result[path] = source
            else:
                missing.append(path)
        downloads = move([leaves[path] for path in missing], target)
        result.update(zip(missing, downloads, strict=True))

        # Each new download becomes its leaf's source. A reused source is entered again, in case the table was replaced.
        for path, leaf in leaves.items():
            if result[path] is not leaf:
                self._remember(leaf, source=result[path])
        return result

    def _remember(self, leaf: Tensor, source: Tensor) -> None:
        """Record that `source` equals `leaf`, unless later edits can't be detected or `leaf` needs gradients."""
        versions = _versions(leaf, source)
        if None not in versions and not leaf.requires_grad:
            self._sources[leaf] = (source, versions)


class ExactValues:
    """The wide originals of narrowed outputs, for a simulator that reads its last output again.

    A stateless env, or `RewardSum`, gets its own state back as the next input. If that state had been rounded to
    float32 on the way, the rounding errors would add up from step to step.
    """

    def __init__(self) -> None:
        self._originals = WeakTensorKeyDictionary()  # By narrowed tensor, so that an earlier state can be stepped.
        self._latest: Leaves = {}  # By path. This is the fallback when a copy of the narrowed tensor comes back.

    def keep(self, path: Path, wide: Tensor, narrowed: Tensor | None = None, resets: ResetMasks | None = None) -> None:
        """Remember `wide` as the latest output at `path`, and as the original of `narrowed`.

        The caller must not change `wide` afterwards. If `wide` comes from a reset with the masks `resets`, the sub-envs
        that didn't reset keep their earlier values.
        """
        if narrowed is not None:
            self._originals[narrowed] = wide
        mask = _reset_mask_for(path, resets) if resets else None
        earlier = self._latest.get(path)
        if mask is not None and earlier is not None and earlier.shape == wide.shape:
            mask = mask.to(wide.device)
            if mask.ndim:
                mask = mask.squeeze(-1)  # Like `done`, a mask has a last dimension of size 1.
            wide = torch.where(expand_as_right(mask, wide), wide, earlier)
        self._latest[path] = wide

    def has(self, path: Path) -> bool:
        return path in self._latest

    def widened(self, path: Path, value: Tensor, given: Tensor | None = None) -> Tensor:
        """Return `value` in its original's dtype, with the original's digits in each element that wasn't edited.

        `given` is the tensor that `value` was downloaded or copied from. It serves only to look up the original.
        """
        wide = self._latest.get(path)
        if wide is None:
            return value
        if given is not None:
            wide = self._originals.get(given, wide)
        rounded = narrow(wide)
        if value.dtype != rounded.dtype or value.device != wide.device:
            return value  # `value` can't have come from narrowing `wide`.
        if value.shape != wide.shape or value.requires_grad:
            return value.to(wide.dtype)  # The elements can't be paired, or replacing them would cut off the gradient.
        return torch.where(value == rounded, wide, value.to(wide.dtype))


def _reset_mask_for(path: Path, resets: ResetMasks) -> Tensor | None:
    """Find the mask of the outermost group that contains `path`. That is the mask which TorchRL applies."""
    for key, mask in resets.items():
        group = path_of(key)[:-1]
        if path[: len(group)] == group:
            return mask
    return None


def _versions(leaf: Tensor, source: Tensor) -> tuple[int | None, int | None]:
    """Read both tensors' counts of in-place writes. A tensor made in inference mode has no count, and gives `None`."""
    return _upstream.version(leaf), _upstream.version(source)
