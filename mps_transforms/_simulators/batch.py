"""`SimulatorBatch`: the Gymnasium vector env that `mps_ready(..., num_envs=n)` builds, in any number of processes.

A *simulator* is one Gymnasium env of the batch. The simulators are divided into *blocks*, one for each process. This
process steps the first block, while a *helper*, which is a child process, steps each of the others. Importing this
module imports Gymnasium.
"""

from __future__ import annotations

import copy
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from . import block
from .block import Block, Outcome
from .helper import Helper, pickle_call
from .info_values import InfoPath
from .wrappers import WrapperStats, read_stats, wrappers_of, write_stats

_HOW_TO_REACH = (
    "The simulators of a batch may live in other processes. Read or edit them with a function: "
    "env.map_simulators(lambda simulator: ...)."
)


class SimulatorBatch(VectorEnv):
    """A vector env of `count` envs, each made by `make`. `example` is such an env, and only shows the spaces.

    No env resets by itself: the caller passes a `reset_mask`. After `close`, the next use makes the envs again.

    Attributes:
        make: The function that makes one env.
        wrappers: The Gymnasium wrappers that may change an env's observations or actions. `export_policy` names them.
        info_paths: The entries of the envs' `info` that steps and resets report. All others are dropped.
        is_edited: Whether `map_simulators` has been called. Making the envs again could then lose an edit.
    """

    autoreset_mode = AutoresetMode.DISABLED
    _is_built = False  # Once it is true, `__setattr__` refuses new attributes.

    def __init__(self, make: Callable[[], gymnasium.Env], example: gymnasium.Env, count: int, processes: int) -> None:
        self.num_envs = count
        self.processes = processes
        self.single_observation_space = example.observation_space
        self.single_action_space = example.action_space
        self.observation_space = batch_space(example.observation_space, count)
        self.action_space = batch_space(example.action_space, count)
        self.metadata = {**example.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = example.render_mode
        self.info_paths: list[InfoPath] = []
        self.is_edited = False
        self.make = make
        self.wrappers = wrappers_of(example)
        edges = [count * index // processes for index in range(processes + 1)]
        self._slices = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self._own_block: Block | None = None
        self._helpers: list[Helper] = []
        self._has_stats = bool(read_stats(example))
        self._stats_at_close: list[WrapperStats] = []  # The envs get these back when they are made again.
        self._start()
        self._is_built = True

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env. In a list of actions, `None` leaves that env standing still."""
        if isinstance(actions, dict | tuple):
            actions = list(iterate(self.action_space, actions))
        elif isinstance(actions, np.ndarray) and isinstance(self.single_action_space, gymnasium.spaces.Discrete):
            actions = actions.ravel().tolist()  # Some envs use the action as an index, which must be Python's int.
        outcome = self._concatenate(self._call_blocks("step", actions))
        # An env with several objectives has a vector of rewards. Any other has one, which needs no dimension.
        rewards = outcome.rewards[:, 0] if outcome.rewards.shape[1] == 1 else outcome.rewards
        return outcome.observations, rewards, outcome.terminated, outcome.truncated, self._as_info(outcome.info)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the envs in `options["reset_mask"]`, or all. `seed` is the first env's seed, or a list of seeds."""
        options = dict(options or {})
        mask = options.pop("reset_mask", [True] * self.num_envs)
        common: dict[str, Any] = {"options": options} if options else {}
        requests = [common if is_chosen else None for is_chosen in mask]
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            for index in np.flatnonzero(mask).tolist():
                requests[index] = {**common, "seed": seeds[index]}
        outcome = self._concatenate(self._call_blocks("reset", requests))
        return outcome.observations, self._as_info(outcome.info)

    def render(self) -> tuple[Any, ...]:
        return tuple(self._map(_render, [()] * self.num_envs))

    def map_simulators(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Call `function` with each env and its arguments, in the process where that env lives."""
        self._ensure_started()
        self.is_edited = True
        return self._map(function, arguments)

    def read_stats(self) -> list[WrapperStats]:
        """Copy the statistics of each env's `NormalizeObservation` and `NormalizeReward`, also after `close`."""
        if self._own_block is None or not self._has_stats:
            return self._stats_at_close
        return self._map(read_stats, [()] * self.num_envs)

    def write_stats(self, stats: list[WrapperStats]) -> None:
        """Give each env's normalising wrappers these statistics."""
        if self._own_block is None:
            self._stats_at_close = stats
        else:
            self._map(write_stats, [(each,) for each in stats])

    def close(self, **kwargs: Any) -> None:
        """Close the envs and end the helpers."""
        own_block = self._own_block
        helpers = self._helpers
        try:
            if all(helper.can_answer() for helper in helpers):  # A helper that is stuck or dead couldn't answer.
                self._stats_at_close = self.read_stats()
        finally:
            self._own_block = None
            self._helpers = []
            for helper in helpers:
                helper.close()
            if own_block is not None:
                own_block.close()

    def _ensure_started(self) -> Block:
        """Return this process's block. If the batch was closed, make the envs again first."""
        if self._own_block is not None:
            return self._own_block
        if self.is_edited:
            raise RuntimeError(
                "This batch was closed, which discarded its simulators and whatever map_simulators changed in them. "
                "Keep it open with collector.shutdown(close_env=False), or make a new one with mps_ready."
            )
        return self._start()

    def _start(self) -> Block:
        """Start the helpers, make the envs in all processes at the same time, and return this process's block."""
        own_slice, *helper_slices = self._slices
        helpers = [Helper(f"the helper for envs {each.start} to {each.stop - 1}") for each in helper_slices]
        try:
            for helper, envs in zip(helpers, helper_slices, strict=True):
                helper.ask(cloudpickle.dumps(("start", (self.make, envs.stop - envs.start))))
            own_block = Block(self.make, own_slice.stop)
            for helper in helpers:
                helper.answer()
        except BaseException:
            for helper in helpers:
                helper.close()
            raise
        self._own_block = own_block
        self._helpers = helpers
        if self._stats_at_close:
            self.write_stats(self._stats_at_close)
        return own_block

    def _call_blocks(self, method: str, values: Any) -> list[Outcome]:
        """Call `step` or `reset` of all blocks at the same time, each with its own part of `values`."""
        own_block = self._ensure_started()
        for helper, envs in zip(self._helpers, self._slices[1:], strict=True):
            helper.ask(pickle.dumps((method, (values[envs], self.info_paths)), pickle.HIGHEST_PROTOCOL))
        own_outcome = getattr(own_block, method)(values[self._slices[0]], self.info_paths)
        return [own_outcome, *(helper.answer() for helper in self._helpers)]

    def _map(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Call `function(env, *env_arguments)` for each env in its own process, and return the results in order."""
        own_block = self._ensure_started()
        # All requests are pickled first, so that a function which can't be sent changes no env.
        requests = [pickle_call("map", function, arguments[envs]) for envs in self._slices[1:]]
        for helper, request in zip(self._helpers, requests, strict=True):
            helper.ask(request)
        own_arguments = copy.deepcopy(arguments[self._slices[0]])  # A helper gets copies, so this block must too.
        results = own_block.map(function, own_arguments)
        for helper in self._helpers:
            results += helper.answer()
        return results

    def _concatenate(self, outcomes: list[Outcome]) -> Outcome:
        """Join the outcomes of all blocks, field by field. A field is `None` in all of them or in none."""
        if len(outcomes) == 1:
            return outcomes[0]
        observations, *other_fields = zip(*outcomes, strict=True)
        others: list[Any] = [None if parts[0] is None else np.concatenate(parts) for parts in other_fields]
        return Outcome(block.concatenate(self.single_observation_space, observations), *others)

    def _as_info(self, columns: Any) -> dict[str, Any]:
        """Turn an array with a column for each of `info_paths` into a vector env's `info`: nested dicts of arrays."""
        info: dict[str, Any] = {}
        for index, path in enumerate(self.info_paths):
            group = info
            for name in path[:-1]:
                group = group.setdefault(name, {})
            group[path[-1]] = columns[:, index]
        return info

    def __getstate__(self) -> dict[str, Any]:
        if self.processes > 1:
            raise TypeError("An env with processes= can't be copied or pickled. Make another with mps_ready.")
        return vars(self)

    def __del__(self) -> None:
        """Do nothing, since a helper ends when it is garbage-collected. `VectorEnv` would `close`, which may block."""

    # Only `map_simulators` reaches the simulators. Attributes and indexing are refused, because they could reach only
    # the envs of this process.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A batch has no attribute {name!r}. {_HOW_TO_REACH}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and not hasattr(self, name):
            raise AttributeError(f"Setting {name!r} on a batch wouldn't reach its simulators. {_HOW_TO_REACH}")
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(f"A batch can't be indexed or iterated. {_HOW_TO_REACH}")


def _render(env: gymnasium.Env) -> Any:
    return env.render()
