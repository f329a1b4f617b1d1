"""The `Compose` of a `ReadyEnv`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform, TransformedEnv

from .. import _upstream
from .._transfer.trees import shallow_copy
from .._transforms.casts import DeviceCast
from .._transforms.norm import last_normaliser
from .._transforms.stack import flatten
from .assembly import assemble


class _Roster:
    """Who takes part in what, worked out once, so that a step visits no transform that has nothing to do."""

    def __init__(self, transforms: list[Transform]) -> None:
        def overriding(name: str) -> list[Transform]:
            stock = getattr(Transform, name)
            return [t for t in transforms if getattr(getattr(t, name), "__func__", None) is not stock]

        self.all = transforms
        self.casts = [t for t in transforms if isinstance(t, DeviceCast)]
        self._own_inverse = overriding("_inv_call")
        self.after_step = overriding("_post_step_mdp_hooks")
        self.device = overriding("transform_env_device")
        self.batch_size = overriding("transform_env_batch_size")

    @functools.cached_property
    def inverse(self) -> list[Transform]:
        """Read at the first step, since some transforms know their keys only once the env is built."""
        return [t for t in reversed(self.all) if t in self._own_inverse or t.in_keys_inv]


class Pipeline(Compose):
    """Transforms that are each on their own side of the cast, and so never move as one.

    Attributes:
        stats_frames: How many frames calibrate a normaliser that joins without statistics.
        source: The id or the function that the simulator came from, for a worker that can't be sent the simulator.
    """

    is_plain_stack = True
    calibrated_here = False
    stats_frames = 1000
    source: Any = None
    _roster: _Roster | None = None

    @property
    def roster(self) -> _Roster:
        if self._roster is None:
            self._roster = _Roster(list(self.transforms))
        return self._roster

    @property
    def cast(self) -> DeviceCast:
        """The cast to the env's device. An earlier one only narrows."""
        return self.roster.casts[-1]

    def hold(self, transforms: Sequence[Transform], own: Sequence[Transform]) -> None:
        """Step through `transforms`, and be the container of those in `own`."""
        self.transforms = torch.nn.ModuleList(transforms)
        for transform in own:
            transform.reset_parent()
            transform.set_container(self)
        self.container.empty_cache()

    def init_stats(self, *args: Any, **kwargs: Any) -> None:
        """Calibrate the last normaliser: in a stock env with one transform, `env.transform` is that transform."""
        last_normaliser(list(self), self).init_stats(*args, **kwargs)

    def empty_cache(self) -> None:
        self._roster = None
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

    def transform_env_device(self, device: torch.device | None) -> torch.device | None:
        for transform in self.roster.device:
            device = transform.transform_env_device(device)
        return device

    def transform_env_batch_size(self, batch_size: torch.Size) -> torch.Size:
        for transform in self.roster.batch_size:
            batch_size = transform.transform_env_batch_size(batch_size)
        return batch_size

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = shallow_copy(tensordict)
        for transform in self.roster.inverse:
            tensordict = transform._inv_call(tensordict)
        return tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self.roster.all:
            next_tensordict = transform._step(tensordict, next_tensordict)
        return next_tensordict

    def _post_step_mdp_hooks(self, stepped: TensorDictBase, following: TensorDictBase) -> tuple[Any, Any]:
        for transform in self.roster.after_step:
            stepped, following = transform._post_step_mdp_hooks(stepped, following)
        return stepped, following

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        # The cast has done this already unless the reset had no input, which some simulators must be told.
        for cast in self.roster.casts:
            cast.crossing.start_counters(tensordict)
        return super()._reset(tensordict, tensordict_reset)

    def _reset_on_native_autoreset(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        # For a simulator that resets itself, TorchRL hands over the env's output, which has crossed already.
        following = self.cast.crossing.to_simulator(following, untouched=True, outputs=True)
        for transform in self.roster.all:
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
