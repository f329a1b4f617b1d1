"""Short real trainings with the learner on the device."""

import gymnasium
import pytest
import torch
from device import DEVICE, traffic
from kit import assert_on, tutorial_actor
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, PettingZooWrapper, set_exploration_type
from torchrl.modules import (
    MLP,
    EGreedyModule,
    MultiAgentMLP,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate
from torchrl.objectives.value import GAE

from mps_transforms import SafeDeviceCast, make_collector, mps_ready


def descend(loss, optimizer, batch, watched):
    terms = loss(batch)
    optimizer.zero_grad()
    sum(value for key, value in terms.items() if key.startswith("loss")).backward()
    optimizer.step()
    return terms[watched].item()


def assert_fell(history):
    assert sum(history[-10:]) / 10 < 0.6 * sum(history[:2]) / 2


def test_sac_on_mujoco_with_a_replay_buffer():
    env = mps_ready("Reacher-v5", device=DEVICE, normalize=True, stats_frames=100)
    actor = tutorial_actor(env)
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(500), transform=SafeDeviceCast(DEVICE), batch_size=64)
    collector = make_collector(
        env, actor, frames_per_batch=100, total_frames=400, init_random_frames=100, replay_buffer=buffer
    )
    critic = ValueOperator(MLP(12, 1, num_cells=[32], device=DEVICE), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, alpha_init=0.01)
    loss.make_value_estimator(gamma=0.5)
    optimizer, target, history = torch.optim.Adam(loss.parameters(), 1e-2), SoftUpdate(loss, eps=0.95), []
    for _ in collector:
        for _ in range(25):
            history.append(descend(loss, optimizer, buffer.sample(), "loss_qvalue"))
            target.step()
    assert_fell(history)
    assert_on(buffer.sample())


class Pixels(nn.Module):
    def forward(self, pixels):
        return pixels.movedim(-1, -3).float() / 255


@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_dqn_from_pixels_that_cross_as_uint8(act_on):
    base = gymnasium.wrappers.AddRenderObservation(gymnasium.make("CartPole-v1", render_mode="rgb_array"))
    space = gymnasium.spaces.Box(0, 255, (40, 60, 3), "uint8")
    env = mps_ready(
        gymnasium.wrappers.TransformObservation(base, lambda image: image[::10, ::10], space), device=DEVICE
    )
    (key,) = env.observation_spec.keys()
    net = nn.Sequential(Pixels(), nn.Conv2d(3, 4, 8, 4), nn.ReLU(), nn.Flatten(-3), nn.Linear(4 * 9 * 14, 2))
    values = QValueActor(net, in_keys=[key], spec=env.action_spec).to(DEVICE)
    policy = TensorDictSequential(values, EGreedyModule(env.action_spec, device=DEVICE))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(200), transform=SafeDeviceCast(DEVICE), batch_size=16)
    loss = DQNLoss(values, action_space=env.action_spec)
    loss.make_value_estimator(gamma=0.5)
    optimizer, target, history = torch.optim.Adam(loss.parameters(), 3e-4), SoftUpdate(loss, eps=0.95), []
    for _ in make_collector(env, policy, act_on=act_on, frames_per_batch=40, total_frames=120, replay_buffer=buffer):
        for _ in range(20):
            history.append(descend(loss, optimizer, buffer.sample(), "loss"))
            target.step()
    assert_fell(history)
    with traffic() as spent:
        assert buffer.sample()[key].dtype == torch.uint8
    assert spent["bytes_up"] < 1.05 * 16 * 2 * 40 * 60 * 3


@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_multi_agent_ppo_on_nested_keys(act_on):
    from mpe2 import simple_spread_v4

    agents = PettingZooWrapper(simple_spread_v4.parallel_env(N=2, continuous_actions=True))
    env = mps_ready(agents, device=DEVICE, normalize=True, stats_frames=50)
    env.set_seed(0)
    observation, action, value = (("agent", name) for name in ("observation", "action", "state_value"))

    def network(outputs):
        return MultiAgentMLP(12, outputs, 2, centralized=False, share_params=True, num_cells=[32], device=DEVICE)

    parameters = [("agent", "loc"), ("agent", "scale")]
    actor = ProbabilisticActor(
        TensorDictModule(nn.Sequential(network(10), NormalParamExtractor()), [observation], parameters),
        in_keys=parameters,
        out_keys=[action],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": 0.0, "high": 1.0},
        return_log_prob=True,
    )
    loss = ClipPPOLoss(actor, TensorDictModule(network(1), [observation], [value]), normalize_advantage=False)
    loss.set_keys(action=action, value=value, **{name: ("agent", name) for name in ("reward", "done", "terminated")})
    loss.make_value_estimator(gamma=0.9, lmbda=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    for batch in make_collector(env, actor, act_on=act_on, frames_per_batch=100, total_frames=200):
        assert_on(batch)
        with torch.no_grad():
            torch.testing.assert_close(
                actor(batch.select(observation))[parameters[0]], batch[parameters[0]], atol=1e-4, rtol=1e-4
            )
            loss.value_estimator(
                batch, params=loss.critic_network_params, target_params=loss.target_critic_network_params
            )
        history = [descend(loss, optimizer, batch, "loss_critic") for _ in range(20)]
        assert history[-1] < history[0]


def test_the_tutorials_steps_run_with_only_the_env_line_changed():
    from torchrl.collectors import Collector
    from torchrl.data import ReplayBuffer, SamplerWithoutReplacement
    from torchrl.envs import Compose, DoubleToFloat, ObservationNorm, StepCounter

    stack = Compose(ObservationNorm(in_keys=["observation"]), DoubleToFloat(), StepCounter())
    env = mps_ready(GymEnv("InvertedDoublePendulum-v4"), stack, device=DEVICE, stats_frames=10)
    env.transform[0].init_stats(num_iter=100, reduce_dim=0, cat_dim=0)
    actor = tutorial_actor(env)
    critic = ValueOperator(
        nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(1)).to(DEVICE), in_keys=["observation"]
    )
    actor(env.reset()), critic(env.reset())
    collector = Collector(env, actor, frames_per_batch=128, total_frames=256, split_trajs=False, device=DEVICE)
    minibatches = ReplayBuffer(storage=LazyTensorStorage(128), sampler=SamplerWithoutReplacement())
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True, device=DEVICE)
    loss = ClipPPOLoss(actor, critic, entropy_coeff=1e-4)
    optimizer, before = torch.optim.Adam(loss.parameters(), 3e-4), next(actor.parameters()).clone()
    for batch in collector:
        for _ in range(2):
            advantage(batch)
            minibatches.extend(batch.reshape(-1).cpu())
            for _ in range(2):
                descend(loss, optimizer, minibatches.sample(64).to(DEVICE), "loss_critic")
        with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
            episode = env.rollout(1000, actor)
        assert episode["next", "reward"].sum().item() > 9 * episode["step_count"].max().item()
    assert next(actor.parameters()).isfinite().all() and not next(actor.parameters()).equal(before)
