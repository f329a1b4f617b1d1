"""Time collecting and learning on this machine, and say from which minibatch size the device pays."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from .. import ReadyEnv, _upstream, make_collector, mps_ready
from .._ppo.agent import Agent
from .._ppo.environment import check_fits, make_env
from .._ppo.settings import Settings
from .._ppo.tasks import find_module
from .._simulators.processes import fast_cores
from .._transfer.devices import CPU, resolve_device
from .._transfer.trees import tensor_leaves
from .arguments import Widths, count, env_and_policy, function_named, imported, writable
from .machine import is_software_device, machine

# What `bench` times: an env, a policy and a learner on one device.


class Trial(Protocol):
    """Its learner does all of the work, at a learning rate of 0, so that every turn meets the same policy."""

    env: ReadyEnv
    policy: Any
    learner: str

    def learn(self, batch: TensorDictBase) -> None:
        """Learn from a whole batch, and wait for the end."""

    def stepper(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        """A function that makes one update from these `rows` of the flattened `batch`, and gives the loss."""


def trial_of(function: Callable[[], Any] | None, settings: Settings, device: torch.device) -> Trial:
    """The trial of what the user's `function` makes or, without one, of `ppo`."""
    torch.manual_seed(0)
    if function is None:
        return PPO(make_env(settings, device, stats_frames=settings.batch), device, settings)
    try:
        made, policy = env_and_policy(function())
        env = mps_ready(made, device=device)
    except Exception as error:
        advice = f"Run mps-transforms check {settings.env} for the repair."
        raise ValueError(f"{settings.env} fails: {type(error).__name__}: {error} {advice}") from error
    if policy is not None:
        return OwnPolicy(env, policy, device, settings)
    check_fits(env, settings.env)
    return PPO(env, device, settings)


class PPO:
    learner = "PPO's actor and critic"

    def __init__(self, env: ReadyEnv, device: torch.device, settings: Settings) -> None:
        self.env, self._agent = env, Agent(env, device, settings)
        self.policy = self._agent.actor

    def learn(self, batch: TensorDictBase) -> None:
        self._agent.learn(batch)

    def stepper(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        (frames,) = self._agent.frames(batch).split(rows, len(rows))
        return lambda: self._agent.step(frames).loss


class OwnPolicy:
    learner = "your policy's forward and backward pass and Adam's step, with no critic"

    def __init__(self, env: ReadyEnv, policy: Any, device: torch.device, settings: Settings) -> None:
        if not isinstance(policy, nn.Module) or not any(each.requires_grad for each in policy.parameters()):
            raise ValueError(f"The policy of {settings.env} has nothing to learn. Return a module with parameters.")
        self.env, self.policy, self._settings = env, _upstream.as_policy(policy.to(device), env), settings

    @functools.cached_property
    def _adam(self) -> torch.optim.Adam:
        """Made after the first batch, which gives lazy layers their weights."""
        return torch.optim.Adam(self.policy.parameters(), self._settings.lr, fused=True)

    def learn(self, batch: TensorDictBase) -> None:
        for _ in range(self._settings.epochs):
            for rows in torch.randperm(batch.numel(), device=batch.device).split(self._settings.minibatch):
                loss = self.stepper(batch, rows)()
        loss.item()

    def stepper(self, batch: TensorDictBase, rows: Tensor) -> Callable[[], Tensor]:
        return functools.partial(self._step, batch.exclude("next").reshape(-1)[rows])

    def _step(self, frames: TensorDictBase) -> Tensor:
        outputs = [leaf.mean() for leaf in tensor_leaves(self.policy(frames.copy())).values() if leaf.requires_grad]
        if not outputs:
            raise ValueError(f"No output of the policy of {self._settings.env} has a gradient, so it can't learn.")
        self._adam.zero_grad()
        (loss := torch.stack(outputs).sum()).backward()
        self._adam.step()
        return loss


SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)

_LONG_STEP = 1.0  # Seconds. No larger size is tried after such a step.

