import copy

import numpy as np
import pytest
import torch
from device import DEVICE
from kit import Wide, assert_on, linear_policy
from stock_kit import Walk, as_on_stock, steer
from switch_kit import GAME
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import Composite, Unbounded

from mps_transforms import install

pytestmark = pytest.mark.only_on("mps")


class InNumPy(envs.EnvBase):
    def __init__(self, device):
        super().__init__(device=device)
        self.observation_spec = Composite(observation=Unbounded(3, dtype=torch.float64))
        self.action_spec, self.gain = Unbounded(1), torch.tensor(np.ones(3), device=device)

    def _reset(self, tensordict):
        self.state = np.zeros(3)
        return TensorDict(observation=torch.from_numpy(self.state.copy()))

    def _step(self, tensordict):
        self.state += tensordict["action"].numpy()
        observation = torch.as_tensor(self.state, device=self.device) * self.gain.double()
        return TensorDict(observation=observation, reward=torch.ones(1, dtype=torch.float64))

    def _set_seed(self, seed):
        pass


class Scaled(envs.GymEnv):
    def _step(self, tensordict):
        return super()._step(tensordict).apply(lambda x: x * torch.ones((), dtype=x.dtype, device=self.device))


def test_the_programs_own_env_stays_itself_and_is_narrowed():
    with install():
        env = envs.TransformedEnv(InNumPy(DEVICE), envs.ObservationNorm(np.zeros(3), np.full(3, 2.0), ["observation"]))
    assert (type(env), type(env.base_env)) == (envs.TransformedEnv, InNumPy) and env.gain.is_mps
    assert_on(rollout := copy.deepcopy(env).rollout(3, steer()))
    torch.testing.assert_close(rollout["next", "observation"][:, :1], 2 * rollout["action"].cumsum(0))


def test_so_does_a_subclass_of_a_wrapper_that_computes_on_the_device():
    with install():
        env = Scaled(GAME, device=DEVICE)
        assert type(env) is Scaled and env.observation_spec["observation"].dtype == torch.float32
        assert Collector(env, linear_policy(9), frames_per_batch=3).next()["observation"].is_mps


def test_an_own_envs_methods_take_its_own_data():
    as_on_stock(lambda: (env := Walk(DEVICE)).distance(env.reset()["observation"]))


def test_a_moved_env_that_is_given_a_tensor_on_the_device_goes_there():
    class Own(envs.PendulumEnv):
        pass

    with install():
        env = Own()
        env.to(DEVICE).target = torch.ones(1, device=DEVICE)
    assert env.target.is_mps and env.device == DEVICE and type(env) is Own


def test_a_collector_that_stays_stock_stores_float64_on_the_device():
    with install():
        collector = Collector(Wide(), frames_per_batch=3, storing_device=DEVICE, return_same_td=True)
    batches = iter(collector)
    assert type(collector) is Collector and next(batches) is next(batches)
    assert_on(next(batches))
