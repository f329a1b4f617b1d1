import collections
import sys
import threading

import numpy as np
import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import assert_close
from policies import EDITS, HOLDERS, NETWORKS, Editable, Holding, one
from tensordict import TensorDict
from torch import nn

from mps_transforms._acting.actor import Actor
from mps_transforms._acting.shipping import Receiver, Sender
from mps_transforms._acting.snapshot import Reader

pytestmark = pytest.mark.only_on("mps", "cuda")
SEEN = torch.tensor([0.5, -1.0, 2.0])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["one process", "worker"])
def follow(request):
    """A function from a policy to its current copy."""
    if request.param == "one process":
        return Actor().refresh
    sender, receiver = Sender(), Receiver()
    return lambda policy: receiver.unpack(sender.pack(policy))


def assert_follows(follow, policy):
    expected, copy = policy(SEEN.to(DEVICE)).cpu(), follow(policy)
    with traffic() as spent:
        assert_close(copy(SEEN), expected)
    assert spent["uploads"] == spent["downloads"] == 0
    return copy


def acted(policy, actor=None, steps=1):
    actor = actor or Actor()
    copy = actor.refresh(policy)
    for _ in range(steps):
        copy(SEEN)
    actor.give_back()
    return policy


@pytest.mark.parametrize("name", HOLDERS)
def test_a_tensor_is_followed_wherever_it_is_held(follow, name):
    hold, read = HOLDERS[name]
    policy = Holding(hold(value := one()), read)
    for number in (1.0, -0.25):
        value.fill_(number)
        assert_follows(follow, policy)


