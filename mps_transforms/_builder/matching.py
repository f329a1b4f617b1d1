"""Which entries of a state dict belong to which transform: a normaliser's by its keys, and the others' in order."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from typing import Any

import torch
from torchrl import envs
from torchrl.envs import Transform

from .._transfer.layers import flatten
from .._transforms.raw import KeepRaw

_KEYS = "in_keys"
_PREFIX = re.compile(r"(transforms\.\d+\.)*")

_Groups = dict[str, dict[str, Any]]


def key_entries(stack: Transform) -> dict[str, Any]:
    """For each `ObservationNorm`, what it normalises. That is in bytes, so that a state holds only tensors."""
    texts = {prefix: repr(list(norm.in_keys)) for prefix, norm in _normalisers(stack).items()}
    return {prefix + _KEYS: torch.tensor(list(text.encode()), dtype=torch.uint8) for prefix, text in texts.items()}


def matched(state: Mapping[str, Any], own: Mapping[str, Any], stack: Transform, strict: bool) -> dict[str, Any]:
    """`state` under the names that it has in `stack`, whose present state is `own`."""
    groups, norms = _groups(state), _normalisers(stack)
    saved = {prefix: _keys_in(group) for prefix, group in groups.items() if _KEYS in group}
    places: dict[str, str] = {}
    if saved:  # Stock TorchRL's state names no keys, and nor does that of format version 1.
        places = _by_key(saved, {prefix: list(norm.in_keys) for prefix, norm in norms.items()}, strict)
        for old_place, new_place in places.items() if strict else ():
            _refuse_moved(stack, norms[new_place], old_place)
        groups = {prefix: group for prefix, group in groups.items() if prefix in places or prefix not in saved}
    theirs = [prefix for prefix in groups if prefix not in saved]
    ours = [prefix for prefix in _groups(own) if not (saved and prefix in norms)]
    places |= dict(zip(theirs, ours, strict=True)) if len(theirs) == len(ours) else {}
    entries = ((places.get(prefix, prefix), name, value) for prefix in groups for name, value in groups[prefix].items())
    return {prefix + name: value for prefix, name, value in entries if name != _KEYS}


def _refuse_moved(stack: Transform, norm: envs.ObservationNorm, saved_prefix: str) -> None:
    """Refuse statistics that were measured before a transform which now changes the key ahead of the normaliser.

    Release 0.1.0 put the normaliser of `normalize=` before the user's transforms, and later ones put it after them.
    """
    if not getattr(norm, "is_placed_for_user", False) or not saved_prefix:
        return
    (key,) = norm.in_keys
    transforms = [each for each in flatten(stack) if not isinstance(each, KeepRaw)]
    saved_index = int(saved_prefix.split(".")[1])
    for transform in transforms[saved_index : transforms.index(norm)]:
        if key in (transform.in_keys or ()) and key in (transform.out_keys or ()):
            name = type(transform).__name__
            raise ValueError(
                f"The state dict has statistics of {key!r} from before the {name}, and normalize= now normalises after "
                f"it. Nothing was loaded. For the order that was saved, write mps_ready(env, ObservationNorm(in_keys="
                f"[{key!r}], standard_normal=True), {name}(...)). Or pass strict=False to load them anyway."
            )


def _by_key(saved: dict[str, Any], own: dict[str, Any], strict: bool) -> dict[str, str]:
    places: dict[str, str] = {}
    for prefix, keys in saved.items():
        if free := [each for each in own if own[each] == keys and each not in places.values()]:
            places[prefix] = free[0]
    if strict and not len(places) == len(saved) == len(own):
        has, wants = ([key for keys in each.values() for key in keys] for each in (saved, own))
        raise ValueError(
            f"The state dict has statistics of {has}, and this env normalises {wants}. Nothing was loaded. "
            "Build the env with the same normalize=, or pass strict=False to load those that match."
        )
    return places


def _normalisers(stack: Transform) -> dict[str, envs.ObservationNorm]:
    named = ((f"{name}.".lstrip("."), module) for name, module in stack.named_modules())
    return {
        prefix: each for prefix, each in named if isinstance(each, envs.ObservationNorm) and _PREFIX.fullmatch(prefix)
    }


def _groups(state: Mapping[str, Any]) -> _Groups:
    groups: _Groups = {}
    for name, value in state.items():
        prefix = found[0] if (found := _PREFIX.match(name)) else ""
        groups.setdefault(prefix, {})[name.removeprefix(prefix)] = value
    return groups


def _keys_in(group: dict[str, Any]) -> Any:
    return ast.literal_eval(bytes(group[_KEYS].tolist()).decode())
