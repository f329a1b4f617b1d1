"""`mps_ready`: the package's main entry point, which makes any env deliver float32 data on the GPU.

It takes the given env apart into the *simulator*, which is the innermost env, and a flat list of transforms. It edits
that list as its options ask, and builds a `ReadyEnv` from the simulator, the list and one *cast*. The cast is the
transform that converts float64 to float32 and uploads the data, so everything before it can stay on the CPU.
*Stock* means unmodified TorchRL, and to *calibrate* a normaliser is to measure its statistics on random actions.
"""

from __future__ import annotations

import contextlib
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

from .._simulators.gymnasium_envs import shift_discrete_spaces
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
from .normalize import set_running, with_normalisers, with_raw_copies, with_read_only_normalisers
from .ordering import appended
from .pipeline import Pipeline
from .ready_env import ReadyEnv
from .simulator import calls_public_step, check_processes, make_batch, make_env, new_seed, on_compute_device, with_info

_SIGNATURE_ATTRIBUTE = "_added_by_mps_ready_as"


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
    """Make `env` deliver float32 data on the device, without moving its simulator or its transforms there.

    Args:
        env: A TorchRL env (plain, transformed or batched), a Gymnasium env or id, an EnvPool pool, or a function that
            makes an env. For an env from an earlier call, that call's `device` and `keys` are the defaults.
        *transforms: Transforms to add, in order. Stock dtype and device casts are replaced by a single cast.
            A transform replaces one with the same type and keys that an earlier call added.
        device: Where the data goes. `None` means `mps`, else `cuda`, else the CPU.
        keys: Move only these keys, which are the policy's inputs. By default everything moves.
        normalize: `True` normalises every floating-point vector observation, and a list names the keys. Your transforms
            see unnormalised values, except for stock transforms at the end that only change the key in place, such as
            `CatFrames`.
        stats_frames: How many frames of random actions calibrate a normaliser that has no statistics.
        num_envs: Make a batch of this many sub-envs from the id or the function. The sub-envs share the transforms that
            are given here, and so one set of statistics. If the function seeds its env, the first sub-env gets that
            seed, and the other seeds are derived from it. Otherwise `torch.manual_seed` decides the seeds.
        stats: `"fixed"` keeps the calibrated statistics. `"running"` updates them between batches and rollouts, with
            the frames of all sub-envs and workers. Given another env, as for evaluation, this env normalises the same
            keys with that env's current statistics, and never changes them.
        seed: The same seed gives the same statistics and episodes. As `env.set_seed` does, it seeds PyTorch too.
        processes: Divide the `num_envs` simulators, which must be Gymnasium's, among this many processes, the calling
            one included. The data is the same for any number. `"auto"` takes as many of the CPU's performance cores as
            the simulators can keep busy.
        info: Entries of Gymnasium's `info` to put under `("next", "info", ...)`. Each is one float32 for each env,
            shaped like `done`, and NaN where a step lacks it. A tuple names a nested entry.
        keep_raw: Also deliver each normalised key as it was before normalising, under `"raw"`. A replay buffer from
            `ready_buffer(..., stats=env)` needs those values, to normalise each sample with the latest statistics.

    Returns:
        A `ReadyEnv`. That is a `TransformedEnv` with a cast, the transform that narrows the data and moves it.

    Example:
        env = mps_ready("Pendulum-v1", StepCounter(), normalize=True, stats_frames=100)
        print(env.rollout(3)["observation"].device)  # mps:0
    """
    refuse_default_device()  # `torch.set_default_device` would put the simulator's tensors on the GPU.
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
    link_action_specs(given)  # A policy may have the action spec of `given`, so keep its mask and bounds in sync.
    # A `KeepRaw` saves a normaliser's input. An earlier call's are made again below, since the normalisers may change.
    keep_raw = keep_raw or any(isinstance(transform, KeepRaw) for transform in inherited)
    inherited = [transform for transform in inherited if not isinstance(transform, KeepRaw)]
    stack = _merge(inherited, added)

    if device is None and isinstance(given, ReadyEnv):
        device = given.transform.cast.device
    keyed_casts = [transform for transform in stack if isinstance(transform, KeyedDeviceCast)]
    if keys is None and keyed_casts:
        keys = keyed_casts[-1].in_keys
    cast = cast_to(device, keys)

    simulator = on_compute_device(simulator)  # For example, `GymEnv(..., device="mps")` goes back to the CPU.
    if info_paths is not None:
        simulator = with_info(simulator, info_paths)
    shift_discrete_spaces(simulator)  # TorchRL assumes that a Gymnasium `Discrete` space starts at 0.

    if isinstance(stats, EnvBase):
        stack = with_read_only_normalisers(stack, source=stats)
        # Transforms that the env `stats` lacks must see unnormalised values too. `appended` adds transforms one by one,
        # and moves each normaliser that came from `normalize=` after the transforms that read its key.
        stack = appended([], stack)
    elif normalize not in (False, None):
        keys_to_normalise = None if normalize is True else as_keys(normalize)
        stack = with_normalisers(simulator, stack, keys_to_normalise, cast.device)
    if stats == "running":
        set_running(stack)
    if keep_raw:
        stack = with_raw_copies(stack)

    will_calibrate = any(isinstance(norm, envs.ObservationNorm) and not norm.initialized for norm in stack)
    if seed is not None:
        simulator.set_seed(int(seed))
    elif isinstance(env, str) and num_envs is None and will_calibrate:
        # The user has had no chance to seed this simulator, so let `torch.manual_seed` decide the statistics.
        simulator.set_seed(new_seed())

    pipeline = Pipeline()  # The env's `Compose`, which `assemble` fills and calibrates.
    ready = ReadyEnv(simulator, pipeline)
    pipeline.stats_frames = stats_frames
    pipeline.enters_publicly = calls_public_step(given)  # Whether the user's overrides of `step` and `reset` must run.
    assemble(pipeline, stack, cast)
    if seed is not None:  # Calibration uses up random numbers. Seed again, so that it doesn't affect the episodes.
        simulator.set_seed(int(seed))
    pipeline.source = _simulator_source(env, num_envs)
    return ready


