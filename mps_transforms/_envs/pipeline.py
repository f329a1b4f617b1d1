"""The `Compose` of a `ReadyEnv`."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Self

from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform, TransformedEnv

from .. import _upstream
from .._transfer.layers import flatten
from .._transfer.trees import shallow_copy
from .._transforms.casts import DeviceCast
from .._transforms.norm import last_normaliser
from .assembly import Assembled, assemble


class Pipeline(Assembled):
    """Transforms that are each on their own side of the cast, and so never move as one.

    Attributes:
        source: The id or the function that the simulator came from, for a worker that can't be sent the simulator.
        enters_publicly: The simulator was given bare, so a stock program would call its own `step` and `reset`.
    """

    is_plain_stack = True
    source: Any = None
    enters_publicly = False

    @property
    def cast(self) -> DeviceCast:
        """The cast to the env's device. An earlier one only narrows."""
        return self.casts[-1]

    @functools.cached_property
    def casts(self) -> list[DeviceCast]:
        return [transform for transform in self.transforms if isinstance(transform, DeviceCast)]

    def init_stats(self, *args: Any, **kwargs: Any) -> None:
        """Calibrate the last normaliser: in a stock env with one transform, `env.transform` is that transform."""
        last_normaliser(list(self), self).init_stats(*args, **kwargs)

    def empty_cache(self) -> None:
        self.__dict__.pop("casts", None)
        super().empty_cache()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def append(self, transform: Any) -> None:
        self.container.append_transform(transform)

    def insert(self, index: int, transform: Any) -> None:
        self.container.insert_transform(index, transform)

    def __setitem__(self, index: int | slice, value: Any) -> None:
        transforms = list(self)
        transforms[index] = value
        if isinstance(value, DeviceCast) and self.cast not in transforms:
            assemble(self, transforms, value)
        else:
            self.container.transform = transforms

    def __delitem__(self, index: int | slice) -> None:
        transforms = list(self)
        del transforms[index]
        if self.cast not in transforms:
            raise ValueError(
                f"env.transform[{index}] holds the cast, which stays. Name another index, or use env.to('cpu')."
            )
        self.container.transform = transforms

    def pop(self, index: int | None = None) -> Transform:
        transform = self[index := -1 if index is None else index]
        del self[index]
        return transform

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._inv_call(shallow_copy(tensordict))  # Without the time that `dispatch` takes.

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        # The cast has done this already unless the reset had no input, which some simulators must be told.
        for cast in self.casts:
            cast.crossing.start_counters(tensordict)
        return super()._reset(tensordict, tensordict_reset)

    def _reset_on_native_autoreset(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        # For a simulator that resets itself, TorchRL hands over the env's output, which has crossed already.
        following = self.cast.crossing.to_simulator(following, untouched=True, outputs=True)
        for transform in self:
            following = transform._reset_on_native_autoreset(following, following)
        return following

    def _rebuild_up_to(self, final_transform: Transform) -> tuple[Any, Any]:
        """TorchRL appends the copies one by one, which takes time in the square of their number."""
        if self.container is None:
            return None, None
        earlier = flatten(*(each.clone() for each in itertools.takewhile(lambda t: t is not final_transform, self)))
        for transform in earlier:
            transform.reset_parent()
        if isinstance(final_transform, Compose) and not earlier:
            earlier = [Transform()]  # TorchRL fails to find the parent of a nested transform with nothing before it.
        parent = TransformedEnv(self.container.base_env, auto_unwrap=False)
        _upstream.set_stack(parent, Compose(*earlier))
        return parent, parent.transform

    def _check_batched_worker_compat(self) -> None:
        if self.calibrated_here:
            raise ValueError(
                "Each member of this batched env would calibrate statistics of its own. Batch first, and call "
                "mps_ready once: mps_ready(ParallelEnv(n, make_plain_env), normalize=True)."
            )
        super()._check_batched_worker_compat()
