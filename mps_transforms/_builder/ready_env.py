"""`ReadyEnv`: a `TransformedEnv` that keeps its simulator at home and its stack in order."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any, Self

import torch
from tensordict import NestedKey, unravel_key
from torchrl import envs
from torchrl.envs import AsyncEnvPool, EnvBase, Transform

from .. import _upstream
from .._transfer.devices import DeviceLike
from .._transfer.trees import spec_keys, unknown_key
from .._transforms.calibration import Dims
from .._transforms.casts import KeyedDeviceCast, SafeDeviceCast
from .._transforms.crossing import DeviceCast
from .._transforms.norm import calibrate, normalisers
from .._transforms.simulator_side import home_of
from .._transforms.stack import env_of, flatten
from .adoption import as_transforms, duplicate, place, release
from .ordering import arrange
from .simulator import in_worker, unwrap
from .state import load_state, state_of
from .stepping import CastEnv


class ReadyEnv(CastEnv):
    """The env that `mps_ready` returns; use that function to make one. `print(env)` shows its stack."""

    def __init__(self, base_env: EnvBase, stats_frames: int = 1000) -> None:
        super().__init__(base_env)
        self._stats_frames = stats_frames
        self._source: Any = None

    def collector_kwargs(self) -> dict[str, Any]:
        """Arguments that make a stock `Collector` deliver the whole batch on the device, with few waits."""
        cast = self._cast
        if isinstance(cast, KeyedDeviceCast):
            return {"postproc": SafeDeviceCast(cast.device), "no_cuda_sync": True}
        return {"storing_device": cast.device, "no_cuda_sync": True}

    def init_stats(
        self,
        num_iter: int = 1000,
        reduce_dim: Dims = None,
        cat_dim: int | None = None,
        key: NestedKey | None = None,
        keep_dims: Dims = None,
    ) -> None:
        """Calibrate every normaliser, or those that read `key`. The arguments are `ObservationNorm.init_stats`'s."""
        norms = [norm for norm in normalisers(flatten(self.transform)) if norm.in_keys]
        if not norms:
            raise ValueError("This env has no ObservationNorm to calibrate. Build it with mps_ready(normalize=True).")
        chosen = [norm for norm in norms if key is None or unravel_key(key) in norm.in_keys]
        if not chosen:
            raise unknown_key("init_stats", key, (name for norm in norms for name in norm.in_keys))
        calibrate(chosen, num_iter, reduce_dim, cat_dim, key, keep_dims)

    def to(self, device: DeviceLike | None = None, non_blocking: bool = False) -> Self:
        """Send the data to another device from now on. The simulator and its transforms stay where they are."""
        if device is not None and (cast := self._new_cast(device)).device != self._cast.device:
            transforms = flatten(self.transform)
            for transform in transforms[transforms.index(self._cast) + 1 :]:
                place(transform, cast.device)
            self._install(transforms, cast)
        return self

    def append_transform(self, transform: Any) -> Self:
        """Add `transform` as the last of the user's, on the side of the cast where it belongs."""
        return self.insert_transform(len(flatten(self.transform)), transform)

    def insert_transform(self, index: int, transform: Any) -> Self:
        """Add `transform` before `env.transform[index]`, on the side of the cast where it belongs."""
        transforms = flatten(self.transform)
        if abs(index) > len(transforms):
            raise ValueError(f"Index {index} is outside this stack of {len(transforms)} transforms.")
        transforms[index:index] = as_transforms([transform])
        self._install(transforms, self._new_cast(self._cast.device))
        return self

    def auto_register_info_dict(self, *args: Any, **kwargs: Any) -> Self:
        """Add the simulator's `info` entries to the data and the specs, and return this env."""
        _, primers = unwrap(self.base_env.auto_register_info_dict(*args, **kwargs))
        return self.insert_transform(0, primers)

    def set_info_dict_reader(self, *args: Any, **kwargs: Any) -> Self:
        """Read the simulator's `info` entries with the given reader, and return this env."""
        self.base_env.set_info_dict_reader(*args, **kwargs)
        self.empty_cache()
        return self

    def state_dict(self, **kwargs: Any) -> dict[str, Any]:
        """The state of the transforms, statistics included."""
        return state_of(self.transform, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load the state of the transforms. On an error the statistics stay as they were."""
        load_state(self.transform, state_dict, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name.startswith("async_") and isinstance(self.base_env, AsyncEnvPool):
            raise AttributeError(
                f"{name} would bypass the transforms and the cast. Call it on env.base_env, and pass what it returns "
                "through a SafeDeviceCast; or use ParallelEnv."
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transform" and self.transform is not None:
            self._install(as_transforms([value]), self._new_cast(self._cast.device))
        else:
            super().__setattr__(name, value)

    def _new_cast(self, device: DeviceLike) -> DeviceCast:
        cast = self._cast
        return KeyedDeviceCast(device, cast.in_keys) if isinstance(cast, KeyedDeviceCast) else SafeDeviceCast(device)

    def _install(self, transforms: Sequence[Transform], cast: DeviceCast, calibrated: bool = True) -> None:
        """Make `transforms` and `cast` the stack, calibrated. On an error this env and all others are as they were."""
        device = home_of(self.base_env)
        arranged = arrange(transforms, cast, device)
        arranged = [duplicate(t) if t in arranged[:index] else t for index, t in enumerate(arranged)]
        previous = flatten(self.transform)
        with contextlib.ExitStack() as undo:
            for transform in arranged:
                if env_of(transform) is not self:
                    release(transform, undo)
                    transform.eval()
                place(transform, device)
                device = cast.device if transform is cast else device
            undo.callback(self._hold, previous, previous)
            self._hold(arranged, arranged)
            self._check_keys()
            for transform in arranged:
                if isinstance(transform, envs.VecNormV2):
                    _upstream.match_running_stats(transform)
            if calibrated and not in_worker.get():
                self._calibrate()
            undo.pop_all()

    def _hold(self, transforms: Sequence[Transform], own: Sequence[Transform]) -> None:
        """Step through `transforms`, and be the container of those in `own`."""
        self.transform.transforms = torch.nn.ModuleList(transforms)
        self.transform.empty_cache()
        for transform in own:
            transform.reset_parent()
        for transform in own:
            transform.set_container(self.transform)
        self.empty_cache()

    def _check_keys(self) -> None:
        _ = self.specs
        for norm in normalisers(list(self.transform)):
            known = spec_keys(*norm.parent.output_spec.values())
            for key in set(norm.in_keys).difference(known):
                raise unknown_key("ObservationNorm", key, known)

    def _calibrate(self) -> None:
        pending = [t for t in self.transform if isinstance(t, envs.ObservationNorm) and not t.initialized]
        self.transform.calibrated_here |= bool(pending)
        calibrate(normalisers(pending), self._stats_frames)

    def __repr__(self) -> str:
        parts = indent(f"env={self.base_env},\ntransform={self.transform}", " " * 4)
        return f"{type(self).__name__}(\n{parts})"
