"""What `keep_raw=True` and a buffer's `stats=` cost on Humanoid, and whether samples agree with Stable-Baselines3's.

usage: python benchmarks/off_policy.py [--repeats 41]
"""

import argparse
import logging
import time
import warnings
from statistics import median

import gymnasium
import numpy as np
import torch
from contenders import DEVICE
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from workloads import WORKLOADS

from mps_transforms import make_collector, mps_ready, ready_buffer

HUMANOID = WORKLOADS["Humanoid"]
FRAMES, SAMPLE = 1000, 256


def make_env(**options):
    return mps_ready(HUMANOID.name, device=DEVICE, normalize=True, stats="running", seed=0, **options)


def make_buffer(**options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10 * FRAMES), batch_size=SAMPLE)
    return ready_buffer(buffer, DEVICE, **options)


def compare(title, plain, other, calls, repeats):
    """Print the processor time of a call of each. They take turns, and the ratio is the median over the rounds."""

    def seconds_of(function):
        start = time.process_time()
        for _ in range(calls):
            function()
        return (time.process_time() - start) / calls

    rounds = [(seconds_of(plain), seconds_of(other)) for _ in range(repeats)]
    without, with_it = (median(column) for column in zip(*rounds, strict=True))
    added = median(second / first for first, second in rounds) - 1
    print(f"| {title} | {1000 * without:.2f} | {1000 * with_it:.2f} | {added:+.0%} |", flush=True)


def measure_costs(repeats):
    envs = make_env(), make_env(keep_raw=True)
    actor = HUMANOID.actor(envs[0], DEVICE)
    collectors = [make_collector(env, actor, frames_per_batch=FRAMES) for env in envs]
    buffers = make_buffer(), make_buffer(stats=envs[1])
    for collector, buffer in zip(collectors, buffers, strict=True):
        for _ in range(5):
            buffer.extend(collector.next())
    print("| Work | Without, ms | With, ms | Added |\n| --- | --- | --- | --- |")
    compare(f"Collecting {FRAMES:,} frames, with `keep_raw=True`", *(each.next for each in collectors), 1, repeats)
    compare(f"Sampling {SAMPLE} frames, with `stats=`", *(each.sample for each in buffers), 50, repeats)


def check_against_stable_baselines():
    """Feed both libraries the same frames, and fail unless their samples agree.

    Two documented constants differ. `VecNormalize` adds `epsilon` to a variance that it divides by n, where we
    divide by n - 1 and leave a constant feature alone. And it starts from a prior of 1e-4 frames. Its clip is off here.
    """
    from stable_baselines3.common.buffers import ReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    theirs = VecNormalize(DummyVecEnv([lambda: gymnasium.make(HUMANOID.name)]), norm_reward=False, clip_obs=np.inf)
    theirs.epsilon, theirs.obs_rms.count = 1e-30, 1e-30
    their_buffer = ReplayBuffer(4 * FRAMES, theirs.observation_space, theirs.action_space, device="cpu")

    env = make_env(keep_raw=True)
    collector, buffer = make_collector(env, frames_per_batch=FRAMES), make_buffer(stats=env)
    seen = []
    for _ in range(3):
        buffer.extend(batch := collector.next())
        batch = batch.cpu()
        raw = [batch[*level, "raw", "observation"].double().numpy() for level in ((), ("next",))]
        for before, after, action in zip(*raw, batch["action"].numpy(), strict=True):
            their_buffer.add(before, after, action, np.zeros(1), np.zeros(1), [{}])
        seen.append(raw[0])
        theirs.obs_rms.update(raw[0])
        env.init_stats(data=TensorDict(observation=np.concatenate(seen)))

        frames = len(buffer)
        ours, expected = buffer[:].cpu(), their_buffer._get_samples(np.arange(frames), theirs)
        for key, their_values in (
            ("observation", expected.observations),
            (("next", "observation"), expected.next_observations),
        ):
            varies = torch.as_tensor(theirs.obs_rms.var > 1e-10)
            our_values = ours[key][:, varies] * (frames / (frames - 1)) ** 0.5
            torch.testing.assert_close(our_values, their_values[:, varies].float(), rtol=1e-5, atol=1e-4)
    print(f"\nSamples agree with Stable-Baselines3's in the {int(varies.sum())} of {len(varies)} features that vary.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=41)
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    measure_costs(repeats)
    check_against_stable_baselines()


if __name__ == "__main__":
    main()
