"""Reading the numbers that `mps_ready(..., info=[...])` names from the `info` dict of a Gymnasium env or vector env.

An entry is named by its path, such as `("episode", "r")` for `info["episode"]["r"]`. An absent entry reads as NaN.
This module imports no PyTorch, because the small child processes that step a batch's envs use it too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

InfoPath = tuple[str, ...]

_REAL_KINDS = "biuf"  # Values of NumPy's `dtype.kind`: bool, signed and unsigned integer, and float.


def read_number(info: Any, path: InfoPath) -> float:
    """Read the entry at `path` in the `info` of one env."""
    value = info
    for name in path:
        if not isinstance(value, dict) or name not in value:
            return math.nan
        value = value[name]
    return value if type(value) is float else _as_number(value, path)


def read_column(info: Mapping[str, Any], path: InfoPath, count: int) -> np.ndarray:
    """Read the entry at `path` in the `info` of a vector env of `count` envs, as one float32 for each env."""
    column = _read_masked(info, path, count)
    if "final_info" in info:  # Some envs have ended and reset themselves. Their last step's entries are there.
        has_ended = info.get("_final_info", False)
        column = np.where(has_ended, _read_masked(info["final_info"], path, count), column)
    return column


def _read_masked(info: Any, path: InfoPath, count: int) -> np.ndarray:
    """Read a float32 per env. Beside an entry `name`, `info` may have a mask `_name` of the envs that have it."""
    has_entry: Any = True  # It becomes an array if any level of the path has a mask.
    values = info
    for name in path:
        if not isinstance(values, dict) or name not in values:
            return np.full(count, np.nan, np.float32)
        has_entry = has_entry & values.get(f"_{name}", True)
        values = values[name]
    if not isinstance(values, np.ndarray | list | tuple) or np.shape(values)[:1] != (count,):
        _refuse_non_number(values, path)
    if not (isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in _REAL_KINDS):
        # Convert the values one by one. An env that lacks the entry may have a placeholder, such as `None`.
        pairs = zip(values, np.broadcast_to(has_entry, count), strict=True)
        return np.array([_as_number(value, path) if is_there else np.nan for value, is_there in pairs], np.float32)
    column = values.astype(np.float32)
    if has_entry is not True:
        column[~has_entry] = np.nan
    return column


def _as_number(value: Any, path: InfoPath) -> float:
    """Convert a number, a bool, or an array or a tensor with one element, to a float. Refuse anything else."""
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float):
        _refuse_non_number(value, path)
    return float(value)


def _refuse_non_number(value: Any, path: InfoPath) -> NoReturn:
    name = path[0] if len(path) == 1 else path
    if isinstance(value, Mapping) and value:
        repair = f"Name one of its entries, as in info=[{(*path, next(iter(value)))!r}]."
    else:
        repair = "Leave it out of info=, or convert it in a Gymnasium wrapper."
    raise ValueError(f"The info entry {name!r} must be one number for each env, and it is {value!r:.80}. {repair}")
