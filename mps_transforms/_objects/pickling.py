"""Pickling the user's objects for a worker process. A worker never uses the GPU, so it gets all tensors on the CPU."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from multiprocessing.sharedctypes import SynchronizedBase
from multiprocessing.synchronize import SemLock
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .._transfer.devices import CPU, is_accelerator, is_on_device
from .._transfer.tensors import move
from .storages import is_dense


def dumps(value: Any, what: str, comparable: bool = False) -> bytes:
    """Pickle `value`, or raise an error that refers to it as "the `what`".

    With `comparable`, equal values give equal bytes, so that comparing two pickles shows whether a value has changed.
    """
    file = io.BytesIO()
    pickler = _ComparablePickler(file) if comparable else CPUPickler(file)
    try:
        pickler.dump(value)
    except Exception as error:
        raise cannot_send(what, error) from error
    return file.getvalue()


def cannot_send(what: str, error: Exception) -> ValueError:
    """Return the error that tells the user that pickling the `what` has raised `error`."""
    return ValueError(
        f"The {what} can't be sent to a worker: {error}. Keep open files and locks out of it, or leave them out "
        "in its __getstate__; give make_collector a function that builds the env; or use no workers."
    )


def loads_with_references(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    """Unpickle `data`. `resolve` supplies each object that the pickler's `persistent_id` has left out."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return resolve(reference)

    return Unpickler(io.BytesIO(data)).load()


class Parcel:
    """A pickled object that is passed to a worker as the worker starts.

    With `keeps_shared`, locks and tensors in shared memory stay outside the pickle. `multiprocessing` then passes them
    in its own way, so that the parent and the worker go on sharing them.
    """

    def __init__(self, value: Any, what: str, keeps_shared: bool) -> None:
        self._shared: list[Any] = []
        file = io.BytesIO()
        pickler = _SharingPickler(file, self._shared) if keeps_shared else CPUPickler(file)
        try:
            pickler.dump(value)
        except Exception as error:
            raise cannot_send(what, error) from error
        self._data = file.getvalue()

    def open(self) -> Any:
        return loads_with_references(self._data, self._shared.__getitem__)


class CPUPickler(cloudpickle.Pickler):
    """Pickles a tensor on an accelerator as a CPU tensor, and an accelerator's `torch.device` as the CPU."""

    def reducer_override(self, value: Any) -> Any:
        # A parameter is pickled as a wrapper around a plain tensor, and that tensor then comes here too.
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and is_on_device(value):
            (on_cpu,) = move([value.detach()], CPU)
            return torch.clone, (on_cpu,)  # A reducer must name a function, which unpickling then calls.
        if isinstance(value, torch.device) and is_accelerator(value):
            return torch.device, ("cpu",)
        if isinstance(value, torch.Generator):
            if value.device != CPU:
                raise ValueError(f"it refers to a generator on {value.device}")
            # PyTorch's own pickle of a generator differs each time, and would pass for a change of its state.
            return _generator_with_state, (value.get_state().numpy(),)
        return super().reducer_override(value)


def _generator_with_state(state: Any) -> torch.Generator:
    return torch.Generator().set_state(torch.tensor(state))


class _ComparablePickler(CPUPickler):
    """Gives equal bytes for equal values. PyTorch's own pickle of a tensor has the tensor's address in it."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_cpu and is_dense(value) and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.numpy(force=True),)
        if isinstance(value, nn.Module) and is_parametrized(value):
            # The mirror pickles classes with this pickler. PyTorch generates a class for each parametrised module,
            # whose code refers to that module only to take its id. The module can't be pickled, so replace it.
            return object, ()
        return super().reducer_override(value)


class _SharingPickler(CPUPickler):
    """Appends locks and shared memory to `shared`, and pickles only their indices."""

    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_id(self, value: Any) -> int | None:
        is_shared_tensor = type(value) is Tensor and value.is_cpu and value.is_shared()
        if not (is_shared_tensor or isinstance(value, SemLock | SynchronizedBase)):
            return None
        self._shared.append(value)
        return len(self._shared) - 1
