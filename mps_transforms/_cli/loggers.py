"""Sends a run's metrics to one of TorchRL's loggers."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._ppo.settings import Settings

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
