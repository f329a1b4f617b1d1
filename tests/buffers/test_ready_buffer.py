import copy
import io
import pickle
import sys
import threading

import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import ROUNDING, assert_on, assert_same, collecting, linear_policy, ready
from tensordict import TensorDict, tensorclass
from tensordict.nn import TensorDictModule
from torchrl import data as rl
from torchrl import envs
from torchrl.envs.transforms import ModuleTransform

from mps_transforms import SafeDeviceCast, ready_buffer

STORAGES = {
    "list": lambda: rl.ListStorage(100),
    "list on the device": lambda: rl.ListStorage(100, device=DEVICE),
    "tensor": lambda: rl.LazyTensorStorage(100),
    "tensor on the device": lambda: rl.LazyTensorStorage(100, device=DEVICE),
    "auto": lambda: rl.LazyTensorStorage(100, device="auto"),
    "memmap": lambda: rl.LazyMemmapStorage(100),
}
SAMPLERS = {
    "random": rl.RandomSampler,
    "without replacement": rl.SamplerWithoutReplacement,
    "prioritised": lambda: rl.PrioritizedSampler(100, 0.7, 0.5),
    "slices": lambda: rl.SliceSampler(slice_len=2, traj_key="episode"),
    "prioritised slices": lambda: rl.PrioritizedSliceSampler(100, 0.7, 0.5, slice_len=2, traj_key="episode"),
}


def frames(count=12, device=CPU):
    steps = torch.arange(count)
    done = (steps % 6 == 5).unsqueeze(-1)
    following = {"reward": steps.float().unsqueeze(-1), "done": done, "terminated": done, "truncated": done & False}
    entries = {"observation": steps.outer(torch.arange(3)) / 7, "episode": steps // 6, "next": following}
    return TensorDict(entries, [count]).to(device)


def buffer_with(storage=None, **options):
    options = {"batch_size": 4, "generator": torch.Generator().manual_seed(0)} | options
    return rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(100) if storage is None else storage, **options)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES)
def test_samples_are_those_of_stock_torchrl_on_the_cpu(storage, sampler):
    if "list" in storage and "slices" in sampler:
        sampler = "prioritised" if "prioritised" in sampler else "random"  # TorchRL slices only tensor storages.
    samples = []
    for device in (CPU, DEVICE):
        if device is CPU:
            buffer = buffer_with(STORAGES[storage.split()[0]](), sampler=SAMPLERS[sampler]())
        else:
            buffer = ready_buffer(buffer_with(STORAGES[storage](), sampler=SAMPLERS[sampler]()), DEVICE)
        torch.manual_seed(0)
        buffer.extend(frames(device=device))
        first = buffer.sample()
        buffer.update_tensordict_priority(first.set("td_error", first["next", "reward"].squeeze(-1) * 9))
        samples.append([first, buffer.sample(), buffer.sample()])
    for theirs, ours in zip(*samples, strict=True):
        assert_on(ours)
        assert_same(ours, theirs)


@pytest.mark.parametrize("storage", STORAGES)
def test_frames_go_in_by_extend_add_and_assignment(storage):
    buffer, given = ready_buffer(rl.ReplayBuffer(storage=STORAGES[storage]()), DEVICE), frames(device=DEVICE)
    buffer.extend(given[:3])
    buffer.extend(frames()[3:5])
    buffer.add(given[0])
    buffer[5] = given[5]  # An unaligned download, in stock TorchRL.
    buffer[torch.tensor([1, 2], device=DEVICE)] = given[1:3]
    assert_same(buffer[:6].contiguous(), given[:6])
    assert_on(given)
    assert set(given.keys()) == set(frames().keys())


def test_a_column_is_read_and_written_without_the_rest():
    buffer = ready_buffer(buffer_with(), DEVICE)
    buffer.extend(frames())
    buffer.set_(("next", "reward"), torch.ones(12, 1, device=DEVICE))
    buffer.set_at_("episode", torch.tensor(7, device=DEVICE), 0)
    assert buffer["next", "reward"].device == DEVICE and buffer["next", "reward"].sum() == 12
    assert buffer["episode"].tolist()[:2] == [7, 0]


