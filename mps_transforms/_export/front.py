"""`Front`: the specs of an env's simulator and the transforms above it, which an export copies as it needs them."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import traceback
from typing import Any, NoReturn

from tensordict import NestedKey
from torchrl import envs
from torchrl.data import Composite
from torchrl.envs import EnvBase, GymWrapper, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._envs.adoption import duplicate, upgrade_stock_normaliser
from .._envs.simulator import on_cpu
from .._objects.thread_copy import copy_for_the_cpu
from .._simulators.batch_env import BatchEnv
from .._simulators.gymnasium_envs import is_env
from .._simulators.mapping import innermost
from .._simulators.wrappers import Wrapper, wrappers_of
from .._transfer.devices import CPU
from .._transfer.layers import unwrap
from .._transfer.users_code import is_stock
from .._transforms.casts import DeviceCast, SafeDeviceCast
from .._transforms.key_use import NORMALISERS

# Gymnasium's wrappers lie below the env that an export sees. One that normalises is refused, and others are named.


def check_wrappers(simulator: EnvBase) -> None:
    """Refuse Gymnasium's `NormalizeObservation` under `simulator`, and log the wrappers that the user must apply."""
    wrappers = _wrappers_under(innermost(simulator))
    for wrapper in wrappers:
        if wrapper.normalises_observations:
            raise ValueError(
                f"Gymnasium's NormalizeObservation can't be exported: this {wrapper.name} lies below the env's "
                "transforms, so the program would lack its statistics. Build the env without it, and pass "
                "ObservationNorm(rms.mean, (rms.var + 1e-8) ** 0.5, ['observation'], standard_normal=True) to "
                "mps_ready, where rms is the wrapper's obs_rms. For a new training, use normalize=True."
            )
    if wrappers:
        names = ", ".join(dict.fromkeys(wrapper.name for wrapper in wrappers))
        logging.getLogger("mps_transforms").warning(
            "These Gymnasium wrappers are not in the exported program: %s. If one changes observations or actions, "
            "apply it where the program runs.",
            names,
        )


def _wrappers_under(simulator: EnvBase) -> list[Wrapper]:
    if isinstance(simulator, BatchEnv):
        return _upstream.wrapped(simulator).wrappers
    if not (isinstance(simulator, GymWrapper) and is_env(_upstream.wrapped(simulator))):
        return []

    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    env = _upstream.wrapped(simulator)
    wrappers = wrappers_of(env)
    if isinstance(env.unwrapped, SyncVectorEnv):
        for member in env.unwrapped.envs:
            wrappers += wrappers_of(member)
    elif isinstance(env.unwrapped, AsyncVectorEnv):  # Its members are in other processes, so look at a new one.
        with contextlib.closing(env.unwrapped.env_fns[0]()) as member:
            wrappers += wrappers_of(member)
    return wrappers


@dataclasses.dataclass(frozen=True)
class Front:
    """All that lies between a simulator and a policy.

    Attributes:
        observations, actions, rewards, dones: The simulator's specs on the CPU, with its batch dimensions.
        transforms: The user's own objects, from the innermost. They are never run or changed.
        members: The size of a `SerialEnv` or `ParallelEnv` whose members have transforms, and otherwise 0.
        member_transforms: How many of `transforms` are inside each member.
        needs_simulator: Those of `transforms` that can't run without the real simulator.
        lacking: Those of `transforms` that the policy asks for and the env doesn't have, such as a primer.
    """

    observations: Composite
    actions: Composite
    rewards: Composite
    dones: Composite
    transforms: tuple[Transform, ...]
    members: int = 0
    member_transforms: int = 0
    needs_simulator: frozenset[Transform] = frozenset()
    lacking: frozenset[Transform] = frozenset()

    def with_first(self, count: int) -> Front:
        """The same with only the first `count` transforms."""
        return dataclasses.replace(self, transforms=self.transforms[:count])

    def of_one_env(self) -> Front:
        """The same with specs that have no batch dimensions."""
        specs = {name: without_batch(getattr(self, name)) for name in ("observations", "actions", "rewards", "dones")}
        return dataclasses.replace(self, members=0, member_transforms=0, **specs)

    def copies(self) -> list[Transform]:
        """New copies of `transforms` on the CPU, in evaluation mode, with the statistics of this moment.

        A transform that needs the simulator is replaced by one that does nothing.
        """
        return [Transform() if each in self.needs_simulator else _copy(each) for each in self.transforms]


