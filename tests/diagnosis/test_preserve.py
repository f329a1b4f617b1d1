"""`diagnose` leaves its arguments as they were."""

import copy
import random

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE, NAME
from diagnosis_kit import TUTORIAL, Apply, Noise, actor, found, stock
from tensordict import TensorDict
from torch import nn
from torchrl import envs
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import EnvCreator, ParallelEnv, SerialEnv, TrajCounter, VecNormV2

from mps_transforms import SafeDeviceCast, mps_ready


def running():
    return stock(Noise(), VecNormV2(["observation"]))


def assert_same(now, before):
    torch.testing.assert_close(now, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        running,
        lambda: mps_ready(running(), device=DEVICE),
        lambda: mps_ready(TUTORIAL, normalize=True, stats_frames=50, device=DEVICE),
        lambda: SerialEnv(2, running),
        pytest.param(lambda: ParallelEnv(1, running), marks=pytest.mark.processes),
    ],
    ids=["stock", "ready", "calibrated", "serial", "parallel"],
)
def test_statistics(make):
    env = make()
    env.rollout(3)
    before = copy.deepcopy(env.state_dict())
    assert before and found(env) == []
    assert_same(env.state_dict(), before)
    assert len(env.rollout(2).flatten()) == 2 * env.batch_size.numel()
    env.close()


def test_statistics_that_members_share_stay_shared():
    shared = TensorDict({name: {"observation": torch.zeros(3)} for name in ("loc", "var")})
    shared["count", "observation"] = torch.tensor(0)
    shared.share_memory_()
    env = SerialEnv(2, EnvCreator(lambda: stock(Noise(), VecNormV2(["observation"], shared_data=shared))))
    env.rollout(3)
    before = shared.clone()
    assert found(env) == []
    assert (shared == before).all()
    env.rollout(3)
    assert shared["count", "observation"] > before["count", "observation"]


def test_a_stock_normaliser_stays_uncalibrated_and_can_still_be_calibrated():
    norm = envs.ObservationNorm(in_keys=["observation"], standard_normal=True)
    env = stock(Noise(mean=5), norm, envs.StepCounter())
    found(env)
    assert type(norm) is envs.ObservationNorm and not norm.initialized
    norm.init_stats(100)
    assert env.rollout(50)["observation"].mean().abs() < 0.5


def test_a_gymnasium_envs_seed_and_statistics():
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
    env.reset(seed=0)
    mean, state = env.obs_rms.mean.copy(), env.np_random.bit_generator.state
    found(env)
    assert (env.obs_rms.mean == mean).all() and env.np_random.bit_generator.state == state


def test_a_gymnasium_vector_envs_autoreset_mode():
    env = gymnasium.make_vec("Pendulum-v1", 2, vectorization_mode="sync")
    mode = env.autoreset_mode
    found(env)
    assert env.autoreset_mode == mode


def test_a_batch_that_was_not_started_stays_so():
    env = SerialEnv(2, Noise)
    assert found(env) == [] and env.is_closed


@pytest.mark.parametrize("in_a_closure", [False, True])
def test_weights_buffers_modes_and_gradients(in_a_closure):
    network = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout().eval(), nn.Linear(3, 1)).to(DEVICE)
    pending = network(torch.randn(4, 3, device=DEVICE)).sum()
    before = copy.deepcopy(network.state_dict())
    policy = (lambda td: td.set("action", network(td["observation"]))) if in_a_closure else actor(network)
    assert found(mps_ready(SerialEnv(2, Noise), device=DEVICE), policy) == []
    assert_same(network.state_dict(), before)
    assert [module.training for module in network] == [True, False, True]
    assert all(parameter.grad is None for parameter in network.parameters())
    pending.backward()


def test_plain_attributes_of_a_policy():
    policy = actor(Apply(lambda self, x: self.calls.append(x) or x, calls=[])).to(DEVICE)
    assert found(mps_ready(Noise(), device=DEVICE), policy) == []
    assert policy.module.calls == []


def test_lazy_layers_stay_lazy_and_can_take_another_shape():
    network = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).to(DEVICE)
    weight = network[0].weight
    assert found(mps_ready(SerialEnv(2, Noise), device=DEVICE), actor(network)) == []
    assert [type(layer) for layer in network] == [nn.LazyLinear, nn.LazyBatchNorm1d]
    assert nn.parameter.is_lazy(weight) and nn.parameter.is_lazy(network[1].running_mean)
    network(torch.randn(4, 7, device=DEVICE))
    assert network[0].weight is weight and weight.shape == (2, 7) and type(network[0]) is nn.Linear


def test_a_buffers_contents_and_its_sampler():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), sampler=SamplerWithoutReplacement(), batch_size=2)
    buffer.extend(TensorDict(value=torch.arange(4.0), batch_size=4))
    buffer.append_transform(lambda sample: sample.apply(lambda value: value.mul_(2)))
    buffer.append_transform(SafeDeviceCast(DEVICE))
    first = buffer.sample()["value"].tolist()
    assert found(Noise(), replay_buffer=buffer) == []
    assert sorted(first + buffer.sample()["value"].tolist()) == [0, 2, 4, 6]
    assert buffer.storage[:]["value"].tolist() == [0, 1, 2, 3]


def test_the_global_random_state():
    def draws(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=NAME).item()

    policy = actor(Apply(lambda self, x: x + random.random() + np.random.rand() + torch.randn_like(x))).to(DEVICE)
    env = mps_ready(Noise(), device=DEVICE)
    assert draws(lambda: found(env, policy)) == draws(lambda: None)


def test_a_counter_in_shared_memory():
    env = mps_ready(Noise(), TrajCounter(), device=DEVICE)
    assert found(env) == []
    assert env.reset()["traj_count"].item() == 0


def test_a_policys_own_generators_and_a_tensor_whose_data_it_replaces():
    def act(self, x):
        self.total.data = self.total + self.python.random() + self.numpy.rand()
        return x

    state = {"python": random.Random(0), "numpy": np.random.RandomState(0), "total": torch.zeros(1)}
    found(mps_ready(Noise(), device=DEVICE), actor(Apply(act, **state)))
    assert state["total"].item() == 0
    assert (state["python"].random(), state["numpy"].rand()) == (
        random.Random(0).random(),
        np.random.RandomState(0).rand(),
    )
