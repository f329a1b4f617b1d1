"""Implements the options `normalize=`, `stats=` and `keep_raw=` of `mps_ready`, on a list of transforms.

The *simulator* is the env under the transforms. A *position* is a gap in the list: position 0 is before the first
transform, and position `i + 1` is just after transform `i`. *Stock* means unmodified TorchRL. `envs.ObservationNorm`
is the stock normaliser, and plain `ObservationNorm` is this package's subclass, whose statistics can be shared, and
can be *running*: updated between batches. `NORMALISERS` are the stock `ObservationNorm`, `VecNormV2` and `VecNorm`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from .. import _upstream
from .._simulators.info import INFO_KEY, info_keys
from .._transfer.layers import unwrap
from .._transfer.paths import key_of, path_of
from .._transfer.trees import dtype_of, spec_keys, spec_leaves, unknown_key
from .._transforms.casts import SafeDeviceCast
from .._transforms.key_use import NORMALISERS, KeyUse, use_of
from .._transforms.norm import ObservationNorm
from .._transforms.raw import RAW as RAW_GROUP
from .._transforms.raw import KeepRaw
from .._transforms.stack import specs_before
from .adoption import duplicate, share_statistics, upgrade_stock_normaliser
from .assembly import assemble
from .ordering import narrows
from .pipeline import Pipeline
from .ready_env import ReadyEnv


def with_normalisers(
    simulator: EnvBase, transforms: list[Transform], keys: Sequence[NestedKey] | None, device: torch.device
) -> list[Transform]:
    """Return `transforms` with a new normaliser for each of `keys` that has none. This is `normalize=`.

    `keys=None` chooses every floating-point vector observation. Each normaliser comes after the transform that creates
    its key, and after every transform that computes something from the key, so that those see the simulator's values.
    """
    trial = _TrialEnv(simulator, transforms, device)
    state_keys = set(spec_keys(trial.env.full_state_spec))
    keys_from_info = info_keys(simulator)
    already_normalised = set()
    for transform in transforms:
        if isinstance(transform, NORMALISERS):
            already_normalised.update(transform.out_keys)

    if keys is None:
        excluded = {*already_normalised, *state_keys, *keys_from_info}
        # The group "raw" has the unnormalised copies that `keep_raw=` makes.
        candidates = [key for key in trial.final_keys if key not in excluded and path_of(key)[0] != RAW_GROUP]
        keys = [key for key in candidates if trial.is_float_vector(key)]
        if not keys and not already_normalised:
            raise ValueError(
                f"normalize=True finds no floating-point vector among the observations {trial.final_keys}. "
                "Leave it out, or name the keys: normalize=[key]."
            )

    norms_at: dict[int, list[Transform]] = {}
    for key in keys:
        if not trial.positions_with(key):
            raise unknown_key("normalize", key, trial.final_keys)
        if key in keys_from_info and path_of(key)[0] == INFO_KEY:
            raise ValueError(f"{key!r} comes from info=, and is NaN where a step lacks it. Leave it out of normalize=.")
        if key in state_keys:
            raise ValueError(
                f"{key!r} is also state that the env reads back, so normalising it in place would change the "
                f"simulation. Pass ObservationNorm(in_keys=[{key!r}], out_keys=['scaled']) instead."
            )
        if key not in already_normalised:
            norm = ObservationNorm(in_keys=[key], standard_normal=True)
            norm.is_placed_for_user = True  # The user didn't choose its position, so a later append may move it.
            norms_at.setdefault(trial.normaliser_position(key), []).append(norm)

    result = list(norms_at.get(0, []))
    for index, transform in enumerate(transforms):
        result += [transform, *norms_at.get(index + 1, [])]
    return result


class _Observation(NamedTuple):
    is_float: bool
    is_float_vector: bool


class _TrialEnv:
    """A throwaway env with copies of the transforms, since many transforms know their keys and specs only in an env."""

    def __init__(self, simulator: EnvBase, transforms: list[Transform], device: torch.device) -> None:
        self.transforms = [duplicate(transform) for transform in transforms]
        self.env = ReadyEnv(simulator, Pipeline())
        assemble(self.env.transform, self.transforms, SafeDeviceCast(device), calibrated=False)
        self.observations_at = self._observations_by_position()
        self.final_keys = list(self.observations_at[-1])
        # A vector env's last observation of an episode lies in its info until `VecGymEnvTransform` moves it into the
        # data. A normaliser before that transform would miss the observation.
        self.earliest_position = 0
        for index, transform in enumerate(transforms):
            if isinstance(transform, envs.VecGymEnvTransform):
                self.earliest_position = index + 1

    def _observations_by_position(self) -> list[dict[NestedKey, _Observation]]:
        inputs_of = {}
        observations = None
        for transform, output_spec in specs_before(self.env):
            if observations is None:
                observations = _describe(output_spec["full_observation_spec"])
            inputs_of[transform] = observations
            # Reuse the description if it still fits. Otherwise one normaliser for each key would take quadratic time.
            if not _only_rescales(transform, observations):
                observations = None
        by_position = [_describe(self.env.observation_spec)]
        for transform in reversed(self.transforms):
            # `assemble` drops casts such as `DoubleToFloat`. For a dropped transform, the input equals the output.
            output = by_position[0]
            by_position.insert(0, inputs_of.get(transform, output))
        return by_position

    def positions_with(self, key: NestedKey) -> list[int]:
        return [position for position, observations in enumerate(self.observations_at) if key in observations]

    def is_float_vector(self, key: NestedKey) -> bool:
        """Whether a final key is a floating-point vector, either where it is created or in the env's output."""
        where_created = self.observations_at[self._creation_position(key)]
        final = self.observations_at[-1]
        return final[key].is_float_vector or (key in where_created and where_created[key].is_float_vector)

    def normaliser_position(self, key: NestedKey) -> int:
        """Return the position just after the last transform that creates `key` or computes something from it.

        Only stock transforms that change `key` in place, such as `CatFrames`, will then get normalised values.
        """
        created_at = self._creation_position(key)
        for position in range(self.positions_with(key)[-1], created_at, -1):
            if use_of(self.transforms[position - 1], key) is KeyUse.READS:
                return position
        return created_at

    def _creation_position(self, key: NestedKey) -> int:
        """Return the position just after the last transform that adds `key`, recomputes it or changes it to float."""
        positions = self.positions_with(key)
        first = max(self.earliest_position, positions[0])
        for position in range(positions[-1], first, -1):
            transform = self.transforms[position - 1]
            before = self.observations_at[position - 1].get(key)
            after = self.observations_at[position].get(key)
            from_other_keys = key in (transform.out_keys or ()) and list(transform.in_keys) != list(transform.out_keys)
            if after is not None and (before is None or from_other_keys or after.is_float != before.is_float):
                return position
        return first


