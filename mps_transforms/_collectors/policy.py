"""Collectors' helpers for a policy: list its output keys, initialise lazy layers, explain errors, act at random."""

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
from .._envs.policy_inputs import missing_inputs_behind_error, offered_keys
from .._transfer.devices import device_fault, device_of
from .._transfer.trees import unknown_key
from .._transforms.casts import SafeDeviceCast
from .acting_env import ActingEnv


class RandomActor(RandomPolicy):
    """The default policy. TorchRL's `RandomPolicy` draws from a copy of the spec, and so misses action masks."""

    def __init__(self, env: ActingEnv) -> None:
        super().__init__(env.full_action_spec)
        self._env = env

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._env.sync_action_spec()  # Update the env's spec with the latest mask and bounds of the envs beneath it.
        return tensordict.update(self._env.full_action_spec.rand())


def output_keys(policy: Any) -> set[NestedKey]:
    """Return the keys that `policy` writes. Ask all submodules: a sequence's `out_keys` miss appended ones."""
    keys: set[NestedKey] = set()
    if isinstance(policy, nn.Module):
        for module in policy.modules():
            if isinstance(module, TensorDictModuleBase):
                keys.update(getattr(module, "out_keys", ()))
    return keys


def materialize(policy: Any, env: EnvBase) -> None:
    """Give lazy layers their weights, by calling `policy` once on its own device. Until then, they can't be copied."""
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, nn.Module) else []
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        to_policy_device = SafeDeviceCast(device_of(policy))  # It also converts float64, which `mps` lacks, to float32.
        sample = to_policy_device(env.fake_tensordict().exclude("next"))
        tensordict_policy = _upstream.as_policy(policy, env)  # Wraps a plain module, as `env.rollout` does.
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC), _in_eval_mode(policy):
            tensordict_policy(sample)


@contextlib.contextmanager
def _in_eval_mode(policy: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in policy.modules()]
    policy.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextlib.contextmanager
def explain_policy_errors(policy: Any, env: EnvBase, is_offloaded: bool = False) -> Iterator[None]:
    """Replace two kinds of error in the block with one that names the cause and the fix.

    The first is a mix of devices while `policy` is *offloaded*, that is, moved to the CPU for a batch. The second is an
    input of `policy` that `env` doesn't give.
    """
    try:
        yield
    except Exception as error:
        if is_offloaded and device_fault(error) == "device":  # The message says that a tensor is on the wrong device.
            raise RuntimeError(
                "The policy acts on the CPU, but its code or the env's still uses it on the device, for example "
                "through a closure or a global. Pass act_on='device', or keep those tensors in a module. "
                f"The error was: {error}"
            ) from error
        missing_keys = missing_inputs_behind_error(policy, env, error)
        if missing_keys:
            problem = unknown_key("The policy", missing_keys[0], offered_keys(env))
            raise ValueError(
                f"{problem} Change its in_keys, or add the transform that makes the key; a recurrent policy needs "
                f"InitTracker(). The error was: {error}"
            ) from error
        raise
