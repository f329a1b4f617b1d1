import functools
import threading

import pytest
import torch
from device import CPU, DEVICE, traffic
from torch import nn
from torchrl.data import Bounded

from mps_transforms._collector.mirror import Mirror

pytestmark = pytest.mark.only_on("mps", "cuda")


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2, device=DEVICE)
        self.tied = self.layer.weight
        self.offset = torch.ones(2, device=DEVICE)
        self.nested = {"pairs": [(torch.ones(2, device=DEVICE), "label")]}
        self.spec = Bounded(-1, 1, (2,), device=DEVICE)
        self.shift = functools.partial(torch.add, other=self.offset)
        self.method = self.scaled
        self.device, self.gain, self.calls, self.last = str(DEVICE), 1.0, 0, None
        self.lock, self.cycle = threading.Lock(), [self]

    def scaled(self, x):
        return x * self.gain

    def forward(self, x):
        self.calls += 1
        self.last = self.method(self.shift(self.layer(x.to(self.device)))) + self.nested["pairs"][0][0]
        return self.last + self.spec.space.high


@torch.no_grad()
def assert_follows(mirror):
    mirror.pull()
    torch.testing.assert_close(mirror.actor(torch.ones(2)), mirror.policy(torch.ones(2)).cpu())


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.layer.weight.data.mul_(2),
        lambda p: p.offset.add_(1),
        lambda p: setattr(p, "gain", 3.0),
        lambda p: setattr(p, "layer", nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 2)).to(DEVICE)),
        lambda p: setattr(p, "spec", Bounded(-3, 3, (2,), device=DEVICE)),
        lambda p: p.nested["pairs"].insert(0, (torch.zeros(2, device=DEVICE),)),
        lambda p: p.layer.register_forward_hook(lambda module, inputs, output: output * 2),
    ],
)
def test_every_kind_of_change_is_followed(change):
    mirror = Mirror(Awkward())
    assert_follows(mirror)
    change(mirror.policy)
    assert_follows(mirror)


def test_the_copy_keeps_its_objects_and_ties_and_costs_one_wait():
    mirror = Mirror(Awkward())
    weight = mirror.actor.layer.weight
    with traffic() as spent:
        mirror.pull(), mirror.push()
    assert (spent["waits"], spent["uploads"]) == (1, 0)
    assert mirror.actor.layer.weight is weight is mirror.actor.tied and mirror.actor.cycle == [mirror.actor]


def test_what_acting_changes_flows_back():
    mirror = Mirror(policy := Awkward())
    with torch.no_grad():
        mirror.actor(torch.ones(2))
    mirror.actor.offset.add_(1)
    mirror.push()
    assert (policy.calls, policy.last.device, policy.offset.tolist(), policy.device) == (1, DEVICE, [2, 2], str(DEVICE))
    assert_follows(mirror)


def test_a_policy_that_moves_to_the_cpu_is_still_followed():
    mirror = Mirror(nn.Sequential(nn.Linear(2, 2, device=DEVICE)))
    mirror.policy.to(CPU)[0].bias.data.add_(1)
    assert_follows(mirror)


def test_a_policy_on_the_cpu_is_its_own_actor():
    assert Mirror(policy := nn.Linear(1, 1)).actor is policy
