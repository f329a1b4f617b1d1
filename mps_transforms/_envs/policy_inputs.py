"""Which of an env's keys a policy reads, and which it asks for in vain."""

from __future__ import annotations

import traceback
from typing import Any

from tensordict import NestedKey
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from .._transfer.paths import is_under, path_of
from .._transfer.trees import spec_keys


def offered_keys(env: EnvBase) -> list[NestedKey]:
    """The leaves that a policy can find in the data of `env`."""
    return spec_keys(env.observation_spec, env.full_done_spec, env.full_state_spec, env.full_action_spec)


def input_keys(policy: Any, env: EnvBase) -> list[NestedKey] | None:
    """The keys of `env` that `policy` reads, or `None` if it doesn't say."""
    if not hasattr(policy, "in_keys"):
        return None
    offered = offered_keys(env)
    unsaid = [key for key in offered if path_of(key)[-1] == "is_init"]  # Exploration modules read it.
    return unsaid + [key for key in policy.in_keys if any(is_under(leaf, key) for leaf in offered)]


def missing_inputs(policy: Any, inputs: list[NestedKey] | None) -> list[NestedKey]:
    """The `in_keys` of `policy` that are not among `inputs`, and come neither from itself nor from a collector."""
    supplied = [*(inputs or ()), *getattr(policy, "out_keys", ())]
    wanted = getattr(policy, "in_keys", ())
    return [key for key in wanted if key not in supplied and path_of(key)[0] not in ("_", "collector")]


def missed_inputs(policy: Any, env: EnvBase, error: Exception) -> list[NestedKey]:
    """Those of its missing inputs that the part of `policy` reads in which `error` arose. Others may be optional."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    parts = [each for each in owners if isinstance(each, TensorDictModuleBase) or each is policy]
    read = getattr(parts[-1], "in_keys", ()) if parts else ()
    return [key for key in missing_inputs(policy, input_keys(policy, env)) if key in read]
