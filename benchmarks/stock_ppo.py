"""The training of `mps-transforms ppo` on stock TorchRL and the CPU, with the parts that its PPO tutorial chooses.

usage: python benchmarks/stock_ppo.py SEED FRAMES
"""

import io
import sys

import torch
from matplotlib.figure import Figure
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from workloads import WORKLOADS


def train(seed, frames):
    torch.manual_seed(seed)
    tutorial = WORKLOADS["tutorial"]
    env = tutorial.stock_env(seed)
    actor = tutorial.actor(env)
    critic = ValueOperator(MLP(11, 1, num_cells=[256] * 3), in_keys=["observation"])
    estimate = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    objective = ClipPPOLoss(actor, critic, clip_epsilon=0.2, entropy_coeff=1e-4)
    adam = torch.optim.Adam(objective.parameters(), 3e-4)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(adam, frames // 1000)
    pool = ReplayBuffer(storage=LazyTensorStorage(1000), sampler=SamplerWithoutReplacement(), batch_size=64)
    curve = []
    for batch in Collector(env, actor, frames_per_batch=1000, total_frames=frames):
        for _ in range(10):
            pool.extend(estimate(batch).reshape(-1))
            for _ in range(1000 // 64):
                terms = objective(pool.sample())
                adam.zero_grad()
                sum(terms[f"loss_{name}"] for name in ("objective", "critic", "entropy")).backward()
                torch.nn.utils.clip_grad_norm_(objective.parameters(), 1.0)
                adam.step()
        decay.step()
        curve.append(batch["step_count"].max().item())
    (figure := Figure()).add_subplot().plot(curve)
    figure.savefig(io.BytesIO(), format="png")
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        return sum(env.rollout(1000, actor)["next", "reward"].sum().item() for _ in range(10)) / 10


if __name__ == "__main__":
    print(f"Mean return of 10 deterministic episodes: {train(*map(int, sys.argv[1:])):.1f}")
