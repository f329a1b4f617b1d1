"""State dicts that load anywhere. That of a stack holds what it has learnt, and nothing of an episode."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrl import envs
from torchrl.envs import Hash, Transform, TransformedEnv

from .. import _upstream
from .._simulators import saved_stats
from .._transfer.devices import CPU, is_on_device
from .._transfer.layers import flatten
from .._transfer.tensors import conform
from .._transfer.trees import downloaded
from .._transforms.calibration import restored_on_error
from .._transforms.norm import normalisers
from .._transforms.raw import KeepRaw

# Which entries of a state dict belong to which transform: a normaliser's by its keys, and the others' in order.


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


_BITS = "float64_bits"


def portable(state: Any) -> Any:
    """A copy of a state dict with every tensor on the CPU, after one wait. Statistics stay in float64."""
    own = _upstream.tree_map(lambda each: _own(each) if isinstance(each, Tensor) else each, state)
    return downloaded(own)


def _own(tensor: Tensor) -> Tensor:
    """A download makes a copy anyway."""
    if nn.parameter.is_lazy(tensor):
        return tensor
    return tensor.detach() if is_on_device(tensor) else tensor.detach().clone()


def state_of(env: TransformedEnv, **kwargs: Any) -> dict[str, Any]:
    """The state of the transforms of `env`, and of Gymnasium's normalisers under it, on the CPU.

    Recent frames, such as those of `CatFrames`, are left out: they fit one batch size, and none before a reset.
    """
    state = _state_of(env.transform, **kwargs)
    extras = key_entries(env.transform) | saved_stats.to_entries(saved_stats.read_all(env))
    state.update({kwargs.get("prefix", "") + name: value for name, value in extras.items()})
    return _with_leaves(state, _as_bits) if _upstream.is_saving_a_checkpoint() else state


def load_state(env: TransformedEnv, state: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> None:
    """Load what `state_of` gives. A state that doesn't fit changes nothing."""
    state = _with_leaves(dict(state), _from_bits)
    wrapper_stats = saved_stats.from_entries(state)
    saved_stats.check_fit(env, wrapper_stats, strict)
    of_transforms = {name: value for name, value in state.items() if not name.startswith(saved_stats.PREFIX)}
    _load_transform(env.transform, of_transforms, strict, **kwargs)
    saved_stats.write_all(env, wrapper_stats)


def _state_of(transform: Transform, **kwargs: Any) -> dict[str, Any]:
    state = transform.state_dict(**kwargs | {"keep_vars": True})
    for name, value in list(state.items()):
        if _upstream.holds_recent_frames(name):
            del state[name]
        elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            state[name] = conform(value.detach(), value.dtype, CPU)
    return state


def _load_transform(transform: Transform, state: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> None:
    """Load `state`, less any recent frames. A state that doesn't fit changes nothing."""
    state = {name: value for name, value in state.items() if not _upstream.holds_recent_frames(name)}
    with warnings.catch_warnings(action="ignore"):  # A VecNormV2 with no statistics yet.
        before = _upstream.tree_map(lambda x: _own(x) if isinstance(x, Tensor) else x, dict(_state_of(transform)))
    state = matched(state, before, transform, strict)
    for module in transform.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not nn.parameter.is_lazy(buffer) and 0 in buffer.stride():  # An expanded one can't be written to.
                setattr(module, name, buffer.clone())
    with contextlib.ExitStack() as undo, restored_on_error(normalisers(flatten(transform))):
        undo.callback(_restore, transform, before)
        with _in_place(flatten(transform)):
            missing, unexpected = transform.load_state_dict(state, strict=False, **kwargs)
            missing = [name for name in missing if not _upstream.holds_recent_frames(name)]
            if strict and (missing or unexpected):
                raise RuntimeError(
                    f"The state dict doesn't fit this stack: it lacks {missing}, and has {unexpected} too many. "
                    "Build the env as the one that was saved, with the same transforms in the same order."
                )
        undo.pop_all()


@torch.no_grad()
def _restore(transform: Transform, before: dict[str, Any]) -> None:
    for name, tensor in (*transform.named_parameters(), *transform.named_buffers()):
        if isinstance(old := before.get(name), Tensor) and not nn.parameter.is_lazy(old):
            tensor.copy_(conform(old, tensor.dtype, tensor.device))


@contextlib.contextmanager
def _in_place(transforms: list[Transform]) -> Iterator[None]:
    """A `VecNormV2` would keep the tensors that it is given, of any shape and device, and stop sharing its own."""
    kept = {norm: stats for norm in transforms if (stats := _upstream.running_stats(norm))}
    try:
        yield
        loaded = {norm: _upstream.running_stats(norm) for norm in kept}
    finally:
        for norm, stats in kept.items():
            _upstream.set_running_stats(norm, stats)
    for norm, stats in kept.items():
        own, given = ({key: tuple(v.shape) for key, v in each[0].items(True, True)} for each in (stats, loaded[norm]))
        if own != given:
            raise ValueError(f"The state has statistics of {given}, and this VecNormV2 of {own}. Load another state.")
    for norm, stats in kept.items():
        for old, new in zip(stats, loaded[norm], strict=True):
            for key, value in old.items(True, True):
                value.copy_(conform(new.get(key), value.dtype, value.device))


def learnt_state(transform: Transform) -> dict[str, Any]:
    """The state of `transform`, if it can load that, which a `Hash` can't."""
    return {} if isinstance(transform, Hash) else dict(_state_of(transform))


def load_learnt_state(transform: Transform, state: Mapping[str, Any]) -> None:
    """Load a `learnt_state`. A transform with state methods of its own takes what they gave, as it is."""
    if type(transform).load_state_dict is nn.Module.load_state_dict:
        _load_transform(transform, state)
    else:
        transform.load_state_dict(state)


def _with_leaves(state: Any, change: Callable[[Any], Any]) -> Any:
    return _upstream.tree_map(change, state, is_leaf=lambda value: isinstance(value, dict) and _BITS in value)


def _as_bits(value: Any) -> Any:
    """TorchRL's `Checkpoint` loads every tensor onto its `map_location`, which may be `mps`. Integers survive that."""
    return {_BITS: value.view(torch.int64)} if isinstance(value, Tensor) and value.dtype == torch.float64 else value


def _from_bits(value: Any) -> Any:
    return conform(value[_BITS], torch.int64, CPU).view(torch.float64) if isinstance(value, dict) else value
