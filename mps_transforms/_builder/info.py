"""Reading a Gymnasium env's `info`, which may hold any Python value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import EnvBase, GymLikeEnv, default_info_dict_reader
from torchrl.envs.batched_envs import BatchedEnvBase

from .._transfer.paths import Path, check_depth, key_of
from .._transfer.trees import spec_keys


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


def forgiving(reader: Any, ignore_private: bool) -> Any:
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
