"""One mask and one pair of bounds for all the copies of a simulator's action spec.

Every wrapper of an env has a copy of its spec, on the CPU or on the device, and a policy may hold any of them. The
simulator, an `ActionMask` or the user may write to any, and what was written last holds for all.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torchrl.data import Bounded, Categorical, Composite, OneHot, TensorSpec
from torchrl.envs import ActionMask, EnvBase, TransformedEnv
from torchrl.modules import RandomPolicy

from .. import _upstream
from .._changes import Watch
from .devices import CPU
from .layers import layers
from .tensors import conform, move, narrow

Label = tuple[NestedKey, bool]
"""An action's key, and whether an `ActionMask` writes its mask. The layers under that transform don't get the mask."""

_sources = WeakTensorKeyDictionary()
_of_simulator: weakref.WeakKeyDictionary[EnvBase, SyncedSpecs] = weakref.WeakKeyDictionary()


def synced_specs_of(env: EnvBase) -> SyncedSpecs:
    """Those of the simulator under `env`, with the specs that each layer of `env` has now."""
    if isinstance(env, TransformedEnv):
        twins = synced_specs_of(env.base_env)
    else:
        twins = _of_simulator.get(env) or _of_simulator.setdefault(env, SyncedSpecs())
    twins.add(labelled_leaves(env, env.full_action_spec), is_simulators=not isinstance(env, TransformedEnv))
    return twins


def remember_cpu_bounds(leaf: TensorSpec, copy: TensorSpec) -> None:
    """Remember that `copy` has the bounds of `leaf`, which is on the CPU, so that they needn't be downloaded."""
    if isinstance(leaf, Bounded) and leaf.device in (CPU, None) and copy.device not in (CPU, None):
        for name, held in _upstream.limits_of(copy):
            _sources[held] = _version(held), getattr(leaf, name)


def link_action_specs(env: EnvBase) -> None:
    """Take in the specs that the layers of `env` have made, and make none: a stack may not be ready for that yet."""
    while isinstance(env, TransformedEnv) and not _upstream.has_input_spec(env):
        env = env.base_env
    synced_specs_of(env)


def labelled_leaves(env: EnvBase, spec: Composite) -> list[tuple[Label, TensorSpec]]:
    """The leaves of `spec`, which is an action spec of `env`, that can have a mask or bounds."""
    transforms = (each for wrapper in layers(env)[:-1] for each in wrapper.transform.modules())
    masked = {each.in_keys[0] for each in transforms if isinstance(each, ActionMask)}
    leaves = spec.items(True, True)
    return [((key, key in masked), leaf) for key, leaf in leaves if isinstance(leaf, Bounded | Categorical | OneHot)]


class SyncedSpecs:
    """The copies of each action's spec. A transform that changes an action starts another group of them."""

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._joins = 0

    def add(self, leaves: Iterable[tuple[Label, TensorSpec]], is_simulators: bool = False) -> None:
        """Take in the leaves of an env's spec. A simulator's may stand in the place of an earlier one."""
        for label, leaf in leaves:
            if not any(group.member(leaf) for group in self._groups):
                self._joins += 1
                groups = (each for each in self._groups if each.fits(label, leaf, any_bounds=is_simulators))
                if (group := next(groups, None)) is None:
                    self._groups.append(_Group(label, leaf))
                else:
                    group.join(leaf, writes=is_simulators)

    def add_copies(self, leaves: Iterable[tuple[Label, TensorSpec]]) -> None:
        """Take in copies that were made elsewhere, where they fit."""
        for label, leaf in leaves:
            if group := next((each for each in self._groups if each.member(leaf) or each.fits(label, leaf)), None):
                self._joins += 1
                group.join(leaf, writes=False)

    def add_copies_in(self, policy: Any, env: EnvBase) -> None:
        """A `RandomPolicy` copies the spec that it is given."""
        if isinstance(policy, RandomPolicy) and (spec := policy.action_spec) is not None:
            self.add_copies(
                labelled_leaves(env, spec if isinstance(spec, Composite) else Composite({policy.action_key: spec}))
            )

    def leaves(self) -> list[tuple[Label, TensorSpec]]:
        """All that have been taken in and are still in use."""
        return [(group.label, leaf) for group in self._groups for _, leaf in group.living()]

    def copies_of(self, leaf: TensorSpec) -> list[TensorSpec]:
        """`leaf` and its twins."""
        return [copy for group in self._groups if group.member(leaf) for _, copy in group.living()]

    def sync(self, on_device: bool = True, outranked: Container[int] = ()) -> None:
        """Pass on what has been written since the last call: to the copies on the CPU, or `on_device` too.

        A write to a leaf whose id is in `outranked` counts only until another leaf has been written to.
        """
        for group in self._groups:
            group.sync(on_device, outranked)

    def step_sync(self) -> Callable[[], None]:
        """`sync` on the CPU, for each step of one batch. It is quick while nothing is written."""
        watch: Watch | None = None

        def sync() -> None:
            nonlocal watch
            if watch is None or not watch.is_unchanged():
                self.sync(on_device=False)
                watch = self._watch()

        return sync

    def _watch(self) -> Watch:
        """Watch for a new copy of a spec, and for a write to the mask or the bounds of any copy."""
        leaves = [leaf for _, leaf in self.leaves()]
        limits = [tensor for leaf in leaves for _, tensor in _upstream.limits_of(leaf)]
        versioned = [tensor for tensor in limits if _version(tensor) is not None]
        watch = Watch()
        watch.add_objects([*leaves, *(leaf.space for leaf in leaves)])
        watch.add_reading(lambda: (self._joins, [tensor._version for tensor in versioned]))  # type: ignore[union-attr]
        return watch

    def mark_as_synced(self) -> None:
        """Take all as it is for unchanged, because it has only moved to another device."""
        for group in self._groups:
            for member, leaf in group.living():
                member.note(leaf)


