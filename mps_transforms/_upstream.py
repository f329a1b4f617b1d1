"""Operations that need a private name of TorchRL, tensordict or PyTorch, and that several modules use.

An operation with one caller uses the private name in that caller. Either way the name is in `tests/private_names.py`,
where a test checks it on a live object, so a release that renames it fails there.
"""

from __future__ import annotations

import functools
import re
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.utils._pytree import tree_leaves as tree_leaves  # It lists what `tree_map` would visit.
from torch.utils._pytree import tree_map as tree_map  # It walks any state dict, and has no public name.
from torchrl.data import ReplayBuffer, ReplayBufferEnsemble
from torchrl.envs import EnvBase, Transform, VecNormV2
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.common import _EnvWrapper
from torchrl.envs.utils import _make_compatible_policy

from ._hook import Hook

# Tensors and tensordicts.


def version(tensor: Tensor) -> int | None:
    """Return the count of in-place writes to `tensor`, or `None` for an inference tensor, which has no such count."""
    return None if tensor.is_inference() else tensor._version


def unchecked_tensordict(like: TensorDictBase, entries: dict[str, Any], device: torch.device | None) -> TensorDict:
    """Make a tensordict with the shape of `like`. The public constructor would check, move and wait for each entry."""
    return TensorDict._new_unsafe(entries, like.batch_size, device, like._maybe_names(), nested=False)


def replace_leaf(data: TensorDict, name: str, leaf: Tensor) -> None:
    """Replace the entry `name` by a tensor of the same shape. The public `set` checks it, and is five times slower."""
    data._set_str(name, leaf, validated=True, inplace=False)


@functools.cache
def mend_downloads() -> None:
    """Patch `TensorDict.to("cpu")`, which gives wrong values for a tensor on `mps` that isn't contiguous.

    A tensordict downloads without blocking. For such a tensor, PyTorch's `Copy.mm` then downloads into a temporary,
    and reads the temporary before the data has arrived. The patch makes those tensors contiguous first.
    """
    Hook(TensorDictBase, "_to", _to_with_contiguous_downloads).apply()


def _to_with_contiguous_downloads(
    stock: Any, data: Any, device: Any, dtype: Any, non_blocking: bool | None, *other_arguments: Any
) -> Any:
    """Replace `TensorDictBase._to`, which every `to` calls with its parsed arguments."""
    may_download_without_blocking = device is not None and device.type == "cpu" and non_blocking is not False
    if may_download_without_blocking and any(map(_has_gaps_on_mps, data._values_list(True, True))):
        _memory_format, _batch_size, _non_blocking_pin, _num_threads, inplace, *_ = other_arguments
        if inplace:  # The caller expects its own tensordict back, so block instead of making a contiguous copy.
            non_blocking = False
        else:
            data = data.apply(lambda leaf: leaf.contiguous() if _has_gaps_on_mps(leaf) else leaf, propagate_lock=True)
    return stock(data, device, dtype, non_blocking, *other_arguments)


def _has_gaps_on_mps(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_mps and not leaf.is_contiguous()


# Envs and transforms.


def direct_container(transform: Transform) -> Transform | EnvBase | None:
    """Return the `Compose` or the env that directly holds `transform`. The public `container` skips every `Compose`."""
    reference = vars(transform)["_container"]
    return None if reference is None else reference()


def set_direct_container(transform: Transform, container: Transform | EnvBase | None) -> None:
    """Set what `direct_container` returns. The public `set_container` refuses a transform that has a container."""
    vars(transform)["_container"] = None if container is None else weakref.ref(container)


def set_stack(env: EnvBase, stack: Transform) -> None:
    """Set `env.transform`. The public setter would also move `stack` to the env's device, and change its mode."""
    env._transform = stack
    set_direct_container(stack, env)
    env.empty_cache()


def has_input_spec(env: EnvBase) -> bool:
    """Tell whether `env` has built its input spec. A `TransformedEnv` or a batched env does so when first asked."""
    return vars(env).get("_input_spec") is not None


def wraps_a_library(cls: type) -> bool:
    """Tell whether `cls` adapts another library's simulator, as `GymWrapper` does. There is no public base class."""
    return issubclass(cls, _EnvWrapper)


def wrapped(adapter: EnvBase) -> Any:
    """Return the other library's env inside `adapter`, such as the Gymnasium env of a `GymWrapper`."""
    return adapter._env


def sub_envs_of(env: BatchedEnvBase) -> list[EnvBase]:
    """Return the envs of a `SerialEnv`. It makes them only when it starts, so start it if need be."""
    if env.is_closed:
        env.start()
    return env._envs


def is_recent_frames_entry(name: str) -> bool:
    """Tell whether `name`, in a state dict, is the frames that `CatFrames` or `TimeMaxPool` keeps of an episode."""
    return "_cat_buffers" in name or "_maxpool_buffer" in name


def as_policy(policy: Any, env: EnvBase) -> Any:
    """Return `policy` as a function of a tensordict. A plain `nn.Module` is wrapped as `env.rollout` wraps it."""
    return _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True)


