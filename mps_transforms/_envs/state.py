"""Saves and loads the state dict of an env, for `ReadyEnv.state_dict`, the collectors and the PPO trainer.

The state dict has what the transforms have learnt, such as normalisation statistics, and the statistics of any
normalising Gymnasium wrappers (`saved_stats` handles those). It is on the CPU and has nothing of the current episode,
so it loads on any device and with any batch size. A load that fails changes nothing.

The *stack* is the env's `Compose`. A transform's *prefix* starts the names of its entries, as "transforms.2." does in
"transforms.2.loc". *Recent frames* are the buffers in which `CatFrames` and `TimeMaxPool` remember the last steps.
"""

from __future__ import annotations

import ast
import contextlib
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl import envs
from torchrl.envs import Hash, Transform, TransformedEnv

from .. import _upstream
from .._simulators import saved_stats
from .._transfer.devices import CPU, is_on_device
from .._transfer.layers import flatten
from .._transfer.tensors import move_and_convert
from .._transfer.trees import downloaded
from .._transforms.calibration import restored_on_error
from .._transforms.norm import normalisers
from .._transforms.raw import KeepRaw

_PREFIX = re.compile(r"(transforms\.\d+\.)*")  # It repeats for a nested `Compose`, and is empty for a lone transform.
_IN_KEYS_ENTRY = "in_keys"  # An extra entry for each `ObservationNorm`, by which a load finds the matching normaliser.
_BITS_ENTRY = "float64_bits"  # Marks a float64 tensor that is stored as int64. See `_float64_to_bits`.


def env_state_dict(env: TransformedEnv, **kwargs: Any) -> dict[str, Any]:
    """Return the state dict of `env`. `kwargs` are those of `nn.Module.state_dict`."""
    state = _transform_state(env.transform, **kwargs)
    extra_entries = {}
    for prefix, norm in _normalisers_by_prefix(env.transform).items():
        extra_entries[prefix + _IN_KEYS_ENTRY] = _encode_keys(norm.in_keys)
    extra_entries.update(saved_stats.to_entries(saved_stats.read_all(env)))
    for name, value in extra_entries.items():
        state[kwargs.get("prefix", "") + name] = value
    if _is_saving_a_checkpoint():
        # TorchRL's `Checkpoint` loads every tensor onto its `map_location`. That may be `mps`, which has no float64.
        return _upstream.tree_map(_float64_to_bits, state)
    return state


