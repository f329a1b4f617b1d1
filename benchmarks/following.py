"""What it costs to keep the actor current, in batches of one frame, where nothing else hides it."""

import collections
from statistics import mean

import numpy as np
import torch
from collection import race
from contenders import DEVICE
from tensordict import TensorDict
from torchrl.collectors import Collector
from workloads import WORKLOADS

HISTORIES = {
    "nothing more": lambda: None,
    "a deque of 100,000 tuples of arrays": lambda: collections.deque(
        (np.zeros(4), 0.5, np.zeros(4)) for _ in range(10**5)
    ),
    "1,000 more tensors on the device": lambda: [torch.zeros(4, device=DEVICE) for _ in range(1000)],
}


def holding(history, workload, env):
    actor = workload.actor(env, DEVICE)
    actor.history = HISTORIES[history]()
    return actor


def ours(workload, frames, history):
    from mps_transforms import make_collector, mps_ready

    env = mps_ready(workload.stock_env(), device=DEVICE)
    return make_collector(env, holding(history, workload, env), frames_per_batch=frames).next


def stock(workload, frames, history):
    """It acts with a CPU actor of its own, which is given the learner's parameters and buffers, and nothing else."""
    env = workload.stock_env()
    learner = holding(history, workload, env)
    collector = Collector(env, workload.actor(env, "cpu"), frames_per_batch=frames)
    return lambda: (collector.update_policy_weights_(TensorDict.from_module(learner)), collector.next())


if __name__ == "__main__":
    print(
        "| The tutorial's policy, with | Stock TorchRL, ms a batch | mps-transforms, ms a batch |\n| --- | --- | --- |"
    )
    for history in HISTORIES:
        entries = {make.__name__: (make, WORKLOADS["tutorial"], 1, {"history": history}) for make in (stock, ours)}
        times = (f"{1000 * mean(seconds):.1f}" for seconds, _, _ in race(entries, repeats=1).values())
        print(f"| {history} |", " | ".join(times), "|", flush=True)
