"""Finding out whether a function seeds the env that it makes. No env keeps a record of that."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from numbers import Integral
from types import FrameType

import torch

from .._transfer.users_code import watching_calls

_TAKE_A_SEED = frozenset({"set_seed", "reset", "make_gymnasium"})  # TorchRL's, Gymnasium's and EnvPool's.


def new_seed() -> int:
    """One that `torch.manual_seed` decides."""
    return int(torch.randint(2**31, ()))


@contextlib.contextmanager
def seeds_given() -> Iterator[list[int]]:
    """Yield a list that gets each seed given to an env within the block, less those that it passes on to members."""
    seeds: list[int] = []

    def note(frame: FrameType) -> None:
        seed = _seed_in(frame)
        if seed is not None and all(_seed_in(caller) is None for caller, _ in traceback.walk_stack(frame.f_back)):
            seeds.append(seed)

    with watching_calls(note):
        yield seeds


def _seed_in(frame: FrameType) -> int | None:
    if frame.f_code.co_name not in _TAKE_A_SEED:
        return None
    seed = (
        {**options, **frame.f_locals}.get("seed") if type(options := frame.f_locals.get("kwargs", {})) is dict else None
    )
    return int(seed) if isinstance(seed, Integral) else None
