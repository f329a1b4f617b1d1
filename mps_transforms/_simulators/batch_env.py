"""`BatchEnv`: the TorchRL env around a `SimulatorBatch`."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torchrl.envs import GymWrapper


class BatchEnv(GymWrapper):
    """Gives the specs and the data that a `SerialEnv` of the same simulators would give.

    TorchRL reads some spaces of a vector env otherwise than those of a single env. So this class takes its specs from
    `single`, the TorchRL env of one simulator, and has `single` convert each simulator's actions and observations.
    `single` is never stepped. A collector's own fast loop, the lean path, steps the vector env without this class.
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
            seed = super().set_seed(seed, static_seed)
        self.reset(seed=seeds)
        return seed

    def _set_seed(self, seed: int | None) -> None:
        """Do nothing, since `set_seed` passes all the seeds on at once."""

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is not None:
            kwargs["options"] = {**(kwargs.get("options") or {}), "reset_mask": mask.reshape(-1).numpy()}
        observations, info = self._env.reset(**kwargs)
        self.is_closed = False  # A closed batch has made its simulators again.
        return self._read(observations, info)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [self._action_of(member) for member in tensordict.select(*self.action_keys).unbind(0)]
        mask = tensordict.get("_step", None)  # A rollout with `break_when_all_done` steps only some simulators.
        if mask is not None:
            actions = [action if steps else None for action, steps in zip(actions, mask.reshape(-1), strict=True)]
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        outcome = self._read(observations, info)
        outcome["reward"] = torch.tensor(rewards, dtype=self.reward_spec.dtype).reshape(self.reward_spec.shape)
        outcome["terminated"] = torch.tensor(terminated).unsqueeze(-1)
        outcome["truncated"] = torch.tensor(truncated).unsqueeze(-1)
        outcome["done"] = outcome["terminated"] | outcome["truncated"]
        return outcome

    def _action_of(self, member: TensorDictBase) -> Any:
        has_one_key = len(self.action_keys) == 1
        return self._single.read_action(member[self.action_key] if has_one_key else member.to_dict())

    def _read(self, observations: Any, info: dict[str, Any]) -> TensorDictBase:
        from .block import row  # It imports Gymnasium, which importing this module must not.

        space = self._env.single_observation_space
        members = [self._single.read_obs(row(space, observations, index)) for index in range(self.numel())]
        data = LazyStackedTensorDict.maybe_dense_stack([TensorDict(member) for member in members])
        for reader in self.info_dict_reader:  # Only the reader that `info=` adds can be there.
            reader(info, data)
        return data

    def set_info_dict_reader(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_info_reader()


def refuse_info_reader() -> NoReturn:
    raise ValueError(
        "An info reader can't see the info of a batch's simulators. Name the entries instead, "
        "as in mps_ready(..., info=['is_success'])."
    )
