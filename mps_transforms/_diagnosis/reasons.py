"""Decides whether the *switch*, the hooks that `install()` puts on TorchRL, takes over an env, a collector or a buffer.

To *take over* an object is to run it on the CPU and copy its data to `mps`, the *device*. With no `Reason` for that,
the object stays *stock*: unmodified TorchRL. The hooks and `diagnose` ask `reason_for`, which runs none of the user's
code and changes nothing. A *simulator* is the env under all transforms. An env that was taken over is an `EnvProxy`,
which presents the data of a CPU env on the device. `is_users` tells the user's classes and functions from a library's.
Code *mentions* `mps` if its constants, closure or globals lead to that device's name or to a tensor on it.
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
from .._buffers.storage import has_no_named_device, stored_on
from .._collectors.arguments import DEVICE_ARGUMENTS, as_list, supports_options
from .._envs.simulator import computes_on_cpu_but_reports_device, has_sub_envs_on_the_device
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

# How the names of an env's stepping methods start. `read_` covers `read_obs` and the like, in TorchRL's `GymLikeEnv`.
_STEPPING_PREFIXES = ("_step", "_reset", "read_", *METHODS_THAT_COLLECTORS_CALL)


class Reason(Enum):
    """Why an object is taken over. Each text follows "because". The groups are: env, collector, buffer, trainer."""

    # Saved envs contain these four texts, so rewording one would break old pickles.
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
    """The event that the program calls `cls(*args, **options)`. For a collector, all arguments are in `options`."""

    cls: type
    args: tuple[Any, ...]
    options: dict[str, Any]


class Move(NamedTuple):
    """The event that the program moves `env` to `mps`."""

    env: EnvBase


class Write(NamedTuple):
    """The event that the program passes `data` to `method` of `buffer`.

    `method="collector"` means that the buffer is given to a collector. `Write(buffer)` asks about its settings alone.
    """

    buffer: ReplayBuffer
    data: Any = None
    method: str = "extend"
    comes_from_mps: bool = False


def reason_for(event: Call | Move | Write) -> Reason | None:
    """Return why the switch takes over the object of `event`, or `None` if the object stays stock."""
    if isinstance(event, Write):
        return _reason_for_buffer(event)
    if isinstance(event, Move):
        return _reason_for_moved_env(event.env)
    if issubclass(event.cls, EnvBase):
        return _reason_for_new_env(event.cls, event.args, event.options)
    return _reason_for_collector(event.cls, event.options)


def asked_device(source: Any) -> torch.device | None:
    """Return the device that the program gave to an env, or to an `EnvCreator`'s env. Anything else gives `None`."""
    if isinstance(source, EnvCreator):
        # A proxy's metadata describes its CPU env, so the switch adds the proxy's own device as `asked_device`.
        return getattr(source.meta_data, "asked_device", source.meta_data.device)
    return source.device if isinstance(source, EnvBase) else None


def asks_for_mps(options: dict[str, Any]) -> bool:
    """Whether a collector's arguments put anything on `mps`, as far as that shows without calling its factories."""
    sources = as_list(options.get("create_env_fn"))
    devices = [asked_device(source) for source in sources]
    for (
        name
    ) in DEVICE_ARGUMENTS:  # These are `device`, `env_device` and so on. Each may be a list, with an entry per worker.
        devices += as_list(options.get(name))
    env_factories = [source for source in sources if not isinstance(source, EnvBase)]
    return (
        any(map(is_mps, devices))
        or has_mps_tensor(options.get("policy"))
        or mentions_mps([env_factories, options.get("create_env_kwargs"), options.get("policy_factory")])
    )


def needs_the_device(component: Any) -> bool:
    """Whether a policy or a transform must run on the device, because it wouldn't work the same on the CPU."""
    if not isinstance(component, Transform):
        modules = component.modules() if isinstance(component, torch.nn.Module) else ()
        return any(map(is_compiled_for_the_device, modules)) or code_mentions_mps(component)
    if _has_parameters(component):  # The program may be training these weights on the device.
        return True
    transforms = _detached_transforms(component)
    return any(has_mps_tensor(each) for each in transforms if is_users(type(each))) or code_mentions_mps(transforms)


