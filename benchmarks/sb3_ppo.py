"""A run of `mps-transforms ppo` with Stable-Baselines3: the same settings, and the same evaluation at the end.

usage: python benchmarks/sb3_ppo.py SETTINGS_AS_JSON
"""

import json
import math
import sys

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


def train(env, envs, batch, minibatch, epochs, lr, hidden, frames, seed, preset, **unused):
    def make(count, **options):
        return VecNormalize(DummyVecEnv([lambda: gymnasium.make(env)] * count), **options)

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
    ).learn(frames)
    single = make(1, training=False, norm_reward=False)
    single.obs_rms = model.env.obs_rms
    return evaluate_policy(model, single, warn=False)[0]


if __name__ == "__main__":
    print(f"Mean return of 10 deterministic episodes: {train(**json.loads(sys.argv[1])):.1f}")
