"""Builds the *simulator*, which is the TorchRL env under all transforms, from whatever the user passes.

These functions turn an id, a Gymnasium env or a function into an env or a batch of envs. They also keep a simulator
that computes on the CPU there, even if the user's code names a GPU. The callers are `mps_ready`, the collectors and
`install()`, which patches TorchRL so that an unchanged script runs on `mps`.

A *maker* is a function that returns an env, like TorchRL's `create_env_fn`. A `BatchedEnvBase` is TorchRL's `SerialEnv`
or `ParallelEnv`. A `BatchEnv` is this package's faster batch of Gymnasium envs, which can step them in *helpers*:
child processes that import neither PyTorch nor TorchRL. `layers(env)` lists an env's wrappers, and then its simulator.
"""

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
from torchrl.envs import EnvBase, EnvCreator, ParallelEnv, SerialEnv, Transform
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

MAX_ENVS = 4096

# The prefixes of TorchRL's adapter classes for libraries that simulate on the GPU.
_GPU_SIMULATOR_PREFIXES = ("Vmas", "Isaac", "Brax", "MJLab", "MujocoPlayground", "Genesis")

# The functions that seed an env in TorchRL, Gymnasium and EnvPool, in that order. Each has an argument `seed`.
_SEEDING_FUNCTIONS = frozenset({"set_seed", "reset", "make_gymnasium"})


def make_env(source: Any) -> EnvBase:
    """Return a TorchRL env for `source`: a TorchRL env, a Gymnasium env or id, or a maker of any of the three."""
    if isinstance(source, EnvBase):
        return cpu_env_of(source)  # Under `install()`, an env on the GPU may be only a proxy for an env on the CPU.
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
    # The maker put a float64 simulator on `mps`, which has no float64. Build the env again, on the CPU.
    return OnCPU(source)()


def make_batch(source: Any, count: int, processes: int | str = 1) -> EnvBase:
    """Return a seeded batch of `count` sub-envs from an id or a maker. This is `mps_ready(num_envs=count)`.

    A maker that seeds its env would give identical sub-envs. So its seed becomes the seed of the whole batch, which
    derives a different seed for each sub-env.
    """
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= MAX_ENVS:
        raise ValueError(f"num_envs={count!r} must be a whole number from 1 to {MAX_ENVS:,}, or be left out.")
    if not (isinstance(source, str) or callable(source)) or isinstance(source, EnvBase):
        raise TypeError(
            f"num_envs needs an id or a function to make each sub-env, and got one {type(source).__name__}. "
            "Write mps_ready(lambda: GymEnv(...), num_envs=n), or leave num_envs out if this is a batch already."
        )
    with DevicesMeanCPU(), seeds_given() as seeds:
        sample = source if isinstance(source, str) else source()  # Shows which kind of env the maker returns.
    if isinstance(sample, str) or gymnasium_envs.is_single_env(sample):
        batch = _gymnasium_batch(source, sample, int(count), processes)
    elif processes in (1, "auto"):
        make_env(sample).close(raise_if_closed=False)
        batch = SerialEnv(int(count), _Member(source))
    else:
        raise ValueError(
            f"processes={processes} can't be kept: a helper imports no TorchRL, and the function gives a "
            f"{type(sample).__name__}. Let it make a Gymnasium env, and give the transforms to mps_ready."
        )
    batch.set_seed(seeds[-1] if seeds else new_seed())
    return batch


def _gymnasium_batch(source: Any, sample: Any, count: int, processes: int | str) -> EnvBase:
    """Return a `BatchEnv` of envs like `sample`, which is an id, or a Gymnasium env from the maker `source`."""
    # These modules import Gymnasium, which is optional.
    from .._simulators.batch import SimulatorBatch
    from .._simulators.processes import EnvMaker, choose_processes

    torchrl_env = make_env(sample)  # Only a template: the batch takes its specs from this env.
    gymnasium_env = _upstream.wrapped(torchrl_env)
    try:
        # Without a maker of the user's, `EnvMaker` builds each env from the registered spec of `gymnasium_env`.
        users_maker = None if isinstance(sample, str) else source
        maker = EnvMaker(users_maker, gymnasium_env)
        with DevicesMeanCPU():
            process_count = choose_processes(maker, gymnasium_env, count, processes)
            vector_env = SimulatorBatch(maker, gymnasium_env, count, process_count)
    finally:
        torchrl_env.close()
    return BatchEnv(vector_env, torchrl_env)


def check_processes(processes: Any, num_envs: Any) -> None:
    most = max(int(num_envs), 1) if isinstance(num_envs, Integral) else 1
    is_number = isinstance(processes, Integral) and not isinstance(processes, bool)
    if processes != "auto" and not (is_number and 1 <= processes <= most):
        raise ValueError(
            f"processes={processes!r} must be 'auto', or a whole number from 1 to num_envs, which is {num_envs}."
        )


