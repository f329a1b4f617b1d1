"""Worker processes. On Linux most tests fork, which starts in a moment; those marked `spawned` start as macOS does."""

import copy

import pytest
import softmps
import torch
from device import COUNTERS, CPU, DEVICE
from kit import (
    TUTORIAL,
    Wide,
    acting,
    assert_acted_by,
    assert_on,
    assert_same,
    collecting,
    linear_policy,
    on_cpu,
    ready,
    tutorial_actor,
)
from policies import EDITS, Editable
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import GymEnv, StepCounter

from mps_transforms import make_collector, mps_ready

pytestmark = pytest.mark.usefixtures("start_method")
spawned = pytest.mark.parametrize("start_method", ["spawn"], indirect=True)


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
            return data.set("device_use", torch.tensor([sum(softmps.counters().values()) if COUNTERS else 0]))

        return mps_ready(GymEnv(TUTORIAL), StepCounter(), mark, device=DEVICE, normalize=True, stats_frames=20)

    policy = tutorial_actor(ready())
    collector = make_collector(make, policy, frames_per_batch=20, num_collectors=workers, sync=sync, use_buffers=False)
    batch, state = collector.next(), collector.state_dict()["env_state_dict"]
    collector.shutdown()
    assert_on(batch)
    assert_acted_by(policy, batch, "loc")
    batch = on_cpu(batch)
    raw = batch["observation"] * state["transforms.2.scale"] + state["transforms.2.loc"]
    torch.testing.assert_close(raw[..., 1] ** 2 + raw[..., 3] ** 2, torch.ones(batch.shape).double(), atol=1e-5, rtol=0)
    assert batch["next", "device_use"].eq(0).all()


def test_policy_versions_count_updates_as_in_torchrl():
    collector = make_collector(
        ready(Wide), linear_policy(3), frames_per_batch=4, num_collectors=2, track_policy_version=True
    )
    versions = []
    for _ in range(3):
        versions.append(on_cpu(collector.next())["next", "policy_version"].unique().item())
        collector.update_policy_weights_()
    collector.shutdown()
    assert versions == [0, 1, 2]


def assert_each_step_acted_by(net, batch):
    with torch.no_grad():
        torch.testing.assert_close(batch["action"].cpu(), net(batch["observation"]).cpu(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", [DEVICE, CPU], ids=["device", "cpu"])
def test_a_network_that_is_no_submodule_is_followed(device):
    net = nn.Linear(3, 1, device=device)
    with collecting("Pendulum-v1", acting(lambda x: net(x)), num_collectors=1) as collector:
        for _ in range(2):
            net.weight.data.normal_()
            assert_each_step_acted_by(net, on_cpu(collector.next()).to(device))


def test_every_kind_of_edit_reaches_the_workers():
    with collecting("Pendulum-v1", acting(net := Editable()), num_collectors=2) as collector:
        for edit in EDITS.values():
            edit(collector.policy.module, 0.5)
            assert_each_step_acted_by(net, collector.next())
        collector.policy = other = linear_policy(3)
        assert_acted_by(other, collector.next())


def test_each_worker_may_have_a_policy_weights_and_a_version_of_its_own():
    policies, other = [linear_policy(3), linear_policy(3)], linear_policy(3, CPU)
    options = {"policy_factory": [lambda: policies[0], lambda: policies[1]], "track_policy_version": True}
    with collecting("Pendulum-v1", num_collectors=2, **options) as collector:
        saved = collector.state_dict()
        collector.update_policy_weights_(other, worker_ids=1)
        batch = collector.next()
        assert_acted_by(policies[0], batch[0]), assert_acted_by(other, batch[1])
        assert collector.worker_policy_versions() == {0: 0, 1: 1} and collector.policy_version is None
        assert batch["next", "policy_version"][:, 0].tolist() == collector.map_fn("get_policy_version") == [0, 1]
        collector.update_policy_weights_({0: TensorDict.from_module(other)})
        assert_acted_by(other, collector.next())
        collector.load_state_dict(saved)
        assert not any(policy.module.weight.cpu().equal(other.module.weight) for policy in policies)
        assert not policies[0].module.weight.equal(policies[1].module.weight) and collector.policy_version == 0


def test_what_workers_cannot_do_is_refused_by_name():
    with collecting(Wide, linear_policy(3), num_collectors=2) as collector:
        with pytest.raises(ValueError, match=r"share one policy.*policy_factory=\["):
            collector.update_policy_weights_(linear_policy(3), worker_ids=[0])
        with pytest.raises(ValueError, match=r"worker_ids=2 .*\[0, 1\]"):
            collector.update_policy_weights_(worker_ids=2)
        with pytest.raises(TypeError, match=r"can't be copied.*state_dict"):
            copy.deepcopy(collector)


@pytest.mark.parametrize("sync", [True, False])
def test_a_new_output_of_the_policy_is_in_the_next_batch(sync):
    policy = TensorDictSequential(linear_policy(3))
    with collecting(Wide, policy, num_collectors=1, sync=sync, total_frames=12) as collector:
        collector.next()
        policy.append(TensorDictModule(nn.Linear(3, 2, device=DEVICE), ["observation"], ["value"]))
        assert [batch["value"].shape[-1] for batch in collector] == [2, 2]
