"""State dicts that load anywhere. That of a stack holds what it has learnt, and nothing of an episode."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.envs import Hash, Transform, TransformedEnv

from .. import _upstream
from .._simulators import saved_stats
from .._transfer.devices import CPU, is_on_device
from .._transfer.layers import flatten
from .._transfer.pytrees import brought_down
from .._transfer.tensors import conform
from .._transforms.calibration import restored_on_error
from .._transforms.norm import normalisers
from .matching import key_entries, matched

_BITS = "float64_bits"


def portable(state: Any) -> Any:
    """A copy of a state dict with every tensor on the CPU, after one wait. Statistics stay in float64."""
    own = _upstream.tree_map(lambda each: _own(each) if isinstance(each, Tensor) else each, state)
    return brought_down(own)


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