class _Member:
    """A leaf, the tensors that it had when it was last seen, and the names of those that it has missed since."""

    def __init__(self, leaf: TensorSpec) -> None:
        self.leaf, self.missed = weakref.ref(leaf), set[str]()
        self.note(leaf)

    def note(self, leaf: TensorSpec) -> None:
        self._seen = [(name, each, _version(each)) for name, each in _upstream.limits_of(leaf)]

    def written(self, leaf: TensorSpec) -> list[str]:
        pairs = zip(_upstream.limits_of(leaf), self._seen, strict=True)
        return [name for (_, now), (name, seen, version) in pairs if now is not seen or _version(now) != version]


class _Group:
    def __init__(self, label: Label, leaf: TensorSpec) -> None:
        self.label, self._form, self._members = label, _form_of(leaf), [_Member(leaf)]
        self._limits = _limits(leaf, [name for name, _ in _upstream.limits_of(leaf)])
        self._first_bounds = _bounds_in(self._limits)
        self._author: _Member | None = None

    def living(self) -> Iterator[tuple[_Member, TensorSpec]]:
        return ((member, leaf) for member in self._members if (leaf := member.leaf()) is not None)

    def member(self, leaf: TensorSpec) -> _Member | None:
        return next((member for member in self._members if member.leaf() is leaf), None)

    def fits(self, label: Label, leaf: TensorSpec, any_bounds: bool = False) -> bool:
        if (label, _form_of(leaf)) != (self.label, self._form):
            return False
        if any_bounds or not isinstance(leaf, Bounded):
            return True
        self.sync(on_device=False)
        return _bounds_in(_limits(leaf, ["low", "high"])) in (self._first_bounds, _bounds_in(self._limits))

    def join(self, leaf: TensorSpec, writes: bool) -> None:
        if self.member(leaf) is None:
            self._members = [*(member for member, _ in self.living()), member := _Member(leaf)]
            if writes or (self._limits.get("mask", ()) is None and leaf.mask is not None):
                self._take(member, leaf, list(self._limits))
            elif self._author is not None or self._limits.get("mask") is not None:
                member.missed.update(self._limits)

    def sync(self, on_device: bool, outranked: Container[int] = ()) -> None:
        living = list(self.living())
        for member, leaf in living:
            if (names := member.written(leaf)) and (leaf.device in (CPU, None) or not _upstream.background_job()):
                if id(leaf) in outranked and self._author and id(self._author.leaf()) not in outranked:
                    member.missed.update(names)
                else:
                    self._take(member, leaf, names)
        for member, leaf in living:
            if on_device and member is not self._author and self._is_shared_mask(leaf):
                member.missed.add("mask")
            if member.missed and (on_device or leaf.device in (CPU, None)):
                for name in member.missed:
                    _set_limit(leaf, name, self._limits[name])
                member.missed.clear()
                member.note(leaf)

    def _is_shared_mask(self, leaf: TensorSpec) -> bool:
        """The copies on the CPU hold one tensor, which may be edited through NumPy. That leaves no trace."""
        return self._limits.get("mask") is not None and leaf.device not in (CPU, None)

    def _take(self, author: _Member, leaf: TensorSpec, names: list[str]) -> None:
        self._limits |= _limits(leaf, names)
        for member in self._members:
            member.missed.update(names)
        author.missed.difference_update(names)
        author.note(leaf)
        self._author = author


def _form_of(leaf: TensorSpec) -> tuple[Any, ...]:
    return (Bounded, leaf.shape) if isinstance(leaf, Bounded) else (type(leaf), leaf.shape, repr(leaf.space))


def _limits(leaf: TensorSpec, names: list[str]) -> dict[str, Tensor | None]:
    """The values of `leaf` on the CPU. Only one that has been written on the device needs a download."""
    values: dict[str, Tensor | None] = {}
    for name, held in _upstream.limits_of(leaf):
        if name in names:
            version, source = _sources.get(held, (-1, None)) if held is not None else (None, None)
            value = source if version == _version(held) else getattr(leaf, name).detach()
            values[name] = value if value is None or value.is_cpu else move([value], CPU)[0]
    return values


def _bounds_in(limits: dict[str, Any]) -> list[Any]:
    return [narrow(limits[name]).tolist() for name in ("low", "high") if name in limits]


def _set_limit(leaf: TensorSpec, name: str, value: Tensor | None) -> None:
    device = leaf.device or CPU
    if name == "mask":
        leaf.mask = None if value is None else conform(value, torch.bool, device)
    elif value is not None:
        setattr(leaf.space, name, conform(value.clone(), leaf.dtype, device))


def _version(tensor: Tensor | None) -> int | None:
    return None if tensor is None else _upstream.version(tensor)
