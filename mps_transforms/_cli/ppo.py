"""Train PPO on a Gymnasium env, with the learner on the device."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .._ppo.evaluation import EPISODES, episodes_of, summary
from .._ppo.load_policy import restore
from .._ppo.run_folder import RunFolder
from .._ppo.settings import PRESETS, Settings, find_env, merged_settings
from .._ppo.tasks import find_module
from .._ppo.training import Training
from .._transfer.devices import resolve_device
from .arguments import EnvArguments, Widths, count, fraction, processes, seed
from .machine import describe

# Sends a run's metrics to one of TorchRL's loggers.


NAMES = ("none", "tensorboard", "wandb")


def check(name: str) -> None:
    """Refuse a logger whose package is missing."""
    if name != "none" and importlib.util.find_spec(name) is None:
        raise ImportError(f"--logger {name} needs its package. Run: pip install {name}. Or pass --logger none.")


@contextlib.contextmanager
def opened(settings: Settings, folder: Path, frames: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that logs a row of the metrics, for a run that has `frames` behind it. The files go in `folder`."""
    if settings.logger == "none":
        yield lambda row: None
        return
    with _tensorboard(folder, frames) if settings.logger == "tensorboard" else _wandb(settings, folder) as logger:

        def log(row: dict[str, Any]) -> None:
            figures = {name: value for name, value in row.items() if name != "frames" and value is not None}
            logger.log_metrics(figures, step=row["frames"])

        yield log


@contextlib.contextmanager
def _tensorboard(folder: Path, frames: int) -> Iterator[Any]:
    from torchrl.record.loggers import TensorboardLogger

    logger = TensorboardLogger("tensorboard", str(folder))
    logger.experiment.close()
    logger.experiment.purge_step = frames + 1  # It reopens with this, and hides what a replaced run had logged.
    with logger.experiment:
        yield logger


@contextlib.contextmanager
def _wandb(settings: Settings, folder: Path) -> Iterator[Any]:
    from torchrl.record.loggers import WandbLogger
    from wandb.errors import Error

    options = {"save_dir": str(folder), "config": dataclasses.asdict(settings), "log_env_packages": False}
    try:
        logger = WandbLogger(f"{settings.env} {folder.name}", **options)
    except Error as error:
        raise RuntimeError(f"wandb can't start: {error} Run wandb login, or set WANDB_MODE=offline.") from error
    with logger.experiment:
        yield logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    add("--env", metavar="ID", help=f"a Gymnasium id, or module:id for your own (default: {usual.env})")
    add("--env-arg", metavar="NAME=VALUE", nargs="+", action=EnvArguments, dest="env_args", help="the env's arguments")
    add("--frames", metavar="N", type=count(), help=f"frames in the whole run (default: {usual.frames})")
    add("--device", metavar="D", help="mps, cuda or cpu (default: the first of these that is here)")
    add("--seed", metavar="S", type=seed, help="default: 0")
    add("--out", metavar="DIR", type=Path, help="where the run is saved (default: runs/ppo, runs/ppo-2, ...)")
    add("--logger", choices=NAMES, help="also send the metrics there")
    add("--eval-every", metavar="N", type=count(0), help="evaluate every N frames, and keep the best checkpoint")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--resume", action="store_true", help="continue the run in --out, or the latest one")
    start("--overwrite", action="store_true", help="replace the run in --out, or the latest one")

    add = parser.add_argument_group("learning").add_argument
    add("--preset", choices=PRESETS, help="wide suits a GPU: many envs, large minibatches, running statistics")
    add("--batch", metavar="N", type=count(2, 10**6), help=f"frames between updates (default: {usual.batch})")
    add("--minibatch", metavar="N", type=count(1, 10**6), help=f"frames a step (default: {usual.minibatch})")
    add("--epochs", metavar="N", type=count(1, 1000), help=f"passes over each batch (default: {usual.epochs})")
    add("--lr", metavar="X", type=fraction("0.0003 or 3e-4"), help=f"Adam's rate at the start (default: {usual.lr})")
    add("--gamma", metavar="X", type=fraction("0.99", True), help=f"the discount (default: {usual.gamma})")
    add("--gae-lambda", metavar="X", type=fraction("0.95", True), help=f"GAE's λ (default: {usual.gae_lambda})")
    add("--clip", metavar="X", type=fraction("0.2"), help=f"how far a ratio may move (default: {usual.clip})")
    add("--entropy", metavar="X", type=fraction("0.01", True), help=f"the bonus's weight (default: {usual.entropy})")
    add("--hidden", metavar="N", nargs="+", action=Widths, help="the layers' widths (default: 256,256,256)")

    add = parser.add_argument_group("collecting").add_argument
    add("--envs", metavar="N", type=count(most=1024), help="envs stepped together, in each worker (default: 1)")
    add("--processes", metavar="N|auto", type=processes, help="processes that share the envs (default: auto)")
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
        options = merged_settings(given, saved and saved["settings"])
        check((settings := Settings(**options)).logger)
        if saved:
            find_env(options, args.env, folder.path)
        else:
            find_module(settings.env)
        collecting = {"act_on": args.act_on, "compile_policy": args.compile}
        with Training(options, device, saved, _processes(args.processes, settings), **collecting) as training:
            _train(training, device, folder)
        folder.plot(training.settings.env, training.metrics)
    print(summary(list(episodes_of(*restore(training.state()), EPISODES, training.settings.evaluation_seed))))
    return 0


def _processes(given: int | str | None, settings: Settings) -> int | str:
    most = 1 if settings.workers or settings.envpool else settings.envs
    if isinstance(given, int) and given > most:
        raise ValueError(f"--processes {given} needs as many --envs, and neither --workers nor --envpool.")
    return given or "auto" if most > 1 else 1


def _train(training: Training, device: torch.device, folder: RunFolder) -> None:
    from rich import progress

    settings = training.settings
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "{task.description}"
    is_saved = False
    try:
        folder.claim()
        with opened(settings, folder.path, training.frames) as log:
            print(f"Training {settings.env} on {describe(device)}, saving to {folder.path}", flush=True)
            if training.frames or not folder.checkpoint.exists():  # A run that is replaced stays for one more batch.
                is_saved = True
                folder.save(training.state())
            with progress.Progress(*columns, auto_refresh=False) as bar:
                task = bar.add_task("", total=settings.frames, completed=training.frames)
                while training.frames < settings.frames:
                    row = training.advance()
                    is_saved = True
                    folder.save(training.state(), row["eval_return"], training.evaluate_checkpoint)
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
