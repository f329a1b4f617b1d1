"""The life and death of worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys

import psutil
import pytest
from device import DEVICE, START_METHOD
from kit import (
    Wide,
    assert_acted_by,
    collecting,
    linear_policy,
    ready,
)

from mps_transforms import make_collector

pytestmark = pytest.mark.usefixtures("start_method")


@pytest.mark.parametrize("sync", [True, False])
def test_a_worker_that_raises_shows_its_traceback(sync):
    collector = make_collector([Wide, lambda: Wide(fail_at=3)], frames_per_batch=4, sync=sync, device=DEVICE)
    with pytest.raises(RuntimeError, match=r"(?s)worker 1 failed.*in _step.*the simulator fell over"):
        for _ in range(10_000):
            collector.next()


def test_a_worker_that_cannot_start_is_named():
    parent = os.getpid()
    with pytest.raises(RuntimeError, match=r"(?s)worker 0 failed.*ZeroDivisionError"):
        make_collector(lambda: Wide(1 // (os.getpid() == parent)), frames_per_batch=4, num_collectors=2, device=DEVICE)


@pytest.mark.parametrize("sync", [True, False])
def test_a_killed_worker_is_named(sync):
    collector = make_collector(Wide, frames_per_batch=4, num_collectors=2, sync=sync, device=DEVICE)
    collector.next()
    os.kill(collector.procs[1].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="worker 1"):
        for _ in range(10_000):
            collector.next()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("ending", ["interrupted", "forgets shutdown"])
def test_a_program_that_ends_leaves_no_process(ending):
    program = f"""
import multiprocessing, time
from mps_transforms import make_collector
multiprocessing.set_start_method("{START_METHOD}", force=True)
collector = make_collector("CartPole-v1", frames_per_batch=20, num_collectors=2, device="{DEVICE}")
print(*(worker.pid for worker in collector.procs), flush=True)
for batch in collector:
    if {ending == "forgets shutdown"}:
        break
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        workers = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        if ending == "interrupted":
            process.send_signal(signal.SIGINT)
        process.wait(60)
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


class Closing(Wide):
    def __init__(self):
        super().__init__()
        self.closings, self.is_closed = 0, False

    def close(self, **kwargs):
        self.closings += 1
        super().close(**kwargs)


@pytest.mark.parametrize("sync", [True, False])
def test_ctrl_c_ends_the_workers_leaves_the_env_open_and_the_next_batch_goes_on(sync):
    def interrupt_once(batch):
        if (calls.append(1) or len(calls)) == 2:
            raise KeyboardInterrupt
        return batch

    env, policy, calls = ready(Closing()), linear_policy(3), []
    options = {"num_collectors": 2, "sync": sync, "postproc": interrupt_once, "track_policy_version": True}
    with collecting(env, policy, **options) as collector:
        first = collector.next()
        collector.update_policy_weights_()
        with pytest.raises(KeyboardInterrupt):
            collector.next()
        assert not multiprocessing.active_children() and env.base_env.closings == 0
        policy.module.weight.data.normal_()
        assert_acted_by(policy, batch := collector.next())
        assert batch["collector", "traj_ids"].min().item() > first["collector", "traj_ids"].max().item()
        assert collector.state_dict()["frames"] == 12 and batch["next", "policy_version"].eq(1).all()
    assert env.base_env.closings == 1
    with pytest.raises(RuntimeError, match="has been shut down"):
        collector.next()


def test_a_ctrl_c_between_batches_does_not_reach_the_workers():
    with collecting(Wide, num_collectors=1) as collector:
        collector.next()
        os.kill(worker := collector.procs[0].pid, signal.SIGINT)
        assert [collector.next().numel() for _ in range(3)] == [4] * 3 and collector.procs[0].pid == worker


def test_loops_share_the_workers_and_a_finished_run_can_be_rewound():
    with collecting(Wide, num_collectors=2, total_frames=12) as collector:
        start = collector.state_dict()
        assert next(iter(collector)).numel() == next(iter(collector)).numel() == 4
        assert len(list(collector)) == 1 and collector.next() is None
        collector.load_state_dict(start)
        assert len(list(collector)) == 3


@pytest.mark.parametrize("method", [START_METHOD, "spawn"])
def test_no_worker_outlives_a_killed_parent(method, tmp_path):
    (script := tmp_path / "program.py").write_text(f"""
import multiprocessing, time
from mps_transforms import make_collector

if __name__ == "__main__":
    multiprocessing.set_start_method("{method}", force=True)
    collector = make_collector("Pendulum-v1", frames_per_batch=4, num_collectors={2 if method == "fork" else 1})
    collector.next()
    print(collector._folder, *(worker.pid for worker in collector.procs), flush=True)
    time.sleep(300)
""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            folder, *ids = parent.stdout.readline().split()
            workers = [psutil.Process(int(word)) for word in ids]
        finally:
            parent.kill()
    _, left = psutil.wait_procs(workers, timeout=10)
    running = [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in running:
        worker.kill()
    assert workers and not running and not os.path.exists(folder)
