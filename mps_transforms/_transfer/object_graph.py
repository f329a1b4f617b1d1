"""Everything that an object refers to, as a graph of containers whose entries can be read and written alike."""

from __future__ import annotations

import copy
import functools
import logging
import types
import weakref
from collections import deque
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from .. import _upstream
from .devices import is_on_device

_PLAIN = {type(None), bool, int, float, str, torch.Size, torch.dtype}
_OPAQUE = (
    *(Tensor, type, Enum, types.ModuleType, types.FunctionType, logging.Logger),
    *(EnvBase, BaseCollector, ReplayBuffer, torch.optim.Optimizer),
)
_FROZEN = (tuple, types.MethodType, functools.partial, weakref.ref)


def entries(node: Any) -> dict[Any, Any]:
    """What `node` refers to, by name or index. Empty for an object that isn't looked into."""
    if isinstance(node, dict):
        return dict(node)
    if isinstance(node, list | tuple | deque):
        return dict(enumerate(node))
    if isinstance(node, types.MethodType):
        return {"self": node.__self__}
    if isinstance(node, functools.partial):
        return {"func": node.func, "args": node.args, "keywords": node.keywords}
    if isinstance(node, weakref.ref):  # Recurrent layers watch their weights through these.
        return {"referent": node()} if isinstance(node(), Tensor) else {}
    return {} if isinstance(node, _OPAQUE) else dict(getattr(node, "__dict__", ()))


def is_frozen(node: Any) -> bool:
    """Whether `node` can only be built whole, with `rebuilt`, and not changed with `fill`."""
    return isinstance(node, _FROZEN)


def rebuilt(node: Any, new: dict[Any, Any]) -> Any:
    """A frozen container like `node` with other entries."""
    if isinstance(node, tuple):
        return type(node)(*new.values()) if hasattr(node, "_fields") else type(node)(new.values())
    if isinstance(node, types.MethodType):
        return types.MethodType(node.__func__, new["self"])
    if isinstance(node, functools.partial):
        return functools.partial(new["func"], *new["args"], **new["keywords"])
    return weakref.ref(new["referent"])


def blank(node: Any) -> Any:
    """An object of the type of `node`, for `fill`."""
    return copy.copy(node) if isinstance(node, dict | list | deque) else object.__new__(type(node))


def fill(node: Any, new: dict[Any, Any]) -> None:
    """Make `new` the entries of `node`."""
    if isinstance(node, list | deque):
        node.clear()
        node.extend(new.values())
    else:
        target = node if isinstance(node, dict) else vars(node)
        target.clear()
        target.update(new)


def names_a_device(name: Any, value: Any) -> bool:
    """Whether an entry says that something is on an accelerator."""
    if isinstance(value, str):
        return value.startswith(("mps", "cuda")) and isinstance(name, str) and "device" in name
    return isinstance(value, torch.device) and value.type in ("mps", "cuda")


def device_bound(root: Any) -> dict[int, Any]:
    """By id, the device tensors that `root` leads to and every container on the way. Empty if there are none.

    Modules count too, since acting may leave a tensor in any of them.
    """
    nodes, holders, pending = {id(root): root}, {id(root): set[int]()}, [root]
    found, modules = list[int](), list[int]()
    while pending:
        node = pending.pop()
        if isinstance(node, Tensor) and is_on_device(node):
            found.append(id(node))
        for name, value in entries(node).items():
            if isinstance(value, str | torch.device) and names_a_device(name, value):
                found.append(id(node))
            elif type(value) not in _PLAIN:
                if id(value) not in nodes:
                    nodes[id(value)], holders[id(value)] = value, set()
                    pending.append(value)
                holders[id(value)].add(id(node))
        if isinstance(node, nn.Module) and not isinstance(node, _OPAQUE):
            modules += map(id, (node, *_upstream.tensor_tables(node)))
    bound: dict[int, Any] = {}
    reached = found + modules if found else []
    while reached:
        if (key := reached.pop()) not in bound:
            bound[key] = nodes[key]
            reached += holders[key]
    return bound
