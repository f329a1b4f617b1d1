"""A million frames, then 80 collectors. It fails unless memory, threads, open files and processes stay flat."""

import gc
import multiprocessing
import re
import sys
import warnings

import gymnasium
import psutil
import torch
from workloads import WORKLOADS

from mps_transforms import make_collector, mps_ready

LASTING = re.compile("resource_tracker|torch_shm_manager")  # Python and PyTorch keep these until the program ends.


def usage(label):
    gc.collect()
    process = psutil.Process()
    children = [child for child in process.children(recursive=True) if not LASTING.search(str(child.cmdline()))]
    counts = {"threads": process.num_threads(), "open files": process.num_fds(), "processes": len(children)}
    print(f"{label}: {(mib := process.memory_info().rss / 2**20):.0f} MiB, {counts}", flush=True)
    return mib, counts


def assert_flat(before, after):
    assert after[0] - before[0] < 10 and after[1] == before[1], (before, after)


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.multiprocessing.set_sharing_strategy("file_system")  # The only one on macOS.
    tutorial = WORKLOADS["tutorial"]
    env = mps_ready(gymnasium.vector.SyncVectorEnv([tutorial.gym] * 20), device="mps", normalize=True)
    actor = tutorial.actor(env, "mps")
    for act_on in ("cpu", "device"):
        readings = []
        for index, _ in enumerate(
            make_collector(env, actor, act_on=act_on, frames_per_batch=1000, total_frames=500_000)
        ):
            if index in (49, 499):
                readings.append(usage(f"act_on={act_on}, {index + 1},000 frames"))
        assert_flat(*readings)

    readings = []
    for index in range(80):  # The first 30 let the allocator settle.
        multiprocessing.set_start_method("spawn" if index % 25 == 0 or sys.platform == "darwin" else "fork", force=True)
        workers = {} if index % 3 == 2 else {"num_collectors": 2, "sync": index % 3 == 0}
        collector = make_collector(env, actor, frames_per_batch=80, **workers)
        collector.next()
        collector.shutdown()
        del collector
        if index in (29, 79):
            readings.append(usage(f"{index + 1} collectors"))
    assert_flat(*readings)
    assert readings[1][1]["processes"] == 0


if __name__ == "__main__":
    main()
