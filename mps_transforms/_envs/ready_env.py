"""`ReadyEnv`: a `TransformedEnv` that keeps its simulator at home and its stack in order."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from textwrap import indent
from typing import Any, NoReturn, Self

from tensordict import NestedKey, TensorDictBase, unravel_key
from torchrl.envs import AsyncEnvPool, EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._simulators import mapping
from .._simulators.batch_env import BatchEnv, refuse_info_reader
from .._simulators.info import accepting_python_values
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
from .state import load_state, state_of
from .stepping import CastEnv


class ReadyEnv(CastEnv):
    """The env that `mps_ready` returns; use that function to make one. `print(env)` shows its stack."""

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    _is_in_eval_mode = False

    def __init__(self, base_env: EnvBase, stack: Any = None, *args: Any, **kwargs: Any) -> None:
        if not isinstance(stack, Pipeline):
            raise TypeError("ReadyEnv(env) isn't made directly. Write mps_ready(env), with any transforms after env.")
        super().__init__(base_env, stack)
        for name in dir(AsyncEnvPool) if isinstance(base_env, AsyncEnvPool) else ():
            if name.startswith("async_"):  # Otherwise TorchRL would pass the call on to the pool.
                self.__dict__[name] = functools.partial(_refuse_bypass, name)

    def collector_kwargs(self) -> dict[str, Any]:
        """Arguments that make a stock `Collector` deliver the whole batch on the device, with few waits."""
        cast = self.transform.cast
        if isinstance(cast, KeyedDeviceCast):
            return {"postproc": SafeDeviceCast(cast.device), "no_cuda_sync": True}
        return {"storing_device": cast.device, "no_cuda_sync": True}

    def register_collector(self, collector: Any) -> None:
        """A stock collector with no device leaves its trajectory ids on the CPU, and a `Trainer` fails on that."""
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
        """Calibrate every normaliser, or those that read `key`. The arguments are `ObservationNorm.init_stats`'s."""
        norms = [norm for norm in normalisers(flatten(self.transform)) if norm.in_keys]
        if not norms:
            raise ValueError("This env has no ObservationNorm to calibrate. Build it with mps_ready(normalize=True).")
        chosen = [norm for norm in norms if key is None or unravel_key(key) in norm.in_keys]
        if not chosen:
            raise unknown_key("init_stats", key, (name for norm in norms for name in norm.in_keys))
        if data is None:
            calibrate(chosen, num_iter, reduce_dim, cat_dim, key, keep_dims)
        else:
            calibrate_on_data(chosen, data, key, reduce_dim, keep_dims)

    def train(self, mode: bool = True) -> Self:
        """Let running statistics count frames again or, with `mode=False`, keep them as they are."""
        super().train(mode)
        self.__dict__["_is_in_eval_mode"] = not mode
        self._apply_mode_to_vecnorms()
        return self

    def eval(self) -> Self:
        """Keep running statistics as they are, those of a `VecNormV2` too, until `train()` is called."""
        return self.train(False)

    def _apply_mode_to_vecnorms(self) -> None:
        """A `VecNormV2` ignores the mode, so it is frozen instead. One that has seen no frame would then give NaN."""
        for norm in flatten(self.transform):
            stats = _upstream.running_stats(norm)
            if self._is_in_eval_mode and stats and stats[2].any() and not norm.frozen:
                norm.freeze().frozen_by_eval = True
            elif not self._is_in_eval_mode and getattr(norm, "frozen_by_eval", False):
                norm.unfreeze().frozen_by_eval = False

    def to(self, device: DeviceLike | None = None, non_blocking: bool = False) -> Self:
        """Send the data to another device from now on. The simulator and its transforms stay where they are."""
        if device is not None and (cast := self._new_cast(device)).device != self.transform.cast.device:
            transforms = flatten(self.transform)
            for transform in transforms[transforms.index(self.transform.cast) + 1 :]:
                move_state_to(transform, cast.device)
            assemble(self.transform, transforms, cast)
        return self

    def append_transform(self, transform: Any) -> Self:
        """Add `transform` as the last of the user's, on the side of the cast where it belongs."""
        assemble(self.transform, appended(flatten(self.transform), as_transforms([transform])), self._new_cast())
        return self

    def insert_transform(self, index: int, transform: Any) -> Self:
        """Add `transform` before `env.transform[index]`, on the side of the cast where it belongs."""
        transforms = flatten(self.transform)
        if abs(index) > len(transforms):
            raise ValueError(f"Index {index} is outside this stack of {len(transforms)} transforms.")
        transforms[index:index] = as_transforms([transform])
        assemble(self.transform, transforms, self._new_cast())
        return self

    def auto_register_info_dict(self, ignore_private: bool = True, *, info_dict_reader: Any = None) -> Self:
        """Add the numbers and flags in the simulator's `info` to the data and the specs, and return this env."""
        self._check_reads_info()
        reader = accepting_python_values(info_dict_reader, ignore_private)
        _, primers = unwrap(self.base_env.auto_register_info_dict(ignore_private, info_dict_reader=reader))
        return self.insert_transform(0, primers)

    def set_info_dict_reader(self, info_dict_reader: Any = None, ignore_private: bool = True) -> Self:
        """Read the simulator's `info` entries with the given reader, and return this env."""
        self._check_reads_info()
        self.base_env.set_info_dict_reader(accepting_python_values(info_dict_reader, ignore_private), ignore_private)
        self.empty_cache()
        return self

    def _check_reads_info(self) -> None:
        if isinstance(self.base_env, BatchEnv | BatchedEnvBase):
            refuse_info_reader()

    def map_simulators(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        """Call `function(simulator, *its_values)` for each simulator, in the process where that simulator lives.

        Args:
            function: Reads or edits one simulator, and returns plain data. The simulator is the Gymnasium env with its
                wrappers, or else the TorchRL env.
            *values: Lists with one item for each simulator.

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
        """The state of the transforms with their statistics, and the statistics of Gymnasium's own normalisers."""
        return state_of(self, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load what `state_dict` gives. On an error the statistics stay as they were."""
        load_state(self, state_dict, **kwargs)
        self._apply_mode_to_vecnorms()

    def __setattr__(self, name: str, value: Any) -> None:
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


def _refuse_bypass(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise AttributeError(
        f"{name} would bypass the transforms and the cast. Call it on env.base_env, and pass what it returns "
        "through a SafeDeviceCast; or use ParallelEnv."
    )
