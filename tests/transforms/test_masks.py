"""Random actions stay legal where the simulator, or an `ActionMask`, masks the action spec."""

import pytest
import torch
from device import DEVICE, traffic
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Binary, Categorical, Composite, OneHot, Unbounded

from mps_transforms import SafeDeviceCast, make_collector, mps_ready


class Turns(envs.EnvBase):
    """One action of four is legal, another at each step. As PettingZoo does, it writes the mask into its own spec."""

    def __init__(self, kind=Categorical, writes=True):
        super().__init__()
        self.observation_spec = Composite(
            observation=Unbounded(1, dtype=torch.float64), action_mask=Binary(4, dtype=torch.bool)
        )
        self.reward_spec = Unbounded(1)
        self.action_spec, self.writes, self.turn = kind(4), writes, 0

    def _reset(self, tensordict):
        self.turn = (self.turn + 1) % 4
        mask = torch.arange(4) == self.turn
        if self.writes:
            self.action_spec.update_mask(mask)
        return TensorDict(observation=torch.rand(1, dtype=torch.float64), action_mask=mask)

    def _step(self, tensordict):
        action = tensordict["action"]
        assert (action.long().argmax() if action.ndim else action) == self.turn, "illegal move"
        return self._reset(None).update({"reward": torch.ones(1), "done": torch.tensor([self.turn == 0])})

    def _set_seed(self, seed):
        pass


class OwnRule(Turns):
    """As TorchRL's chess: its own `rand_action`, which counts on an `ActionMask` around it."""

    def rand_action(self, tensordict=None):
        return super().rand_action(tensordict)


class Wrapper(envs.TransformedEnv):
    pass


WAYS = {
    "in the spec": lambda: mps_ready(Turns(), device=DEVICE),
    "one-hot, keyed": lambda: mps_ready(Turns(OneHot), device=DEVICE, keys=["observation"]),
    "calibrated": lambda: mps_ready(Turns(), device=DEVICE, normalize=True, stats_frames=20),
    "under a subclass": lambda: mps_ready(Wrapper(Turns()), device=DEVICE, normalize=True, stats_frames=20),
    "stock env": lambda: envs.TransformedEnv(Turns(), SafeDeviceCast(DEVICE)),
    "ActionMask": lambda: mps_ready(Turns(writes=False), envs.ActionMask(), device=DEVICE),
    "own rule": lambda: mps_ready(OwnRule(writes=False), envs.ActionMask(), device=DEVICE),
}


@pytest.mark.parametrize("way", WAYS)
def test_random_actions_are_legal(way):
    env = WAYS[way]()
    assert env.rollout(20, break_when_any_done=False)["next", "reward"].sum() == 20
    envs.check_env_specs(env)
    assert make_collector(env, frames_per_batch=20).next()["next", "reward"].sum() == 20


@pytest.mark.usefixtures("start_method")
def test_a_workers_random_actions_are_legal():
    collector = make_collector(Turns, frames_per_batch=20, num_collectors=1, device=DEVICE)
    try:
        assert collector.next()["next", "reward"].sum() == 20
    finally:
        collector.shutdown()


def test_following_a_mask_costs_no_wait():
    env = mps_ready(Turns(), device=DEVICE)
    env.reset()
    with traffic() as spent:
        env.reset()
    assert spent["waits"] == 0 and env.action_spec.mask.tolist() == [False, False, True, False]


def test_a_mask_of_the_users_own_is_kept():
    base = envs.GymEnv("CartPole-v1", categorical_action_encoding=True)
    outer = mps_ready(base, device=DEVICE)
    outer.action_spec.update_mask(torch.tensor([False, True], device=DEVICE))
    assert outer.rollout(20, break_when_any_done=False)["action"].tolist() == [1] * 20
    base.action_spec.update_mask(torch.tensor([True, False]))
    assert mps_ready(base, device=DEVICE).action_spec.rand([20]).tolist() == [0] * 20
