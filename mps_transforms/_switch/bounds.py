"""Building a `TanhNormal` on `mps` with no wait. It checks its bounds each time, so they answer from the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _upstream
from .._transfer.devices import CPU
from .._transfer.tensors import move

_ARGUMENTS = ("loc", "scale", "upscale", "low", "high", "event_dims", "tanh_loc", "safe_tanh")
_seen = WeakTensorKeyDictionary()  # For a bound on the device: its version when it came down, and its values.


class _Bound(Tensor):
    """A bound on the device, whose comparisons are those of `known`, on the CPU."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.
    plain: Tensor
    known: Tensor
    is_the_users: bool

    def __gt__(self, other: Any) -> Tensor:
        return self.known > other.known

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        """Whether to stretch. Stretching to ±1 changes nothing, and a write through `.data` would leave no trace."""
        return torch.tensor(True) if self.is_the_users else self.known != other


def build_without_waiting(stock: Callable[..., None], distribution: Any, *args: Any, **kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not getattr(args[0] if args else kwargs.get("loc"), "is_mps", False):
        return stock(distribution, *args, **kwargs)
    options: dict[str, Any] = {"low": -1.0, "high": 1.0, **dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}
    if not (_is_plain(options["low"]) and _is_plain(options["high"])):
        return stock(distribution, *args, **kwargs)
    low, high = (_bound(options[name], options["loc"].device) for name in ("low", "high"))
    stock(distribution, **options | {"low": low, "high": high})
    distribution.low, distribution.high = low.plain, high.plain


def _is_plain(bound: Any) -> bool:
    return isinstance(bound, int | float) or (type(bound) is Tensor and _upstream.version(bound) is not None)


def _bound(value: Any, device: torch.device) -> _Bound:
    if is_the_users := getattr(value, "is_mps", False):
        if _seen.get(value, [None])[0] != (version := _upstream.version(value)):
            _seen[value] = version, move([value.detach()], CPU)[0]
        plain, known = value, _seen[value][1]
    else:
        known = torch.as_tensor(value, device=CPU)
        plain = move([known], device)[0]
    bound = plain.as_subclass(_Bound)
    bound.plain, bound.known, bound.is_the_users = plain, known, is_the_users
    return bound
