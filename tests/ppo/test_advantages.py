import numpy as np
import pytest
import torch
from device import DEVICE
from kit import on_cpu
from tensordict import TensorDict
from torchrl.modules import ValueOperator
from torchrl.objectives.value import GAE

from mps_transforms import SafeDeviceCast
from mps_transforms._ppo.advantages import AdvantageEstimator, ReturnScale
from mps_transforms._ppo.settings import Settings


def frames(shape, rate):
    """Episodes that end in either way at `rate`, and that start somewhere new."""
    states, (terminated, truncated) = torch.randn(*shape, 3), torch.rand(2, *shape, 1) < rate
    done = terminated | truncated
    following = torch.where(done, torch.randn_like(states), states.roll(-1, -2))
    outcome = {"observation": following, "reward": torch.randn(*shape, 1), "done": done, "terminated": terminated}
    return TensorDict({"observation": states, "next": outcome}, shape)


@pytest.mark.parametrize("shape", [(2,), (1500,), (3, 42), (2, 3, 17)], ids=str)
@pytest.mark.parametrize(
    ("rate", "gamma", "fading"), [(0, 0.99, 0.95), (0.1, 0.9, 0.5), (1, 0.99, 0.95), (0.1, 1, 1), (0.1, 0.5, 0)]
)
def test_they_equal_those_of_stock_gae(shape, rate, gamma, fading):
    batch, critic = frames(shape, rate), torch.nn.Linear(3, 1)
    stock = GAE(gamma=gamma, lmbda=fading, value_network=ValueOperator(critic), average_gae=True, vectorized=False)
    expected = stock(batch.clone()).select("advantage", "value_target").reshape(-1)
    advantage, target = AdvantageEstimator(
        SafeDeviceCast(DEVICE)(batch), ["observation"], Settings(gamma=gamma, gae_lambda=fading)
    ).estimate(critic.to(DEVICE))
    ours = on_cpu(TensorDict(advantage=advantage[:, None], value_target=target))
    torch.testing.assert_close(ours.to_dict(), expected.to_dict(), rtol=1e-4, atol=1e-4)


def test_the_critic_meets_few_shapes():
    shapes = set()
    for rate in torch.linspace(0.05, 0.3, 30):
        AdvantageEstimator(frames((4, 100), rate).to(DEVICE), ["observation"], Settings()).estimate(
            lambda states: shapes.add(states.shape) or states[:, 0]
        )
    assert len(shapes) <= 4


@pytest.mark.parametrize("shape", [(2,), (300,), (3, 42), (2, 3, 17)], ids=str)
@pytest.mark.parametrize(("rate", "gamma"), [(0, 0.99), (0.1, 0.9), (1, 0.99), (0.1, 1), (0.1, 0)])
def test_the_scale_is_the_deviation_of_running_returns_that_continue_across_batches(shape, rate, gamma):
    return_scale = ReturnScale(gamma, DEVICE)
    running = np.zeros(shape[:-1])
    seen = []
    for _ in range(3):
        batch = frames(shape, rate)
        batch["next", "reward"] += 1
        for step in batch["next"].unbind(-1):
            running = gamma * running + step["reward"].squeeze(-1).numpy()
            seen.append(running)
            running = np.where(step["done"].squeeze(-1).numpy(), 0, running)
        on_device = SafeDeviceCast(DEVICE)(batch.clone())
        return_scale.update(on_device)
        assert return_scale.scale().item() == pytest.approx(max(np.std(seen), 1e-5**0.5), rel=1e-3)
        assert torch.equal(on_device["next", "reward"].cpu(), batch["next", "reward"])