def _describe(observation_spec: Composite) -> dict[NestedKey, _Observation]:
    """Describe each leaf of `observation_spec`. A vector has exactly one dimension more than the group around it."""
    observations = {}
    # A lazy stack of specs yields a key once for each stacked spec, with that spec's integer index in the path. If
    # every stacked spec has the key, it comes once more with no index, and overwrites the earlier entries.
    for path, spec in spec_leaves(observation_spec):
        is_float = getattr(dtype_of(spec), "is_floating_point", False)  # A non-tensor spec has no dtype.
        has_stack_index = not all(isinstance(name, str) for name in path)
        is_ragged = -1 in spec.shape
        is_float_vector = False
        if is_float and not has_stack_index and not is_ragged:
            group = observation_spec[path[:-1]] if len(path) > 1 else observation_spec
            is_float_vector = len(spec.shape) == len(group.shape) + 1
        observations[key_of(path)] = _Observation(is_float, is_float_vector)
    return observations


def _only_rescales(transform: Transform, observations: dict[NestedKey, _Observation]) -> bool:
    """Whether `transform` normalises floating-point keys in place, so that `observations` describes its output too."""
    if not isinstance(transform, ObservationNorm) or transform.in_keys != transform.out_keys:
        return False
    return all(key in observations and observations[key].is_float for key in transform.in_keys)


def set_running(transforms: list[Transform]) -> None:
    """Start updating all measured statistics. This is `stats="running"`. A given `loc` and `scale` stay fixed."""
    chosen = []
    for norm in transforms:
        if isinstance(norm, envs.ObservationNorm):
            was_measured = isinstance(norm, ObservationNorm) and norm.stats.revision > 0  # 0 for a given `loc`.
            will_be_measured = not norm.initialized
            if was_measured or will_be_measured:
                chosen.append(norm)
    if not chosen and not any(_is_running_already(transform) for transform in transforms):
        raise ValueError("stats='running' needs a normaliser that measures its statistics. Add normalize=True.")
    for norm in chosen:
        upgrade_stock_normaliser(norm)
        norm.start_running()


def _is_running_already(transform: Transform) -> bool:
    return isinstance(transform, envs.VecNormV2 | envs.VecNorm) or getattr(transform, "running", False)


