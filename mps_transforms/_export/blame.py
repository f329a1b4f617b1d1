"""Naming the part for which an export is refused, with the cause and the repair. This runs after a check has failed."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, NoReturn

import numpy as np
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from .. import _upstream
from .._objects.shipping import dumps
from .._transfer.paths import is_under
from .._transfer.users_code import is_users
from .check import Difference, differing_keys, replay
from .front import Front, name_of, refuse
from .playback import record
from .step import Step

# Finding the state that the user's modules keep in their own attributes, which no exported program can carry.


_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_parent", "_container"}  # The last two lead to a transform's env.

_MANY_STEPS = 10**7


class Attribute(NamedTuple):
    module: nn.Module
    name: str


class OwnState:
    """The attributes and buffers of the user's modules within `root`, as they are when this object is made."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._before = self._read()

    def changed(self) -> list[Attribute]:
        """The attributes that are new, or have another value than at first."""
        return [attribute for attribute, value in self._read().items() if self._before.get(attribute) != value]

    def _read(self) -> dict[Attribute, bytes]:
        found = {}
        for module in self._root.modules():
            if not is_users(type(module)):
                continue
            values = vars(module) | dict(module.named_buffers(recurse=False))
            for name in values.keys() - _MODULE_ATTRIBUTES:
                with contextlib.suppress(ValueError, TypeError):  # A lock or an open file has no value to compare.
                    found[Attribute(module, name)] = dumps(values[name], name, by_value=True)
        return found


def skip_ahead(attribute: Attribute) -> None:
    """If `attribute` is numeric, add a large number to it, as if it were a counter after many more steps."""
    value = getattr(attribute.module, attribute.name)
    if isinstance(value, int | float | np.number | np.ndarray | Tensor) and not isinstance(value, bool):
        setattr(attribute.module, attribute.name, value + _MANY_STEPS)


_DECLARE_IT = (
    "For past observations, use CatFrames. For any other memory, add a TensorDictPrimer for its key, and let the "
    "policy write the next value under ('next', key), as an LSTMModule does"
)
_GIVES_OTHER_RESULTS = (
    "it gives other results in the program than in the env. It may have a memory, draw random numbers, mix the frames "
    "of a batch, or treat an episode's first observation differently, as a transform without a _reset does"
)
_MAKE_IT_PURE = "Make its result depend only on its inputs, and index those from the end, as in x[..., 0]"


def blame(front: Front, step: Step, problem: Difference | Exception, changed: list[Attribute]) -> NoReturn:
    """Refuse the export of `step`, which has raised an error or has differed from the recording.

    `changed` are the attributes of the user's modules that have changed while `step` ran.
    """
    wrong = _first_wrong_transform(front, step, problem)
    if wrong is not None:
        suspects = [wrong]
    elif problem is Difference.ACTIONS:
        suspects = [index for index, each in enumerate(front.transforms) if _upstream.acts_on_actions(each)]
    else:
        suspects = []
    parts = [step.transforms[index] for index in suspects] or [step.policy]
    for attribute in changed:
        if any(isinstance(part, nn.Module) and attribute.module in part.modules() for part in parts):
            refuse_own_memory(attribute)

    name = " or ".join(name_of(front.transforms[index]) for index in suspects) or name_of_policy(step.policy)
    if wrong is not None and wrong in step.left_out:
        cause = "it needs more than one observation, such as a reward or a memory of earlier steps"
        refuse(name, f"{cause}. On one observation it raises {step.left_out[wrong]!r:.200}", _DECLARE_IT)
    if isinstance(problem, Exception) and not suspects:
        repair = "Let it read only observations, and work on a batch of any size: index from the end, as in x[..., 0]"
        refuse(name, f"on a batch of observations it raises {problem!r:.300}", repair)
    refuse(name, _GIVES_OTHER_RESULTS, _MAKE_IT_PURE)


def refuse_own_memory(attribute: Attribute) -> NoReturn:
    cause = f"it has a memory of its own, in its attribute {attribute.name!r}, and the action depends on that"
    refuse(type(attribute.module).__name__, cause, _DECLARE_IT)


def name_of_policy(policy: Any) -> str:
    inner = policy.module if type(policy) is TensorDictModule else policy
    return f"The policy ({getattr(inner, '__name__', type(inner).__name__)})"


def _first_wrong_transform(front: Front, step: Step, problem: Difference | Exception) -> int | None:
    """The index of the first transform after which a program has other data than the env, or lacks a key."""
    read_keys = [
        *getattr(step.policy, "in_keys", ()),
        *(key for each in front.transforms for key in each.in_keys or ()),
    ]
    not_observations = {*front.actions.keys(True), *front.dones.keys(True)}
    for index in range(len(front.transforms)):
        shorter, recording = record(front.with_first(index + 1), policy=None)
        for time, data in replay(recording, Step(shorter, policy=None).observe):
            right = recording.policy_data[:, time]
            keys = list(right.keys(True, True))
            lacking = [key for key in keys if key not in data and key not in not_observations]
            is_read = (any(is_under(key, each) for each in read_keys) or repr(key) in str(problem) for key in lacking)
            if differing_keys(data, right, keys) or any(is_read):
                return index
    return None
