"""`EnvParts`: all that `export_policy` needs of an env, which is the specs of its simulator and its transforms.

The *simulator* is the env beneath all TorchRL transforms. An export never runs the user's env: it runs copies of the
transforms on made-up observations. The *program* is the `ExportedProgram` that results. A *cast* is a transform that
moves data to a device and converts float64 to float32. *Stock* code is unmodified library code, as against the
user's. The functions after `read_env_parts` describe a transform, and word the error that refuses an export.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import traceback
from typing import Any, NoReturn

from tensordict import NestedKey
from torch import nn
from torchrl import envs
from torchrl.data import Composite
from torchrl.envs import EnvBase, GymWrapper, Transform
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.modules.utils.utils import _compute_missing_env_transforms

from .. import _upstream
from .._envs.adoption import duplicate, upgrade_stock_normaliser
from .._envs.simulator import on_cpu
from .._objects.copies import copy_for_the_cpu
from .._simulators.batch_env import BatchEnv
from .._simulators.gymnasium_envs import is_env
from .._simulators.mapping import innermost
from .._simulators.wrappers import Wrapper, wrappers_of
from .._transfer.devices import CPU
from .._transfer.layers import unwrap
from .._transfer.users_code import is_stock
from .._transforms.casts import DeviceCast, SafeDeviceCast
from .._transforms.key_use import NORMALISERS


@dataclasses.dataclass(frozen=True)
class EnvParts:
    """The specs of a simulator, and the transforms between that simulator and a policy.

    Attributes:
        observation_spec, action_spec, reward_spec, done_spec: The simulator's full specs on the CPU, with its batch
            dimensions. If `sub_env_count` isn't 0, they are the specs of one sub-env's simulator.
        transforms: The user's own transform objects, from the innermost. An export never runs or changes them.
        sub_env_count: The size of a `SerialEnv` or `ParallelEnv` whose sub-envs have transforms, and otherwise 0.
        sub_env_transform_count: How many of `transforms`, from the first, are inside each sub-env.
        need_simulator: The transforms that have turned out to fail without the real simulator.
        added_for_policy: The transforms that the policy asks for and the user's env lacks, such as a primer.
    """

    observation_spec: Composite
    action_spec: Composite
    reward_spec: Composite
    done_spec: Composite
    transforms: tuple[Transform, ...]
    sub_env_count: int = 0
    sub_env_transform_count: int = 0
    need_simulator: frozenset[Transform] = frozenset()
    added_for_policy: frozenset[Transform] = frozenset()

    def with_first_transforms(self, count: int) -> EnvParts:
        """Return these parts with only the first `count` transforms."""
        return dataclasses.replace(self, transforms=self.transforms[:count])

    def unbatched(self) -> EnvParts:
        """Return the parts of a single env: the specs have no batch dimensions, and there are no sub-envs."""
        return dataclasses.replace(
            self,
            observation_spec=first_of_batch(self.observation_spec),
            action_spec=first_of_batch(self.action_spec),
            reward_spec=first_of_batch(self.reward_spec),
            done_spec=first_of_batch(self.done_spec),
            sub_env_count=0,
            sub_env_transform_count=0,
        )

    def copy_transforms(self) -> list[Transform]:
        """Copy `transforms` to the CPU, in evaluation mode and with their current statistics frozen.

        A transform that needs the simulator is replaced by a plain `Transform`, which does nothing.
        """
        return [Transform() if each in self.need_simulator else _copy_transform(each) for each in self.transforms]


def read_env_parts(env: EnvBase, policy: Any) -> EnvParts:
    """Return the parts of `env`, plus the transforms that a collector would add for `policy`, and a final cast."""
    simulator, outer_transforms = unwrap(env)
    sub_env_parts = _parts_of_first_sub_env(simulator) if isinstance(simulator, BatchedEnvBase) else None
    if sub_env_parts is not None and sub_env_parts.transforms:
        parts = sub_env_parts
        inner_transforms = sub_env_parts.transforms
        sub_env_count = simulator.num_workers
    else:
        parts = _parts_of(env)
        inner_transforms = ()
        sub_env_count = 0
    for transform in inner_transforms:
        if isinstance(transform, NORMALISERS):
            refuse(name_of(transform), "each sub-env of the batch has statistics of its own", "Give it to mps_ready")

    added = _compute_missing_env_transforms(env, policy)  # An `InitTracker`, and the primers of recurrent modules.
    if "is_init" not in getattr(policy, "in_keys", ()):  # TorchRL asks for an `InitTracker` whatever the policy is.
        added = [transform for transform in added if not isinstance(transform, envs.InitTracker)]
    return dataclasses.replace(
        parts,
        transforms=(*inner_transforms, *outer_transforms, *added, SafeDeviceCast(CPU)),
        sub_env_count=sub_env_count,
        sub_env_transform_count=len(inner_transforms),
        added_for_policy=frozenset(added),
    )


def first_of_batch(batch: Any) -> Any:
    """Index a composite spec or a tensordict with 0 in each of its batch dimensions."""
    return batch[(0,) * batch.ndim] if batch.ndim else batch


def name_of(transform: Transform) -> str:
    """Return the name of a transform's class. A function that TorchRL has wrapped as a transform gives its own name."""
    function = getattr(transform, "func", None)
    return getattr(function, "__name__", type(transform).__name__)


