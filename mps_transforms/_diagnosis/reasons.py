"""Why the switch takes an env, a collector or a replay buffer over. With no reason, the object stays stock.

`reason_for` decides by classes, specs and what code names. It calls nothing of the user's, and changes nothing.
"""

from __future__ import annotations

from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple

import torch
from tensordict import is_tensor_collection
from torch import Tensor
from torchrl.collectors import AsyncBatchedCollector, Collector, Evaluator
from torchrl.data import PrioritizedSampler, PrioritizedSliceSampler, ReplayBuffer, TensorStorage
from torchrl.envs import EnvBase, EnvCreator, SerialEnv, Transform, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._buffers.ready_buffer import is_local
from .._buffers.storage import stored_on, stores_on_datas_device
from .._collectors.arguments import DEVICES, as_list, supports_options
from .._envs.simulator import computes_on_cpu_but_reports_device, has_members_on_the_device
from .._objects.code import code_mentions_mps, has_mps_tensor, mentions_mps, methods_of, names_in, through_code
from .._objects.contents import walk
from .._objects.copies import is_compiled_for_the_device
from .._transfer.devices import CPU, is_mps
from .._transfer.layers import (
    METHODS_THAT_COLLECTORS_CALL,
    EnvProxy,
    cpu_env_of,
    flatten,
    layers,
    overridden_step_methods,
)
from .._transfer.simulator_side import data_device_of
from .._transfer.specs import wide_keys
from .._transfer.tensors import MAX_ELEMENTS
from .._transfer.trees import tensors_in
from .._transfer.users_code import is_users

_STEPPING = ("_step", "_reset", "read_", *METHODS_THAT_COLLECTORS_CALL)


class Reason(Enum):
    """Each completes the sentence "It is taken over, because ..."."""

    WRAPPER = "it wraps another library's simulator"
    BATCH = "it is a batch of envs"
    FLOAT64 = "its specs hold float64"
    MOVED = "it was built on the CPU and moved"

    SIMULATOR = "its env's simulator is on the CPU"
    WORKERS = "it has workers"
    THREAD = "it acts from a thread of its own"

    PREFETCH = "it prefetches"
    FILLED = "a collector writes to it"
    UPDATED = "it is updated from a thread"
    PINS = "it pins memory"
    CPU_STORAGE = "its storage is on the CPU and meets data on mps"
    SAMPLER = "its sampler or its generator fails on mps"
    SIZE = "its storage would pass the size that mps can index"
    CPU_STATE = "a transform has its state on the CPU"

    LOSS = "its loss is on mps, and its data isn't"


class Call(NamedTuple):
    """The program constructs `cls`. An env's arguments may be positional; a collector's are all named."""

    cls: type
    args: tuple[Any, ...]
    options: dict[str, Any]


class Move(NamedTuple):
    """The program moves `env` to `mps`."""

    env: EnvBase


class Write(NamedTuple):
    """`buffer` gets `data` by one of its methods or, with the method `"collector"`, is given to a collector."""

    buffer: ReplayBuffer
    data: Any = None
    method: str = "extend"
    comes_from_mps: bool = False


def reason_for(event: Call | Move | Write) -> Reason | None:
    """Why the switch steps in at `event`, or `None` if it leaves the object to TorchRL."""
    if isinstance(event, Write):
        return _for_a_buffer(event)
    if isinstance(event, Move):
        return _for_a_move(event.env)
    return _for_a_new_env(*event) if issubclass(event.cls, EnvBase) else _for_a_collector(event.cls, event.options)


def asked_device(source: Any) -> torch.device | None:
    """The device of an env, or of the one that an `EnvCreator` makes."""
    if isinstance(source, EnvCreator):
        return getattr(source.meta_data, "asked_device", source.meta_data.device)
    return source.device if isinstance(source, EnvBase) else None


def asks_for_mps(options: dict[str, Any]) -> bool:
    """Whether the arguments of a collector put anything on `mps`, as far as that shows without calling them."""
    sources = as_list(options.get("create_env_fn"))
    functions = [each for each in sources if not isinstance(each, EnvBase)]
    return (
        any(is_mps(each) for name in DEVICES for each in as_list(options.get(name)))
        or any(map(is_mps, map(asked_device, sources)))
        or has_mps_tensor(options.get("policy"))
        or mentions_mps([functions, options.get("create_env_kwargs"), options.get("policy_factory")])
    )


def needs_the_device(code: Any) -> bool:
    """Whether a policy or a transform must run on the device, because no copy of it on the CPU would do.

    That is so if its code names the device, if it is compiled there, or if it is a transform with weights, which the
    program may share with its learner, or with the user's tensors there.
    """
    if isinstance(code, Transform):
        parts = [each.clone() for each in flatten(code)]
        holds_more = any(has_mps_tensor(part) for part in parts if is_users(type(part)))
        return next(code.parameters(), None) is not None or holds_more or code_mentions_mps(parts)
    modules = code.modules() if isinstance(code, torch.nn.Module) else ()
    return any(map(is_compiled_for_the_device, modules)) or code_mentions_mps(code)


def _for_a_new_env(cls: type, args: tuple[Any, ...], options: dict[str, Any]) -> Reason | None:
    if not any(map(is_mps, (*args, *options.values()))):
        return None
    if issubclass(cls, BatchedEnvBase):
        return Reason.BATCH
    if not _upstream.wraps_a_library(cls) or has_mps_tensor([args, options]):
        return None
    steps_itself = any(name.startswith(_STEPPING) for name in _own_members(cls))
    computes = _own_code_names(cls, "torch", "to", "device") or code_mentions_mps(methods_of(cls))
    return None if steps_itself or computes else Reason.WRAPPER


