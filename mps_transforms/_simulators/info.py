"""Putting entries of a Gymnasium env's `info` into the data: those that `info=` names, or all by an info reader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, GymLikeEnv, default_info_dict_reader
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.gym_like import BaseInfoDictReader

from .. import _upstream
from .._transfer.paths import Path, check_depth, key_of
from .._transfer.trees import spec_keys
from .batch_env import BatchEnv
from .info_values import InfoPath, read_column, read_number

GROUP = "info"
"""The key under which the data has the entries that `info=` names."""


class NamedInfo(BaseInfoDictReader):
    """Reads the entries at `paths` as one float32 for each env, or NaN where an env's `info` lacks the entry."""

    def __init__(self, paths: Sequence[InfoPath], batch_size: torch.Size) -> None:
        self.paths = list(paths)
        self._batch_size = batch_size

    @property
    def info_spec(self) -> Composite:
        leaves = {(GROUP, *path): Unbounded((*self._batch_size, 1), dtype=torch.float32) for path in self.paths}
        return Composite(leaves, shape=self._batch_size)

    def read(self, info: Mapping[str, Any]) -> dict[NestedKey, np.ndarray]:
        """For each key of the data, an array that is shaped like `done`."""
        if self._batch_size:
            return {(GROUP, *path): read_column(info, path, self._batch_size[0])[:, None] for path in self.paths}
        return {(GROUP, *path): np.array([read_number(info, path)], np.float32) for path in self.paths}

    def __call__(self, info_dict: Mapping[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        for key, values in self.read(info_dict).items():
            tensordict.set(key, torch.from_numpy(values))
        return tensordict


def add_named_info(simulator: EnvBase, paths: Sequence[InfoPath]) -> None:
    """Have `simulator` report these entries of its `info`, in place of any that an earlier call has named."""
    if not isinstance(simulator, GymLikeEnv):
        raise ValueError(
            f"info= reads the info of a Gymnasium env, and a {type(simulator).__name__} has none. "
            "Leave info= out, and add the values to the env's observation_spec."
        )
    spec = simulator.observation_spec.clone()
    if GROUP in spec and not named_info(simulator):
        raise ValueError(
            f"info= needs the key {GROUP!r}, which is an observation of this env. Rename that observation."
        )
    for path in paths:
        if any(other != path and other[: len(path)] == path for other in paths):
            raise ValueError(f"info= names both {key_of(path)!r} and an entry inside it. Name only numbers.")
    reader = NamedInfo(paths, simulator.batch_size)
    if GROUP in spec:
        del spec[GROUP]
    simulator.observation_spec = spec.update(reader.info_spec)
    others = [each for each in simulator.info_dict_reader if not isinstance(each, NamedInfo)]
    simulator.info_dict_reader[:] = [*others, reader] if paths else others
    if isinstance(simulator, BatchEnv):
        _upstream.wrapped(simulator).info_paths = list(paths)


def named_info(simulator: EnvBase) -> list[InfoPath]:
    """The entries that `add_named_info` has given to `simulator`."""
    readers = simulator.info_dict_reader if isinstance(simulator, GymLikeEnv) else []
    return [path for reader in readers if isinstance(reader, NamedInfo) for path in reader.paths]


class InfoReader(default_info_dict_reader):
    """TorchRL's reader takes only arrays. This one also takes numbers, flags, and lists and dicts of those."""

    keys: list[NestedKey] | None

    def __call__(self, info_dict: Mapping[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        arrays = {key: self._as_array(key, value) for key, value in self._entries(info_dict, ())}
        numbers = {key: array for key, array in arrays.items() if array is not None}
        for key in (key for key in self.keys or () if key in arrays and key not in numbers):
            raise ValueError(f"The info's {key!r} holds no numbers, so it can't be a tensor. Leave that key out.")
        if self.keys is None:  # TorchRL's own choice takes no nested keys.
            self.keys = list(numbers)
        return super().__call__(numbers, tensordict)

    def _entries(self, info: Mapping[str, Any], path: Path) -> Iterator[tuple[NestedKey, Any]]:
        check_depth(path)
        for name, value in info.items():
            if isinstance(value, Mapping):
                yield from self._entries(value, (*path, name))
            elif not (self.keys is None and self.ignore_private and any(str(n).startswith("_") for n in (*path, name))):
                yield key_of((*path, name)), value

    def _as_array(self, key: NestedKey, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return value
        try:
            array = np.array(value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value)
        except ValueError:
            return None
        if array.dtype.kind not in "biufc":
            return None
        if self.info_spec is None or (spec := self.info_spec.get(key, None)) is None:
            return array
        cast = torch.from_numpy(array).to(spec.dtype).numpy()
        if cast.dtype.kind in "biu" and not np.array_equal(cast, array):
            raise ValueError(f"The info's {key!r} was a {spec.dtype} at first, and is now {value!r}. Keep it one type.")
        return cast


def accepting_python_values(reader: Any, ignore_private: bool) -> Any:
    """`reader`, or a new one, able to take Python's values if it is TorchRL's own."""
    if type(reader) is default_info_dict_reader:
        reader.__class__ = InfoReader
    return InfoReader(ignore_private=ignore_private) if reader is None else reader


def info_keys(simulator: EnvBase) -> list[NestedKey]:
    """The keys that `simulator`, or the first of its members, reads from a Gymnasium env's `info`."""
    if not isinstance(simulator, BatchedEnvBase):
        readers = simulator.info_dict_reader if isinstance(simulator, GymLikeEnv) else ()
    elif "Gym" in (simulator.meta_data[0] if isinstance(simulator.meta_data, list) else simulator.meta_data).env_str:
        if simulator.is_closed:
            simulator.start()
        readers = next(iter(simulator.info_dict_reader))
    else:
        readers = ()
    return spec_keys(*(getattr(reader, "info_spec", None) for reader in readers))
