"""Patching a method or a function of another library, in a way that can be undone.

`install()` and `watch_transfers()` describe their patches as `Hook`s. *Stock* means as it was before the patch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Hook(NamedTuple):
    """A patch that turns the call `owner.name(*args)` into `handler(stock_function, *args)`.

    `owner` is a class or a module. For a method, `args` starts with `self`.
    """

    owner: Any
    name: str
    handler: Callable[..., Any]

    def apply(self) -> Callable[[], None]:
        """Install the patch, and return a function that removes it."""
        stock = getattr(self.owner, self.name)
        # Unlike `stock`, this keeps a `staticmethod` wrapper, and is `None` if `owner` only inherits the method.
        own_attribute = vars(self.owner).get(self.name)

        @functools.wraps(stock)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return self.handler(stock, *args, **kwargs)

        setattr(self.owner, self.name, staticmethod(hooked) if isinstance(own_attribute, staticmethod) else hooked)
        if own_attribute is None:
            return functools.partial(delattr, self.owner, self.name)
        return functools.partial(setattr, self.owner, self.name, own_attribute)


def classes_defining(root: type, name: str) -> list[type]:
    """List TorchRL's classes, among `root` and all its subclasses, that define the method `name` themselves.

    Each of these classes needs its own hook, since its method may never call the method of `root`.
    """
    classes: list[Any] = [root]
    for cls in classes:  # A breadth-first search: the loop also visits the classes that it appends.
        subclasses: list[type] = type.__subclasses__(cls)  # `cls.__subclasses__()` fails if `cls` is a metaclass.
        classes += [subclass for subclass in subclasses if subclass not in classes]
    return [cls for cls in classes if name in vars(cls) and cls.__module__.startswith("torchrl.")]
