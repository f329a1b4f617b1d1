"""Restoring the user's objects after a trial run, and naming the objects that they contain.

`diagnose` and `export_policy` run the user's policy and transforms to see what they do. The context managers here
undo the effects of such a run on weights, counters, statistics and random generators.
"""

from __future__ import annotations

import contextlib
import copy
import random
import weakref
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._transfer.layers import layers
from .code import methods_of, variables_of
from .contents import MODULE_TABLES, Children, Visit, changed_names, entries, is_container, set_entries, walk


def named_objects(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each object in `root` with a Python expression for it, such as `policy.module[0].weight`.

    `name` is the expression for `root`. A network that a function keeps in a closure or a global is included.
    """
    for visit in walk(root, also=_networks_in_code, skip=_is_link_to_an_owner):
        yield _expression(visit, name), visit.value


def tensors_and_specs(root: Any, name: str) -> dict[str, Tensor | TensorSpec]:
    """Return the tensors and the specs in `root`, by their expressions. The tensors inside a spec are left out."""
    found = {path: value for path, value in named_objects(root, name) if isinstance(value, Tensor | TensorSpec)}
    spec_prefixes = tuple(f"{path}." for path, value in found.items() if isinstance(value, TensorSpec))
    return {path: value for path, value in found.items() if not path.startswith(spec_prefixes)}


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """After the block, restore the values and the attributes of every object in `roots`, in place."""
    with contextlib.ExitStack() as undo:
        for visit in walk(roots, also=_networks_in_code, skip=_is_link_to_an_owner):
            node = visit.value
            if isinstance(node, nn.UninitializedParameter | nn.UninitializedBuffer):  # Its first use changes its class.
                undo.callback(setattr, node, "__class__", type(node))
                undo.callback(setattr, node, "data", node.data)
            elif isinstance(node, Tensor):
                undo.callback(setattr, node, "data", node.data)
                undo.callback(_restore_values, node.data, node.detach().clone())
            elif isinstance(node, np.ndarray) and node.flags.writeable:
                undo.callback(np.copyto, node, node.copy())
            elif isinstance(node, np.random.Generator):
                undo.callback(setattr, node.bit_generator, "state", node.bit_generator.state)
            elif isinstance(node, random.Random):
                undo.callback(node.setstate, node.getstate())
            elif isinstance(node, np.random.RandomState | torch.Generator):
                generator: Any = node
                undo.callback(generator.set_state, generator.get_state())
            elif isinstance(node, Synchronized):
                undo.callback(setattr, node, "value", node.value)
            elif is_container(node):
                undo.callback(_restore_entries, node, type(node), entries(node))
        yield


@contextlib.contextmanager
def preserved_env(env: EnvBase) -> Iterator[None]:
    """After the block, restore the transforms of `env` and of its sub-envs. The current episode is not restored."""
    with contextlib.ExitStack() as undo:
        *wrappers, env = layers(env)  # The wrappers are `TransformedEnv`s, and `env` is now the env under them.
        for wrapper in wrappers:
            undo.callback(wrapper.empty_cache)
            undo.enter_context(preserved(wrapper.transform))
        if isinstance(env, BatchedEnvBase):
            if env.is_closed:  # Asking for its state, below, starts its sub-envs.
                undo.callback(close, env)
            undo.callback(_restore_sub_envs, env, copy.deepcopy(env.state_dict()))
        elif _upstream.wraps_a_library(type(env)):
            for name in ("np_random", "obs_rms", "return_rms"):  # Gymnasium's generator, and its wrappers' statistics.
                with contextlib.suppress(AttributeError):
                    undo.enter_context(preserved(env.get_wrapper_attr(name)))
        yield


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    """After the block, restore the global random generators of Python, NumPy and PyTorch."""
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
    """Close `env`, and ignore any error. If the env is broken, the caller already has a better error to report."""
    with contextlib.suppress(Exception):
        env.close(raise_if_closed=False)


def _networks_in_code(value: Any) -> Children:
    """Yield the modules and tensors that a function, or a method of a module, reads from closures and globals."""
    if isinstance(value, FunctionType):
        for name, variable in variables_of(value):
            is_function_of_same_file = getattr(variable, "__globals__", None) is value.__globals__
            if isinstance(variable, nn.Module | Tensor) or is_function_of_same_file:
                yield _Variable(name), variable
    elif isinstance(value, nn.Module):
        for method in methods_of(type(value)):
            yield from _networks_in_code(method)


def _is_link_to_an_owner(value: Any) -> bool:
    """Tell whether `value` is a weak reference to a module, such as a transform has to the `Compose` around it."""
    return isinstance(value, weakref.ref) and isinstance(value(), nn.Module)


class _Variable(str):
    """The name of a variable, which is a whole expression by itself, unlike the name of an attribute."""


def _expression(visit: Visit, root_name: str) -> str:
    """Return the expression that leads from the root of a walk to the object of `visit`."""
    parent = visit.parent
    if parent is None:
        return root_name
    if isinstance(visit.name, _Variable):
        return str(visit.name)
    if parent.name in MODULE_TABLES and parent.parent is not None and type(visit.name) is tuple:
        (key,) = visit.name  # Users write `module.weight` and `module[0]`, not `module._parameters["weight"]`.
        module = _expression(parent.parent, root_name)
        return f"{module}[{key}]" if key.isdigit() else f"{module}.{key}"
    owner = _expression(parent, root_name)
    if type(visit.name) is tuple:  # It is the item of a dict.
        (key,) = visit.name
        return f"{owner}[{key!r}]"
    if type(visit.name) is int:
        return f"{owner}[{visit.name}]"
    return owner if visit.name is None else f"{owner}.{visit.name}"


def _restore_sub_envs(env: BatchedEnvBase, saved: dict[str, Any]) -> None:
    with contextlib.suppress(RuntimeError, OSError, EOFError):  # A worker whose env has failed is gone.
        try:
            torch.testing.assert_close(env.state_dict(), saved, rtol=0, atol=0)
        except (AssertionError, TypeError):
            # Load only a state that has changed, because loading ends the sharing of a VecNormV2 between sub-envs.
            env.load_state_dict(saved)


def _restore_values(data: Tensor, saved: Tensor) -> None:
    """Write `saved` into `data`, which is a tensor's `.data`.

    That leaves the tensor's version alone, so a graph that awaits its backward pass stays valid.
    """
    # This fails for a sparse or an expanded tensor. A trial run could hardly have written to such a tensor either.
    with contextlib.suppress(RuntimeError), torch.inference_mode(data.is_inference()):
        if not data.equal(saved):
            data.copy_(saved)


def _restore_entries(container: Any, cls: type, saved: dict[Any, Any]) -> None:
    if type(container) is not cls:
        container.__class__ = cls
    now = entries(container)
    if changed_names(now, saved) or len(now) != len(saved):
        set_entries(container, saved)
