"""From whatever the user has to a bare simulator on its own device, and the transforms that were around it."""

from __future__ import annotations

import contextlib
import copy
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, EnvCreator, SerialEnv, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._simulators import gymnasium_envs
from .._simulators.batch_env import BatchEnv
from .._simulators.info import add_named_info
from .._simulators.info_values import InfoPath
from .._transfer.devices import CPU, device_fault, is_accelerator
from .._transfer.layers import cpu_env_of, layers, unwrap
from .._transfer.trees import downloaded
from .._transfer.users_code import watching_calls
from .stepping import CastEnv

# Finding out whether a function seeds the env that it makes. No env keeps a record of that.


_TAKE_A_SEED = frozenset({"set_seed", "reset", "make_gymnasium"})  # TorchRL's, Gymnasium's and EnvPool's.


def new_seed() -> int:
    """One that `torch.manual_seed` decides."""
    return int(torch.randint(2**31, ()))


@contextlib.contextmanager
def seeds_given() -> Iterator[list[int]]:
    """Yield a list that gets each seed given to an env within the block, less those that it passes on to members."""
    seeds: list[int] = []

    def note(frame: FrameType) -> None:
        seed = _seed_in(frame)
        if seed is not None and all(_seed_in(caller) is None for caller, _ in traceback.walk_stack(frame.f_back)):
            seeds.append(seed)

    with watching_calls(note):
        yield seeds


def _seed_in(frame: FrameType) -> int | None:
    if frame.f_code.co_name not in _TAKE_A_SEED:
        return None
    seed = (
        {**options, **frame.f_locals}.get("seed") if type(options := frame.f_locals.get("kwargs", {})) is dict else None
    )
    return int(seed) if isinstance(seed, Integral) else None


MAX_ENVS = 4096
_ON_DEVICE_LIBRARIES = ("Vmas", "Isaac", "Brax", "MJLab", "MujocoPlayground", "Genesis")


def make_env(source: Any) -> EnvBase:
    """A TorchRL env from one, from a Gymnasium env or id, or from a function that makes any of those."""
    if isinstance(source, EnvBase):
        return cpu_env_of(source)
    if isinstance(source, str):
        return gymnasium_envs.from_id(source.strip())
    if gymnasium_envs.is_env(source):
        return gymnasium_envs.wrap(source)
    if not callable(source) or isinstance(source, Transform):
        raise TypeError(
            f"Expected a TorchRL env, a Gymnasium env or id, or a function that makes one, got {type(source).__name__}."
        )
    try:
        return make_env(source())
    except TypeError as error:
        if device_fault(error) != "float64":
            raise
    return OnCPU(source)()  # The function put a float64 simulator on the device.


def make_batch(source: Any, count: int, processes: int | str = 1) -> EnvBase:
    """`count` envs from an id or a function, with seeds that follow from any that the function sets."""
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= MAX_ENVS:
        raise ValueError(f"num_envs={count!r} must be a whole number from 1 to {MAX_ENVS:,}, or be left out.")
    if not (isinstance(source, str) or callable(source)) or isinstance(source, EnvBase):
        raise TypeError(
            f"num_envs needs an id or a function to make each member, and got one {type(source).__name__}. "
            "Write mps_ready(lambda: GymEnv(...), num_envs=n), or leave num_envs out if this is a batch already."
        )
    with DevicesMeanCPU(), seeds_given() as seeds:
        first = source if isinstance(source, str) else source()
    if isinstance(first, str) or gymnasium_envs.is_single_env(first):
        batch = _gymnasium_batch(source, first, int(count), processes)
    elif processes in (1, "auto"):
        make_env(first).close(raise_if_closed=False)
        batch = SerialEnv(int(count), _Member(source))
    else:
        raise ValueError(
            f"processes={processes} can't be kept: a helper imports no TorchRL, and the function gives a "
            f"{type(first).__name__}. Let it make a Gymnasium env, and give the transforms to mps_ready."
        )
    batch.set_seed(seeds[-1] if seeds else new_seed())
    return batch


def _gymnasium_batch(source: Any, first: Any, count: int, processes: int | str) -> EnvBase:
    """A batch of envs like `first`, which is an id, or the Gymnasium env that `source` has made."""
    from .._simulators.batch import SimulatorBatch
    from .._simulators.processes import EnvMaker, choose_processes

    single = make_env(first)
    example = _upstream.wrapped(single)
    try:
        make = EnvMaker(None if isinstance(first, str) else source, example)
        with DevicesMeanCPU():
            batch = SimulatorBatch(make, example, count, choose_processes(make, example, count, processes))
    finally:
        single.close()
    return BatchEnv(batch, single)


def check_processes(processes: Any, count: Any) -> None:
    """Refuse a `processes=` that doesn't suit `num_envs=count`."""
    most = max(int(count), 1) if isinstance(count, Integral) else 1
    is_number = isinstance(processes, Integral) and not isinstance(processes, bool)
    if processes != "auto" and not (is_number and 1 <= processes <= most):
        raise ValueError(
            f"processes={processes!r} must be 'auto', or a whole number from 1 to num_envs, which is {count}."
        )


