"""`compile_replay`: from a recorded list of PyTorch calls to a *replay*, a generated function that repeats the calls.

The recorded code belongs to a transform or a module, its *owner*, and ran on *leaves*: flat dicts of tensors. The
replay takes *values*, which are such dicts with NumPy arrays wherever NumPy has the dtype. It uses NumPy where that
gives the same bits, since NumPy is quicker on small data. The replay of `data["y"] = torch.tanh(data["x"] * 2)` is:

    def replay(arg0):
        v0 = c2(arg0[c0], c1)  # c0 is "x", c1 is 2, and c2 is np.multiply.
        v1 = from_numpy(v0)
        v2 = c3(v1)  # c3 is torch.tanh.
        v3 = v2.numpy()
        arg0 |= {c4: v3}  # c4 is "y".
        return arg0
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor

from ..._transfer.tensors import NUMPY_DTYPES, fits_numpy
from .values import Leaves, Values, with_errstate

_EXACT_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)

# An elementwise call whose result exceeds either limit, such as an image, is left to PyTorch.
_MAX_NUMPY_ELEMENTS = 4096
_MAX_NUMPY_DIMS = 2

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "__rsub__": lambda array, number: number - array,
    "__or__": np.bitwise_or,
    "__and__": np.bitwise_and,
    "__invert__": np.invert,
    "clone": np.copy,
    "where": np.where,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "clamp": lambda array, low, high: np.minimum(np.maximum(array, low), high),
}
"""Equivalents that are exact, or rounded as IEEE 754 prescribes. Sums and `tanh` would round differently."""


class Call(NamedTuple):
    """One recorded call of a PyTorch function or method."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    reads: list[Tensor]  # All tensors among the arguments.
    writes: list[Tensor]  # The arguments that the call changed in place.
    is_random: bool
    reveals_data: bool  # Whether Python code could branch on a tensor's elements afterwards, as after `item()`.


def compile_replay(
    calls: list[Call], inputs: list[Leaves], outputs: Leaves, removed_keys: list[NestedKey], owned_ids: set[int]
) -> Callable[..., Values] | None:
    """Generate a replay that makes `calls`, and then updates and returns its last argument.

    Return `None` if a call reads a tensor of unknown origin: not an input, an earlier result or one of the owner's.

    Args:
        calls: The calls to repeat.
        inputs: The arguments that the recorded code was given. The replay has a parameter for each.
        outputs: The entries that the recorded code set in its last argument.
        removed_keys: The keys that the recorded code deleted from its last argument.
        owned_ids: The ids of the owner's tensors, such as its weights.
    """
    writer = _Writer(owned_ids)
    parameters = [f"arg{index}" for index in range(len(inputs))]
    for parameter, leaves in zip(parameters, inputs, strict=True):
        writer.add_parameter(parameter, leaves)
    try:
        for call in calls:
            writer.add_call(call)
        items = [f"{writer.constant(key)}: {writer.as_array(leaf)}" for key, leaf in outputs.items()]
    except LookupError:  # The writer has no expression for a tensor of unknown origin.
        return None
    updated = parameters[-1]
    lines = [f"def replay({', '.join(parameters)}):", *writer.lines]
    lines.append(updated + " |= {" + ", ".join(items) + "}")
    lines += [f"{updated}.pop({writer.constant(key)}, None)" for key in removed_keys]
    lines.append(f"return {updated}")
    namespace: dict[str, Any] = writer.constants | {"asarray": np.asarray, "from_numpy": torch.from_numpy}
    exec(_compile("\n    ".join(lines)), namespace)
    return with_errstate(namespace.pop("replay"), all="ignore")  # PyTorch doesn't warn of a division by 0 either.


@functools.lru_cache(maxsize=256)
def _compile(text: str) -> CodeType:
    return compile(text, "<replay>", "exec")


