"""The loop of the lean path, the collector's fast rollout: act, step, reset where needed, and stack the frames.

Data is passed as *values*: flat dicts of NumPy arrays, with a tuple as the key of a nested entry. (`as_leaf` and
`to_leaves` convert them to tensors.) A *frame* has a step's *inputs*, which are the root entries of TorchRL's
tensordict, and its *outcome*, which are the entries under `"next"`. A *source* is a simulator with its transforms,
which steps and resets on values. `LocalCollector` calls `run` once for each batch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.envs.utils import _aggregate_end_of_traj

from ..._transfer.paths import is_under, key_of, path_of
from .sources import Source
from .values import BATCH_SIZE, Values, as_leaf, as_value, leaves_of, stack, tensordict_of, to_leaves, to_values

MAX_PENDING_BYTES = 2**21
"""Frames are gathered up to this size before they are copied into the batch, since stacking many at once is quicker."""

_TRAJ_IDS = ("collector", "traj_ids")
_NO_VALUES: Values = {}


def run(
    step_env: EnvStep,
    inputs: Values,
    steps: int,
    act: Callable[[Values], Values],
    new_ids: Callable[[int], np.ndarray],
    columns: BatchWriter,
) -> Values:
    """Take `steps` steps, starting from `inputs`. Add their frames to `columns`, and return the next step's inputs."""
    for _ in range(steps):
        frame_inputs, outcome, inputs, has_ended = step_env(act(inputs))
        columns.add(frame_inputs, outcome)
        ended_count = np.count_nonzero(has_ended)
        if ended_count and _TRAJ_IDS in inputs:
            ids = inputs[_TRAJ_IDS].copy()  # Earlier frames share the old array.
            ids[has_ended.reshape(ids.shape)] = new_ids(int(ended_count))
            inputs[_TRAJ_IDS] = ids
    return inputs


def trajectory_id_allocator(lock: AbstractContextManager[Any], counter: Tensor) -> Callable[[int], np.ndarray]:
    """Return a function that takes a given number of new trajectory ids. `counter` contains the next free id."""
    next_free = counter.numpy()  # A 0-d array on the same memory, which worker processes may share.

    def take(count: int) -> np.ndarray:
        with lock:
            first = int(next_free)
            next_free[()] = first + count
        return np.arange(first, first + count)

    return take


class EnvStep(Protocol):
    """The equivalent of `env.step_and_maybe_reset` for values."""

    def __call__(self, inputs: Values) -> tuple[Values, Values, Values, np.ndarray]:
        """Return the frame's inputs and outcome, the next inputs, and a mask of the sub-envs whose trajectory ended."""


