"""Collection on all cores, by the clock. The contenders collect one batch each in turn, while the others sleep.

usage: python benchmarks/cores.py [--repeats 21]
"""

import argparse
import functools
import resource
import time
import warnings
from statistics import median

import psutil
from contenders import batched, ours, stable_baselines
from workloads import Workload

from mps_transforms._simulators.processes import fast_cores

WORKLOADS = {"64 Hoppers": Workload("Hopper-v5", envs=64), "16 Humanoids": Workload("Humanoid-v5", envs=16)}
FRAMES = 4096
OPEN_FILES = 1024


def pool(workload):
    import envpool

    return envpool.make_gymnasium(workload.name, num_envs=workload.envs, num_threads=fast_cores())


CONTENDERS = {  # Unless they fork, 64 of SubprocVecEnv's workers each import PyTorch, and fill the memory.
    "Stable-Baselines3, DummyVecEnv": stable_baselines,
    "Stable-Baselines3, SubprocVecEnv": functools.partial(
        stable_baselines, batched="SubprocVecEnv", start_method="fork"
    ),
    "mps-transforms, one process": functools.partial(batched, processes=1),
    "mps-transforms, all cores": functools.partial(batched, processes=fast_cores()),
    "mps-transforms, EnvPool": functools.partial(ours, simulator=pool),
}


def seconds_of(collect):
    start = time.perf_counter()
    collect()
    return time.perf_counter() - start


def allow_more_open_files():
    """Raise macOS's default limit of 256. Each of SubprocVecEnv's workers, and each helper, takes three files here."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, hard_limit), hard_limit))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore")
    allow_more_open_files()
    print("| Workload | Collector | Frames/s | Against the faster of SB3's | A helper's MiB |\n" + "| --- " * 5 + "|")
    for title, workload in WORKLOADS.items():
        collectors, memory = {}, {}
        for name, make in CONTENDERS.items():
            before = set(psutil.Process().children(recursive=True))
            collectors[name] = make(workload, FRAMES)
            collectors[name]()
            new = set(psutil.Process().children(recursive=True)) - before
            memory[name] = f"{median(each.memory_info().rss for each in new) / 2**20:.0f}" if new else "–"
        rounds = [{name: seconds_of(collect) for name, collect in collectors.items()} for _ in range(repeats)]
        times = {name: median(each[name] for each in rounds) for name in collectors}
        peer = min(list(times)[:2], key=times.get)
        for name, seconds in times.items():
            speed = median(each[peer] / each[name] for each in rounds)  # Within a round, the machine changes least.
            print(f"| {title} | {name} | {FRAMES / seconds:,.0f} | {speed:.2f}× | {memory[name]} |", flush=True)


if __name__ == "__main__":
    main()
