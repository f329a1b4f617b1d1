"""Objects as containers whose entries can be read and written alike, and a quick look at all that one leads to."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import logging
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer, TensorSpec
from torchrl.envs import EnvBase

from .. import _upstream
from .._transfer.users_code import is_users, module_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype})
MEMBERS = ()
"""The entry that holds a sequence's or a set's members. A dict's item is `(key,)`, and an attribute its name."""

_MAPPINGS, _SEQUENCES = (OrderedDict, defaultdict, dict), (list, deque, set)
COLLECTIONS = frozenset({*_MAPPINGS, *_SEQUENCES})
_BASES = (*_MAPPINGS, *_SEQUENCES, types.SimpleNamespace, object)
_OPAQUE = (
    *(type, Enum, types.ModuleType, types.FunctionType, types.GeneratorType, types.FrameType, logging.Logger),
    *(Tensor, EnvBase, BaseCollector, ReplayBuffer, torch.optim.Optimizer),
)
_WITH_CODE = (types.FunctionType, EnvBase)
_IMMUTABLE_TYPE = 1 << 8  # A flag of every type that is written in C.
_per_type: Callable[[Callable[[type], Any]], Callable[[type], Any]] = functools.lru_cache(maxsize=1024)


@_per_type
def base_of(cls: type) -> Any:
    """The built-in type that holds the state of an instance of `cls`, or `None` if `entries` can't reach all of it."""
    base = next(each for each in _BASES if issubclass(cls, each))
    added = [each for each in cls.__mro__ if each not in base.__mro__]
    in_c = any(
        each.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(each).get("__new__"), types.BuiltinFunctionType)
        for each in added
        if module_of(each) != "typing"  # Generic, which holds nothing.
    )
    return None if in_c or cls is object or is_opaque(cls) else base


@_per_type
def is_opaque(cls: type) -> bool:
    """Whether instances of `cls` are never looked into: code, and things that a policy may refer to but isn't."""
    return issubclass(cls, _OPAQUE)


@_per_type
def is_a_description(cls: type) -> bool:
    """Whether `cls` only describes an env, as its specs and its spaces do."""
    return issubclass(cls, TensorSpec) or module_of(cls).startswith(("gymnasium.spaces", "gymnasium.envs.registration"))


