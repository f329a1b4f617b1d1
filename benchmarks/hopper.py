"""The frames that `ppo --env Hopper-v5 --preset wide` needs for a return of 2,500, on the CPU.

A run is stopped once its last 100 training episodes average that.

usage: python benchmarks/hopper.py [--seeds 0 1 ...] [--out runs/hopper] [--keep] [--chart FILE]
"""

import argparse
import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

TARGET, WINDOW = 2500, 100
COMMAND = [sys.executable, "-m", "mps_transforms"]


def curve(folder):
    """After each batch, the frames so far and the mean return of the last episodes."""
    returns, points = [], {}
    if (file := folder / "metrics.csv").exists():
        for row in csv.DictReader(file.read_text().splitlines()):
            returns += [float(row["mean_return"] or 0)] * int(row["episodes"])
            points[int(row["frames"])] = sum(returns[-WINDOW:]) / max(1, len(returns[-WINDOW:]))
    return points


def reached(folder):
    return next((frames for frames, mean in curve(folder).items() if mean >= TARGET), None)


def train(seed, folder):
    (folder / "metrics.csv").unlink(missing_ok=True)
    options = f"ppo --env Hopper-v5 --preset wide --device cpu --overwrite --seed {seed} --out".split()
    with subprocess.Popen([*COMMAND, *options, folder], env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while process.poll() is None and not reached(folder):
            time.sleep(2)
        process.send_signal(signal.SIGTERM)


def draw(folders, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Millions of frames", ylabel=f"Mean return of the last {WINDOW} episodes")
    for seed, folder in folders.items():
        points = curve(folder)
        axes.plot([frames / 1e6 for frames in points], list(points.values()), label=f"seed {seed}")
    axes.axhline(TARGET, color="grey", linestyle=":")
    axes.set_title("ppo --env Hopper-v5 --preset wide")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(6)))
    parser.add_argument("--out", type=Path, default=Path("runs/hopper"))
    parser.add_argument("--keep", action="store_true", help="read the runs that are there, and train none")
    parser.add_argument("--chart")
    args = parser.parse_args()
    folders = {seed: args.out / str(seed) for seed in args.seeds}
    for seed, folder in {} if args.keep else folders.items():
        train(seed, folder)
    print(f"| Seed | Frames to {TARGET:,} | Mean of 10 deterministic episodes at the end |\n| --- | --- | --- |")
    for seed, folder in folders.items():
        played = float(subprocess.check_output([*COMMAND, "play", folder], text=True).split()[-1])
        frames = f"{reached(folder):,}" if reached(folder) else f"not within {max(curve(folder)):,}"
        print(f"| {seed} | {frames} | {played:,.0f} |", flush=True)
    if args.chart:
        draw(folders, args.chart)


if __name__ == "__main__":
    main()
