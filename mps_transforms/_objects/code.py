"""Finding out what the user's code refers to, and whether that is on `mps`, without running the code.

A trial call would advance the user's counters and random generators. So the functions here read a function's closure,
its defaults, the globals that it loads, and the strings in its bytecode. Only *the user's* code is read: `is_users` is
false for the code of Python, NumPy, PyTorch, tensordict, TorchRL, Gymnasium and this package.
"""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from .._transfer.devices import is_mps, is_on_device
from .._transfer.users_code import is_users, module_of
from .contents import Children, Visit, entries, leads_to, walk


def has_device_tensor(root: Any) -> bool:
    """Tell whether `root` contains a tensor on an accelerator."""
    return leads_to(root, lambda value: isinstance(value, Tensor) and is_on_device(value))


def has_mps_tensor(root: Any) -> bool:
    """Tell whether `root` contains a tensor on `mps`."""
    return leads_to(root, lambda value: isinstance(value, Tensor) and value.is_mps)


def mentions_mps(root: Any) -> bool:
    """Tell whether `root`, or the user's code in it, leads to a tensor on `mps` or to the name of that device."""
    return leads_to(root, _is_mps_tensor_or_name, also=through_code)


def code_mentions_mps(root: Any) -> bool:
    """Tell whether the user's code in `root` leads to a tensor on `mps` or to the name of that device.

    Such code uses the device even if all the tensors of `root` itself are moved to the CPU.
    """
    return mentions_mps(users_code_in(root))


def users_code_in(root: Any) -> list[Any]:
    """Return the user's functions that `root` contains, and the user's classes of the objects that it contains."""
    code = []
    for visit in walk(root):
        if isinstance(visit.value, FunctionType | type):
            code += [visit.value] if is_users(visit.value) else []
        elif not isinstance(visit.value, EnvBase):  # A policy may refer to an env without running the env's code.
            code += _users_bases(type(visit.value))
    return code


def through_code(value: Any) -> Children:
    """Return the children that a walk needs to go through the user's code, as in `walk(root, also=through_code)`.

    A function leads to the variables and the constants that it reads, a class leads to its methods and attributes, and
    any other object but an env leads to its class.
    """
    if isinstance(value, FunctionType | type) and not is_users(value):
        return ()
    if isinstance(value, FunctionType):
        constants = (value.__defaults__, value.__kwdefaults__, _words_in(value.__code__).strings)
        return [(None, constants), *variables_of(value)]
    if isinstance(value, type):
        return _members_of(value)
    return () if isinstance(value, EnvBase) else [(None, base) for base in _users_bases(type(value))]


def walk_into_envs(root: Any) -> Iterator[Visit]:
    """Walk from `root` through the user's code, and also into envs, which a plain walk doesn't enter."""

    def more_children(value: Any) -> Children:
        if isinstance(value, EnvBase):
            classes = [(None, base) for base in _users_bases(type(value))]
            return [*entries(value).items(), *classes]
        return through_code(value)

    return walk(root, also=more_children, skip=_is_spec_or_space)


def _users_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if is_users(base)]


def methods_of(cls: type) -> list[FunctionType]:
    """Return the plain methods that the user has written for `cls`, except `__init__`."""
    members = [member for base in _users_bases(cls) for _, member in _members_of(base)]
    return [member for member in members if type(member) is FunctionType]


def _members_of(cls: type) -> Children:
    """Yield the methods and attributes that `cls` itself defines. `__init__` is left out, since it has already run."""
    for name, member in vars(cls).items():
        is_pythons_own = name.startswith("__") and type(member) is not FunctionType  # Such as `__doc__`.
        if name != "__init__" and not is_pythons_own:
            yield name, member


def variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each variable that `function` reads from its closure or from globals."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents
    for namespace, name in globals_of(function):
        yield name, namespace[name]


def globals_of(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the namespace and the name of each global that `function` reads.

    That includes the globals of the user's other modules, such as `device` in `config.device`.
    """
    words = _words_in(function.__code__)
    for name in sorted(words.globals & function.__globals__.keys()):
        yield function.__globals__, name
        value = function.__globals__[name]
        if type(value) is ModuleType and is_users(value.__name__):
            for attribute in sorted(words.names & vars(value).keys()):
                yield vars(value), attribute


def names_in(function: FunctionType) -> set[str]:
    """Return the names of all the globals and attributes that `function` uses."""
    return _words_in(function.__code__).names


def strings_in(function: FunctionType) -> list[str]:
    """Return the string constants that `function` uses for more than a comparison."""
    return _words_in(function.__code__).strings


def _is_mps_tensor_or_name(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_mps
    return type(value) in (str, torch.device) and is_mps(value)


def _is_spec_or_space(value: Any) -> bool:
    """Tell whether `value` only describes an env. Envs and policies share such objects freely."""
    is_gymnasiums = module_of(type(value)).startswith(("gymnasium.spaces", "gymnasium.envs.registration"))
    return is_gymnasiums or isinstance(value, TensorSpec)


class _Words(NamedTuple):
    """What the bytecode of a function uses, with that of the functions that are nested in it."""

    globals: set[str]
    names: set[str]  # The names of both globals and attributes.
    strings: list[str]


@functools.lru_cache(maxsize=4096)
def _words_in(code: CodeType) -> _Words:
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    words = _Words(loaded, set(code.co_names), _uncompared_strings(code))
    for constant in code.co_consts:
        if type(constant) is CodeType:
            nested = _words_in(constant)
            words.globals.update(nested.globals)
            words.names.update(nested.names)
            words.strings.extend(nested.strings)
    return words


def _uncompared_strings(code: CodeType) -> list[str]:
    """Return the string constants of `code`, except those that are only compared, as in `x.device.type == "mps"`."""
    used = []
    operands = []  # The constants that have been loaded for the next instruction that isn't a load.
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_CONST", "RETURN_CONST"):
            operands.append(step.argval)
        if step.opname.startswith(("LOAD_", "EXTENDED_ARG")):
            continue
        if step.opname not in ("COMPARE_OP", "CONTAINS_OP"):
            used += operands
        operands = []
    return [constant for constant in used if type(constant) is str]
