"""Train PPO on a Gymnasium env, with the learner on the device."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

from .._ppo.evaluation import EPISODES, episodes_of, summary
from .._ppo.load_policy import restore
from .._ppo.run_folder import RunFolder
from .._ppo.settings import PRESETS, Settings, chosen
from .._ppo.training import Training
from .._transfer.devices import resolve_device
from . import loggers
from .arguments import Widths, count, rate, seed
from .machine import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    add("--env", metavar="ID", help=f"a Gymnasium id (default: {usual.env})")
    add("--frames", metavar="N", type=count(), help=f"frames in the whole run (default: {usual.frames})")
    add("--device", metavar="D", help="mps, cuda or cpu (default: the first of these that is here)")
    add("--seed", metavar="S", type=seed, help="default: 0")
    add("--out", metavar="DIR", type=Path, help="where the run is saved (default: runs/ppo, runs/ppo-2, ...)")
    add("--logger", choices=loggers.NAMES, help="also send the metrics there")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--resume", action="store_true", help="continue the run in --out, or the latest one")
    start("--overwrite", action="store_true", help="replace the run in --out, or the latest one")

    add = parser.add_argument_group("learning").add_argument
    add("--preset", choices=PRESETS, help="wide suits a GPU: many envs, large minibatches, running statistics")
    add("--batch", metavar="N", type=count(2, 10**6), help=f"frames between updates (default: {usual.batch})")
    add("--minibatch", metavar="N", type=count(1, 10**6), help=f"frames a step (default: {usual.minibatch})")
    add("--epochs", metavar="N", type=count(1, 1000), help=f"passes over each batch (default: {usual.epochs})")
    add("--lr", metavar="X", type=rate, help=f"Adam's rate at the start (default: {usual.lr})")
    add("--hidden", metavar="N", nargs="+", action=Widths, help="the layers' widths (default: 256,256,256)")

    add = parser.add_argument_group("collecting").add_argument
    add("--envs", metavar="N", type=count(most=1024), help="envs stepped together, in each worker (default: 1)")
    add("--envpool", action=argparse.BooleanOptionalAction, help="step them with EnvPool, on every core")
    add("--workers", metavar="N", type=count(0, 256), help="worker processes (default: 0)")
    add("--act-on", choices=("cpu", "device"), default="cpu", help="where the actor collects (default: cpu)")
    add("--compile", action="store_true", help="compile the CPU actor, which takes up to a minute at first")


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    if args.compile and args.act_on != "cpu":
        raise ValueError("--compile compiles the CPU actor. Leave it out, or use --act-on cpu.")
    given = {
        each.name: value for each in dataclasses.fields(Settings) if (value := getattr(args, each.name)) is not None
    }
    with RunFolder(args.out, resume=args.resume, overwrite=args.overwrite) as folder:
        saved = folder.load() if args.resume else None
        options = chosen(given, saved and saved["settings"])
        loggers.check(Settings(**options).logger)
        with Training(options, device, saved, act_on=args.act_on, compile_policy=args.compile) as training:
            _train(training, device, folder)
        folder.plot(training.settings.env, training.metrics)
    print(summary(list(episodes_of(*restore(training.state()), EPISODES, training.settings.evaluation_seed))))
    return 0


def _train(training: Training, device: torch.device, folder: RunFolder) -> None:
    from rich import progress

    settings = training.settings
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "{task.description}"
    is_saved = False
    try:
        folder.claim()
        with loggers.opened(settings, folder.path, training.frames) as log:
            print(f"Training {settings.env} on {describe(device)}, saving to {folder.path}", flush=True)
            if training.frames or not folder.checkpoint.exists():  # A run that is replaced stays for one more batch.
                is_saved = True
                folder.save(training.state())
            with progress.Progress(*columns, auto_refresh=False) as bar:
                task = bar.add_task("", total=settings.frames, completed=training.frames)
                while training.frames < settings.frames:
                    row = training.advance()
                    is_saved = True
                    folder.save(training.state())
                    log(row)
                    bar.update(task, completed=training.frames, description=_headline(row), refresh=True)
    except KeyboardInterrupt:
        resume = f"To continue: mps-transforms ppo --resume --out {shlex.quote(str(folder.path))}"
        print("Stopped.", resume if is_saved else f"{folder.path} is as it was.", file=sys.stderr)
        raise


def _headline(row: dict[str, Any]) -> str | None:
    if row["mean_return"] is None:
        return None
    return f"return {row['mean_return']:.1f}, {row['frames_per_second']:,.0f} frames/s"
