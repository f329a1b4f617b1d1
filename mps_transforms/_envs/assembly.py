"""Making a list of transforms the stack of an env: in order, in place, checked and calibrated, or not at all."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import torch
from torchrl import envs
from torchrl.envs import Compose, Transform

from .. import _upstream
from .._transfer.layers import flatten
from .._transfer.simulator_side import data_device_of
from .._transfer.trees import spec_keys, unknown_key
from .._transforms.calibration import calibrate
from .._transforms.casts import DeviceCast
from .._transforms.norm import ObservationNorm, normalisers
from .._transforms.stack import env_of, specs_before
from .adoption import duplicate, move_state_to, release, upgrade_stock_normaliser
from .ordering import arrange
from .sharing import share

skips_calibration = contextvars.ContextVar("statistics_follow", default=False)
"""Set while a worker runs the user's env function. No argument could tell the `mps_ready` in there not to calibrate."""


@contextlib.contextmanager
def temporarily_set(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    """Within the block, `variable` has `value`."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Assembled(Compose):
    """A stack that `assemble` fills.

    Attributes:
        stats_frames: How many frames calibrate a normaliser that joins without statistics.
    """

    calibrated_here = False
    stats_frames = 1000

    def hold(self, transforms: Sequence[Transform], own: Sequence[Transform]) -> None:
        """Step through `transforms`, and be the container of those in `own`."""
        self.transforms = torch.nn.ModuleList(transforms)
        for transform in own:
            transform.reset_parent()
            transform.set_container(self)
        self.container.empty_cache()


def assemble(stack: Assembled, transforms: Sequence[Transform], cast: DeviceCast, calibrated: bool = True) -> None:
    """Fill `stack` with `transforms` and `cast`. On an error its env and all others are as they were."""
    env = stack.container
    device = data_device_of(env.base_env)
    arranged: dict[Transform, None] = {}
    for transform in arrange(transforms, cast, device):
        arranged[duplicate(transform) if transform in arranged else transform] = None
    previous = flatten(stack)
    with contextlib.ExitStack() as undo:
        copies = release([transform for transform in arranged if env_of(transform) is not env], undo)
        for transform in arranged:
            if env_of(transform) is not env:
                transform.eval()
            move_state_to(transform, device)
            device = cast.device if transform is cast else device
        undo.callback(stack.hold, previous, previous)
        stack.hold(list(arranged), list(arranged))
        _check_keys(env)
        for transform in arranged:
            if isinstance(transform, envs.VecNormV2):
                _upstream.match_running_stats(transform)
        if calibrated and not skips_calibration.get():
            pending = [t for t in arranged if isinstance(t, envs.ObservationNorm) and not t.initialized]
            stack.calibrated_here |= bool(pending)
            calibrate(normalisers(pending), stack.stats_frames)
        undo.pop_all()
    for transform, copy in copies.items():
        upgrade_stock_normaliser(copy)
        share(transform, copy)
        if isinstance(copy, ObservationNorm) and (earlier := env_of(copy)) is not None:
            earlier.empty_cache()


def _check_keys(env: envs.TransformedEnv) -> None:
    _ = env.specs
    for transform, spec in specs_before(env):
        for key in transform.in_keys if isinstance(transform, ObservationNorm) else ():
            if all(part is None or part.get(key, None) is None for part in spec.values()):
                raise unknown_key("ObservationNorm", key, spec_keys(*spec.values()))
