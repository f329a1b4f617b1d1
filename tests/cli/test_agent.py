import torch
from device import DEVICE
from kit import on_host
from torchrl.envs import StepCounter
from torchrl.objectives.value import GAE

from mps_transforms import make_collector
from mps_transforms._cli.agent import Agent, make_env


def test_advantages_equal_those_of_stock_gae_with_the_critic():
    env = make_env("InvertedPendulum-v5", DEVICE, count=3, stats_frames=30).append_transform(StepCounter(5))
    agent = Agent(env, DEVICE)
    batch = make_collector(env, agent.actor, frames_per_batch=3 * 42).next()
    assert batch["next", "terminated"].any() and (batch["next", "done"] & ~batch["next", "terminated"]).any()
    ours = on_host(agent._targets(batch, on_host(batch.select("next"))))
    stock = GAE(gamma=0.99, lmbda=0.95, value_network=agent.critic.cpu(), average_gae=True)(on_host(batch))
    for key in ("advantage", "value_target"):
        torch.testing.assert_close(ours[key], stock[key], rtol=1e-4, atol=1e-4)