_Times = dict[str, dict[str, float]]
_Placement = tuple[torch.device, Literal["cpu", "device"]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    subject = parser.add_mutually_exclusive_group().add_argument
    subject("--env", metavar="ID", default=usual.env, help="a Gymnasium id (default: %(default)s)")
    subject("--make", metavar="MODULE:FUNCTION", help="a function that returns your (env, policy), or only the env")
    add("--envs", metavar="N", type=count(most=1024), default=1, help="envs; with more than 1, processes are compared")
    add("--hidden", metavar="N", nargs="+", action=Widths, help="PPO's layers (default: 256,256,256)")
    add("--minibatch", metavar="N", nargs="+", type=count(1, 2**17), default=SIZES, help="default: 64 128 ... 8192")
    add("--json", metavar="FILE", type=Path, help="also write the times, the hardware and the versions there")
    add("--device", metavar="D", help="mps or cuda (default: the first of these that is here)")
    add("--frames", metavar="N", type=count(2, 10**6), default=usual.batch, help="frames a batch (default: 1000)")
    add("--repeats", metavar="N", type=count(2, 1000), default=5, help="timed turns of each (default: 5)")


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    target = args.json and writable(args.json, "--json")
    named = args.make and function_named(args.make)
    if args.make is not None and not named:
        raise ValueError(f"--make takes module:function or file.py:function, not {args.make!r}. An id goes in --env.")
    if named and (args.envs > 1 or args.hidden):
        raise ValueError("With --make, the function chooses the envs and the layers. Leave --envs and --hidden out.")
    with imported(*named) if named else contextlib.nullcontext() as function, contextlib.ExitStack() as cleanup:
        report = _measure(args, function, device, cleanup)
    _print(report)
    if target:
        target.write_text(json.dumps(report, indent=2) + "\n")
    return 0


def _measure(args: argparse.Namespace, function: Any, device: torch.device, cleanup: contextlib.ExitStack) -> Any:
    layers = {"hidden": args.hidden} if args.hidden else {}
    settings = Settings(env=args.make or args.env, envs=args.envs, batch=args.frames, lr=0, **layers)
    find_module("" if function else settings.env)
    placements: dict[str, _Placement] = {"all on the CPU": (CPU, "cpu")}
    if device != CPU:
        placements[f"CPU actor, {device.type} learner"] = (device, "cpu")
        placements[f"all on {device.type}"] = (device, "device")
    rounds, learners, notes = {}, {}, []
    for name, (place, act_on) in placements.items():
        trial = trial_of(function, settings, place)
        frames = max(2, math.ceil(args.frames / (envs := trial.env.batch_size.numel()))) * envs
        collector = make_collector(trial.env, trial.policy, act_on=act_on, frames_per_batch=frames)
        cleanup.callback(collector.shutdown)
        rounds[name], learners[place.type] = functools.partial(_round, collector, trial), (trial, collector.next())
        notes.append(f"'{name}' takes {collector.path()}.")
    facts = machine(device)
    print(f"{settings.env}, {envs} env(s), {frames} frames a batch, on {facts['device']}", flush=True)

    seconds = _in_turns(rounds, args.repeats)
    fastest, *slower = sorted(seconds, key=lambda name: seconds[name]["total"]["median"])
    if slower and seconds[fastest]["total"]["max"] > seconds[slower[0]]["total"]["min"]:
        notes.append(f"The ranges of '{fastest}' and '{slower[0]}' overlap, so either will do.")
    if is_software_device(device):
        notes.append("This is the software device: its times mean nothing, and say nothing about a Mac.")
    steps = _steps_by_size(learners, sorted(set(args.minibatch)), args.repeats)
    place, act_on = placements[fastest]
    code = (
        f"collector = make_collector(mps_ready({'env' if function else repr(args.env)}, device={place.type!r}), "
        f"policy.to({place.type!r}), act_on={act_on!r}, frames_per_batch={frames})"
    )
    report = {"machine": facts, "env": settings.env, "envs": envs, "frames_per_batch": frames}
    report |= {"threads": torch.get_num_threads(), "seconds": seconds, "fastest": fastest, "code": code, "notes": notes}
    report["seconds_by_processes"] = {} if function else _by_processes(settings, frames, args.repeats, cleanup)
    return report | {"learner": trial.learner, "step_seconds": steps, "device_wins_from": wins_from(steps, device.type)}


def _by_processes(settings: Settings, frames: int, repeats: int, cleanup: contextlib.ExitStack) -> dict[str, _Times]:
    """The seconds of collecting a batch, with the envs shared among 1, 2, 4, ... processes, up to the fast cores."""
    most, turns = min(fast_cores(), settings.envs), {}
    for number in sorted({most, *(2**power for power in range(most.bit_length()))}) if most > 1 else ():
        env = make_env(settings, CPU, number, stats_frames=settings.batch)
        collector = make_collector(env, Agent(env, CPU, settings).actor, frames_per_batch=frames)
        cleanup.callback(collector.shutdown)
        turns[f"processes={number}"] = functools.partial(_collect, collector)
    return _in_turns(turns, repeats)


def _collect(collector: Any) -> dict[str, float]:
    start = time.perf_counter()
    collector.next()
    return {"collect": time.perf_counter() - start}


def _round(collector: Any, trial: Trial) -> dict[str, float]:
    start = time.perf_counter()
    batch = collector.next()
    batch["next", trial.env.reward_keys[0]].sum().item()  # Until the device has the batch.
    middle = time.perf_counter()
    trial.learn(batch)
    end = time.perf_counter()
    return {"collect": middle - start, "learn": end - middle, "total": end - start}


def _steps_by_size(
    learners: dict[str, tuple[Trial, TensorDictBase]], sizes: Sequence[int], repeats: int
) -> dict[int, _Times]:
    """For each size of minibatch and each device, the seconds of one update."""
    found = {}
    for size in sizes:
        turns = {}
        for name, (trial, batch) in learners.items():
            step = trial.stepper(batch, torch.randint(batch.numel(), (size,), device=batch.device))
            turns[name] = functools.partial(_steps, step, min(8, max(2, 4096 // size)))
        found[size] = {name: times["step"] for name, times in _in_turns(turns, repeats).items()}
        if any(times["median"] > _LONG_STEP for times in found[size].values()):
            break
    return found


def _steps(step: Callable[[], torch.Tensor], number: int) -> dict[str, float]:
    """The seconds of each of `number` updates that share one wait, as they do in training."""
    start = time.perf_counter()
    for _ in range(number):
        loss = step()
    loss.clone().item()  # A new kernel, which comes after the optimiser's.
    return {"step": (time.perf_counter() - start) / number}


def _in_turns(plays: Mapping[str, Callable[[], dict[str, float]]], repeats: int) -> dict[str, _Times]:
    """Taking turns spreads a change in the machine's load over all. The first turn only warms up."""
    turns = [{name: play() for name, play in plays.items()} for _ in range(1 + repeats)][1:]
    return {
        name: {stage: _summary([turn[name][stage] for turn in turns]) for stage in turns[0][name]} for name in plays
    }


def _summary(seconds: list[float]) -> dict[str, float]:
    return {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)}


def wins_from(steps: dict[int, _Times], device: str) -> int | None:
    """The smallest size at which `device` beats the CPU, and does at every larger one."""
    size = None
    for each in sorted(steps, reverse=True):
        if steps[each][device]["median"] >= steps[each]["cpu"]["median"]:
            break
        size = each
    return size


def _print(report: dict[str, Any]) -> None:
    steps = report["step_seconds"]
    _print_table("Milliseconds an update", {f"minibatch of {size:,}": times for size, times in steps.items()}, 1000)
    print(f"An update is {report['learner']}.")
    device, size = list(steps[max(steps)])[-1], report["device_wins_from"]
    if device == "cpu":
        print("There is no device here to compare with the CPU.")
    elif size is None:
        print(f"The CPU learns faster than {device} at minibatches of {max(steps):,}, the largest tried.")
    else:
        print(f"{device} learns faster than the CPU from minibatches of {size:,}.")
    if shared := report["seconds_by_processes"]:
        _print_table("Seconds to collect", shared, 1)
        print(f"Collection is fastest here with {min(shared, key=lambda name: shared[name]['collect']['median'])}.")
    _print_table("Seconds a batch", report["seconds"], 1)
    print(f"A batch is learnt from for {Settings.epochs} epochs, in minibatches of {Settings.minibatch}.")
    print("", *report["notes"], f"Fastest here: {report['fastest']}. Use:", f"    {report['code']}", sep="\n")


def _print_table(title: str, rows: dict[str, _Times], unit: float) -> None:
    print(f"\n{f'{title}: median (range)':<40}" + "".join(f"{name:<26}" for name in next(iter(rows.values()))).rstrip())
    for name, row in rows.items():
        cells = ("{:.2f} ({:.2f}-{:.2f})".format(*(unit * each for each in times.values())) for times in row.values())
        print(f"{name:<40}" + "".join(f"{cell:<26}" for cell in cells).rstrip())
