"""Library code, run once as it is and from then on as only the tensor operations that it made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _upstream
from .replay import Call, compiled, tensors_in
from .values import Leaves, Values, on_values, to_leaves, to_values

_LAYOUT = frozenset(
    {"__get__", "__len__", "dim", "ndimension", "numel", "size", "stride", "is_floating_point", "is_complex"}
    | {"is_contiguous", "element_size", "is_shared", "type"}
)
"""What can be asked of a tensor without reading its values."""

_SHAPED_BY_VALUES = frozenset({"nonzero", "argwhere", "masked_select", "unique", "repeat_interleave", "bincount"})


class Recorded:
    """`function` as one of values, whose first call is recorded. It updates its last argument, and else only tensors.

    The recording is used only if the call never looked at a value that can differ at the next. It reads the tensors of
    `owner` where they lie, and holds the plain settings of that moment, so it serves for one batch. A `lock`
    that the function takes is held for each replay too.
    """

    def __init__(self, function: Callable[..., Leaves], owner: Any, lock: Any = None) -> None:
        self._function, self._owner, self._lock = function, owner, lock
        self._current: Callable[..., Values] = self._record

    def __call__(self, *given: Values) -> Values:
        return self._current(*given)

    def _record(self, *given: Values) -> Values:
        # A tensor under two keys would leave it open which of them is read.
        inputs = [{key: v.detach() if type(v) is Tensor else v for key, v in to_leaves(each).items()} for each in given]
        with _Recorder() as recorder:
            result = self._function(*inputs)
        replay = _replay(recorder.calls, inputs, result, self._owner)
        self._current = on_values(self._function) if replay is None else _holding(self._lock, replay)
        return to_values(result)


def _holding(lock: Any, replay: Callable[..., Values]) -> Callable[..., Values]:
    def locked(*given: Values) -> Values:
        with lock:
            return replay(*given)

    return replay if lock is None else locked


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._random_state = torch.get_rng_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _LAYOUT and not isinstance(result := func(*args, **kwargs), Tensor):
            return result
        reads = tensors_in([args, list(kwargs.values())])
        versions = list(map(_upstream.version, reads))
        result = func(*args, **kwargs)
        writes = [each for each, version in zip(reads, versions, strict=True) if _upstream.version(each) != version]
        before, self._random_state = self._random_state, torch.get_rng_state()
        is_random = not before.equal(self._random_state) or kwargs.get("generator") is not None
        by_mask = name == "__getitem__" and any(each.dtype == torch.bool for each in reads[1:])
        decides = by_mask or name in _SHAPED_BY_VALUES or not (writes or tensors_in(result))
        self.calls.append(Call(func, args, kwargs, reads, result, writes, is_random, decides))
        return result


def _replay(calls: list[Call], inputs: list[Leaves], result: Leaves, owner: Any) -> Callable[..., Values] | None:
    """A function that makes `calls` again, or `None` if that might not be what the code would do."""
    outputs = {key: value for key, value in result.items() if value is not inputs[-1].get(key)}
    if not all(isinstance(value, Tensor) for value in outputs.values()) or _decides_by_data(calls, inputs):
        return None
    removed = [key for key in inputs[-1] if key not in result]
    return compiled(_needed(calls, list(outputs.values())), inputs, outputs, removed, owner)


def _decides_by_data(calls: list[Call], inputs: list[Leaves]) -> bool:
    changing = [*tensors_in([list(values.values()) for values in inputs]), *(t for call in calls for t in call.writes)]
    varying = set(map(_memory, changing))
    for call in calls:
        if call.is_random or not varying.isdisjoint(map(_memory, call.reads)):
            if call.decides:
                return True
            varying.update(map(_memory, tensors_in(call.result)))
    return False


def _needed(calls: list[Call], outputs: list[Tensor]) -> list[Call]:
    """Those of `calls` that lead to `outputs`, change a tensor or draw a random number."""
    wanted, needed = set(map(id, outputs)), []
    for call in reversed(calls):
        if call.writes or call.is_random or not wanted.isdisjoint(map(id, tensors_in(call.result))):
            wanted.update(map(id, call.reads))
            needed.append(call)
    return needed[::-1]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
