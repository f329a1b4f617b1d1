"""What only a worker's copy does. test_copies.py has what all copies do."""

import collections
import random
import threading

import numpy as np
import pytest
import torch
from device import DEVICE
from kit import acting, assert_acted_by, collecting
from policies import Holding, one
from torch import nn

from mps_transforms._objects.copies import Receiver, Sender


@pytest.fixture
def ship():
    sender, receiver = Sender(), Receiver()
    return lambda policy: receiver.unpack(sender.pack(policy))


class Noise:
    def __init__(self):
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
        self.scale, self.calls, self.walk = 1.0, 0, one(0.0)

    def draw(self):
        self.calls += 1
        self.walk += 1
        numpy, python, pytorch = self.generators
        return numpy.random(), python.random(), torch.rand((), generator=pytorch).item(), self.calls, self.walk.item()


@pytest.mark.parametrize(
    "hold", [lambda noise: noise.draw, lambda noise: lambda: noise.draw()], ids=["method", "closure"]
)
def test_a_workers_own_state_goes_on_while_the_parent_edits_beside_it(ship, hold):
    noise, expected = Noise(), Noise()
    policy = Holding(hold(noise), None)
    for scale in (1.0, 2.0, 3.0):
        noise.scale = policy.gain = scale
        assert ship(policy).held() == expected.draw()


def test_an_edit_in_the_parent_replaces_the_workers_own_value(ship):
    policy = Holding(noise := Noise(), None)
    ship(policy).held.draw()
    noise.calls, noise.generators = 10, Noise().generators
    assert ship(policy).held.draw() == (*Noise().draw()[:3], 11, 2)


def test_a_buffer_is_the_workers_own_until_the_parent_changes_it(ship):
    policy = nn.BatchNorm1d(1, momentum=1.0, device=DEVICE)
    ship(policy)(torch.tensor([[1.0], [3.0]]))
    policy.running_var.fill_(7)
    copy = ship(policy)
    assert (copy.running_mean.item(), copy.running_var.item()) == (2, 7)


def test_a_network_in_a_closure_is_followed(ship):
    net = nn.Linear(1, 1, device=DEVICE)

    def policy(x):
        return net(x)

    for value in (1.0, 2.0):
        net.bias.data.fill_(value)
        assert ship(policy)(torch.zeros(1)).item() == value


@pytest.mark.parametrize(
    "edit",
    [
        lambda held: held[7]["tensor"].data.add_(1),
        lambda held: held[7]["array"].fill(1),
        lambda held: held[7].update(reward=1.0),
        lambda held: held[7].update(renamed=held[7].pop("second")),
        lambda held: held[7]["first"].append(held[7]["second"].pop(0)),
        lambda held: held.rotate(),
    ],
)
def test_any_edit_to_a_long_history_is_followed(ship, edit):
    def entry(index):
        return {"tensor": torch.zeros(1), "array": np.zeros(1), "reward": 0.0, "first": [index], "second": [2]}

    policy = Holding(collections.deque(map(entry, range(1000))), None)
    held = ship(policy).held
    assert ship(policy).held is held
    before = repr(held[7])
    edit(policy.held)
    assert repr(ship(policy).held[7]) == repr(policy.held[7]) != before


def test_what_cannot_be_pickled_is_named(ship):
    with pytest.raises(ValueError, match=r"policy can't be sent to a worker: .*lock"):
        ship(Holding(threading.Lock(), None))


def test_a_device_tensor_that_a_class_refers_to_comes_down():
    class Shifted(nn.Module):
        shift, device = one(), DEVICE

    packed = Sender().pack(Shifted())
    assert b"mps" not in packed.replace(b"mps_transforms", b"")
    copy = Receiver().unpack(packed)
    assert copy.shift.equal(torch.ones(1)) and copy.device.type == "cpu"


GLOBAL_NETWORK, GAIN = nn.Linear(1, 1, device=DEVICE), 1.0


class Imported(nn.Module):
    shift = 0.0

    def forward(self, x):
        return GLOBAL_NETWORK(x) * GAIN + self.shift


@pytest.mark.usefixtures("start_method")
def test_globals_and_class_attributes_of_an_imported_module_are_followed(monkeypatch):
    with collecting(
        "Pendulum-v1", acting(nn.Sequential(nn.Linear(3, 1), Imported()).to(DEVICE)), num_collectors=1
    ) as made:
        for value in (1.0, 0.5, 1.0):
            GLOBAL_NETWORK.bias.data.normal_()
            monkeypatch.setitem(globals(), "GAIN", value)
            monkeypatch.setattr(Imported, "shift", 1 - value)
            assert_acted_by(made.policy, made.next())
