"""Telling the user's code from the code of the libraries that this package knows.

The package may skip, record or replace library code to gain speed, but it must always run the user's code. So it has
to know which is which. *The libraries* are the standard library and the packages in `_LIBRARIES`; all other code counts
as *the user's*, third-party packages too. A class or object is *stock* if it is a library's and nobody has patched it.
"""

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

# `pyvers` is a dependency of TorchRL, whose decorator wraps some of TorchRL's methods.
_PACKAGES = {"gymnasium", "mps_transforms", "numpy", "pyvers", "tensordict", "torch", "torchrl", "typing_extensions"}
# `unittest` is left out, since a mock is a patch by the user.
_LIBRARIES = _PACKAGES | (sys.stdlib_module_names - {"unittest"})


def is_users(code: Any) -> bool:
    """Whether `code`, which is a class, a callable or a module's name, comes from outside the libraries.

    A decorated function is the user's if either the decorator or the function inside it is.
    """
    code = getattr(code, "__func__", code)  # The function of a bound method.
    if type(code) is FunctionType:
        # `functools.wraps` overwrites a function's `__module__`, whereas its globals show where it was written.
        if is_users(code.__globals__.get("__name__", "")):
            return True
        wrapped = getattr(code, "__wrapped__", None)
        return wrapped is not None and is_users(wrapped)
    if type(code) is MethodDescriptorType:  # A method written in C names its class, but no module.
        code = code.__objclass__
    module = code if isinstance(code, str) else module_of(code)
    package, _, _ = module.partition(".")
    # `collections.namedtuple` generates each class's `__new__` in a made-up module, "namedtuple_<class name>".
    return package not in _LIBRARIES and not module.startswith("namedtuple_")


def module_of(code: Any) -> str:
    """Return the name of the module that defines `code`, or `""` if it has none, like Box2D's types made by SWIG."""
    return getattr(code, "__module__", None) or ""


def is_stock(thing: object) -> bool:
    """Whether the class of `thing` is stock, and the user has replaced no method on the object itself."""
    return is_stock_class(type(thing)) and not replaced_methods(thing)


def is_stock_class(cls: type) -> bool:
    """Whether `cls` is a library's, and no method has been patched in it or in its bases."""
    classes = cls.__mro__[:-1]  # All but `object`, which can't be patched.
    return not is_users(cls) and not any(map(_is_patched, classes))


def is_stock_pytorch() -> bool:
    """Whether nobody has patched `Tensor`, `torch.functional` or `torch.nn.functional`.

    Code that records operations with a `TorchFunctionMode` must ask first. A patch calls PyTorch's own function, which
    looks up its own name to tell the mode what to call. That lookup finds the patch, so the patch would run twice.
    """
    return not any(map(_is_patched, (torch.Tensor, torch.functional, torch.nn.functional)))


def replaced_methods(thing: object) -> list[str]:
    """List the methods that the user has replaced on the object itself, as in `env.step = my_step`."""
    cls = type(thing)
    replaced = []
    for name, value in vars(thing).items():
        if not (callable(value) and callable(getattr(cls, name, None))):
            continue
        # A library may store one of the object's own bound methods on the object. That is no replacement.
        if not _is_bound_to(value, thing) or is_users(value):
            replaced.append(name)
    return replaced


def _is_bound_to(method: Any, thing: object) -> bool:
    """Whether `method` is bound to `thing`, or to an object with the same `__dict__`.

    Under `install()`, an env and the proxy that stands for it on the device share one `__dict__`.
    """
    owner = getattr(method, "__self__", None)
    return getattr(owner, "__dict__", None) is vars(thing)


# For each class or module: the values of its attributes when it was last examined, and whether any was a patch.
_patch_cache: dict[Any, tuple[list[Any], bool]] = {}


def _is_patched(owner: Any) -> bool:
    """Whether any attribute of a library's class or module is a patch. This is cached until an attribute changes."""
    values = list(vars(owner).values())
    cached_values, is_patched = _patch_cache.get(owner, ([], False))
    # This compares thousands of attributes for each batch. `map` keeps the loop in C.
    if len(values) == len(cached_values) and all(map(operator.is_, values, cached_values)):
        return is_patched
    if owner is torch.Tensor or not isinstance(owner, type):
        # In an ordinary class, a built-in function such as `np.sign` must be a patch. `Tensor` and Python modules have
        # built-in functions of their own, so there only the user's callables count as patches.
        is_patched = any(map(_is_users_callable, values))
    else:
        is_patched = any(map(_is_patched_method, values))
    _patch_cache[owner] = (values, is_patched)
    return is_patched


def _is_patched_method(attribute: Any) -> bool:
    """Whether `attribute`, from the `__dict__` of a library's class, was put there by the user."""
    # Unwrap a property, a `staticmethod` or a `classmethod`.
    function = attribute.fget if isinstance(attribute, property) else getattr(attribute, "__func__", attribute)
    # A patch needn't contain the user's code: it may be `np.sign` or a `partial`. The libraries' classes have no
    # methods of these types themselves, apart from the built-in `__new__`.
    if isinstance(function, functools.partial | functools.partialmethod | np.ufunc | BuiltinFunctionType):
        return getattr(function, "__name__", "") != "__new__"
    return _is_users_callable(function)


def _is_users_callable(value: Any) -> bool:
    """Whether `value` is a function of the user's, or a callable instance of a class of the user's."""
    if not callable(value) or isinstance(value, type):
        return False
    return is_users(value if type(value) is FunctionType else type(value))


@contextlib.contextmanager
def watching_calls(note: Callable[[FrameType], None]) -> Iterator[None]:
    """Within the block, call `note` with the frame of each Python function that this thread enters."""

    def observe(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            note(frame)

    # A trace function is quicker than a profile function, which is also called for returns and for C functions.
    # But a debugger or a coverage tool warns if its trace function is replaced, so then the profile function is used.
    # If a profiler runs too, the trace function is replaced after all, since a replaced profiler can't be restored.
    install: Callable[[Any], None]
    previous: Any = sys.gettrace()
    if previous and sys.getprofile() is None:
        install = sys.setprofile
        previous = None
    else:
        install = sys.settrace
    try:
        install(observe)
        yield
    finally:
        install(previous)


_subclasses: dict[tuple[type, ...], type] = {}


def subclass_with(cls: type, before: type, *after: type) -> Any:
    """Return a cached subclass of `cls` with mixins, to be assigned to the `__class__` of one of the user's objects.

    The subclass has the name and module of `cls`, so the object looks unchanged. Its `stock_class` attribute is `cls`.

    Args:
        cls: The object's present class.
        before: A mixin whose methods override the methods of `cls`.
        after: Mixins that derive from a base of `cls`, and so intercept the `super()` calls from `cls` to that base.
    """
    key = (cls, before, *after)
    if key not in _subclasses:
        # If a mixin derives from `cls` itself, listing `cls` ahead of that mixin would give an impossible MRO.
        mixin_has_cls = any(issubclass(mixin, cls) for mixin in after)
        bases = (before, *after) if mixin_has_cls else (before, cls, *after)
        attributes = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "stock_class": cls}
        _subclasses[key] = type(cls.__name__, bases, attributes)
    return _subclasses[key]
