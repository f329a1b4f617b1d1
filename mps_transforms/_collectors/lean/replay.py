"""From recorded calls to a Python function that makes them again: in NumPy where that gives the same bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor

from ..._transfer.tensors import NUMPY_DTYPES, fits_numpy
from .values import Leaves, Values, with_errstate

_EXACT_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
_SMALL = 4096

_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"__or__": np.bitwise_or, "__and__": np.bitwise_and, "__invert__": np.invert, "clone": np.copy},
    **{"__rsub__": lambda tensor, number: number - tensor, "where": np.where},
    **{"clamp_min": np.maximum, "clamp_max": np.minimum, "clamp": lambda x, a, b: np.minimum(np.maximum(x, a), b)},
}
"""Each is exact, or rounded as IEEE 754 prescribes. Sums and transcendental functions differ between the libraries."""


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Tensor]
    result: Any
    writes: list[Tensor]
    is_random: bool
    decides: bool  # Python has seen values, and may have chosen its way by them.


def compiled(
    calls: list[Call], inputs: list[Leaves], outputs: Leaves, removed: list[NestedKey], held: set[int]
) -> Callable[..., Values] | None:
    """A function of values like `inputs` that updates the last, or `None` if it reads a tensor that isn't `held`."""
    source, parameters = _Source(held), [f"given{index}" for index in range(len(inputs))]
    for parameter, leaves in zip(parameters, inputs, strict=True):
        for key, leaf in leaves.items():
            (source.arrays if fits_numpy(leaf) else source.tensors)[id(leaf)] = f"{parameter}[{source.constant(key)}]"
    try:
        for call in calls:
            source.add(call)
        changes = ", ".join(f"{source.constant(key)}: {source.value(leaf)}" for key, leaf in outputs.items())
    except LookupError:
        return None
    last = parameters[-1]
    lines = [*source.lines, f"{last} |= {{{changes}}}", *(f"{last}.pop({source.constant(k)}, None)" for k in removed)]
    names: dict[str, Any] = source.constants | {"asarray": np.asarray, "from_numpy": torch.from_numpy}
    exec(_code("\n    ".join([f"def replay({', '.join(parameters)}):", *lines, f"return {last}"])), names)
    return with_errstate(names.pop("replay"), all="ignore")  # As quiet as PyTorch.


@functools.lru_cache(maxsize=256)
def _code(text: str) -> Any:
    return compile(text, "<replay>", "exec")