def with_info(simulator: EnvBase, paths: Sequence[InfoPath]) -> EnvBase:
    """`simulator` with these entries of its `info` in its data. A `SerialEnv` or a `ParallelEnv` is built again."""
    if not isinstance(simulator, BatchedEnvBase):
        add_named_info(simulator, paths)
        return simulator
    makers = {id(make): _MemberWithInfo(make, paths) for make in simulator.create_env_fn}
    members = [makers[id(make)] for make in simulator.create_env_fn]
    simulator.close(raise_if_closed=False)
    return type(simulator)(len(members), members, **_upstream.batch_options(simulator))


def calls_public_step(env: EnvBase) -> bool:
    """Whether a stock program that steps `env` calls the `step` and the `reset` of its simulator."""
    return unwrap(env)[0] is env or (isinstance(env, CastEnv) and env.transform.enters_publicly)


def computes_on_cpu_but_reports_device(simulator: EnvBase) -> bool:
    """Whether `simulator` is on a device although it computes on the CPU."""
    if isinstance(simulator := layers(simulator)[-1], BatchedEnvBase):
        return is_accelerator(simulator.device) or has_members_on_the_device(simulator)
    native = any(cls.__name__.startswith(_ON_DEVICE_LIBRARIES) for cls in type(simulator).__mro__)
    return is_accelerator(simulator.device) and _upstream.wraps_a_library(type(simulator)) and not native


def on_its_own_device(simulator: EnvBase) -> EnvBase:
    """`simulator` on the device where it computes."""
    if not computes_on_cpu_but_reports_device(simulator):
        return simulator
    if not isinstance(simulator, BatchedEnvBase):
        return simulator.to(CPU)
    # Built anew, because on a device its specs have lost float64 and its members their shared buffers.
    rebuild = batch_recipe(simulator)
    simulator.close(raise_if_closed=False)
    return rebuild()


def batch_recipe(env: BatchedEnvBase | BatchEnv) -> Callable[[], EnvBase]:
    """A function that builds `env` again, with its members on the CPU. A `BatchEnv` is built in one process."""
    if isinstance(env, BatchEnv):
        return functools.partial(make_batch, _upstream.wrapped(env).make, env.numel())
    members = on_cpu(env.create_env_fn) if has_members_on_the_device(env) else env.create_env_fn
    cls, options = type(env), _upstream.batch_options(env)
    return lambda: cls(len(members), members, **options)


def on_cpu(functions: Sequence[Any]) -> list[Any]:
    """`functions`, each building its env on the CPU. One that is listed twice stays one, for TorchRL's sake.

    An `EnvCreator` stays one, and goes on sharing the state of its transforms.
    """
    changed = {id(make): _one_on_cpu(make) for make in functions}
    return [changed[id(make)] for make in functions]


def _one_on_cpu(make: Any) -> Any:
    if isinstance(make, OnCPU | EnvBase):
        return cpu_env_of(make)
    if not isinstance(make, EnvCreator):
        return OnCPU(make)
    (creator := copy.copy(make)).create_env_fn = _one_on_cpu(make.create_env_fn)
    if is_accelerator(creator.meta_data.device):
        creator.meta_data = creator.meta_data.to(CPU)
        _upstream.change_creators_state(creator, downloaded)
    return creator


class OnCPU:
    """An env function whose env is built on the CPU, whichever device the function names."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make if isinstance(make, CloudpickleWrapper | EnvCreator) else CloudpickleWrapper(make)

    def __call__(self, **kwargs: Any) -> EnvBase:
        with DevicesMeanCPU():
            env = make_env(self.make(**kwargs))
            if isinstance(batch := unwrap(env)[0], BatchedEnvBase):
                # Its members are built later, or in other processes, and so outside this block.
                batch.close(raise_if_closed=False)
                batch.create_env_fn = on_cpu(batch.create_env_fn)
        return env.to(CPU) if is_accelerator(env.device) else env


class _Member(OnCPU):
    def __call__(self, **kwargs: Any) -> EnvBase:
        gymnasium_envs.count_from_zero(unwrap(env := super().__call__(**kwargs))[0])
        return env


class _MemberWithInfo(OnCPU):
    def __init__(self, make: Callable[..., Any], paths: Sequence[InfoPath]) -> None:
        super().__init__(make)
        self._paths = paths

    def __call__(self, **kwargs: Any) -> EnvBase:
        env = super().__call__(**kwargs)
        *wrappers, simulator = layers(env)
        add_named_info(simulator, self._paths)
        for wrapper in wrappers:
            wrapper.empty_cache()
        return env


class DevicesMeanCPU(TorchFunctionMode):
    """Within the block, and on this thread only, PyTorch reads every accelerator's name as the CPU's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if is_accelerator(kwargs.get("device")):
            kwargs["device"] = CPU
        if func is torch.device and args and is_accelerator(args[0]):
            return CPU
        if getattr(func, "__name__", "") in ("to", "_parse_to"):
            args = [CPU if is_accelerator(arg) else arg for arg in args]
        return func(*args, **kwargs)


def has_members_on_the_device(env: BatchedEnvBase) -> bool:
    """Whether the functions of a batch build their envs on an accelerator."""
    members = env.meta_data if isinstance(env.meta_data, list) else [env.meta_data]
    return any(is_accelerator(device) for member in members for device in (member.device, *member.device_map.values()))