@pytest.mark.parametrize("name", HOLDERS)
def test_acting_leaves_alone_what_it_does_not_change(name):
    hold, read = HOLDERS[name]
    policy = Holding(held := hold(one()), read)
    expected = policy(SEEN.to(DEVICE))
    with traffic() as spent:
        acted(policy)
    assert (spent["waits"], spent["downloads"], spent["uploads"]) == (1, 1, 0)
    assert policy.held is held and policy(SEEN.to(DEVICE)).equal(expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_with_hidden_machinery_are_followed(follow, name):
    policy = NETWORKS[name]().to(DEVICE)
    for _ in range(3):
        assert_follows(follow, policy)
        for weight in policy.parameters():
            weight.data.normal_()


@pytest.mark.parametrize("name", EDITS)
def test_every_kind_of_edit_is_followed(follow, name):
    policy = Editable()
    copy = assert_follows(follow, policy)
    for value in (0.5, -2.0):
        EDITS[name](policy, value)
        assert assert_follows(follow, policy) is copy


def test_the_copy_keeps_its_objects_its_ties_and_its_shared_memory(follow):
    policy = Editable()
    policy.tied, policy.column = policy.body[0].weight, policy.history.T[:, 1:]
    weight = follow(policy).body[0].weight
    policy.tied.data.add_(1)
    copy = follow(policy)
    copy.newest.fill_(7)
    assert copy.body[0].weight is weight is copy.tied and type(weight) is nn.Parameter
    assert copy.history.flatten().tolist() == [0, 0, 7] and copy.column.tolist() == [[0, 7]]


def test_a_policy_is_followed_to_the_cpu_and_back(follow):
    policy = nn.Linear(3, 1, device=DEVICE)
    for device in (DEVICE, CPU, DEVICE):
        policy.to(device).bias.add_(1)
        assert_close(follow(policy)(SEEN), policy(SEEN.to(device)).cpu())


def test_a_version_of_the_copy_moves_only_with_its_values(follow):
    policy = nn.Linear(3, 1, device=DEVICE)
    versions = []
    for change in (0, 0, 1):
        policy.bias.data.add_(change)
        versions.append(follow(policy).bias._version)
    assert versions[0] == versions[1] < versions[2]


def test_a_policy_on_the_cpu_is_its_own_actor():
    assert Actor().refresh(policy := nn.Linear(1, 1)) is policy


def test_what_holds_nothing_of_the_device_is_shared():
    policy = Holding(
        {"log": (log := []), "lock": threading.Lock(), "value": one()}, lambda held: held["log"].append(1) or 0
    )
    assert Actor().refresh(policy).held["log"] is log
    assert acted(policy, steps=2).held["log"] is log and log == [1, 1]


class Stateful(nn.Module):
    def __init__(self, act, **state):
        super().__init__()
        self.layer, self.act = nn.Linear(3, 1, device=DEVICE), act
        self.register_buffer("empty", None)
        for name, value in state.items():
            setattr(self, name, value)

    def forward(self, observation):
        self.act(self, observation)
        return self.layer(observation)


def test_what_acting_changes_flows_back_into_the_same_objects():
    def act(self, x):
        self.calls += 1
        self.total += x[0]
        self.recent.append(x[:1])
        self.layer.bias.data = self.layer.bias.data + 1
        del self.once

    policy = Stateful(act, calls=0, total=(total := one(0.0)), recent=(recent := collections.deque([one()], 2)), once=1)
    bias = policy.layer.bias.zero_()
    acted(policy)
    assert (policy.calls, total.item(), bias.item(), hasattr(policy, "once")) == (1, 0.5, 1, False)
    assert policy.total is total and policy.layer.bias is bias and bias.requires_grad
    assert policy.recent is recent and [each.item() for each in recent] == [1, 0.5] and recent[1].device == DEVICE


def test_what_acting_makes_goes_to_the_device():
    def act(self, x):
        self.pair, self.data, self.empty = (x, x[1:]), TensorDict(x=x * 2, device=x.device), x.double()
        self.where, self.name, self.child = x.device, self.device, nn.Linear(1, 1)

    policy = acted(Stateful(act, device=str(DEVICE)))
    tensors = *policy.pair, policy.data["x"], policy.empty, policy.child.weight
    assert {tensor.device for tensor in tensors} == {policy.data.device, policy.where} == {DEVICE}
    assert policy.name == policy.device == str(DEVICE) and dict(policy.named_buffers()).keys() == {"empty"}
    policy.pair[0].zero_()
    assert policy.pair[1].tolist() == [0, 0] and policy.empty.tolist() == SEEN.tolist()


def test_what_was_on_the_cpu_stays_there():
    def act(self, x):
        self.count, self.both, self.row = self.count + 1, (self.both[0] + 1, 2), self.table[1]

    policy = acted(Stateful(act, count=torch.zeros(1), both=(torch.zeros(1), 2), table=torch.zeros(2)), steps=2)
    assert policy.count.equal(torch.tensor([2.0])) and policy.both[0].equal(policy.count)
    assert policy.row.fill_(3).is_cpu and policy.table.tolist() == [0, 3]


def test_a_new_object_that_acting_also_puts_in_a_shared_list_remains_one():
    def act(self, x):
        if not self.episodes:
            self.current = []
            self.episodes.append(self.current)
        self.current.append(x)

    policy, actor = Stateful(act, episodes=[]), Actor()
    acted(acted(policy, actor), actor)
    assert policy.current is policy.episodes[0] and len(policy.current) == 2


def test_an_edit_made_while_acting_is_kept_beside_what_acting_changed():
    policy = Stateful(lambda self, x: setattr(self, "calls", self.calls + 1), calls=0, gain=1)
    actor = Actor()
    actor.refresh(policy)(SEEN)
    policy.gain = 2
    policy.layer.bias.fill_(5)
    actor.give_back()
    assert (policy.calls, policy.gain, policy.layer.bias.item()) == (1, 2, 5)


def test_a_reset_to_an_earlier_value_is_followed():
    policy, actor = Stateful(lambda self, x: self.total.add_(1), total=one(0.0)), Actor()
    acted(policy, actor).total.zero_()
    assert acted(policy, actor).total.item() == 1


def test_an_expanded_buffer_of_nans_is_left_alone():
    policy = nn.Linear(3, 1, device=DEVICE)
    policy.register_buffer("unset", one(torch.nan).expand(4))
    with traffic() as spent:
        acted(policy)
    assert spent["uploads"] == 0 and policy.unset.stride() == (0,)


def test_a_lazy_layer_that_acting_starts_gets_its_weights_on_the_device():
    policy = nn.Sequential(nn.Linear(3, 2), nn.LazyLinear(1)).to(DEVICE)
    weight, actor = policy[1].weight, Actor()
    acted(policy, actor)
    assert type(policy[1]) is nn.Linear and policy[1].weight is weight and weight.device == DEVICE
    assert_follows(actor.refresh, policy)


def test_a_copy_made_in_inference_mode_can_be_updated_outside_it():
    policy, actor = Stateful(lambda self, x: setattr(self, "last", x * 2)), Actor()
    with torch.inference_mode():
        acted(policy, actor)
    policy.last.add_(1)
    assert_follows(actor.refresh, policy)


@pytest.mark.parametrize(
    "entry",
    [float, lambda i: (np.zeros(2), i), lambda i: {"seen": torch.zeros(2)}],
    ids=["numbers", "arrays", "tensors"],
)
def test_a_long_history_is_searched_in_bulk(entry):
    def calls(length):
        policy, made = Holding(collections.deque(map(entry, range(length))), lambda held: 0), []
        sys.setprofile(lambda frame, event, _: event == "call" and "<" not in frame.f_code.co_name and made.append(1))
        try:
            acted(policy)
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls(10) >= calls(10_000)


def test_a_compiled_module_is_shared_on_the_cpu_and_refused_on_the_device():
    policy = Holding(torch.compile(nn.Linear(1, 1), backend="eager"), lambda held: 0)
    assert Actor().refresh(policy).held is policy.held
    with pytest.raises(ValueError, match="compile_policy=True"):
        Actor().refresh(policy.to(DEVICE))


def test_a_policy_is_read_again_only_when_more_than_its_values_has_changed(monkeypatch):
    policy, actor, reads, read = Editable(), Actor(), [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, root: reads.append(root is policy) or read(self, root))
    for name in ("buffer", "through .data", "array", "number", "view"):
        EDITS[name](policy, 0.5)
        acted(policy, actor)
    assert reads == [True, True]  # At the start, and for the number.
