"""Worker processes. Most tests fork, which starts in a moment; those marked `spawned` start as macOS does."""

import multiprocessing
import os
import signal
import subprocess
import sys
import warnings

import psutil
import pytest
import softmps
import torch
from device import CPU, DEVICE, SOFTWARE
from kit import TUTORIAL, Wide, assert_on, assert_same, linear_policy, on_host, tutorial_actor, tutorial_env
from test_single import assert_acted_by
from torchrl.envs import CatFrames, GymEnv, ParallelEnv, SerialEnv, StepCounter, VecNormV2

from mps_transforms import make_collector, mps_ready

pytestmark = pytest.mark.usefixtures("start_method")
spawned = pytest.mark.parametrize("start_method", ["spawn"], indirect=True)


def ready(env=TUTORIAL, *transforms, **kwargs):
    return mps_ready(env, *transforms, device=DEVICE, stats_frames=20, **kwargs)


@pytest.mark.parametrize("sync", [True, False], ids=["sync", "async"])
@pytest.mark.parametrize("policy_on", [CPU, DEVICE], ids=["policy-cpu", "policy-device"])
@pytest.mark.parametrize("batch_on", [CPU, DEVICE], ids=["batch-cpu", "batch-device"])
@pytest.mark.parametrize("random_frames", [0, 20])
def test_every_placement(sync, policy_on, batch_on, random_frames):
    policy = linear_policy(device=policy_on)
    options = {"storing_device": batch_on, "init_random_frames": random_frames, "sync": sync}
    collector = make_collector(ready(normalize=True), policy, frames_per_batch=20, num_collectors=2, **options)
    first = collector.next()
    copy = first.clone()
    if not random_frames:
        assert_acted_by(policy, first)
    for _ in range(2):
        policy.module.weight.data.normal_()
        batch = collector.next()
        for _ in range(0 if sync else 50):  # An asynchronous worker lags by the batch that it had started.
            if torch.allclose(
                policy(batch.to(policy_on).exclude("action"))["action"].cpu(), batch["action"].cpu(), atol=1e-4
            ):
                break
            batch = collector.next()
        assert_on(batch, batch_on)
        assert batch.shape == ((2, 10) if sync else (20,))
        assert_acted_by(policy, batch)
    collector.shutdown()
    assert_same(first, copy)


@spawned
@pytest.mark.parametrize(("sync", "workers"), [(True, 2), (False, 1)], ids=["sync", "async"])
def test_spawned_workers_run_the_tutorials_actor_on_the_parents_statistics_without_the_device(sync, workers):
    def make():
        def mark(data):
            return data.set("device_use", torch.tensor([sum(softmps.counters().values()) if SOFTWARE else 0]))

        return mps_ready(GymEnv(TUTORIAL), StepCounter(), mark, device=DEVICE, normalize=True, stats_frames=20)

    policy = tutorial_actor(ready())
    collector = make_collector(make, policy, frames_per_batch=20, num_collectors=workers, sync=sync, use_buffers=False)
    batch, state = collector.next(), collector.state_dict()["env_state_dict"]
    collector.shutdown()
    assert_on(batch)
    assert_acted_by(policy, batch, "loc")
    batch = on_host(batch)
    raw = batch["observation"] * state["transforms.0.scale"] + state["transforms.0.loc"]
    torch.testing.assert_close(raw[..., 1] ** 2 + raw[..., 3] ** 2, torch.ones(batch.shape).double(), atol=1e-5, rtol=0)
    assert batch["next", "device_use"].eq(0).all()


@pytest.mark.parametrize(
    "env",
    [
        lambda: TUTORIAL,
        tutorial_env,
        lambda: [tutorial_env, lambda: GymEnv(TUTORIAL, device=DEVICE)],
        lambda: ready(SerialEnv(2, tutorial_env), StepCounter(), normalize=True),
        lambda: ready(ParallelEnv(2, tutorial_env), normalize=True),
    ],
    ids=["id", "env", "functions", "serial", "parallel"],
)
def test_workers_have_different_seeds_and_a_run_repeats(env):
    batches = []
    for _ in range(2):
        torch.manual_seed(0)
        collector = make_collector(env(), frames_per_batch=16, num_collectors=2, device=DEVICE)
        batches.append(on_host(collector.next()).select("action"))
        starts = on_host(collector.next())["observation"].flatten(1)
        collector.shutdown()
    assert_same(*batches)
    assert not batches[0][0]["action"].equal(batches[0][1]["action"]) and not starts[0].equal(starts[1])


def test_new_statistics_and_loaded_states_reach_the_workers():
    env, policy = ready(Wide, normalize=["observation"]), linear_policy(3)
    saved = make_collector(env, policy, frames_per_batch=4).state_dict()
    saved["env_state_dict"]["transforms.0.loc"][1] = -6
    saved["policy_state_dict"]["module.weight"].zero_()
    saved["traj_pool"] = {name: count + 100 for name, count in saved["traj_pool"].items()}
    collector = make_collector(env, policy, frames_per_batch=4, num_collectors=2)
    assert collector.next()["next", "observation"][..., 1].eq(0).all()
    collector.load_state_dict(saved)
    batch = collector.next()
    assert batch["next", "observation"][..., 1].eq(10).all() and batch["action"].eq(policy.module.bias).all()
    assert [collector.next() for _ in range(2)][-1]["collector", "traj_ids"].min().item() > 100
    make_collector(env, policy, frames_per_batch=4).load_state_dict(collector.state_dict())
    collector.shutdown()


def test_only_a_change_that_workers_miss_gives_a_warning():
    env = ready()
    policy = tutorial_actor(env)
    collector = make_collector(env, policy, frames_per_batch=4, num_collectors=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Workers follow")
        policy.get_dist(collector.next()).log_prob(env.action_spec.zero()).sum().backward()
        collector.next()
    policy.eval()
    with pytest.warns(UserWarning, match=r"miss the change to policy\.training"):
        collector.next()
    collector.shutdown()
    with pytest.warns(UserWarning, match="VecNormV2 keeps updating"):
        collector = make_collector(ready(Wide, VecNormV2(["observation"])), frames_per_batch=4, num_collectors=1)
    assert_on(collector.next())
    collector.shutdown()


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
multiprocessing.set_start_method("fork", force=True)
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


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_a_function_may_put_float64_members_of_a_batch_on_the_device(kind):
    def make():
        return kind(2, lambda: GymEnv(TUTORIAL, device=DEVICE))

    for workers in (None, 1):
        collector = make_collector(make, linear_policy(), frames_per_batch=8, num_collectors=workers, device=DEVICE)
        assert_on(collector.next())
        collector.shutdown()


def test_policy_versions_count_updates_as_in_torchrl():
    collector = make_collector(
        ready(Wide), linear_policy(3), frames_per_batch=4, num_collectors=2, track_policy_version=True
    )
    versions = []
    for _ in range(3):
        versions.append(on_host(collector.next())["next", "policy_version"].unique().item())
        collector.update_policy_weights_()
    collector.shutdown()
    assert versions == [0, 1, 2]


def test_each_worker_stacks_its_own_frames():
    env = ready(Wide, CatFrames(2, -1, [("sensors", "near")]), normalize=["observation"])
    collector = make_collector(env, frames_per_batch=4, num_collectors=2)
    collector.next()
    collector.load_state_dict(collector.state_dict())
    assert collector.next()["sensors", "near"][0, 0].tolist() == pytest.approx([1.1, 1.1, 2.1, 2.1])
    collector.shutdown()