def test_float64_is_stored_whole_and_narrowed_after_the_transforms():
    shift = envs.ObservationNorm(torch.tensor(1e9, dtype=torch.float64), 1.0, ["x"], standard_normal=True)
    buffer = ready_buffer(rl.ReplayBuffer(storage=rl.LazyTensorStorage(9), transform=shift), DEVICE)
    buffer.extend(TensorDict(x=1e9 + torch.arange(3, dtype=torch.float64), batch_size=[3]))
    assert_on(buffer[:])
    assert buffer[:]["x"].tolist() == [0, 1, 2]


@tensorclass
class Frame:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: x, lambda sample: sample),
        (lambda x: {"a": (x, x + 1)}, lambda sample: sample["a"][0]),
        (lambda x: Frame(x, batch_size=[4]), lambda sample: sample.x),
    ],
)
def test_tensors_pytrees_and_tensorclasses_work_too(make, read):
    buffer = ready_buffer(rl.ReplayBuffer(storage=rl.LazyTensorStorage(4)), DEVICE)
    buffer.extend(make(torch.arange(4.0, device=DEVICE)))
    sample, info = buffer.sample(3, return_info=True)
    assert read(sample).device == info["index"].device == DEVICE and read(sample).tolist() == info["index"].tolist()


def test_indices_and_priorities_come_back_from_the_device():
    sampler = rl.PrioritizedSampler(6, 1.0, 1.0, eps=0.0)
    buffer = ready_buffer(rl.ReplayBuffer(storage=rl.LazyTensorStorage(6), sampler=sampler), DEVICE)
    buffer.extend(frames(6))
    buffer.update_priority(torch.arange(6, device=DEVICE), torch.arange(1.0, 7, device=DEVICE, requires_grad=True))
    _, info = buffer.sample(50, return_info=True)
    torch.testing.assert_close(info["priority_weight"], 1 / (info["index"] + 1))
    assert not hasattr(buffer, "update_tensordict_priority")


@pytest.mark.only_on("mps")
@pytest.mark.parametrize("transform", [None, SafeDeviceCast, lambda: envs.DeviceCastTransform(DEVICE)])
@pytest.mark.parametrize("sampler", ["random", "prioritised"])
def test_a_sample_costs_one_upload_for_each_dtype_and_no_wait(sampler, transform):
    buffer = ready_buffer(buffer_with(sampler=SAMPLERS[sampler](), transform=transform and transform(), prefetch=2))
    given = frames(device=DEVICE)
    with traffic() as writing:
        buffer.extend(given)
    with traffic() as sampling:
        sample = buffer.sample()
    with traffic() as updating:
        buffer.update_tensordict_priority(sample.set("td_error", sample["observation"][:, 1]))
    assert (sampling["uploads"], sampling["waits"]) == (3, 0)
    assert writing["waits"] == 1 + isinstance(buffer.transform[0] if transform else None, envs.DeviceCastTransform)
    assert updating["waits"] == (sampler == "prioritised")


class Settings:
    """Hides the device from anything but a call."""

    device = staticmethod(lambda: DEVICE)


def on_the_device():
    network = TensorDictModule(torch.nn.Linear(3, 3), ["observation"], ["observation"]).to(DEVICE)
    return ModuleTransform(module=network, no_grad=True)


@pytest.mark.parametrize("stored_on", [CPU, DEVICE])
@pytest.mark.parametrize(
    "transform",
    [
        lambda: None,
        lambda: SafeDeviceCast(DEVICE),
        lambda: lambda data: data.to(DEVICE, non_blocking=True),
        lambda: lambda data: data.to(Settings.device()),
        on_the_device,
    ],
)
def test_prefetching_reads_on_other_threads_and_only_the_caller_uses_the_device(transform, stored_on):
    threads = set()

    def collate(data):
        threads.add(threading.current_thread())
        return data

    storage = rl.LazyTensorStorage(100, device=stored_on)
    buffer = ready_buffer(buffer_with(storage, prefetch=2, transform=transform(), collate_fn=collate), DEVICE)
    buffer.extend(frames(device=DEVICE))
    for _ in range(8):
        assert_on(sample := buffer.sample())
        assert sample["next", "reward"].flatten().tolist() == sample["index"].tolist()
    assert len(threads) > 1


