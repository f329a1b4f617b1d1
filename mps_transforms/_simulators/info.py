"""Putting entries of a Gymnasium env's `info` dict into the tensordict that a step returns.

There are two ways. `mps_ready(..., info=[...])` names single numbers, which `NamedInfo` reads, each by its *path*, such
as `("episode", "r")`. Or the user sets TorchRL's default info reader on the env, which `InfoReader` extends to plain
Python values. A *simulator* is the TorchRL env beneath all transforms, such as a `GymEnv`.
"""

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

INFO_KEY = "info"
"""The key under which the data has the entries that `info=` names."""

# Values of NumPy's `dtype.kind`: bool, signed and unsigned integer, float and complex.
_INTEGER_KINDS = "biu"
_NUMERIC_KINDS = "biufc"


class NamedInfo(BaseInfoDictReader):
    """Reads the entries at `paths` as one float32 for each env, or NaN where an env's `info` lacks the entry."""

    def __init__(self, paths: Sequence[InfoPath], batch_size: torch.Size) -> None:
        self.paths = list(paths)
        self._batch_size = batch_size

    @property
    def info_spec(self) -> Composite:
        leaves = {(INFO_KEY, *path): Unbounded((*self._batch_size, 1), dtype=torch.float32) for path in self.paths}
        return Composite(leaves, shape=self._batch_size)

    def read(self, info: Mapping[str, Any]) -> dict[NestedKey, np.ndarray]:
        """Map the tensordict key of each entry to an array of shape `(*batch_size, 1)`."""
        if self._batch_size:
            return {(INFO_KEY, *path): read_column(info, path, self._batch_size[0])[:, None] for path in self.paths}
        return {(INFO_KEY, *path): np.array([read_number(info, path)], np.float32) for path in self.paths}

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
    if INFO_KEY in spec and not named_info(simulator):
        raise ValueError(
            f"info= needs the key {INFO_KEY!r}, which is an observation of this env. Rename that observation."
        )
    for path in paths:
        is_prefix_of_another = any(other != path and other[: len(path)] == path for other in paths)
        if is_prefix_of_another:
            raise ValueError(f"info= names both {key_of(path)!r} and an entry inside it. Name only numbers.")
    reader = NamedInfo(paths, simulator.batch_size)
    if INFO_KEY in spec:
        del spec[INFO_KEY]
    simulator.observation_spec = spec.update(reader.info_spec)
    others = [each for each in simulator.info_dict_reader if not isinstance(each, NamedInfo)]
    simulator.info_dict_reader[:] = [*others, reader] if paths else others
    if isinstance(simulator, BatchEnv):  # This package's vector env passes on only the entries that it is told of.
        _upstream.wrapped(simulator).info_paths = list(paths)


def named_info(simulator: EnvBase) -> list[InfoPath]:
    """Return the paths that `add_named_info` has given to `simulator`."""
    paths = []
    if isinstance(simulator, GymLikeEnv):
        for reader in simulator.info_dict_reader:
            if isinstance(reader, NamedInfo):
                paths += reader.paths
    return paths


class InfoReader(default_info_dict_reader):
    """TorchRL's default info reader, extended from arrays to Python numbers and bools, and lists and dicts of them."""

    keys: list[NestedKey] | None  # The keys to read. If it is `None`, the first call chooses all numeric entries.

    def __call__(self, info_dict: Mapping[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        arrays = {key: self._as_array(key, value) for key, value in self._leaves(info_dict, ())}
        numeric_arrays = {key: array for key, array in arrays.items() if array is not None}
        if self.keys is None:  # The base class would choose too, but it would leave out nested keys.
            self.keys = list(numeric_arrays)
        for key in self.keys:
            if key in arrays and key not in numeric_arrays:
                raise ValueError(f"The info's {key!r} holds no numbers, so it can't be a tensor. Leave that key out.")
        return super().__call__(numeric_arrays, tensordict)

    def _leaves(self, info: Mapping[str, Any], parent_path: Path) -> Iterator[tuple[NestedKey, Any]]:
        """Yield the key and the value of each leaf of the nested dict `info`."""
        check_depth(parent_path)
        skips_private = self.keys is None and self.ignore_private  # Keys that the user has listed are always read.
        for name, value in info.items():
            path = (*parent_path, name)
            if isinstance(value, Mapping):
                yield from self._leaves(value, path)
            elif not (skips_private and any(str(part).startswith("_") for part in path)):
                yield key_of(path), value

    def _as_array(self, key: NestedKey, value: Any) -> Any:
        """Convert `value` to a NumPy array, or return `None` if it isn't numeric.

        A Python value may be an int at one step and a float at the next, so it is cast to the dtype of its spec.
        """
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC_KINDS:
            return value
        try:
            array = np.array(value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value)
        except ValueError:  # Such as a list of lists that differ in length.
            return None
        if array.dtype.kind not in _NUMERIC_KINDS:
            return None
        spec = None if self.info_spec is None else self.info_spec.get(key, None)
        if spec is None:
            return array
        converted = torch.from_numpy(array).to(spec.dtype).numpy()
        if converted.dtype.kind in _INTEGER_KINDS and not np.array_equal(converted, array):
            raise ValueError(f"The info's {key!r} was a {spec.dtype} at first, and is now {value!r}. Keep it one type.")
        return converted


def upgrade_info_reader(reader: Any, ignore_private: bool) -> Any:
    """Return the reader to use in place of `reader`, which is a new `InfoReader` if `reader` is `None`.

    TorchRL's default reader becomes an `InfoReader` in place, since the user may hold it. Any other is left as it is.
    """
    if reader is None:
        return InfoReader(ignore_private=ignore_private)
    if type(reader) is default_info_dict_reader:
        reader.__class__ = InfoReader
    return reader


def info_keys(simulator: EnvBase) -> list[NestedKey]:
    """Return the keys that `simulator`, or its first sub-env, reads from a Gymnasium env's `info`."""
    return spec_keys(*(getattr(reader, "info_spec", None) for reader in _info_readers(simulator)))


def _info_readers(simulator: EnvBase) -> Sequence[Any]:
    if not isinstance(simulator, BatchedEnvBase):
        return simulator.info_dict_reader if isinstance(simulator, GymLikeEnv) else ()
    # Asking a sub-env for an attribute that it lacks is an error. The sub-envs may be in other processes, so tell
    # their class from `env_str`, which is the `str` of a sub-env.
    metadata = simulator.meta_data[0] if isinstance(simulator.meta_data, list) else simulator.meta_data
    if "Gym" not in metadata.env_str:
        return ()
    if simulator.is_closed:
        simulator.start()
    readers_by_sub_env = simulator.info_dict_reader
    return next(iter(readers_by_sub_env))
