"""Which of an env's transforms lie between its simulator and a policy, as copies that can be traced."""

from __future__ import annotations

import copy
from typing import NamedTuple, NoReturn

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl import envs
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from .._acting.shipping import dumps
from .._builder.adoption import adopt, duplicate
from .._builder.simulator import on_cpu
from .._transfer.devices import CPU
from .._transfer.layers import flatten, unwrap
from .._transfer.paths import is_under
from .._transfer.trees import spec_keys
from .._transfer.users_code import is_users
from .._transforms.casts import DeviceCast
from .._transforms.stateless import is_stateless


class Front(NamedTuple):
    """What lies before a policy and after it. The specs are those of one simulator."""

    observations: Composite
    transforms: list[Transform]
    inverses: list[Transform]
    actions: Composite


def front_of(env: EnvBase, inputs: list[NestedKey]) -> Front:
    """All that leads from the simulator of `env` to `inputs`, and from an action back."""
    simulator, stack = _opened(env)
    raw = simulator.full_observation_spec_unbatched
    needed, kept = set(inputs), list[Transform]()
    for transform in reversed(stack):
        reads, writes = set(transform.in_keys or ()), set(transform.out_keys or ())
        is_blind = not (reads or writes) and (is_users(type(transform)) or hasattr(transform, "func"))
        if isinstance(transform, DeviceCast) or is_blind or _overlap(needed, writes):
            kept[:0] = _traceable(transform)
            needed = needed | set(spec_keys(raw)) if is_blind else needed - writes | reads
    leaves = [key for key in spec_keys(raw) if _overlap({key}, needed)]
    has_blind = any(not (each.in_keys or isinstance(each, DeviceCast)) for each in kept)
    for key in (key for key in needed if not has_blind and not _overlap({key}, set(leaves))):
        makers = [type(each).__name__ for each in stack if key in _declared(each)]
        _refuse(makers[0] if makers else "The policy", f"the policy reads {key!r}, which is no observation")
    actions = set(env.action_keys) | set(simulator.action_keys)
    inverses = [each for each in stack if not isinstance(each, DeviceCast) and actions & set(each.in_keys_inv or ())]
    inverses = [_on_the_cpu(each) for each in reversed(inverses)]
    return Front(
        Composite({key: raw[key] for key in leaves}).to(CPU),
        kept,
        inverses,
        simulator.full_action_spec_unbatched.to(CPU),
    )


def check_has_no_memory(transform: Transform, data: TensorDictBase) -> None:
    """Refuse a transform of the user's that a call changes, or that gives two results for `data`."""
    if not is_stateless(transform):
        trial = copy.deepcopy(transform)
        before, first, second = dumps(trial, "transform", by_value=True), *(trial._call(data.clone()) for _ in "ab")
        if before != dumps(trial, "transform", by_value=True) or (first != second).any():
            _refuse(type(transform).__name__, "it has a memory, or draws random numbers")


def _opened(env: EnvBase) -> tuple[EnvBase, list[Transform]]:
    """The simulator of one member of `env`, and all transforms above it."""
    simulator, stack = unwrap(env)
    described = getattr(simulator, "meta_data", None) if isinstance(simulator, BatchedEnvBase) else None
    if described is None or "Transform" not in (described[0] if isinstance(described, list) else described).env_str:
        return simulator, stack
    with torch.random.fork_rng(devices=[]):
        member = on_cpu(simulator.create_env_fn[:1])[0](**simulator.create_env_kwargs[0])
        _ = member.specs
    inner, own = _opened(member)
    member.close(raise_if_closed=False)
    for norm in (each for each in own if isinstance(each, envs.ObservationNorm | envs.VecNormV2 | envs.VecNorm)):
        _refuse(type(norm).__name__, "each member of the batch has statistics of its own", "Give it to mps_ready")
    return inner, own + stack


def _traceable(transform: Transform) -> list[Transform]:
    if isinstance(transform, envs.VecNormV2) and transform.stateful:
        return [_on_the_cpu(each) for each in flatten(transform.to_observation_norm())]
    is_own = is_users(type(transform)) or hasattr(transform, "func")
    if not (is_stateless(transform) or (is_own and not _has_own_step(transform))):
        _refuse(type(transform).__name__, "it has a memory, or reads more than the step's own output")
    return [transform if isinstance(transform, DeviceCast) else _on_the_cpu(transform)]


def _has_own_step(transform: Transform) -> bool:
    return type(transform)._step is not Transform._step or isinstance(transform, envs.CatFrames | envs.TimeMaxPool)


def _on_the_cpu(transform: Transform) -> Transform:
    keys = {name: getattr(transform, name) for name in ("in_keys", "out_keys")}  # Some work theirs out from their env.
    own = copy.deepcopy(duplicate(transform)).to(CPU).eval()
    for name, value in keys.items():
        if getattr(own, name) != value:
            setattr(own, name, value)
    adopt(own)
    if hasattr(own, "freeze"):
        own.frozen = True
    own.set_missing_tolerance(True)
    return own


def _declared(transform: Transform) -> list[NestedKey]:
    named = (getattr(transform, name, None) or () for name in ("out_keys", "init_keys", "step_count_keys"))
    return [*spec_keys(getattr(transform, "primers", None)), *(key for keys in named for key in keys)]


def _overlap(some: set[NestedKey], others: set[NestedKey]) -> bool:
    return any(is_under(one, other) or is_under(other, one) for one in some for other in others)


def _refuse(
    name: str, cause: str, fix: str = "Keep it outside the program, and export the network after it"
) -> NoReturn:
    raise ValueError(f"{name} can't be exported: {cause}. {fix}.")