def keys_written(transform: Transform) -> list[NestedKey]:
    """Return the keys that `transform` declares as its outputs, on the way to the policy or to the simulator."""
    return [*(transform.out_keys or ()), *(transform.in_keys_inv or ())]


def has_undeclared_keys(transform: Transform) -> bool:
    """Whether `transform` runs the user's code, and doesn't declare which keys that code reads or writes."""
    wraps_a_function = hasattr(transform, "func")
    runs_users_code = not is_stock(transform) or wraps_a_function
    return runs_users_code and not (transform.in_keys or keys_written(transform))


def index_of_raising_transform(error: Exception, transforms: list[Transform]) -> int | None:
    """Return the index of the transform in which `error` was raised, or `None` if it was raised elsewhere.

    TorchRL calls the transforms from inside an env's methods, so only the traceback shows which of them failed.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for index, transform in enumerate(transforms):
            if frame.f_locals.get("self") is transform:
                return index
    return None


def refuse(name: str, cause: str, repair: str) -> NoReturn:
    """Raise the error that says why the transform or module called `name` can't be exported."""
    raise ValueError(f"{name} can't be exported: {cause}. {repair}.")


def _parts_of(env: EnvBase) -> EnvParts:
    """Return the simulator's specs and the transforms around it, without looking into any sub-envs."""
    simulator, transforms = unwrap(env)
    _check_gymnasium_wrappers(simulator)
    return EnvParts(
        observation_spec=simulator.full_observation_spec.clone().to(CPU),
        action_spec=simulator.full_action_spec.clone().to(CPU),
        reward_spec=simulator.full_reward_spec.clone().to(CPU),
        done_spec=simulator.full_done_spec.clone().to(CPU),
        transforms=tuple(transforms),
    )


def _parts_of_first_sub_env(batch: BatchedEnvBase) -> EnvParts:
    """Build the first sub-env again on the CPU and return its parts. The real one may be in another process."""
    (make_on_cpu,) = on_cpu(batch.create_env_fn[:1])
    sub_env = make_on_cpu(**batch.create_env_kwargs[0])
    try:
        return _parts_of(sub_env)
    finally:
        sub_env.close(raise_if_closed=False)


def _copy_transform(transform: Transform) -> Transform:
    if isinstance(transform, DeviceCast | envs.DeviceCastTransform):
        return SafeDeviceCast(CPU)  # The program runs on the CPU, so a cast only has to convert float64 to float32.
    copy = copy_for_the_cpu(duplicate(transform)).eval()  # `duplicate` detaches the copy from the user's env.
    for module in copy.modules():
        for name, _ in module.named_buffers(recurse=False):
            if _upstream.is_recent_frames_entry(name):  # `CatFrames` and `TimeMaxPool` must forget the user's episode.
                setattr(module, name, nn.UninitializedBuffer())
        if isinstance(module, envs.TrajCounter):
            module._make_shared_value()  # Otherwise the copy's resets would increase the original's count.
    upgrade_stock_normaliser(copy)  # TorchRL's `ObservationNorm` becomes this package's subclass of it.
    if isinstance(copy, NORMALISERS):
        copy.frozen = True
    return copy


def _check_gymnasium_wrappers(simulator: EnvBase) -> None:
    """Refuse Gymnasium's `NormalizeObservation`, and log any other wrapper that may change observations or actions.

    Gymnasium's wrappers are inside the simulator, so the program doesn't contain them and the user must apply them.
    """
    wrappers = _gymnasium_wrappers_in(innermost(simulator))
    for wrapper in wrappers:
        if wrapper.normalises_observations:
            raise ValueError(
                f"Gymnasium's NormalizeObservation can't be exported: this {wrapper.name} lies below the env's "
                "transforms, so the program would lack its statistics. Build the env without it, and pass "
                "ObservationNorm(rms.mean, (rms.var + 1e-8) ** 0.5, ['observation'], standard_normal=True) to "
                "mps_ready, where rms is the wrapper's obs_rms. For a new training, use normalize=True."
            )
    if wrappers:
        unique_names = dict.fromkeys(wrapper.name for wrapper in wrappers)
        logging.getLogger("mps_transforms").warning(
            "These Gymnasium wrappers are not in the exported program: %s. If one changes observations or actions, "
            "apply it where the program runs.",
            ", ".join(unique_names),
        )


def _gymnasium_wrappers_in(simulator: EnvBase) -> list[Wrapper]:
    """List the wrappers that may change observations or actions, including those of a vector env's sub-envs."""
    if not isinstance(simulator, GymWrapper):
        return []
    gymnasium_env = _upstream.wrapped(simulator)
    if isinstance(simulator, BatchEnv):  # The batch from `mps_ready(num_envs=...)` keeps such a list itself.
        return gymnasium_env.wrappers
    if not is_env(gymnasium_env):  # It is from the old `gym` package.
        return []

    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    wrappers = wrappers_of(gymnasium_env)
    unwrapped = gymnasium_env.unwrapped
    if isinstance(unwrapped, SyncVectorEnv):
        for sub_env in unwrapped.envs:
            wrappers += wrappers_of(sub_env)
    elif isinstance(unwrapped, AsyncVectorEnv):  # Its sub-envs are in other processes, so look at a new sub-env.
        with contextlib.closing(unwrapped.env_fns[0]()) as sub_env:
            wrappers += wrappers_of(sub_env)
    return wrappers
