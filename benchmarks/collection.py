"""Collection side by side. Each contender has a process of its own and one thread, and they take turns.

usage: python benchmarks/collection.py [--workloads NAME ...] [--repeats 9] [--chart FILE]
"""

import argparse
import contextlib
import math
import multiprocessing
import resource
import sys
import time
import warnings
from statistics import median

import torch
from contenders import CONTENDERS
from workloads import WORKLOADS

COUNTS = ("waits", "uploads", "downloads", "bytes_up", "bytes_down")


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def serve(pipe, make, workload, frames, options):
    """Time a batch for each `True` that arrives. After a `False`, report the peak memory and one batch's traffic."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    collect = make(workload, frames, **options)
    collect()
    pipe.send("ready")
    while pipe.recv():
        start = time.process_time()
        collect()
        pipe.send(time.process_time() - start)
    memory = peak_mib()
    pipe.send((memory, traffic_of(collect)))


def traffic_of(collect):
    if sys.platform != "darwin":
        import softmps

        with softmps.traffic() as spent:
            collect()
        return spent
    from mps_transforms import watch_transfers

    with watch_transfers() as seen:
        collect()
    return {name: getattr(seen, name) for name in COUNTS}


def race(entries, repeats):
    """For each name in `entries`, given with `serve`'s arguments: its times, its peak memory and its traffic."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as running:
        for name, arguments in entries.items():
            pipes[name], theirs = context.Pipe()
            (process := context.Process(target=serve, args=(theirs, *arguments))).start()
            running.callback(process.join)
            running.callback(process.terminate)
            theirs.close()
            pipes[name].recv()

        def ask(pipe, question):
            pipe.send(question)
            return pipe.recv()

        turns = [{name: ask(pipe, True) for name, pipe in pipes.items()} for _ in range(repeats)]
        return {name: ([turn[name] for turn in turns], *ask(pipe, False)) for name, pipe in pipes.items()}


def draw(speeds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(2, 2).flat, speeds.items(), strict=False):
        colours = ["tab:blue" if name.startswith("mps-") else "darkgrey" for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="%.2f×", padding=2)
        axes.set(title=title, xlim=(0, max(bars.values()) * 1.2))
        axes.invert_yaxis()
    figure.suptitle("Speed of collection on one CPU thread, against stock TorchRL")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--chart")
    args = parser.parse_args()
    columns = "Workload", "Collector", "Frames/s", "Speed (range)", "Waits", "Copies", "Bytes", "Peak MiB"
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    speeds = {}
    for title in args.workloads:
        workload = WORKLOADS[title]
        frames = math.ceil(1000 / workload.envs) * workload.envs
        entries = {
            name: (make, workload, frames, more) for name, make, more, only in CONTENDERS if title in (only or [title])
        }
        results = race(entries, args.repeats)
        for name, (seconds, memory, spent) in results.items():
            ratios = [stock / own for stock, own in zip(results[CONTENDERS[0][0]][0], seconds, strict=True)]
            timing = f"{frames / median(seconds):,.0f} | {median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
            if name.endswith("on mps"):
                timing = "– | –"  # Processor time leaves a GPU's out, and the software device's means nothing.
            else:
                speeds.setdefault(title, {})[name] = median(ratios)
            copies, size = spent["uploads"] + spent["downloads"], spent["bytes_up"] + spent["bytes_down"]
            traffic = f"{spent['waits'] / frames:.3g} | {copies / frames:.3g} | {size / frames:,.0f}"
            print(f"| {title} | {name} | {timing} | {traffic} | {memory:,.0f} |", flush=True)
    if args.chart:
        draw(speeds, args.chart)


if __name__ == "__main__":
    main()
