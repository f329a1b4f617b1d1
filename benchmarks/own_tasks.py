"""`mps-transforms ppo` with its default options on the tasks of `tasks.py`, beside a random policy.

usage: python benchmarks/own_tasks.py [--chart FILE]
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import gymnasium
from matplotlib.figure import Figure

TASKS, SEEDS = ("tasks:Reach-v0", "tasks:Catch-v0"), (0, 1, 2)


def random_return(task, episodes=1000):
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(task), episodes)
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    return mean(env.return_queue)


def train(task, seed):
    """The frames and the mean return of each batch."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "mps_transforms", "ppo", f"--env={task}", f"--seed={seed}", f"--out={out}"]
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=Path(__file__).parent, env=variables, check=True, stdout=subprocess.DEVNULL)
        rows = csv.DictReader(Path(out, "metrics.csv").read_text().splitlines())
        return [(int(row["frames"]), float(row["mean_return"])) for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart")
    chart, figure = parser.parse_args().chart, Figure(figsize=(9, 3.5), layout="constrained")
    print("| Task | Random | The last batch, by seed |\n| --- | --- | --- |")
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS)), strict=True):
        with ThreadPoolExecutor(2) as pool:
            curves = list(pool.map(train, [task] * len(SEEDS), SEEDS))
        for seed, curve in zip(SEEDS, curves, strict=True):
            axes.plot(*zip(*curve, strict=True), label=f"seed {seed}")
        axes.axhline(chance := random_return(task), color="grey", linestyle=":", label="random")
        axes.set(title=task, xlabel="Frames", ylabel="Mean return of training episodes")
        axes.legend()
        print(f"| {task} | {chance:.2f} | {', '.join(f'{curve[-1][1]:.2f}' for curve in curves)} |", flush=True)
    if chart:
        figure.savefig(chart, dpi=100)


if __name__ == "__main__":
    main()