def test_each_transform_runs_once_also_on_what_was_prefetched_before():
    def buffer_of_doubles():
        return buffer_with(prefetch=2, transform=envs.RewardScaling(0.0, 2.0, in_keys=[("next", "reward")]))

    buffer = buffer_of_doubles()
    buffer.extend(frames())
    buffer.sample()
    ready_buffer(buffer, DEVICE).append_transform(lambda data: data.to(DEVICE))
    for sample in (buffer.sample() for _ in range(4)):
        assert (sample["next", "reward"].flatten() == 2 * sample["index"]).all()


def test_the_users_transform_gets_data_where_the_storage_was_asked_to_be():
    offset = {"by": torch.ones(3, device=DEVICE)}
    storage = rl.LazyTensorStorage(100, device=DEVICE)
    buffer = buffer_with(storage, transform=lambda data: data.set("moved", data["observation"] + offset["by"]))
    ready_buffer(buffer, DEVICE).extend(frames())
    torch.testing.assert_close(buffer[:]["moved"].cpu(), frames()["observation"] + 1, rtol=ROUNDING, atol=0)


@pytest.mark.parametrize("storage", ["list", "tensor on the device", "auto"])
def test_a_buffer_that_is_already_filled_on_the_device_keeps_its_frames(storage):
    buffer = rl.ReplayBuffer(storage=STORAGES[storage](), generator=torch.Generator(DEVICE), pin_memory=True)
    buffer.extend(frames(device=DEVICE))
    assert ready_buffer(buffer, DEVICE) is buffer and type(buffer).__name__ == "ReplayBuffer"
    assert_same(buffer[:12].contiguous(), frames())
    assert buffer.storage[0]["observation"].is_cpu and buffer.sample(2)["observation"].device == DEVICE


def test_a_second_call_changes_the_device():
    buffer = ready_buffer(ready_buffer(buffer_with(), DEVICE), "cpu")
    buffer.extend(frames(device=DEVICE))
    assert_on(buffer.sample(), CPU)


def through_state_dict(buffer, other, folder):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    return other


def through_a_folder(buffer, other, folder):
    buffer.dumps(folder)
    other.loads(folder)
    return other


@pytest.mark.parametrize("prefetch", [None, 1])
@pytest.mark.parametrize(
    "reopen",
    [
        lambda buffer, *_: pickle.loads(pickle.dumps(buffer)),
        lambda buffer, *_: copy.deepcopy(buffer),
        through_state_dict,
        through_a_folder,
    ],
)
def test_it_pickles_saves_and_loads(reopen, prefetch, tmp_path):
    def make():
        storage = rl.LazyTensorStorage(100, device=DEVICE)
        buffer = rl.TensorDictPrioritizedReplayBuffer(
            alpha=1, beta=1, storage=storage, batch_size=4, prefetch=prefetch, transform=SafeDeviceCast(DEVICE)
        )
        return ready_buffer(buffer, DEVICE)

    (buffer := make()).extend(frames(device=DEVICE))
    buffer.sample()
    again = reopen(buffer, make(), tmp_path)
    assert isinstance(again, rl.TensorDictPrioritizedReplayBuffer)
    assert_same(again[:], buffer[:])
    assert_on(again.sample())


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.processes)])
def test_a_collector_fills_it(workers):
    storage = rl.LazyTensorStorage(100, shared_init=bool(workers))
    buffer = ready_buffer(rl.TensorDictReplayBuffer(storage=storage, batch_size=4, shared=bool(workers)), DEVICE)
    with collecting(
        ready(), linear_policy(), replay_buffer=buffer, total_frames=8, num_collectors=workers
    ) as collector:
        assert list(collector) == [None, None]
    assert len(buffer) == 8
    assert_on(buffer.sample())


