"""`mps_ready`: the one line."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Literal

import torch
from tensordict import NestedKey
from torchrl import envs
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, Transform

from .._simulators.gymnasium_envs import count_from_zero
from .._transfer.action_specs import link_action_specs
from .._transfer.devices import DeviceLike, refuse_default_device, resolve_device
from .._transfer.layers import unwrap
from .._transfer.paths import path_of
from .._transfer.trees import as_keys
from .._transforms.calibration import check_frames
from .._transforms.casts import KeyedDeviceCast, cast_to
from .._transforms.raw import KeepRaw
from .adoption import as_transforms
from .assembly import assemble
from .normalize import set_running, with_normalisers, with_raw_copies
from .ordering import appended
from .pipeline import Pipeline
from .ready_env import ReadyEnv
from .sharing import with_read_only_normalisers
from .simulator import calls_public_step, check_processes, make_batch, make_env, new_seed, on_its_own_device, with_info

_ADDED_AS = "_added_by_mps_ready_as"


def mps_ready(
    env: Any,
    *transforms: Any,
    device: DeviceLike | None = None,
    keys: NestedKey | Iterable[NestedKey] | None = None,
    normalize: bool | NestedKey | Iterable[NestedKey] = False,
    stats_frames: int = 1000,
    num_envs: int | None = None,
    stats: Literal["fixed", "running"] | EnvBase = "fixed",
    seed: int | None = None,
    processes: int | Literal["auto"] = 1,
    info: NestedKey | Iterable[NestedKey] | None = None,
    keep_raw: bool = False,
) -> ReadyEnv:
    """Make `env` deliver float32 data on the device, while its simulator and its transforms run where they belong.

    Args:
        env: A TorchRL env (plain, transformed or batched), a Gymnasium env or id, an EnvPool pool, or a function that
            makes one. Given an env from an earlier call, its device and its keys are the defaults.
        *transforms: Transforms to add. They keep their order, and stock dtype and device casts give way to one cast.
            One of the same type and keys as one that an earlier call added replaces it.
        device: Where the data goes. `None` means `mps`, else `cuda`, else the CPU.
        keys: Move only these keys, which are the policy's inputs. By default everything moves.
        normalize: `True` normalises every floating-point vector observation, and a list names the keys. Your transforms
            see the simulator's values, except for stock ones at the end that only rewrite the key, such as `CatFrames`.
        stats_frames: How many frames of random actions calibrate a normaliser that has no statistics.
        num_envs: Make a batch of this many from the id or the function. Its members share the transforms that are
            given here, and so one set of statistics. A seed that the function sets is the first member's, and the
            others' follow from it. Without one, `torch.manual_seed` decides.
        stats: `"running"` has the calibrated statistics go on learning, from all members and workers, between batches
            and rollouts. Another env lends its own: the same keys are normalised by its statistics of the moment, and
            this env never changes them.
        seed: The same seed gives the same statistics and episodes. As `env.set_seed` does, it seeds PyTorch too.
        processes: Share the `num_envs` simulators, which must be Gymnasium's, among so many processes, this one
            included. The batch is the same for any number. `"auto"` takes as many fast cores as the envs keep busy.
        info: Entries of Gymnasium's `info` to put under `("next", "info", ...)`. Each is one float32 for each env,
            shaped like `done`, and NaN where a step lacks it. A tuple names a nested entry.
        keep_raw: Also deliver each normalised key as it was before normalising, under `"raw"`. A replay buffer with
            `stats=` needs that.

    Returns:
        A `TransformedEnv` that ends in the cast.
    """
    refuse_default_device()
    stats_frames = check_frames("stats_frames", stats_frames)
    _check_options(stats, seed)
    check_processes(processes, num_envs)
    added = as_transforms(transforms)
    info_paths = None if info is None else [path_of(key) for key in as_keys(info)]
    device = None if device is None else resolve_device(device)
    if seed is not None:
        torch.manual_seed(seed)
    given = make_env(env) if num_envs is None else make_batch(env, num_envs, processes)
    simulator, inherited = unwrap(given)
    link_action_specs(given)
    keep_raw = keep_raw or any(isinstance(each, KeepRaw) for each in inherited)
    stack = _merge([each for each in inherited if not isinstance(each, KeepRaw)], added)

    if isinstance(given, ReadyEnv) and device is None:
        device = given.transform.cast.device
    if keys is None:
        keys = next((t.in_keys for t in reversed(stack) if isinstance(t, KeyedDeviceCast)), None)
    cast = cast_to(device, keys)

    simulator = on_its_own_device(simulator)
    if info_paths is not None:
        simulator = with_info(simulator, info_paths)
    count_from_zero(simulator)
    if isinstance(stats, EnvBase):
        stack = appended([], with_read_only_normalisers(stack, stats))
    elif normalize not in (False, None):
        stack = with_normalisers(simulator, stack, None if normalize is True else as_keys(normalize), cast.device)
    if stats == "running":
        set_running(stack)
    if keep_raw:
        stack = with_raw_copies(stack)
    if seed is not None:
        simulator.set_seed(int(seed))
    elif (
        isinstance(env, str)
        and num_envs is None
        and any(isinstance(t, envs.ObservationNorm) and not t.initialized for t in stack)
    ):
        # Nobody else can seed this simulator before calibration, so torch.manual_seed decides the statistics.
        simulator.set_seed(new_seed())

    ready = ReadyEnv(simulator, pipeline := Pipeline())
    pipeline.stats_frames, pipeline.enters_publicly = stats_frames, calls_public_step(given)
    assemble(pipeline, stack, cast)
    if seed is not None:  # So that the episodes don't depend on whether it has been calibrated.
        simulator.set_seed(int(seed))
    if isinstance(env, ReadyEnv):
        pipeline.source = env.transform.source
    elif num_envs is None and (isinstance(env, str) or (callable(env) and not isinstance(env, EnvBase))):
        pipeline.source = env if isinstance(env, str) else CloudpickleWrapper(env)
    return ready


def _check_options(stats: Any, seed: Any) -> None:
    if not isinstance(stats, EnvBase) and not (isinstance(stats, str) and stats in ("fixed", "running")):
        raise ValueError(f"Unknown stats={stats!r}. Use 'fixed', 'running', or the env whose statistics to follow.")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32):
        raise ValueError(f"seed={seed!r} must be a whole number from 0 to 2**32 - 1, or be left out.")


def _merge(inherited: list[Transform], added: list[Transform]) -> list[Transform]:
    """`inherited` and then `added`, each of which replaces its like from an earlier call."""
    stack, replaceable, new = list(inherited), list(range(len(inherited))), []
    for transform in added:
        signature = vars(transform).setdefault(_ADDED_AS, _signature(transform))
        index = next((i for i in replaceable if vars(stack[i]).get(_ADDED_AS) == signature), None)
        if index is None:
            new.append(transform)
        else:
            stack[index] = transform
            replaceable.remove(index)
    return appended(stack, new)


def _signature(transform: Transform) -> tuple[str, str]:
    """The type and the keys of a transform as it was written, before an env filled in its defaults."""
    keys = {name.lstrip("_"): value for name, value in vars(transform).items() if "key" in name and value}
    return type(transform).__qualname__ + _name_of(vars(transform).get("func")), repr(sorted(keys.items()))


def _name_of(function: Any) -> str:
    """What is the same when a cell makes `function` again. Lambdas, and one factory's functions, share their name."""
    if isinstance(function, functools.partial):
        return _name_of(function.func) + _plain([*function.args, *function.keywords.items()])
    if not inspect.isfunction(function):
        return "" if function is None else getattr(function, "__qualname__", type(function).__qualname__)
    code, cells = function.__code__, function.__closure__ or ()
    body = repr((code.co_code, code.co_names)) + _plain(code.co_consts) if code.co_name == "<lambda>" else ""
    return function.__qualname__ + body + _plain([*(function.__defaults__ or ()), *(c.cell_contents for c in cells)])


def _plain(values: Iterable[Any]) -> str:
    return repr([value for value in values if isinstance(value, str | int | float | tuple)])
