"""Where the time of collection goes on the tutorial's workload, by sampling the stack."""

import collections
import signal
import warnings

import torch
from contenders import ours
from workloads import WORKLOADS


def part_of(frame):
    stack = []
    while frame:
        stack.append((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        frame = frame.f_back
    modules = [module for module, _ in stack]
    if any(module.startswith("gymnasium.envs") for module in modules):
        return "Simulator"
    if "tensordict.nn.probabilistic" in modules:
        return "Policy: the network" if "torch.nn.modules.container" in modules else "Policy: distribution and wrappers"
    for module in modules:
        if module.startswith("mps_transforms"):
            return "mps-transforms"
        if module.startswith(("torchrl.envs.gym_like", "torchrl.envs.libs")):
            return "TorchRL's Gymnasium adapter"
        if module.startswith("torchrl.envs"):
            return "TorchRL's env and transforms"
        if module.startswith("torchrl.collectors"):
            return "TorchRL's collector"
    return "Other"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    collect, samples = ours(WORKLOADS["tutorial"], 1000), collections.Counter()
    collect()
    signal.signal(signal.SIGPROF, lambda number, frame: samples.update([part_of(frame)]))
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    for _ in range(15):
        collect()
    signal.setitimer(signal.ITIMER_PROF, 0)
    for part, count in samples.most_common():
        print(f"| {part} | {count / samples.total():.0%} |")