def test_a_storage_of_two_dimensions_and_an_ensemble():
    square = buffer_with(rl.LazyTensorStorage(100, ndim=2, device=DEVICE), sampler=SAMPLERS["slices"]())
    ready_buffer(square, DEVICE).extend(frames(device=DEVICE).view(2, 6))
    sample = square.sample()
    assert (sample["index"][:, 0] + 6 * sample["index"][:, 1] == sample["next", "reward"].flatten()).all()
    members = [buffer_with(rl.LazyTensorStorage(100, device=DEVICE), generator=None) for _ in range(2)]
    for member in members:
        member.extend(frames(device=DEVICE))
    both = ready_buffer(rl.ReplayBufferEnsemble(*members, batch_size=4, sample_from_all=True), DEVICE)
    assert both.sample()["observation"].device == DEVICE


def test_a_subclass_keeps_its_methods_and_sees_its_samples_on_the_device():
    class Own(rl.TensorDictReplayBuffer):
        def sample(self):
            return super().sample(2)["observation"] + torch.ones(3, device=DEVICE)

    buffer = ready_buffer(Own(storage=rl.LazyTensorStorage(20)), DEVICE)
    buffer.extend(frames(device=DEVICE))
    assert buffer.sample().shape == (2, 3)


def test_what_is_no_local_buffer_is_refused_by_name():
    with pytest.raises(TypeError, match=r"got LazyTensorStorage.*ready_buffer\(TensorDictReplayBuffer"):
        ready_buffer(rl.LazyTensorStorage(10))
    with pytest.raises(TypeError, match="RemoteTensorDictReplayBuffer samples in another process"):
        ready_buffer(rl.RemoteTensorDictReplayBuffer(storage=rl.LazyTensorStorage(10)))
    with pytest.raises(ValueError, match="Unknown device 'gpu'"):
        ready_buffer(buffer := buffer_with(), "gpu")
    assert type(buffer) is rl.TensorDictReplayBuffer


@pytest.mark.parametrize("plain", [False, True])
def test_a_buffer_with_only_a_cast_takes_batches_from_the_device(plain):
    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(100), transform=SafeDeviceCast(DEVICE))
    given = frames(device=DEVICE)["observation"] if plain else frames(device=DEVICE)
    buffer.extend(given)
    assert (buffer[:] == given).all() and buffer.storage[:].device == CPU


@pytest.mark.parametrize("prefetch", [None, 1])
def test_a_transform_that_turns_out_to_use_the_device_runs_once_for_each_sample(prefetch):
    def halve(data):
        return data.set("x", data["x"] / 2).to(sys.modules["device"].DEVICE)

    transform = envs.Compose(halve, lambda data: data.set("x", data["x"] + 1))
    buffer = ready_buffer(
        rl.ReplayBuffer(storage=rl.LazyTensorStorage(4), transform=transform, batch_size=2, prefetch=prefetch), DEVICE
    )
    buffer.extend(TensorDict(x=torch.full((4,), 8.0), batch_size=[4]))
    assert [buffer.sample()["x"].tolist() for _ in range(3)] == [[5, 5]] * 3


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_generator_on_the_device_decides_the_samples_and_is_saved(prefetch):
    generator = torch.Generator(DEVICE).manual_seed(3)
    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(99), generator=generator, batch_size=8, prefetch=prefetch)
    ready_buffer(buffer, DEVICE).extend(torch.arange(99))
    first, second = buffer.sample().tolist(), buffer.sample().tolist()
    generator.manual_seed(3)
    assert buffer.sample().tolist() == first != second
    state, following = copy.deepcopy(buffer.state_dict()), buffer.sample().tolist()
    buffer.load_state_dict(state)
    assert prefetch or buffer.sample().tolist() == following == second


def test_a_query_and_its_predicate_get_trajectories_on_the_device():
    buffer = ready_buffer(rl.ReplayBuffer(storage=rl.LazyTensorStorage(4)), DEVICE)
    ends = {"done": torch.tensor([[False], [True]] * 2), "reward": torch.arange(4.0).double()[:, None]}
    buffer.extend(TensorDict(next=ends, batch_size=[4]))
    (found,) = buffer.query(lambda each: each.reward.sum() > torch.full((1,), 2.0, device=DEVICE))
    assert found.reward.device == DEVICE and found.reward.flatten().tolist() == [2, 3]
