"""`EnvRecipe`: the function with which a collector's worker builds its env, on the CPU.

If the user gave `make_collector` a function, the worker calls that. If they gave an env, the worker builds a copy of
its *simulator*, which is the env beneath all transforms, and of the transforms that run on the CPU. In an env from
`mps_ready`, a `ReadyEnv`, those are the transforms before the *cast*, which moves the data to the GPU.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from torch import nn
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import Compose, EnvBase, EnvCreator, TrajCounter, Transform, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .._envs.adoption import duplicate
from .._envs.assembly import skips_calibration, temporarily_set
from .._envs.mps_ready import mps_ready
from .._envs.ready_env import ReadyEnv
from .._envs.simulator import OnCPU, batch_recipe, calls_public_step, make_env
from .._objects.pickling import Parcel, dumps
from .._simulators import mapping
from .._simulators.batch_env import BatchEnv
from .._simulators.gymnasium_envs import keeps_stock_spaces
from .._simulators.info import add_named_info, named_info
from .._transfer.devices import CPU
from .._transfer.layers import unwrap
from .acting_env import shareable_env, split_at_cast


class EnvRecipe(CloudpickleWrapper):
    """Builds a worker's env. The parent makes a recipe with `of`, and the worker calls it.

    The function is pickled at once, with its tensors on the CPU, so that even a forked worker gets nothing of the GPU.
    TorchRL wraps any env function that isn't a `CloudpickleWrapper` in one, whose pickling would end the sharing of an
    `EnvCreator`'s memory. So this class is a `CloudpickleWrapper` in name only, and is pickled as a plain object.
    """

    def __init__(self, pickled: Parcel) -> None:  # The base's metaclass allows only one argument.
        self._pickled = pickled

    @classmethod
    def of(cls, env: EnvBase, function: Callable[[], Any] | None, keeps_torchrls_spaces: bool) -> EnvRecipe:
        """Return a recipe that calls `function` or, if that is `None`, copies `env`.

        `keeps_torchrls_spaces` is the parent's value of the context variable `keeps_stock_spaces`, which the worker
        must match. If true, it turns off our fix for Gymnasium's discrete spaces that don't start at 0.
        """
        name_in_errors = "env's stack" if function is None else "env function"
        contents = (function or _copy_function(env), keeps_torchrls_spaces)
        return cls(Parcel(contents, name_in_errors, keeps_shared=shares_memory(function)))

    def __call__(self) -> EnvBase:
        function, keeps_torchrls_spaces = self._pickled.open()
        # A call of `mps_ready` in the user's function needn't measure statistics, since the parent sends its own.
        with temporarily_set(skips_calibration, True), temporarily_set(keeps_stock_spaces, keeps_torchrls_spaces):
            make_on_cpu = OnCPU(function)  # This builds on the CPU, whichever device the function names.
            return shareable_env(make_on_cpu(), CPU)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def shares_memory(function: Any) -> bool:
    """Tell whether `function` is an `EnvCreator`, whose envs share the state of their transforms between processes."""
    return isinstance(getattr(function, "func", function), EnvCreator)  # It may be inside a `functools.partial`.


def _copy_function(env: EnvBase) -> Callable[[], EnvBase]:
    """Return a function that builds a copy of `env` on the CPU."""
    simulator, _ = unwrap(env)
    pickled_simulator = _pickle_simulator(env, simulator)
    info_entries = named_info(simulator)  # The entries of Gymnasium's `info` that the user has asked to have as data.
    cpu_transforms, _ = split_at_cast(env)
    transforms = [duplicate(transform) for transform in cpu_transforms]
    is_ready_env = isinstance(env, ReadyEnv)
    # The user may have overridden the simulator's `step`. `mps_ready(simulator)` calls that override, whereas a
    # `TransformedEnv` calls only `_step`. The copy must do as `env` does.
    calls_override = calls_public_step(env)

    def build() -> EnvBase:
        _restore_trajectory_counters(transforms)
        new_simulator, _ = unwrap(make_env(pickle.loads(pickled_simulator)))
        if info_entries:
            add_named_info(new_simulator, info_entries)
        if calls_override:
            return mps_ready(new_simulator, *transforms, device=CPU)
        if is_ready_env:
            return mps_ready(TransformedEnv(new_simulator, Compose(), auto_unwrap=False), *transforms, device=CPU)
        return TransformedEnv(new_simulator, Compose(*transforms), auto_unwrap=False)

    return build


def _pickle_simulator(env: EnvBase, simulator: EnvBase) -> bytes:
    """Pickle `simulator`, or else a function or a Gymnasium id that makes it. `make_env` accepts all three."""
    is_rebuilt = isinstance(simulator, BatchedEnvBase | BatchEnv)  # Batched envs may own processes: don't pickle them.
    try:
        pickled = dumps(batch_recipe(simulator) if is_rebuilt else simulator, "simulator")
    except ValueError:  # It can't be pickled. `mps_ready` has kept the id or the function that it was given, if any.
        source = getattr(env.transform, "source", None)
        if source is None:
            raise
        pickled = dumps(source, "env function")
        is_rebuilt = True
    may_be_edited = simulator in mapping.edited_envs  # The user has called `env.map_simulators(function)` on it.
    if may_be_edited and (is_rebuilt or _pickles_only_its_arguments(simulator)):
        raise ValueError(
            "Workers build their simulators anew, so they would lack what env.map_simulators has changed. "
            "Make the collector first, and then call collector.map_simulators."
        )
    return pickled


def _pickles_only_its_arguments(simulator: EnvBase) -> bool:
    """Tell whether a pickle has only the arguments of the simulator's constructor, as for MuJoCo and Box2D."""
    from gymnasium.utils import EzPickle

    return any(isinstance(getattr(each, "unwrapped", each), EzPickle) for each in mapping.local_simulators(simulator))


def _restore_trajectory_counters(transforms: list[Transform]) -> None:
    """Give each `TrajCounter` a new count. It keeps its count in shared memory, and comes out of a pickle with none."""
    for module in nn.ModuleList(transforms).modules():
        if isinstance(module, TrajCounter) and module._traj_count is None:
            module._make_shared_value()