def with_info(simulator: EnvBase, paths: Sequence[InfoPath]) -> EnvBase:
    """Return a simulator whose data includes the entries at `paths` of Gymnasium's `info`. This is `info=`.

    A `SerialEnv` or a `ParallelEnv` has fixed its specs already, so it is closed and built again.
    """
    if not isinstance(simulator, BatchedEnvBase):
        add_named_info(simulator, paths)
        return simulator
    makers = _wrap_makers(simulator.create_env_fn, lambda maker: _OnCPUWithInfo(maker, paths))
    simulator.close(raise_if_closed=False)
    return type(simulator)(len(makers), makers, **constructor_options(simulator))


def constructor_options(env: BatchedEnvBase) -> dict[str, Any]:
    """Return the keyword arguments that build `env` again, except for its devices."""
    options = {
        "create_env_kwargs": env.create_env_kwargs,
        "shared_memory": env._share_memory,
        "memmap": env._memmap,
        "num_sub_threads": env.num_sub_threads,
    }
    if isinstance(env, ParallelEnv):
        options.update(mp_start_method=env._mp_start_method, daemon=env.daemon, consolidate=env.consolidate)
    return options


def calls_public_step(env: EnvBase) -> bool:
    """Whether stepping `env` calls its simulator's public `step` and `reset`, which the user may have overridden.

    TorchRL's `TransformedEnv` calls only `_step` and `_reset`. An env from `mps_ready`, which is a `CastEnv`, behaves
    like the env that it was made from, and its stack of transforms stores this function's result for that env.
    """
    simulator, _ = unwrap(env)
    return simulator is env or (isinstance(env, CastEnv) and env.transform.enters_publicly)


def on_compute_device(simulator: EnvBase) -> EnvBase:
    """Return `simulator` on the CPU if it computes there but reports a GPU, and otherwise unchanged."""
    if not computes_on_cpu_but_reports_device(simulator):
        return simulator
    if not isinstance(simulator, BatchedEnvBase):
        return simulator.to(CPU)
    # `to(CPU)` isn't enough for a batch: one that was built on a GPU has no float64 specs and no shared-memory buffers.
    rebuild = batch_recipe(simulator)
    simulator.close(raise_if_closed=False)
    return rebuild()


def computes_on_cpu_but_reports_device(env: EnvBase) -> bool:
    """Whether the simulator of `env` only copies its results to a GPU, as `GymEnv(..., device="mps")` does."""
    simulator = layers(env)[-1]
    if isinstance(simulator, BatchedEnvBase):
        return is_accelerator(simulator.device) or has_sub_envs_on_the_device(simulator)
    # An env that adapts no other library is written in PyTorch, and so computes on the device that it reports.
    is_adapter = _upstream.wraps_a_library(type(simulator))
    adapts_gpu_library = any(cls.__name__.startswith(_GPU_SIMULATOR_PREFIXES) for cls in type(simulator).__mro__)
    return is_accelerator(simulator.device) and is_adapter and not adapts_gpu_library


def has_sub_envs_on_the_device(env: BatchedEnvBase) -> bool:
    """Whether any sub-env of the batch `env` has its data, or a part of its data, on a GPU."""
    # TorchRL keeps a list only if the sub-envs differ.
    all_metadata = env.meta_data if isinstance(env.meta_data, list) else [env.meta_data]
    for metadata in all_metadata:
        devices = [metadata.device, *metadata.device_map.values()]
        if any(is_accelerator(device) for device in devices):
            return True
    return False


def batch_recipe(env: BatchedEnvBase | BatchEnv) -> Callable[[], EnvBase]:
    """Return a maker of a batch like `env`, with its sub-envs on the CPU. A `BatchEnv` is rebuilt without helpers."""
    if isinstance(env, BatchEnv):
        vector_env = _upstream.wrapped(env)
        return functools.partial(make_batch, vector_env.make, env.numel())  # `make` builds one sub-env.
    makers = on_cpu(env.create_env_fn) if has_sub_envs_on_the_device(env) else env.create_env_fn
    batch_class = type(env)
    options = constructor_options(env)
    return lambda: batch_class(len(makers), makers, **options)


def on_cpu(makers: Sequence[Any]) -> list[Any]:
    return _wrap_makers(makers, _maker_on_cpu)


def _wrap_makers(makers: Sequence[Any], wrap: Callable[[Any], Any]) -> list[Any]:
    """Apply `wrap` to each maker. A repeated maker gets one wrapper: TorchRL detects identical sub-envs by identity."""
    wrappers = {id(maker): wrap(maker) for maker in makers}
    return [wrappers[id(maker)] for maker in makers]


