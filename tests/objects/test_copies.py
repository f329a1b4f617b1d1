"""An offloaded policy, a worker's copy and a thread's copy each act as the policy itself does."""

import collections
import contextlib
import threading

import gymnasium
import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import assert_acted_by, assert_close, linear_policy
from policies import EDITS, HOLDERS, NETWORKS, Editable, Holding, one
from tensordict import TensorDict
from torch import nn

from mps_transforms import make_collector
from mps_transforms._collectors.offload import Offload
from mps_transforms._objects.copies import Receiver, Sender, ThreadCopy

pytestmark = pytest.mark.only_on("mps", "cuda")
SEEN = torch.tensor([0.5, -1.0, 2.0])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@contextlib.contextmanager
def offloaded(policy):
    (offload := Offload()).to_cpu(policy)
    try:
        yield policy
    finally:
        offload.restore()


@pytest.fixture(params=["one process", "worker", "thread"])
def follow(request):
    """From a policy to a block within which it, or its current copy, is on the CPU."""
    sender, receiver, copy = Sender(), Receiver(), ThreadCopy()
    return {
        "one process": offloaded,
        "worker": lambda policy: contextlib.nullcontext(receiver.unpack(sender.pack(policy))),
        "thread": lambda policy: contextlib.nullcontext(copy.read(policy)()),
    }[request.param]


def assert_follows(follow, policy):
    expected = policy(SEEN.to(DEVICE)).cpu()
    with follow(policy) as acting, traffic() as spent:
        assert_close(acting(SEEN), expected)
    assert spent["uploads"] == spent["downloads"] == 0
    assert_close(policy(SEEN.to(DEVICE)).cpu(), expected)
    return acting


def acted(policy, steps=1):
    with offloaded(policy):
        for _ in range(steps):
            policy(SEEN)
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


def test_objects_ties_and_shared_memory_are_kept(follow):
    policy = Editable()
    policy.tied, policy.column = policy.body[0].weight, policy.history.T[:, 1:]
    with follow(policy) as acting:
        weight = acting.body[0].weight
    policy.tied.data.add_(1)
    with follow(policy) as acting:
        acting.newest.fill_(7)
        assert acting.body[0].weight is weight is acting.tied and type(weight) is nn.Parameter
        assert acting.history.flatten().tolist() == [0, 0, 7] and acting.column.tolist() == [[0, 7]]


def test_a_policy_is_followed_to_the_cpu_and_back(follow):
    policy = nn.Linear(3, 1, device=DEVICE)
    for device in (DEVICE, CPU, DEVICE):
        policy.to(device).bias.add_(1)
        expected = policy(SEEN.to(device)).cpu()
        with follow(policy) as acting:
            assert_close(acting(SEEN), expected)


def test_a_version_moves_only_with_the_values(follow):
    policy = nn.Linear(3, 1, device=DEVICE)
    versions = []
    for change in (0, 0, 1):
        change and policy.bias.add_(change)
        with follow(policy) as acting:
            versions.append(acting.bias._version)
    assert versions[0] == versions[1] < versions[2]


def test_a_policy_on_the_cpu_costs_nothing():
    with traffic() as spent:
        assert acted(nn.Linear(3, 1)).weight.is_cpu
    assert spent["waits"] == 0


def test_a_thread_shares_what_holds_nothing_of_the_device():
    policy = Holding({"log": (log := []), "lock": threading.Lock(), "value": one()}, lambda held: log.append(1) or 0)
    copy = ThreadCopy().read(policy)()
    copy(SEEN)
    assert copy.held["log"] is log and copy.held["lock"] is policy.held["lock"] and log == [1]


def test_a_thread_gets_the_policy_of_the_moment_when_it_was_read():
    policy = nn.Sequential(nn.Linear(3, 1, device=DEVICE), on_the_cpu := nn.Linear(1, 1))
    before, update = on_the_cpu.bias.item(), ThreadCopy().read(policy)
    on_the_cpu.bias.add_(1)
    assert update()[1].bias.item() == before