def load_state(env: TransformedEnv, state: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> None:
    state = _upstream.tree_map(_bits_to_float64, dict(state), is_leaf=_is_float64_bits)
    wrapper_stats = saved_stats.from_entries(state)
    saved_stats.check_fit(env, wrapper_stats, strict)  # Before anything is written, so that a misfit changes nothing.
    transform_state = {name: value for name, value in state.items() if not name.startswith(saved_stats.PREFIX)}
    _load_transform_state(env.transform, transform_state, strict, **kwargs)
    saved_stats.write_all(env, wrapper_stats)


def learnt_state(transform: Transform) -> dict[str, Any]:
    """Return the state of one transform, for a collector's workers. A `Hash` is skipped: it can't load its state."""
    return {} if isinstance(transform, Hash) else dict(_transform_state(transform))


def load_learnt_state(transform: Transform, state: Mapping[str, Any]) -> None:
    """Load a result of `learnt_state`. A transform that overrides `load_state_dict` gets `state` unchanged."""
    if type(transform).load_state_dict is nn.Module.load_state_dict:
        _load_transform_state(transform, state)
    else:
        transform.load_state_dict(state)


def copy_to_cpu(state: Any) -> Any:
    """Return a copy of any nested state dict on the CPU, with the same dtypes. It synchronises with the GPU once."""
    return downloaded(_upstream.tree_map(_detach_and_copy_on_cpu, state))


def _detach_and_copy_on_cpu(value: Any) -> Any:
    """Detach a tensor, and clone it if it is on the CPU. A GPU tensor gets its copy when the caller downloads it."""
    if not _is_initialised_tensor(value):
        return value
    return value.detach() if is_on_device(value) else value.detach().clone()


def _is_initialised_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _transform_state(transform: Transform, **kwargs: Any) -> dict[str, Any]:
    """Return the state dict of `transform` on the CPU, without recent frames, which fit only one batch size."""
    kwargs["keep_vars"] = True  # Otherwise PyTorch detaches each tensor, which fails for an uninitialised buffer.
    state = transform.state_dict(**kwargs)
    for name, value in list(state.items()):
        if _upstream.is_recent_frames_entry(name):
            del state[name]
        elif _is_initialised_tensor(value):
            state[name] = move_and_convert(value.detach(), value.dtype, CPU)  # A `to` that is safe on `mps`.
    return state


def _load_transform_state(transform: Transform, state: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> None:
    """Load `state`, except for any recent frames. On an error, put the earlier values back."""
    state = {name: value for name, value in state.items() if not _upstream.is_recent_frames_entry(name)}
    with warnings.catch_warnings(action="ignore"):  # A `VecNormV2` warns if it has no statistics yet.
        backup = _upstream.tree_map(_detach_and_copy_on_cpu, dict(_transform_state(transform)))
    state = _with_current_prefixes(state, backup, transform, strict)
    _make_buffers_writable(transform)
    transforms = flatten(transform)
    # `backup` restores parameters and buffers. `restored_on_error` restores each normaliser's running moments too.
    with contextlib.ExitStack() as undo, restored_on_error(normalisers(transforms)):
        undo.callback(_restore_tensors, transform, backup)
        with _vecnorms_load_in_place(transforms):
            missing, unexpected = transform.load_state_dict(state, strict=False, **kwargs)
            missing = [name for name in missing if not _upstream.is_recent_frames_entry(name)]
            if strict and (missing or unexpected):
                raise RuntimeError(
                    f"The state dict doesn't fit this stack: it lacks {missing}, and has {unexpected} too many. "
                    "Build the env as the one that was saved, with the same transforms in the same order."
                )
        undo.pop_all()


def _make_buffers_writable(transform: Transform) -> None:
    """Clone each buffer that came from `expand`: its elements share memory, so a load can't copy into it."""
    for module in transform.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not nn.parameter.is_lazy(buffer) and 0 in buffer.stride():
                setattr(module, name, buffer.clone())


@torch.no_grad()
def _restore_tensors(transform: Transform, backup: dict[str, Any]) -> None:
    for name, tensor in (*transform.named_parameters(), *transform.named_buffers()):
        if _is_initialised_tensor(backup.get(name)):
            tensor.copy_(move_and_convert(backup[name], tensor.dtype, tensor.device))


@contextlib.contextmanager
def _vecnorms_load_in_place(transforms: list[Transform]) -> Iterator[None]:
    """Make a load within the block copy into the existing tensors of each `VecNormV2`, after a check of the shapes.

    By itself, a `VecNormV2` replaces its tensors with the loaded ones, whatever their shape and device. It would then
    stop sharing its statistics with other envs. Its statistics are three tensordicts: means, squares and counts.
    """
    norms = [transform for transform in transforms if _upstream.vecnorm_stats(transform)]
    own_stats = {norm: _upstream.vecnorm_stats(norm) for norm in norms}
    try:
        yield
        loaded_stats = {norm: _upstream.vecnorm_stats(norm) for norm in norms}
    finally:
        for norm in norms:
            _upstream.set_vecnorm_stats(norm, own_stats[norm])
    for norm in norms:
        own_shapes = _shapes_of_means(own_stats[norm])
        loaded_shapes = _shapes_of_means(loaded_stats[norm])
        if own_shapes != loaded_shapes:
            raise ValueError(
                f"The state has statistics of {loaded_shapes}, and this VecNormV2 of {own_shapes}. Load another state."
            )
    for norm in norms:
        for own, loaded in zip(own_stats[norm], loaded_stats[norm], strict=True):
            for key, tensor in own.items(include_nested=True, leaves_only=True):
                tensor.copy_(move_and_convert(loaded.get(key), tensor.dtype, tensor.device))


def _shapes_of_means(vecnorm_stats: list[TensorDictBase]) -> dict[NestedKey, tuple[int, ...]]:
    means, _squares, _counts = vecnorm_stats
    return {key: tuple(mean.shape) for key, mean in means.items(include_nested=True, leaves_only=True)}


def _with_current_prefixes(
    state: Mapping[str, Any], current_state: Mapping[str, Any], stack: Transform, strict: bool
) -> dict[str, Any]:
    """Rename the entries of `state` to the prefixes that their transforms have in `stack`.

    The saved env may have had other stateless transforms, which shifts the indices in the prefixes. So normalisers are
    matched by their `in_keys`, and the other transforms with state by their order, if both envs have equally many.
    """
    saved_entries = _entries_by_prefix(state)
    saved_in_keys = {}
    for prefix, entries in saved_entries.items():
        if _IN_KEYS_ENTRY in entries:
            saved_in_keys[prefix] = _decode_keys(entries.pop(_IN_KEYS_ENTRY))
    saved_others = [prefix for prefix in saved_entries if prefix not in saved_in_keys]
    current_others = list(_entries_by_prefix(current_state))

    new_prefixes = {}
    # A state from plain TorchRL, or from this package's first format, has no `in_keys`: match everything by order.
    if saved_in_keys:
        norms = _normalisers_by_prefix(stack)
        new_prefixes = _match_normalisers(saved_in_keys, norms, strict)
        if strict:
            for saved_prefix, new_prefix in new_prefixes.items():
                _refuse_moved_normaliser(stack, norms[new_prefix], saved_prefix)
        current_others = [prefix for prefix in current_others if prefix not in norms]
    if len(saved_others) == len(current_others):
        new_prefixes.update(zip(saved_others, current_others, strict=True))

    renamed = {}
    for prefix, entries in saved_entries.items():
        is_unmatched_normaliser = prefix in saved_in_keys and prefix not in new_prefixes
        if not is_unmatched_normaliser:
            new_prefix = new_prefixes.get(prefix, prefix)
            renamed.update({new_prefix + name: value for name, value in entries.items()})
    return renamed


def _match_normalisers(
    saved_in_keys: dict[str, list[NestedKey]], norms: dict[str, envs.ObservationNorm], strict: bool
) -> dict[str, str]:
    """Map the prefix of each saved normaliser to the prefix of the first unused one in `norms` with equal `in_keys`."""
    unused = {prefix: list(norm.in_keys) for prefix, norm in norms.items()}
    matches = {}
    for saved_prefix, in_keys in saved_in_keys.items():
        candidates = [prefix for prefix in unused if unused[prefix] == in_keys]
        if candidates:
            matches[saved_prefix] = candidates[0]
            del unused[candidates[0]]
    if strict and (unused or len(matches) < len(saved_in_keys)):
        saved_keys = list(chain.from_iterable(saved_in_keys.values()))
        current_keys = list(chain.from_iterable(norm.in_keys for norm in norms.values()))
        raise ValueError(
            f"The state dict has statistics of {saved_keys}, and this env normalises {current_keys}. Nothing was "
            "loaded. Build the env with the same normalize=, or pass strict=False to load those that match."
        )
    return matches


def _refuse_moved_normaliser(stack: Transform, norm: envs.ObservationNorm, saved_prefix: str) -> None:
    """Raise if a transform that changes the key of `norm` came after it in the saved env, and comes before it here.

    The saved statistics would describe other values. This happens to states from release 0.1.0, in which
    `mps_ready(normalize=...)` put its normalisers before the user's transforms. Later releases put them after.
    """
    added_by_normalize = getattr(norm, "is_placed_for_user", False)  # TorchRL's own class lacks the attribute.
    if not added_by_normalize or not saved_prefix:
        return
    (key,) = norm.in_keys
    # Release 0.1.0 had no `KeepRaw`, the transform that saves a normaliser's input, so the saved index counts none.
    transforms = [transform for transform in flatten(stack) if not isinstance(transform, KeepRaw)]
    saved_index = int(saved_prefix.split(".")[1])  # The 2 in "transforms.2.".
    for transform in transforms[saved_index : transforms.index(norm)]:
        if key in (transform.in_keys or ()) and key in (transform.out_keys or ()):
            name = type(transform).__name__
            raise ValueError(
                f"The state dict has statistics of {key!r} from before the {name}, and normalize= now normalises after "
                f"it. Nothing was loaded. For the order that was saved, write mps_ready(env, ObservationNorm(in_keys="
                f"[{key!r}], standard_normal=True), {name}(...)). Or pass strict=False to load them anyway."
            )


def _normalisers_by_prefix(stack: Transform) -> dict[str, envs.ObservationNorm]:
    """Return the `ObservationNorm`s of `stack`, except any that is an internal part of another kind of transform."""
    norms = {}
    for name, module in stack.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, envs.ObservationNorm) and _PREFIX.fullmatch(prefix):
            norms[prefix] = module
    return norms


def _entries_by_prefix(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group a state dict by transform: `{"transforms.2.loc": x}` gives `{"transforms.2.": {"loc": x}}`."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in state.items():
        match = _PREFIX.match(name)
        prefix = match.group() if match else ""
        groups.setdefault(prefix, {})[name.removeprefix(prefix)] = value
    return groups


def _encode_keys(keys: list[NestedKey]) -> Tensor:
    """Return the `repr` of `keys` as a tensor of bytes, so that a state dict contains only tensors."""
    return torch.tensor(list(repr(list(keys)).encode()), dtype=torch.uint8)


def _decode_keys(encoded: Tensor) -> list[NestedKey]:
    return ast.literal_eval(bytes(encoded.tolist()).decode())


def _is_saving_a_checkpoint() -> bool:
    """Whether the state dict is for TorchRL's `Checkpoint`, directly or as a part of a collector's state dict.

    Only the call stack can tell, because `Checkpoint` passes no argument and has no hook. Encoding float64 for every
    caller is no alternative: other callers read the statistics, or load them into a plain TorchRL env.
    """
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__") == "torchrl.checkpoint._checkpoint" for frame, _ in frames)


def _float64_to_bits(value: Any) -> Any:
    """Replace a float64 tensor with a marked int64 view of its bits, which survives a move to any device."""
    if isinstance(value, Tensor) and value.dtype == torch.float64:
        return {_BITS_ENTRY: value.view(torch.int64)}
    return value


def _is_float64_bits(value: Any) -> bool:
    return isinstance(value, dict) and _BITS_ENTRY in value


def _bits_to_float64(value: Any) -> Any:
    if _is_float64_bits(value):
        return move_and_convert(value[_BITS_ENTRY], torch.int64, CPU).view(torch.float64)
    return value
