"""The `ppo` command: its options, its loop over batches with a progress bar, and its TensorBoard and wandb loggers.

`Training` collects and learns, and `RunFolder` saves the checkpoints and the metrics.
The options that are fields of `Settings` are saved with the run. They default to `None` here, so that an option that
the user leaves out can be taken from the preset, or from the run that is resumed.
"""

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

from .._ppo.load_policy import EVAL_EPISODES, play_episodes, restore_env_and_policy, summarize
from .._ppo.run_folder import RunFolder
from .._ppo.settings import PRESETS, Settings, allow_env_import, allow_saved_env_import, merged_settings
from .._ppo.training import Training
from .._transfer.devices import resolve_device
from .arguments import MAX_ENVS, EnvArguments, Widths, fraction, number_or_auto, seed, whole_number
from .check import describe_device

SUMMARY = "Train PPO on a Gymnasium env. The simulator runs on the CPU, and the networks learn on the device."

_LOGGERS = ("none", "tensorboard", "wandb")
_DEFAULTS = Settings()


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    if args.compile and args.act_on != "cpu":
        raise ValueError("--compile compiles the CPU actor. Leave it out, or use --act-on cpu.")
    with RunFolder(args.out, resume=args.resume, overwrite=args.overwrite) as folder:
        saved = folder.load() if args.resume else None
        options = merged_settings(_given_settings(args), saved["settings"] if saved else None)
        settings = Settings(**options)
        _check_logger_is_installed(settings.logger)
        # An env id of the form module:Id names a module, which may lie in the working folder.
        if saved:
            allow_saved_env_import(options, trusted_env=args.env, run_folder=folder.path)
        else:
            allow_env_import(settings.env)
        processes = _choose_processes(args.processes, settings)
        with Training(options, device, saved, processes, act_on=args.act_on, compile_policy=args.compile) as training:
            _train(training, device, folder)
        folder.plot(settings.env, training.metrics)
    env, policy = restore_env_and_policy(training.state())
    episodes = list(play_episodes(env, policy, EVAL_EPISODES, settings.evaluation_seed))
    print(summarize(episodes))
    return 0


def _given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `Settings` that the user has passed on the command line."""
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in values.items() if value is not None}


def _choose_processes(requested: int | str | None, settings: Settings) -> int | str:
    """Return how many processes step the envs, or "auto". Workers and EnvPool already use several cores themselves."""
    most = 1 if settings.workers or settings.envpool else settings.envs
    if isinstance(requested, int) and requested > most:
        raise ValueError(f"--processes {requested} needs as many --envs, and neither --workers nor --envpool.")
    if most == 1:
        return 1
    return requested or "auto"


def _train(training: Training, device: torch.device, folder: RunFolder) -> None:
    """Train until the run has all its frames, and save after each batch. On Ctrl-C, say how to continue."""
    from rich import progress

    settings = training.settings
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "{task.description}"
    has_begun_saving = False
    try:
        folder.claim()
        with _open_logger(settings, folder.path, training.frames) as log_row:
            print(f"Training {settings.env} on {describe_device(device)}, saving to {folder.path}", flush=True)
            # With --overwrite, the old run's files stay until the new run has trained on its first batch.
            would_replace_old_run = training.frames == 0 and folder.checkpoint.exists()
            if not would_replace_old_run:
                has_begun_saving = True
                folder.save(training.state())
            with progress.Progress(*columns, auto_refresh=False) as bar:
                task = bar.add_task("", total=settings.frames, completed=training.frames)
                while training.frames < settings.frames:
                    row = training.advance()
                    has_begun_saving = True
                    folder.save(training.state(), score=row["eval_return"], evaluate=training.evaluate_checkpoint)
                    log_row(row)
                    bar.update(task, completed=training.frames, description=_progress_text(row), refresh=True)
    except KeyboardInterrupt:
        if has_begun_saving:
            advice = f"To continue: mps-transforms ppo --resume --out {shlex.quote(str(folder.path))}"
        else:
            advice = f"{folder.path} is as it was."
        print("Stopped.", advice, file=sys.stderr)
        raise


def _progress_text(row: dict[str, Any]) -> str | None:
    """Return the text beside the progress bar. If no episode has ended in the batch, `None` keeps the previous text."""
    if row["mean_return"] is None:
        return None
    return f"return {row['mean_return']:.1f}, {row['frames_per_second']:,.0f} frames/s"


def _check_logger_is_installed(name: str) -> None:
    if name != "none" and importlib.util.find_spec(name) is None:
        raise ImportError(f"--logger {name} needs its package. Run: pip install {name}. Or pass --logger none.")


@contextlib.contextmanager
def _open_logger(settings: Settings, folder: Path, start_frames: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that sends a row of metrics to the run's logger. A resumed run has `start_frames` above 0."""
    if settings.logger == "none":
        yield lambda row: None
        return
    if settings.logger == "tensorboard":
        logger = _make_tensorboard_logger(folder, start_frames)
    else:
        logger = _make_wandb_logger(settings, folder)

    def log_row(row: dict[str, Any]) -> None:
        metrics = {name: value for name, value in row.items() if name != "frames" and value is not None}
        logger.log_metrics(metrics, step=row["frames"])

    with logger.experiment:  # This is TensorBoard's `SummaryWriter` or wandb's `Run`, and is closed at the end.
        yield log_row


