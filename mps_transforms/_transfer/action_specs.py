"""Keeps the mask and the bounds equal in all copies of an env's action spec. Envs and collectors call `sync` for that.

The *simulator* is the env under all `TransformedEnv` wrappers. Each wrapper copies its action spec, on the CPU or on
the GPU (the *device*), and a policy may keep any of those copies. The simulator, an `ActionMask` or the user may write
to any copy, and the last write wins. A *leaf* is the spec of one action, and its *limits* are its `mask`, or its `low`
and `high`. To *download* is to copy to the CPU, which is slow because it waits for the device.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torchrl.data import Bounded, Categorical, Composite, OneHot, TensorSpec
from torchrl.data.tensor_specs import ContinuousBox
from torchrl.envs import ActionMask, EnvBase, TransformedEnv
from torchrl.modules import RandomPolicy

from .. import _upstream
from .._changes import Watch
from .devices import CPU
from .layers import layers
from .tensors import move_and_convert, narrow

Label = tuple[NestedKey, bool]
"""An action's key, and whether an `ActionMask` masks it. Leaves sync only if their labels are equal, so the mask of
an `ActionMask` doesn't reach the envs under that transform."""

_synced_specs_by_simulator: weakref.WeakKeyDictionary[EnvBase, SyncedSpecs] = weakref.WeakKeyDictionary()
_cpu_bounds = WeakTensorKeyDictionary()  # Maps a bound on the device to its version when made, and its CPU original.


def synced_specs_of(env: EnvBase) -> SyncedSpecs:
    """Return the `SyncedSpecs` of the simulator under `env`, after adding the present spec of each wrapper."""
    is_simulator = not isinstance(env, TransformedEnv)
    if is_simulator and env not in _synced_specs_by_simulator:
        _synced_specs_by_simulator[env] = SyncedSpecs()
    synced_specs = _synced_specs_by_simulator[env] if is_simulator else synced_specs_of(env.base_env)
    synced_specs.add(labelled_leaves(env, env.full_action_spec), from_simulator=is_simulator)
    return synced_specs


def link_action_specs(env: EnvBase) -> None:
    """Register the action specs that `env` has built so far. Building more would fail on an uninitialised transform."""
    while isinstance(env, TransformedEnv) and not _upstream.has_input_spec(env):
        env = env.base_env
    synced_specs_of(env)


def labelled_leaves(env: EnvBase, spec: Composite) -> list[tuple[Label, TensorSpec]]:
    """List the leaves that can have limits in `spec`, which is an action spec of `env`, each with its `Label`."""
    masked: set[NestedKey] = set()
    for wrapper in layers(env)[:-1]:  # The last layer is the simulator. An `ActionMask`'s first key is the action's.
        masked.update(each.in_keys[0] for each in wrapper.transform.modules() if isinstance(each, ActionMask))
    leaves = spec.items(include_nested=True, leaves_only=True)
    return [((key, key in masked), leaf) for key, leaf in leaves if isinstance(leaf, Bounded | Categorical | OneHot)]


def remember_cpu_bounds(leaf: TensorSpec, copy: TensorSpec) -> None:
    """Record that `copy`, on the device, has the bounds of `leaf`, on the CPU, so that they needn't be downloaded."""
    if isinstance(leaf, Bounded) and _is_on_cpu(leaf) and not _is_on_cpu(copy):
        for name, bound in _limit_tensors(copy).items():
            _cpu_bounds[bound] = (_version(bound), getattr(leaf, name))


