"""Which normalisers `normalize=` adds, and where in the stack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from .._simulators.info import GROUP, info_keys
from .._transfer.paths import key_of, path_of
from .._transfer.trees import dtype_of, spec_keys, spec_leaves, unknown_key
from .._transforms.casts import SafeDeviceCast
from .._transforms.key_use import NORMALISERS, KeyUse, use_of
from .._transforms.norm import ObservationNorm
from .._transforms.raw import RAW, KeepRaw
from .._transforms.stack import specs_before
from .adoption import duplicate, upgrade_stock_normaliser
from .assembly import assemble
from .pipeline import Pipeline
from .ready_env import ReadyEnv


class _Leaf(NamedTuple):
    is_float: bool
    is_vector: bool


_Stage = dict[NestedKey, _Leaf]


def with_normalisers(
    simulator: EnvBase, transforms: list[Transform], keys: Sequence[NestedKey] | None, device: torch.device
) -> list[Transform]:
    """`transforms` with a normaliser for each of `keys`, or for each vector observation, that has none."""
    copies = [duplicate(transform) for transform in transforms]
    draft = ReadyEnv(simulator, Pipeline())  # Many transforms know their keys and specs only in an env.
    assemble(draft.transform, copies, SafeDeviceCast(device), calibrated=False)
    stages, state_keys = _stages(draft, copies), set(spec_keys(draft.full_state_spec))
    final, reported = list(stages[-1]), info_keys(simulator)
    # These finish what the simulator emits: a vector env's last observation of an episode is in its info until then.
    front = max((i + 1 for i, t in enumerate(transforms) if isinstance(t, envs.VecGymEnvTransform)), default=0)
    covered = {key for t in transforms if isinstance(t, NORMALISERS) for key in t.out_keys}
    added: dict[int, list[Transform]] = {}
    for key in [key for key in final if key not in covered and path_of(key)[0] != RAW] if keys is None else keys:
        seen = [index for index, stage in enumerate(stages) if key in stage]
        if not seen:
            raise unknown_key("normalize", key, final)
        index = _origin(key, copies, stages, max(front, seen[0]), seen[-1])
        is_vector = any(stages[i][key].is_vector for i in (index, -1) if key in stages[i])
        if keys is None and (key in state_keys or key in reported or not is_vector):
            continue
        if key in reported and path_of(key)[0] == GROUP:
            raise ValueError(f"{key!r} comes from info=, and is NaN where a step lacks it. Leave it out of normalize=.")
        if key in state_keys:
            raise ValueError(
                f"{key!r} is also state that the env reads back, so normalising it in place would change the "
                f"simulation. Pass ObservationNorm(in_keys=[{key!r}], out_keys=['scaled']) instead."
            )
        if key not in covered:
            norm = ObservationNorm(in_keys=[key], standard_normal=True)
            norm.is_placed_for_user = True
            added.setdefault(_after_last_reader(key, copies, index, seen[-1]), []).append(norm)
    if keys is None and not added and not covered:
        raise ValueError(
            f"normalize=True finds no floating-point vector among the observations {final}. "
            "Leave it out, or name the keys: normalize=[key]."
        )
    return [t for index in range(len(stages)) for t in (*added.get(index, ()), *transforms[index : index + 1])]


def _stages(env: ReadyEnv, transforms: list[Transform]) -> list[_Stage]:
    """The observations before each transform and after the last. A cast that gave way changes nothing."""
    before, stage = {}, None
    for transform, spec in specs_before(env):
        stage = before[transform] = stage or _stage(spec["full_observation_spec"])
        in_place = isinstance(transform, ObservationNorm) and transform.in_keys == transform.out_keys
        if not (in_place and all(key in stage and stage[key].is_float for key in transform.in_keys)):
            stage = None  # Reading it again after each of many normalisers would take time in their square.
    stages = [_stage(env.observation_spec)]
    for transform in reversed(transforms):
        stages.insert(0, before.get(transform, stages[0]))
    return stages


def _stage(observations: Composite) -> _Stage:
    stage = {}
    for path, spec in spec_leaves(observations):  # A lazy stack's whole comes after its members.
        is_float = getattr(dtype_of(spec), "is_floating_point", False)
        whole = is_float and all(isinstance(name, str) for name in path) and -1 not in spec.shape
        group = observations[path[:-1]] if whole and path[:-1] else observations
        stage[key_of(path)] = _Leaf(is_float, whole and len(spec.shape) == len(group.shape) + 1)
    return stage


def _origin(key: NestedKey, transforms: list[Transform], stages: list[_Stage], first: int, last: int) -> int:
    """The position just after the last transform that makes `key` from other keys or makes it floating-point."""
    for index in range(last, first, -1):
        maker, before, after = transforms[index - 1], stages[index - 1].get(key), stages[index].get(key)
        from_others = key in (maker.out_keys or ()) and list(maker.in_keys) != list(maker.out_keys)
        if after is not None and (before is None or from_others or after.is_float != before.is_float):
            return index
    return first


def _after_last_reader(key: NestedKey, transforms: list[Transform], first: int, last: int) -> int:
    """The earliest position from `first` to `last` after which transforms only rewrite `key` or leave it alone."""
    for index in range(last, first, -1):
        if use_of(transforms[index - 1], key) is KeyUse.READS:
            return index
    return first


def with_raw_copies(transforms: list[Transform]) -> list[Transform]:
    """`transforms` with a `KeepRaw` just before each normaliser."""
    stack = []
    for transform in transforms:
        if isinstance(transform, NORMALISERS) and transform.out_keys:
            stack.append(KeepRaw(transform.in_keys[: len(transform.out_keys)], transform.out_keys))
        stack.append(transform)
    if len(stack) == len(transforms):
        raise ValueError("keep_raw=True keeps what a normaliser reads, and this env has none. Add normalize=True.")
    return stack


def set_running(transforms: list[Transform]) -> None:
    """Make the statistics run of each normaliser that has measured its own, or is about to. Given ones stay."""
    norms = [each for each in transforms if isinstance(each, envs.ObservationNorm)]
    has_measured = {each for each in norms if isinstance(each, ObservationNorm) and each.stats.revision}
    chosen = [each for each in norms if each in has_measured or not each.initialized]
    if not chosen and not any(getattr(each, "running", isinstance(each, NORMALISERS[1:])) for each in transforms):
        raise ValueError("stats='running' needs a normaliser that measures its statistics. Add normalize=True.")
    for norm in chosen:
        upgrade_stock_normaliser(norm)
        norm.start_running()
