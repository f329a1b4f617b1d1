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
    if any(module.startswith("gymnasium") for module in modules):
        return "The simulator and Gymnasium's wrappers"
    if ("mps_transforms._lean.loop", "run") not in stack:
        return "Once a batch: the weights, the plan, stacking and delivery"
    if "mps_transforms._lean.sources" in modules:
        return "Copying the simulator's arrays"
    if "mps_transforms._lean.stack" in modules:
        return "The transforms"
    if "mps_transforms._lean.recording" in modules:
        return "The policy: its network and its distribution"
    return "The loop"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    collect = ours(WORKLOADS["tutorial"], 1000)
    collect()
    # A function of this script's, called during a recording, would pass for the user's code and end the replays.
    frames = []
    signal.signal(
        signal.SIGPROF, eval("lambda _, frame: frames.append(frame)", {"__name__": "signal", "frames": frames})
    )
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    for _ in range(15):
        collect()
    signal.setitimer(signal.ITIMER_PROF, 0)
    samples = collections.Counter(map(part_of, frames))
    for part, count in samples.most_common():
        print(f"| {part} | {count / samples.total():.0%} |")
