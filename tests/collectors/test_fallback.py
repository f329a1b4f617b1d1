"""A policy that can't move to the CPU acts on the device, and gives the numbers of stock TorchRL."""

import argparse

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE, traffic
from kit import acting, assert_acted_by, ready
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ActionMask, GymWrapper, PendulumEnv, Transform, TransformedEnv
from torchrl.modules import AdditiveGaussianModule

from mps_transforms import diagnose, install, make_collector

pytestmark = pytest.mark.only_on("mps", "cuda")


def closes_over_a_tensor():
    gain = torch.full((3, 1), 0.5, device=DEVICE)
    return acting(lambda observation: observation @ gain), []


def names_the_device():
    return acting(lambda observation: observation[..., :1] + torch.ones(1, device=DEVICE)), []


def reads_the_device_from_its_class():
    class Configured(nn.Module):
        where = DEVICE

        @property
        def one(self):
            return torch.ones(1, device=self.where)

        def forward(self, observation):
            return observation[..., :1] + self.one

    return acting(Configured()), []


def is_compiled():
    return acting(torch.compile(nn.Linear(3, 1, device=DEVICE), backend="eager")), []


def has_the_device_in_a_tuple():
    class Placed(nn.Module):
        def __init__(self):
            super().__init__()
            self.devices = (DEVICE,)

        def forward(self, observation):
            return observation[..., :1] + torch.ones(1, device=self.devices[0])

    return acting(Placed()), []


def shares_its_network_with_the_env():
    net = nn.Linear(3, 1, device=DEVICE)

    class Bonus(Transform):
        def _step(self, tensordict, next_tensordict):
            bonus = net(next_tensordict["observation"].to(DEVICE)).detach().cpu()
            return next_tensordict.set("reward", next_tensordict["reward"] + bonus)

    return acting(net), [Bonus()]


ODD = [
    closes_over_a_tensor,
    names_the_device,
    reads_the_device_from_its_class,
    is_compiled,
    has_the_device_in_a_tuple,
    shares_its_network_with_the_env,
]


@pytest.mark.parametrize("make", ODD)
def test_such_a_policy_acts_on_the_device_and_one_log_line_says_why(make, caplog):
    policy, transforms = make()
    collector = make_collector(ready("Pendulum-v1", *transforms), policy, frames_per_batch=4)
    for _ in range(2):
        batch = collector.next()
        torch.testing.assert_close(batch["action"], policy(batch.exclude("action"))["action"].detach())
    (line,) = [record.message for record in caplog.records if record.name == "mps_transforms"]
    assert "as in stock TorchRL" in line and "because" in line


def test_diagnose_says_that_the_policy_would_act_on_the_device():
    policy, _ = closes_over_a_tensor()
    assert "acts on the device, because its code" in diagnose(ready("Pendulum-v1"), policy, device=DEVICE).path


@pytest.mark.parametrize("make", ODD)
def test_it_is_refused_if_it_is_told_to_act_on_the_cpu(make):
    policy, transforms = make()
    with pytest.raises((ValueError, RuntimeError), match="act_on='device'"):
        make_collector(ready("Pendulum-v1", *transforms), policy, act_on="cpu", frames_per_batch=4).next()


def test_a_closure_over_the_policys_own_network_or_over_settings_still_waits_once(caplog):
    settings = argparse.Namespace(gain=2.0, device=str(DEVICE))

    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net = nn.Linear(3, 1, device=DEVICE)
            self.act = lambda observation: net(observation) * settings.gain

        def forward(self, observation):
            return self.act(observation)

    collector = make_collector(ready("Pendulum-v1"), policy := acting(Closing()), frames_per_batch=20)
    with traffic() as spent:
        batch = collector.next()
    assert spent["waits"] == 1 and "stock TorchRL" not in caplog.text
    assert_acted_by(policy, batch)


def test_a_policy_that_shares_its_spec_with_a_simulator_on_the_device_acts_there():
    env = PendulumEnv(device=DEVICE)
    push = TensorDictModule(lambda angle: angle.unsqueeze(-1), ["th"], ["action"])
    policy = TensorDictSequential(push, AdditiveGaussianModule(env.action_spec, device=DEVICE))
    batch = make_collector(env, policy, frames_per_batch=8, device=DEVICE).next()
    assert env.action_spec.is_in(batch["action"]) and env.action_spec.device == DEVICE
    with pytest.raises(ValueError, match=r"action_spec\.clone"):
        make_collector(env, policy, act_on="cpu", frames_per_batch=8)


class OneLegalAction(gymnasium.Env):
    """The reward is 1 for an illegal action."""

    observation_space = gymnasium.spaces.Dict(action_mask=gymnasium.spaces.Box(0, 1, (4,), bool))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.mask = np.arange(4) == self.np_random.integers(4)
        return {"action_mask": self.mask}, {}

    def step(self, action):
        reward = float(not self.mask[action])
        return self.reset()[0], reward, False, False, {}


@pytest.mark.only_on("mps")
def test_under_the_switch_the_envs_own_random_actions_obey_its_mask():
    with install():
        env = GymWrapper(OneLegalAction(), categorical_action_encoding=True, device=DEVICE)
        env = TransformedEnv(env, ActionMask())
        assert Collector(env, env.rand_action, frames_per_batch=30).next()["next", "reward"].sum().item() == 0


@pytest.mark.only_on("mps")
def test_under_the_switch_the_log_names_a_transform_that_keeps_the_policy_on_the_device(caplog):
    class Curiosity(Transform):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 1, device=DEVICE)

        def _step(self, tensordict, next_tensordict):
            return next_tensordict.set("reward", self.net(next_tensordict["observation"]).detach())

    with install():
        env = TransformedEnv(GymWrapper(gymnasium.make("Pendulum-v1"), device=DEVICE), Curiosity())
        Collector(env, acting(nn.Linear(3, 1, device=DEVICE)), frames_per_batch=3).next()
    assert caplog.text.count("because the env's Curiosity runs there") == 1


@pytest.fixture
def process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore  # It opens no socket.

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_data_parallel_training_reduces_its_gradients_after_a_batch():
    def note_reduction(_, bucket):
        reductions.append(bucket.index())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    net, reductions = nn.Linear(3, 1, device=DEVICE), []
    parallel = nn.parallel.DistributedDataParallel(net, init_sync=False)
    parallel.register_comm_hook(None, note_reduction)
    batch = make_collector(ready("Pendulum-v1"), acting(net), frames_per_batch=3).next()
    parallel(batch["observation"]).sum().backward()
    assert reductions == [0]
    with pytest.raises(ValueError, match=r"torch\.distributed"):
        make_collector(ready("Pendulum-v1"), acting(net), act_on="cpu", frames_per_batch=3)
