"""Whole PPO runs: stock TorchRL, and `mps-transforms ppo` on the CPU and on `mps`.

The three runs of a seed take turns, each on one thread.

usage: python benchmarks/training.py [--seeds 0 1 2] [--frames 50000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

import psutil
from turns import take_turns

STOCK = "Stock TorchRL, CPU"


def start(*command):
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, env=variables)


def finish(process):
    """The program's last number, its processor time in seconds and its peak memory in MiB."""
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{process.args} failed")
    memory = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return float(output.split()[-1]), usage.ru_utime + usage.ru_stime, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--frames", default="50000")
    args = parser.parse_args()
    results = {}
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as out:
            runs = {STOCK: start(str(Path(__file__).with_name("stock_ppo.py")), seed, args.frames)}
            for device in ("cpu", "mps"):
                options = "--seed", seed, "--frames", args.frames, "--device", device, "--out", f"{out}/{device}"
                runs[f"`ppo --device {device}`"] = start("-m", "mps_transforms", "ppo", *options)
            processes = [psutil.Process(process.pid) for process in runs.values()]
            take_turns(lambda processes=processes: [p.pid for p in processes if p.status() != psutil.STATUS_ZOMBIE])
            for name, process in runs.items():
                results.setdefault(name, []).append(finish(process))
                print(name, seed, results[name][-1], file=sys.stderr, flush=True)
    _, stock_seconds, stock_memory = map(mean, zip(*results[STOCK], strict=True))
    print("| Run | Final return by seed | Mean | Seconds by seed | Speed | Peak MiB |\n" + "| --- " * 6 + "|")
    for name, measured in results.items():
        returns, seconds, memory = zip(*measured, strict=True)
        print(
            f"| {name} | {', '.join(f'{value:.0f}' for value in returns)} | {mean(returns):.0f} "
            f"| {', '.join(f'{value:.0f}' for value in seconds)} | {stock_seconds / mean(seconds):.2f}× "
            f"| {mean(memory):.0f} ({mean(memory) / stock_memory:.2f}×) |"
        )


if __name__ == "__main__":
    main()