def entries(node: Any) -> dict[Any, Any]:
    """What `node` holds."""
    cls = type(node)
    found = dict(object.__getattribute__(node, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(node)
    if (base := base_of(cls)) in _MAPPINGS:
        found.update({(key,): value for key, value in base.items(node)})
    elif base in _SEQUENCES:
        found[MEMBERS] = tuple(base.__iter__(node))
    elif found and issubclass(cls, TensorDictBase):
        return {name: value for name, value in found.items() if name not in _upstream.TENSORDICT_CACHES}
    return found


def blank(cls: type, maxlen: int | None) -> Any:
    """An instance of `cls` with no entries."""
    node = base_of(cls).__new__(cls)
    if isinstance(node, deque):
        deque.__init__(node, (), maxlen)
    return node


def fill(node: Any, new: dict[Any, Any]) -> None:
    """Make `new` the entries of `node`, past any checks of its class."""
    cls = type(node)
    attributes = {name: value for name, value in new.items() if type(name) is not tuple}
    for name, slot in _slots(cls).items():
        if name in attributes:
            slot.__set__(node, attributes.pop(name))
        else:
            with contextlib.suppress(AttributeError):
                slot.__delete__(node)
    if cls.__dictoffset__:
        (own := object.__getattribute__(node, "__dict__")).update(attributes)
        lasting = _upstream.TENSORDICT_CACHES[1:] if isinstance(node, TensorDictBase) else ()
        for name in own.keys() - attributes.keys() - {*lasting}:
            del own[name]
    if (base := base_of(cls)) in _MAPPINGS:
        items = {name[0]: value for name, value in new.items() if type(name) is tuple}
        if list(map(id, base.keys(node))) != list(map(id, items)):
            base.clear(node)
        for key, value in items.items():
            base.__setitem__(node, key, value)
    elif base in _SEQUENCES:
        base.clear(node)
        (set.update if base is set else base.extend)(node, new[MEMBERS])


def reaches(root: Any, wanted: Callable[[type, list[Any]], bool], through_code: bool = False) -> bool:
    """Whether `root` leads to an object for which `wanted` holds. That is asked of many of one type at once."""
    if (found := wanted(type(root), [root])) or (type(root) in COLLECTIONS and not root):
        return found  # Most of what a module holds is a tensor, a module or an empty table of hooks.
    return any(wanted(cls, group) for _, groups in levels(root, through_code) for cls, group in groups.items())


def levels(root: Any, through_code: bool = False) -> Iterator[tuple[list[Any], dict[type, list[Any]]]]:
    """What `root` leads to, nearest first: each level in its order, and by type.

    `through_code` goes on to what the user's functions and methods name, and into envs, but not into descriptions.
    """
    level, seen = [root], set[int]()
    while level:
        groups = defaultdict[type, list[Any]](list)
        deque(map(list.append, map(groups.__getitem__, map(type, level)), level), maxlen=0)  # A loop that runs in C.
        yield level, groups
        level = []
        for cls, group in groups.items():
            if not is_walked(cls, through_code):
                continue
            fresh = dict(zip(map(id, group), group, strict=True))
            for key in seen.intersection(fresh):
                del fresh[key]
            seen.update(fresh)
            if cls is types.FunctionType:
                level += [named for function in filter(is_users, fresh.values()) for named in named_by(function)]
            elif through_code:
                level += [*gc.get_referents(*fresh.values()), *(methods_of(cls) if fresh and is_users(cls) else ())]
            else:
                level += referents(cls, list(fresh.values()))


def is_walked(cls: type, through_code: bool) -> bool:
    """Whether `levels` looks into instances of `cls`."""
    if through_code and (issubclass(cls, _WITH_CODE) or is_a_description(cls)):
        return not is_a_description(cls)
    return cls not in ATOMS and not is_opaque(cls)


def referents(cls: type, group: list[Any]) -> list[Any]:
    """What `group` holds. The garbage collector lists that for any kind of object, and for a long history quickly."""
    if cls is np.ndarray:
        return [member for array in group if array.dtype.hasobject for member in array.flat]
    if cls is weakref.ref:  # Recurrent layers watch their weights through these, and hooks their modules.
        return [held for ref in group if isinstance(held := ref(), Tensor | nn.Module | dict)]
    return [] if is_opaque(cls) else gc.get_referents(*group)


def methods_of(cls: type) -> Iterator[types.FunctionType]:
    """The methods that the user has given `cls`, less `__init__`, which has had its say."""
    for base in filter(is_users, cls.__mro__):
        members = vars(base).items()
        yield from (each for name, each in members if type(each) is types.FunctionType and name != "__init__")


def named_by(function: types.FunctionType) -> Iterator[Any]:
    """The defaults of `function`, its closure, its texts, and the globals that it reads."""
    yield function.__defaults__, function.__kwdefaults__
    yield _words_in(function.__code__)[2]
    yield from (value for _, value in variables_of(function))


def variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The name and the value of what `function` reads from its closure and from globals."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
    yield from ((name, table[name]) for table, name in globals_of(function))


def names_in(function: types.FunctionType) -> set[str]:
    """The names of the globals and the attributes that `function` uses."""
    return _words_in(function.__code__)[1]


def globals_of(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """The table and the name of each global that `function` reads, also in the user's modules: `config.device`."""
    names, attributes, _ = _words_in(function.__code__)
    for name in names & function.__globals__.keys():
        yield function.__globals__, name
        if type(module := function.__globals__[name]) is types.ModuleType and is_users(module.__name__):
            yield from ((vars(module), each) for each in attributes & vars(module).keys())


@functools.lru_cache(maxsize=4096)
def _words_in(code: types.CodeType) -> tuple[set[str], set[str], list[str]]:
    """The globals that `code` and the functions in it load, all their other names, and their texts."""
    codes = [code]
    for each in codes:
        codes += [inner for inner in each.co_consts if type(inner) is types.CodeType]
    loaded = {step.argval for each in codes for step in dis.get_instructions(each) if step.opname == "LOAD_GLOBAL"}
    return loaded, {name for each in codes for name in each.co_names}, [text for each in codes for text in _texts(each)]


def _texts(code: types.CodeType) -> Iterator[str]:
    """The texts in `code`, less those that it merely compares with something."""
    loaded: list[Any] = []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_CONST":
            loaded.append(step.argval)
        elif not step.opname.startswith(("LOAD_", "EXTENDED_ARG")):
            is_compared = step.opname in ("COMPARE_OP", "CONTAINS_OP")
            yield from (each for each in loaded if type(each) is str and not is_compared)
            loaded.clear()
            yield from [step.argval] if step.opname == "RETURN_CONST" and type(step.argval) is str else ()


@_per_type
def _slots(cls: type) -> dict[str, Any]:
    members = {name: member for each in reversed(cls.__mro__) for name, member in vars(each).items()}
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
    }