class _Source:
    """The lines of a replay. Every object reaches them by a name of ours, and no text is taken from the user."""

    def __init__(self, held: set[int]) -> None:
        self.tensors: dict[int, str] = {}  # By the id of a recorded tensor, its name in the replay.
        self.arrays: dict[int, str] = {}
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self._same: dict[int, Tensor] = {}
        self._held = held

    def add(self, call: Call) -> None:
        results = tensors_in(call.result)
        same = [next((read for read in call.reads if _is_alias(each, read)), None) for each in results]
        if not (call.writes or call.is_random) and all(each is not None for each in same):
            self._same |= {id(each): self._first(read) for each, read in zip(results, same, strict=True)}
        elif _is_a_last_chunk(call) and id(self._first(call.reads[0])) not in self._held:
            whole, size = self.value(call.reads[0]), results[0].shape[-1]
            for index, each in enumerate(results):
                self.arrays[id(each)] = self._assign(f"{whole}[..., {index * size}:{(index + 1) * size}]")
        elif (twin := _in_numpy(call)) and self._held.isdisjoint(id(self._first(each)) for each in call.reads):
            function, operands = twin
            names = [self.value(each) if isinstance(each, Tensor) else self.constant(each) for each in operands]
            line = f"{self.constant(function)}({', '.join(names)})"
            self.arrays[id(call.result)] = self._assign(line if call.result.ndim else f"asarray({line})")
        else:
            arguments = [*map(self._leaf, call.args), *(f"{k}={self._leaf(v)}" for k, v in call.kwargs.items())]
            name = self._assign(f"{self.constant(call.function)}({', '.join(arguments)})")
            for written in call.writes:  # It may have a new shape.
                self.arrays.pop(id(self._first(written)), None)
            if isinstance(call.result, Tensor):
                self.tensors[id(self._first(call.result))] = name
            elif results:
                self.tensors |= {id(each): f"{name}[{index}]" for index, each in enumerate(call.result)}

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def value(self, tensor: Tensor) -> str:
        """The name of `tensor` as an array, if it can be one."""
        if not fits_numpy(tensor):
            return self._leaf(tensor)
        if (key := id(self._first(tensor))) not in self.arrays:
            self.arrays[key] = self._assign(f"{self._leaf(tensor)}{'.detach()' * tensor.requires_grad}.numpy()")
        return self.arrays[key]

    def _leaf(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if (key := id(value := self._first(value))) not in self.tensors:
                name = self.constant(value) if key in self._held else self._assign(f"from_numpy({self.arrays[key]})")
                self.tensors[key] = name
            return self.tensors[key]
        if not tensors_in(value):
            return self.constant(value)
        members = "".join(f"{self._leaf(each)}, " for each in value)
        return f"[{members}]" if isinstance(value, list) else f"({members})"

    def _first(self, tensor: Any) -> Tensor:
        return self._same.get(id(tensor), tensor)

    def _assign(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name


def _in_numpy(call: Call) -> tuple[Callable[..., Any], list[Any]] | None:
    """NumPy's function for `call` and its operands, if it is small and converts no dtype."""
    name, result, args = getattr(call.function, "__name__", ""), call.result, call.args
    if not (fits_numpy(result) and result.dtype in _EXACT_DTYPES and result.is_contiguous()):
        return None
    dtype = NUMPY_DTYPES[result.dtype]
    if name in ("zeros", "zeros_like") and not call.writes:
        return np.zeros, [tuple(result.shape), dtype]
    if name == "pow" and type(args[-1]) is int and args[-1] == 2:
        name, args = "mul", (args[0], args[0])
    if name == "sum" and result.numel() == args[0].numel() and result.dtype == args[0].dtype and fits_numpy(args[0]):
        return lambda array, shape: array.reshape(shape).copy(), [args[0], tuple(result.shape)]
    if name.startswith("clamp") and not (
        len(args) == (3 if name == "clamp" else 2) and all(map(_is_a_bound, args[1:]))
    ):
        return None
    if name not in _IN_NUMPY or call.kwargs or result.numel() > _SMALL or result.ndim > 2:
        return None
    if name == "where" and not (call.function is torch.where and len(args) == 3):  # The method has another order.
        return None
    alike = args[1:] if name == "where" else args
    if not all(each.dtype == result.dtype if fits_numpy(each) else type(each) in (bool, int, float) for each in alike):
        return None
    numbers = [each if isinstance(each, Tensor) else torch.tensor(each, dtype=result.dtype).numpy() for each in args]
    return _IN_NUMPY[name], numbers


def _is_a_last_chunk(call: Call) -> bool:
    """Whether `call` cuts the last dimension into views."""
    return call.function is Tensor.chunk and call.args[2:] == (-1,) and fits_numpy(call.args[0])


def _is_a_bound(value: Any) -> bool:
    """The libraries may differ on which of two zeros is the larger."""
    return type(value) in (int, float) and value != 0


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    members = value if isinstance(value, (list, tuple)) else ()
    return [tensor for each in members if isinstance(each, (Tensor, list, tuple)) for tensor in tensors_in(each)]


def _is_alias(new: Tensor, old: Tensor) -> bool:
    is_at = new.data_ptr() == old.data_ptr()
    return is_at and (new.shape, new.stride(), new.dtype) == (old.shape, old.stride(), old.dtype)
