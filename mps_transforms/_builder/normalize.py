"""Which normalisers `normalize=` adds, and where in the stack."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, Transform

from .._transfer.trees import dtype_of, key_of, path_of, spec_keys, spec_leaves, unknown_key
from .._transforms.casts import SafeDeviceCast
from .._transforms.norm import ObservationNorm
from .adoption import duplicate
from .ready_env import ReadyEnv

NORMALISERS = (envs.ObservationNorm, envs.VecNormV2, envs.VecNorm)


def with_normalisers(
    simulator: EnvBase, transforms: list[Transform], keys: Sequence[NestedKey] | None, device: torch.device
) -> list[Transform]:
    """`transforms` with a normaliser for each of `keys`, or for each vector observation, that has none."""
    copies = [duplicate(transform) for transform in transforms]
    draft = ReadyEnv(simulator)  # Many transforms know their keys and specs only in an env.
    draft._install(copies, SafeDeviceCast(device), calibrated=False)
    stages, state_keys = _stages(draft, copies), spec_keys(draft.full_state_spec)
    final = spec_keys(stages[-1])
    # These finish what the simulator emits: a vector env's last observation of an episode is in its info until then.
    front = max((i + 1 for i, t in enumerate(transforms) if isinstance(t, envs.VecGymEnvTransform)), default=0)
    covered = {key for t in transforms if isinstance(t, NORMALISERS) for key in t.out_keys}
    added: dict[int, list[Transform]] = {}
    for key in final if keys is None else keys:
        seen = [index for index, stage in enumerate(stages) if key in spec_keys(stage)]
        if not seen:
            raise unknown_key("normalize", key, final)
        index = _origin(key, copies, stages, max(front, seen[0]), seen[-1])
        if keys is None and (key in state_keys or not any(_is_vector(stages[i], key) for i in (index, -1))):
            continue
        if key in state_keys:
            raise ValueError(
                f"{key!r} is also state that the env reads back, so normalising it in place would change the "
                f"simulation. Pass ObservationNorm(in_keys=[{key!r}], out_keys=['scaled']) instead."
            )
        if key not in covered:
            added.setdefault(index, []).append(ObservationNorm(in_keys=[key], standard_normal=True))
    if keys is None and not added and not covered:
        raise ValueError(
            f"normalize=True finds no floating-point vector among the observations {final}. "
            "Leave it out, or name the keys: normalize=[key]."
        )
    return [t for index in range(len(stages)) for t in (*added.get(index, ()), *transforms[index : index + 1])]


def _stages(env: ReadyEnv, transforms: list[Transform]) -> list[Composite]:
    """The observation spec before each transform and after the last. A cast that gave way changes nothing."""
    stages = [env.observation_spec]
    for transform in reversed(transforms):
        stages.insert(0, transform.parent.observation_spec if transform.container is env else stages[0])
    return stages


def _origin(key: NestedKey, transforms: list[Transform], stages: list[Composite], first: int, last: int) -> int:
    """The position just after the last transform that makes `key` from other keys or makes it floating-point."""
    for index in range(last, first, -1):
        maker, before, after = transforms[index - 1], stages[index - 1].get(key, None), stages[index].get(key, None)
        from_others = key in maker.out_keys and list(maker.in_keys) != list(maker.out_keys)
        if after is not None and (before is None or from_others or _is_float(after) != _is_float(before)):
            return index
    return first


def _is_float(spec: TensorSpec) -> bool:
    return getattr(dtype_of(spec), "is_floating_point", False)


def _is_vector(stage: Composite, key: NestedKey) -> bool:
    spec = next((leaf for path, leaf in spec_leaves(stage) if path == path_of(key)), None)
    group = stage[key_of(path_of(key)[:-1])] if len(path_of(key)) > 1 else stage
    return spec is not None and _is_float(spec) and len(spec.shape) == len(group.shape) + 1 and -1 not in spec.shape
