"""The time to a trained Hopper, with `mps-transforms ppo --preset wide` and with Stable-Baselines3's PPO.

A run ends when its last 100 training episodes average 2,500, or after 2.5 million frames. Both libraries train on the
CPU, with all cores. The two runs of a seed take turns: one process is paused while the other runs, so that a change in
the machine's speed affects both alike. A run's seconds include its start-up, and leave out its pauses.

usage: python benchmarks/hopper.py [--seeds 0 1 ...] [--out runs/hopper] [--keep] [--chart FILE]
"""

import argparse
import collections
import contextlib
import csv
import json
import math
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ppo_commands import OURS, PEER, ppo_command
from turns import take_turns

TARGET_RETURN = 2500
EPISODES = 100
MAX_FRAMES = 2_500_000
TURN_SECONDS = 0.5

COLOURS = {OURS: "tab:blue", PEER: "tab:orange"}


class Point(NamedTuple):
    """A run's progress after one batch."""

    seconds: float
    frames: int
    mean_return: float


class Run:
    """A training process, and the curve that its `metrics.csv` has shown so far."""

    def __init__(self, library, options, folder):
        self.process = subprocess.Popen(ppo_command(library, options, folder), stdout=subprocess.DEVNULL)
        self.curve = []
        self._metrics_file = Path(folder, "metrics.csv")
        self._returns = collections.deque(maxlen=EPISODES)

    def read_new_rows(self, seconds):
        """Add a point at `seconds` for each new row.

        A row has only the mean return of a batch's episodes, so that mean stands in for each of those episodes.
        """
        if self.process.poll() is not None:
            raise SystemExit(f"{self.process.args} ended early, with the status {self.process.returncode}.")
        if not self._metrics_file.exists():
            return
        whole_lines, _, _ = self._metrics_file.read_text().rpartition("\n")
        rows = list(csv.DictReader(whole_lines.splitlines()))
        for row in rows[len(self.curve) :]:
            if self.is_over():
                return
            if row["mean_return"]:
                self._returns.extend([float(row["mean_return"])] * int(row["episodes"]))
            mean_return = sum(self._returns) / max(1, len(self._returns))
            self.curve.append(Point(seconds, int(row["frames"]), mean_return))

    def is_over(self):
        return bool(self.curve) and (is_trained(self.curve) or self.curve[-1].frames >= MAX_FRAMES)

    def stop(self):
        self.process.terminate()
        self.process.wait()


def is_trained(curve):
    return curve[-1].mean_return >= TARGET_RETURN


def race(seed):
    """Train with both libraries, and return the curve of each."""
    options = {"env": "Hopper-v5", "preset": "wide", "seed": seed}
    with contextlib.ExitStack() as cleanup:
        runs = {}
        for library in (OURS, PEER):
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            runs[library] = Run(library, options, folder)
            cleanup.callback(runs[library].stop)
        seconds = collections.Counter()  # `take_turns` adds each turn to this, by process id.

        def read_progress():
            """Extend the curves, and return the process ids of the runs that must go on."""
            for run in runs.values():
                run.read_new_rows(seconds[run.process.pid])
            return [run.process.pid for run in runs.values() if not run.is_over()]

        take_turns(read_progress, TURN_SECONDS, seconds)
    return {name: run.curve for name, run in runs.items()}


def print_table(curves):
    """Print each run's frames and seconds. A run that never reached the target counts as the slowest in a median."""
    print(f"| Seed | {' | '.join(map(str, curves))} | Median |\n" + "| --- " * (len(curves) + 2) + "|")
    for name in (PEER, OURS):
        own_curves = [by_library[name] for by_library in curves.values()]
        frames = [curve[-1].frames / 1e6 if is_trained(curve) else math.inf for curve in own_curves]
        seconds = [curve[-1].seconds if is_trained(curve) else math.inf for curve in own_curves]
        for unit, values, style in (("millions of frames", frames, ".2f"), ("seconds", seconds, ".0f")):
            cells = ["never" if value == math.inf else format(value, style) for value in [*values, median(values)]]
            print(f"| {name}, {unit} | {' | '.join(cells)} |")


def draw(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Seconds", ylabel=f"Mean return of the last {EPISODES} episodes")
    legend = {}
    for by_library in curves.values():
        for name, curve in by_library.items():
            seconds, _, returns = zip(*curve, strict=True)
            (legend[name],) = axes.plot(seconds, returns, color=COLOURS[name], linewidth=1)
    axes.axhline(TARGET_RETURN, color="grey", linestyle=":")
    axes.set_title(f"PPO on Hopper-v5, {len(curves)} seeds of each library")
    axes.legend(legend.values(), legend.keys(), loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--out", type=Path, default=Path("runs/hopper"), help="where each seed's curves are saved")
    parser.add_argument("--keep", action="store_true", help="train only the seeds that have no saved curves")
    parser.add_argument("--chart")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    curves = {}
    for seed in args.seeds:
        file = args.out / f"{seed}.json"
        if not (args.keep and file.exists()):
            file.write_text(json.dumps(race(seed)))
        saved = json.loads(file.read_text())
        curves[seed] = {name: [Point(*point) for point in curve] for name, curve in saved.items()}
    print_table(curves)
    if args.chart:
        draw(curves, args.chart)


if __name__ == "__main__":
    main()
