"""What nests 2,000 levels deep gets the limit's message, wherever it comes in."""

import pytest
import torch
from device import DEVICE
from kit import Wide, ready
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import ListStorage, ReplayBuffer
from torchrl.envs import StepCounter

from mps_transforms import KeyedDeviceCast, SafeDeviceCast, make_collector, ready_buffer


def deep(wrap, value):
    for _ in range(2000):
        value = wrap(value)
    return value


def data():
    return deep(lambda inner: TensorDict._new_unsafe({"a": inner}, TensorDict().shape, nested=False), torch.ones(1))


def collect(**options):
    net = torch.nn.Linear(3, 1).to(DEVICE)
    net.history = deep(lambda inner: [inner], net.bias)
    policy = TensorDictModule(net, ["observation"], ["action"])
    return make_collector(ready(Wide()), policy, frames_per_batch=2, **options)


def store(frame):
    ready_buffer(ReplayBuffer(storage=ListStorage(3)), DEVICE).add(frame)


WAYS = {
    "a cast": lambda: SafeDeviceCast(DEVICE)(data()),
    "a keyed cast": lambda: KeyedDeviceCast(DEVICE, ["a"])(data()),
    "a long key": lambda: ready(Wide(), keys=[("a",) * 2000]),
    "a key in tuples": lambda: ready(Wide(), normalize=[deep(lambda inner: (inner,), "observation")]),
    "a frame": lambda: store(data()),
    "a frame of dicts": lambda: store(deep(lambda inner: {"a": inner}, torch.ones(1))),
    "a worker's policy": lambda: collect(num_collectors=1),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_refused(way):
    with pytest.raises(ValueError, match="32 levels"):
        WAYS[way]()


def test_a_policy_in_one_process_may_nest_at_will():
    assert collect().next()["action"].shape == (2, 1)


def test_lists_of_transforms_may_nest_at_will():
    assert isinstance(ready(Wide(), deep(lambda inner: [inner], StepCounter())).transform[0], StepCounter)
