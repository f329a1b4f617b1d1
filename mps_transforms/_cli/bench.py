"""The `bench` command: time collecting and learning on this machine, and print the code for the fastest choice.

It makes three comparisons: of *placements*, which say where the policy collects and where it learns; of one update on
the CPU and on the device, at several minibatch sizes; and of numbers of processes that step the envs.
The learning rate is 0, so learning does all of its work, but every measurement sees the same policy.
A *wait* is a GPU synchronisation. Each measurement ends with a wait, so that it includes the work that was queued.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from .. import ReadyEnv, _upstream, make_collector, mps_ready
from .._ppo.agent import Agent
from .._ppo.environment import check_spaces, make_train_env
from .._ppo.settings import Settings, allow_env_import
from .._simulators.processes import fast_cores
from .._transfer.devices import CPU, resolve_device
from .._transfer.trees import tensor_leaves
from .arguments import (
    MAX_ENVS,
    Widths,
    imported_function,
    output_file,
    parse_function_name,
    split_env_and_policy,
    whole_number,
)
from .check import is_software_device, machine_facts

SUMMARY = "Time collecting and learning on this machine, and find the minibatch size from which the device is faster."

MINIBATCH_SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)

_SLOW_UPDATE_SECONDS = 1.0  # Once an update takes longer, no larger minibatch is tried.
_FRAMES_PER_MEASUREMENT = 4096  # Small updates are timed in groups of about this many frames.

_Seconds = dict[str, float]  # The "median", "min" and "max" of repeated measurements.
_Row = dict[str, _Seconds]  # A row of a printed table. Its columns are stages, such as "collect", or devices.


class _Placement(NamedTuple):
    device: torch.device  # Where the policy learns.
    act_on: Literal["cpu", "device"]  # Where the policy runs while it collects.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Settings()
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--env",
        metavar="ID",
        default=defaults.env,
        help="Time PPO on the env with this Gymnasium id. The default is %(default)s.",
    )
    add_exclusive(
        "--make",
        metavar="MODULE:FUNCTION",
        help="Time what your own function returns: (env, policy), or only an env, which then gets PPO's networks.",
    )
    add = parser.add_argument
    add(
        "--envs",
        metavar="N",
        type=whole_number(most=MAX_ENVS),
        default=1,
        help="Step N envs together. With more than the default of 1, numbers of processes are compared too.",
    )
    add(
        "--hidden",
        metavar="N",
        nargs="+",
        action=Widths,
        help="Give PPO's networks hidden layers of these widths. The default is 256,256,256.",
    )
    add(
        "--minibatch",
        metavar="N",
        nargs="+",
        type=whole_number(1, 2**17),
        default=MINIBATCH_SIZES,
        help="Time an update at each of these minibatch sizes. The default is the powers of two from 64 to 8192.",
    )
    add("--json", metavar="FILE", type=Path, help="Also write the times, the hardware and the versions to this file.")
    add("--device", metavar="D", help="Compare the CPU with mps or cuda. The default is the first that is available.")
    add(
        "--frames",
        metavar="N",
        type=whole_number(2, 10**6),
        default=defaults.batch,
        help="Collect N frames in each batch. The default is %(default)s.",
    )
    add(
        "--repeats",
        metavar="N",
        type=whole_number(2, 1000),
        default=5,
        help="Repeat each measurement N times. The default is %(default)s.",
    )


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    json_path = output_file(args.json, "--json") if args.json else None
    with contextlib.ExitStack() as cleanup:
        make = None if args.make is None else _import_make_function(args, cleanup)
        report = _measure(args, make, device, cleanup)
    _print_report(report, device)
    if json_path:
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    return 0


def _import_make_function(args: argparse.Namespace, cleanup: contextlib.ExitStack) -> Callable[[], Any]:
    """Import the function that --make names. Its folder stays importable until `cleanup` closes."""
    function_name = parse_function_name(args.make)
    if function_name is None:
        raise ValueError(f"--make takes module:function or file.py:function, not {args.make!r}. An id goes in --env.")
    if args.envs > 1 or args.hidden:
        raise ValueError("With --make, the function chooses the envs and the layers. Leave --envs and --hidden out.")
    return cleanup.enter_context(imported_function(function_name))


def _measure(
    args: argparse.Namespace, make: Callable[[], Any] | None, device: torch.device, cleanup: contextlib.ExitStack
) -> dict[str, Any]:
    """Make all three comparisons, and return the report that --json writes. `make` is the function of --make."""
    # With --make, `settings.env` is only the name for messages.
    settings = Settings(
        env=args.make or args.env, envs=args.envs, batch=args.frames, lr=0, hidden=args.hidden or Settings.hidden
    )
    if make is None:
        allow_env_import(settings.env)
    placements = {"all on the CPU": _Placement(CPU, "cpu")}
    if device != CPU:
        placements[f"CPU actor, {device.type} learner"] = _Placement(device, "cpu")
        placements[f"all on {device.type}"] = _Placement(device, "device")

    batch_timers = {}
    learner_and_batch_by_device = {}
    notes = []
    for name, placement in placements.items():
        learner = _make_learner(make, settings, placement.device)
        env_count = learner.env.batch_size.numel()
        steps_per_env = max(2, math.ceil(args.frames / env_count))  # PPO needs two frames to standardise advantages.
        frames = steps_per_env * env_count
        collector = make_collector(learner.env, learner.policy, act_on=placement.act_on, frames_per_batch=frames)
        cleanup.callback(collector.shutdown)
        batch_timers[name] = functools.partial(_time_batch, collector, learner)
        learner_and_batch_by_device[placement.device.type] = (learner, collector.next())
        notes.append(f"'{name}' takes {collector.path()}.")  # `path()` says which collection loop is used, and why.
    facts = machine_facts(device)
    print(f"{settings.env}, {env_count} env(s), {frames} frames a batch, on {facts['device']}", flush=True)

    by_placement = _time_in_turns(batch_timers, args.repeats)
    fastest, *slower = sorted(by_placement, key=lambda name: by_placement[name]["total"]["median"])
    if slower and by_placement[fastest]["total"]["max"] > by_placement[slower[0]]["total"]["min"]:
        notes.append(f"The ranges of '{fastest}' and '{slower[0]}' overlap, so either will do.")
    if is_software_device(device):  # An imitation of `mps` on the CPU, which this project's tests use.
        notes.append("This is the software device: its times mean nothing, and say nothing about a Mac.")
    by_size = _compare_minibatch_sizes(learner_and_batch_by_device, sorted(set(args.minibatch)), args.repeats)
    threads = torch.get_num_threads()  # Read first, since stepping envs in several processes can lower it.
    by_processes = _compare_process_counts(settings, frames, args.repeats, cleanup) if make is None else {}
    return {
        "machine": facts,
        "env": settings.env,
        "envs": env_count,
        "frames_per_batch": frames,
        "threads": threads,
        "seconds": by_placement,
        "fastest": fastest,
        "code": _collector_code(repr(args.env) if make is None else "env", placements[fastest], frames),
        "notes": notes,
        "seconds_by_processes": by_processes,
        "learner": learner.description,
        "step_seconds": by_size,
        "device_wins_from": smallest_winning_size(by_size, device.type),
    }


def _collector_code(env_code: str, placement: _Placement, frames: int) -> str:
    """Return a line of Python that builds a collector with this `placement`, for the user to copy."""
    device = placement.device.type
    return (
        f"collector = make_collector(mps_ready({env_code}, device={device!r}), "
        f"policy.to({device!r}), act_on={placement.act_on!r}, frames_per_batch={frames})"
    )


def _compare_minibatch_sizes(
    learner_and_batch_by_device: dict[str, tuple[_Learner, TensorDictBase]], sizes: Sequence[int], repeats: int
) -> dict[int, _Row]:
    """Time one update, for each minibatch size and each device."""
    by_size = {}
    for size in sizes:
        update_count = min(8, max(2, _FRAMES_PER_MEASUREMENT // size))
        timers = {}
        for device_name, (learner, batch) in learner_and_batch_by_device.items():
            rows = torch.randint(batch.numel(), (size,), device=batch.device)  # With repeats, so any size works.
            timers[device_name] = functools.partial(_time_updates, learner.make_update(batch, rows), update_count)
        by_device = _time_in_turns(timers, repeats)
        by_size[size] = {device_name: stages["update"] for device_name, stages in by_device.items()}
        if any(seconds["median"] > _SLOW_UPDATE_SECONDS for seconds in by_size[size].values()):
            break
    return by_size


def smallest_winning_size(by_size: dict[int, _Row], device_name: str) -> int | None:
    """Return the smallest minibatch size from which the device is always faster than the CPU, or `None`."""
    smallest = None
    for size in sorted(by_size, reverse=True):
        if by_size[size][device_name]["median"] >= by_size[size]["cpu"]["median"]:
            break
        smallest = size
    return smallest


def _compare_process_counts(
    settings: Settings, frames: int, repeats: int, cleanup: contextlib.ExitStack
) -> dict[str, _Row]:
    """Time collecting with the envs divided among 1, 2, 4, ... processes, up to the number of performance cores."""
    most = min(fast_cores(), settings.envs)
    if most <= 1:
        return {}
    powers_of_two = {2**power for power in range(most.bit_length())}
    timers = {}
    for processes in sorted(powers_of_two | {most}):
        env = make_train_env(settings, CPU, processes, stats_frames=settings.batch)
        collector = make_collector(env, Agent(env, CPU, settings).actor, frames_per_batch=frames)
        cleanup.callback(collector.shutdown)
        timers[f"processes={processes}"] = functools.partial(_time_collection, collector)
    return _time_in_turns(timers, repeats)


def _time_in_turns(timers: Mapping[str, Callable[[], dict[str, float]]], repeats: int) -> dict[str, _Row]:
    """Call each timer `repeats` times, and summarise the seconds that it returns for each of its stages.

    The timers take turns, so that a change in the machine's load affects all of them alike.
    """
    for timer in timers.values():
        timer()  # Warm up.
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in timers}
    for _ in range(repeats):
        for name, timer in timers.items():
            for stage, seconds in timer().items():
                samples[name][stage].append(seconds)
    rows = {}
    for name, stages in samples.items():
        rows[name] = {stage: _median_and_range(seconds) for stage, seconds in stages.items()}
    return rows


def _median_and_range(seconds: list[float]) -> _Seconds:
    return {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)}


def _time_batch(collector: Any, learner: _Learner) -> dict[str, float]:
    started_at = time.perf_counter()
    batch = collector.next()
    batch["next", learner.env.reward_keys[0]].sum().item()  # Wait until the device has the batch.
    collected_at = time.perf_counter()
    learner.learn(batch)
    finished_at = time.perf_counter()
    return {
        "collect": collected_at - started_at,
        "learn": finished_at - collected_at,
        "total": finished_at - started_at,
    }


def _time_collection(collector: Any) -> dict[str, float]:
    started_at = time.perf_counter()
    collector.next()
    return {"collect": time.perf_counter() - started_at}


def _time_updates(update: Callable[[], Tensor], count: int) -> dict[str, float]:
    """Return the mean seconds of `count` updates that share one wait, as updates do in training."""
    started_at = time.perf_counter()
    for _ in range(count):
        loss = update()
    loss.clone().item()  # The clone is queued after the optimiser's kernels, so reading it waits for those too.
    return {"update": (time.perf_counter() - started_at) / count}


def _make_learner(make: Callable[[], Any] | None, settings: Settings, device: torch.device) -> _Learner:
    """Build the env and the policy to time: the user's as far as `make` returns them, and otherwise those of `ppo`."""
    torch.manual_seed(0)
    if make is None:
        return _PPOLearner(make_train_env(settings, device, stats_frames=settings.batch), device, settings)
    try:
        users_env, policy = split_env_and_policy(make())
        env = mps_ready(users_env, device=device)
    except Exception as error:
        advice = f"Run mps-transforms check {settings.env} for the repair."
        raise ValueError(f"{settings.env} fails: {type(error).__name__}: {error} {advice}") from error
    if policy is not None:
        return _UserPolicyLearner(env, policy, device, settings)
    check_spaces(env, settings.env)
    return _PPOLearner(env, device, settings)