class SyncedSpecs:
    """All known copies of one simulator's action leaves, in groups whose limits are kept equal.

    A transform that changes an action's shape or bounds, such as `ActionScaling`, starts a separate group.
    """

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._additions = 0  # Lets `step_sync` notice a new leaf.

    def add(self, leaves: Iterable[tuple[Label, TensorSpec]], from_simulator: bool = False) -> None:
        """Register an env's leaves. A new leaf `from_simulator` has replaced the old, so its limits are a write."""
        for label, leaf in leaves:
            if any(group.contains(leaf) for group in self._groups):
                continue
            self._additions += 1
            for group in self._groups:
                if group.matches(label, leaf, ignore_bounds=from_simulator):
                    group.add(leaf, is_write=from_simulator)
                    break
            else:
                self._groups.append(_Group(label, leaf))

    def add_copies(self, leaves: Iterable[tuple[Label, TensorSpec]]) -> None:
        """Register leaves that belong to no env, such as a policy's. A leaf that matches no group is ignored."""
        for label, leaf in leaves:
            for group in self._groups:
                if group.contains(leaf) or group.matches(label, leaf):
                    self._additions += 1
                    group.add(leaf, is_write=False)
                    break

    def add_random_policy(self, policy: Any, env: EnvBase) -> None:
        """Register the spec of a `RandomPolicy`, which clones the spec that it is given. Other policies don't."""
        if isinstance(policy, RandomPolicy) and policy.action_spec is not None:
            spec = policy.action_spec
            composite = spec if isinstance(spec, Composite) else Composite({policy.action_key: spec})
            self.add_copies(labelled_leaves(env, composite))

    def leaves(self) -> list[tuple[Label, TensorSpec]]:
        return [(group.label, leaf) for group in self._groups for _, leaf in group.alive()]

    def copies_of(self, leaf: TensorSpec) -> list[TensorSpec]:
        """List the leaves in the group of `leaf`, including `leaf`."""
        return [copy for group in self._groups if group.contains(leaf) for _, copy in group.alive()]

    def sync(self, on_device: bool = True, low_priority_ids: Container[int] = ()) -> None:
        """Copy each limit that was written since the last call to the other leaves of its group.

        With `on_device=False`, leaves on the device stay stale until a later call. `low_priority_ids` has the `id` of
        each leaf that a collector's worker got from its parent process. A write to such a leaf is reverted if the
        group's last write was to a leaf that isn't among them.
        """
        for group in self._groups:
            group.sync(on_device, low_priority_ids)

    def step_sync(self) -> Callable[[], None]:
        """Return a `sync(on_device=False)` to call at each step of one batch. It is quick while nothing is written."""
        watch: Watch | None = None

        def sync() -> None:
            nonlocal watch
            if watch is None or not watch.is_unchanged():
                self.sync(on_device=False)
                watch = self._watch()

        return sync

    def mark_as_synced(self) -> None:
        """Treat all leaves as unwritten. Moving a policy replaces its leaves' tensors, which looks like a write."""
        for group in self._groups:
            for tracker, leaf in group.alive():
                tracker.mark_as_seen(leaf)

    def _watch(self) -> Watch:
        """Return a `Watch` that detects a new leaf, and any limit that is reassigned or edited in place."""
        leaves = [leaf for _, leaf in self.leaves()]
        versioned: list[Any] = []
        for leaf in leaves:
            versioned += [tensor for tensor in _limit_tensors(leaf).values() if _version(tensor) is not None]
        watch = Watch()
        watch.add_objects([*leaves, *(leaf.space for leaf in leaves)])  # Bounds are attributes of the `space`.
        watch.add_reading(lambda: (self._additions, [tensor._version for tensor in versioned]))
        return watch


class _Group:
    """The copies of one leaf, and the limits that all of them should have."""

    def __init__(self, label: Label, leaf: TensorSpec) -> None:
        self.label = label
        self._signature = _signature_of(leaf)
        self._trackers = [_Tracker(leaf)]
        self._limits = _limits_on_cpu(leaf, _limit_tensors(leaf).keys())
        self._original_bounds = _comparable_bounds(self._limits)
        self._last_writer: _Tracker | None = None

    def alive(self) -> list[tuple[_Tracker, TensorSpec]]:
        """List each leaf that hasn't been garbage-collected, with its tracker."""
        pairs = [(tracker, tracker.leaf_ref()) for tracker in self._trackers]
        return [(tracker, leaf) for tracker, leaf in pairs if leaf is not None]

    def contains(self, leaf: TensorSpec) -> bool:
        return any(tracker.leaf_ref() is leaf for tracker in self._trackers)

    def matches(self, label: Label, leaf: TensorSpec, ignore_bounds: bool = False) -> bool:
        """Whether `leaf` is a copy of this group's leaves, made either before or after their bounds were edited."""
        if label != self.label or _signature_of(leaf) != self._signature:
            return False
        if ignore_bounds or not isinstance(leaf, Bounded):
            return True
        self.sync(on_device=False)  # `leaf` may have been copied after a write that `_limits` lacks.
        bounds = _comparable_bounds(_limits_on_cpu(leaf, ["low", "high"]))
        return bounds in (self._original_bounds, _comparable_bounds(self._limits))

    def add(self, leaf: TensorSpec, is_write: bool) -> None:
        """Add `leaf`. The group takes its limits if `is_write`, or if it brings a mask to a group that has none."""
        if self.contains(leaf):
            return
        new_tracker = _Tracker(leaf)
        self._trackers = [tracker for tracker, _ in self.alive()] + [new_tracker]
        brings_mask = "mask" in self._limits and not self._has_mask() and leaf.mask is not None
        if is_write or brings_mask:
            self._accept_write(new_tracker, leaf, list(self._limits))
        elif self._last_writer is not None or self._has_mask():  # TorchRL drops the mask when it copies a spec.
            new_tracker.stale.update(self._limits)

    def sync(self, on_device: bool, low_priority_ids: Container[int] = ()) -> None:
        """Collect the writes to all leaves, then update the stale leaves. `SyncedSpecs.sync` has the arguments."""
        alive = self.alive()
        for tracker, leaf in alive:
            written = tracker.written_names(leaf)
            # Reading a write on the device needs a download, which TorchRL's background threads must not make.
            if not written or (not _is_on_cpu(leaf) and _upstream.background_job()):
                continue
            writer_has_priority = (
                self._last_writer is not None and id(self._last_writer.leaf_ref()) not in low_priority_ids
            )
            if id(leaf) in low_priority_ids and writer_has_priority:
                tracker.stale.update(written)
            else:
                self._accept_write(tracker, leaf, written)
        for tracker, leaf in alive:
            # The CPU leaves share one mask tensor, and an edit to it through NumPy can't be detected. So a leaf on the
            # device gets the mask again every time.
            if on_device and tracker is not self._last_writer and self._has_mask() and not _is_on_cpu(leaf):
                tracker.stale.add("mask")
            if tracker.stale and (on_device or _is_on_cpu(leaf)):
                for name in tracker.stale:
                    _set_limit(leaf, name, self._limits[name])
                tracker.stale.clear()
                tracker.mark_as_seen(leaf)

    def _has_mask(self) -> bool:
        return self._limits.get("mask") is not None

    def _accept_write(self, writer: _Tracker, leaf: TensorSpec, names: list[str]) -> None:
        """Make the limits `names` of `leaf`, which `writer` tracks, the group's, and mark them stale in all others."""
        self._limits |= _limits_on_cpu(leaf, names)
        for tracker in self._trackers:
            tracker.stale.update(names)
        writer.stale.difference_update(names)
        writer.mark_as_seen(leaf)
        self._last_writer = writer


