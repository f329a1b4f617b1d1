"""The envs and actors that the benchmarks use, built from stock TorchRL alone."""

import importlib
from dataclasses import dataclass

import gymnasium
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.envs import Compose, DoubleToFloat, GymWrapper, ObservationNorm, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, ConvNet, LSTMModule, OneHotCategorical, ProbabilisticActor, TanhNormal


class Scaled(nn.Module):
    def forward(self, pixels):
        return pixels.movedim(-1, -3) / 255


class AsFloat(nn.Module):
    def forward(self, frames):
        return frames / 255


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


class Clipped(envs.ObservationTransform):
    """A transform as a user would write it."""

    def _apply_transform(self, observation):
        return observation.clamp(-10, 10)

    def _reset(self, data, fresh):
        return self._call(fresh)


class OwnAdapter(GymWrapper):
    def read_reward(self, reward):
        return super().read_reward(reward / 10)


@dataclass(frozen=True)
class Workload:
    name: str
    envs: int = 1
    pixels: bool = False
    own_network: bool = False
    repeats: int = 1  # Of the observation, to make it wider.
    frames: int = 1000  # In a batch.
    own_transform: bool = False
    adapter: type = GymWrapper
    recurrent: bool = False
    layers: int = 3

    def transforms(self):
        own = [Clipped(["observation"], ["observation"])] if self.own_transform else []
        memory = [envs.InitTracker(), self.memory().make_tensordict_primer()] if self.recurrent else []
        return [*own, *memory, StepCounter()]

    def memory(self):
        return LSTMModule(self.gym().observation_space.shape[0], 256, in_key="observation", out_key="features")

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
        env = self.adapter(self.gym()) if self.envs == 1 else SerialEnv(self.envs, lambda: GymWrapper(self.gym()))
        env.set_seed(seed)
        return env

    def stock_env(self, seed=0):
        if self.pixels:
            return TransformedEnv(self.simulator(seed), Compose(*self.transforms()))
        norm = ObservationNorm(in_keys=["observation"])
        env = TransformedEnv(self.simulator(seed), Compose(norm, DoubleToFloat(), *self.transforms()))
        dims = tuple(range(len(env.batch_size) + 1))
        norm.init_stats(1000, reduce_dim=dims, cat_dim=dims[-1])
        return env

    def network(self):
        """From an observation to the parameters of the action's distribution."""
        env = self.gym()
        if self.own_network:
            return OwnNetwork(env.observation_space.shape[0], env.action_space.shape[0])
        if not self.pixels:
            sizes = 256 if self.recurrent else env.observation_space.shape[0], 2 * env.action_space.shape[0]
            return nn.Sequential(MLP(*sizes, num_cells=[256] * self.layers), NormalParamExtractor())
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
        key = "pixels" if self.pixels else "features" if self.recurrent else "observation"
        if self.pixels:
            outputs, options = ["logits"], {"distribution_class": OneHotCategorical}
        else:
            low, high = (end.to(device) for end in env.action_spec_unbatched.space)
            outputs = ["loc", "scale"]
            options = {"distribution_class": TanhNormal, "distribution_kwargs": {"low": low, "high": high}}
        module = TensorDictModule(self.network(), [key], outputs)
        module = TensorDictSequential(self.memory(), module) if self.recurrent else module
        return ProbabilisticActor(module, outputs, return_log_prob=True, **options).to(torch.device(device))


@dataclass(frozen=True)
class Atari(Workload):
    """With the transforms and the network of TorchRL's own scripts."""

    pixels: bool = True

    def gym(self):
        gymnasium.register_envs(importlib.import_module("ale_py"))
        return gymnasium.make(self.name, frameskip=1, repeat_action_probability=0)

    def simulator(self, seed=0):
        (env := GymWrapper(self.gym(), frame_skip=4)).set_seed(seed)
        return env

    def transforms(self):
        images = [envs.ToTensorImage(), envs.GrayScale(), envs.Resize(84, 84), envs.CatFrames(4, -3)]
        return [envs.NoopResetEnv(), envs.SignTransform(["reward"]), *images, envs.RewardSum(), StepCounter()]

    def network(self):
        convolutions = ConvNet(
            4, num_cells=[32, 64, 64], kernel_sizes=[8, 4, 3], strides=[4, 2, 1], activation_class=nn.ReLU
        )
        return nn.Sequential(convolutions, MLP(64 * 7 * 7, 6, num_cells=[512], activation_class=nn.ReLU))


@dataclass(frozen=True)
class NativeAtari(Atari):
    """A native vector env prepares and stacks the frames, which stay uint8 until the network reads them."""

    def simulator(self, seed=0):
        """Stock TorchRL takes a vector env only if it resets itself within the step."""
        self.gym().close()  # This registers ALE's ids.
        options = {"num_threads": 1, "repeat_action_probability": 0, "autoreset_mode": "SameStep"}
        return GymWrapper(gymnasium.make_vec(self.name, self.envs, **options))

    def transforms(self):
        return [envs.RewardSum()]

    def actor(self, env, device="cpu"):
        module = TensorDictModule(nn.Sequential(AsFloat(), self.network()), ["observation"], ["logits"])
        actor = ProbabilisticActor(module, ["logits"], return_log_prob=True, distribution_class=OneHotCategorical)
        return actor.to(torch.device(device))


WORKLOADS = {
    "tutorial": Workload("InvertedDoublePendulum-v4"),
    "own network": Workload("InvertedDoublePendulum-v4", own_network=True),
    "16 envs": Workload("InvertedDoublePendulum-v4", envs=16),
    "Humanoid": Workload("Humanoid-v5"),
    "pixels": Workload("CartPole-v1", pixels=True),
    "own transform": Workload("InvertedDoublePendulum-v4", own_transform=True),
    "subclass": Workload("InvertedDoublePendulum-v4", adapter=OwnAdapter),
    "LSTM": Workload("InvertedDoublePendulum-v4", recurrent=True, layers=1),
    "Pong": Atari("ALE/Pong-v5", frames=250),
    "Pong, 8 envs": NativeAtari("ALE/Pong-v5", envs=8, frames=256),
    "one frame": Workload("Hopper-v5", frames=1, layers=2),
}
