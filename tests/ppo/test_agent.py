import pytest
import torch
from device import DEVICE, NAME, traffic
from kit import ROUNDING
from torchrl.modules import ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from mps_transforms import make_collector
from mps_transforms._ppo.agent import Agent
from mps_transforms._ppo.environment import make_train_env
from mps_transforms._ppo.settings import Settings


def agent_and_batch(name, **options):
    env = make_train_env(Settings(name, envs=2), DEVICE, stats_frames=20)
    agent = Agent(env, DEVICE, Settings(**{"hidden": (16, 16, 16)} | options))
    return agent, make_collector(env, agent.actor, frames_per_batch=128).next()


@pytest.mark.parametrize("name", ["Pendulum-v1", "Hopper-v5", "CartPole-v1"])
@pytest.mark.parametrize(("preset", "critic_loss"), [("tutorial", "smooth_l1"), ("wide", "l2")])
def test_the_loss_has_the_values_and_gradients_of_torchrls(name, preset, critic_loss):
    agent, batch = agent_and_batch(name, preset=preset, lr=0.01, clip=0.15, entropy=0.02)
    agent.learn(batch)  # So that many ratios are clipped.
    frames, weights = agent.prepare_frames(batch), [*agent.net.parameters(), *agent.critic.parameters()]
    data = batch.reshape(-1).update({"advantage": frames.advantage[:, None], "value_target": frames.value_target})
    options = {"clip_epsilon": 0.15, "entropy_coeff": 0.02, "loss_critic_type": critic_loss}
    stock = ClipPPOLoss(agent.actor, ValueOperator(agent.critic), functional=False, **options)
    torch.manual_seed(0)
    theirs = stock(data)
    torch.manual_seed(0)
    ours = agent.loss_terms(frames)
    total = theirs["loss_objective"] + theirs["loss_critic"] + theirs["loss_entropy"]
    assert 0.02 < theirs["clip_fraction"] < 0.98
    found = ours.loss, ours.entropy, ours.value_loss, -ours.log_ratio.mean()
    expected = total, theirs["entropy"], theirs["loss_critic"], theirs["kl_approx"]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(each, weights, retain_graph=True) for each in (ours.loss, total))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-5 + ROUNDING)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_the_entropy_has_torchrls_gradient(name):
    """Its weight in the loss is too small to show a fault."""
    agent, batch = agent_and_batch(name)
    stock, frames = ClipPPOLoss(agent.actor, None, entropy_coeff=1.0, functional=False), agent.prepare_frames(batch)
    data, gradients = batch.reshape(-1).set("advantage", frames.advantage[:, None]), []
    for entropy in (lambda: agent.loss_terms(frames).entropy, lambda: -stock(data)["loss_entropy"]):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(entropy(), list(agent.net.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5 + ROUNDING)


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("options", [{"epochs": 1}, {"epochs": 40, "minibatch": 16}, {"preset": "wide"}], ids=str)
def test_learning_from_a_batch_waits_twice(name, options):
    agent, batch = agent_and_batch(name, **options)
    with traffic() as spent:
        agent.learn(batch)
    assert spent["waits"] == (0 if NAME == "cpu" else 2)


@pytest.mark.parametrize("name", ["Hopper-v5", "CartPole-v1"])
def test_the_wide_preset_starts_from_orthogonal_weights(name):
    agent, _ = agent_and_batch(name, preset="wide", hidden=(32, 16))
    for network, output_gain in ((agent.net, 0.01), (agent.critic, 1)):
        layers = [module for module in network.modules() if isinstance(module, torch.nn.Linear)]
        for layer, gain in zip(layers, [2**0.5, 2**0.5, output_gain], strict=True):
            singular_values = torch.linalg.svdvals(layer.weight.cpu())
            torch.testing.assert_close(singular_values, torch.full_like(singular_values, gain), rtol=1e-4, atol=0)
            assert not layer.bias.any()


def test_the_wide_preset_has_the_targets_that_stock_gae_gives_for_scaled_rewards():
    agent, batch = agent_and_batch("Hopper-v5", preset="wide")
    frames = agent.prepare_frames(batch)
    scale = agent.return_scale.scale().item()
    assert scale > 2
    batch = batch.cpu()
    batch["next", "reward"] = batch["next", "reward"] / scale
    critic = ValueOperator(agent.critic.cpu())
    expected = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)(batch).reshape(-1)
    torch.testing.assert_close(frames.value_target.cpu(), expected["value_target"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(frames.advantage.cpu(), expected["advantage"].flatten(), rtol=1e-4, atol=1e-4)


@pytest.mark.software_device
@pytest.mark.parametrize(("name", "most"), [("Pendulum-v1", 124), ("CartPole-v1", 92)])
def test_the_kernels_of_a_minibatch(name, most):
    agent, batch = agent_and_batch(name)
    agent.update(frames := agent.prepare_frames(batch))
    with traffic() as spent:
        agent.update(frames)
    assert spent["kernels"] <= most


def test_the_figures_of_a_policy_that_does_not_move():
    agent, batch = agent_and_batch("CartPole-v1", lr=0, minibatch=128)
    figures, chances = agent.learn(batch), batch["logits"].softmax(-1)
    assert figures["kl"] == pytest.approx(0, abs=1e-6 + ROUNDING) and figures["clip_fraction"] == 0
    assert figures["entropy"] == pytest.approx(-(chances * chances.log()).sum(-1).mean().item(), abs=1e-5 + ROUNDING)
    assert figures["loss"] == pytest.approx(figures["value_loss"] - 1e-4 * figures["entropy"], abs=1e-4)