def _make_tensorboard_logger(folder: Path, start_frames: int) -> Any:
    from torchrl.record.loggers import TensorboardLogger

    logger = TensorboardLogger("tensorboard", str(folder))
    # `purge_step` hides what an earlier run in this folder logged after `start_frames`. TorchRL can't pass it to the
    # `SummaryWriter`, so close the writer. It reopens at the next write, and reads the attribute then.
    logger.experiment.close()
    logger.experiment.purge_step = start_frames + 1
    return logger


def _make_wandb_logger(settings: Settings, folder: Path) -> Any:
    from torchrl.record.loggers import WandbLogger
    from wandb.errors import Error

    run_name = f"{settings.env} {folder.name}"
    try:
        return WandbLogger(run_name, save_dir=str(folder), config=dataclasses.asdict(settings), log_env_packages=False)
    except Error as error:
        raise RuntimeError(f"wandb can't start: {error} Run wandb login, or set WANDB_MODE=offline.") from error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    _add_learning_arguments(parser)
    _add_collecting_arguments(parser)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--env",
        metavar="ID",
        help="Train on the env with this Gymnasium id. For an env that your own module registers, write module:id. "
        f"The default is {_DEFAULTS.env}.",
    )
    add(
        "--env-arg",
        metavar="NAME=VALUE",
        nargs="+",
        action=EnvArguments,
        dest="env_args",
        help="Pass these keyword arguments to the env. A value is a Python literal, or else plain text.",
    )
    add(
        "--frames",
        metavar="N",
        type=whole_number(),
        help=f"Train until the run has N frames in all. The default is {_DEFAULTS.frames}.",
    )
    add("--device", metavar="D", help="Learn on mps, cuda or cpu. The default is the first of these that is available.")
    add("--seed", metavar="S", type=seed, help=f"Seed the networks and the envs. The default is {_DEFAULTS.seed}.")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="Save the run in this folder. The default is the first free folder of runs/ppo, runs/ppo-2 and so on.",
    )
    add("--logger", choices=_LOGGERS, help="Send the metrics to this logger, as well as to metrics.csv.")
    add(
        "--eval-every",
        metavar="N",
        type=whole_number(0),
        help="Evaluate the policy every N frames, and save the best one as best.pt. The default, 0, means never.",
    )
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--resume", action="store_true", help="Continue the run in --out, or else the latest run in runs/.")
    add_exclusive("--overwrite", action="store_true", help="Replace the run in --out, or else the latest run in runs/.")


def _add_learning_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("learning").add_argument
    add(
        "--preset",
        choices=PRESETS,
        help="Choose the defaults of the other options. This help shows those of tutorial, which are from TorchRL's "
        "PPO tutorial. The wide preset suits a GPU: it has many envs, large minibatches and running statistics.",
    )
    add(
        "--batch",
        metavar="N",
        type=whole_number(2, 10**6),
        help=f"Collect N frames before each round of learning. The default is {_DEFAULTS.batch}.",
    )
    add(
        "--minibatch",
        metavar="N",
        type=whole_number(1, 10**6),
        help=f"Use N frames for each step of the optimiser. The default is {_DEFAULTS.minibatch}.",
    )
    add(
        "--epochs",
        metavar="N",
        type=whole_number(1, 1000),
        help=f"Pass over each batch N times. The default is {_DEFAULTS.epochs}.",
    )
    add(
        "--lr",
        metavar="X",
        type=fraction("0.0003 or 3e-4"),
        help=f"Start Adam at this learning rate, which falls to 0 during the run. The default is {_DEFAULTS.lr}.",
    )
    add(
        "--gamma",
        metavar="X",
        type=fraction("0.99", may_be_zero=True),
        help=f"Discount future rewards by this factor for each step. The default is {_DEFAULTS.gamma}.",
    )
    add(
        "--gae-lambda",
        metavar="X",
        type=fraction("0.95", may_be_zero=True),
        help=f"Set the lambda of generalised advantage estimation. The default is {_DEFAULTS.gae_lambda}.",
    )
    add(
        "--clip",
        metavar="X",
        type=fraction("0.2"),
        help=f"Clip PPO's probability ratio to between 1 - X and 1 + X. The default is {_DEFAULTS.clip}.",
    )
    add(
        "--entropy",
        metavar="X",
        type=fraction("0.01", may_be_zero=True),
        help=f"Give the entropy bonus this weight in the loss. The default is {_DEFAULTS.entropy}.",
    )
    add(
        "--hidden",
        metavar="N",
        nargs="+",
        action=Widths,
        help="Give the actor and the critic hidden layers of these widths. The default is 256,256,256.",
    )


def _add_collecting_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("collecting").add_argument
    add(
        "--envs",
        metavar="N",
        type=whole_number(most=MAX_ENVS),
        help=f"Step N envs together. With --workers, each worker has N envs. The default is {_DEFAULTS.envs}.",
    )
    add(
        "--processes",
        metavar="N|auto",
        type=number_or_auto,
        help="Divide the envs among N processes. The default, auto, chooses the number for you.",
    )
    add("--envpool", action=argparse.BooleanOptionalAction, help="Step the envs with EnvPool, which uses every core.")
    add(
        "--workers",
        metavar="N",
        type=whole_number(0, 256),
        help="Collect in N worker processes, each with a copy of the policy. The default, 0, uses no workers.",
    )
    add(
        "--act-on",
        choices=("cpu", "device"),
        default="cpu",
        help="Choose where the policy runs while it collects. The default, cpu, moves it to the CPU for each batch.",
    )
    add(
        "--compile",
        action="store_true",
        help="Compile the policy that collects on the CPU. This delays the start by up to a minute.",
    )
