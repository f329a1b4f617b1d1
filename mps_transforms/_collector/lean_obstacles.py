"""What a collector's own arguments have to say about the lean path."""

from __future__ import annotations

from typing import Any

import torch

from .._lean.plan import Plan
from .._lean.values import Unsupported
from .._transfer.devices import CPU

_NEED_TORCHRLS_LOOP = ("compile_policy", "cudagraph_policy", "compact_obs", "interruptor", "preemptive_threshold")


def obstacle(options: dict[str, Any], lean: bool | None, acts_on: torch.device) -> Unsupported | None:
    """The argument that keeps a collector off the lean path, if one does."""
    if lean is False:
        return Unsupported("of lean=False")
    if acts_on != CPU:
        return Unsupported("the actor is on the device")
    if options.get("replay_buffer") is not None and not options.get("extend_buffer", True):
        return Unsupported("of extend_buffer=False")
    return next((Unsupported(f"of {name}=") for name in _NEED_TORCHRLS_LOOP if options.get(name)), None)


def insisting(found: Plan | Unsupported, lean: bool | None) -> Plan | Unsupported:
    """`found`, unless it is a reason against the path that `lean=True` insists on."""
    if lean and isinstance(found, Unsupported):
        raise ValueError(f"lean=True can't be kept, because {found}. Leave lean out, and TorchRL's loop runs.")
    return found
