"""Collection side by side. Each contender has a process of its own and one thread, and they take turns.

usage: python benchmarks/collection.py [--workloads NAME ...] [--repeats 3] [--chart FILE]
"""

import argparse
import contextlib
import math
import multiprocessing
import resource
import sys
import time
import warnings
from statistics import mean

import torch
from contenders import CONTENDERS
from turns import take_turns
from workloads import WORKLOADS

COUNTS = ("waits", "uploads", "downloads", "bytes_up", "bytes_down")


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def serve(pipe, make, workload, frames, options):
    """Warm up and report one batch's traffic. Then, once told to, report each batch's time and the peak memory."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    collect = make(workload, frames, **options)
    collect()
    pipe.send(traffic_of(collect))
    pipe.recv()
    while True:
        start = time.process_time()
        for _ in range(batches := max(1, 200 // frames)):
            collect()
        pipe.send(((time.process_time() - start) / batches, peak_mib()))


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


def race(entries, repeats, timed=lambda name: True):
    """For each name in `entries`, given with `serve`'s arguments: its times, its peak memory and its traffic.

    All keep collecting until the slowest has `repeats` batches. One that isn't `timed` collects one, for its memory.
    """
    context, pipes, pids, traffic = multiprocessing.get_context("spawn"), {}, {}, {}
    reports = {name: [] for name in entries}
    with contextlib.ExitStack() as cleanup:
        for name, arguments in entries.items():
            pipes[name], theirs = context.Pipe()
            (process := context.Process(target=serve, args=(theirs, *arguments))).start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            theirs.close()
            pids[name], traffic[name] = process.pid, pipes[name].recv()

        def running():
            for name, pipe in pipes.items():
                while pipe.poll():
                    reports[name].append(pipe.recv())
            if all(len(batches) >= (repeats if timed(name) else 1) for name, batches in reports.items()):
                return []
            return [pid for name, pid in pids.items() if timed(name) or not reports[name]]

        for pipe in pipes.values():
            pipe.send("go")
        take_turns(running)
    return {name: ([seconds for seconds, _ in each], each[-1][1], traffic[name]) for name, each in reports.items()}


def draw(speeds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 13), layout="constrained")
    for place, (title, bars) in enumerate(speeds.items(), 1):
        axes = figure.add_subplot(math.ceil(len(speeds) / 2), 2, place)
        colours = ["tab:blue" if name.startswith("mps-") else "darkgrey" for name in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt="%.2f×", padding=2)
        axes.set(title=title, xlim=(0, max(bars.values()) * 1.4))
        axes.invert_yaxis()
    figure.suptitle("Speed of collection on one CPU thread, against stock TorchRL")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart")
    args = parser.parse_args()
    columns = (
        "Workload",
        "Collector",
        "Frames/s (range)",
        "Against stock",
        "Against SB3",
        "Waits",
        "Copies",
        "Bytes",
        "Peak MiB",
    )
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    speeds = {}
    for title in args.workloads:
        workload = WORKLOADS[title]
        frames = math.ceil(workload.frames / workload.envs) * workload.envs
        entries = {
            name: (make, workload, frames, more) for name, make, more, only in CONTENDERS if title in (only or [title])
        }
        # Processor time leaves a GPU's work out, and the software device's means nothing.
        results = race(entries, args.repeats, timed := lambda name: not name.endswith("on mps"))
        stock, peer = (mean(results[name][0]) for name in (CONTENDERS[0][0], "Stable-Baselines3"))
        for name, (seconds, memory, spent) in results.items():
            timing = "– | – | –"
            if timed(name):
                speeds.setdefault(title, {})[name] = speed = stock / mean(seconds)
                rates = f"{frames / mean(seconds):,.0f} ({frames / max(seconds):,.0f}–{frames / min(seconds):,.0f})"
                timing = f"{rates} | {speed:.2f}× | {peer / mean(seconds):.2f}×"
            copies, size = spent["uploads"] + spent["downloads"], spent["bytes_up"] + spent["bytes_down"]
            traffic = f"{spent['waits'] / frames:.3g} | {copies / frames:.3g} | {size / frames:,.0f}"
            print(f"| {title} | {name} | {timing} | {traffic} | {memory:,.0f} |", flush=True)
    if args.chart:
        draw(speeds, args.chart)


if __name__ == "__main__":
    main()
