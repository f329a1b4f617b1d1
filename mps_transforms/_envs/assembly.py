"""Fills an env with a list of transforms: orders them, moves them to their devices, checks and calibrates them.

`mps_ready` calls `assemble` to build an env, and the env calls it again whenever its transforms change. The *stack*
is the env's `Compose`. The *simulator* is the env under the stack. The *cast* is the transform that converts float64
to float32 and uploads the data to the GPU. To *calibrate* a normaliser is to measure its statistics on random actions.
`envs.ObservationNorm` is TorchRL's normaliser, and plain `ObservationNorm` is this package's subclass.
"""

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
from .adoption import detach_from_envs, duplicate, move_state_to, share_statistics, upgrade_stock_normaliser
from .ordering import arrange

skips_calibration = contextvars.ContextVar("skips_calibration", default=False)
"""True while a collector's worker runs the user's env function. The worker will get its statistics from the parent.

This can't be an argument, because the call of `mps_ready` is inside the user's function.
"""


class AssembledStack(Compose):
    """A `Compose` that `assemble` can fill. Its subclass `Pipeline` adds the methods that users call.

    Attributes:
        calibrated_here: Whether `assemble` has calibrated a normaliser of this stack.
        stats_frames: How many frames calibrate a normaliser that is added without statistics.
    """

    calibrated_here = False
    stats_frames = 1000

    def set_transforms(self, transforms: Sequence[Transform], own: Sequence[Transform]) -> None:
        """Make `transforms` the contents of this stack, with no ordering and no checks.

        Only the transforms in `own` get this stack as their container. A collector builds a second env that runs the
        user's transform objects, and leaves them out of `own`, so that they still belong to the user's env.
        """
        self.transforms = torch.nn.ModuleList(transforms)
        for transform in own:
            transform.reset_parent()
            transform.set_container(self)
        self.container.empty_cache()


def assemble(stack: AssembledStack, transforms: Sequence[Transform], cast: DeviceCast, calibrated: bool = True) -> None:
    """Replace the contents of `stack` with `transforms` and `cast`. On an error, every env keeps its old transforms.

    A transform that is in another env moves here, and leaves a copy there. Normalisers that have no statistics are
    calibrated, unless `calibrated` is false. `arrange` drops any other casts, and decides where `cast` goes.
    """
    env = stack.container
    simulator_device = data_device_of(env.base_env)
    arranged = _with_repeats_copied(arrange(transforms, cast, simulator_device))
    previous = flatten(stack)
    with contextlib.ExitStack() as undo:
        newcomers = [transform for transform in arranged if env_of(transform) is not env]
        copies_left_behind = detach_from_envs(newcomers, undo)
        for transform in newcomers:
            transform.eval()  # As `TransformedEnv` does with each transform that it is given.
        device = simulator_device
        for transform in arranged:
            move_state_to(transform, device)
            if transform is cast:
                device = cast.device
        undo.callback(stack.set_transforms, previous, own=previous)
        stack.set_transforms(arranged, own=arranged)
        _check_keys(env)
        for transform in arranged:
            if isinstance(transform, envs.VecNormV2):
                # The cast replaces any `DoubleToFloat`, so float32 statistics may have to become float64 like the data.
                _upstream.match_vecnorm_dtypes(transform)
        if calibrated and not skips_calibration.get():
            _calibrate_new_normalisers(stack)
        undo.pop_all()
    for original, copy in copies_left_behind.items():
        _keep_copy_in_sync(original, copy)


def _with_repeats_copied(transforms: list[Transform]) -> list[Transform]:
    """Replace each repeat of one object with a copy, because a transform can have only one position in an env."""
    seen = set()
    distinct = []
    for transform in transforms:
        distinct.append(duplicate(transform) if transform in seen else transform)
        seen.add(transform)
    return distinct


def _check_keys(env: envs.TransformedEnv) -> None:
    """Raise if a transform of `env` names a key that its input lacks."""
    _ = env.specs  # Building the specs runs the transforms' own checks. `ObservationNorm` has none, so check it below.
    for transform, output_spec in specs_before(env):
        if not isinstance(transform, ObservationNorm):
            continue
        specs = list(output_spec.values())  # The observations, rewards and done flags that reach `transform`.
        for key in transform.in_keys:
            if all(spec is None or spec.get(key, None) is None for spec in specs):
                raise unknown_key("ObservationNorm", key, spec_keys(*specs))


def _calibrate_new_normalisers(stack: AssembledStack) -> None:
    uncalibrated = [norm for norm in stack if isinstance(norm, envs.ObservationNorm) and not norm.initialized]
    if uncalibrated:
        stack.calibrated_here = True
    calibrate(normalisers(uncalibrated), stack.stats_frames)


def _keep_copy_in_sync(original: Transform, copy: Transform) -> None:
    """If `copy` is a normaliser that was left in an earlier env, make it share the statistics of `original`."""
    upgrade_stock_normaliser(copy)  # TorchRL's class can't share statistics, so it becomes this package's subclass.
    share_statistics(original, copy)
    if isinstance(copy, ObservationNorm):
        earlier_env = env_of(copy)
        if earlier_env is not None:
            earlier_env.empty_cache()  # Its specs' bounds were computed from the old statistics.


@contextlib.contextmanager
def temporarily_set(variable: contextvars.ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
