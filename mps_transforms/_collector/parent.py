"""The parent's side of workers, on processes or on Ray: what they are sent, and what they would miss."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl import envs

from .._builder.state import portable
from .acting_env import ActingEnv, split_at_cast
from .mirror import Mirror
from .worker import Recipe, Update, dumps, pickled_env, statistics_of, weights_of


class Parent:
    """The policy and the env that workers follow."""

    def __init__(self, env: ActingEnv, mirror: Mirror, functions: Sequence[Callable[[], Any] | None]) -> None:
        self.env, self.mirror, self._functions = env, mirror, functions
        self._transforms = split_at_cast(env.owner)[0]
        self._statistics = copy.deepcopy(statistics_of(self._transforms))
        self._revision = 0
        self.version = 0  # As in TorchRL, the count of calls to `update_policy_weights_`.
        self._settings = self._unfollowed()
        for transform in self._transforms:
            if isinstance(transform, envs.VecNormV2 | envs.VecNorm) and not transform.frozen:
                warnings.warn(
                    f"{type(transform).__name__} keeps updating in each worker, and nothing flows back, so the "
                    "parent's statistics will differ. Freeze it, or use normalize=True.",
                    stacklevel=3,
                )

    def recipes(self, folder: Path | None = None) -> list[Recipe]:
        """One for each worker, each with a seed of its own that `torch.manual_seed` decides."""
        policy = dumps(self.mirror.actor, "policy")
        pickled = {function: pickled_env(self.env.owner, function) for function in set(self._functions)}
        seeds = torch.randint(2**31, [len(self._functions)]).tolist()
        return [
            Recipe(pickled[function], policy, self._statistics, seed, folder)
            for function, seed in zip(self._functions, seeds, strict=True)
        ]

    def update(self) -> Update:
        """What a worker's `follow` takes. It warns of changes that aren't in there."""
        self.mirror.pull()
        settings, self._settings = self._settings, self._unfollowed()
        missed = [name for name, value in self._settings.items() if settings.get(name, value) != value]
        if settings["transforms"] == self._settings["transforms"]:
            statistics = statistics_of(split_at_cast(self.env.owner)[0])
            if _plain(statistics) != _plain(self._statistics) and len(statistics) == len(self._statistics):
                self._statistics, self._revision = copy.deepcopy(statistics), self._revision + 1
        if missed:
            warnings.warn(
                f"Workers follow parameters and buffers only, so they miss the change to {', '.join(missed[:4])}. "
                "Keep the value in a buffer, or make a new collector.",
                stacklevel=2,
            )
        return Update(weights_of(self.mirror.actor), self.version, self._statistics, self._revision)

    def load_weights(self, weights: Any) -> None:
        """Put `weights`, as `update_policy_weights_` takes them, into the policy."""
        if weights is None or weights is self.mirror.policy:
            return
        self.mirror.pull()
        if isinstance(weights, nn.Module):
            weights = TensorDict.from_module(weights)
        if isinstance(weights, TensorDictBase):
            TensorDict.from_module(self.mirror.actor).data.update_(weights.data)
        else:
            self.mirror.actor.load_state_dict(weights)
        self.mirror.push()

    def state_dict(self, frames: int, batches: int) -> dict[str, Any]:
        """The state in the form of a single-process collector's, so that either loads the other's."""
        state = {"env_state_dict": self.env.state_dict(), "frames": int(frames), "iter": batches - 1}
        if isinstance(self.mirror.policy, nn.Module):
            state["policy_state_dict"] = self.mirror.policy.state_dict()
        return portable(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the weights and the statistics of `state`."""
        self.env.load_state_dict(state["env_state_dict"])
        self.load_weights(state.get("policy_state_dict"))

    def _unfollowed(self) -> dict[str, Any]:
        """The policy's plain attributes, tensor attributes and modes, and the env's list of transforms."""
        actor = self.mirror.actor
        settings: dict[str, Any] = {"transforms": [type(t) for t in split_at_cast(self.env.owner)[0]]}
        for prefix, module in (
            actor.named_modules(prefix="policy") if isinstance(actor, nn.Module) else [("policy", actor)]
        ):
            for name, value in getattr(module, "__dict__", {}).items():
                if not name.startswith("_") or isinstance(value, float):
                    settings[f"{prefix}.{name}"] = _plain(value)
        return settings


def _plain(value: Any) -> Any:
    """`value` in a form that compares by content. Objects that aren't data compare as equal."""
    if isinstance(value, Tensor):
        dense = value.detach().flatten().clone(memory_format=torch.contiguous_format)
        return cloudpickle.dumps(dense.view(torch.uint8).numpy())
    if isinstance(value, dict | TensorDictBase):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return repr(value) if isinstance(value, bool | int | float | str | None) else type(value)
