"""`BatchEnv`: the TorchRL env that `mps_ready(..., num_envs=n)` puts around a `SimulatorBatch`.

A *simulator* is one Gymnasium env, and a `SimulatorBatch` is this package's Gymnasium vector env of several. That
vector env never resets a simulator by itself, and once it is closed, its next use makes the simulators again.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torchrl.envs import GymWrapper


class BatchEnv(GymWrapper):
    """Gives the specs and the data that a `SerialEnv` of the same simulators would give.

    TorchRL converts some spaces differently for a vector env than for a single env. So this class takes its specs from
    `single`, the TorchRL env of one simulator, and has `single` convert each simulator's actions and observations.
    `single` is never stepped. This package's collectors may bypass this class and step the vector env directly.
    """

    def __init__(self, batch: Any, single: GymWrapper, **kwargs: Any) -> None:
        self.__dict__["_single"] = single  # Not by `setattr`, which would make it a submodule.
        super().__init__(batch, **kwargs)

    def _make_specs(self, env: Any, batch_size: Any = None) -> None:
        for name in ("full_done_spec", "full_action_spec", "full_reward_spec", "full_observation_spec"):
            setattr(self, name, getattr(self._single, name).expand(env.num_envs).clone())

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the first simulator with `seed`, and each later one with the next seed in TorchRL's sequence."""
        seeds = []
        for _ in range(self.numel()):
            seeds.append(seed)
            seed = super().set_seed(seed, static_seed)  # This only computes the next seed: see `_set_seed`.
        self.reset(seed=seeds)
        return seed

    def _set_seed(self, seed: int | None) -> None:
        """Do nothing, since `set_seed` passes all the seeds on at once."""

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is not None:
            kwargs["options"] = {**(kwargs.get("options") or {}), "reset_mask": mask.reshape(-1).numpy()}
        observations, info = self._env.reset(**kwargs)
        self.is_closed = False  # If the batch was closed, the reset has made its simulators again.
        return self._to_tensordict(observations, info)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [self._read_action(sub_env_data) for sub_env_data in tensordict.select(*self.action_keys).unbind(0)]
        mask = tensordict.get("_step", None)  # A rollout with `break_when_all_done` steps only some simulators.
        if mask is not None:
            should_step = mask.reshape(-1)  # The vector env doesn't step a simulator whose action is `None`.
            actions = [action if should_step[index] else None for index, action in enumerate(actions)]
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        outcome = self._to_tensordict(observations, info)
        outcome["reward"] = torch.tensor(rewards, dtype=self.reward_spec.dtype).reshape(self.reward_spec.shape)
        outcome["terminated"] = torch.tensor(terminated).unsqueeze(-1)
        outcome["truncated"] = torch.tensor(truncated).unsqueeze(-1)
        outcome["done"] = outcome["terminated"] | outcome["truncated"]
        return outcome

    def _read_action(self, sub_env_data: TensorDictBase) -> Any:
        """Convert one simulator's action from tensors to what Gymnasium takes."""
        has_one_key = len(self.action_keys) == 1
        return self._single.read_action(sub_env_data[self.action_key] if has_one_key else sub_env_data.to_dict())

    def _to_tensordict(self, observations: Any, info: dict[str, Any]) -> TensorDictBase:
        """Convert the vector env's observations and `info` to a tensordict with a row for each simulator."""
        from .block import row  # It imports Gymnasium, which importing this module must not.

        space = self._env.single_observation_space
        rows = [self._single.read_obs(row(space, observations, index)) for index in range(self.numel())]
        data = LazyStackedTensorDict.maybe_dense_stack([TensorDict(entries) for entries in rows])
        for reader in self.info_dict_reader:  # At most the reader of `mps_ready(info=...)`, as others are refused.
            reader(info, data)
        return data

    def set_info_dict_reader(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_info_reader()


def refuse_info_reader() -> NoReturn:
    """Refuse a user's info reader. A batch passes on only the entries of `info` that were named in advance."""
    raise ValueError(
        "An info reader can't see the info of a batch's simulators. Name the entries instead, "
        "as in mps_ready(..., info=['is_success'])."
    )
