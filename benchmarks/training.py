"""Whole PPO runs on the CPU: `mps-transforms ppo`, and Stable-Baselines3 with the same settings.

Both use the defaults of `ppo`, which are the settings of TorchRL's PPO tutorial, and one thread. The two runs of a seed
take turns: one process is paused while the other runs. A run's seconds are wall-clock time, without its pauses.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from statistics import mean
from typing import NamedTuple

import psutil
from ppo_commands import OURS, PEER, ppo_command
from turns import take_turns

SEEDS = [0, 1, 2, 3]
TURN_SECONDS = 0.25


class Result(NamedTuple):
    mean_return: float
    seconds: float
    peak_mib: float


def finish(process, seconds):
    """Read the result of a finished run. The last number that it printed is the return of its final evaluation."""
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{process.args} failed")
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return Result(float(output.split()[-1]), seconds, usage.ru_maxrss / units_per_mib)


def race(options):
    """Train with both libraries, and return the result of each."""
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as cleanup:
        processes = {}
        for library in (PEER, OURS):
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            command = ppo_command(library, options, folder)
            processes[library] = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=variables)

        def running():
            return [process.pid for process in processes.values() if process.status() != psutil.STATUS_ZOMBIE]

        seconds = take_turns(running, TURN_SECONDS)
        return {library: finish(process, seconds[process.pid]) for library, process in processes.items()}


def main():
    races = [race({"seed": seed}) for seed in SEEDS]
    peer_seconds = mean(each[PEER].seconds for each in races)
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
