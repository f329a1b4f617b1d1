"""Train PPO on a Gymnasium env, with the learner on the device."""

from __future__ import annotations

import argparse
import math
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

from mps_transforms import make_collector

from .._transfer.devices import resolve_device
from .agent import FRAMES_PER_BATCH, Agent, make_env
from .arguments import DEFAULT_ENV, count, seed
from .machine import describe
from .run_folder import RunFolder

_DEFAULTS = {"env": DEFAULT_ENV, "frames": 50_000, "seed": 0, "envs": 1, "workers": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--env", metavar="ID", help=f"a Gymnasium id (default: {DEFAULT_ENV})")
    add("--frames", metavar="N", type=count(), help="frames in the whole run (default: 50000)")
    add("--device", metavar="D", help="mps, cuda or cpu (default: the first of these that is here)")
    add("--seed", metavar="S", type=seed, help="default: 0")
    add("--out", metavar="DIR", type=Path, help="where the run is saved (default: runs/ppo, runs/ppo-2, ...)")
    add("--act-on", choices=("cpu", "device"), default="cpu", help="where the actor collects (default: cpu)")
    add("--envs", metavar="N", type=count(most=1024), help="envs stepped together, in each worker (default: 1)")
    add("--workers", metavar="N", type=count(0, 256), help="worker processes (default: 0)")
    add("--compile", action="store_true", help="compile the CPU actor, which takes up to a minute at first")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--resume", action="store_true", help="continue the run in --out, or the latest one")
    start("--overwrite", action="store_true", help="replace the run in --out")


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    if args.compile and args.act_on != "cpu":
        raise ValueError("--compile compiles the CPU actor. Leave it out, or use --act-on cpu.")
    with RunFolder(args.out, resume=args.resume, overwrite=args.overwrite) as folder:
        _train(args, device, folder)
    return 0


def _train(args: argparse.Namespace, device: torch.device, folder: RunFolder) -> None:
    from rich import progress

    saved: dict[str, Any] = folder.load() if args.resume else {"settings": _DEFAULTS, "frames": 0, "metrics": []}
    settings = saved["settings"] | {name: value for name in _DEFAULTS if (value := getattr(args, name)) is not None}
    if args.resume and settings["env"] != saved["settings"]["env"]:
        raise ValueError(f"{folder.path} trained on {saved['settings']['env']}. Leave --env out, or start a new run.")
    frames, total, metrics = saved["frames"], settings["frames"], saved["metrics"]

    torch.manual_seed(settings["seed"] + frames)
    env = make_env(settings["env"], device, settings["envs"], settings["seed"] + frames)
    agent = Agent(env, device)
    if args.resume:
        env.load_state_dict(saved["env"])
        agent.load_state_dict(saved)
    members = settings["envs"] * max(settings["workers"], 1)
    collector = make_collector(
        env,
        agent.actor,
        act_on=args.act_on,
        frames_per_batch=max(2, math.ceil(min(FRAMES_PER_BATCH, total - frames) / members)) * members,
        num_collectors=settings["workers"] or None,
        compile_policy=args.compile,
    )

    def save() -> None:
        folder.save(
            {"settings": settings, "frames": frames, "metrics": metrics, "env": env.state_dict()} | agent.state_dict()
        )

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "{task.description}"
    try:
        folder.claim()
        print(f"Training {settings['env']} on {describe(device)}, saving to {folder.path}", flush=True)
        save()
        with progress.Progress(*columns, auto_refresh=False) as bar:
            task = bar.add_task("", total=total, completed=frames)
            while frames < total:
                batch = collector.next()
                loss = agent.learn(batch, frames / total)
                if not math.isfinite(loss):
                    raise RuntimeError(f"The loss is {loss} after {frames} frames. {folder.checkpoint} is from before.")
                ends = agent.to_cpu(batch["next"].select("episode_reward", "done"))
                returns = ends["episode_reward"][ends["done"]]
                frames += batch.numel()
                mean = returns.mean().item() if len(returns) else None
                metrics.append({"frames": frames, "mean_return": mean, "episodes": len(returns), "loss": loss})
                save()
                bar.update(task, completed=frames, description=mean and f"return {mean:.1f}", refresh=True)
    except KeyboardInterrupt:
        print(
            f"Stopped. To continue: mps-transforms ppo --resume --out {shlex.quote(str(folder.path))}", file=sys.stderr
        )
        raise
    finally:
        collector.shutdown()
    folder.plot(settings["env"], metrics)

    single = make_env(settings["env"], device, seed=settings["seed"] + 1, stats_frames=2)
    single.load_state_dict(env.state_dict())
    print(f"Mean return of 10 deterministic episodes: {agent.evaluate(single):.1f}")