class _Writer:
    """Writes the body of a replay. Keys and other objects enter as named constants, so no user's text becomes code."""

    def __init__(self, owned_ids: set[int]) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._owned_ids = owned_ids
        # By the id of a recorded tensor, the expression that gives its data in the replay: as a tensor, as an array,
        # or both. A line that converts between the two is written when it is first needed.
        self._tensors: dict[int, str] = {}
        self._arrays: dict[int, str] = {}
        self._originals: dict[int, Tensor] = {}  # By the id of an alias, such as `x.detach()`, the tensor `x`.

    def add_parameter(self, parameter: str, leaves: Leaves) -> None:
        """Note that the replay finds each of the recorded `leaves` under its key in `parameter`."""
        for key, leaf in leaves.items():
            expressions = self._arrays if fits_numpy(leaf) else self._tensors
            expressions[id(leaf)] = f"{parameter}[{self.constant(key)}]"

    def add_call(self, call: Call) -> None:
        """Write the cheapest lines that do what `call` did."""
        if self._skip_if_alias(call):
            return
        # Calls on the owner's tensors stay in PyTorch, since the replay would have to convert those at every step.
        if _is_chunk_of_last_dim(call) and not self._is_owned(call.reads[0]):
            self._add_slices(call)
            return
        equivalent = _numpy_equivalent(call)
        if equivalent is None or any(self._is_owned(tensor) for tensor in call.reads):
            self._add_pytorch_call(call)
        else:
            self._add_numpy_call(equivalent, call.result)

    def _skip_if_alias(self, call: Call) -> bool:
        """If `call` only returned aliases of its arguments, note those aliases and return `True`. It needs no line."""
        if call.writes or call.is_random:
            return False
        originals = {}
        for result in tensors_in(call.result):
            argument = next((tensor for tensor in call.reads if _is_alias(result, tensor)), None)
            if argument is None:
                return False
            originals[id(result)] = self._original(argument)
        self._originals |= originals
        return True

    def _add_slices(self, chunk_call: Call) -> None:
        array = self.as_array(chunk_call.reads[0])
        chunks = chunk_call.result
        size = chunks[0].shape[-1]
        for index, chunk in enumerate(chunks):
            self._arrays[id(chunk)] = self._assign(f"{array}[..., {index * size}:{(index + 1) * size}]")

    def _add_numpy_call(self, call: _NumpyCall, result: Tensor) -> None:
        operands = [self.as_array(arg) if isinstance(arg, Tensor) else self.constant(arg) for arg in call.args]
        expression = f"{self.constant(call.function)}({', '.join(operands)})"
        if not result.ndim:
            expression = f"asarray({expression})"  # NumPy gives a scalar where PyTorch gives a 0-d tensor.
        self._arrays[id(result)] = self._assign(expression)

    def _add_pytorch_call(self, call: Call) -> None:
        arguments = [self._as_pytorch_argument(arg) for arg in call.args]
        arguments += [f"{name}={self._as_pytorch_argument(arg)}" for name, arg in call.kwargs.items()]
        variable = self._assign(f"{self.constant(call.function)}({', '.join(arguments)})")
        for tensor in call.writes:  # A call such as `unsqueeze_` changes the shape, which an earlier array would miss.
            self._arrays.pop(id(self._original(tensor)), None)
        if isinstance(call.result, Tensor):
            self._tensors[id(self._original(call.result))] = variable
        elif tensors_in(call.result):
            self._tensors |= {id(item): f"{variable}[{index}]" for index, item in enumerate(call.result)}

    def constant(self, value: Any) -> str:
        """Return a new global name under which the replay finds `value`."""
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def as_array(self, tensor: Tensor) -> str:
        """Return an expression for the recorded `tensor` as an array, or as a tensor if NumPy lacks its dtype."""
        if not fits_numpy(tensor):
            return self._as_tensor(tensor)
        original_id = id(self._original(tensor))
        if original_id not in self._arrays:
            conversion = ".detach().numpy()" if tensor.requires_grad else ".numpy()"
            self._arrays[original_id] = self._assign(self._as_tensor(tensor) + conversion)
        return self._arrays[original_id]

    def _as_tensor(self, tensor: Tensor) -> str:
        """Return an expression for the recorded `tensor` as a tensor. Raise `KeyError` if its origin is unknown."""
        original = self._original(tensor)
        if id(original) not in self._tensors:
            if self._is_owned(original):
                self._tensors[id(original)] = self.constant(original)
            else:
                self._tensors[id(original)] = self._assign(f"from_numpy({self._arrays[id(original)]})")
        return self._tensors[id(original)]

    def _as_pytorch_argument(self, argument: Any) -> str:
        """Return an expression for a tensor, for a list or tuple that contains tensors, or for a constant."""
        if isinstance(argument, Tensor):
            return self._as_tensor(argument)
        if not tensors_in(argument):
            return self.constant(argument)
        items = "".join(f"{self._as_pytorch_argument(item)}, " for item in argument)
        return f"[{items}]" if isinstance(argument, list) else f"({items})"

    def _original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)

    def _is_owned(self, tensor: Tensor) -> bool:
        return id(self._original(tensor)) in self._owned_ids

    def _assign(self, expression: str) -> str:
        """Write a line that assigns `expression` to a new variable, and return the variable's name."""
        variable = f"v{len(self.lines)}"
        self.lines.append(f"{variable} = {expression}")
        return variable