class StockEnvStep:
    """An `EnvStep` that converts to tensordicts and calls the env's own method. It works for any env, but is slow."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, inputs: Values) -> tuple[Values, Values, Values, np.ndarray]:
        frame, next_data = self._env.step_and_maybe_reset(tensordict_of(to_leaves(inputs), self._env.batch_size))
        frame_inputs = to_values(leaves_of(frame.exclude("next")))
        outcome = to_values(leaves_of(frame["next"]))
        next_inputs = to_values(leaves_of(next_data))
        if _TRAJ_IDS in inputs:
            next_inputs[_TRAJ_IDS] = inputs[_TRAJ_IDS]
        has_ended = _aggregate_end_of_traj(frame["next"], done_keys=self._env.done_keys)  # As TorchRL's collector does.
        return frame_inputs, outcome, next_inputs, has_ended.numpy()


class LeanEnvStep:
    """An `EnvStep` that steps and resets `source` in the place of `env`, and does the env's bookkeeping in NumPy."""

    def __init__(self, env: Any, source: Source) -> None:
        self._env = env
        self._source = source
        self._other_done_keys = [key for key in env.done_keys if key != "done"]
        self._reward_shapes = [(key, tuple(spec.shape)) for key, spec in env.full_reward_spec.items(True, True)]
        self._reward_keys = {key for key, _ in self._reward_shapes}
        # TorchRL's `step_mdp` *carries* these entries of an outcome over into the next step's inputs.
        step_mdp = env._step_mdp
        self._carried_keys = [*step_mdp.observation_keys, *step_mdp.done_keys]
        self._carried_keys += [key for key in step_mdp.reward_keys if key in step_mdp.state_keys]

        # A policy or a transform may add a key at any step. For speed, each key is classified only when it is new.
        self._seen_input_keys: set[NestedKey] = set()
        self._seen_outcome_keys: set[NestedKey] = set()
        self._uncarried_keys: list[NestedKey] = []
        # A recurrent policy *prefills* the outcome: it writes its state under "next". This maps ("next", key) to key.
        self._prefilled_keys: dict[NestedKey, NestedKey] = {}

    def __call__(self, inputs: Values) -> tuple[Values, Values, Values, np.ndarray]:
        if not inputs.keys() <= self._seen_input_keys:
            if any(_needs_stock_step(key) for key in inputs):
                return StockEnvStep(self._env)(inputs)
            self._prefilled_keys |= {key: key_of(key[1:]) for key in inputs if path_of(key)[0] == "next"}
            self._seen_input_keys.update(inputs)

        prefilled = _NO_VALUES
        if self._prefilled_keys:
            prefilled = {inner_key: inputs[key] for key, inner_key in self._prefilled_keys.items() if key in inputs}
        outcome = self._source.step(inputs, prefilled)
        if prefilled:
            inputs = {key: value for key, value in inputs.items() if key not in self._prefilled_keys}
            outcome = prefilled | outcome
        for key, shape in self._reward_shapes:
            if outcome[key].shape != shape:
                outcome[key] = outcome[key].reshape(shape)

        next_inputs = self._step_mdp(inputs, outcome)
        done = outcome["done"]
        done_count = np.count_nonzero(done)
        if done_count:
            reset_output = self._reset(done)
            if done_count == done.size:
                next_inputs = next_inputs | reset_output
            else:
                next_inputs = _merge_partial_reset(next_inputs, reset_output, self._per_sub_env(done))

        # A transform may set "truncated" without "done". TorchRL then starts a new trajectory, but doesn't reset.
        has_ended = done
        for key in self._other_done_keys:
            has_ended = has_ended | outcome[key]
        if has_ended.size != self._source.shape.numel():
            has_ended = self._per_sub_env(has_ended)
        return inputs, outcome, next_inputs, has_ended

    def _step_mdp(self, inputs: Values, outcome: Values) -> Values:
        """Return the next step's inputs: `inputs` less any old reward, updated with what `outcome` carries over."""
        if not outcome.keys() <= self._seen_outcome_keys:
            self._seen_outcome_keys.update(outcome)
            self._uncarried_keys = [key for key in self._seen_outcome_keys if not self._is_carried(key)]
        # Most keys are carried, so it is quickest to take them all, and then to undo that for the few others.
        next_inputs = inputs | outcome
        for key in self._uncarried_keys:
            if key in inputs and key not in self._reward_keys:
                next_inputs[key] = inputs[key]
            else:
                next_inputs.pop(key, None)
        return next_inputs

    def _is_carried(self, key: NestedKey) -> bool:
        if path_of(key)[-1] == BATCH_SIZE:  # A nested tensordict's batch size is carried if that tensordict is.
            key = path_of(key)[:-1]
        return key in self._carried_keys or any(is_under(carried, key) for carried in self._carried_keys)

    def _reset(self, done: np.ndarray) -> Values:
        """Reset the sub-envs that are `done`. If one is done again at once, TorchRL decides whether that's an error."""
        reset_output = self._source.reset(done)
        if np.count_nonzero(reset_output["done"]):
            reset_data = tensordict_of(to_leaves(reset_output), self._source.shape)
            request = tensordict_of({"_reset": as_leaf(done)}, self._source.shape)
            request.update(reset_data.select(*self._env.done_keys))
            self._env._reset_check_done(request, reset_data)
        return reset_output

    def _per_sub_env(self, flags: np.ndarray) -> Any:
        """Reduce `flags` to the env's batch size: true for each sub-env that has any flag set."""
        return flags.reshape(*self._source.shape, -1).any(-1)


def _needs_stock_step(key: NestedKey) -> bool:
    """Whether `key` is a mask for a partial step or reset, or is a `"next"` entry that couldn't be flattened."""
    return key == "next" or path_of(key)[-1] in ("_step", "_reset")


