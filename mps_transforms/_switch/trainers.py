"""Hooks that give a `Trainer`'s loss module its data. TorchRL leaves that on the storage's device (pytorch/rl#4366)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torchrl.trainers import Trainer

from .._diagnosis.reasons import Reason
from .._hook import Hook
from .._transfer.devices import device_of, is_mps
from .._transfer.pytrees import sent, tensors_in
from .log import log


def hooks() -> Iterator[Hook]:
    yield Hook(Trainer, "optim_steps", _optimise)
    yield Hook(Trainer, "_process_optim_batch_hook", _sample)
    yield Hook(Trainer, "_pre_steps_log_hook", _log)


def _optimise(stock: Callable[..., Any], trainer: Trainer, batch: Any, **kwargs: Any) -> Any:
    return stock(trainer, _for_the_loss(trainer, batch), **kwargs)


def _sample(stock: Callable[..., Any], trainer: Trainer, batch: Any) -> Any:
    return _for_the_loss(trainer, stock(trainer, batch))


def _log(stock: Callable[..., Any], trainer: Trainer, batch: Any) -> Any:
    """The metrics combine the env's entries with the trajectory ids, which a collector leaves on the CPU."""
    return stock(trainer, _for_the_loss(trainer, batch) if any(each.is_mps for each in tensors_in(batch)) else batch)


def _for_the_loss(trainer: Trainer, data: Any) -> Any:
    device = device_of(trainer.loss_module)
    if device is None or not is_mps(device) or all(tensor.is_mps for tensor in tensors_in(data)):
        return data
    log.note("trainer", trainer, Reason.LOSS)
    return sent(data, device)
