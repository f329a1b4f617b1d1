"""Telling the user's code from that of the libraries which this one knows, and noticing when it runs."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType
from typing import Any

import numpy as np
import torch

# Giving one of the user's objects another class, which is still its own by name and by `isinstance`.


_made: dict[tuple[type, ...], type] = {}


def subclass_with(cls: type, before: type, *after: type) -> Any:
    """A subclass of `cls` whose methods `before` overrides, and whose calls to `super()` reach `after`."""
    bases = [before, *([] if any(issubclass(each, cls) for each in after) else [cls]), *after]
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "stock_class": cls}
    if (key := (cls, before, *after)) not in _made:
        _made[key] = type(cls.__name__, tuple(bases), names)
    return _made[key]


_LIBRARIES = sys.stdlib_module_names - {"unittest"} | {
    *("gymnasium", "mps_transforms", "numpy", "pyvers", "tensordict", "torch", "torchrl", "typing_extensions")
}
_verdicts: dict[Any, tuple[list[Any], bool]] = {}


def is_users(code: Any) -> bool:
    """Whether a class, a module's name or a callable is no part of the libraries. A decorator hides nothing."""
    code = getattr(code, "__func__", code)
    if type(code) is FunctionType:
        inner = getattr(code, "__wrapped__", None)
        return is_users(code.__globals__.get("__name__", "")) or (inner is not None and is_users(inner))
    code = code.__objclass__ if type(code) is MethodDescriptorType else code
    name = code if isinstance(code, str) else module_of(code)
    return name.partition(".")[0] not in _LIBRARIES and not name.startswith("namedtuple_")


def module_of(code: Any) -> str:
    """The name of its module. A type that SWIG has made, as Box2D's are, has none."""
    return getattr(code, "__module__", None) or ""


def is_stock_class(cls: type) -> bool:
    """Whether `cls` is a library's, and none of its methods has been patched."""
    return not is_users(cls) and not any(map(_is_patched, cls.__mro__[:-1]))


def is_stock(thing: object) -> bool:
    """Whether `thing` is of a stock class, and has nothing of the user's in the place of a method."""
    return is_stock_class(type(thing)) and not replaced_methods(thing)


def is_stock_pytorch() -> bool:
    """Whether PyTorch's functions in Python are its own. Under a `TorchFunctionMode` a patch of one runs twice."""
    return not any(map(_is_patched, (torch.Tensor, torch.functional, torch.nn.functional)))


def replaced_methods(thing: object) -> list[str]:
    """The names of the methods that the user has replaced on `thing` itself."""
    cls = type(thing)
    names = [name for name, value in vars(thing).items() if callable(value) and callable(getattr(cls, name, None))]
    return [name for name in names if not _is_bound_to(own := vars(thing)[name], thing) or is_users(own)]


def _is_bound_to(method: Any, thing: object) -> bool:
    """An env and its face have one table of attributes."""
    return getattr(getattr(method, "__self__", None), "__dict__", None) is vars(thing)


@contextlib.contextmanager
def watching_calls(note: Callable[[FrameType], None]) -> Iterator[None]:
    """Within the block, give `note` the frame of each Python function that this thread calls."""

    def observe(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            note(frame)

    # A tracer hears of calls alone, so it is quicker. One that is there already, such as a debugger's, would warn
    # if it were replaced, and a profiler can't be put back. It is rare to have both.
    earlier: Any = sys.gettrace()
    earlier, install = (None, sys.setprofile) if earlier and sys.getprofile() is None else (earlier, sys.settrace)
    try:
        install(observe)
        yield
    finally:
        install(earlier)


def _is_patched(owner: Any) -> bool:
    members, (known, verdict) = list(vars(owner).values()), _verdicts.get(owner, ([], False))
    if len(members) != len(known) or not all(map(operator.is_, members, known)):
        is_patch = _is_users_member if owner is torch.Tensor or not isinstance(owner, type) else _is_a_patch
        _verdicts[owner] = members, (verdict := any(map(is_patch, members)))
    return verdict


def _is_a_patch(member: Any) -> bool:
    """No library's class has such a method as `np.sign` or a `partial`."""
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if isinstance(member, functools.partial | functools.partialmethod | np.ufunc | BuiltinFunctionType):
        return getattr(member, "__name__", "") != "__new__"
    return _is_users_member(member)


def _is_users_member(member: Any) -> bool:
    code = member if type(member) is FunctionType else type(member)
    return callable(member) and not isinstance(member, type) and is_users(code)