def _merge_partial_reset(inputs: Values, reset_output: Values, mask: np.ndarray) -> Values:
    """Return `inputs` with `reset_output` for the sub-envs in `mask`. What either lacks counts as 0, as in TorchRL."""
    entries = reset_output | inputs
    max_ndim = max(getattr(value, "ndim", 0) for value in entries.values())
    # For each number of dimensions, `mask` with trailing dimensions of size 1, so that it broadcasts.
    masks = {ndim: mask.reshape(mask.shape + (1,) * (ndim - mask.ndim)) for ndim in range(mask.ndim, max_ndim + 1)}
    merged = dict(inputs)
    for key, value in entries.items():
        if key == _TRAJ_IDS or type(value) is torch.Size:
            merged[key] = value
        elif type(value) is np.ndarray:
            merged[key] = value.copy("K") if key in inputs else np.zeros_like(value)
            np.copyto(merged[key], reset_output.get(key, 0), casting="unsafe", where=masks[value.ndim])
        elif isinstance(value, Tensor):  # NumPy lacks its dtype.
            merged[key] = torch.where(as_leaf(masks[value.ndim]), reset_output.get(key, 0), inputs.get(key, 0))
        elif isinstance(value, TensorDictBase) or not is_non_tensor(value):  # A lazy stack or a tensorclass.
            merged[key] = value.masked_fill(as_leaf(mask if key in inputs else ~mask), 0)
            if key in reset_output and not is_non_tensor(value):
                merged[key] = reset_output[key].where(as_leaf(mask), merged[key], pad=0)
    return merged


class BatchWriter:
    """Stacks frames, key by key, into a batch whose last dimension is time.

    Args:
        shape: The env's batch size.
        into: A preallocated batch, of which only the existing keys are filled. With `None`, a new batch is made.
    """

    def __init__(self, shape: torch.Size, into: TensorDictBase | None) -> None:
        self._shape = shape
        self._into = into
        self._into_leaves = {} if into is None else leaves_of(into)
        self._pending: list[tuple[Values, Values]] = []
        self._written_count = 0
        # Only preallocated tensors can be filled piece by piece. Otherwise all frames are stacked at the end.
        self._max_pending = sys.maxsize
        if into is not None and all(type(leaf) in (Tensor, torch.Size) for leaf in self._into_leaves.values()):
            batch_bytes = sum(leaf.nbytes for leaf in self._into_leaves.values() if type(leaf) is Tensor)
            self._max_pending = max(1, MAX_PENDING_BYTES * into.shape[-1] // batch_bytes)

    def add(self, inputs: Values, outcome: Values) -> None:
        """Add the frame of one step."""
        # Only earlier frames are written here. The policy may still edit this outcome's arrays in place, as its next
        # inputs, and TorchRL's batch would show that edit.
        if len(self._pending) == self._max_pending:
            self.write()
        self._pending.append((inputs, outcome))

    def write(self) -> TensorDictBase:
        """Write the pending frames into the batch, and return the batch."""
        inputs, outcomes = zip(*self._pending, strict=True)
        batch = TensorDict(batch_size=(*self._shape, len(inputs))) if self._into is None else self._into
        self._write_rows(batch, (), inputs)
        self._write_rows(batch, ("next",), outcomes)
        self._written_count += len(inputs)
        self._pending = []
        return batch

    def _write_rows(self, batch: TensorDictBase, prefix: tuple[str, ...], rows: Sequence[Values]) -> None:
        """Stack each key that all `rows` have, and store the result under `prefix` in `batch`."""
        time_axis = len(self._shape)
        all_sub_envs = (slice(None),) * time_axis
        times = slice(self._written_count, self._written_count + len(rows))
        keys = set(rows[0]).intersection(*rows)
        # A nested tensordict with more dimensions, such as one for agents, has its batch size under a `BATCH_SIZE` key.
        group_sizes = {key: rows[0][key] for key in keys if type(rows[0][key]) is torch.Size}
        for key in keys - group_sizes.keys():
            column = [row[key] for row in rows]
            batch_key = (*prefix, *path_of(key)) if prefix else key
            target = self._into_leaves.get(batch_key)
            if type(target) is Tensor:
                stack(column, time_axis, out=as_value(target)[*all_sub_envs, times])
            elif self._into is None or batch.get(batch_key, None) is not None:
                batch.set(batch_key, as_leaf(stack(column, time_axis)))
        if self._into is None:
            for key in sorted(group_sizes, key=len):  # Outer tensordicts come first.
                group = batch[*prefix, *key[:-1]]
                group.batch_size = (*batch.shape, *group_sizes[key][time_axis:])
