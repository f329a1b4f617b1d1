"""What ten times the frames, the envs or the observation costs in time and memory."""

import dataclasses
from statistics import mean

from collection import race
from contenders import ours
from workloads import WORKLOADS

if __name__ == "__main__":
    base = dataclasses.replace(WORKLOADS["tutorial"], envs=2, repeats=10)
    results = race(
        {
            "2 envs, 110 features, 1,000 frames": (ours, base, 1000, {}),
            "10× the frames": (ours, base, 10_000, {}),
            "10× the envs, and so the frames": (ours, dataclasses.replace(base, envs=20), 10_000, {}),
            "10× the features": (ours, dataclasses.replace(base, repeats=100), 1000, {}),
        },
        repeats=1,
    )
    base_seconds, base_memory, _ = next(iter(results.values()))
    print("| Batch | Time | Peak MiB |\n| --- | --- | --- |")
    for name, (seconds, memory, _) in results.items():
        print(f"| {name} | {mean(seconds) / mean(base_seconds):.1f}× | {memory:,.0f} ({memory - base_memory:+.0f}) |")
