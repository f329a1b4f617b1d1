"""Time PPO's collection and learning for each placement on this machine, and say which to use."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from mps_transforms import make_collector

from .._transfer.devices import CPU, resolve_device
from .agent import FRAMES_PER_BATCH, Agent, make_env
from .arguments import DEFAULT_ENV, count
from .machine import is_software_device, machine

_STAGES = ("collect", "learn", "total")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", metavar="ID", default=DEFAULT_ENV, help="a Gymnasium id (default: %(default)s)")
    add("--envs", metavar="N", type=count(most=1024), default=1, help="envs stepped together (default: 1)")
    add("--json", metavar="FILE", type=Path, help="also write the times, the hardware and the versions there")
    add("--device", metavar="D", help="mps or cuda (default: the first of these that is here)")
    add("--frames", metavar="N", type=count(2, 10**6), default=FRAMES_PER_BATCH, help="frames a batch (default: 1000)")
    add("--repeats", metavar="N", type=count(2, 1000), default=5, help="timed batches a placement (default: 5)")


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    if args.json is not None and ((path := args.json.expanduser()).is_dir() or not path.parent.is_dir()):
        raise ValueError(f"Can't write {path}. Give --json a file in a folder that exists.")
    frames = max(2, math.ceil(args.frames / args.envs)) * args.envs
    placements: dict[str, tuple[torch.device, Literal["cpu", "device"]]] = {"all on the CPU": (CPU, "cpu")}
    if device != CPU:
        placements[f"CPU actor, {device.type} learner"] = (device, "cpu")
        placements[f"all on {device.type}"] = (device, "device")
    rounds, paths = {}, {}
    for name, placement in placements.items():
        rounds[name], paths[name] = _round(args.env, args.envs, frames, *placement)
    facts = machine(device)
    print(f"{args.env}, {args.envs} env(s), {frames} frames a batch, on {facts['device']}", flush=True)

    # Taking turns spreads a change in the machine's load over all placements. The first turn only warms up.
    timings = [{name: play() for name, play in rounds.items()} for _ in range(1 + args.repeats)][1:]
    results = {name: {stage: _summary([turn[name][stage] for turn in timings]) for stage in _STAGES} for name in rounds}
    ranked = sorted(results, key=lambda name: results[name]["total"]["median"])
    learner, act_on = placements[ranked[0]]
    code = (
        f"collector = make_collector(mps_ready({args.env!r}, device={learner.type!r}), policy.to({learner.type!r}), "
        f"act_on={act_on!r}, frames_per_batch={frames})"
    )
    notes = [f"'{name}' takes {path}." for name, path in paths.items()]
    if len(ranked) > 1 and results[ranked[0]]["total"]["max"] > results[ranked[1]]["total"]["min"]:
        notes.append(f"The ranges of '{ranked[0]}' and '{ranked[1]}' overlap, so either will do.")
    if is_software_device(device):
        notes.append("This is the software device: its times mean nothing, and say nothing about a Mac.")

    print(f"\n{'Seconds a batch: median (range)':<32}" + "".join(f"{stage:<22}" for stage in _STAGES))
    for name, stages in results.items():
        cells = ("{median:.3f} ({min:.3f}-{max:.3f})".format(**times) for times in stages.values())
        print(f"{name:<32}" + "".join(f"{cell:<22}" for cell in cells))
    print("", *notes, f"Fastest here: {ranked[0]}. Use:", f"    {code}", sep="\n")
    if args.json is not None:
        settings = {"env": args.env, "envs": args.envs, "frames_per_batch": frames, "threads": torch.get_num_threads()}
        report = {"machine": facts, **settings, "seconds": results, "fastest": ranked[0], "code": code, "notes": notes}
        args.json.expanduser().write_text(json.dumps(report, indent=2) + "\n")
    return 0


def _round(
    name: str, envs: int, frames: int, device: torch.device, act_on: Literal["cpu", "device"]
) -> tuple[Callable[[], dict[str, float]], str]:
    """A function that collects a batch, learns from it and returns the seconds of each; and the collector's path."""
    torch.manual_seed(0)
    env = make_env(name, device, envs, stats_frames=frames)
    agent = Agent(env, device)
    collector = make_collector(env, agent.actor, act_on=act_on, frames_per_batch=frames)

    def play() -> dict[str, float]:
        start = time.perf_counter()
        batch = collector.next()
        batch["next", "reward"].sum().item()  # Until the device has the batch.
        middle = time.perf_counter()
        agent.learn(batch)
        end = time.perf_counter()
        return {"collect": middle - start, "learn": end - middle, "total": end - start}

    return play, collector.path()


def _summary(seconds: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)}
