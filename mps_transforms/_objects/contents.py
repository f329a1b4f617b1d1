"""Reading and writing what a Python object contains, and `walk`, which visits everything that an object leads to.

A *container* is an object whose whole state Python code can read and write: a dict, a list, a deque, a set, or an
instance of an ordinary class, such as an `nn.Module`. Its *entries* are that state as one dict:

    "name"     -> the attribute `name`
    (key,)     -> the item `container[key]` of a dict
    ELEMENTS   -> a tuple of the elements of a list, a deque or a set
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from .._transfer.users_code import module_of

ELEMENTS = ()

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype})
"""Immutable types that contain no other object."""

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts in which an `nn.Module` keeps what users assign as its attributes."""

_MAPPINGS = (OrderedDict, defaultdict, dict)
_SEQUENCES = (list, deque, set)
COLLECTIONS = frozenset({*_MAPPINGS, *_SEQUENCES})

# A walk doesn't look inside these. They are code, or large things that a policy may refer to but doesn't own.
_CODE = (type, Enum, types.ModuleType, types.FunctionType, types.GeneratorType, types.FrameType)
_OPAQUE = (*_CODE, logging.Logger, EnvBase, BaseCollector, ReplayBuffer, torch.optim.Optimizer)

# A tensordict caches results that go stale when its entries change. `entries` omits that cache, and so
# `set_entries` deletes it.
_TENSORDICT_CACHE = "_cache"
# These record a tensordict's last operation and its locked parents. `entries` omits them, and `set_entries` keeps them.
_TENSORDICT_BOOKKEEPING = ("_last_op", "__lock_parents_weakrefs")

_IMMUTABLE_TYPE_FLAG = 1 << 8  # CPython sets `Py_TPFLAGS_IMMUTABLETYPE` on types that are written in C.

_cached_by_type: Callable[[Callable[[type], Any]], Callable[[type], Any]] = functools.lru_cache(maxsize=1024)

Children = Iterable[tuple[Any, Any]]
"""Objects that another object leads to, each as a pair `(name, child)`. The name is `None` if there is none."""


class Visit(NamedTuple):
    """An object that a walk has reached, with its `name` in the object of the `parent` visit."""

    value: Any
    name: Any = None
    parent: Visit | None = None


def walk(
    root: Any, also: Callable[[Any], Children] | None = None, skip: Callable[[Any], bool] | None = None
) -> Iterator[Visit]:
    """Visit `root` and each object that it leads to, nearest first. An object is visited once, but atoms may repeat.

    Args:
        root: Where to start.
        also: Gives more children of an object, such as the variables that a function reads.
        skip: Picks objects to leave out, together with whatever only they lead to.
    """
    pending = deque([Visit(root)])
    seen: dict[int, Any] = {}  # The values keep the objects alive, so that no id is used twice.
    while pending:
        visit = pending.popleft()
        value = visit.value
        if type(value) in ATOMS or type(value) is torch.device:
            yield visit
            continue
        if id(value) in seen or (skip is not None and skip(value)):
            continue
        seen[id(value)] = value
        yield visit
        pending.extend(Visit(child, name, visit) for name, child in _children(value))
        if also is not None:
            pending.extend(Visit(child, name, visit) for name, child in also(value))


def leads_to(root: Any, is_wanted: Callable[[Any], bool], also: Callable[[Any], Children] | None = None) -> bool:
    """Tell whether a walk from `root` reaches an object for which `is_wanted` is true."""
    return any(is_wanted(visit.value) for visit in walk(root, also))


