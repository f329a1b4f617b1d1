"""`Pipeline`: the `Compose` that is `env.transform` in an env from `mps_ready`.

A pipeline contains the user's transforms and the *cast*, which is the transform that converts float64 to float32 and
uploads the data to the GPU. Transforms before the cast run with the *simulator*, which is the env under the pipeline,
usually on the CPU. Transforms after the cast run on the GPU. Every edit of a pipeline ends in `assemble`, which
restores that order. A cast's `crossing` is the object that moves the data, in both directions.
"""

from __future__ import annotations

import functools
from typing import Any, Self

from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform, TransformedEnv

from .. import _upstream
from .._transfer.layers import flatten
from .._transfer.trees import shallow_copy
from .._transforms.casts import DeviceCast
from .._transforms.norm import last_normaliser
from .assembly import AssembledStack, assemble


class Pipeline(AssembledStack):
    """A `Compose` that keeps each transform on its own side of the cast. Its `container` is the env.

    Attributes:
        source: The Gymnasium id or the function that made the simulator, if there was one. A collector's worker
            builds its own simulator from this when the simulator can't be pickled.
        enters_publicly: Whether the env must call the user's overrides of the simulator's `step` and `reset`, which a
            `TransformedEnv` skips. True if the simulator came to `mps_ready` unwrapped, since they ran until then.
    """

    is_plain_stack = True  # Tells `flatten` to open this subclass, as it opens a plain `Compose`.
    source: Any = None
    enters_publicly = False

    @property
    def cast(self) -> DeviceCast:
        return self.casts[-1]

    @functools.cached_property
    def casts(self) -> list[DeviceCast]:
        """Every cast. A transform with float32 parameters on the CPU has an extra cast before it, for the dtype."""
        return [transform for transform in self.transforms if isinstance(transform, DeviceCast)]

    def empty_cache(self) -> None:
        self.__dict__.pop("casts", None)
        super().empty_cache()

    def init_stats(self, *args: Any, **kwargs: Any) -> None:
        """Calibrate the last normaliser, so that scripts that call `env.transform.init_stats(...)` keep working."""
        last_normaliser(list(self), self).init_stats(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Do nothing: the transforms are on different devices by design. `env.to(device)` changes the cast."""
        return self

    def append(self, transform: Any) -> None:
        self.container.append_transform(transform)

    def insert(self, index: int, transform: Any) -> None:
        self.container.insert_transform(index, transform)

    def __setitem__(self, index: int | slice, value: Any) -> None:
        transforms = list(self)
        transforms[index] = value
        replaces_the_cast = isinstance(value, DeviceCast) and self.cast not in transforms
        if replaces_the_cast:
            assemble(self, transforms, cast=value)
        else:
            self.container.transform = transforms  # The env's setter calls `assemble`, with a cast like the old one.

    def __delitem__(self, index: int | slice) -> None:
        transforms = list(self)
        del transforms[index]
        if self.cast not in transforms:
            raise ValueError(
                f"env.transform[{index}] contains the cast, which can't be removed. "
                "Name another index, or use env.to('cpu')."
            )
        self.container.transform = transforms

    def pop(self, index: int | None = None) -> Transform:
        if index is None:
            index = -1
        transform = self[index]
        del self[index]
        return transform

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Do what `Transform.inv` does, without its `@dispatch` decorator, which is slow and runs at every step."""
        return self._inv_call(shallow_copy(tensordict))

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        # A `StepCounter` that finds no count in the reset's input would make one on the GPU, although it runs on the
        # CPU. The cast adds zero counts before the simulator resets, but not to an input of `None`, which some
        # simulators need to see as it is. So `start_counters` adds any that are still missing.
        for cast in self.casts:
            cast.crossing.start_counters(tensordict)
        return super()._reset(tensordict, tensordict_reset)

    def _reset_on_native_autoreset(self, tensordict: TensorDictBase, reset_data: TensorDictBase) -> TensorDictBase:
        """Restart the transforms after a simulator has reset itself within its step, as Isaac Lab does."""
        # TorchRL passes the env's final output as both arguments, but the transforms expect the simulator's device and
        # dtypes. So convert it back, observations included (`outputs`). The user can't have edited it (`untouched`), so
        # the CPU tensors that were just uploaded can replace a download.
        reset_data = self.cast.crossing.to_simulator(reset_data, untouched=True, outputs=True)
        for transform in self:
            reset_data = transform._reset_on_native_autoreset(reset_data, reset_data)
        return reset_data

    def _rebuild_up_to(self, final_transform: Transform) -> tuple[Any, Any]:
        """Return the env that is `final_transform.parent`, with copies of the earlier transforms, and its `Compose`.

        TorchRL's version appends the copies one by one, which takes quadratic time.
        """
        if self.container is None:
            return None, None
        earlier = []
        for transform in self:
            if transform is final_transform:
                break
            earlier += flatten(transform.clone())
        for transform in earlier:
            transform.reset_parent()
        if isinstance(final_transform, Compose) and not earlier:
            earlier = [Transform()]  # A no-op: with nothing before a nested `Compose`, TorchRL can't find its parent.
        parent = TransformedEnv(self.container.base_env, auto_unwrap=False)
        _upstream.set_stack(parent, Compose(*earlier))  # The public setter would move the transforms to one device.
        return parent, parent.transform

    def _check_batched_worker_compat(self) -> None:
        """Refuse to be a sub-env of a `SerialEnv` or a `ParallelEnv` if `mps_ready` has measured statistics here."""
        if self.calibrated_here:
            raise ValueError(
                "Each sub-env of this batched env would calibrate statistics of its own. Batch first, and call "
                "mps_ready once: mps_ready(ParallelEnv(n, make_plain_env), normalize=True)."
            )
        super()._check_batched_worker_compat()
