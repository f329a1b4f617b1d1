"""Compares the keys that a policy reads with the keys that an env provides.

`make_collector` uses the result to upload only the policy's inputs to the GPU at each step. Collectors and `diagnose`
use it to name a missing key when a policy fails. A *path* is a nested key as a tuple, such as `("observation",)`.
"""

from __future__ import annotations

import traceback
from typing import Any

from tensordict import NestedKey
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from .._transfer.paths import is_under, path_of
from .._transfer.trees import spec_keys

_NOT_FROM_THE_ENV = ("_", "collector")  # tensordict's name for an ignored key, and the group that a collector writes.


def offered_keys(env: EnvBase) -> list[NestedKey]:
    """Return the keys of the leaves that a policy can find in the data of `env`."""
    return spec_keys(env.observation_spec, env.full_done_spec, env.full_state_spec, env.full_action_spec)


def input_keys(policy: Any, env: EnvBase) -> list[NestedKey] | None:
    """Return the keys of `env` that `policy` reads, or `None` if the policy declares no `in_keys`."""
    if not hasattr(policy, "in_keys"):
        return None
    offered = offered_keys(env)
    # TorchRL's exploration modules read "is_init" without declaring it.
    keys = [key for key in offered if path_of(key)[-1] == "is_init"]
    for key in policy.in_keys:
        if any(is_under(leaf, key) for leaf in offered):  # `key` may name a leaf, or a whole group of leaves.
            keys.append(key)
    return keys


def missing_inputs(policy: Any, inputs: list[NestedKey] | None) -> list[NestedKey]:
    """Return the `in_keys` of `policy` that nothing supplies. `inputs` is the result of `input_keys`."""
    supplied = [*(inputs or ()), *getattr(policy, "out_keys", ())]
    wanted = getattr(policy, "in_keys", ())
    return [key for key in wanted if key not in supplied and path_of(key)[0] not in _NOT_FROM_THE_ENV]


def missing_inputs_behind_error(policy: Any, env: EnvBase, error: Exception) -> list[NestedKey]:
    """Return the missing inputs that can explain `error`, which `policy` has raised.

    A missing input may be optional, as a recurrent state is. So only the `in_keys` of the module that failed count.
    That module is the innermost `self` in the error's traceback that is a tensordict module or the policy.
    """
    failed_module = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, TensorDictModuleBase) or owner is policy:
            failed_module = owner
    keys_read = getattr(failed_module, "in_keys", ())
    return [key for key in missing_inputs(policy, input_keys(policy, env)) if key in keys_read]
