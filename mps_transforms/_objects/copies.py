"""The three kinds of CPU copy that the package makes of a policy, each with a mirror from mirror.py.

| For | Made by | Shared with the original |
| --- | --- | --- |
| A worker process | `Sender` and `Receiver` | Nothing |
| A thread, which must not use the device | `ThreadCopy` | Plain data, such as a log, a lock or a CPU tensor |
| `export_policy` | `copy_for_the_cpu` | Plain data other than tensors |

*Plain data* contains no module, no parameter, and nothing that is on the device or names it.
"""

from __future__ import annotations

import importlib
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from .._transfer.action_specs import labelled_leaves, synced_specs_of
from .._transfer.devices import CPU, device_of, is_accelerator, is_on_device
from .._transfer.users_code import is_users, module_of
from .code import code_mentions_mps, globals_of, through_code
from .contents import Children, is_network, leads_to, walk
from .mirror import CannotCopy, Copy, Source
from .pickling import cannot_send


def copy_for_the_cpu(value: Any) -> Any:
    """Copy `value` to the CPU. The copy has its own modules and tensors, and shares other things, such as a log."""
    return Copy().update(Source(lambda part: _can_be_shared(part, Tensor)).snapshot(value))


def needs_a_copy(policy: Any) -> bool:
    """Tell whether `policy` or its code leads to the device, so that a thread can't act with `policy` itself."""
    return leads_to(policy, _is_device_tensor_or_name) or code_mentions_mps(policy)


def is_compiled_for_the_device(value: Any) -> bool:
    """Tell whether `value` is a module from `torch.compile` or `torch.jit` with weights on an accelerator."""
    is_compiled = isinstance(value, torch._dynamo.OptimizedModule | torch.jit.ScriptModule)
    return is_compiled and device_of(value) not in (CPU, None)


class ThreadCopy:
    """The policy for a thread that acts while the program trains.

    A policy may contain a clone of the action spec of `env`, such as one on the device. The thread's copy gets the
    env's own spec in the place of that clone, and so sees the mask of legal actions that `env` writes at each step.
    """

    def __init__(self, env: EnvBase | None = None) -> None:
        self._env = env
        self._source = Source(lambda part: _can_be_shared(part, nn.Parameter))
        self._copy = Copy()

    def read(self, policy: Any) -> Callable[[], Any]:
        """Take a snapshot of `policy`. Return a function, for any thread, that updates the copy and returns it."""
        substitutes = {}
        if self._env is not None:
            synced_specs = synced_specs_of(self._env)
            for _, leaf in labelled_leaves(self._env, self._env.full_action_spec):
                substitutes.update({id(other): leaf for other in synced_specs.copies_of(leaf)})
        snapshot = self._source.snapshot(policy, substitutes)
        return lambda: self._copy.update(snapshot)


def _can_be_shared(value: Any, copied_tensors: type) -> bool:
    """Tell whether `value` is plain data, and contains no instance of the class `copied_tensors` either."""
    if is_compiled_for_the_device(value):
        raise CannotCopy(
            "A compiled or scripted module on the device can't be copied to the CPU. Pass the plain module instead, "
            "and compile_policy=True if a collector is to compile it."
        )
    if isinstance(value, torch._dynamo.OptimizedModule | torch.jit.ScriptModule):
        return True  # A compiled module can't be copied, and one on the CPU works for the copy as it is.

    def must_be_copied(part: Any) -> bool:
        return is_network(part) or isinstance(part, copied_tensors) or _is_device_tensor_or_name(part)

    return not leads_to(value, must_be_copied, also=_through_functions)


def _through_functions(value: Any) -> Children:
    return through_code(value) if type(value) is FunctionType else ()


def _is_device_tensor_or_name(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_on_device(value)
    return type(value) in (str, torch.device) and is_accelerator(value)


class GlobalName(NamedTuple):
    """Names a global variable of `module`, or with `cls` an attribute of that class in `module`."""

    module: str
    cls: str
    name: str


class Sender:
    """Turns the parent's policy into bytes for a worker's `Receiver`, before each batch.

    A worker imports the user's modules afresh, so it wouldn't see a network in one of their globals learn. Therefore
    the globals and class attributes that the policy's code reads are sent too: networks and tensors always, and
    numbers and strings once the parent has changed them.
    """

    def __init__(self) -> None:
        self._source = Source()
        self._first_values: dict[GlobalName, Any] = {}
        self._sent_globals: dict[GlobalName, Any] = {}

    def pack(self, policy: Any) -> bytes:
        for name, value in _imported_globals(policy):
            if isinstance(value, nn.Module | Tensor):
                self._sent_globals[name] = value
            elif isinstance(value, bool | int | float | str | None):
                first_value = self._first_values.setdefault(name, value)
                if value != first_value or name in self._sent_globals:
                    self._sent_globals[name] = value
        sent_globals = tuple((*name, value) for name, value in self._sent_globals.items())
        try:
            return pickle.dumps(self._source.snapshot((policy, sent_globals)))
        except (TypeError, ValueError, AttributeError, NotImplementedError, pickle.PicklingError) as error:
            raise cannot_send("policy", error) from error


class Receiver:
    """A worker's copy of the policy."""

    def __init__(self) -> None:
        self._copy = Copy()
        self._received_globals: dict[GlobalName, Any] = {}

    def unpack(self, packed: bytes) -> Any:
        """Apply the result of `Sender.pack`, and return the copy."""
        policy, sent_globals = self._copy.update(pickle.loads(packed))
        for module, cls, name, value in sent_globals:
            key = GlobalName(module, cls, name)
            if key not in self._received_globals or self._received_globals[key] != _value_or_id(value):
                owner = pkgutil.resolve_name(f"{module}:{cls}") if cls else importlib.import_module(module)
                setattr(owner, name, value)
                self._received_globals[key] = _value_or_id(value)
        return policy


def _value_or_id(value: Any) -> Any:
    """Return something that can be compared with `==` to tell whether a global has been given another value."""
    return id(value) if isinstance(value, nn.Module | Tensor) else value


def _imported_globals(policy: Any) -> Iterator[tuple[GlobalName, Any]]:
    """Yield what the code of `policy` may read from the modules and classes that a worker imports for itself."""
    classes: set[type] = set()
    for visit in walk(policy, also=through_code):
        if isinstance(visit.value, type):
            classes.add(visit.value)
        if type(visit.value) is not FunctionType or not is_users(visit.value):
            continue
        function = visit.value
        for namespace, name in globals_of(function):
            module = namespace.get("__name__", "")
            # A function that a worker can't import is pickled whole, together with the globals of its own module.
            is_in_the_pickle = namespace is function.__globals__ and not _is_imported(function)
            if module in sys.modules and not is_in_the_pickle:
                yield GlobalName(module, "", name), namespace[name]
    for cls in filter(_is_imported, classes):
        for name, value in vars(cls).items():
            if not name.startswith("_"):
                yield GlobalName(cls.__module__, cls.__qualname__, name), value


def _is_imported(code: Any) -> bool:
    """Tell whether `code` is a function or a class of the user's that a pickle refers to by its name."""
    is_local = "<" in code.__qualname__  # As in `make.<locals>.Policy` or `<lambda>`.
    return is_users(code) and module_of(code) not in ("", "__main__") and not is_local
