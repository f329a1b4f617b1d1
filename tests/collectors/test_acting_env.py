import gc

import gymnasium
import pytest
import torch
from device import DEVICE, START_METHOD, traffic
from kit import (
    Wide,
    acting,
    assert_on,
    collecting,
    ready,
    tutorial_env,
)
from torchrl.envs import (
    Compose,
    ParallelEnv,
    RewardScaling,
    StepCounter,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)

from mps_transforms import make_collector


@pytest.mark.parametrize("wrap", [ready, lambda env, *transforms: TransformedEnv(env, Compose(*transforms))])
def test_the_users_env_shares_running_statistics_and_later_transforms(wrap):
    running = VecNormV2(in_keys=["observation"])
    env = wrap(tutorial_env(), running, StepCounter())
    collector = make_collector(env, frames_per_batch=20, device=DEVICE)
    before = env.transform[0].loc["observation"].clone()
    env.append_transform(RewardScaling(loc=-5, scale=0))
    assert collector.next()["next", "reward"].lt(-4.9).all()
    assert not env.transform[0].loc["observation"].equal(before) and running.container is env
    check_env_specs(env)


@pytest.mark.processes
def test_a_second_collector_on_the_same_env_works_and_the_last_shutdown_closes_it():
    env = ready(ParallelEnv(2, Wide, mp_start_method=START_METHOD))
    collector = make_collector(env, frames_per_batch=4, total_frames=4)
    list(collector)
    collector = make_collector(env, frames_per_batch=4)
    gc.collect()
    make_collector(env, frames_per_batch=4).shutdown()
    assert not env.is_closed
    assert_on(collector.next())
    collector.shutdown()
    assert env.is_closed


@pytest.mark.parametrize("lean", [False, None])
def test_an_env_may_train_the_policys_network_on_the_device_in_mid_batch(lean):
    class Curious(gymnasium.Wrapper):
        def step(self, action):
            observation, _, *rest = super().step(action)
            with torch.enable_grad():
                loss = net(torch.as_tensor(observation, device=DEVICE)).sum()
            optimiser.zero_grad(), loss.backward(), optimiser.step()
            return observation, net.bias.item(), *rest

    net = torch.nn.Linear(3, 1, device=DEVICE).requires_grad_(False)
    optimiser = torch.optim.SGD([net.bias.zero_().requires_grad_()], 1.0)
    net.weight.zero_()
    with collecting(
        ready(Curious(gymnasium.make("Pendulum-v1"))), acting(net), frames_per_batch=8, lean=lean
    ) as collector:
        batch = collector.next()
    assert batch["action"].flatten().tolist() == [-step for step in range(8)]
    assert batch["next", "reward"][-1].item() == net.bias.item() == -8 and net.bias.grad.device == DEVICE


def test_an_env_that_only_edits_a_policy_that_acts_on_the_cpu_adds_no_wait():
    net = torch.nn.Linear(3, 1, device=DEVICE)
    env = ready("Pendulum-v1", lambda data: net.bias.data.add_(1) is None or data)
    with collecting(env, acting(net), frames_per_batch=8, act_on="cpu") as collector:
        before = net.bias.item()
        with traffic() as spent:
            collector.next()
    assert spent["waits"] == (DEVICE.type != "cpu") and net.bias.item() == pytest.approx(before + 8)
