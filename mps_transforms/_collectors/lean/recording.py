"""`RecordedFunction`: running library code once, and from then on only the tensor operations that it made.

The lean path, which is the collector's fast loop, uses this to skip the Python overhead of TorchRL's transforms and
modules. A *recording* is the list of PyTorch calls that one run made, and its *replay* is a generated function that
repeats them on new data. That data is a flat dict: of tensors (*leaves*) for the library code, and of NumPy arrays
(*values*) for the replay. The *owner* is the transform or module whose code is recorded.
"""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from tensordict.nn import composite_lp_aggregate, skip_existing
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl.envs import exploration_type
from torchrl.modules import recurrent_mode

from ... import _upstream
from ..._changes import Watch, dict_of_class
from ..._transfer.users_code import is_users, watching_calls
from .replay import Call, compile_replay, tensors_in
from .settings import Settings
from .values import Leaves, Values, layout_of, on_values, to_leaves, to_values

_METADATA_QUERIES = frozenset(
    {"__get__", "__len__", "dim", "ndimension", "numel", "size", "stride", "is_floating_point", "is_complex"}
    | {"is_contiguous", "element_size", "is_shared", "type"}
)
"""Calls that ask about a tensor without reading its elements. A property, such as `shape`, arrives as `__get__`."""

_NEVER_RANDOM = frozenset({"add", "sub", "mul", "div", "neg", "linear", "tanh", "expand", "all", "any", "to", "sum"})
"""Common calls after which the slow comparison of the random generator's state can be skipped."""

_DATA_DEPENDENT_SHAPE = frozenset({"nonzero", "argwhere", "masked_select", "unique", "repeat_interleave", "bincount"})
_TORCHVISION_MODULES = ("torchvision.transforms.", "torchvision.utils")  # TorchRL's image transforms call these.
_PYTORCH_NAMESPACES = (vars(torch), vars(torch.nn.functional), vars(torch.functional), dict_of_class(Tensor))


class RecordedFunction:
    """Wraps `function` so that it takes and returns values. Its first call is recorded, and later calls are replays.

    `function` itself runs instead if it has called the user's code, if it has branched on data that can change from
    call to call, or once an attribute of `owner` has been edited.

    Args:
        function: Takes one or more dicts of leaves, and returns an updated version of the last. Its only other effects
            may be to write to tensors and to draw random numbers.
        owner: The object whose tensors `function` uses. A replay reads those tensors anew, so it sees updated weights.
        lock: A lock that `function` takes. Each replay then takes it too.
        library_watch: Is told which library functions a replay stands in for.
    """

    def __init__(
        self, function: Callable[..., Leaves], owner: Any, lock: Any = None, library_watch: LibraryWatch | None = None
    ) -> None:
        self._function = function
        self._owner = owner
        self._lock = lock
        self._library_watch = library_watch
        self._run: Callable[..., Values] = self._record  # What the next call does.
        self._prepared: _Prepared | None = None

    def __call__(self, *arguments: Values) -> Values:
        return self._run(*arguments)

    def request_check(self) -> None:
        """Have the next call record again if the owner, or the keys, dtypes or shapes of the arguments have changed."""
        self._run = self._check_and_run

    def _check_and_run(self, *arguments: Values) -> Values:
        prepared = self._prepared
        if prepared is None or not prepared.settings.is_unchanged_since_last_batch():
            return self._record(*arguments)
        if prepared.layouts != list(map(layout_of, arguments)):
            return self._record(*arguments)
        self._run = prepared.run
        return self._run(*arguments)

    def _record(self, *arguments: Values) -> Values:
        """Run the function under the recorder, and decide what later calls do."""
        self._prepared = None
        layouts = [layout_of(values) for values in arguments]
        inputs = [_distinct_leaves(values) for values in arguments]
        frames: dict[CodeType, FrameType] = {}  # A stack frame of each Python function that has run.

        def note_frame(frame: FrameType) -> None:
            frames[frame.f_code] = frame

        with _garbage_collection_paused(), _Recorder() as recorder, watching_calls(note_frame):
            result = self._function(*inputs)

        unrecorded = on_values(self._function)
        self._run = unrecorded
        settings = Settings(self._owner)
        replay = None if _has_users_code(frames.values()) else _make_replay(recorder.calls, inputs, result, settings)
        if replay is not None:
            self._run = settings.while_unchanged(_with_lock(replay, self._lock), unrecorded)
            if self._library_watch is not None:
                self._library_watch.add(frames.values())
        self._prepared = _Prepared(self._run, settings, layouts)
        frames.clear()  # The frames refer to this method's own frame, which makes a reference cycle.
        return to_values(result)


