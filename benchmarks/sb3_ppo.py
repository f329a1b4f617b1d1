"""A run of `mps-transforms ppo` with Stable-Baselines3: the same settings, and the same evaluation at the end.

usage: python benchmarks/sb3_ppo.py SETTINGS_AS_JSON METRICS_FILE
"""

import csv
import json
import math
import sys
from statistics import mean

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize


class WriteMetrics(BaseCallback):
    """Appends a row to a CSV file after each batch, with the first three columns of our `metrics.csv`."""

    def __init__(self, path):
        super().__init__()
        self._path = path
        self._returns = []
        self._append(["frames", "mean_return", "episodes"])

    def _on_step(self):
        self._returns += [float(info["episode"]["r"]) for info in self.locals["infos"] if "episode" in info]
        return True

    def _on_rollout_end(self):
        self._append([self.num_timesteps, mean(self._returns) if self._returns else "", len(self._returns)])
        self._returns = []

    def _append(self, row):
        with open(self._path, "a", newline="") as file:
            csv.writer(file).writerow(row)


def train(metrics_file, env, envs, batch, minibatch, epochs, lr, hidden, frames, seed, preset, **unused):
    def make(count, **options):
        return VecNormalize(VecMonitor(DummyVecEnv([lambda: gymnasium.make(env)] * count)), **options)

    model = PPO(
        "MlpPolicy",
        make(envs, norm_reward=preset == "wide"),
        learning_rate=lambda remaining: lr * (1 - math.cos(math.pi * remaining)) / 2,
        n_steps=batch // envs,
        batch_size=minibatch,
        n_epochs=epochs,
        ent_coef=1e-4,
        vf_coef=1,
        max_grad_norm=1,
        policy_kwargs={"net_arch": hidden},
        device="cpu",
        seed=seed,
    )
    model.learn(frames, callback=WriteMetrics(metrics_file))
    single = make(1, training=False, norm_reward=False)
    single.obs_rms = model.env.obs_rms
    return evaluate_policy(model, single, warn=False)[0]


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    metrics_file = sys.argv[2]
    print(f"Mean return of 10 deterministic episodes: {train(metrics_file, **settings):.1f}")
