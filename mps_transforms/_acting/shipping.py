"""The actor in another process: the policy's snapshots as bytes, and the copy that a worker keeps from them."""

from __future__ import annotations

import functools
import io
import pickle
import types
import warnings
import weakref
from typing import Any

import cloudpickle
import torch
from tensordict import is_tensor_collection
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from .. import _upstream
from .._transfer.devices import CPU, is_on_device
from .._transfer.tensors import move
from . import object_graph as graph
from .actor import uses_device
from .fingerprint import Contents
from .replica import write
from .snapshot import BULK, Link, Pickled, Reader, Snapshot, is_dense

_BY_TABLE = frozenset(cloudpickle.Pickler.dispatch_table)  # Types that cloudpickle has its own way for.


class Sender:
    """Turns a policy, again and again, into what a `Receiver` takes."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._bulk: dict[int, tuple[Contents, Pickled]] = {}

    def pack(self, policy: Any) -> bytes:
        """`policy` as it is now, after one wait."""
        reader = _ShippingReader(self._objects, self._bulk)
        try:
            snapshot = reader.read(policy)
        except (TypeError, ValueError, AttributeError, NotImplementedError, pickle.PicklingError) as error:
            raise _unsendable("policy", error) from error
        self._objects, self._bulk = reader.objects, reader.bulk
        return pickle.dumps(snapshot)


class Receiver:
    """A worker's copy of the policy. It takes all parameters and buffers, and of the rest what the parent has changed.

    So a counter, a recurrent state or a random generator in the policy goes on from batch to batch, as in one process.
    """

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._last = Snapshot()

    def unpack(self, packed: bytes) -> Any:
        """The copy, brought up to date."""
        snapshot: Snapshot = pickle.loads(packed)
        for key in snapshot.weights:
            self._last.parts.pop(key, None)
            self._last.memory.pop(key, None)
        policy = write(self._objects, snapshot, self._last)
        self._objects = {key: self._objects[key] for key in (*snapshot.parts, *snapshot.memory)}
        self._last = snapshot
        return policy


class Relay:
    """Passes a policy from the thread that may use the device to one that may not."""

    def __init__(self, policy: Any) -> None:
        self._sender, self._receiver = Sender(), Receiver()
        self._taken, self._copy = b"", None
        self.post(policy)

    def post(self, policy: Any) -> None:
        """Leave `policy` as it is now for the other thread."""
        self._posted = self._sender.pack(policy)

    def latest(self) -> Any:
        """The copy on the CPU, as it was last posted."""
        if (posted := self._posted) is not self._taken:
            self._copy, self._taken = self._receiver.unpack(posted), posted
        return self._copy


def dumps(value: Any, what: str) -> bytes:
    """`value` pickled for a worker, which gets on the CPU whatever is on the device."""
    try:
        return _HostPickler.dumps(value)
    except Exception as error:
        raise _unsendable(what, error) from error


class _ShippingReader(Reader):
    """Shares nothing, and leaves out what an object's own `__getstate__` leaves out."""

    def __init__(self, earlier: dict[int, Any], earlier_bulk: dict[int, tuple[Contents, Pickled]]) -> None:
        super().__init__(earlier)
        self._earlier_bulk = earlier_bulk
        self.bulk: dict[int, tuple[Contents, Pickled]] = {}

    def shares(self, value: Any) -> bool:
        return False

    def copy(self, value: Any) -> Any:
        if _is_bulk(value):
            return self.add_whole(value, self._pickled_bulk(value))
        if _is_self_contained(value):
            return self.add_whole(value, Pickled(_ValuePickler.dumps(value), ()))
        if isinstance(value, types.FunctionType):
            _warn_of_global_networks(value)
        link = super().copy(value)
        if isinstance(value, nn.Module) and not graph.is_opaque(type(value)):
            for table in _upstream.tensor_tables(value):
                self._mark_weights(table, *table.values())
        return link

    def state_of(self, value: Any) -> dict[Any, Any] | None:
        cls = type(value)
        if (base := graph.base_of(cls)) is cls:
            return graph.entries(value)
        if (cls.__reduce_ex__, cls.__reduce__) != (base.__reduce_ex__, base.__reduce__) or cls in _BY_TABLE:
            return None
        if not _has_own_state(value):
            return graph.entries(value)
        return state if base is object and type(state := value.__getstate__()) is dict else None

    def by_protocol(self, value: Any) -> bool:
        return _has_own_state(value) and hasattr(type(value), "__setstate__")

    def stands_apart(self, value: Any) -> bool:
        return isinstance(value, type) or super().stands_apart(value)

    def _pickled_bulk(self, value: Any) -> Pickled:
        known = self._earlier_bulk.get(id(value))
        if known is None or not known[0].holds():
            known = Contents(value), Pickled(_ValuePickler.dumps(value), ())
        self.bulk[id(value)] = known
        return known[1]

    def _mark_weights(self, *values: Any) -> None:
        for value in values:
            if self.is_known(value) and type(link := self.encode(value)) is Link:
                self.snapshot.weights.add(link.key)
                if is_dense(value):
                    self.snapshot.weights.add(self.encode(value.untyped_storage()).key)


