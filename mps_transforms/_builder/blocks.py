"""The simulators of a batch, shared among this process and its helpers, which step in lockstep."""

from __future__ import annotations

import bisect
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cloudpickle

from .block import Block, joined
from .helper import Helper


class Blocks:
    """`count` envs that `make` makes, in so many `processes`. They start on first use, and again after `close`."""

    def __init__(self, make: Callable[[], Any], count: int, processes: int) -> None:
        self._make, self.count, self.processes = make, count, processes
        edges = [count * index // processes for index in range(processes + 1)]
        self._ranges = list(itertools.starmap(range, itertools.pairwise(edges)))
        self._recipes = [cloudpickle.dumps((make, len(members))) for members in self._ranges[1:]]
        self._own: Block | None = None
        self._helpers: list[Helper] = []

    def step(self, actions: Any) -> tuple[Any, ...]:
        results = self._each("step", [(actions[members.start : members.stop],) for members in self._ranges])
        return tuple(map(joined, zip(*results, strict=True)))

    def reset(self, indices: Sequence[int]) -> Any:
        """The new observations of the members at `indices`, which ascend."""
        shares = [[index - members.start for index in indices if index in members] for members in self._ranges]
        return joined(self._each("reset", [(share,) if share else None for share in shares]))

    def one(self, name: str, index: int, *args: Any) -> Any:
        """What the method `name` of its block gives for the member at `index`."""
        block = bisect.bisect(self._ranges, index, key=lambda members: members.start) - 1
        given = (index - self._ranges[block].start, *args)
        return self._each(name, [given if each == block else None for each in range(len(self._ranges))])[0]

    def close(self) -> None:
        (own, self._own), (helpers, self._helpers) = (self._own, None), (self._helpers, [])
        for helper in helpers:
            helper.close()
        if own is not None:
            own.close()

    def _each(self, name: str, arguments: Sequence[tuple[Any, ...] | None]) -> list[Any]:
        """Have each block that has arguments call its method `name`, all at once."""
        own = self._own or self._start()
        asked = [(helper, args) for helper, args in zip(self._helpers, arguments[1:], strict=True) if args is not None]
        for helper, args in asked:
            helper.ask((cloudpickle if name == "call" else pickle).dumps((name, args), pickle.HIGHEST_PROTOCOL))
        results = [] if arguments[0] is None else [getattr(own, name)(*arguments[0])]
        return results + [helper.answer() for helper, _ in asked]

    def _start(self) -> Block:
        helpers = list(map(Helper, self._ranges[1:]))
        try:
            for helper, recipe in zip(helpers, self._recipes, strict=True):
                helper.ask(recipe)
            own = Block(self._make, len(self._ranges[0]))
            for helper in helpers:
                helper.answer()
        except BaseException:
            for helper in helpers:
                helper.close()
            raise
        self._helpers, self._own = helpers, own
        return own

    def __reduce__(self) -> NoReturn:
        raise TypeError("An env with processes= can't be copied or pickled. Make another with mps_ready.")


def blocks_of(envs: Sequence[Any]) -> Blocks | None:
    """The blocks that `envs` stand for, if they are all their members, in order."""
    blocks, _ = vars(envs[0]).get("_place", (None, 0))
    is_all = blocks is not None and [vars(env).get("_place") for env in envs] == [
        (blocks, i) for i in range(blocks.count)
    ]
    return blocks if is_all else None
