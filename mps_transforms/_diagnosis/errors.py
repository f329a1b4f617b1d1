"""The cause of an error that a program has met on `mps`, and the repair, as a note on that error."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator

import torch
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from .._own_code import is_program_file
from .._transfer.devices import device_fault
from .kernels import REFUSALS, REPAIR_WITHOUT_KERNEL
from .policy_checks import check_policy
from .report import Finding

# The names that TorchRL has removed, and what it has in their place.


NEW_NAMES = {
    "SyncDataCollector": "collectors.Collector",
    "aSyncDataCollector": "collectors.AsyncCollector",
    "MultiSyncDataCollector": "collectors.MultiSyncCollector",
    "MultiaSyncDataCollector": "collectors.MultiAsyncCollector",
    "DataCollectorBase": "collectors.BaseCollector",
    "DistributedDataCollector": "collectors.distributed.DistributedCollector",
    "DistributedSyncDataCollector": "collectors.distributed.DistributedSyncCollector",
    "RPCDataCollector": "collectors.distributed.RPCCollector",
    "BinaryDiscreteTensorSpec": "data.Binary",
    "BoundedTensorSpec": "data.Bounded",
    "CompositeSpec": "data.Composite",
    "DiscreteTensorSpec": "data.Categorical",
    "LazyStackedCompositeSpec": "data.StackedComposite",
    "LazyStackedTensorSpec": "data.Stacked",
    "MultiDiscreteTensorSpec": "data.MultiCategorical",
    "MultiOneHotDiscreteTensorSpec": "data.MultiOneHot",
    "NonTensorSpec": "data.NonTensor",
    "OneHotDiscreteTensorSpec": "data.OneHot",
    "UnboundedContinuousTensorSpec": "data.UnboundedContinuous",
    "UnboundedDiscreteTensorSpec": "data.UnboundedDiscrete",
    "exploration_mode": "envs.exploration_type",
    "set_exploration_mode": "envs.set_exploration_type",
    "RandomPolicy": "modules.RandomPolicy",
    "LSTMNet": "modules.LSTMModule",
    "LogReward": "trainers.LogScalar",
    "Recorder": "trainers.LogValidationReward",
}
_MISSING = re.compile(r"cannot import name '(\w+)' from 'torchrl\b|module 'torchrl\b[\w.]*' has no attribute '(\w+)'")


def new_name(error: Exception) -> tuple[str, str] | None:
    """The cause and the repair, if `error` is about a name that TorchRL has removed."""
    found = _MISSING.match(str(error)) if isinstance(error, ImportError | AttributeError) else None
    if found is None or (old := found[1] or found[2]) not in NEW_NAMES:
        return None
    module, _, name = f"torchrl.{NEW_NAMES[old]}".rpartition(".")
    return f"TorchRL no longer has {old} there. Its place is taken by {module}.{name}.", f"from {module} import {name}"


_HEADING = "mps-transforms found the likely cause:"
_KNOWN = {  # For each kind of fault, the cause and the repair.
    "float64": (
        "This line puts float64 on mps, which has none. NumPy arrays are float64 by default.",
        "x = x.float()  # On the CPU, before the move. For a tensordict: SafeDeviceCast('mps')(data).",
    ),
    "no-kernel": ("This line runs an operator for which PyTorch has no MPS kernel.", REPAIR_WITHOUT_KERNEL),
    "device": (
        "This line mixes tensors on mps with tensors or arrays on the CPU.",
        "x = x.to(y.device)  # Or x.cpu(), for NumPy. The state of an env's transforms is on the CPU.",
    ),
    "cuda": (
        "This line calls CUDA, which a Mac doesn't have.",
        "device = torch.device('mps')  # And torch.accelerator for torch.cuda. Or try mps-transforms run --device mps.",
    ),
}


def add_note(error: BaseException) -> str | None:
    """Add to `error` what is known of its cause, once, and return that."""
    if any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ())):
        return None
    if not isinstance(error, Exception):
        return None
    if refusal := next((each for each in REFUSALS.values() if each.error in str(error)), None):
        kind, cause, repair = "refused", refusal.cause, refusal.repair
    elif renamed := new_name(error):
        kind, (cause, repair) = "renamed", renamed
    elif kind := device_fault(error) or "":
        cause, repair = _KNOWN[kind]
    else:
        return None
    findings = list(_in_the_policy(error)) or [Finding(kind, _users_line(error), cause, repair)]
    error.add_note(note := "\n".join([_HEADING, *map(str, findings)]))
    return note


def _in_the_policy(error: Exception) -> Iterator[Finding]:
    """What `diagnose` finds in the outermost network that was at work."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    policy = next((o for o in owners if isinstance(o, TensorDictModuleBase) and not isinstance(o, LossModule)), None)
    with contextlib.suppress(Exception):  # Nothing may hide the program's own error.
        for found in check_policy(policy, None, None, torch.device("mps"), False, error) if policy is not None else ():
            if found.where.startswith("policy."):
                where = f"{found.where}, where policy is the {type(policy).__name__}"
                yield Finding(found.kind, where, found.cause, found.repair)


def _users_line(error: Exception) -> str:
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [
        each for each in frames if is_program_file(each[0].f_globals.get("__name__", ""), each[0].f_code.co_filename)
    ]
    places = (f"{_file_or_cell(frame.f_code.co_filename)}:{line}" for frame, line in reversed(own or frames))
    return next(places, "the program")


def _file_or_cell(file: str) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell is not None else None
    return cell[1] if cell else file