def _has_own_state(value: Any) -> bool:
    """Whether `value` has a `__getstate__` that can be used.

    A `TensorDictModule` would pickle its function apart, a hook's handle fails once its module is gone, a tensordict
    takes its state only once, and a parametrised module gives none.
    """
    unusable = object.__getstate__, TensorDictModule.__getstate__, RemovableHandle.__getstate__
    if type(value).__getstate__ in unusable or is_tensor_collection(value):
        return False
    return not (isinstance(value, nn.Module) and is_parametrized(value))


def _warn_of_global_networks(function: types.FunctionType) -> None:
    """A function that can be imported is sent by its name, and finds the globals of the worker's own import."""
    if function.__module__ != "__main__" and "<" not in function.__qualname__:
        for name in function.__code__.co_names:
            if isinstance(function.__globals__.get(name), nn.Module):
                warnings.warn(
                    f"{function.__module__}.{function.__qualname__} uses the global network {name!r}, of which each "
                    "worker has its own, so workers miss its training. Make it an attribute of the policy.",
                    stacklevel=1,
                )


def _is_bulk(value: Any) -> bool:
    is_collection = type(value) is tuple or graph.base_of(type(value)) not in (None, object, types.SimpleNamespace)
    return is_collection and len(value) >= BULK and not uses_device(value)


def _is_self_contained(value: Any) -> bool:
    """Whether `value` goes in one pickle without links: a class, or a thing such as a random generator."""
    if graph.base_of(type(value)) is not None or isinstance(value, tuple | functools.partial | weakref.ref):
        return False
    return isinstance(value, type) or not graph.reaches(value, _need_links)


def _need_links(cls: type, group: list[Any]) -> bool:
    return issubclass(cls, Tensor | nn.Module | types.FunctionType | torch.device) or graph.base_of(cls) not in (
        None,
        cls,
    )


class _HostPickler(cloudpickle.Pickler):
    @classmethod
    def dumps(cls, value: Any) -> bytes:
        cls(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and is_on_device(value):
            return torch.clone, (move([value.detach()], CPU)[0],)  # A parameter comes here as its data.
        if isinstance(value, torch.device) and value.type in ("mps", "cuda"):
            return torch.device, ("cpu",)
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            raise ValueError(f"it refers to a generator on {value.device}")
        return super().reducer_override(value)


class _ValuePickler(_HostPickler):
    """Gives equal bytes for equal values. PyTorch's own way writes a tensor's address too, and is slow."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_cpu and is_dense(value) and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.numpy(force=True),)
        if isinstance(value, nn.Module) and is_parametrized(value):  # Its class holds it, only for its id.
            return object, ()
        return super().reducer_override(value)


def _unsendable(what: str, error: Exception) -> ValueError:
    return ValueError(
        f"The {what} can't be sent to a worker: {error}. Keep open files and locks out of it, or leave them out "
        "in its __getstate__; give make_collector a function that builds the env; or use no workers."
    )