def _reason_for_new_env(cls: type, args: tuple[Any, ...], options: dict[str, Any]) -> Reason | None:
    """Take over a batch or a wrapper such as `GymEnv`, unless the user's additions to it may compute on the device."""
    if not any(map(is_mps, (*args, *options.values()))):
        return None
    if issubclass(cls, BatchedEnvBase):
        return Reason.BATCH
    if not _upstream.wraps_a_library(cls) or has_mps_tensor([args, options]):
        return None
    overrides_stepping = any(name.startswith(_STEPPING_PREFIXES) for name in _users_attributes(cls))
    may_use_device = _users_code_uses(cls, {"torch", "to", "device"}) or code_mentions_mps(methods_of(cls))
    return None if overrides_stepping or may_use_device else Reason.WRAPPER


def _reason_for_moved_env(env: EnvBase) -> Reason | None:
    """Take over an env that is moved to `mps`, unless it is written to compute there."""
    if isinstance(env, EnvProxy):
        return env.reason
    if isinstance(env, TransformedEnv):
        return None if needs_the_device(env.transform) else _reason_for_moved_env(env.base_env)
    if isinstance(env, BatchedEnvBase):
        # Sub-envs can stay on the device in a `SerialEnv`, but not in the worker processes of a `ParallelEnv`.
        return None if isinstance(env, SerialEnv) and has_sub_envs_on_the_device(env) else Reason.BATCH
    cls = type(env)
    if is_mps(env.device) or _has_parameters(env) or has_mps_tensor(vars(env)) or code_mentions_mps(methods_of(cls)):
        return None
    if wide_keys(env):  # These are the keys with float64 specs, which `mps` lacks.
        return Reason.FLOAT64
    if not is_users(cls):
        return Reason.MOVED
    state_is_moved = "to" in _users_attributes(cls) or next(env.buffers(), None) is not None
    # Code that reads `self.device` at each step adapts to a move, unless it also uses a plain tensor attribute, which
    # `to` leaves on the CPU. A 0-dim tensor is harmless, since PyTorch combines it with tensors on any device.
    has_cpu_state = any(isinstance(value, Tensor) and value.ndim > 0 for value in vars(env).values())
    adapts_to_device = _users_code_uses(cls, {"device"}, skipped_method="__init__") and not has_cpu_state
    return None if state_is_moved or adapts_to_device else Reason.MOVED


def _reason_for_collector(cls: type, options: dict[str, Any]) -> Reason | None:
    """Take over a collector that uses `mps`, unless this package's collectors would lose some of its behaviour."""
    if not asks_for_mps(options):
        return None
    if issubclass(cls, Evaluator | AsyncBatchedCollector):
        return Reason.THREAD
    if is_users(cls) or not supports_options(cls, options):
        return None
    envs = [source for source in as_list(options.get("create_env_fn")) if isinstance(source, EnvBase)]
    if any(map(_simulates_on_the_device, envs)):
        return None
    if cls is not Collector:  # TorchRL's other collectors all have workers.
        return Reason.WORKERS
    env = envs[0]  # The caller has already built the env of a single-process collector.
    # A *split* batch has its observations on `mps` and its actions on the CPU, which only a stock collector gives.
    has_batch_device = options.get("storing_device") or options.get("device")
    batch_is_split = not has_batch_device and is_mps(env.device) and str(options.get("policy_device")) == "cpu"
    return None if batch_is_split or _is_proxy_with_users_step(env) else Reason.SIMULATOR


def _simulates_on_the_device(env: EnvBase) -> bool:
    """Whether the simulator of `env` may compute on the device. A stock `GymEnv` only copies its results there."""
    simulator = layers(cpu_env_of(env))[-1]
    if data_device_of(cpu_env_of(simulator)) == CPU:
        return False
    return is_users(type(simulator)) or not computes_on_cpu_but_reports_device(simulator)


def _is_proxy_with_users_step(env: EnvBase) -> bool:
    """Whether `env` is a proxy whose `step`, `reset` or the like is the user's, and so expects data on the device."""
    is_patched = not METHODS_THAT_COLLECTORS_CALL.isdisjoint(vars(env))  # As by `env.step = ...`.
    return isinstance(env, EnvProxy) and (is_patched or bool(overridden_step_methods(type(env))))