def _for_a_move(env: EnvBase) -> Reason | None:
    if isinstance(env, EnvProxy):
        return env.reason
    if isinstance(env, TransformedEnv):
        return None if needs_the_device(env.transform) else _for_a_move(env.base_env)
    if isinstance(env, BatchedEnvBase):
        return None if isinstance(env, SerialEnv) and has_members_on_the_device(env) else Reason.BATCH
    own, is_a_network = vars(env), next(env.parameters(), None) is not None
    if is_mps(env.device) or is_a_network or has_mps_tensor(own) or code_mentions_mps(methods_of(type(env))):
        return None
    if wide_keys(env):
        return Reason.FLOAT64
    moves_itself = "to" in _own_members(type(env)) or next(env.buffers(), None) is not None
    stays_behind = any(isinstance(value, Tensor) and value.ndim for value in own.values())
    follows = _own_code_names(type(env), "device", but="__init__") and not stays_behind
    return None if is_users(type(env)) and (moves_itself or follows) else Reason.MOVED


def _for_a_collector(cls: type, options: dict[str, Any]) -> Reason | None:
    if not asks_for_mps(options):
        return None
    if issubclass(cls, Evaluator | AsyncBatchedCollector):
        return Reason.THREAD
    envs = [each for each in as_list(options.get("create_env_fn")) if isinstance(each, EnvBase)]
    simulators = [layers(cpu_env_of(env))[-1] for env in envs]
    if is_users(cls) or not supports_options(cls, options):
        return None
    if any(
        data_device_of(cpu_env_of(each)) != CPU
        and (is_users(type(each)) or not computes_on_cpu_but_reports_device(each))
        for each in simulators
    ):
        return None
    if cls is not Collector:
        return Reason.WORKERS
    stored = options.get("storing_device") or options.get("device")
    is_split = not stored and is_mps(envs[0].device) and str(options.get("policy_device")) == "cpu"
    return None if is_split or _steps_on_the_device(envs[0]) else Reason.SIMULATOR


def _steps_on_the_device(env: EnvBase) -> bool:
    """Whether the user's own `step` or `reset` expects data on the device."""
    return isinstance(env, EnvProxy) and bool(
        overridden_step_methods(type(env)) or METHODS_THAT_COLLECTORS_CALL & vars(env).keys()
    )


def _for_a_buffer(write: Write) -> Reason | None:
    buffer, comes_from_mps = write.buffer, write.comes_from_mps
    if not is_local(buffer):
        return None
    transforms = [each.clone() for each in flatten(buffer.transform)]
    is_on_mps = is_mps(stored_on(buffer)) or (comes_from_mps and stores_on_datas_device(buffer))
    if not (is_on_mps or comes_from_mps or mentions_mps(transforms)):
        return None
    if _upstream.prefetches(buffer):
        return Reason.PREFETCH
    if write.method == "collector":
        return Reason.FILLED
    if write.method == "submit_update_if_present":
        return Reason.UPDATED
    if _upstream.pins_memory(buffer):
        return Reason.PINS
    if not is_on_mps:
        return None if stores_on_datas_device(buffer) and not _has_frames(write) else Reason.CPU_STORAGE
    if _fails_to_sample(buffer):
        return Reason.SAMPLER
    if isinstance(buffer.storage, TensorStorage) and buffer.storage.max_size * _frame_size(write) > MAX_ELEMENTS:
        return Reason.SIZE
    held = [tensor for each in transforms if not is_users(type(each)) for tensor in each.buffers()]
    return Reason.CPU_STATE if any(tensor.is_cpu and _has_dimensions(tensor) for tensor in held) else None


def _has_frames(write: Write) -> bool:
    return write.data is not None or len(write.buffer) > 0


def _has_dimensions(tensor: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.ndim > 0


def _fails_to_sample(buffer: ReplayBuffer) -> bool:
    if members := _upstream.members(buffer):
        return any(map(_fails_to_sample, members))
    sampler, generator = buffer.sampler, _upstream.generator_of(buffer)
    draws_on_mps = not (stores_on_datas_device(buffer) or isinstance(sampler, PrioritizedSampler))
    is_elsewhere = generator is not None and is_mps(generator.device) != draws_on_mps
    return is_elsewhere or isinstance(sampler, PrioritizedSliceSampler)


def _frame_size(write: Write) -> int:
    """The elements of the largest leaf of one frame."""
    data, sizes = write.data, [0]
    for leaf in tensors_in(data) if write.method in ("add", "extend") else ():
        is_one = write.method == "add" or isinstance(data, list) or not leaf.ndim
        frames = data.numel() if is_tensor_collection(data) else 1 if is_one else len(leaf)
        sizes.append(leaf.numel() // max(frames, 1))
    return max(sizes)


def _own_members(cls: type) -> dict[str, Any]:
    """What the user's classes among the bases of `cls` define."""
    return {name: member for base in cls.__mro__ if is_users(base) for name, member in vars(base).items()}


def _own_code_names(cls: type, *names: str, but: str = "") -> bool:
    """Whether the user's methods of `cls`, or the user's functions that they call, use one of `names`."""
    members = [member for name, member in _own_members(cls).items() if name != but]
    reached = [visit.value for visit in walk(members, also=through_code)]
    functions = [value for value in reached if type(value) is FunctionType and is_users(value)]
    return any(not names_in(function).isdisjoint(names) for function in functions)
