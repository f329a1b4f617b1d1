import pytest
import torch
from device import CPU, DEVICE
from switch_kit import both_ways, game, player
from tensordict import TensorDict
from torchrl import data as rl
from torchrl.collectors import Collector

from mps_transforms import install

pytestmark = pytest.mark.only_on("mps")


def hidden(device):
    """A transform whose device shows only when it runs."""
    name = str(device)[::-1]
    return lambda data: data.to(name[::-1])


WAYS = {
    "default storage": lambda device: ({"storage": rl.LazyTensorStorage(50)}, CPU),
    "storage on the device": lambda device: ({"storage": rl.LazyTensorStorage(50, device=device)}, device),
    "auto": lambda device: ({"storage": rl.LazyTensorStorage(50, device="auto")}, device),
    "list": lambda device: ({"storage": rl.ListStorage(50)}, device),
    "moving transform": lambda device: (
        {"storage": rl.LazyMemmapStorage(50), "transform": lambda data: data.to(device, non_blocking=True)},
        device,
    ),
    "hidden move": lambda device: ({"storage": rl.LazyTensorStorage(50), "transform": hidden(device)}, device),
}


@pytest.mark.parametrize("filled_by", ["the program", "a collector"])
@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("way", WAYS)
def test_samples_are_the_cpus_and_lie_where_stock_torchrl_puts_them(way, prefetch, filled_by):
    def program(device):
        options, place = WAYS[way](device)
        buffer = rl.TensorDictReplayBuffer(batch_size=4, prefetch=prefetch, generator=torch.Generator(), **options)
        given = {"device": device} | ({"replay_buffer": buffer} if filled_by == "a collector" else {})
        for batch in Collector(game(device), player(device), frames_per_batch=8, total_frames=16, **given):
            if batch is not None:
                buffer.extend(batch)
        samples = [buffer.sample().contiguous() for _ in range(5)]
        assert {(each["observation"].device, each["index"].device) for each in samples} == {(place, place)}
        for sample in samples:
            assert torch.equal(sample["observation"].cpu(), buffer[:16]["observation"].cpu()[sample["index"].cpu()])
        return [samples[0], buffer[:16].contiguous()]

    both_ways(program)


def test_priorities_from_the_device_reach_a_buffer_that_has_met_only_the_cpu():
    with install():
        buffer = rl.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=rl.LazyTensorStorage(4), batch_size=64)
        buffer.extend(TensorDict(x=torch.arange(4.0), batch_size=[4]))
        sample = buffer.sample().to(DEVICE)
        buffer.update_tensordict_priority(sample.set("td_error", (sample["x"] == 2) * 1e9))
        assert buffer.sample()["x"].tolist() == [2] * 64


def test_a_buffer_that_never_meets_the_device_is_left_as_it_is():
    with install():
        buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(4), transform=lambda data: data, batch_size=2, prefetch=1)
        buffer.extend(torch.zeros(4, dtype=torch.float64))
        assert buffer.sample().dtype == torch.float64 and type(buffer) is rl.ReplayBuffer
