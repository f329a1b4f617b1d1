"""`diagnose`: try an env, a policy and a replay buffer, and say what would go wrong with them on `mps`.

This file runs the checks in order, and undoes their side effects. The *simulator* is the env under all transforms.
The *cast* is this package's `DeviceCast` transform, which converts float64 to float32 (*narrows* it) and moves data to
the device. The *switch* is `install()`, which patches TorchRL: it *takes over* an object that would fail or be slow
on `mps`, and leaves any other *stock*, that is, unmodified. Throughout, `ready_call` is the line of code that most
findings offer as their repair, `env = mps_ready(env)`.
"""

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

from .._collectors.lean.plan import describe, make_plan
from .._collectors.offload import fallback_reason
from .._envs.simulator import computes_on_cpu_but_reports_device, make_env
from .._objects.preserve import close, preserved, preserved_env, preserved_random_state
from .._transfer.devices import CPU, DeviceLike, device_of, refuse_default_device, resolve_device
from .._transfer.layers import EnvProxy
from .._transfer.specs import wide_keys
from .._transforms.casts import DeviceCast
from . import stack_checks
from .buffer_checks import check_buffer
from .env_checks import finding_for_error, try_env
from .policy_checks import check_policy, speed_advice
from .reasons import Call, Move, Write, reason_for
from .report import Finding, Report, listed


def diagnose(
    env: Any, policy: Any = None, *, device: DeviceLike | None = None, replay_buffer: ReplayBuffer | None = None
) -> Report:
    """Find what keeps a setup from working on `mps`, or makes it silently wrong. It needs no Apple GPU.

    Statistics, weights, modes, stored data and the global random state are left as they were. The simulator is
    reset and stepped, so an episode that was under way is over.

    Args:
        env: A TorchRL or Gymnasium env, a Gymnasium id, or a function that makes an env: anything that `mps_ready`
            takes. It is judged as it is, without `mps_ready`'s repairs.
        policy: A policy to try on the env's data, forward and backward.
        device: The learner's device. `None` means `mps`, and its absence is a finding. With `"cpu"` or `"cuda"`,
            the rules that only MPS has are left out.
        replay_buffer: A replay buffer for the env's data.

    Returns:
        A report to print. `findings` lists the faults, each with `kind`, `where`, `cause`, `repair` and `error`, and
        `ok` is true if there are none. `path` names the loop that `make_collector` would use, `switch` says what
        `install()` would take over, and `advice` lists needless GPU synchronisations.

    Example:
        report = diagnose(GymEnv("Hopper-v5"))
        print(report.ok)  # False, because the observations are float64.
    """
    if policy is not None and not callable(policy):
        raise TypeError(f"Expected a policy, got {policy!r}. Pass device= and replay_buffer= by name.")
    if replay_buffer is not None and not isinstance(replay_buffer, ReplayBuffer):
        raise TypeError(f"Expected a TorchRL ReplayBuffer, got {type(replay_buffer).__name__}.")

    findings: list[Finding] = []
    device_name = str(device or "mps")
    device_type = device_name.strip().lower().partition(":")[0]
    for_mps = device_type == "mps"
    chosen_device: torch.device | None = None  # Set only if the user has named a device, and this machine has it.
    try:
        resolved = resolve_device(device or "mps")
        chosen_device = resolved if device else None
    except RuntimeError as error:
        findings.append(_unavailable(device_name, error))
    ready_call = f"env = mps_ready(env, device={device_type!r})" if chosen_device else "env = mps_ready(env)"
    try:
        refuse_default_device()
    except RuntimeError as error:  # No env can be tried while the default device is a GPU.
        return Report([Finding("simulator", "torch.set_default_device", str(error), "torch.set_default_device(None)")])

    collector_path = ""
    switch_lines: list[str] = []
    with preserved_random_state(), contextlib.ExitStack() as undo:
        plain_env = reset_data = None
        try:
            users_env = _build_env(env, undo)
            # The switch gives a program a proxy for its env. The proxy's `bridge` is an ordinary `TransformedEnv`
            # with the same data, which the checks can take apart.
            plain_env = users_env.bridge if isinstance(users_env, EnvProxy) else users_env
            reset_data = _check_env(plain_env, for_mps, ready_call, findings, undo)
        except Exception as error:
            findings.append(finding_for_error("build" if plain_env is None else "start", error, ready_call))
        if policy is not None:
            with preserved(policy):
                findings += check_policy(policy, plain_env, reset_data, chosen_device, for_mps)
        if plain_env is not None and reset_data is not None:
            collector_path = _describe_collector(plain_env, policy, chosen_device)
            switch_lines += _describe_switch(users_env, policy, replay_buffer, reset_data)
        if replay_buffer is not None:
            findings += check_buffer(replay_buffer, reset_data, device_type)
    advice = [] if device_type == "cpu" else list(speed_advice(policy))
    return Report(findings, collector_path, advice, switch_lines if for_mps else [])


def _unavailable(device_name: str, error: RuntimeError) -> Finding:
    """Make the finding for a device that this machine lacks, from the error of `resolve_device`."""
    # This hint would mislead: `diagnose` without a device asks for `mps`, and not for the best device here.
    cause = str(error).removesuffix(" Leave the device out for the best one here.")
    repair = "diagnose(env, policy, device='cpu')  # To train on this machine as it is."
    return Finding("unavailable", device_name, cause, repair)