def test_a_graph_an_optimiser_and_other_views_outlast_an_offload():
    policy = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)).to(DEVICE)
    optimiser, view = torch.optim.Adam(policy.parameters(), 0.1), policy[0].bias.data
    for _ in range(2):
        with torch.enable_grad():
            before, loss = view.clone(), policy(SEEN.to(DEVICE)).sum()
        acted(policy)
        loss.backward()
        optimiser.step()
        assert not view.equal(before) and view.equal(policy[0].bias) and policy[0].weight.grad.device == DEVICE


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
        self.where, self.other_device, self.child = x.device, self.device, nn.Linear(1, 1)

    policy = acted(Stateful(act, device=str(DEVICE)))
    tensors = *policy.pair, policy.data["x"], policy.empty, policy.child.weight
    assert {tensor.device for tensor in tensors} == {policy.data.device, policy.where} == {DEVICE}
    assert policy.other_device == policy.device == str(DEVICE) and dict(policy.named_buffers()).keys() == {"empty"}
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

    policy = acted(acted(Stateful(act, episodes=[])))
    assert policy.current is policy.episodes[0] and len(policy.current) == 2


def test_an_edit_made_while_acting_is_kept_beside_what_acting_changed():
    policy = Stateful(lambda self, x: setattr(self, "calls", self.calls + 1), calls=0, gain=1)
    with offloaded(policy):
        policy(SEEN)
        policy.gain = 2
        policy.layer.bias.fill_(5)
    assert (policy.calls, policy.gain, policy.layer.bias.item()) == (1, 2, 5)


def test_a_reset_to_an_earlier_value_is_followed():
    policy = Stateful(lambda self, x: self.total.add_(1), total=one(0.0))
    acted(policy).total.zero_()
    assert acted(policy).total.item() == 1


def test_an_expanded_buffer_of_nans_is_left_alone():
    policy = nn.Linear(3, 1, device=DEVICE)
    policy.register_buffer("unset", one(torch.nan).expand(4))
    with traffic() as spent:
        acted(policy)
    assert spent["uploads"] == 0 and policy.unset.stride() == (0,)


def test_a_lazy_layer_that_acting_starts_gets_its_weights_on_the_device():
    policy = nn.Sequential(nn.Linear(3, 2), nn.LazyLinear(1)).to(DEVICE)
    weight = policy[1].weight
    acted(policy)
    assert type(policy[1]) is nn.Linear and policy[1].weight is weight and weight.device == DEVICE
    assert_follows(offloaded, policy)


def test_what_is_made_in_inference_mode_can_be_updated_outside_it():
    policy = Stateful(lambda self, x: setattr(self, "last", x * 2))
    with torch.inference_mode():
        acted(policy)
    policy.last.add_(1)
    assert_follows(offloaded, policy)


def test_a_compiled_module_acts_if_it_is_on_the_cpu_and_is_refused_on_the_device():
    policy = Holding(torch.compile(nn.Linear(1, 1), backend="eager"), lambda held: 0)
    assert acted(policy).layer.weight.device == DEVICE
    with pytest.raises(ValueError, match="compile_policy=True"):
        acted(policy.to(DEVICE))
    assert policy.layer.weight.device == DEVICE


def test_what_the_program_holds_stays_on_the_cpu_when_acting_keeps_it():
    table = {"value": torch.ones(1)}
    policy = acted(Stateful(lambda self, x: vars(self).update(last=x, table=table)))
    assert SEEN.is_cpu and table["value"].is_cpu and policy.last.device == policy.table["value"].device == DEVICE


def test_a_locked_tensordict_forgets_what_it_answered_on_the_cpu():
    policy = Stateful(
        lambda self, x: self.data.detach().flatten_keys(), data=TensorDict(a={"b": one()}, device=DEVICE).lock_()
    )
    data = acted(policy).data
    assert data.is_locked and data.detach()["a", "b"].device == data.flatten_keys().device == DEVICE


def test_an_env_and_a_policy_may_hold_an_object_whose_type_has_no_module():
    handle, env = eval("type('Handle', (), {})()", {}), gymnasium.make("Pendulum-v1")
    env.unwrapped.world = (policy := linear_policy(3)).world = handle
    assert not hasattr(type(handle), "__module__")
    assert_acted_by(policy, make_collector(env, policy, frames_per_batch=4).next())
