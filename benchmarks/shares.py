"""Where the time of collection goes, by sampling the stack."""

import collections
import itertools
import signal
import time
import warnings

import torch
from contenders import ours
from workloads import WORKLOADS

BATCHES = {"tutorial": 15, "Pong": 8, "one frame": 2000}
PARTS = {  # A sample counts for the first whose modules are on the stack.
    "The simulator": ("gymnasium", "mps_transforms._collectors.lean.sources"),
    "The transforms": ("mps_transforms._collectors.lean.transforms",),
    "The policy": ("mps_transforms._collectors.lean.policy", "mps_transforms._collectors.lean.recording"),
    "Moving the policy to the CPU and back": ("mps_transforms._collectors.offload",),
    "The loop over steps, and stacking and uploading the batch": (
        "mps_transforms._collectors.lean.loop",
        "mps_transforms._collectors.delivery",
    ),
    "Everything else": ("",),
}


def part_of(frame):
    modules = []
    while frame:
        modules.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return next(part for part, starts in PARTS.items() if any(module.startswith(starts) for module in modules))


def shares(title):
    collect, samples = ours(WORKLOADS[title], WORKLOADS[title].frames), []
    collect()
    # A function of this script's, called during a recording, would pass for the user's code and end the replays.
    names = {"__name__": "signal", "samples": samples, "now": time.process_time}
    keep = eval("lambda _, frame: samples.append((frame, now()))", names)
    signal.signal(signal.SIGPROF, keep)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    for _ in range(BATCHES[title]):
        collect()
    signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = collections.Counter()
    for (_, before), (frame, now) in itertools.pairwise(samples):  # A long native call gives only one sample.
        seconds[part_of(frame)] += now - before
    return seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    columns = list(map(shares, BATCHES))
    print(f"| Part | {' | '.join(BATCHES)} |\n" + "| --- " * (1 + len(BATCHES)) + "|")
    for part in PARTS:
        print(f"| {part} |", " | ".join(f"{each[part] / each.total():.0%}" for each in columns), "|")
