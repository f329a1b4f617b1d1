"""Taking tensordicts and specs apart into leaves, and putting them together again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    NestedKey,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
    is_tensorclass,
    unravel_key,
)
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import Composite, Stacked, StackedComposite, TensorSpec

from .. import _upstream
from .devices import CPU, is_on_device
from .paths import MAX_DEPTH, Path, check_depth, is_under, key_of, path_of
from .tensors import move_entries

# Moving whatever a replay buffer takes: tensors and tensordicts, alone or in lists, tuples and dicts.


def tensors_in(tree: Any) -> list[Tensor]:
    """Every tensor in `tree`."""
    return [tensor for node in _nodes(tree)[0] for tensor in _leaves(node).values()]


def accelerator_of(tree: Any) -> torch.device | None:
    """The device of the first tensor in `tree` that isn't on the CPU."""
    return next((tensor.device for tensor in tensors_in(tree) if is_on_device(tensor)), None)


def uploaded(tree: Any, device: torch.device) -> Any:
    """A copy of `tree`'s containers, with its tensors narrowed and on `device`, in one transfer for each dtype."""
    return _moved(tree, device, narrows_all=True)


def downloaded(tree: Any) -> Any:
    """`tree` on the CPU, after one wait at most. What is there already stays as it is, float64 too."""
    return tree if accelerator_of(tree) is None else _moved(tree, CPU, narrows_all=False)


def _moved(tree: Any, device: torch.device, narrows_all: bool) -> Any:
    nodes, layout = _nodes(tree)
    leaves = list(map(_leaves, nodes))
    places = [(each, path) for each in leaves for path, leaf in each.items() if narrows_all or leaf.device != device]
    moved = move_entries([(key_of(path), each[path]) for each, path in places], device)
    for (each, path), leaf in zip(places, moved, strict=True):
        each[path] = leaf
    rebuilt = [
        with_leaves(node, each, device) if _is_data(node) else each.get(("data",), node)
        for node, each in zip(nodes, leaves, strict=True)
    ]
    return _upstream.tree_unflatten(rebuilt, layout)


def _nodes(tree: Any) -> tuple[list[Any], Any]:
    with refusing_depth("This data"):
        return _upstream.tree_flatten(tree, is_leaf=is_tensor_collection)


def _leaves(node: Any) -> dict[Path, Tensor]:
    return {("data",): node} if isinstance(node, Tensor) else tensor_leaves(node) if _is_data(node) else {}


def _is_data(node: Any) -> bool:
    return is_tensor_collection(node) and not is_non_tensor(node)


class KeySet:
    """The leaves under `keys`, or all leaves if that is `None`. Every step asks about the same few paths."""

    def __init__(self, keys: Iterable[NestedKey] | None) -> None:
        self.keys = None if keys is None else list(keys)
        self._answers: dict[Path | NestedKey, bool] = {}

    def __contains__(self, leaf: Path | NestedKey) -> bool:
        if not self.keys:
            return self.keys is None
        if (answer := self._answers.get(leaf)) is None:
            answer = self._answers[leaf] = any(is_under(leaf, key) for key in self.keys)
        return answer


def as_keys(keys: NestedKey | Iterable[NestedKey]) -> list[NestedKey]:
    """One key or several, as a list. As in TorchRL, a tuple of names is one nested key."""
    single = isinstance(keys, str) or (isinstance(keys, tuple) and keys and all(isinstance(key, str) for key in keys))
    try:
        with refusing_depth("A key"):
            listed = [unravel_key(key) for key in ([keys] if single else keys)]
    except (RuntimeError, TypeError):
        listed = [()]
    if () in listed:
        raise TypeError(f"Expected keys such as ['observation'] or [('agents', 'observation')], got {keys!r}.")
    for key in listed:
        check_depth(path_of(key))
    return list(dict.fromkeys(listed))


def unknown_key(who: str, key: NestedKey, known: Iterable[NestedKey]) -> ValueError:
    """The error for a key that isn't there."""
    known = set(known)
    listed = ", ".join(sorted(map(repr, known)))
    hint = " A tuple is one nested key; several keys go in a list." if known.issuperset(path_of(key)) else ""
    return ValueError(f"{who} asks for the key {key!r}, which doesn't exist. Use one of: {listed}.{hint}")


