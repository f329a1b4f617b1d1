"""The envs and actors that the benchmarks use, built from stock TorchRL alone."""

from dataclasses import dataclass

import gymnasium
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import Compose, DoubleToFloat, GymWrapper, ObservationNorm, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, TanhNormal


class Scaled(nn.Module):
    def forward(self, pixels):
        return pixels.movedim(-1, -3) / 255


class OwnNetwork(nn.Module):
    """The tutorial's network as a user would write it."""

    def __init__(self, features, actions):
        super().__init__()
        self.hidden = nn.ModuleList([nn.Linear(features, 256), nn.Linear(256, 256), nn.Linear(256, 256)])
        self.out = nn.Linear(256, 2 * actions)

    def forward(self, observation):
        for layer in self.hidden:
            observation = layer(observation).tanh()
        loc, scale = self.out(observation).chunk(2, -1)
        return loc, nn.functional.softplus(scale + 0.54).clamp_min(1e-4)


@dataclass(frozen=True)
class Workload:
    name: str
    envs: int = 1
    pixels: bool = False
    own_network: bool = False
    repeats: int = 1  # Of the observation, to make it wider.

    def gym(self):
        if self.pixels:
            env = gymnasium.wrappers.AddRenderObservation(gymnasium.make(self.name, render_mode="rgb_array"))
            space = gymnasium.spaces.Box(0, 255, (80, 86, 3), "uint8")
            return gymnasium.wrappers.TransformObservation(env, lambda image: image[::5, ::7].copy(), space)
        env = gymnasium.make(self.name)
        if self.repeats == 1:
            return env
        space = gymnasium.spaces.Box(
            -float("inf"), float("inf"), (env.observation_space.shape[0] * self.repeats,), "float64"
        )
        return gymnasium.wrappers.TransformObservation(env, lambda values: values.repeat(self.repeats), space)

    def simulator(self, seed=0):
        env = GymWrapper(self.gym()) if self.envs == 1 else SerialEnv(self.envs, lambda: GymWrapper(self.gym()))
        env.set_seed(seed)
        return env

    def stock_env(self, seed=0):
        if self.pixels:
            return TransformedEnv(self.simulator(seed), StepCounter())
        norm = ObservationNorm(in_keys=["observation"])
        env = TransformedEnv(self.simulator(seed), Compose(norm, DoubleToFloat(), StepCounter()))
        dims = tuple(range(len(env.batch_size) + 1))
        norm.init_stats(1000, reduce_dim=dims, cat_dim=dims[-1])
        return env

    def network(self):
        """From an observation to the parameters of the action's distribution."""
        env = self.gym()
        if self.own_network:
            return OwnNetwork(env.observation_space.shape[0], env.action_space.shape[0])
        if not self.pixels:
            sizes = env.observation_space.shape[0], 2 * env.action_space.shape[0]
            return nn.Sequential(MLP(*sizes, num_cells=[256] * 3), NormalParamExtractor())
        layers = [
            nn.Conv2d(3, 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
        ]
        return nn.Sequential(
            Scaled(), *layers, nn.Flatten(-3), nn.Linear(64 * 6 * 7, 512), nn.ReLU(), nn.Linear(512, 2)
        )

    def actor(self, env, device="cpu"):
        (key,) = set(env.observation_spec.keys()) - {"step_count"}
        if self.pixels:
            outputs, options = ["logits"], {"distribution_class": OneHotCategorical}
        else:
            low, high = (end.to(device) for end in env.action_spec_unbatched.space)
            outputs = ["loc", "scale"]
            options = {"distribution_class": TanhNormal, "distribution_kwargs": {"low": low, "high": high}}
        module = TensorDictModule(self.network(), [key], outputs)
        return ProbabilisticActor(module, outputs, return_log_prob=True, **options).to(torch.device(device))


WORKLOADS = {
    "tutorial": Workload("InvertedDoublePendulum-v4"),
    "own network": Workload("InvertedDoublePendulum-v4", own_network=True),
    "16 envs": Workload("InvertedDoublePendulum-v4", envs=16),
    "Humanoid": Workload("Humanoid-v5"),
    "pixels": Workload("CartPole-v1", pixels=True),
}
