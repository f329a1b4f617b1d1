"""`mps_ready`: the one line."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from tensordict import NestedKey
from torchrl import envs
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, Transform

from .._transfer.devices import DeviceLike, refuse_default_device, resolve_device
from .._transfer.layers import unwrap
from .._transfer.trees import as_keys
from .._transfer.twins import link_action_specs
from .._transforms.calibration import check_frames
from .._transforms.casts import KeyedDeviceCast, cast_to
from .adoption import as_transforms
from .assembly import assemble
from .gymnasium_envs import count_from_zero
from .normalize import with_normalisers
from .pipeline import Pipeline
from .ready_env import ReadyEnv
from .seeds import new_seed
from .simulator import enters_publicly, make_batch, make_env, settle

_ADDED_AS = "_added_by_mps_ready_as"


def mps_ready(
    env: Any,
    *transforms: Any,
    device: DeviceLike | None = None,
    keys: NestedKey | Iterable[NestedKey] | None = None,
    normalize: bool | NestedKey | Iterable[NestedKey] = False,
    stats_frames: int = 1000,
    num_envs: int | None = None,
) -> ReadyEnv:
    """Make `env` deliver float32 data on the device, while its simulator and its transforms run where they belong.

    Args:
        env: A TorchRL env (plain, transformed or batched), a Gymnasium env or id, an EnvPool pool, or a function that
            makes one. Given an env from an earlier call, its device and its keys are the defaults.
        *transforms: Transforms to add. They keep their order, and stock dtype and device casts give way to one cast.
            One of the same type and keys as one that an earlier call added replaces it.
        device: Where the data goes. `None` means `mps`, else `cuda`, else the CPU.
        keys: Move only these keys, which are the policy's inputs. By default everything moves.
        normalize: `True` normalises every floating-point vector observation, and a list names the keys.
        stats_frames: How many frames of random actions calibrate a normaliser that has no statistics.
        num_envs: Make a batch of this many from the id or the function. Its members share the transforms that are
            given here, and so one set of statistics. A seed that the function sets is the first member's, and the
            others' follow from it. Without one, `torch.manual_seed` decides.

    Returns:
        A `TransformedEnv` that ends in the cast.
    """
    refuse_default_device()
    stats_frames = check_frames("stats_frames", stats_frames)
    added = as_transforms(transforms)
    device = None if device is None else resolve_device(device)
    given = make_env(env) if num_envs is None else make_batch(env, num_envs)
    simulator, inherited = unwrap(given)
    link_action_specs(given)
    stack = _merge(inherited, added)

    if isinstance(given, ReadyEnv) and device is None:
        device = given.transform.cast.device
    if keys is None:
        keys = next((t.in_keys for t in reversed(stack) if isinstance(t, KeyedDeviceCast)), None)
    cast = cast_to(device, keys)

    simulator = settle(simulator)
    count_from_zero(simulator)
    if normalize not in (False, None):
        stack = with_normalisers(simulator, stack, None if normalize is True else as_keys(normalize), cast.device)
    if (
        isinstance(env, str)
        and num_envs is None
        and any(isinstance(t, envs.ObservationNorm) and not t.initialized for t in stack)
    ):
        # Nobody else can seed this simulator before calibration, so torch.manual_seed decides the statistics.
        simulator.set_seed(new_seed())

    ready = ReadyEnv(simulator, pipeline := Pipeline())
    pipeline.stats_frames, pipeline.enters_publicly = stats_frames, enters_publicly(given)
    assemble(pipeline, stack, cast)
    if isinstance(env, ReadyEnv):
        pipeline.source = env.transform.source
    elif num_envs is not None:
        pipeline.source = CloudpickleWrapper(functools.partial(make_batch, env, num_envs))
    elif isinstance(env, str) or (callable(env) and not isinstance(env, EnvBase)):
        pipeline.source = env if isinstance(env, str) else CloudpickleWrapper(env)
    return ready


def _merge(inherited: list[Transform], added: list[Transform]) -> list[Transform]:
    """`inherited` and then `added`, each of which replaces its like from an earlier call."""
    stack, replaceable = list(inherited), list(range(len(inherited)))
    for transform in added:
        signature = vars(transform).setdefault(_ADDED_AS, _signature(transform))
        index = next((i for i in replaceable if vars(stack[i]).get(_ADDED_AS) == signature), None)
        if index is None:
            stack.append(transform)
        else:
            stack[index] = transform
            replaceable.remove(index)
    return stack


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
