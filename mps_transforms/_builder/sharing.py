"""One set of statistics in two envs."""

from __future__ import annotations

from torchrl import envs
from torchrl.envs import EnvBase, Transform

from .. import _upstream
from .._transfer.layers import unwrap
from .._transforms.norm import ObservationNorm
from .ordering import narrows

NORMALISERS = (envs.ObservationNorm, envs.VecNormV2, envs.VecNorm)


def share(original: Transform, copy: Transform) -> None:
    """Give `copy` the very statistics of `original`, if that is a normaliser."""
    if isinstance(copy, ObservationNorm):
        copy.share_with(original)
    elif isinstance(copy, envs.VecNormV2):
        _upstream.share_running_stats(original, copy)


def with_followers(transforms: list[Transform], leader: EnvBase) -> list[Transform]:
    """`transforms` with a follower of each normaliser of `leader`, in the same place, instead of any for its keys."""
    theirs = [each for each in unwrap(leader)[1] if not narrows(each)]
    if not (norms := [each for each in theirs if isinstance(each, NORMALISERS)]):
        raise ValueError("The env that is given as stats= has no normaliser. Build it with normalize=True.")
    covered = {key for norm in norms for key in norm.out_keys}
    stack = [each for each in transforms if not (isinstance(each, NORMALISERS) and covered.issuperset(each.out_keys))]
    index, unmatched = 0, list[Transform]()
    for each in theirs:
        if each in norms:
            _check_input(each, unmatched)
            stack.insert(index, _follower(each))
            index += 1
        elif alike := [i for i in range(index, len(stack)) if type(stack[i]) is type(each)]:
            index = alike[0] + 1
        else:
            unmatched.append(each)
    return stack


def _check_input(norm: Transform, unmatched: list[Transform]) -> None:
    for transform in unmatched:
        if keys := [key for key in norm.in_keys if key in (transform.out_keys or ())]:
            name = type(transform).__name__
            raise ValueError(
                f"The statistics of {keys[0]!r} are of what a {name} makes, and this env has none. "
                f"Give it the same transform: mps_ready(env, {name}(...), stats=...)."
            )


def _follower(norm: Transform) -> Transform:
    if isinstance(norm, envs.VecNormV2) and norm.stateful:
        follower = norm.clone().freeze()
    elif isinstance(norm, envs.ObservationNorm):
        keys = {name: getattr(norm, name) for name in ("in_keys", "out_keys", "in_keys_inv", "out_keys_inv")}
        (follower := ObservationNorm(**keys)).follows = True
    else:
        raise ValueError(f"stats= can't follow this {type(norm).__name__}. Train with stats='running' instead.")
    share(norm, follower)
    return follower
