"""`ReadyEnv`: the `TransformedEnv` that `mps_ready` returns. This file has the methods that users call on it.

The *simulator* is `base_env`, and usually runs on the CPU. The *stack* is `transform`, a `Compose` of class `Pipeline`.
It contains the *cast*, which is the transform that converts float64 to float32 and uploads the data to the GPU. A
`SafeDeviceCast` uploads every key, and a `KeyedDeviceCast` only the given keys. Every edit of the stack goes through
`assemble`, which drops the old cast, inserts the given one, and puts each transform on the right side of it. The base
class `CastEnv` does the stepping. *Stock* means unmodified TorchRL, and a *wait* is a GPU synchronisation.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from textwrap import indent
from typing import Any, NoReturn, Self

from tensordict import NestedKey, TensorDictBase, unravel_key
from torchrl.envs import AsyncEnvPool, EnvBase, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._simulators import mapping
from .._simulators.batch_env import BatchEnv, refuse_info_reader
from .._simulators.info import upgrade_info_reader
from .._transfer.devices import DeviceLike, is_accelerator
from .._transfer.layers import flatten, unwrap
from .._transfer.trees import unknown_key
from .._transforms.calibration import Dims, calibrate, calibrate_on_data
from .._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast, cast_to
from .._transforms.norm import normalisers
from .adoption import as_transforms, move_state_to
from .assembly import assemble
from .ordering import appended
from .pipeline import Pipeline
from .state import env_state_dict, load_state
from .stepping import CastEnv


class ReadyEnv(CastEnv):
    """The env that `mps_ready` returns; use that function to make one. `print(env)` shows its transforms.

    Example:
        env = mps_ready("Pendulum-v1", num_envs=2)
        print(env.map_simulators(lambda simulator: simulator.unwrapped.g))  # [10.0, 10.0]
    """

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    _is_in_eval_mode = False

    def __init__(self, base_env: EnvBase, stack: Any = None, *args: Any, **kwargs: Any) -> None:
        if not isinstance(stack, Pipeline):
            raise TypeError("ReadyEnv(env) isn't made directly. Write mps_ready(env), with any transforms after env.")
        super().__init__(base_env, stack)
        if isinstance(base_env, AsyncEnvPool):
            # `TransformedEnv` forwards unknown attributes to the pool, whose `async_*` methods would skip the stack.
            for name in dir(AsyncEnvPool):
                if name.startswith("async_"):
                    self.__dict__[name] = functools.partial(_refuse_bypass, name)

    def collector_kwargs(self) -> dict[str, Any]:
        """Return the arguments that make a stock `Collector` deliver the whole batch on the device, with few waits."""
        cast = self.transform.cast
        if isinstance(cast, KeyedDeviceCast):  # The other keys stay on the CPU at each step, and move once a batch.
            return {"postproc": SafeDeviceCast(cast.device), "no_cuda_sync": True}
        return {"storing_device": cast.device, "no_cuda_sync": True}

    def register_collector(self, collector: Any) -> None:
        """Give a collector that names no device this env's as its `storing_device`. TorchRL's collectors call this.

        Such a collector would otherwise leave its trajectory ids on the CPU, and a `Trainer` fails on that.
        """
        super().register_collector(collector)
        if is_accelerator(self.device) and collector.storing_device is None and collector.policy_device is None:
            collector.storing_device = self.device

    def init_stats(
        self,
        num_iter: int = 1000,
        reduce_dim: Dims = None,
        cat_dim: int | None = None,
        key: NestedKey | None = None,
        keep_dims: Dims = None,
        *,
        data: TensorDictBase | None = None,
    ) -> None:
        """Measure the statistics of every `ObservationNorm`, or only of the ones that read `key`.

        The arguments are those of `ObservationNorm.init_stats`. With `data`, the statistics come from those frames, and
        the env is not stepped.
        """
        norms = [norm for norm in normalisers(flatten(self.transform)) if norm.in_keys]
        if not norms:
            raise ValueError("This env has no ObservationNorm to calibrate. Build it with mps_ready(normalize=True).")
        chosen = [norm for norm in norms if key is None or unravel_key(key) in norm.in_keys]
        if not chosen:
            known_keys = itertools.chain.from_iterable(norm.in_keys for norm in norms)
            raise unknown_key("init_stats", key, known_keys)
        if data is None:
            calibrate(chosen, num_iter, reduce_dim, cat_dim, key, keep_dims)
        else:
            calibrate_on_data(chosen, data, key, reduce_dim, keep_dims)

    def train(self, mode: bool = True) -> Self:
        """Resume the updates of running normalisation statistics or, with `mode=False`, pause them."""
        super().train(mode)
        self.__dict__["_is_in_eval_mode"] = not mode
        self._apply_mode_to_vecnorms()
        return self

    def eval(self) -> Self:
        """Pause the updates of running normalisation statistics, also in a `VecNormV2`, until `train()` is called."""
        return self.train(False)

    def _apply_mode_to_vecnorms(self) -> None:
        """Freeze each `VecNormV2` in eval mode, and unfreeze it in train mode. By itself, it ignores the mode."""
        for transform in flatten(self.transform):
            if self._is_in_eval_mode:
                # Frozen before its first frame, a `VecNormV2` would give NaN.
                if _is_vecnorm_with_frames(transform) and not transform.frozen:
                    transform.freeze()
                    transform.frozen_by_eval = True
            elif getattr(transform, "frozen_by_eval", False):  # A normaliser that the user has frozen stays frozen.
                transform.unfreeze()
                transform.frozen_by_eval = False

    def to(self, device: DeviceLike | None = None, non_blocking: bool = False) -> Self:
        """Deliver the data on `device` from now on. The simulator and the transforms before the cast don't move."""
        if device is None:
            return self
        old_cast = self.transform.cast
        new_cast = self._new_cast(device)
        if new_cast.device != old_cast.device:
            transforms = flatten(self.transform)
            # `assemble` chooses a transform's side of the cast by the device of its parameters, so move those first.
            for transform in transforms[transforms.index(old_cast) + 1 :]:
                move_state_to(transform, new_cast.device)
            assemble(self.transform, transforms, new_cast)
        return self

    def append_transform(self, transform: Any) -> Self:
        """Add `transform` after the user's other transforms. It runs before the cast, unless it has GPU parameters."""
        transforms = appended(flatten(self.transform), as_transforms([transform]))
        assemble(self.transform, transforms, self._new_cast())
        return self

    def insert_transform(self, index: int, transform: Any) -> Self:
        """Add `transform` before `env.transform[index]`. The cast is then placed as in `append_transform`."""
        transforms = flatten(self.transform)
        if abs(index) > len(transforms):
            raise ValueError(f"Index {index} is outside this stack of {len(transforms)} transforms.")
        transforms[index:index] = as_transforms([transform])
        assemble(self.transform, transforms, self._new_cast())
        return self

    def auto_register_info_dict(self, ignore_private: bool = True, *, info_dict_reader: Any = None) -> Self:
        """Add the numbers and flags in the simulator's `info` to the data and the specs, and return this env."""
        reader = self._info_reader(info_dict_reader, ignore_private)
        # TorchRL returns the simulator wrapped in `TensorDictPrimer`s for the new keys. Move them into this stack.
        wrapped_simulator = self.base_env.auto_register_info_dict(ignore_private, info_dict_reader=reader)
        _, primers = unwrap(wrapped_simulator)
        return self.insert_transform(0, primers)

    def set_info_dict_reader(self, info_dict_reader: Any = None, ignore_private: bool = True) -> Self:
        """Read the simulator's `info` entries with the given reader, and return this env."""
        reader = self._info_reader(info_dict_reader, ignore_private)
        self.base_env.set_info_dict_reader(reader, ignore_private)
        self.empty_cache()
        return self

    def _info_reader(self, given_reader: Any, ignore_private: bool) -> Any:
        """Return the reader to give the simulator. Unlike TorchRL's default reader, it accepts plain Python values."""
        if isinstance(self.base_env, BatchEnv | BatchedEnvBase):  # A batch of envs needs `mps_ready(info=...)` instead.
            refuse_info_reader()
        return upgrade_info_reader(given_reader, ignore_private)

    def map_simulators(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        """Call `function` on the simulator of each sub-env, in the process where that simulator lives.

        Args:
            function: Reads or edits one simulator, and returns plain data. The simulator is the Gymnasium env with its
                wrappers, or else the TorchRL env.
            *values: Lists with one item for each simulator. With lists `a` and `b`, the call for simulator `i` is
                `function(simulator, a[i], b[i])`.

        Returns:
            The results, in the order of the simulators.
        """
        arguments = mapping.arguments_by_simulator(function, values, mapping.count_simulators(self))
        if mapping.innermost(self) in mapping.copied_to_workers:
            warnings.warn(
                "A collector's workers have simulators of their own, which env.map_simulators doesn't reach. "
                "Call collector.map_simulators to reach those.",
                stacklevel=2,
            )
        return mapping.map_simulators(self, function, arguments)

    def state_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Return the state of the transforms, and the statistics of any normalising Gymnasium wrappers, on the CPU."""
        return env_state_dict(self, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load a result of `state_dict()`. On an error the statistics stay as they were."""
        load_state(self, state_dict, **kwargs)
        self._apply_mode_to_vecnorms()

    def __setattr__(self, name: str, value: Any) -> None:
        # `env.transform = ...` refills the existing stack. Only the first assignment, in `__init__`, sets the stack.
        if name == "transform" and self.transform is not None:
            assemble(self.transform, as_transforms([value]), self._new_cast())
        else:
            super().__setattr__(name, value)

    def _new_cast(self, device: DeviceLike | None = None) -> DeviceCast:
        cast = self.transform.cast
        keys = cast.in_keys if isinstance(cast, KeyedDeviceCast) else None
        return cast_to(cast.device if device is None else device, keys)

    def __repr__(self) -> str:
        parts = indent(f"env={self.base_env},\ntransform={self.transform}", " " * 4)
        return f"{type(self).__name__}(\n{parts})"


def _is_vecnorm_with_frames(transform: Transform) -> bool:
    stats = _upstream.vecnorm_stats(transform)  # Empty for any other transform.
    if not stats:
        return False
    _means, _squares, counts = stats
    return bool(counts.any())


def _refuse_bypass(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise AttributeError(
        f"{name} would bypass the transforms and the cast. Call it on env.base_env, and pass what it returns "
        "through a SafeDeviceCast; or use ParallelEnv."
    )