def tensor_leaves(data: Any, path: Path = ()) -> dict[Path, Tensor]:
    """The tensors of `data`, without stacking the members of a lazy stack."""
    check_depth(path)
    leaves: dict[Path, Tensor] = {}
    for name, value in enumerate(data.tensordicts) if isinstance(data, LazyStackedTensorDict) else data.items():
        if isinstance(value, Tensor):
            leaves[*path, name] = value
        elif _is_branch(value):
            leaves.update(tensor_leaves(value, (*path, name)))
    return leaves


def flat_entries(data: TensorDictBase) -> dict[str, Tensor] | None:
    """The entries of a plain tensordict that holds only tensors, which is most steps' data. Otherwise `None`."""
    entries = dict(data.items()) if type(data) is TensorDict else None
    return entries if entries and all(type(value) is Tensor for value in entries.values()) else None


def shallow_copy(data: Any) -> Any:
    """`data.copy()`, in a third of the time."""
    if type(data) is not TensorDict:
        return data.copy()
    entries = {name: value if isinstance(value, Tensor) else shallow_copy(value) for name, value in data.items()}
    return _upstream.unchecked_tensordict(data, entries, data.device)


def with_leaves(data: Any, leaves: dict[Path, Tensor], device: torch.device | None, path: Path = ()) -> Any:
    """A new container like `data` that holds `leaves` and reports `device`."""
    if type(data) is not TensorDict and isinstance(data, LazyStackedTensorDict):
        members = [with_leaves(member, leaves, device, (*path, i)) for i, member in enumerate(data.tensordicts)]
        stack = LazyStackedTensorDict(*members, stack_dim=data.stack_dim, device=device)
        return stack.refine_names(*data.names) if any(data.names) else stack
    entries = {}
    for name, value in data.items():
        if isinstance(value, Tensor):
            entries[name] = leaves[*path, name]
        elif _is_branch(value):
            entries[name] = with_leaves(value, leaves, device, (*path, name))
        elif value is not None:
            entries[name] = value.copy().clear_device_() if device is None else value.to(device, non_blocking=True)
    rebuilt = _upstream.unchecked_tensordict(data, entries, device)
    return type(data).from_tensordict(rebuilt) if type(data) is not TensorDict and is_tensorclass(data) else rebuilt


def spec_leaves(spec: TensorSpec | None, path: Path = ()) -> Iterator[tuple[Path, TensorSpec]]:
    """The leaves of `spec`. Those of a lazy stack come for each member and, where all have them, for the whole."""
    check_depth(path)
    if isinstance(spec, StackedComposite):
        for index, member in enumerate(spec.unbind(spec.dim)):
            yield from spec_leaves(member, (*path, index))
    if isinstance(spec, Composite):
        for name, child in spec.items():
            yield from spec_leaves(child, (*path, name))
    elif spec is not None:
        yield path, spec


def dtype_of(spec: TensorSpec) -> torch.dtype:
    """The dtype of a leaf. A lazy stack of specs says float32 whatever its members hold."""
    return dtype_of(spec.unbind(spec.dim)[0]) if isinstance(spec, Stacked) else spec.dtype


def spec_keys(*specs: TensorSpec | None) -> list[NestedKey]:
    """The keys of the leaves of `specs`, in order."""
    return list(dict.fromkeys(key_of(path) for spec in specs for path, _ in spec_leaves(spec)))


def map_spec(
    spec: Any, change: Callable[[Path, TensorSpec], TensorSpec], device: torch.device | None, path: Path = ()
) -> Any:
    """A new spec like `spec` whose leaves went through `change`, and which reports `device`."""
    check_depth(path)
    if isinstance(spec, Stacked | StackedComposite):
        return type(spec)(*(map_spec(member, change, device, path) for member in spec.unbind(spec.dim)), dim=spec.dim)
    if isinstance(spec, Composite):
        children = {name: map_spec(child, change, device, (*path, name)) for name, child in spec.items()}
        options = {"data_cls": spec.data_cls, "step_mdp_static": spec.step_mdp_static}
        names = spec.names if any(spec.names) else None
        return Composite(children, shape=spec.shape, device=device, names=names, **options)
    return None if spec is None else change(path, spec)


def _is_branch(value: Any) -> bool:
    return not is_non_tensor(value) and (isinstance(value, TensorDictBase) or is_tensorclass(value))


@contextlib.contextmanager
def refusing_depth(what: str) -> Iterator[None]:
    """Give the limit's message where code that has no count of levels runs out of Python's stack."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{what} nests more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.") from None
