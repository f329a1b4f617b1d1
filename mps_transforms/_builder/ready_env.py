"""`ReadyEnv`: a `TransformedEnv` that keeps its simulator at home and its stack in order."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torchrl import envs
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from .._transfer.devices import DeviceLike
from .._transfer.trees import key_of, spec_keys, tensor_leaves, unknown_key
from .._transforms.calibration import Dims
from .._transforms.casts import DeviceCast, KeyedDeviceCast, SafeDeviceCast, is_partial
from .._transforms.norm import calibrate, normalisers, restored_on_error
from .._transforms.simulator_side import env_of, flatten, home_of
from .adoption import as_transforms, duplicate, place, release
from .ordering import arrange
from .simulator import in_worker, unwrap


class Stack(Compose):
    """The transforms of a `ReadyEnv`. Each is on its own side of the cast, so they never move as one."""

    is_plain_stack = True
    calibrated_here = False

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        # The cast has done this already unless the reset had no input, which some simulators must be told.
        first_cast = next((transform for transform in self if isinstance(transform, DeviceCast)), None)
        if first_cast is not None and (side := first_cast._side()) is not None:
            side.start_counters(tensordict)
        return super()._reset(tensordict, tensordict_reset)

    def _check_batched_worker_compat(self) -> None:
        if self.calibrated_here:
            raise ValueError(
                "Each member of this batched env would calibrate statistics of its own. Batch first, and call "
                "mps_ready once: mps_ready(ParallelEnv(n, make_plain_env), normalize=True)."
            )
        super()._check_batched_worker_compat()


class ReadyEnv(TransformedEnv):
    """The env that `mps_ready` returns; use that function to make one. `print(env)` shows its stack."""

    def __init__(self, base_env: EnvBase, stats_frames: int = 1000) -> None:
        super().__init__(base_env, Stack())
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

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load the state of the transforms. On an error the statistics stay as they were."""
        with restored_on_error(normalisers(flatten(self.transform))):
            self.transform.load_state_dict(state_dict, **kwargs)

    @property
    def _cast(self) -> DeviceCast:
        return next(transform for transform in reversed(self.transform.transforms) if isinstance(transform, DeviceCast))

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
            if calibrated and not in_worker.get():
                self._calibrate()
            undo.pop_all()

    def _hold(self, transforms: Sequence[Transform], own: Sequence[Transform]) -> None:
        """Step through `transforms`, and be the container of those in `own`."""
        self.transform.transforms = torch.nn.ModuleList(transforms)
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

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        if type(self.base_env).rand_action is EnvBase.rand_action:
            return super().rand_action(tensordict)
        # The simulator has its own rule, such as legal moves only, and needs its own data for it.
        cast = self._cast
        data = cast.parent.rand_action(None if tensordict is None else cast._inv_call(tensordict.copy()))
        actions = cast._to_device(data.select(*self.action_keys), lambda path: True)
        return actions if tensordict is None else tensordict.update(actions)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        if tensordict.device is None and self.device is not None:
            tensordict = self._cast(tensordict)  # TorchRL's own `to` would wait, even with nothing to move.
        return super().step_and_maybe_reset(tensordict)

    # TorchRL decides on resets by reading flags, and merges a partial reset with one mask for all leaves. Both
    # happen here on the CPU, from the leaves' remembered sources: no waits, and leaves may be on two devices.

    def any_done(self, tensordict: TensorDictBase) -> bool:
        cast = self._cast
        if not cast._sources:
            return super().any_done(tensordict)
        flags = cast._to_host(tensordict.select(*self.done_keys, strict=False))
        if not super().any_done(flags):
            return False
        tensordict.update(cast._to_device(flags.select(*self.reset_keys, strict=False), cast._crosses))
        return True

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        cast = self._cast
        cast._merged_on_host = True
        try:
            return super().reset(tensordict, **kwargs)
        finally:
            cast._merged_on_host = False

    def _reset_proc_data(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        cast = self._cast
        if not cast._sources and (self.device is not None or not cast.in_keys or cast.device == home_of(self.base_env)):
            return super()._reset_proc_data(tensordict, tensordict_reset)
        fresh = cast._to_host(tensordict_reset)
        if tensordict is None:
            super()._reset_proc_data(None, fresh)
            return tensordict_reset
        running = cast._to_host(tensordict)
        partial = is_partial(running, self.reset_keys)
        merged = super()._reset_proc_data(running, fresh)
        if partial:
            leaves = [*tensor_leaves(tensordict).items(), *tensor_leaves(tensordict_reset).items()]
            on_device = {key_of(path) for path, tensor in leaves if tensor.device == cast.device}
            tensordict_reset = cast._to_device(merged, lambda path: key_of(path) in on_device or cast._crosses(path))
        return tensordict.update(tensordict_reset, update_batch_size=True).exclude(*self.reset_keys, inplace=True)

    def __repr__(self) -> str:
        parts = indent(f"env={self.base_env},\ntransform={self.transform}", " " * 4)
        return f"{type(self).__name__}(\n{parts})"
