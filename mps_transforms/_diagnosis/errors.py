"""Explain an error that has stopped a program, by adding the likely cause and a repair to the exception as a note.

`mps-transforms run` and `install()`, in a script or a notebook, call `add_note` before the traceback is printed. It
knows the usual errors on `mps`, and the names that TorchRL has removed. Any other error is left alone.
"""

from __future__ import annotations

import re
import sys
import traceback
from typing import NamedTuple

from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from .._own_code import is_program_file
from .._transfer.devices import device_fault
from .kernels import REFUSALS, REPAIR_WITHOUT_KERNEL
from .policy_checks import blame_tensors
from .report import Finding


class _Explanation(NamedTuple):
    cause: str
    repair: str


_HEADING = "mps-transforms found the likely cause:"

# The keys are the results of `device_fault`, which classifies an error by its message.
_DEVICE_FAULTS = {
    "float64": _Explanation(
        "This line puts float64 on mps, which has none. NumPy arrays are float64 by default.",
        "x = x.float()  # On the CPU, before the move. For a tensordict: SafeDeviceCast('mps')(data).",
    ),
    "no-kernel": _Explanation("This line runs an operator for which PyTorch has no MPS kernel.", REPAIR_WITHOUT_KERNEL),
    "device": _Explanation(
        "This line mixes tensors on mps with tensors or arrays on the CPU.",
        "x = x.to(y.device)  # Or x.cpu(), for NumPy. The state of an env's transforms is on the CPU.",
    ),
    "cuda": _Explanation(
        "This line calls CUDA, which a Mac doesn't have.",
        "device = torch.device('mps')  # And torch.accelerator for torch.cuda. Or try mps-transforms run --device mps.",
    ),
}

# Each name that TorchRL has removed or moved, and its replacement, relative to the package `torchrl`.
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
_FAILED_IMPORT = re.compile(r"cannot import name '(\w+)' from 'torchrl\b")
_MISSING_ATTRIBUTE = re.compile(r"module 'torchrl\b[\w.]*' has no attribute '(\w+)'")


def add_note(error: BaseException) -> str | None:
    """Add the likely cause to `error` and return the note. Return `None` if the error is unknown, or has its note."""
    has_note = any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ()))
    if has_note or not isinstance(error, Exception):
        return None
    general_finding = _recognise(error)
    if general_finding is None:
        return None
    findings = _findings_in_policy(error) or [general_finding]  # A named tensor helps more than a general cause.
    note = "\n".join([_HEADING, *map(str, findings)])
    error.add_note(note)
    return note


def _recognise(error: Exception) -> Finding | None:
    """Make a finding from the message of `error`, or return `None` if the message is not a known one."""
    for refusal in REFUSALS.values():  # Calls that the CPU runs, and on which an MPS kernel raises.
        if refusal.message in str(error):
            return Finding("refused", _users_line(error), refusal.cause, refusal.repair)
    explanation = _explain_removed_name(error)
    if explanation is not None:
        return Finding("renamed", _users_line(error), explanation.cause, explanation.repair)
    kind = device_fault(error)
    if kind is None:
        return None
    explanation = _DEVICE_FAULTS[kind]
    return Finding(kind, _users_line(error), explanation.cause, explanation.repair)


def _explain_removed_name(error: Exception) -> _Explanation | None:
    """Name the replacement, if `error` comes from using a name that TorchRL has removed."""
    if not isinstance(error, ImportError | AttributeError):
        return None
    match = _FAILED_IMPORT.match(str(error)) or _MISSING_ATTRIBUTE.match(str(error))
    old_name = match.group(1) if match else None
    if old_name not in NEW_NAMES:
        return None
    module, _, name = f"torchrl.{NEW_NAMES[old_name]}".rpartition(".")
    cause = f"TorchRL no longer has {old_name} there. Its place is taken by {module}.{name}."
    return _Explanation(cause, f"from {module} import {name}")


def _findings_in_policy(error: Exception) -> list[Finding]:
    """Find the tensors that are float64, or not on `mps`, in the network that raised `error`."""
    try:
        policy = _running_policy(error)
        suspects = [] if policy is None else blame_tensors(policy, error)
    except Exception:  # A failure of this search must not hide the program's own error.
        return []
    findings = []
    for suspect in suspects:
        # Findings call the network `policy`, which the program may not. A global that it uses has another name, and
        # is left out.
        if suspect.where.startswith("policy."):
            where = f"{suspect.where}, where policy is the {type(policy).__name__}"
            findings.append(Finding(suspect.kind, where, suspect.cause, suspect.repair))
    return findings


def _running_policy(error: Exception) -> TensorDictModuleBase | None:
    """Find the outermost tensordict module, other than a loss, that has a method in the traceback of `error`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        instance = frame.f_locals.get("self")
        if isinstance(instance, TensorDictModuleBase) and not isinstance(instance, LossModule):
            return instance
    return None


def _users_line(error: Exception) -> str:
    """Give `file:line` for the innermost frame of the user's own code, or else for the innermost frame of all."""
    innermost = innermost_of_user = None
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        innermost = file, line_number
        if is_program_file(frame.f_globals.get("__name__", ""), file):
            innermost_of_user = innermost
    location = innermost_of_user or innermost
    if location is None:  # The error was never raised, so it has no traceback.
        return "the program"
    file, line_number = location
    return f"{_notebook_cell(file) or file}:{line_number}"


def _notebook_cell(file: str) -> str | None:
    """Give a name such as `In[3]` if `file` is the made-up file name of a cell in IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    label_and_name = shell.compile.format_code_name(file)  # Such as ("Cell", "In[3]"), and `None` for a real file.
    if not label_and_name:
        return None
    _, name = label_and_name
    return name
