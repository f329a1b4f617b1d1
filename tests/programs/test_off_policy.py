import time

import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import TUTORIAL, Wide, assert_acted_by, assert_on, linear_policy
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import SerialEnv

from mps_transforms import SafeDeviceCast, make_collector, mps_ready, ready_buffer, watch_transfers


def buffer_of(storage=LazyTensorStorage, **kwargs):
    return TensorDictReplayBuffer(storage=storage(200), transform=SafeDeviceCast(DEVICE), batch_size=8, **kwargs)


def collecting(policy, **kwargs):
    return make_collector(mps_ready(TUTORIAL, device=DEVICE), policy, frames_per_batch=20, **kwargs)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize(
    "options", [{}, {"extend_buffer": False}, {"num_collectors": 2}, {"act_on": "device"}], ids=str
)
def test_data_is_stored_on_the_cpu_and_sampled_on_the_device(storage, options):
    buffer, policy = buffer_of(storage), linear_policy()
    collector = collecting(policy, replay_buffer=buffer, total_frames=40, **options)
    with traffic() as spent:
        assert list(collector) == [None, None] or not options.get("extend_buffer", True)
    collector.shutdown()
    assert spent["uploads"] == 0 or "act_on" in options
    stored = buffer.storage[:]
    assert (len(buffer), stored["observation"].device, stored["observation"].dtype) == (40, CPU, torch.float32)
    assert_on(sample := buffer.sample())
    assert_acted_by(policy, sample)


def test_a_storage_on_disk_works_while_it_is_watched():
    collector = collecting(None, replay_buffer=(buffer := buffer_of(LazyMemmapStorage)))
    with watch_transfers():
        collector.next()
        assert_on(buffer[:4])


def test_priorities_computed_on_the_device_update():
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=1.0, beta=1.0, storage=LazyTensorStorage(20), transform=SafeDeviceCast(DEVICE), batch_size=200
    )
    collecting(None, replay_buffer=buffer).next()
    assert_on(sample := buffer.sample())
    sample["td_error"] = (sample["index"] == 7).float() * 1e6
    buffer.update_tensordict_priority(sample)
    assert buffer.sample()["index"].eq(7).float().mean().item() > 0.95


@pytest.mark.only_on("mps")
def test_a_prefetching_buffer_is_refused_and_its_repair_works():
    batch = collecting(None, storing_device="cpu").next()
    (buffer := buffer_of(prefetch=2)).extend(batch)
    with pytest.raises(RuntimeError, match=r"one thread.*ready_buffer\(buffer\)"):
        for _ in range(3):
            buffer.sample()
    assert_on(ready_buffer(buffer, DEVICE).sample())


@pytest.mark.only_on("mps", "cuda")
def test_a_background_thread_is_refused_for_an_actor_on_the_device():
    with pytest.raises(RuntimeError, match=r"second thread.*act_on='cpu'"):
        collecting(linear_policy(), replay_buffer=buffer_of(), act_on="device").start()


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize(("device", "workers"), [(CPU, None), (DEVICE, 1)], ids=["thread", "worker"])
def test_start_collects_in_the_background_and_takes_new_weights(device, workers):
    buffer, policy = buffer_of(), linear_policy(device=device)
    collector = collecting(policy, replay_buffer=buffer, num_collectors=workers)
    collector.start()
    policy.module.weight.data.normal_()
    collector.update_policy_weights_()
    enough = buffer.write_count + 300
    while buffer.write_count < enough:
        time.sleep(0.02)
    collector.async_shutdown()
    assert_on(sample := buffer.sample())
    assert_acted_by(policy, sample)


@pytest.mark.usefixtures("start_method")
def test_workers_fill_a_storage_with_a_time_dimension():
    buffer = buffer_of(lambda size: LazyTensorStorage(size, ndim=2))
    collector = make_collector(
        lambda: SerialEnv(2, Wide), replay_buffer=buffer, frames_per_batch=8, num_collectors=1, device=DEVICE
    )
    collector.next()
    collector.shutdown()
    assert_on(buffer.sample())
    assert buffer[:].shape == (2, 4)