class _Prepared(NamedTuple):
    """What to run after a recording. It is valid while `settings` and the arguments' `layouts` are unchanged."""

    run: Callable[..., Values]
    settings: Settings
    layouts: list[dict[Any, Any]]


def _distinct_leaves(values: Values) -> Leaves:
    """Convert `values` to leaves with a new tensor object under each key, so that a tensor's id identifies its key."""
    return {key: leaf.detach() if type(leaf) is Tensor else leaf for key, leaf in to_leaves(values).items()}


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector, whose callbacks and finalisers would be mistaken for calls by the recorded code."""
    restore = gc.enable if gc.isenabled() else gc.disable
    try:
        gc.disable()
        yield
    finally:
        restore()


def _has_users_code(frames: Collection[FrameType]) -> bool:
    modules = {frame.f_globals.get("__name__", "") for frame in frames}
    return any(is_users(module) for module in modules if not module.startswith(_TORCHVISION_MODULES))


def _with_lock(replay: Callable[..., Values], lock: Any) -> Callable[..., Values]:
    def locked(*arguments: Values) -> Values:
        with lock:
            return replay(*arguments)

    return replay if lock is None else locked


class _Recorder(TorchFunctionMode):
    """Runs each PyTorch call that is made in its `with` block, and appends a description of the call to `calls`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._random_state = torch.get_rng_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _METADATA_QUERIES:
            answer = func(*args, **kwargs)
            if not isinstance(answer, Tensor):  # A tensor, as from `x.T` or `x.type(dtype)`, is recorded below.
                return answer

        reads = tensors_in([*args, *kwargs.values()])
        versions = [_upstream.version(tensor) for tensor in reads]  # PyTorch's count of in-place writes.
        result = func(*args, **kwargs)
        writes = [tensor for tensor, before in zip(reads, versions, strict=True) if _upstream.version(tensor) != before]
        if None in versions:  # An inference tensor has no such count.
            written_ids = {id(tensor) for tensor in _guess_writes(name, args, kwargs, result)}
            writes += [tensor for tensor in reads if tensor.is_inference() and id(tensor) in written_ids]

        is_random = name not in _NEVER_RANDOM and (self._random_state_changed() or kwargs.get("generator") is not None)
        indexes_by_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in reads[1:])
        gives_python_object = not writes and not tensors_in(result)
        reveals_data = indexes_by_mask or name in _DATA_DEPENDENT_SHAPE or gives_python_object
        self.calls.append(Call(func, args, kwargs, result, reads, writes, is_random, reveals_data))
        return result

    def _random_state_changed(self) -> bool:
        """Whether the global random generator has been used since the last call of this method."""
        before = self._random_state
        self._random_state = torch.get_rng_state()
        return not before.equal(self._random_state)