def _build_env(source: Any, undo: contextlib.ExitStack) -> EnvBase:
    """Make a TorchRL env from the `env` argument of `diagnose`. If the env is created here, `undo` will close it."""
    is_function = callable(source) and not isinstance(source, EnvBase | Transform)
    # `make_env` takes a function too, but would keep its simulator on the CPU, and so hide a fault of the function.
    made = source() if is_function else source
    env = made if isinstance(made, EnvProxy) else make_env(made)
    if is_function or isinstance(source, str):
        undo.callback(close, env)
    return env


def _check_env(
    env: EnvBase, for_mps: bool, ready_call: str, findings: list[Finding], undo: contextlib.ExitStack
) -> TensorDictBase | None:
    """Run every check of `env`, and return the data of a reset, or `None` if the env doesn't get that far.

    Faults are appended to `findings` at once, so that they are kept if a later check raises. `undo` will restore the
    state of the env's transforms.
    """
    simulator, stack = stack_checks.simulator_and_stack(env)
    if for_mps and computes_on_cpu_but_reports_device(simulator):
        findings.append(_simulator_on_device(simulator, ready_call))
        if isinstance(simulator, BatchedEnvBase):  # Starting its workers may hang.
            return None
    undo.enter_context(preserved_env(env))
    sub_env_stack = _sub_env_stack(simulator, undo)
    uncalibrated = stack_checks.give_placeholder_statistics(stack)
    if uncalibrated:
        env.empty_cache()  # The specs depend on the statistics.

    findings += stack_checks.check_normalisers(sub_env_stack | stack, uncalibrated, ready_call)
    findings += stack_checks.check_order(stack, uncalibrated, ready_call)
    # `env.to("mps")` moves the simulator and the transforms as well, unless a cast keeps them on the CPU.
    moves_whole_env = for_mps and not any(isinstance(transform, DeviceCast) for transform in stack.values())
    if moves_whole_env:
        findings += stack_checks.check_state(stack, ready_call)
    findings += stack_checks.check_precision(env, stack, uncalibrated, ready_call)
    findings += _check_float64_specs(env, simulator, moves_whole_env, ready_call)

    reset_data, rollout_findings = try_env(env, ready_call)
    findings += rollout_findings
    return reset_data


def _simulator_on_device(simulator: EnvBase, ready_call: str) -> Finding:
    """Make the finding for a simulator that was built with `device="mps"` although it computes on the CPU."""
    if isinstance(simulator, BatchedEnvBase):
        consequence = "Its sub-envs can't share device tensors, and MPS fails after a fork."
    else:
        consequence = "It computes in NumPy, so each step waits for a copy of every key, and float64 fails."
    cause = f"The simulator is placed on the device. {consequence} Leave device= out where you build it."
    return Finding("simulator", f"{type(simulator).__name__}.device", cause, ready_call)


def _sub_env_stack(simulator: EnvBase, undo: contextlib.ExitStack) -> stack_checks.Stack:
    """List the transforms that each sub-env of a batched `simulator` has. Any other simulator gives none.

    The real sub-envs may be in other processes, so one more is built here. Findings call that sub-env `member`.
    """
    if not isinstance(simulator, BatchedEnvBase):
        return {}
    sub_env = simulator.create_env_fn[0](**simulator.create_env_kwargs[0])
    undo.enter_context(preserved_env(sub_env))
    _, stack = stack_checks.simulator_and_stack(sub_env, "member")
    return stack


def _check_float64_specs(env: EnvBase, simulator: EnvBase, moves_simulator: bool, ready_call: str) -> Iterator[Finding]:
    """Find float64 in the specs of `env` or else, if the simulator would be moved to `mps`, in the simulator's."""
    env_keys = wide_keys(env)  # The keys whose spec is float64 or complex128.
    simulator_keys = wide_keys(simulator) if moves_simulator else []
    if env_keys:
        yield Finding("float64", listed(env_keys), "The env's spec is float64, which MPS lacks.", ready_call)
    elif simulator_keys:
        cause = (
            "The simulator's own spec is float64, which MPS lacks. A later DoubleToFloat doesn't help, because "
            "env.to('mps') and Collector(device='mps') move the simulator too."
        )
        yield Finding("float64", listed(simulator_keys), cause, ready_call)


def _describe_collector(env: EnvBase, policy: Any, device: torch.device | None) -> str:
    """Say which loop `make_collector` would take for a learner on `device`, and why."""
    policy_device = device_of(policy) or device
    reason = None if policy_device is None or policy_device == CPU else fallback_reason(policy, env, policy_device)
    if reason is not None:
        return f"make_collector takes TorchRL's loop, and the policy acts on the device, because {reason}."
    return f"make_collector takes {describe(make_plan(env, policy))}."


def _describe_switch(env: EnvBase, policy: Any, buffer: ReplayBuffer | None, data: TensorDictBase) -> Iterator[str]:
    """Say whether the switch would take over the env, its collector and the buffer, and why.

    Each event below describes a line of a typical program: `env.to("mps")`, `Collector(...)` and `buffer.add(data)`.
    `reason_for` judges the events without running them.
    """
    collector_options = {"create_env_fn": env, "policy": policy, "frames_per_batch": 1, "device": "mps"}
    events: dict[str, Any] = {"env": Move(env), "collector": Call(Collector, (), collector_options)}
    if buffer is not None:
        events["replay buffer"] = Write(buffer, data, "add", comes_from_mps=True)
    for subject, event in events.items():
        reason = reason_for(event)
        if reason is None:
            yield f"The switch leaves the {subject} stock, and narrows its float64."
        else:
            yield f"The switch takes the {subject} over, because {reason.value}."
