"""The lean loop."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from ... import _upstream
from ..._transfer.paths import is_under, path_of
from .stack import Source
from .steps import Step
from .values import BATCH_SIZE, Values, as_leaf, as_value, leaves_of, stack, tensordict_of, to_leaves, to_values

# The batch's memory, which the lean loop fills.


HELD_BYTES = 2**21
"""Frames wait for their place in the batch until they have this size. Stacking many at once is quicker."""


class Columns:
    """A batch with time last. It fills the keys that `into` has, or makes its own."""

    def __init__(self, shape: torch.Size, into: TensorDictBase | None) -> None:
        self._shape, self._into, self._written, self._most = shape, into, 0, sys.maxsize
        self._frames: list[tuple[Values, Values]] = []
        self._places = {} if into is None else leaves_of(into)
        if into is not None and all(type(leaf) in (Tensor, torch.Size) for leaf in self._places.values()):
            size = sum(leaf.nbytes for leaf in self._places.values() if type(leaf) is Tensor)
            self._most = max(1, HELD_BYTES * into.shape[-1] // size)

    def add(self, now: Values, outcome: Values) -> None:
        """Take a frame. Its outcome is the policy's next input, which that may edit, so it is stored later."""
        if len(self._frames) == self._most:
            self.write()
        self._frames.append((now, outcome))

    def write(self) -> TensorDictBase:
        """Store the frames that wait, and return the batch."""
        (nows, outcomes), into, axis = zip(*self._frames, strict=True), self._into, len(self._shape)
        batch = TensorDict(batch_size=(*self._shape, len(nows))) if into is None else into
        now = (*[slice(None)] * axis, slice(self._written, self._written + len(nows)))
        for prefix, rows in (((), nows), (("next",), outcomes)):
            keys = set(rows[0]).intersection(*rows)
            sizes = {key: rows[0][key] for key in keys if type(rows[0][key]) is torch.Size}
            for key in keys - sizes.keys():
                column = [row[key] for row in rows]
                if type(place := self._places.get((*prefix, *path_of(key)) if prefix else key)) is Tensor:
                    stack(column, axis, as_value(place)[now])
                elif into is None or into.get((*prefix, key), None) is not None:
                    batch.set((*prefix, key), as_leaf(stack(column, axis)))
            for key in sorted(sizes, key=len) if into is None else ():
                batch[(*prefix, *key[:-1])].batch_size = (*batch.shape, *sizes[key][axis:])
        self._written, self._frames = self._written + len(nows), []
        return batch


# From an action to the next step's input: part by part, or by the env's own `step_and_maybe_reset`.


FLAGS = ("done", "terminated", "truncated")
TRAJECTORY = ("collector", "traj_ids")


class Advance(Protocol):
    def __call__(self, now: Values) -> tuple[Values, Values, Values, np.ndarray]:
        """A step's input and its outcome, the next step's input, and where a trajectory has ended."""


