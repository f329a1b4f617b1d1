"""Finding the state that an object holds, and putting it back after a trial run."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
import types
import weakref
from collections import deque
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._transfer.layers import layers
from .graph import MEMBERS, base_of, entries, fill, methods_of, variables_of


def walk(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each object that `root` leads to, once, with the shortest expression for it."""
    pending, seen = deque([(name, root)]), {id(root): root}
    while pending:
        name, node = pending.popleft()
        yield name, node
        for child in _children(name, node):
            if id(child[1]) not in seen:
                seen[id(child[1])] = child[1]
                pending.append(child)


def tensors_and_specs(root: Any, name: str) -> dict[str, Tensor | TensorSpec]:
    """What has a dtype and a device among the things that `root` holds. A spec stands for its bounds."""
    found = {name: node for name, node in walk(root, name) if isinstance(node, Tensor | TensorSpec)}
    specs = tuple(f"{name}." for name, node in found.items() if isinstance(node, TensorSpec))
    return {name: node for name, node in found.items() if not name.startswith(specs)}


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """After the block, everything that `roots` lead to is as it was, in the same objects."""
    with contextlib.ExitStack() as undo:
        for _, node in walk(roots, ""):
            if isinstance(node, nn.UninitializedParameter | nn.UninitializedBuffer):  # Its first use changes its class.
                undo.callback(setattr, node, "__class__", type(node))
                undo.callback(setattr, node, "data", node.data)
            elif isinstance(node, Tensor):
                undo.callback(_restore_values, node.data, node.detach().clone())
            elif isinstance(node, np.ndarray) and node.flags.writeable:
                undo.callback(np.copyto, node, node.copy())
            elif isinstance(node, np.random.Generator):
                undo.callback(setattr, node.bit_generator, "state", node.bit_generator.state)
            elif isinstance(node, torch.Generator):
                undo.callback(node.set_state, node.get_state())
            elif isinstance(node, Synchronized):
                undo.callback(setattr, node, "value", node.value)
            elif base_of(type(node)):
                undo.callback(_restore_entries, node, type(node), entries(node))
        yield


@contextlib.contextmanager
def preserved_env(env: EnvBase) -> Iterator[None]:
    """After the block, the transforms of `env` and of its members are as they were. Its episode is not."""
    with contextlib.ExitStack() as undo:
        *wrappers, env = layers(env)
        for wrapper in wrappers:
            undo.callback(wrapper.empty_cache)
            undo.enter_context(preserved(wrapper.transform))
        if isinstance(env, BatchedEnvBase):
            if env.is_closed:
                undo.callback(close, env)
            undo.callback(_restore_members, env, copy.deepcopy(env.state_dict()))
        elif _upstream.wraps_a_library(type(env)):
            for name in ("np_random", "obs_rms", "return_rms"):  # Gymnasium's seed, and its own normalisers.
                with contextlib.suppress(AttributeError):
                    undo.enter_context(preserved(env.get_wrapper_attr(name)))
        yield


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    """After the block, the global generators of Python, NumPy and PyTorch are as they were."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


def close(env: EnvBase) -> None:
    """Close `env`, also one that is broken: its first error is the one to report."""
    with contextlib.suppress(Exception):
        env.close(raise_if_closed=False)


def _children(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(node):  # A policy that is a function keeps its networks in a closure or in globals.
        for label, value in variables_of(node):
            if isinstance(value, nn.Module | Tensor) or getattr(value, "__globals__", None) is node.__globals__:
                yield label, value
    elif isinstance(node, nn.Module):
        for method in methods_of(type(node)):
            yield from (each for each in variables_of(method) if isinstance(each[1], nn.Module | Tensor))
    if isinstance(node, types.MethodType | functools.partial):
        parts = ("__self__",) if isinstance(node, types.MethodType) else ("func", "args", "keywords")
        yield from ((f"{name}.{part}", getattr(node, part)) for part in parts)
    elif isinstance(node, weakref.ref) and isinstance(node(), Tensor):
        yield f"{name}()", node()
    held: dict[Any, Any] = {MEMBERS: node} if isinstance(node, tuple) else entries(node) if base_of(type(node)) else {}
    for key, value in held.items():
        if key == MEMBERS:
            yield from ((f"{name}[{index}]", member) for index, member in enumerate(value))
            continue
        if isinstance(node, nn.Module) and key in _upstream.MODULE_TABLES and isinstance(value, dict):
            yield from ((f"{name}[{k}]" if k.isdigit() else f"{name}.{k}", v) for k, v in value.items())
        yield f"{name}[{key[0]!r}]" if type(key) is tuple else f"{name}.{key}", value


def _restore_members(env: BatchedEnvBase, saved: dict[str, Any]) -> None:
    with contextlib.suppress(RuntimeError, OSError, EOFError):  # A worker whose env failed has ended.
        try:
            torch.testing.assert_close(env.state_dict(), saved, rtol=0, atol=0)
        except (AssertionError, TypeError):  # Only then, since loading ends a VecNormV2's sharing between members.
            env.load_state_dict(saved)


def _restore_values(data: Tensor, saved: Tensor) -> None:
    # Through `.data`, so that a graph which is waiting for its backward pass stays valid.
    with contextlib.suppress(RuntimeError), torch.inference_mode(data.is_inference()):  # Sparse or expanded.
        if not data.equal(saved):
            data.copy_(saved)


def _restore_entries(node: Any, cls: type, saved: dict[Any, Any]) -> None:
    if type(node) is not cls:
        node.__class__ = cls
    if _identities(entries(node)) != _identities(saved):
        fill(node, saved)


def _identities(held: dict[Any, Any]) -> dict[Any, Any]:
    return {name: list(map(id, value)) if name == MEMBERS else id(value) for name, value in held.items()}
