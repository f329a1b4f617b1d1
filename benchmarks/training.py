"""Whole PPO runs, one after another on one thread: stock TorchRL, and `mps-transforms ppo` on the CPU and on `mps`.

usage: python benchmarks/training.py [--seeds 0 1 2] [--frames 50000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean


def measure(command):
    """The program's last number, its processor time in seconds and its peak memory in MiB."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, env=variables)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return (
        float(output.split()[-1]),
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--frames", default="50000")
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as out:
        for seed in args.seeds:
            ours = ["-m", "mps_transforms", "ppo", "--seed", seed, "--frames", args.frames, "--out", out, "--overwrite"]
            for name, command in {
                "Stock TorchRL, CPU": [str(Path(__file__).with_name("stock_ppo.py")), seed, args.frames],
                "`ppo --device cpu`": [*ours, "--device", "cpu"],
                "`ppo --device mps`": [*ours, "--device", "mps"],
            }.items():
                results.setdefault(name, []).append(measure(command))
                print(name, seed, results[name][-1], file=sys.stderr, flush=True)
    _, stock_seconds, stock_memory = map(mean, zip(*results["Stock TorchRL, CPU"], strict=True))
    print("| Run | Final return by seed | Mean | Seconds by seed | Speed | Peak MiB |\n" + "| --- " * 6 + "|")
    for name, runs in results.items():
        returns, seconds, memory = zip(*runs, strict=True)
        print(
            f"| {name} | {', '.join(f'{value:.0f}' for value in returns)} | {mean(returns):.0f} "
            f"| {', '.join(f'{value:.0f}' for value in seconds)} | {stock_seconds / mean(seconds):.2f}× "
            f"| {mean(memory):.0f} ({mean(memory) / stock_memory:.2f}×) |"
        )


if __name__ == "__main__":
    main()