class Whole:
    """TorchRL steps and resets."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, now: Values) -> tuple[Values, Values, Values, np.ndarray]:
        stepped, following = self._env.step_and_maybe_reset(tensordict_of(to_leaves(now), self._env.batch_size))
        given, outcome, after = (
            to_values(leaves_of(each)) for each in (stepped.exclude("next"), stepped["next"], following)
        )
        after |= {TRAJECTORY: now[TRAJECTORY]} if TRAJECTORY in now else {}
        return given, outcome, after, _upstream.ends_of_trajectories(self._env, stepped["next"]).numpy()


class InParts:
    """`source` steps and resets in the place of `env`."""

    def __init__(self, env: Any, source: Source) -> None:
        self._env, self._source, self._carried = env, source, _upstream.carried_keys(env)
        self._flags = [key for key in env.done_keys if key != "done"]
        self._rewards = [(key, tuple(spec.shape)) for key, spec in env.full_reward_spec.items(True, True)]
        self._inputs: set[NestedKey] = set()  # The keys that have been seen, and what is special about some.
        self._outputs: set[NestedKey] = set()
        self._ahead: dict[NestedKey, NestedKey] = {}
        self._dropped: list[NestedKey] = []

    def __call__(self, now: Values) -> tuple[Values, Values, Values, np.ndarray]:
        if not now.keys() <= self._inputs:
            if any(key == "next" or path_of(key)[-1] in ("_step", "_reset") for key in now):
                return Whole(self._env)(now)
            self._ahead |= {key: key[1] if len(key) == 2 else key[1:] for key in now if path_of(key)[0] == "next"}
            self._inputs.update(now)
        ahead = self._ahead and {name: now[key] for key, name in self._ahead.items() if key in now}
        outcome = self._source.step(now, ahead)
        if ahead:
            now, outcome = {key: value for key, value in now.items() if key not in self._ahead}, ahead | outcome
        ends = done = outcome["done"]
        following = self._following(now, outcome)
        if ended := np.count_nonzero(done):
            fresh = self._reset(done)
            following = following | fresh if ended == done.size else _merged(following, fresh, self._members(done))
        for key in self._flags:  # A truncation may leave `done` alone. That starts a trajectory, but no episode.
            ends = ends | outcome[key]
        return now, outcome, following, ends if ends.size == self._source.shape.numel() else self._members(ends)

    def _following(self, now: Values, outcome: Values) -> Values:
        for key, shape in self._rewards:
            if outcome[key].shape != shape:
                outcome[key] = outcome[key].reshape(shape)
        if not outcome.keys() <= self._outputs:
            self._outputs.update(outcome)
            self._dropped = [key for key in self._outputs if not self._is_carried(key)]
        following = now | outcome
        for key in self._dropped:
            if key in now and key not in dict(self._rewards):
                following[key] = now[key]
            else:
                following.pop(key, None)
        return following

    def _is_carried(self, key: NestedKey) -> bool:
        if path_of(key)[-1] == BATCH_SIZE:
            key = path_of(key)[:-1]
        return key in self._carried or any(is_under(each, key) for each in self._carried)

    def _reset(self, done: np.ndarray) -> Values:
        fresh = self._source.reset(done)
        if np.count_nonzero(fresh["done"]):
            request, shape = {"_reset": as_leaf(done)}, self._source.shape
            _upstream.check_reset(self._env, tensordict_of(request, shape), tensordict_of(to_leaves(fresh), shape))
        return fresh

    def _members(self, flags: np.ndarray) -> Any:
        return flags.reshape(*self._source.shape, -1).any(-1)


def _merged(now: Values, fresh: Values, mask: np.ndarray) -> Values:
    """`now`, with `fresh` for the members in `mask`. What a reset lacks becomes 0 for them, as in TorchRL."""
    merged = dict(now)
    most_dims = max(getattr(value, "ndim", 0) for value in (fresh | now).values())
    masks = {ndim: mask.reshape(mask.shape + (1,) * (ndim - mask.ndim)) for ndim in range(mask.ndim, most_dims + 1)}
    for key, value in (fresh | now).items():
        if key == TRAJECTORY or type(value) is torch.Size:
            merged[key] = value
        elif type(value) is np.ndarray:
            merged[key] = copy = value.copy("K") if key in now else np.zeros_like(value)
            np.copyto(copy, fresh.get(key, 0), "unsafe", where=masks[value.ndim])
        elif isinstance(value, Tensor):
            merged[key] = torch.where(as_leaf(masks[value.ndim]), fresh.get(key, 0), now.get(key, 0))
        elif isinstance(value, TensorDictBase) or not is_non_tensor(value):
            merged[key] = value.masked_fill(as_leaf(mask), 0)
    return merged


def run(
    advance: Advance, now: Values, steps: int, act: Step, new_ids: Callable[[int], np.ndarray], columns: Columns
) -> Values:
    """Put `steps` steps from `now` into `columns`, and return where the next step starts."""
    for _ in range(steps):
        given, outcome, now, ends = advance(act(now))
        columns.add(given, outcome)
        if (ended := np.count_nonzero(ends)) and TRAJECTORY in now:
            now[TRAJECTORY] = ids = now[TRAJECTORY].copy()
            ids[ends.reshape(ids.shape)] = new_ids(int(ended))
    return now


def id_source(lock: AbstractContextManager[Any], counter: Tensor) -> Callable[[int], np.ndarray]:
    """A function that takes so many trajectory ids from a collector's `counter`."""
    free = counter.numpy()

    def take(number: int) -> np.ndarray:
        with lock:
            free[()] = (first := int(free)) + number
        return np.arange(first, first + number)

    return take
