"""Whole PPO runs on the CPU: `mps-transforms ppo`, and Stable-Baselines3 with the same settings.

The two runs of a seed take turns, and are timed by the clock. The tutorial's have one thread, and Hopper's all cores.

usage: python benchmarks/training.py [--workloads NAME ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import psutil
from turns import take_turns

from mps_transforms._ppo.settings import merged_settings

PEER = "Stable-Baselines3"
WORKLOADS = {  # The options and the seeds.
    "tutorial": ({}, [0, 1, 2, 3]),
    "Hopper": ({"env": "Hopper-v5", "preset": "wide", "frames": 50 * 4096}, [0, 1, 2, 3]),
}


def start(command, **variables):
    variables = os.environ | variables
    return subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, env=variables)


def finish(process, seconds):
    """The program's last number, its `seconds` and its peak memory in MiB."""
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{process.args} failed")
    return float(output.split()[-1]), seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def race(options):
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{name}={value}" for name, value in (options | {"device": "cpu", "out": out}).items()]
        commands = {
            PEER: ["-W", "ignore", str(Path(__file__).with_name("sb3_ppo.py")), json.dumps(merged_settings(options))],
            "mps-transforms": ["-m", "mps_transforms", "ppo", *flags],
        }
        threads = {} if merged_settings(options)["envs"] > 1 else {"OMP_NUM_THREADS": "1"}
        runs = {name: start(command, **threads) for name, command in commands.items()}
        processes = [psutil.Process(process.pid) for process in runs.values()]
        seconds = take_turns(lambda: [each.pid for each in processes if each.status() != psutil.STATUS_ZOMBIE], 0.25)
        return {name: finish(process, seconds[process.pid]) for name, process in runs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    print("| Workload | Run | Return by seed | Mean | Seconds by seed | Speed | Peak MiB |\n" + "| --- " * 7 + "|")
    for title in parser.parse_args().workloads:
        options, seeds = WORKLOADS[title]
        races = [race(options | {"seed": seed}) for seed in seeds]
        peer = mean(each[PEER][1] for each in races)
        for name in races[0]:
            returns, seconds, memory = zip(*(each[name] for each in races), strict=True)
            by_seed = [", ".join(f"{value:.0f}" for value in column) for column in (returns, seconds)]
            cells = (
                by_seed[0],
                f"{mean(returns):.0f}",
                by_seed[1],
                f"{peer / mean(seconds):.2f}×",
                f"{mean(memory):.0f}",
            )
            print(f"| {title} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
