"""Library code, run once as it is and from then on as only the tensor operations that it made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _upstream
from .._acting import object_graph as graph
from .values import Values

_LAYOUT = frozenset(
    {"__get__", "__len__", "dim", "ndimension", "numel", "size", "stride", "is_floating_point", "is_complex"}
    | {"is_contiguous", "element_size", "is_shared", "type"}
)
"""What can be asked of a tensor without reading its values."""

_SHAPED_BY_VALUES = frozenset({"nonzero", "argwhere", "masked_select", "unique", "repeat_interleave", "bincount"})


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Tensor]
    result: Any
    writes: list[Tensor]
    is_random: bool
    decides: bool  # Python has seen values, and may have chosen its way by them.


class Recorded:
    """`function`, of which the first call is recorded. It updates its last argument, and nothing outside tensors.

    The recording is used only if the call never looked at a value that can differ at the next. It reads the tensors of
    `owner` where they lie, and holds the plain settings of that moment, so it serves for one batch. A `lock`
    that the function takes is held for each replay too.
    """

    def __init__(self, function: Callable[..., Values], owner: Any, lock: Any = None) -> None:
        self._function, self._owner, self._lock = function, owner, lock
        self._current: Callable[..., Values] = self._record

    def __call__(self, *given: Values) -> Values:
        return self._current(*given)

    def _record(self, *given: Values) -> Values:
        # A tensor under two keys would leave it open which of them is read.
        inputs = [{key: v.detach() if type(v) is Tensor else v for key, v in values.items()} for values in given]
        with _Recorder() as recorder:
            result = self._function(*inputs)
        replay = _replay(recorder.calls, inputs, result, self._owner)
        self._current = self._function if replay is None else _holding(self._lock, replay)
        return result


def _holding(lock: Any, replay: Callable[..., Values]) -> Callable[..., Values]:
    def locked(*given: Values) -> Values:
        with lock:
            return replay(*given)

    return replay if lock is None else locked


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._random_state = torch.get_rng_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _LAYOUT and not isinstance(result := func(*args, **kwargs), Tensor):
            return result
        reads = _tensors([args, list(kwargs.values())])
        versions = list(map(_upstream.version, reads))
        result = func(*args, **kwargs)
        writes = [each for each, version in zip(reads, versions, strict=True) if _upstream.version(each) != version]
        before, self._random_state = self._random_state, torch.get_rng_state()
        is_random = not before.equal(self._random_state) or kwargs.get("generator") is not None
        by_mask = name == "__getitem__" and any(each.dtype == torch.bool for each in reads[1:])
        decides = by_mask or name in _SHAPED_BY_VALUES or not (writes or _tensors(result))
        self.calls.append(_Call(func, args, kwargs, reads, result, writes, is_random, decides))
        return result


def _replay(calls: list[_Call], inputs: list[Values], result: Values, owner: Any) -> Callable[..., Values] | None:
    """A function that makes `calls` again, or `None` if that might not be what the code would do."""
    outputs = {key: value for key, value in result.items() if value is not inputs[-1].get(key)}
    if not all(isinstance(value, Tensor) for value in outputs.values()) or _decides_by_data(calls, inputs):
        return None
    source = _Source(owner)
    for index, values in enumerate(inputs):
        source.names |= {id(value): f"given{index}[{source.constant(key)}]" for key, value in values.items()}
    try:
        for call in _needed(calls, list(outputs.values())):
            source.add(call)
        changes = ", ".join(f"{source.constant(key)}: {source.of(value)}" for key, value in outputs.items())
    except LookupError:
        return None
    last = f"given{len(inputs) - 1}"
    source.lines += [f"{last} |= {{{changes}}}"]
    source.lines += [f"{last}.pop({source.constant(key)}, None)" for key in inputs[-1] if key not in result]
    head = f"def replay({', '.join(f'given{index}' for index in range(len(inputs)))}):"
    exec("\n    ".join([head, *source.lines, f"return {last}"]), source.constants)
    return source.constants.pop("replay")


class _Source:
    """The lines of a replay. Every object reaches them by a name of ours, and no text is taken from the user."""

    def __init__(self, owner: Any) -> None:
        self.names: dict[int, str] = {}
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self._held = {id(node) for level, _ in graph.levels(owner) for node in level if isinstance(node, Tensor)}

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def of(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if id(value) not in self.names and id(value) not in self._held:
                raise LookupError("A tensor has come from a call that wasn't seen.")
            return self.names.get(id(value)) or self.constant(value)
        if not _tensors(value):
            return self.constant(value)
        members = "".join(f"{self.of(each)}, " for each in value)
        return f"[{members}]" if isinstance(value, list) else f"({members})"

    def add(self, call: _Call) -> None:
        results = _tensors(call.result)
        same = [next((read for read in call.reads if _is_alias(each, read)), None) for each in results]
        if not (call.writes or call.is_random) and all(each is not None for each in same):
            self.names |= {id(each): self.of(read) for each, read in zip(results, same, strict=True)}
            return
        arguments = [*map(self.of, call.args), *(f"{name}={self.of(value)}" for name, value in call.kwargs.items())]
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {self.constant(call.function)}({', '.join(arguments)})")
        if isinstance(call.result, Tensor):
            self.names[id(call.result)] = name
        elif results:
            self.names |= {id(each): f"{name}[{index}]" for index, each in enumerate(call.result)}


def _decides_by_data(calls: list[_Call], inputs: list[Values]) -> bool:
    changing = [*_tensors([list(values.values()) for values in inputs]), *(t for call in calls for t in call.writes)]
    varying = set(map(_memory, changing))
    for call in calls:
        if call.is_random or not varying.isdisjoint(map(_memory, call.reads)):
            if call.decides:
                return True
            varying.update(map(_memory, _tensors(call.result)))
    return False


def _needed(calls: list[_Call], outputs: list[Tensor]) -> list[_Call]:
    """Those of `calls` that lead to `outputs`, change a tensor or draw a random number."""
    wanted, needed = set(map(id, outputs)), []
    for call in reversed(calls):
        if call.writes or call.is_random or not wanted.isdisjoint(map(id, _tensors(call.result))):
            wanted.update(map(id, call.reads))
            needed.append(call)
    return needed[::-1]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for each in value for tensor in _tensors(each)] if isinstance(value, list | tuple) else []


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_alias(new: Tensor, old: Tensor) -> bool:
    layouts = [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in (new, old)]
    return layouts[0] == layouts[1]
