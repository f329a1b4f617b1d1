"""The actor in another process: the policy's snapshots as bytes, and the copy that a worker keeps from them."""

from __future__ import annotations

import functools
import io
import pickle
import types
import weakref
from multiprocessing.sharedctypes import SynchronizedBase
from multiprocessing.synchronize import SemLock
from typing import Any

import cloudpickle
import torch
from tensordict import is_tensor_collection
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from .._transfer.devices import CPU, is_accelerator, is_on_device
from .._transfer.tensors import move
from . import graph
from .fingerprint import Fingerprint
from .loan import uses_device
from .outside import OutsideValues
from .replica import unpickle, write
from .snapshot import BULK, Pickled, Reader, Snapshot, is_dense

_BY_TABLE = frozenset(cloudpickle.Pickler.dispatch_table)  # Types that cloudpickle has its own way for.


class Sender:
    """Turns a policy, again and again, into what a `Receiver` takes."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._bulk: dict[int, tuple[Fingerprint, Pickled]] = {}
        self._outside = OutsideValues()

    def pack(self, policy: Any) -> bytes:
        """`policy` as it is now, after one wait."""
        reader, outside = _ShippingReader(self._objects, self._bulk), self._outside.of(policy)
        try:
            snapshot = reader.read((policy, outside))
        except (TypeError, ValueError, AttributeError, NotImplementedError, pickle.PicklingError) as error:
            raise _unsendable("policy", error) from error
        self._objects, self._bulk = reader.objects, reader.bulk
        return pickle.dumps(snapshot)


class Receiver:
    """A worker's copy of the policy. It takes what the parent has changed, and nothing else.

    So a counter, a recurrent state or a random generator in the policy goes on from batch to batch, as in one process.
    """

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._last, self._outside = Snapshot(), OutsideValues()

    def unpack(self, packed: bytes) -> Any:
        """The copy, brought up to date."""
        snapshot: Snapshot = pickle.loads(packed)
        policy, outside = write(self._objects, snapshot, self._last)
        self._outside.take(outside)
        self._objects = {key: self._objects[key] for key in (*snapshot.parts, *snapshot.memory)}
        self._last = snapshot
        return policy


def dumps(value: Any, what: str, by_value: bool = False) -> bytes:
    """`value` pickled for a worker, which gets on the CPU whatever is on the device. Bytes `by_value` compare."""
    try:
        return (_ValuePickler if by_value else _CPUPickler).dumps(value)
    except Exception as error:
        raise _unsendable(what, error) from error


class Parcel:
    """What `dumps` gives. With `keeps_shared`, shared memory and locks stay outside, for `multiprocessing` to pass."""

    def __init__(self, value: Any, what: str, keeps_shared: bool) -> None:
        pickler = _SharingPickler(file := io.BytesIO()) if keeps_shared else _CPUPickler(file := io.BytesIO())
        try:
            pickler.dump(value)
        except Exception as error:
            raise _unsendable(what, error) from error
        self._data, self._shared = file.getvalue(), getattr(pickler, "shared", [])

    def open(self) -> Any:
        return unpickle(self._data, self._shared)


class _ShippingReader(Reader):
    """Shares nothing, and leaves out what an object's own `__getstate__` leaves out."""

    def __init__(self, earlier: dict[int, Any], earlier_bulk: dict[int, tuple[Fingerprint, Pickled]]) -> None:
        super().__init__(earlier)
        self._earlier_bulk = earlier_bulk
        self.bulk: dict[int, tuple[Fingerprint, Pickled]] = {}

    def shares(self, value: Any) -> bool:
        return False

    def copy(self, value: Any) -> Any:
        if _is_bulk(value):
            return self.add_whole(value, self._pickled_bulk(value))
        if _is_self_contained(value):
            return self.add_whole(value, Pickled(_ValuePickler.dumps(value), ()))
        return super().copy(value)

    def pickled(self, value: Any) -> Any:
        return self.pickled_or_refused(value)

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
            known = Fingerprint(value), Pickled(_ValuePickler.dumps(value), ())
        self.bulk[id(value)] = known
        return known[1]


def _has_own_state(value: Any) -> bool:
    """Whether `value` has a `__getstate__` that can be used.

    A `TensorDictModule` would pickle its function apart, a hook's handle fails once its module is gone, a tensordict
    takes its state only once, and a parametrised module gives none.
    """
    unusable = object.__getstate__, TensorDictModule.__getstate__, RemovableHandle.__getstate__
    if type(value).__getstate__ in unusable or is_tensor_collection(value):
        return False
    return not (isinstance(value, nn.Module) and is_parametrized(value))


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


class _CPUPickler(cloudpickle.Pickler):
    @classmethod
    def dumps(cls, value: Any) -> bytes:
        cls(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and is_on_device(value):
            return torch.clone, (move([value.detach()], CPU)[0],)  # A parameter comes here as its data.
        if isinstance(value, torch.device) and is_accelerator(value):
            return torch.device, ("cpu",)
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            raise ValueError(f"it refers to a generator on {value.device}")
        return super().reducer_override(value)


class _SharingPickler(_CPUPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, SemLock | SynchronizedBase) or (
            type(value) is Tensor and value.is_cpu and value.is_shared()
        ):
            self.shared.append(value)
            return len(self.shared) - 1
        return None


class _ValuePickler(_CPUPickler):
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
