"""What a simulator or a transform reads of the last step keeps its float64 digits, unless the user has changed it."""

import gymnasium
import numpy as np
import pytest
import torch
from device import CPU, DEVICE
from kit import acting, assert_same, collecting, ready
from lean_kit import Drift
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, Unbounded

from mps_transforms import SafeDeviceCast, mps_ready

START = 1.7e9  # float32 steps by 128 here.


class Clock(envs.EnvBase):
    """Stateless. Each member's time goes on by 1, and its episode ends after its own number of steps."""

    def __init__(self, lengths=5):
        self.lengths = torch.tensor(lengths).unsqueeze(-1)
        super().__init__(batch_size=self.lengths.shape[:-1])
        time = Unbounded(self.lengths.shape, dtype=torch.float64)
        self.observation_spec = Composite(clock=Composite(t=time, shape=self.batch_size), shape=self.batch_size)
        self.state_spec, self.reward_spec = self.observation_spec.clone(), time.clone()
        self.action_spec = Bounded(-1, 1, self.lengths.shape)

    def _reset(self, tensordict):
        return self.observation_spec.zero() + START

    def _step(self, tensordict):
        t = tensordict["clock", "t"] + 1
        return TensorDict({"clock": {"t": t}, "reward": t - START, "done": t >= START + self.lengths}, self.batch_size)

    def _set_seed(self, seed):
        pass


WAYS = {
    "ready": ready,
    "keyed": lambda env: ready(env, keys=["clock"]),
    "on the CPU": lambda env: mps_ready(env, device=CPU),
    "stock env": lambda env: envs.TransformedEnv(env, SafeDeviceCast(DEVICE)),
}


@pytest.mark.parametrize("lengths", [5, [2, 5]], ids=["single", "partial resets"])
@pytest.mark.parametrize("way", WAYS)
def test_a_stateless_simulator_keeps_its_state(way, lengths):
    expected = Clock(lengths).rollout(12, break_when_any_done=False)["next"]
    assert_same(WAYS[way](Clock(lengths)).rollout(12, break_when_any_done=False)["next"], expected)
    with collecting(WAYS[way](Clock(lengths)), frames_per_batch=expected.numel()) as collector:
        assert_same(collector.next()["next"], expected)


def test_an_earlier_state_can_be_stepped_again_and_an_edit_counts():
    env = ready(Clock())
    first = env.reset()
    later = env.step_mdp(env.rand_step(env.step_mdp(env.rand_step(first.copy()))))
    assert [env.rand_step(data.copy())["next", "reward"].item() for data in (first, later)] == [1, 3]
    later["clock", "t"].data.add_(1024)
    assert env.rand_step(later)["next", "reward"].item() == 1025


def drift():
    """Its observations and its rewards are float64, and its rewards have a large offset."""
    game = gymnasium.wrappers.TransformReward(Drift(), lambda reward: reward + 1e5)
    game = gymnasium.wrappers.TransformObservation(game, np.copy, None)  # Stock TorchRL would share its array.
    game.reward_space = gymnasium.spaces.Box(-1e9, 1e9, (1,), "float64")
    return envs.GymWrapper(game)


TRANSFORMS = {
    "return": envs.RewardSum,
    "stateless statistics": lambda: envs.VecNormV2(["observation"], stateful=False),
    "difference": lambda: envs.transforms.NextObservationDelta(["observation"], delta_dtype=torch.float32),
}


@pytest.mark.parametrize("options", [{}, {"lean": False}, {"act_on": "device"}], ids=str)
@pytest.mark.parametrize("make", [drift, lambda: envs.SerialEnv(3, drift)], ids=["single", "batched"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_that_looks_back_gives_the_cpus_numbers_narrowed_once(name, make, options):
    policy = acting(lambda x: torch.ones_like(x[..., :2], dtype=torch.float32))
    stock, ours = envs.TransformedEnv(make(), TRANSFORMS[name]()), ready(make(), TRANSFORMS[name]())
    stock.set_seed(0), ours.set_seed(0)
    with collecting(ours, policy, frames_per_batch=60, **options) as collector:
        assert_same(collector.next()["next"], Collector(stock, policy, frames_per_batch=60).next()["next"])
