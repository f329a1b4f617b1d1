"""Failures that Mac users reported, as they wrote them, with only `mps_ready` or `make_collector` added."""

import multiprocessing

import pytest
import torch
from device import CPU, DEVICE
from kit import assert_on, assert_same, linear_policy
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymEnv, ParallelEnv, PettingZooWrapper, StepCounter, TransformedEnv, check_env_specs
from torchrl.modules import OneHotCategorical, ProbabilisticActor

from mps_transforms import make_collector, mps_ready

pytestmark = [pytest.mark.usefixtures("start_method"), pytest.mark.filterwarnings("ignore:.*(lambda|use_buffers)")]


@pytest.mark.parametrize("start_method", ["spawn"], indirect=True)
def test_pistonball_in_a_parallel_env_on_the_device():
    def make():
        from pettingzoo.butterfly import pistonball_v6

        def member():
            pistons = pistonball_v6.parallel_env(n_pistons=21, continuous=True)
            return PettingZooWrapper(pistons, return_state=True, device=DEVICE)

        return ParallelEnv(2, [lambda: member(), lambda: member()])

    collector = make_collector(make, frames_per_batch=4, device=DEVICE)
    batch = collector.next()
    collector.shutdown()
    assert_on(batch)
    assert (batch["piston", "action"].shape, batch["piston", "observation"].dtype) == ((2, 2, 21, 1), torch.uint8)
    assert batch["state"].any()


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("random_frames", [0, 8])
def test_a_policy_on_the_device_with_an_env_on_the_cpu(workers, random_frames):
    options = {"frames_per_batch": 8, "total_frames": 16, "init_random_frames": random_frames, "device": DEVICE}
    collector = make_collector(
        lambda: GymEnv("Pendulum-v1", device=CPU), linear_policy(3), num_collectors=workers, **options
    )
    assert [(batch.device, batch["action"].numel()) for batch in collector] == [(DEVICE, 8)] * 2
    collector.shutdown()


def test_two_pendulum_rollouts_from_one_seed_are_equal():
    env, policy = mps_ready(GymEnv("Pendulum-v1", device=CPU), device=DEVICE), linear_policy(3)
    rollouts = []
    for _ in range(2):
        env.set_seed(0)
        rollouts.append(env.rollout(50, policy, auto_cast_to_device=True).detach())
    assert_same(*rollouts)


def test_four_cartpoles_with_a_lazy_one_hot_actor_survive_partial_resets():
    env = TransformedEnv(ParallelEnv(4, lambda: GymEnv("CartPole-v1"), device=DEVICE), StepCounter())
    env = mps_ready(env, device=DEVICE)
    logits = TensorDictModule(nn.LazyLinear(2, device=DEVICE), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], spec=env.action_spec, distribution_class=OneHotCategorical)
    check_env_specs(env)
    resets = env.rollout(60, actor, break_when_any_done=False)["next", "done"].sum(0)
    assert ((resets > 0) & (resets < 4)).any()
    collector = make_collector(env, actor, frames_per_batch=240)
    assert_on(collector.next())
    collector.shutdown()
    assert not multiprocessing.active_children()