class _PPOLearner:
    """An env with the agent of the `ppo` command."""

    description = "PPO's actor and critic"

    def __init__(self, env: ReadyEnv, device: torch.device, settings: Settings) -> None:
        self.env = env
        self._agent = Agent(env, device, settings)
        self.policy = self._agent.actor

    def learn(self, batch: TensorDictBase) -> None:
        """Train on a whole batch, and wait until the device has finished."""
        self._agent.learn(batch)

    def make_update(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        """Return a function that takes an optimiser step on these `rows` of the flat `batch`, and returns the loss."""
        (minibatch,) = self._agent.prepare_frames(batch).minibatches(rows, len(rows))
        return lambda: self._agent.update(minibatch).loss


class _UserPolicyLearner:
    """An env with the user's policy, and the methods of `_PPOLearner`.

    The user's loss is unknown. The sum of the means of the policy's outputs stands in, since it needs a similar
    backward pass.
    """

    description = "your policy's forward and backward pass and Adam's step, with no critic"

    def __init__(self, env: ReadyEnv, policy: Any, device: torch.device, settings: Settings) -> None:
        if not isinstance(policy, nn.Module) or not any(parameter.requires_grad for parameter in policy.parameters()):
            raise ValueError(f"The policy of {settings.env} has nothing to learn. Return a module with parameters.")
        self.env = env
        self.policy = _upstream.as_policy(policy.to(device), env)  # Wraps a plain module to take a tensordict.
        self._settings = settings

    @functools.cached_property
    def _adam(self) -> torch.optim.Adam:
        """The optimiser. It is built at its first use, when a collected batch has given lazy layers their weights."""
        return torch.optim.Adam(self.policy.parameters(), self._settings.lr, fused=True)

    def learn(self, batch: TensorDictBase) -> None:
        for _ in range(self._settings.epochs):
            for rows in torch.randperm(batch.numel(), device=batch.device).split(self._settings.minibatch):
                update = self.make_update(batch, rows)
                loss = update()
        loss.item()

    def make_update(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        minibatch = batch.exclude("next").reshape(-1)[rows]
        return functools.partial(self._update, minibatch)

    def _update(self, minibatch: TensorDictBase) -> Tensor:
        outputs = tensor_leaves(self.policy(minibatch.copy())).values()
        means = [output.mean() for output in outputs if output.requires_grad]
        if not means:
            raise ValueError(f"No output of the policy of {self._settings.env} has a gradient, so it can't learn.")
        self._adam.zero_grad()
        loss = torch.stack(means).sum()
        loss.backward()
        self._adam.step()
        return loss


_Learner = _PPOLearner | _UserPolicyLearner


def _print_report(report: dict[str, Any], device: torch.device) -> None:
    by_size = report["step_seconds"]
    size_rows = {f"minibatch of {size:,}": row for size, row in by_size.items()}
    _print_table("Milliseconds an update", size_rows, units_per_second=1000)
    print(f"An update is {report['learner']}.")
    if device.type == "cpu":
        print("There is no device here to compare with the CPU.")
    elif report["device_wins_from"] is None:
        print(f"The CPU learns faster than {device.type} at minibatches of {max(by_size):,}, the largest tried.")
    else:
        print(f"{device.type} learns faster than the CPU from minibatches of {report['device_wins_from']:,}.")

    by_processes = report["seconds_by_processes"]
    if by_processes:
        _print_table("Seconds to collect", by_processes)
        fastest = min(by_processes, key=lambda name: by_processes[name]["collect"]["median"])
        print(f"Collection is fastest here with {fastest}.")

    _print_table("Seconds a batch", report["seconds"])
    print(f"A batch is learnt from for {Settings.epochs} epochs, in minibatches of {Settings.minibatch}.\n")
    for note in report["notes"]:
        print(note)
    print(f"Fastest here: {report['fastest']}. Use:\n    {report['code']}")


def _print_table(title: str, rows: dict[str, _Row], units_per_second: int = 1) -> None:
    column_names = list(next(iter(rows.values())))
    print()
    _print_line(f"{title}: median (range)", column_names)
    for label, row in rows.items():
        cells = []
        for seconds in row.values():
            median, least, most = (units_per_second * seconds[name] for name in ("median", "min", "max"))
            cells.append(f"{median:.2f} ({least:.2f}-{most:.2f})")
        _print_line(label, cells)


def _print_line(label: str, cells: list[str]) -> None:
    padded_cells = "".join(f"{cell:<26}" for cell in cells)
    print(f"{label:<40}{padded_cells.rstrip()}")
