"""Whole PPO runs on the CPU: `mps-transforms ppo`, and Stable-Baselines3 with the same settings.

The settings are those of TorchRL's PPO tutorial. The two runs of a seed take turns, each with one thread, and are timed
by the clock.
"""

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
SEEDS = [0, 1, 2, 3]


def start(command):
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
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
        runs = {name: start(command) for name, command in commands.items()}
        processes = [psutil.Process(process.pid) for process in runs.values()]
        seconds = take_turns(lambda: [each.pid for each in processes if each.status() != psutil.STATUS_ZOMBIE], 0.25)
        return {name: finish(process, seconds[process.pid]) for name, process in runs.items()}


def main():
    races = [race({"seed": seed}) for seed in SEEDS]
    peer_seconds = mean(each[PEER][1] for each in races)
    print("| Run | Return by seed | Mean | Seconds by seed | Speed | Peak MiB |\n" + "| --- " * 6 + "|")
    for name in races[0]:
        returns, seconds, memory = zip(*(each[name] for each in races), strict=True)
        speed = f"{peer_seconds / mean(seconds):.2f}×"
        cells = (name, listed(returns), f"{mean(returns):.0f}", listed(seconds), speed, f"{mean(memory):.0f}")
        print(f"| {' | '.join(cells)} |")


def listed(numbers):
    return ", ".join(f"{number:.0f}" for number in numbers)


if __name__ == "__main__":
    main()
