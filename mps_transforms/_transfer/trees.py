"""Taking tensordicts and specs apart into their leaves, and putting them together again.

A *leaf* is a tensor, or a spec that isn't a `Composite`. Its *path* is its key as a tuple, with the index of each lazy
stack on the way to it, such as `("agents", 2, "reward")`. A *tree* is whatever a replay buffer accepts: tensors and
tensordicts, alone or nested in lists, tuples and dicts. To *narrow* is to convert float64 to float32.
The functions on tensordicts run at every step of an env, so they avoid tensordict's slower checks.
"""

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
from torch.utils._pytree import tree_flatten, tree_unflatten  # PyTorch has no public equivalent.
from torchrl.data import Composite, Stacked, StackedComposite, TensorSpec

from .. import _upstream
from .devices import CPU, is_on_device
from .paths import MAX_DEPTH, Path, check_depth, is_under, key_of, path_of
from .tensors import move_entries

_BARE_TENSOR: Path = ("data",)  # The path, and so the name in error messages, of a tensor outside any tensordict.


# Tensordicts.


def tensor_leaves(data: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Collect the tensors of `data` by path, without stacking a lazy stack. `path` is that of `data` itself."""
    check_depth(path)
    children = enumerate(data.tensordicts) if isinstance(data, LazyStackedTensorDict) else data.items()
    leaves: dict[Path, Tensor] = {}
    for name, value in children:
        if isinstance(value, Tensor):
            leaves[*path, name] = value
        elif _is_branch(value):
            leaves.update(tensor_leaves(value, (*path, name)))
    return leaves


def with_leaves(data: Any, leaves: dict[Path, Tensor], device: torch.device | None, path: Path = ()) -> Any:
    """Build a container like `data` from `leaves`: the inverse of `tensor_leaves`.

    The result reports `device`, but no tensor is moved or checked. `path` is that of `data` itself.
    """
    is_plain = type(data) is TensorDict  # The usual case, which skips the slower tests of its type below.
    if not is_plain and isinstance(data, LazyStackedTensorDict):
        parts = [with_leaves(part, leaves, device, (*path, index)) for index, part in enumerate(data.tensordicts)]
        stack = LazyStackedTensorDict(*parts, stack_dim=data.stack_dim, device=device)
        return stack.refine_names(*data.names) if any(data.names) else stack
    entries = {}
    for name, value in data.items():
        if isinstance(value, Tensor):
            entries[name] = leaves[*path, name]
        elif _is_branch(value):
            entries[name] = with_leaves(value, leaves, device, (*path, name))
        elif value is not None:  # `None` is an unset field of a tensorclass.
            entries[name] = _non_tensor_on(value, device)
    rebuilt = _upstream.unchecked_tensordict(data, entries, device)
    if not is_plain and is_tensorclass(data):
        return type(data).from_tensordict(rebuilt)
    return rebuilt


def flat_entries(data: TensorDictBase) -> dict[str, Tensor] | None:
    """Return the entries of `data` if it is a plain `TensorDict` of one or more plain tensors, and otherwise `None`."""
    if type(data) is not TensorDict:
        return None
    entries = dict(data.items())
    return entries if entries and all(type(value) is Tensor for value in entries.values()) else None


def shallow_copy(data: Any) -> Any:
    """Do what `data.copy()` does, in a third of the time."""
    if type(data) is not TensorDict:
        return data.copy()
    entries = {name: value if isinstance(value, Tensor) else shallow_copy(value) for name, value in data.items()}
    return _upstream.unchecked_tensordict(data, entries, data.device)


def _is_branch(value: Any) -> bool:
    """Whether `value` is a nested tensordict or tensorclass. `NonTensorData` is a tensorclass, but has no leaves."""
    return not is_non_tensor(value) and (isinstance(value, TensorDictBase) or is_tensorclass(value))


def _non_tensor_on(value: Any, device: torch.device | None) -> Any:
    """Return a `NonTensorData` that reports `device`, as it must to agree with its parent tensordict."""
    if device is None:
        return value.copy().clear_device_()
    return value.to(device, non_blocking=True)  # A blocking `to` would synchronise the GPU, with nothing to copy.


# Trees.


def tensors_in(tree: Any) -> list[Tensor]:
    nodes, _ = _flatten(tree)
    tensors: list[Tensor] = []
    for node in nodes:
        tensors.extend(_leaves_of_node(node).values())
    return tensors


def accelerator_of(tree: Any) -> torch.device | None:
    """Return the device of the first tensor in `tree` that is on a GPU, or `None` if there is no such tensor."""
    return next((tensor.device for tensor in tensors_in(tree) if is_on_device(tensor)), None)


def uploaded(tree: Any, device: torch.device) -> Any:
    """Return a new tree with all tensors narrowed and on `device`. It takes one transfer for each dtype."""
    return _moved(tree, device, narrow_unmoved=True)


def downloaded(tree: Any) -> Any:
    """Return `tree` on the CPU, after at most one GPU synchronisation. Tensors on the CPU keep their dtype."""
    return tree if accelerator_of(tree) is None else _moved(tree, CPU, narrow_unmoved=False)


def _moved(tree: Any, device: torch.device, narrow_unmoved: bool) -> Any:
    """Rebuild `tree` on `device`. Moving narrows a tensor; `narrow_unmoved` also narrows those already there."""
    nodes, layout = _flatten(tree)
    leaves_by_node = [_leaves_of_node(node) for node in nodes]

    slots = []  # For each tensor to move: the dict that contains it, and its path there.
    for leaves in leaves_by_node:
        slots += [(leaves, path) for path, leaf in leaves.items() if narrow_unmoved or leaf.device != device]
    moved = move_entries([(key_of(path), leaves[path]) for leaves, path in slots], device)
    for (leaves, path), leaf in zip(slots, moved, strict=True):
        leaves[path] = leaf

    rebuilt = []
    for node, leaves in zip(nodes, leaves_by_node, strict=True):
        if isinstance(node, Tensor):
            rebuilt.append(leaves[_BARE_TENSOR])
        elif _has_leaves(node):
            rebuilt.append(with_leaves(node, leaves, device))
        else:
            rebuilt.append(node)
    return tree_unflatten(rebuilt, layout)


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    """Open the lists, tuples and dicts of `tree`. Return the *nodes* in them, and the layout that rebuilds the tree.

    A node is a tensor, a whole tensordict, or any other value, such as a string.
    """
    with refusing_depth("This data"):
        return tree_flatten(tree, is_leaf=is_tensor_collection)


def _leaves_of_node(node: Any) -> dict[Path, Tensor]:
    if isinstance(node, Tensor):
        return {_BARE_TENSOR: node}
    return tensor_leaves(node) if _has_leaves(node) else {}


def _has_leaves(node: Any) -> bool:
    return is_tensor_collection(node) and not is_non_tensor(node)


@contextlib.contextmanager
def refusing_depth(what: str) -> Iterator[None]:
    """Turn a `RecursionError` in the block into a `ValueError` which says that `what` is nested too deeply.

    This is for recursive code that can't call `check_depth`, such as another library's.
    """
    try:
        yield
    except RecursionError:
        raise ValueError(f"{what} nests more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.") from None


# Specs.


def spec_leaves(spec: TensorSpec | None, path: Path = ()) -> Iterator[tuple[Path, TensorSpec]]:
    """Yield the path and the spec of each leaf of `spec`.

    Data for a lazy stack of specs may come stacked lazily or densely, so both kinds of path are yielded: first the
    leaves of each part, with the part's index, and then the leaves that all parts share, without an index.
    """
    check_depth(path)
    if isinstance(spec, StackedComposite):
        for index, part in enumerate(spec.unbind(spec.dim)):
            yield from spec_leaves(part, (*path, index))
    if isinstance(spec, Composite):  # A `StackedComposite` is a `Composite` too.
        for name, child in spec.items():
            yield from spec_leaves(child, (*path, name))
    elif spec is not None:
        yield path, spec


def spec_keys(*specs: TensorSpec | None) -> list[NestedKey]:
    """List the keys of the leaves of `specs`, in order and without repeats."""
    keys = []
    for spec in specs:
        keys += [key_of(path) for path, _ in spec_leaves(spec)]
    return list(dict.fromkeys(keys))


def dtype_of(spec: TensorSpec) -> torch.dtype:
    """Return the dtype of a leaf spec. A lazy stack always reports float32, so its first part is asked instead."""
    return dtype_of(spec.unbind(spec.dim)[0]) if isinstance(spec, Stacked) else spec.dtype


def map_spec(
    spec: Any, change: Callable[[Path, TensorSpec], TensorSpec], device: torch.device | None, path: Path = ()
) -> Any:
    """Build a spec like `spec` that reports `device`, with each leaf replaced by `change(path, leaf)`.

    The paths that `change` gets have no indices of lazy stacks.
    """
    check_depth(path)
    if isinstance(spec, Stacked | StackedComposite):
        parts = [map_spec(part, change, device, path) for part in spec.unbind(spec.dim)]
        return type(spec)(*parts, dim=spec.dim)
    if isinstance(spec, Composite):
        children = {name: map_spec(child, change, device, (*path, name)) for name, child in spec.items()}
        return Composite(
            children,
            shape=spec.shape,
            device=device,
            names=spec.names if any(spec.names) else None,
            data_cls=spec.data_cls,
            step_mdp_static=spec.step_mdp_static,
        )
    return None if spec is None else change(path, spec)


# Keys.


class KeySet:
    """The set of all leaves at or under `keys`. `KeySet(None)` contains every leaf, and `KeySet([])` contains none."""

    def __init__(self, keys: Iterable[NestedKey] | None) -> None:
        self.keys = None if keys is None else list(keys)
        self._answers: dict[Path | NestedKey, bool] = {}  # A cache, since every step asks about the same few paths.

    def __contains__(self, leaf: Path | NestedKey) -> bool:
        if self.keys is None:
            return True
        if not self.keys:
            return False
        answer = self._answers.get(leaf)
        if answer is None:
            answer = any(is_under(leaf, key) for key in self.keys)
            self._answers[leaf] = answer
        return answer


def as_keys(keys: NestedKey | Iterable[NestedKey]) -> list[NestedKey]:
    """Check a user's key or keys, and list them without repeats. As in TorchRL, a tuple of names is one nested key."""
    is_nested_key = isinstance(keys, tuple) and len(keys) > 0 and all(isinstance(name, str) for name in keys)
    given = [keys] if isinstance(keys, str) or is_nested_key else keys
    try:
        with refusing_depth("A key"):
            listed = [unravel_key(key) for key in given]
    except (RuntimeError, TypeError):
        listed = None
    if listed is None or () in listed:  # `unravel_key` raises for some invalid keys, and returns `()` for others.
        raise TypeError(f"Expected keys such as ['observation'] or [('agents', 'observation')], got {keys!r}.")
    for key in listed:
        check_depth(path_of(key))
    return list(dict.fromkeys(listed))


def unknown_key(who: str, key: NestedKey, known: Iterable[NestedKey]) -> ValueError:
    """Build the error for a `key` that isn't among `known`. `who` names the class or argument that asked for it."""
    known = set(known)
    listed = ", ".join(sorted(map(repr, known)))
    message = f"{who} asks for the key {key!r}, which doesn't exist. Use one of: {listed}."
    if known.issuperset(path_of(key)):  # Each name in the tuple is a key, so the user probably meant several keys.
        message += " A tuple is one nested key; several keys go in a list."
    return ValueError(message)