def _check_options(stats: Any, seed: Any) -> None:
    is_named_mode = isinstance(stats, str) and stats in ("fixed", "running")
    if not (is_named_mode or isinstance(stats, EnvBase)):
        raise ValueError(f"Unknown stats={stats!r}. Use 'fixed', 'running', or the env whose statistics to share.")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32):
        raise ValueError(f"seed={seed!r} must be a whole number from 0 to 2**32 - 1, or be left out.")


def _simulator_source(env: Any, num_envs: int | None) -> Any:
    """Return the id or the function from which a collector's worker can build the simulator again, or `None`."""
    if isinstance(env, ReadyEnv):
        return env.transform.source
    if num_envs is not None or isinstance(env, EnvBase):
        return None
    if isinstance(env, str):
        return env
    return CloudpickleWrapper(env) if callable(env) else None


def _merge(inherited: list[Transform], added: list[Transform]) -> list[Transform]:
    """Return `inherited` and then `added`, except that an added transform replaces an inherited one with its signature.

    Running the notebook cell `env = mps_ready(env, StepCounter())` twice thus gives one `StepCounter`. Only transforms
    that an earlier call added have a stored signature, so no others are replaced.
    """
    stack = list(inherited)
    replaceable = list(range(len(inherited)))  # The indices that no added transform has taken yet.
    new = []
    for transform in added:
        # Keep the first signature, because an env will fill in the transform's default keys, and so change it.
        signature = vars(transform).setdefault(_SIGNATURE_ATTRIBUTE, _signature(transform))
        matches = [index for index in replaceable if vars(stack[index]).get(_SIGNATURE_ATTRIBUTE) == signature]
        if matches:
            stack[matches[0]] = transform
            replaceable.remove(matches[0])
        else:
            new.append(transform)
    return appended(stack, new)


def _signature(transform: Transform) -> tuple[str, str]:
    """Return two strings that identify `transform`: its type with any function that it wraps, and its keys."""
    attributes = vars(transform)
    # TorchRL keeps keys under many names, such as `_in_keys`, `_out_keys_inv` and `truncated_key`.
    keys = {name.lstrip("_"): value for name, value in attributes.items() if "key" in name and value}
    wrapped_function = attributes.get("func")  # Set in the transform that TorchRL makes from a plain function.
    return type(transform).__qualname__ + _function_signature(wrapped_function), repr(sorted(keys.items()))


def _function_signature(function: Any) -> str:
    """Return a string that stays equal when a notebook cell defines `function` again, and differs for other functions.

    The name is not enough. All lambdas share a name, so their bytecode counts too. All closures from one factory share
    a name, so their defaults and captured values count too.
    """
    if function is None:
        return ""
    if isinstance(function, functools.partial):
        return _function_signature(function.func) + _repr_of_constants([*function.args, *function.keywords.items()])
    if not inspect.isfunction(function):
        return getattr(function, "__qualname__", type(function).__qualname__)
    signature = function.__qualname__
    code = function.__code__
    if code.co_name == "<lambda>":
        signature += repr((code.co_code, code.co_names)) + _repr_of_constants(code.co_consts)
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        # Reading a captured variable raises if it has no value yet, like `env` in `env = mps_ready(..., lambda: env)`.
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return signature + _repr_of_constants(values)


def _repr_of_constants(values: Iterable[Any]) -> str:
    """Return the `repr` of the simple values. Another object's may contain its address, which differs on each run."""
    return repr([value for value in values if isinstance(value, str | int | float | tuple)])
