"""A real local Ray, on loopback only."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from device import DEVICE
from kit import TUTORIAL, Wide, assert_acted_by, assert_on, linear_policy, on_cpu, tutorial_actor

from mps_transforms import make_collector, mps_ready

pytestmark = pytest.mark.xdist_group("ray")


def ray_processes():
    """The command line of each live descendant, less Python's and PyTorch's helpers, which last as long as we do."""
    found = {}
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # On macOS a zombie has no command line.
            command = " ".join(child.cmdline())
            if child.status() != "zombie" and not re.search("resource_tracker|torch_shm_manager", command):
                found[child] = command
    return found


def test_with_no_address_a_local_ray_starts_on_loopback_and_ends_with_the_collector():
    import ray

    env = mps_ready(TUTORIAL, device=DEVICE, normalize=True, stats_frames=20)
    policy = tutorial_actor(env)
    options = {"remote_configs": [{"num_cpus": 1}] * 2, "collector_kwargs": [{}, {"compact_obs": False}]}
    options |= {"update_after_each_batch": True, "max_weight_update_interval": 5, "use_env_creator": True}
    options |= {"policy_device": ["cpu", "cpu"], "track_policy_version": True}
    collector = make_collector(env, policy, frames_per_batch=20, num_collectors=2, backend="ray", **options)
    try:
        for _ in range(3):
            batch = collector.next()
            assert_on(batch)
            assert_acted_by(policy, batch, "loc")
            next(policy.parameters()).data.normal_()
        assert batch.shape == (2, 10) and not batch[0]["observation"].equal(batch[1]["observation"])
        raw = on_cpu(batch)["observation"] * env.transform[0].scale + env.transform[0].loc
        assert (raw[..., 1] ** 2 + raw[..., 3] ** 2 - 1).abs().max() < 1e-5
        assert collector.state_dict()["frames"] == 60

        policy.module[0].module[1] = torch.nn.Sigmoid()
        collector.update_policy_weights_(worker_ids=1)
        assert_acted_by(policy, batch := collector.next(), "loc")
        assert batch["next", "policy_version"][:, 0].tolist() == [0, 1] and collector.local_policy() is policy
        with pytest.raises(RuntimeError, match="add_collectors"):
            collector.add_collectors([Wide], 1, None, [{}], [{}])

        started = ray_processes()
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert not any("dashboard.py" in command for command in started.values())
        peers = {link.raddr.ip for process in started for link in process.net_connections() if link.raddr}
        assert peers <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

        os.kill(ray.get(collector.remote_collectors[1].__ray_call__.remote(lambda self: os.getpid())), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="worker 1 died"):
            collector.next()
    finally:
        collector.shutdown()
    assert not ray.is_initialized() and not psutil.wait_procs(started, timeout=30)[1]


def test_with_an_address_it_joins_that_cluster_and_leaves_it_running():
    import ray

    from mps_transforms._collectors.on_ray import ray_on_loopback

    head = """
import ray, sys
from mps_transforms._collectors.on_ray import local_ray
with local_ray(2) as options:
    print("address", ray.init(**options).address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", head], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]
        assert address.startswith("127.0.0.1:")
        policy = linear_policy(3)
        with ray_on_loopback():
            options = {"backend": "ray", "sync": False, "ray_init_config": {"address": address}, "device": DEVICE}
            collector = make_collector([Wide, lambda: Wide(fail_at=50)], policy, frames_per_batch=4, **options)
        try:
            assert_acted_by(policy, collector.next())
            policy.module.weight.data.zero_()
            assert any(collector.next()["action"].eq(policy.module.bias).all() for _ in range(4))
            with pytest.raises(RuntimeError, match=r"(?s)worker 1 failed.*the simulator fell over"):
                for _ in range(10_000):
                    assert_on(collector.next())
        finally:
            collector.shutdown()
        assert not ray.is_initialized() and cluster.poll() is None


def test_workers_inside_a_worker_are_refused():
    with pytest.raises(ValueError, match="num_workers_per_collector"):
        make_collector(Wide, frames_per_batch=4, backend="ray", num_workers_per_collector=2)
