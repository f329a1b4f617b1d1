"""The policy for a thread that may not use the device, and that acts while the program trains."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torchrl.envs import EnvBase

from .. import _upstream
from .._transfer.action_specs import labelled_leaves, synced_specs_of
from . import graph
from .loan import is_of_the_device, may_be_of_the_device, refuse_compiled
from .mentions import code_mentions_mps
from .replica import write
from .snapshot import Reader, Snapshot


def needs_a_copy(policy: Any) -> bool:
    """Whether `policy` or its code leads to the device."""
    return graph.reaches(policy, is_of_the_device) or code_mentions_mps(policy)


def copy_for_the_cpu(value: Any) -> Any:
    """A copy of `value` on the CPU, with modules and tensors of its own. Anything else, such as a lock, is shared."""
    snapshot = _TensorReader({}, {}).read(value)
    snapshot.memory = {key: values.copy() for key, values in snapshot.memory.items()}  # Some is the program's own.
    return write({}, snapshot, Snapshot())


class ThreadCopy:
    """A copy on the CPU. Like a worker's, it takes what the program has changed, and keeps what acting changes.

    What leads to no module and nothing of the device is shared with the policy, so a log or a lock stays one. Where
    the policy holds the action spec of `env`, on any device, the copy holds the one that `env` itself has.
    """

    def __init__(self, env: EnvBase | None = None) -> None:
        self._env, self._last = env, Snapshot()
        self._originals: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}

    def read(self, policy: Any) -> Callable[[], Any]:
        """Note `policy` as it is now. The result, which any thread may call, updates the copy and returns it."""
        reader = _ThreadReader(self._originals, {} if self._env is None else _own_specs(self._env))
        snapshot, self._originals = reader.read(policy), reader.objects
        snapshot.memory = {key: values.copy() for key, values in snapshot.memory.items()}  # Some is the program's own.
        return lambda: self._update(snapshot)

    def _update(self, snapshot: Snapshot) -> Any:
        copy = write(self._copies, snapshot, self._last)
        self._copies = {key: self._copies[key] for key in (*snapshot.parts, *snapshot.memory)}
        self._last = snapshot
        return copy


class _ThreadReader(Reader):
    def __init__(self, earlier: dict[int, Any], stand_ins: dict[int, Any]) -> None:
        super().__init__(earlier)
        self._stand_ins = stand_ins

    def encode(self, value: Any, name: Any = None) -> Any:
        return self.share(self._stand_ins[id(value)]) if id(value) in self._stand_ins else super().encode(value, name)

    def shares(self, value: Any) -> bool:
        if isinstance(value, nn.Module) and _upstream.is_compiled(value):
            refuse_compiled(value)
            return True
        if type(value) in (types.FunctionType, types.CellType):
            return not graph.reaches(value, may_be_of_the_device, through_code=True)
        return not graph.reaches(value, self._needs_a_copy)

    def _needs_a_copy(self, cls: type, group: list[Any]) -> bool:
        if cls is types.FunctionType:
            return not all(map(self.shares, group))
        return issubclass(cls, nn.Parameter) or may_be_of_the_device(cls, group)


class _TensorReader(_ThreadReader):
    def _needs_a_copy(self, cls: type, group: list[Any]) -> bool:
        return issubclass(cls, Tensor) or super()._needs_a_copy(cls, group)


def _own_specs(env: EnvBase) -> dict[int, Any]:
    """By the id of each copy of a leaf of the action spec of `env`, that leaf."""
    synced_specs = synced_specs_of(env)
    return {
        id(copy): leaf
        for _, leaf in labelled_leaves(env, env.full_action_spec)
        for copy in synced_specs.copies_of(leaf)
    }