def front_of(env: EnvBase, policy: Any) -> Front:
    """The front of `env`, with the transforms that a collector would add for `policy`, and a cast to float32."""
    simulator, stack = unwrap(env)
    members, inner_stack = 0, []
    if isinstance(simulator, BatchedEnvBase):
        member = on_cpu(simulator.create_env_fn[:1])[0](**simulator.create_env_kwargs[0])
        try:
            front = _bare_front(member)
        finally:
            member.close(raise_if_closed=False)
        members, inner_stack = simulator.num_workers, list(front.transforms)
    if not inner_stack:
        front, members = _bare_front(env), 0
    for transform in inner_stack:
        if isinstance(transform, NORMALISERS):
            refuse(name_of(transform), "each member of the batch has statistics of its own", "Give it to mps_ready")
    lacking = _upstream.missing_policy_transforms(env, policy)
    if "is_init" not in getattr(policy, "in_keys", ()):  # TorchRL asks for an InitTracker whatever the policy is.
        lacking = [each for each in lacking if not isinstance(each, envs.InitTracker)]
    return dataclasses.replace(
        front,
        transforms=(*inner_stack, *stack, *lacking, SafeDeviceCast(CPU)),
        members=members,
        member_transforms=len(inner_stack),
        lacking=frozenset(lacking),
    )


def without_batch(specs: Composite) -> Composite:
    return specs[(0,) * specs.ndim] if specs.ndim else specs


def name_of(transform: Transform) -> str:
    """The name of a transform's class, or of the function that it wraps."""
    return getattr(getattr(transform, "func", None), "__name__", type(transform).__name__)


def keys_written(transform: Transform) -> list[NestedKey]:
    """The keys that `transform` says it writes, into an observation or into an action."""
    return [*(transform.out_keys or ()), *(transform.in_keys_inv or ())]


def hides_its_keys(transform: Transform) -> bool:
    """Whether `transform` runs the user's code, and doesn't say which keys that reads or writes."""
    is_users = not is_stock(transform) or hasattr(transform, "func")
    return is_users and not (transform.in_keys or keys_written(transform))


def raiser_of(error: Exception, transforms: list[Transform]) -> int | None:
    """The index of the transform in which `error` arose, if it arose in one."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for index, transform in enumerate(transforms):
            if frame.f_locals.get("self") is transform:
                return index
    return None


def refuse(name: str, cause: str, repair: str) -> NoReturn:
    raise ValueError(f"{name} can't be exported: {cause}. {repair}.")


def _bare_front(env: EnvBase) -> Front:
    simulator, stack = unwrap(env)
    check_wrappers(simulator)
    return Front(
        observations=simulator.full_observation_spec.clone().to(CPU),
        actions=simulator.full_action_spec.clone().to(CPU),
        rewards=simulator.full_reward_spec.clone().to(CPU),
        dones=simulator.full_done_spec.clone().to(CPU),
        transforms=tuple(stack),
    )


def _copy(transform: Transform) -> Transform:
    if isinstance(transform, DeviceCast | envs.DeviceCastTransform):
        return SafeDeviceCast(CPU)
    copy = copy_for_the_cpu(duplicate(transform)).eval()
    _upstream.forget_episode(copy)
    upgrade_stock_normaliser(copy)
    if isinstance(copy, NORMALISERS):
        copy.frozen = True
    return copy