def _maker_on_cpu(maker: Any) -> Any:
    if isinstance(maker, OnCPU):
        return maker
    if isinstance(maker, EnvBase):  # TorchRL accepts an env in the place of a maker.
        return cpu_env_of(maker)
    if not isinstance(maker, EnvCreator):
        return OnCPU(maker)
    # The result must be an `EnvCreator` too, so that its envs go on sharing the state of their transforms.
    creator = copy.copy(maker)
    creator.create_env_fn = _maker_on_cpu(maker.create_env_fn)
    if is_accelerator(creator.meta_data.device):
        creator.meta_data = creator.meta_data.to(CPU)
        # The creator loads this state dict into each new env, and has no public way to change it.
        creator._transform_state_dict = downloaded(creator._transform_state_dict)
    return creator


class OnCPU:
    """A picklable maker that builds the env of another maker on the CPU, whichever device that maker names."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make if isinstance(make, CloudpickleWrapper | EnvCreator) else CloudpickleWrapper(make)

    def __call__(self, **kwargs: Any) -> EnvBase:
        with DevicesMeanCPU():
            env = make_env(self.make(**kwargs))
            simulator, _ = unwrap(env)
            if isinstance(simulator, BatchedEnvBase):
                # A batch builds its sub-envs when it starts, which is outside this block, or in other processes. So
                # wrap their makers too, and close the batch, so that it starts again with the wrapped makers.
                simulator.close(raise_if_closed=False)
                simulator.create_env_fn = on_cpu(simulator.create_env_fn)
        return env.to(CPU) if is_accelerator(env.device) else env


class _Member(OnCPU):
    """The maker of each sub-env of the `SerialEnv` from `make_batch`. Users' pickles refer to this class by name."""

    def __call__(self, **kwargs: Any) -> EnvBase:
        env = super().__call__(**kwargs)
        simulator, _ = unwrap(env)
        gymnasium_envs.shift_discrete_spaces(simulator)  # TorchRL assumes that a `Discrete` space starts at 0.
        return env


class _OnCPUWithInfo(OnCPU):
    """The maker of a sub-env whose data includes the entries at `paths` of Gymnasium's `info`."""

    def __init__(self, make: Callable[..., Any], paths: Sequence[InfoPath]) -> None:
        super().__init__(make)
        self._paths = paths

    def __call__(self, **kwargs: Any) -> EnvBase:
        env = super().__call__(**kwargs)
        *wrappers, simulator = layers(env)
        add_named_info(simulator, self._paths)
        for wrapper in wrappers:
            wrapper.empty_cache()  # Its cached specs lack the new entries.
        return env


class DevicesMeanCPU(TorchFunctionMode):
    """A context manager within which PyTorch uses the CPU wherever a call on this thread names a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if is_accelerator(kwargs.get("device")):
            kwargs["device"] = CPU
        if func is torch.device and args and is_accelerator(args[0]):
            return CPU
        if getattr(func, "__name__", "") in ("to", "_parse_to"):  # `Module.to` reads its arguments with `_parse_to`.
            args = [CPU if is_accelerator(arg) else arg for arg in args]
        return func(*args, **kwargs)


def new_seed() -> int:
    """Draw a seed from PyTorch's global generator, so that `torch.manual_seed` makes it reproducible."""
    return int(torch.randint(2**31, ()))


@contextlib.contextmanager
def seeds_given() -> Iterator[list[int]]:
    """Yield a list that collects each seed that the code in the block gives to an env.

    This tells whether a maker seeds its env. No env keeps a record of that, and its generator looks the same whether
    it was seeded or not. Patching the seeding methods would miss subclasses' overrides, and affect other threads. So a
    Python trace function watches this thread's calls of `_SEEDING_FUNCTIONS`.
    """
    seeds: list[int] = []

    def on_call(frame: FrameType) -> None:
        seed = _seed_argument(frame)
        if seed is None:
            return
        # A seeding function passes seeds on to wrapped envs and to sub-envs. Only the outermost call is the user's.
        is_nested = any(_seed_argument(caller) is not None for caller, _ in traceback.walk_stack(frame.f_back))
        if not is_nested:
            seeds.append(seed)

    with watching_calls(on_call):
        yield seeds


def _seed_argument(frame: FrameType) -> int | None:
    """Return the argument `seed`, if `frame` is a call of a seeding function that got one, by name or in `**kwargs`."""
    if frame.f_code.co_name not in _SEEDING_FUNCTIONS:
        return None
    variables = frame.f_locals
    kwargs = variables.get("kwargs", {})
    if type(kwargs) is not dict:  # An unrelated variable with that name.
        return None
    seed = variables.get("seed", kwargs.get("seed"))
    return int(seed) if isinstance(seed, Integral) else None
