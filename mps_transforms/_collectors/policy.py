"""What is checked and done once for a policy before it collects."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase, set_exploration_type
from torchrl.envs.utils import ExplorationType
from torchrl.modules import RandomPolicy

from .. import _upstream
from .._envs.policy_inputs import missed_inputs, offered_keys
from .._transfer.devices import device_fault, device_of
from .._transfer.trees import unknown_key
from .._transforms.casts import SafeDeviceCast
from .acting_env import ActingEnv


class RandomActor(RandomPolicy):
    """The policy where none is given. TorchRL's draws from a copy of the spec, and so misses masks of legal actions."""

    def __init__(self, env: ActingEnv) -> None:
        super().__init__(env.full_action_spec)
        self._env = env

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._env.follow_action_spec()
        return tensordict.update(self._env.full_action_spec.rand())


def output_keys(policy: Any) -> set[NestedKey]:
    """The keys that `policy` and its parts write. A sequence doesn't list those of a module that is appended to it."""
    parts = policy.modules() if isinstance(policy, nn.Module) else ()
    return {key for part in parts if isinstance(part, TensorDictModuleBase) for key in getattr(part, "out_keys", ())}


def materialize(policy: Any, env: EnvBase) -> None:
    """Give lazy layers their weights, on their own device. They can't be sent to a worker before that."""
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, nn.Module) else []
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        sample = SafeDeviceCast(device_of(policy))(env.fake_tensordict().exclude("next"))
        wrapped = _upstream.as_policy(policy, env)
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC), _in_eval_mode(policy):
            wrapped(sample)


@contextlib.contextmanager
def explaining(policy: Any, env: EnvBase, is_offloaded: bool = False) -> Iterator[None]:
    """Name the cause where `policy` fails for a key that `env` lacks, or reaches the device while it `is_offloaded`."""
    try:
        yield
    except Exception as error:
        if is_offloaded and device_fault(error) == "device":
            raise RuntimeError(
                "The policy acts on the CPU, but its code or the env's still uses it on the device, for example "
                "through a closure or a global. Pass act_on='device', or keep those tensors in a module. "
                f"The error was: {error}"
            ) from error
        if keys := missed_inputs(policy, env, error):
            raise ValueError(
                f"{unknown_key('The policy', keys[0], offered_keys(env))} Change its in_keys, or add the transform "
                f"that makes the key; a recurrent policy needs InitTracker(). The error was: {error}"
            ) from error
        raise


@contextlib.contextmanager
def _in_eval_mode(policy: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in policy.modules()]
    policy.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