def _children(value: Any) -> Children:
    if is_container(value):
        found = entries(value)
        elements = found.pop(ELEMENTS, ())
        dict_keys = [name[0] for name in found if type(name) is tuple]  # A key may be an object, such as a tensor.
        unnamed = [(None, key) for key in dict_keys if type(key) not in ATOMS]
        return [*found.items(), *enumerate(elements), *unnamed]
    if isinstance(value, _OPAQUE):
        return ()
    if isinstance(value, Tensor):
        return vars(value).items()
    if isinstance(value, tuple):
        return enumerate(value)
    if isinstance(value, np.ndarray):
        return enumerate(value.flat) if value.dtype.hasobject else ()
    if isinstance(value, types.MethodType):
        return [("__self__", value.__self__), ("__func__", value.__func__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, weakref.ref):
        # An LSTM has weak references to its weights. A hook has them to its module, and to the dict that lists it.
        return [(None, value())] if isinstance(value(), Tensor | nn.Module | dict) else ()
    return [(None, child) for child in gc.get_referents(value)]  # This works for any type that is written in C.


def is_container(value: Any) -> bool:
    return builtin_base(type(value)) is not None


def is_network(value: Any) -> bool:
    """Tell whether `value` is an `nn.Module` other than an env."""
    return isinstance(value, nn.Module) and not isinstance(value, EnvBase)


@_cached_by_type
def builtin_base(cls: type) -> Any:
    """Return the built-in type that stores the state of a container of type `cls`, or `None` if it is no container."""
    if cls is object or issubclass(cls, (*_OPAQUE, Tensor)):
        return None
    base = next(each for each in (*_MAPPINGS, *_SEQUENCES, types.SimpleNamespace, object) if issubclass(cls, each))
    for parent in cls.__mro__:
        if parent in base.__mro__ or module_of(parent) == "typing":  # `Generic` is written in C, but has no state.
            continue
        has_c_constructor = isinstance(vars(parent).get("__new__"), types.BuiltinFunctionType)
        if has_c_constructor or parent.__flags__ & _IMMUTABLE_TYPE_FLAG:
            return None  # A class that is written in C may have state that Python can't reach.
    return base


def entries(container: Any) -> dict[Any, Any]:
    """Return the entries of `container`, without running any code of its class."""
    cls = type(container)
    found = dict(object.__getattribute__(container, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = slot.__get__(container)
    base = builtin_base(cls)
    if base in _MAPPINGS:
        found.update({(key,): value for key, value in base.items(container)})
    elif base in _SEQUENCES:
        found[ELEMENTS] = tuple(base.__iter__(container))
    elif issubclass(cls, TensorDictBase):
        for name in (_TENSORDICT_CACHE, *_TENSORDICT_BOOKKEEPING):
            found.pop(name, None)
    return found


def set_entries(container: Any, new_entries: dict[Any, Any]) -> None:
    """Replace all entries of `container`, without running any code of its class, such as `__setattr__`."""
    _set_attributes(container, {name: value for name, value in new_entries.items() if type(name) is not tuple})
    base = builtin_base(type(container))
    if base in _MAPPINGS:
        items = {name[0]: value for name, value in new_entries.items() if type(name) is tuple}
        if list(map(id, base.keys(container))) != list(map(id, items)):  # The keys or their order differ.
            base.clear(container)
        for key, value in items.items():
            base.__setitem__(container, key, value)
    elif base in _SEQUENCES:
        base.clear(container)
        add_all = set.update if base is set else base.extend
        add_all(container, new_entries[ELEMENTS])


def empty_container(cls: type, maxlen: int | None) -> Any:
    """Make an instance of `cls` with no entries, without calling its constructor. Only a deque uses `maxlen`."""
    container = builtin_base(cls).__new__(cls)
    if isinstance(container, deque):
        deque.__init__(container, (), maxlen)
    return container


def changed_names(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    """Return the names of the entries in `now` that are new, or are other objects than in `before`."""
    names = []
    for name, value in now.items():
        if name not in before:
            names.append(name)
        elif name == ELEMENTS:  # That tuple is made at each reading, so its own identity means nothing.
            if list(map(id, value)) != list(map(id, before[name])):
                names.append(name)
        elif value is not before[name]:
            names.append(name)
    return names


def _set_attributes(container: Any, attributes: dict[str, Any]) -> None:
    cls = type(container)
    for name, slot in _slots(cls).items():
        if name in attributes:
            slot.__set__(container, attributes.pop(name))
        else:
            with contextlib.suppress(AttributeError):  # The slot is empty already.
                slot.__delete__(container)
    if cls.__dictoffset__:
        own = object.__getattribute__(container, "__dict__")
        own.update(attributes)
        for name in own.keys() - attributes.keys():
            if name not in _TENSORDICT_BOOKKEEPING:
                del own[name]


@_cached_by_type
def _slots(cls: type) -> dict[str, Any]:
    """Return the descriptors of the `__slots__` of `cls` and of its bases, by name."""
    found = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and not name.startswith("__"):
                found[name] = member
    return found