def _guess_writes(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    """List the tensors that a call may have written to, going by PyTorch's conventions for names and arguments."""
    if name == "__setitem__" or re.search("[a-z]_$", name):  # Such as `add_`. These write to their first argument.
        return tensors_in([result, args[:1]])
    # The other in-place calls, such as `__iadd__`, return the tensor that they have written to.
    is_operator = name.endswith("_") and not name.startswith("__get")
    if is_operator or kwargs.get("inplace") or "out" in kwargs:
        return tensors_in(result)
    return []


def _make_replay(
    calls: list[Call], inputs: list[Leaves], result: Leaves, settings: Settings
) -> Callable[..., Values] | None:
    """Turn a recording into a replay, or return `None` if a replay might not do what the recorded code would.

    The code may have branched on a tensor of its owner, such as a flag. `settings` then watches that tensor's contents.
    """
    if _reveals_changing_data(calls, inputs):
        return None
    updated = inputs[-1]
    outputs = {key: leaf for key, leaf in result.items() if not _is_same_leaf(leaf, updated.get(key))}
    if not all(isinstance(leaf, Tensor) for leaf in outputs.values()):
        return None
    removed_keys = [key for key in updated if key not in result]
    replay = compile_replay(_needed_calls(calls, outputs), inputs, outputs, removed_keys, settings.tensor_ids)
    if replay is not None:
        branched_on = [tensor for tensor in _revealed_tensors(calls) if id(tensor) in settings.tensor_ids]
        settings.watch_contents(branched_on)
    return replay


def _is_same_leaf(new: Any, old: Any) -> bool:
    """Whether an entry is unchanged. The batch size of a nested tensordict is an entry too, and is compared by `==`."""
    return new is old or (type(new) is type(old) is torch.Size and new == old)


def _reveals_changing_data(calls: list[Call], inputs: list[Leaves]) -> bool:
    """Whether Python code has seen data that derives from an input, a random number, or a tensor that is written to."""
    changing = []
    for leaves in inputs:
        changing += tensors_in(list(leaves.values()))
    for call in calls:
        changing += call.writes
    changing_storages = _storages(changing)  # Storages are compared, so that a view counts as its base does.
    for call in calls:
        if call.is_random or changing_storages & _storages(call.reads):
            if call.reveals_data:
                return True
            changing_storages |= _storages(tensors_in(call.result))
    return False


def _revealed_tensors(calls: list[Call]) -> list[Tensor]:
    """List the tensors whose data Python code has seen, and all tensors from which those were computed."""
    revealed: dict[int, Tensor] = {}
    for call in reversed(calls):
        if call.reveals_data or any(id(tensor) in revealed for tensor in tensors_in(call.result)):
            revealed |= {id(tensor): tensor for tensor in call.reads}
    return list(revealed.values())


def _needed_calls(calls: list[Call], outputs: Leaves) -> list[Call]:
    """Select the calls that lead to `outputs`, write to a tensor or draw a random number."""
    needed_ids = {id(tensor) for tensor in outputs.values()}
    needed = []
    for call in reversed(calls):
        if call.writes or call.is_random or any(id(tensor) in needed_ids for tensor in tensors_in(call.result)):
            needed_ids.update(id(tensor) for tensor in call.reads)
            needed.append(call)
    return needed[::-1]


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class LibraryWatch:
    """Notices that recorded library code might behave differently: it has been patched, or a global mode has changed.

    A *namespace* is the `__dict__` of a module or a class. The collector checks this watch between batches.
    """

    def __init__(self) -> None:
        self._watch = Watch()
        self._watch.add_reading(_global_modes)
        self._watched_names: dict[int, set[str]] = {}  # By the id of their namespace.

    def add(self, frames: Collection[FrameType]) -> None:
        """Watch for a patch of each function in `frames`, and of each global or attribute that it uses."""
        names: set[str] = set()
        namespaces = list(_PYTORCH_NAMESPACES)
        for frame in frames:
            names.update((frame.f_code.co_name, *frame.f_code.co_names))
            namespaces += _namespaces_of(frame)
        distinct = {id(namespace): namespace for namespace in namespaces}
        for namespace_id, namespace in distinct.items():
            if namespace_id not in self._watched_names:
                self._watched_names[namespace_id] = set()
                self._watch.add_reading(namespace.__len__)  # Patching an inherited method adds a name to the subclass.
            new_names = (names & namespace.keys()) - self._watched_names[namespace_id]
            self._watch.add_keys(namespace, new_names)
            self._watched_names[namespace_id] |= new_names

    def is_unchanged(self) -> bool:
        return self._watch.is_unchanged()


def _namespaces_of(frame: FrameType) -> list[dict[str, Any]]:
    """List where a patch could change the function of `frame`: its module, its class, and the class of its `self`."""
    code = frame.f_code
    instance = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
    class_name, _, _ = code.co_qualname.partition(".")
    namespaces = [frame.f_globals]
    for cls in (type(instance), frame.f_globals.get(class_name)):
        if isinstance(cls, type):
            namespaces += [dict_of_class(base) for base in cls.__mro__ if base is not object]
    return namespaces


def _global_modes() -> tuple[Any, ...]:
    pytorch_modes = (torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype())
    return (*pytorch_modes, exploration_type(), recurrent_mode(), composite_lp_aggregate(), skip_existing())
