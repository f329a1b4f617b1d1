"""Library code, run once as it is and from then on as only the tensor operations that it made."""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, Self

import torch
from tensordict.nn import composite_lp_aggregate, skip_existing
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl.envs import exploration_type
from torchrl.modules import recurrent_mode

from ... import _upstream
from ..._changes import Watch, dict_of_class
from ..._transfer.tensors import fits_numpy
from ..._transfer.users_code import is_users, watching_calls
from .replay import Call, compiled, tensors_in
from .settings import Settings
from .values import Leaves, Values, layout_of, on_values, to_leaves, to_values

# Noticing, between batches, that the libraries might no longer do what they did in a recording.


_PYTORCHS = vars(torch), vars(torch.nn.functional), vars(torch.functional), dict_of_class(torch.Tensor)


class Libraries:
    """Watches the global modes, and the functions and methods that recorded code has used, for a patch."""

    def __init__(self) -> None:
        self._watch = Watch()
        self._watch.add_reading(_modes)
        self._watched: set[tuple[int, str]] = set()  # The id of a namespace, and a name in it.
        self._namespaces: dict[int, dict[str, Any]] = {}

    def add(self, frames: Collection[FrameType]) -> None:
        """Watch the name of each function in `frames`, and each name that those functions use."""
        names = {name for frame in frames for name in (frame.f_code.co_name, *frame.f_code.co_names)}
        tables = [*_PYTORCHS, *(table for frame in frames for table in _tables_behind(frame))]
        for table in {id(table): table for table in tables}.values():
            if id(table) not in self._namespaces:
                self._namespaces[id(table)] = table
                self._watch.add_reading(table.__len__)  # A subclass may gain a method that it had inherited.
            new_names = [name for name in names & table.keys() if (id(table), name) not in self._watched]
            self._watch.add_keys(table, new_names)
            self._watched.update((id(table), name) for name in new_names)

    def is_unchanged(self) -> bool:
        return self._watch.is_unchanged()


def _tables_behind(frame: FrameType) -> list[dict[str, Any]]:
    """Where a patch would change what `frame` does: in its module, or in its class or that of its object."""
    code, module = frame.f_code, frame.f_globals
    owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
    classes = [each for each in (type(owner), module.get(code.co_qualname.partition(".")[0])) if isinstance(each, type)]
    return [module, *(dict_of_class(base) for cls in classes for base in cls.__mro__[:-1])]


def _modes() -> tuple[Any, ...]:
    pytorchs = torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
    return *pytorchs, exploration_type(), recurrent_mode(), composite_lp_aggregate(), skip_existing()


_LAYOUT = frozenset(
    {"__get__", "__len__", "dim", "ndimension", "numel", "size", "stride", "is_floating_point", "is_complex"}
    | {"is_contiguous", "element_size", "is_shared", "type"}
)
"""What can be asked of a tensor without reading its values."""

_FOR_IMAGES = ("torchvision.transforms.", "torchvision.utils")  # TorchRL's image transforms call these.
_NEVER_RANDOM = frozenset({"add", "sub", "mul", "div", "neg", "linear", "tanh", "expand", "all", "any", "to", "sum"})
_SHAPED_BY_VALUES = frozenset({"nonzero", "argwhere", "masked_select", "unique", "repeat_interleave", "bincount"})


class Recordings:
    """Those of one collector. A batch takes over what the last one recorded, if nothing has changed meanwhile."""

    def __init__(self) -> None:
        self.libraries = Libraries()
        self._earlier: list[tuple[Any, str, Recorded]] = []
        self._current: list[tuple[Any, str, Recorded]] = []

    def start_plan(self) -> None:
        self._earlier, self._current = self._current, []
        if not self.libraries.is_unchanged():
            self.libraries, self._earlier = Libraries(), []

    def doubt(self) -> None:
        """Have each look at its owner and its data again."""
        for _, _, recorded in self._current:
            recorded.doubted()

    def of(self, function: Callable[..., Leaves], owner: Any, role: str, lock: Any = None) -> Recorded:
        """`function`, which is what `owner` does in `role`."""
        earlier = self._earlier.pop(0) if self._earlier else None
        is_same = earlier is not None and earlier[0] is owner and earlier[1] == role
        recorded = earlier[2].doubted() if earlier and is_same else Recorded(function, owner, lock, self.libraries)
        self._current.append((owner, role, recorded))
        return recorded

    def watching(self, function: Callable[..., Values]) -> Callable[..., Values]:
        """`function`, which isn't recorded. When its result has other keys, dtypes or shapes, all look at their own."""
        known: dict[Any, Any] = {}

        def watched(*given: Values) -> Values:
            nonlocal known
            if (layout := layout_of(result := function(*given))) != known:
                known = layout
                self.doubt()
            return result

        return watched