# The statistics of TorchRL's `VecNormV2`.


def vecnorm_stats(norm: Transform) -> list[TensorDictBase]:
    """Return the three tensordicts that a `VecNormV2` updates in place: the means, the mean squares and the counts.

    The list is empty for any other transform, and for a `VecNormV2` that has no statistics yet.
    """
    has_stats = isinstance(norm, VecNormV2) and norm.stateful and norm._loc is not None
    return [norm._loc, norm._var, norm._count] if has_stats else []


def set_vecnorm_stats(norm: VecNormV2, stats: Sequence[TensorDictBase]) -> None:
    norm._loc, norm._var, norm._count = stats


def ensure_vecnorm_stats(norm: VecNormV2) -> None:
    """Have a `VecNormV2` in an env allocate its statistics now. It would otherwise do so at its first frame."""
    if norm.stateful and norm._loc is None:
        norm._maybe_stateful_init(_example_input(norm))


def match_vecnorm_dtypes(norm: VecNormV2) -> None:
    """Give the statistics the dtype of their data. That becomes float64 when a `DoubleToFloat` before `norm` goes."""
    if not vecnorm_stats(norm):
        return
    data = _example_input(norm)
    for stats in (norm._loc, norm._var):
        for key, value in list(stats.items(True, True)):
            if data[key].is_floating_point() and data[key].dtype != value.dtype:
                stats.unlock_().set(key, value.to(data[key].dtype))


def _example_input(norm: VecNormV2) -> TensorDictBase:
    return norm.parent.full_observation_spec.zero().update(norm.parent.full_reward_spec.zero())


# Replay buffers and threads.


def prefetches(buffer: ReplayBuffer) -> bool:
    """Tell whether `buffer` was made with `prefetch=`, and so samples on other threads."""
    return buffer._prefetch


def sub_buffers(buffer: ReplayBuffer) -> Sequence[ReplayBuffer]:
    """Return the buffers of a `ReplayBufferEnsemble`. Any other buffer has none."""
    return buffer._rbs if isinstance(buffer, ReplayBufferEnsemble) else ()


def generator_of(buffer: ReplayBuffer) -> torch.Generator | None:
    """Return the random generator that `buffer` was given. A buffer that is still being built has none."""
    return vars(buffer).get("_rng")


def background_job() -> str | None:
    """Return the name of the function for which TorchRL started this thread, or `None` if TorchRL didn't start it.

    TorchRL doesn't mark its threads, so this reads the call stack. Its threads begin in a private function of TorchRL,
    whereas a user's thread can only enter TorchRL through a public one.
    """
    # Start at the caller. A list with this function's own frame would be a cycle, and would keep a whole batch alive.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    for frame in reversed(frames):  # From the outermost.
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        starts_the_thread = module.startswith(("threading", "concurrent."))
        is_decorator = module.startswith("torch") and "<" in code.co_qualname
        if not (starts_the_thread or is_decorator):
            is_private = re.match("_[a-z]", code.co_name) is not None
            return code.co_qualname if module.startswith("torchrl.") and is_private else None
    return None