def with_raw_copies(transforms: list[Transform]) -> list[Transform]:
    """Put a `KeepRaw` before each normaliser, which copies the normaliser's inputs under "raw". This is `keep_raw=`."""
    result = []
    for transform in transforms:
        if isinstance(transform, NORMALISERS) and transform.out_keys:
            # A stateless `VecNormV2` lists the keys of its statistics after the keys that it normalises.
            normalised_keys = transform.in_keys[: len(transform.out_keys)]
            result.append(KeepRaw(normalised_keys, transform.out_keys))
        result.append(transform)
    if len(result) == len(transforms):
        raise ValueError("keep_raw=True keeps what a normaliser reads, and this env has none. Add normalize=True.")
    return result


def with_read_only_normalisers(transforms: list[Transform], source: EnvBase) -> list[Transform]:
    """Return `transforms` with a read-only version of each normaliser of `source`. This is `stats=source`.

    The read-only versions replace any normalisers in `transforms` for the same keys. Rewards are left as the simulator
    gives them, because an env for evaluation must report true returns.

    Each version gets the position that corresponds to its position in `source`. To find that, each transform of
    `source` that isn't a normaliser is matched with the next transform of the same type in `transforms`.
    """
    _, source_transforms = unwrap(source)
    # `mps_ready` manages float32 casts and `KeepRaw`s by itself, so they have no counterpart to be matched with.
    source_transforms = [each for each in source_transforms if not (narrows(each) or isinstance(each, KeepRaw))]
    source_norms = [each for each in source_transforms if isinstance(each, NORMALISERS)]
    if not source_norms:
        raise ValueError("The env that is given as stats= has no normaliser. Build it with normalize=True.")
    source_keys = set()
    for norm in source_norms:
        source_keys |= _keys_written(norm)
    result = [each for each in transforms if not (isinstance(each, NORMALISERS) and _keys_written(each) <= source_keys)]

    position = 0  # In `result`, just after the last transform that has been matched or inserted.
    unmatched: list[Transform] = []
    for source_transform in source_transforms:
        if source_transform in source_norms:
            _refuse_different_input(source_transform, unmatched)
            read_only = _read_only_version(source_transform, source)
            if read_only is not None:
                result.insert(position, read_only)
                position += 1
            continue
        remaining_types = [type(transform) for transform in result[position:]]
        if type(source_transform) in remaining_types:
            position += remaining_types.index(type(source_transform)) + 1
        else:
            unmatched.append(source_transform)
    return result


def _keys_written(norm: Transform) -> set[NestedKey]:
    """Return the keys that `norm` writes: its outputs, and the actions that it passes to the simulator."""
    return {*norm.out_keys, *norm.in_keys_inv}


def _refuse_different_input(norm: Transform, unmatched: list[Transform]) -> None:
    """Raise if an input of `norm` is written by a transform in `unmatched`, which only the source env has."""
    for transform in unmatched:
        for key in norm.in_keys:
            if key in (transform.out_keys or ()):
                name = type(transform).__name__
                raise ValueError(
                    f"The statistics of {key!r} are of what a {name} makes, and this env has none. "
                    f"Give it the same transform: mps_ready(env, {name}(...), stats=...)."
                )


def _read_only_version(norm: Transform, source: EnvBase) -> Transform | None:
    """Return a normaliser that shares the statistics of `norm` read-only, or `None` if `norm` only writes rewards."""
    is_vecnorm = isinstance(norm, envs.VecNormV2) and norm.stateful
    if not (is_vecnorm or isinstance(norm, envs.ObservationNorm)):
        raise ValueError(f"stats= can't share this {type(norm).__name__}. Train with stats='running' instead.")
    in_keys, out_keys = [], []
    for in_key, out_key in zip(norm.in_keys, norm.out_keys, strict=True):
        if out_key not in source.reward_keys:
            in_keys.append(in_key)
            out_keys.append(out_key)
    if norm.in_keys and not in_keys:
        return None
    if is_vecnorm:
        _upstream.ensure_vecnorm_stats(norm)  # Before its first frame, a `VecNormV2` has no tensors to share.
        read_only = norm.clone().freeze()
        read_only.in_keys = in_keys
        read_only.out_keys = out_keys
    else:
        upgrade_stock_normaliser(norm)  # The stock class can't share statistics, so it becomes the subclass, in place.
        read_only = ObservationNorm(
            in_keys=in_keys, out_keys=out_keys, in_keys_inv=norm.in_keys_inv, out_keys_inv=norm.out_keys_inv
        )
        read_only.is_placed_for_user = getattr(norm, "is_placed_for_user", False)  # The user's own subclass lacks it.
    read_only.is_read_only = True
    share_statistics(norm, read_only)
    return read_only