class _Tracker:
    """Detects writes to one leaf, without keeping the leaf alive."""

    def __init__(self, leaf: TensorSpec) -> None:
        self.leaf_ref = weakref.ref(leaf)
        self.stale: set[str] = set()  # The names of the limits for which the group has a newer value.
        self.mark_as_seen(leaf)

    def mark_as_seen(self, leaf: TensorSpec) -> None:
        self._seen = [(name, tensor, _version(tensor)) for name, tensor in _limit_tensors(leaf).items()]

    def written_names(self, leaf: TensorSpec) -> list[str]:
        """Name the limits that have been reassigned or edited in place since `mark_as_seen`."""
        now = _limit_tensors(leaf)
        return [name for name, seen, version in self._seen if now[name] is not seen or _version(seen) != version]


def _limit_tensors(leaf: Any) -> dict[str, Tensor | None]:
    """Return the tensors that store the limits. The public `low` and `high` of a batched spec are new at each read."""
    space = leaf.space
    return {"low": space._low, "high": space._high} if type(space) is ContinuousBox else {"mask": leaf.mask}


def _limits_on_cpu(leaf: TensorSpec, names: Collection[str]) -> dict[str, Tensor | None]:
    """Return the limits `names` of `leaf` on the CPU. A bound whose CPU original is still valid isn't downloaded."""
    limits: dict[str, Tensor | None] = dict.fromkeys(names)  # An absent mask stays `None`.
    for name, tensor in _limit_tensors(leaf).items():
        if name in names and tensor is not None:
            version_when_made, value = _cpu_bounds.get(tensor, (None, None))
            if value is None or version_when_made != _version(tensor):
                value = getattr(leaf, name).detach()
            limits[name] = move_and_convert(value, value.dtype, CPU)  # This is a `Tensor.to` that is safe on `mps`.
    return limits


def _set_limit(leaf: TensorSpec, name: str, value: Tensor | None) -> None:
    """Give `leaf` a limit in its own dtype and on its own device. Bounds are cloned, whereas a mask is shared."""
    device = leaf.device or CPU
    if name == "mask":
        leaf.mask = None if value is None else move_and_convert(value, torch.bool, device)
    elif value is not None:
        setattr(leaf.space, name, move_and_convert(value.clone(), leaf.dtype, device))


def _signature_of(leaf: TensorSpec) -> tuple[Any, ...]:
    """Return what all copies of `leaf` have in common. A discrete `space` shows its number of choices."""
    return (Bounded, leaf.shape) if isinstance(leaf, Bounded) else (type(leaf), leaf.shape, repr(leaf.space))


def _comparable_bounds(limits: dict[str, Any]) -> list[Any]:
    """Return the bounds as lists. `narrow` rounds float64 to float32, so that they equal those of a copy on `mps`."""
    return [narrow(limits[name]).tolist() for name in ("low", "high") if name in limits]


def _is_on_cpu(leaf: TensorSpec) -> bool:
    return leaf.device in (CPU, None)


def _version(tensor: Tensor | None) -> int | None:
    """Return PyTorch's count of in-place writes to `tensor`, or `None` for an absent mask or an inference tensor."""
    return None if tensor is None else _upstream.version(tensor)
