"""`diagnose`: try a setup, and say what would go wrong with it on `mps`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from .._collectors.lean.plan import describe, plan
from .._envs.simulator import computes_on_cpu_but_reports_device, make_env
from .._objects.preserve import close, preserved, preserved_env, preserved_random_state
from .._transfer.devices import DeviceLike, refuse_default_device, resolve_device
from .._transfer.layers import EnvProxy
from .._transfer.specs import wide_keys
from .._transforms.casts import DeviceCast
from . import stack_checks
from .buffer_checks import check_buffer
from .env_checks import failure, try_env
from .policy_checks import advise, check_policy
from .reasons import Call, Move, Write, reason_for
from .report import Finding, Report, listed


def diagnose(
    env: Any, policy: Any = None, *, device: DeviceLike | None = None, replay_buffer: ReplayBuffer | None = None
) -> Report:
    """Find what keeps a setup from working on `mps`, or makes it silently wrong. It needs no Apple GPU.

    Statistics, weights, modes, stored data and the global random state are left as they were. The simulator is
    reset and stepped, so an episode that was under way is over.

    Args:
        env: Anything that `mps_ready` takes. It is judged as it is, without `mps_ready`'s repairs.
        policy: A policy to try on the env's data, forward and backward.
        device: The learner's device. `None` means `mps`, and its absence is a finding. With `"cpu"` or `"cuda"`,
            the rules that only MPS has are left out.
        replay_buffer: A replay buffer for the env's data.

    Returns:
        A report with `ok`, `findings`, `path`, `switch` and `advice`. Each finding has `kind`, `where`, `cause`,
        `repair` and `error`.
    """
    if policy is not None and not callable(policy):
        raise TypeError(f"Expected a policy, got {policy!r}. Pass device= and replay_buffer= by name.")
    if replay_buffer is not None and not isinstance(replay_buffer, ReplayBuffer):
        raise TypeError(f"Expected a TorchRL ReplayBuffer, got {type(replay_buffer).__name__}.")
    learner, findings = _check_machine(device)
    name = str(device or "mps").strip().lower().partition(":")[0]
    ready = f"env = mps_ready(env, device={name!r})" if device and learner else "env = mps_ready(env)"
    try:
        refuse_default_device()
    except RuntimeError as error:
        return Report([Finding("simulator", "torch.set_default_device", str(error), "torch.set_default_device(None)")])

    with preserved_random_state(), contextlib.ExitStack() as undo:
        built = data = None
        path, switch = "", list[str]()
        try:
            given = _build(env, undo)
            built = given.bridge if isinstance(given, EnvProxy) else given
            data = _check_env(built, name == "mps", ready, findings, undo)
        except Exception as error:
            findings.append(failure("build" if built is None else "start", error, ready))
        if policy is not None:
            with preserved(policy):
                findings += check_policy(policy, built, data, learner if device else None, name == "mps")
        if built is not None and data is not None:
            path = f"make_collector takes {describe(plan(built, policy))}."
            switch += _under_the_switch(given, policy, replay_buffer, data)
        if replay_buffer is not None:
            findings += check_buffer(replay_buffer, data, name)
    return Report(findings, path, [] if name == "cpu" else list(advise(policy)), switch if name == "mps" else [])


def _under_the_switch(env: EnvBase, policy: Any, buffer: ReplayBuffer | None, data: Any) -> Iterator[str]:
    """What becomes of each object in a program that puts it on `mps`."""
    collector = Call(Collector, (), {"create_env_fn": env, "policy": policy, "frames_per_batch": 1, "device": "mps"})
    events: dict[str, Any] = {"env": Move(env), "collector": collector}
    if buffer is not None:
        events["replay buffer"] = Write(buffer, data, "add", comes_from_mps=True)
    for kind, event in events.items():
        if (reason := reason_for(event)) is None:
            yield f"The switch leaves the {kind} stock, and narrows its float64."
        else:
            yield f"The switch takes the {kind} over, because {reason.value}."


def _check_machine(device: DeviceLike | None) -> tuple[torch.device | None, list[Finding]]:
    try:
        return resolve_device(device or "mps"), []
    except RuntimeError as error:
        cause = str(error).removesuffix(" Leave the device out for the best one here.")
        repair = "diagnose(env, policy, device='cpu')  # To train on this machine as it is."
        return None, [Finding("unavailable", str(device or "mps"), cause, repair)]


def _build(source: Any, undo: contextlib.ExitStack) -> EnvBase:
    """As `make_env`, which would mend a function's float64 simulator."""
    is_function = callable(source) and not isinstance(source, EnvBase | Transform)
    made = source() if is_function else source
    env = made if isinstance(made, EnvProxy) else make_env(made)
    if is_function or isinstance(source, str):
        undo.callback(close, env)
    return env


def _check_env(
    env: EnvBase, for_mps: bool, ready: str, findings: list[Finding], undo: contextlib.ExitStack
) -> TensorDictBase | None:
    """Add to `findings`, and return the data of a reset if there is any."""
    simulator, stack = stack_checks.take_apart(env)
    if for_mps and computes_on_cpu_but_reports_device(simulator):
        batched = isinstance(simulator, BatchedEnvBase)
        cause = (
            "Its members can't share device tensors, and MPS fails after a fork."
            if batched
            else ("It computes in NumPy, so each step waits for a copy of every key, and float64 fails.")
        )
        cause = f"The simulator is placed on the device. {cause} Leave device= out where you build it."
        findings.append(Finding("simulator", f"{type(simulator).__name__}.device", cause, ready))
        if batched:  # Starting its workers may hang.
            return None
    undo.enter_context(preserved_env(env))
    members = _member_stack(simulator, undo)
    pending = stack_checks.stand_in_statistics(stack)
    if pending:
        env.empty_cache()
    findings += stack_checks.check_normalisers(members | stack, pending, ready)
    findings += stack_checks.check_order(stack, pending, ready)
    has_cast = any(isinstance(transform, DeviceCast) for transform in stack.values())
    if for_mps and not has_cast:
        findings += stack_checks.check_state(stack, ready)
    findings += stack_checks.check_precision(env, stack, pending, ready)
    findings += _check_declared(env, simulator if for_mps and not has_cast else env, ready)
    data, found = try_env(env, ready)
    findings += found
    return data


def _check_declared(env: EnvBase, moved: EnvBase, ready: str) -> Iterator[Finding]:
    if keys := wide_keys(env):
        yield Finding("float64", listed(keys), "The env's spec is float64, which MPS lacks.", ready)
    elif keys := wide_keys(moved):
        cause = (
            "The simulator's own spec is float64, which MPS lacks. A later DoubleToFloat doesn't help, because "
            "env.to('mps') and Collector(device='mps') move the simulator too."
        )
        yield Finding("float64", listed(keys), cause, ready)


def _member_stack(simulator: EnvBase, undo: contextlib.ExitStack) -> stack_checks.Stack:
    """The transforms inside a batched env, from one more member that is built here."""
    if not isinstance(simulator, BatchedEnvBase):
        return {}
    member = simulator.create_env_fn[0](**simulator.create_env_kwargs[0])
    undo.enter_context(preserved_env(member))
    return stack_checks.take_apart(member, "member")[1]
