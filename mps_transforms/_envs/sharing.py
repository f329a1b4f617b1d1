"""One set of statistics in two envs."""

from __future__ import annotations

from tensordict import NestedKey
from torchrl import envs
from torchrl.envs import EnvBase, Transform

from .. import _upstream
from .._transfer.layers import unwrap
from .._transforms.key_use import NORMALISERS
from .._transforms.norm import ObservationNorm
from .._transforms.raw import KeepRaw
from .._transforms.stats import RunningStats
from .adoption import upgrade_stock_normaliser
from .ordering import narrows


def share(original: Transform, copy: Transform) -> None:
    """Give `copy` the very statistics of `original`, if that is a normaliser."""
    if isinstance(copy, envs.VecNormV2):
        _upstream.share_running_stats(original, copy)
    elif isinstance(copy, ObservationNorm) and isinstance(original, ObservationNorm):
        copy.share(original.stats)
    elif isinstance(copy, ObservationNorm):  # The original is the user's subclass, which updates its tensors in place.
        copy.share(RunningStats(original.loc, original.scale, original.standard_normal))


def with_read_only_normalisers(transforms: list[Transform], source: EnvBase) -> list[Transform]:
    """`transforms` with a read-only version of each normaliser of `source`, at the place that it has there.

    They replace any normalisers in `transforms` for the same keys. Rewards are left as the simulator gives them,
    because an env for evaluation must report true returns.

    To find a normaliser's place, each transform of `source` is matched with the next one of its type in `transforms`.
    The transforms that `mps_ready` has added to `source` by itself have no counterpart, and are left out.
    """
    theirs = [each for each in unwrap(source)[1] if not (narrows(each) or isinstance(each, KeepRaw))]
    norms = [each for each in theirs if isinstance(each, NORMALISERS)]
    if not norms:
        raise ValueError("The env that is given as stats= has no normaliser. Build it with normalize=True.")
    covered = {key for norm in norms for key in _keys_written(norm)}
    stack = [each for each in transforms if not (isinstance(each, NORMALISERS) and _keys_written(each) <= covered)]
    index = 0  # The place in `stack` just after the last transform that has been matched with one of theirs.
    unmatched: list[Transform] = []
    for each in theirs:
        if each in norms:
            _check_input(each, unmatched)
            read_only = _read_only_version(each, source)
            stack[index:index] = read_only
            index += len(read_only)
            continue
        alike = [place for place in range(index, len(stack)) if type(stack[place]) is type(each)]
        if alike:
            index = alike[0] + 1
        else:
            unmatched.append(each)
    return stack


def _keys_written(norm: Transform) -> set[NestedKey]:
    return {*norm.out_keys, *norm.in_keys_inv}


def _check_input(norm: Transform, unmatched: list[Transform]) -> None:
    for transform in unmatched:
        if keys := [key for key in norm.in_keys if key in (transform.out_keys or ())]:
            name = type(transform).__name__
            raise ValueError(
                f"The statistics of {keys[0]!r} are of what a {name} makes, and this env has none. "
                f"Give it the same transform: mps_ready(env, {name}(...), stats=...)."
            )


def _read_only_version(norm: Transform, source: EnvBase) -> list[Transform]:
    """A list with the normaliser that reads the statistics of `norm`, or with none if `norm` only writes rewards."""
    is_a_vecnorm = isinstance(norm, envs.VecNormV2) and norm.stateful
    if not (is_a_vecnorm or isinstance(norm, envs.ObservationNorm)):
        raise ValueError(f"stats= can't follow this {type(norm).__name__}. Train with stats='running' instead.")
    pairs = [pair for pair in zip(norm.in_keys, norm.out_keys, strict=True) if pair[1] not in source.reward_keys]
    if norm.in_keys and not pairs:
        return []
    in_keys, out_keys = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if is_a_vecnorm:
        _upstream.ensure_running_stats(norm)
        reader = norm.clone().freeze()
        reader.in_keys, reader.out_keys = in_keys, out_keys
    else:
        upgrade_stock_normaliser(
            norm
        )  # A stock `ObservationNorm` becomes ours, in place, so that it has statistics to share.
        inverse_keys = {"in_keys_inv": norm.in_keys_inv, "out_keys_inv": norm.out_keys_inv}
        reader = ObservationNorm(in_keys=in_keys, out_keys=out_keys, **inverse_keys)
        reader.is_placed_for_user = getattr(norm, "is_placed_for_user", False)
    reader.is_read_only = True
    share(norm, reader)
    return [reader]