def _reason_for_buffer(write: Write) -> Reason | None:
    """Take over a buffer in this process that uses `mps` in a way that fails, such as from a second thread."""
    buffer = write.buffer
    if not is_local(buffer):
        return None
    transforms = _detached_transforms(buffer.transform)
    takes_datas_device = has_no_named_device(buffer)  # True of a `ListStorage`, or with `device="auto"`.
    stores_on_mps = is_mps(stored_on(buffer)) or (write.comes_from_mps and takes_datas_device)
    if not (stores_on_mps or write.comes_from_mps or mentions_mps(transforms)):
        return None
    if _upstream.prefetches(buffer):
        return Reason.PREFETCH
    if write.method == "collector":
        return Reason.FILLED
    if write.method == "submit_update_if_present":  # TorchRL runs this update on a background thread.
        return Reason.UPDATED
    if buffer._pin_memory:  # The `pin_memory` argument has no public attribute.
        return Reason.PINS
    if not stores_on_mps:
        awaits_first_frames = takes_datas_device and write.data is None and len(buffer) == 0  # They may be on `mps`.
        return None if awaits_first_frames else Reason.CPU_STORAGE
    if _sampling_fails_on_mps(buffer):
        return Reason.SAMPLER
    if isinstance(buffer.storage, TensorStorage) and buffer.storage.max_size * _frame_size(write) > MAX_ELEMENTS:
        return Reason.SIZE
    return Reason.CPU_STATE if any(map(_is_stock_with_cpu_state, transforms)) else None


def _sampling_fails_on_mps(buffer: ReplayBuffer) -> bool:
    """Whether `buffer` has a sampler that fails on an `mps` storage, or a random generator on the wrong device."""
    sub_buffers = _upstream.sub_buffers(buffer)  # Only a `ReplayBufferEnsemble` has any.
    if sub_buffers:
        return any(map(_sampling_fails_on_mps, sub_buffers))
    if isinstance(buffer.sampler, PrioritizedSliceSampler):
        return True
    # TorchRL draws indices on the device that the storage names, except that prioritised sampling draws on the CPU.
    draws_on_mps = not (has_no_named_device(buffer) or isinstance(buffer.sampler, PrioritizedSampler))
    generator = _upstream.generator_of(buffer)
    return generator is not None and is_mps(generator.device) != draws_on_mps


def _frame_size(write: Write) -> int:
    """Count the elements that one frame has in the largest tensor of `write`, or return 0 if it writes no frames."""
    if write.method not in ("add", "extend"):
        return 0
    largest = 0
    for tensor in tensors_in(write.data):
        if is_tensor_collection(write.data):
            frames = write.data.numel()
        elif write.method == "add" or isinstance(write.data, list) or tensor.ndim == 0:
            frames = 1  # `extend` takes each item of a list as one frame.
        else:
            frames = len(tensor)
        largest = max(largest, tensor.numel() // max(frames, 1))
    return largest


def _is_stock_with_cpu_state(transform: Transform) -> bool:
    """Whether a library's transform has a CPU tensor that fails with `mps` data. A 0-dim tensor doesn't fail."""
    tensors = [tensor for tensor in transform.buffers() if not torch.nn.parameter.is_lazy(tensor)]
    return not is_users(type(transform)) and any(tensor.is_cpu and tensor.ndim > 0 for tensor in tensors)


def _detached_transforms(transform: Transform) -> list[Transform]:
    """List clones of the transforms in `transform`. A clone has no parent, so a search of it stays inside it."""
    return [each.clone() for each in flatten(transform)]


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _users_attributes(cls: type) -> dict[str, Any]:
    """Return the methods and class attributes that `cls` has from classes written by the user."""
    return {name: value for base in cls.__mro__ if is_users(base) for name, value in vars(base).items()}


def _users_code_uses(cls: type, names: set[str], skipped_method: str = "") -> bool:
    """Whether any of `names` is a global or an attribute in the user's methods of `cls`, or in what those call."""
    methods = [value for name, value in _users_attributes(cls).items() if name != skipped_method]
    reachable = [visit.value for visit in walk(methods, also=through_code)]  # This enters closures and globals.
    functions = [value for value in reachable if type(value) is FunctionType and is_users(value)]
    return any(names & names_in(function) for function in functions)
