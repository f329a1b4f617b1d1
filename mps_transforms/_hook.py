"""One patched method of another library."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Hook(NamedTuple):
    """`owner.name` calls `handler` with the stock function and then its own arguments."""

    owner: Any
    name: str
    handler: Callable[..., Any]

    def apply(self) -> Callable[[], None]:
        """Patch the method, and return what puts it back."""
        original, stock = vars(self.owner).get(self.name), getattr(self.owner, self.name)

        @functools.wraps(stock)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return self.handler(stock, *args, **kwargs)

        setattr(self.owner, self.name, staticmethod(hooked) if isinstance(original, staticmethod) else hooked)
        if original is None:  # It is inherited.
            return functools.partial(delattr, self.owner, self.name)
        return functools.partial(setattr, self.owner, self.name, original)


def overriding(root: type, name: str) -> list[type]:
    """Those of `root` and its subclasses in TorchRL that define `name` themselves."""
    found: list[Any] = [root]
    for cls in found:
        subclasses: list[type] = type.__subclasses__(cls)
        found += [each for each in subclasses if each not in found]
    return [cls for cls in found if name in vars(cls) and cls.__module__.startswith("torchrl.")]