class Recorded:
    """`function` as one of values, whose first call is recorded. It updates its last argument, and else only tensors.

    The recording is used only if the call ran none of the user's code and never looked at a value that can differ at
    the next, and only while the settings of `owner` hold. It reads the tensors of `owner` where they lie. A `lock` that
    the function takes is held for each replay too. `libraries` is told which modules have run.
    """

    def __init__(
        self, function: Callable[..., Leaves], owner: Any, lock: Any = None, libraries: Libraries | None = None
    ) -> None:
        self._function, self._owner, self._lock, self._libraries = function, owner, lock, libraries
        self._current: Callable[..., Values] = self._record
        self._made: tuple[Settings, list[dict[Any, Any]], Callable[..., Values]] | None = None

    def __call__(self, *given: Values) -> Values:
        return self._current(*given)

    def doubted(self) -> Self:
        """Have the next call record again, unless the owner and the layout of the data are as they were."""
        self._current = self._resume
        return self

    def _resume(self, *given: Values) -> Values:
        if (
            self._made is None
            or not self._made[0].is_unchanged_since_last_batch()
            or self._made[1] != list(map(layout_of, given))
        ):
            return self._record(*given)
        self._current = self._made[2]
        return self._current(*given)

    def _record(self, *given: Values) -> Values:
        self._made, layouts = None, list(map(layout_of, given))
        # A tensor under two keys would leave it open which of them is read.
        inputs = [{key: v.detach() if type(v) is Tensor else v for key, v in to_leaves(each).items()} for each in given]
        frames: dict[Any, FrameType] = {}  # One for each function that has run.
        watch = watching_calls(lambda frame: frames.__setitem__(frame.f_code, frame))
        with _no_collection(), _Recorder() as recorder, watch:
            result = self._function(*inputs)
        self._current = stock = on_values(self._function)
        settings = Settings(self._owner)
        modules = {frame.f_globals.get("__name__", "") for frame in frames.values()}
        is_stock = not any(is_users(name) for name in modules if not name.startswith(_FOR_IMAGES))
        if is_stock and not _decides_by_data(recorder.calls, inputs):
            decisive = [each for each in _read_for_decisions(recorder.calls) if id(each) in settings.tensors]
            replay = all(map(fits_numpy, decisive)) and _replay(recorder.calls, inputs, result, settings.tensors)
            if replay:
                self._current = settings.with_values_of(decisive).while_unchanged(_holding(self._lock, replay), stock)
                if self._libraries is not None:
                    self._libraries.add(frames.values())
        self._made = settings, layouts, self._current
        frames.clear()  # They lead back to this one.
        return to_values(result)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector's callbacks and finalisers would pass for calls of the recorded code."""
    restore = gc.enable if gc.isenabled() else gc.disable
    try:
        gc.disable()
        yield
    finally:
        restore()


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
        reads = tensors_in([*args, *kwargs.values()])
        versions = list(map(_upstream.version, reads))
        result = func(*args, **kwargs)
        writes = [each for each, version in zip(reads, versions, strict=True) if _upstream.version(each) != version]
        if None in versions:  # In inference mode nothing counts writes, so the call's form must tell.
            targets = [result, args[:1] if name == "__setitem__" or re.search("[a-z]_$", name) else ()]
            written = set(map(id, tensors_in(targets))) if _may_write(name, kwargs) else set()
            writes += [each for each in reads if each.is_inference() and id(each) in written]
        is_random = name not in _NEVER_RANDOM and (self._has_drawn() or kwargs.get("generator") is not None)
        by_mask = name == "__getitem__" and any(each.dtype == torch.bool for each in reads[1:])
        decides = by_mask or name in _SHAPED_BY_VALUES or not (writes or tensors_in(result))
        self.calls.append(Call(func, args, kwargs, reads, result, writes, is_random, decides))
        return result

    def _has_drawn(self) -> bool:
        before, self._random_state = self._random_state, torch.get_rng_state()
        return not before.equal(self._random_state)


def _may_write(name: str, kwargs: dict[str, Any]) -> bool:
    return (name.endswith("_") and not name.startswith("__get")) or bool(kwargs.get("inplace")) or "out" in kwargs


def _replay(calls: list[Call], inputs: list[Leaves], result: Leaves, held: set[int]) -> Callable[..., Values] | None:
    """A function that makes `calls` again, or `None` if that might not be what the code would do."""
    outputs = {key: value for key, value in result.items() if not _is_same(value, inputs[-1].get(key))}
    if not all(isinstance(value, Tensor) for value in outputs.values()):
        return None
    removed = [key for key in inputs[-1] if key not in result]
    return compiled(_needed(calls, list(outputs.values())), inputs, outputs, removed, held)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) is torch.Size and new == old)


def _read_for_decisions(calls: list[Call]) -> list[Tensor]:
    """The tensors from which Python has seen a value, and all that those were made from."""
    read: dict[int, Tensor] = {}
    for call in reversed(calls):
        if call.decides or not read.keys().isdisjoint(map(id, tensors_in(call.result))):
            read |= {id(each): each for each in call.reads}
    return list(read.values())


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