class _NumpyCall(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]  # Recorded tensors and constants.


def _numpy_equivalent(call: Call) -> _NumpyCall | None:
    """Return a NumPy call that gives the same bits as `call`, or `None` if `call` should stay in PyTorch."""
    name = getattr(call.function, "__name__", "")
    args, result = call.args, call.result
    if not (fits_numpy(result) and result.dtype in _EXACT_DTYPES and result.is_contiguous()):
        return None
    if name in ("zeros", "zeros_like") and not call.writes:
        return _NumpyCall(np.zeros, [tuple(result.shape), NUMPY_DTYPES[result.dtype]])
    if name == "sum" and result.numel() == args[0].numel() and _has_dtype(args[0], result.dtype):
        # A sum over dimensions of size 1 adds nothing up, and only reshapes.
        return _NumpyCall(lambda array, shape: array.reshape(shape).copy(), [args[0], tuple(result.shape)])
    if name == "pow" and type(args[-1]) is int and args[-1] == 2:
        name, args = "mul", (args[0], args[0])

    if name not in _ELEMENTWISE or call.kwargs or result.numel() > _MAX_NUMPY_ELEMENTS or result.ndim > _MAX_NUMPY_DIMS:
        return None
    if name.startswith("clamp") and not _are_nonzero_bounds(args[1:], count=2 if name == "clamp" else 1):
        return None
    if name == "where" and not (call.function is torch.where and len(args) == 3):
        return None  # The method `Tensor.where` takes its arguments in another order than `np.where`.
    # The libraries promote dtypes differently, so all operands, apart from a condition, get the result's dtype.
    operands = args[1:] if name == "where" else args
    if not all(_has_dtype(operand, result.dtype) or type(operand) in (bool, int, float) for operand in operands):
        return None
    typed_args = [arg if isinstance(arg, Tensor) else torch.tensor(arg, dtype=result.dtype).numpy() for arg in args]
    return _NumpyCall(_ELEMENTWISE[name], typed_args)


def _has_dtype(operand: Any, dtype: torch.dtype) -> bool:
    return fits_numpy(operand) and operand.dtype == dtype


def _are_nonzero_bounds(bounds: tuple[Any, ...], count: int) -> bool:
    """Whether `bounds` are `count` Python numbers other than 0. The libraries may order 0.0 and -0.0 differently."""
    return len(bounds) == count and all(type(bound) in (int, float) and bound != 0 for bound in bounds)


def _is_chunk_of_last_dim(call: Call) -> bool:
    """Whether `call` has the form `x.chunk(n, -1)`, which NumPy can do by slicing."""
    return call.function is Tensor.chunk and call.args[2:] == (-1,) and fits_numpy(call.args[0])


def _is_alias(new: Tensor, old: Tensor) -> bool:
    """Whether both tensors are the same view of the same memory."""
    if new.data_ptr() != old.data_ptr():
        return False
    return (new.shape, new.stride(), new.dtype) == (old.shape, old.stride(), old.dtype)


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in `value`, which may be a tensor or nested lists and tuples. Anything else contains none."""
    if isinstance(value, Tensor):
        return [value]
    tensors = []
    if isinstance(value, (list, tuple)):
        for item in value:
            if isinstance(item, (Tensor, list, tuple)):  # This spares a call for each number in a long list.
                tensors += tensors_in(item)
    return tensors
