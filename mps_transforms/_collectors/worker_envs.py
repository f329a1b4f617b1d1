"""The parent's env as workers get it: a function that builds it again."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import Compose, EnvBase, EnvCreator, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._envs.adoption import duplicate
from .._envs.assembly import skips_calibration, temporarily_set
from .._envs.mps_ready import mps_ready
from .._envs.ready_env import ReadyEnv
from .._envs.simulator import OnCPU, batch_recipe, calls_public_step, make_env
from .._objects.pickling import Parcel, dumps
from .._simulators import mapping
from .._simulators.batch_env import BatchEnv
from .._simulators.gymnasium_envs import as_in_torchrl
from .._simulators.info import add_named_info, named_info
from .._transfer.devices import CPU
from .._transfer.layers import unwrap
from .acting_env import split_at_cast, usable_env


class EnvRecipe(CloudpickleWrapper):
    """A worker's env function: the user's own, or else one that copies `env`.

    It is pickled already, so that it holds nothing of the device and suits `fork` too. Its class keeps TorchRL from
    pickling it again in a way that would end the sharing of an `EnvCreator`'s memory.
    """

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    @classmethod
    def of(cls, env: EnvBase, function: Callable[[], Any] | None, is_as_in_torchrl: bool) -> EnvRecipe:
        what = "env's stack" if function is None else "env function"
        return cls(Parcel((function or _copier(env), is_as_in_torchrl), what, keeps_shared=shares_memory(function)))

    def __call__(self) -> EnvBase:
        function, is_as_in_torchrl = self._parcel.open()
        with temporarily_set(skips_calibration, True), temporarily_set(as_in_torchrl, is_as_in_torchrl):
            return usable_env(OnCPU(function)(), CPU)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def shares_memory(function: Any) -> bool:
    """Whether the envs that `function` makes share the state of their transforms between processes."""
    return isinstance(getattr(function, "func", function), EnvCreator)


def _copier(env: EnvBase) -> Callable[[], EnvBase]:
    simulator, _ = unwrap(env)
    is_a_batch = isinstance(simulator, BatchedEnvBase | BatchEnv)
    is_built_anew = is_a_batch
    try:
        make_simulator = dumps(batch_recipe(simulator) if is_a_batch else simulator, "simulator")
    except ValueError:
        if (source := getattr(env.transform, "source", None)) is None:
            raise
        make_simulator = dumps(source, "env function")
        is_built_anew = True
    if simulator in mapping.mapped and (is_built_anew or _pickles_its_arguments(simulator)):
        raise ValueError(
            "Workers build their simulators anew, so they would lack what env.map_simulators has changed. "
            "Make the collector first, and then call collector.map_simulators."
        )
    info_paths = named_info(simulator)
    transforms = [duplicate(transform) for transform in split_at_cast(env)[0]]
    is_ready, is_bare = isinstance(env, ReadyEnv), calls_public_step(env)

    def build() -> EnvBase:
        _upstream.renew_counters(transforms)
        copy = unwrap(make_env(pickle.loads(make_simulator)))[0]
        if info_paths:
            add_named_info(copy, info_paths)
        if is_bare:
            return mps_ready(copy, *transforms, device=CPU)
        stack = TransformedEnv(copy, Compose(*([] if is_ready else transforms)), auto_unwrap=False)
        return mps_ready(stack, *transforms, device=CPU) if is_ready else stack

    return build


def _pickles_its_arguments(simulator: EnvBase) -> bool:
    """Whether a pickle holds only the arguments of the simulator's constructor, as for MuJoCo and Box2D."""
    from gymnasium.utils import EzPickle

    return any(isinstance(getattr(each, "unwrapped", each), EzPickle) for each in mapping.local_simulators(simulator))
