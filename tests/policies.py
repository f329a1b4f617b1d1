"""Policies that hold awkward things, and edits to them. One process and workers are held to the same lists.

Each maps a vector of 3 to a vector of 1. Its state decides its output, so a copy that has gone stale gives another.
"""

import collections
import dataclasses
import functools
import threading
import types
import typing
import weakref

import numpy as np
import torch
from device import DEVICE
from tensordict import TensorDict, tensorclass
from tensordict.nn import TensorDictParams
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchrl.data import Bounded
from torchrl.modules import MultiAgentMLP, NoisyLinear


def one(value=1.0):
    return torch.full((1,), value, device=DEVICE)


class Holding(nn.Module):
    """Adds what `read` finds in `held`."""

    def __init__(self, held, read):
        super().__init__()
        self.layer, self.held, self.read = nn.Linear(3, 1, device=DEVICE), held, read

    def forward(self, observation):
        return self.layer(observation) + self.read(self.held)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: torch.Tensor


class Pair(typing.NamedTuple):
    value: torch.Tensor
    label: str


class Box(typing.Generic[typing.AnyStr]):
    def __new__(cls, value):
        return super().__new__(cls)

    def __init__(self, value):
        self.value, self.itself = value, self

    def get(self):
        return self.value


class Private:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value

    def get(self):
        return self.__value


class Locked:
    """Can be copied only through its own protocol."""

    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def get(self):
        with self.lock:
            return self.value

    def __getstate__(self):
        return {"value": self.value}

    def __setstate__(self, state):
        self.__init__(state["value"])


class Reduced:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Reduced, (self.value,)


class Cloning(tuple):
    def __reduce__(self):
        return Cloning, ([self[0].clone()],)


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Marked(torch.Tensor):
    pass


@tensorclass
class Pose:
    value: torch.Tensor


def in_array(value):
    array = np.empty(1, object)
    array[0] = value
    return array


def with_note(value):
    (carrier := one()).note = value
    return carrier


# For each: how it holds a tensor, and how that is read again.
HOLDERS = {
    "list": (lambda x: [[x]], lambda held: held[0][0]),
    "tuple": (lambda x: (0, (x,)), lambda held: held[1][0]),
    "long tuple": (lambda x: (x, *range(2000)), lambda held: held[0]),
    "set": (lambda x: {x}, lambda held: next(iter(held))),
    "frozenset": (lambda x: frozenset([x]), lambda held: next(iter(held))),
    "dict key": (lambda x: {x: 1}, lambda held: next(iter(held))),
    "deque": (lambda x: collections.deque([x], 3), lambda held: held[0] * held.maxlen),
    "long deque": (lambda x: collections.deque([x, *range(2000)]), lambda held: held[0]),
    "defaultdict": (lambda x: collections.defaultdict(float, a=x), lambda held: held["a"] + held["missing"]),
    "Counter": (lambda x: collections.Counter(a=x), lambda held: held["a"]),
    "ChainMap": (lambda x: collections.ChainMap({"a": x}), lambda held: held["a"]),
    "mapping proxy": (lambda x: types.MappingProxyType({"a": x}), lambda held: held["a"]),
    "read-only dict": (lambda x: ReadOnly(a=x), lambda held: held["a"]),
    "attribute dict": (lambda x: AttributeDict(a=x), lambda held: held.a + held["a"]),
    "namespace": (lambda x: types.SimpleNamespace(a=x, device=str(DEVICE)), lambda held: held.a.to(held.device)),
    "slots": (Slotted, lambda held: held.value),
    "private slot": (Private, lambda held: held.get()),
    "named tuple": (lambda x: Pair(x, "label"), lambda held: held.value),
    "generic with a cycle": (Box, lambda held: held.itself.value),
    "bound method": (lambda x: Box(x).get, lambda held: held()),
    "own state": (Locked, lambda held: held.get()),
    "own reduce": (Reduced, lambda held: held.value),
    "reduce that clones": (lambda x: Cloning([x]), lambda held: held[0]),
    "partial": (lambda x: functools.partial(torch.add, x, 1), lambda held: held()),
    "device in a partial": (
        lambda x: (x, functools.partial(torch.ones, 1, device=str(DEVICE))),
        lambda held: held[0] + held[1](),
    ),
    "device object": (lambda x: {"x": x, "on": DEVICE}, lambda held: held["x"] + torch.ones(1, device=held["on"])),
    "weak reference": (lambda x: (weakref.ref(x), x), lambda held: held[0]()),
    "handle of a lost hook": (lambda x: (x, nn.Identity().register_forward_hook(print)), lambda held: held[0]),
    "object array": (in_array, lambda held: held[0]),
    "exception": (ValueError, lambda held: held.args[0]),
    "tensor attribute": (with_note, lambda held: held.note),
    "tensor subclass": (lambda x: x.as_subclass(Marked), lambda held: held.as_subclass(torch.Tensor)),
    "expanded": (lambda x: x.expand(4, 1), lambda held: held.sum(0)),
    "bytes of a float": (lambda x: x.view(torch.uint8), lambda held: held.view(torch.float32)),
    "tensordict": (lambda x: TensorDict(a={"b": x}, device=DEVICE).lock_(), lambda held: held.flatten_keys()["a.b"]),
    "tensordict params": (lambda x: TensorDictParams(TensorDict(a=x), no_convert=True), lambda held: held["a"]),
    "tensorclass": (lambda x: Pose(x, batch_size=[]), lambda held: held.value),
    "distribution": (lambda x: torch.distributions.Normal(x, one()), lambda held: held.mean),
    "spec": (lambda x: (x, Bounded(-3, 3, (1,), device=DEVICE)), lambda held: held[1].project(held[0] * 9)),
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 1)

    def forward(self, observation):
        return self.lstm(observation[None])[0][0]


def multi_agent():
    agents = MultiAgentMLP(3, 1, n_agents=2, centralized=False, share_params=False, depth=1, num_cells=4)
    return nn.Sequential(nn.Linear(3, 6), nn.Unflatten(-1, (2, 3)), agents, nn.Flatten(-2), nn.Linear(2, 1))


NETWORKS = {
    "LSTM": Recurrent,
    "multi-agent": multi_agent,
    "parametrised": lambda: parametrizations.weight_norm(nn.Linear(3, 1)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(3, 1, device=DEVICE), "weight", 1),
    "noisy": lambda: NoisyLinear(3, 1),
}


class Editable(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1)).to(DEVICE)
        self.register_buffer("shift", one(0.0))
        self.history = torch.zeros(3, 1, device=DEVICE)
        self.newest, self.offsets, self.gain = self.history[-1], [], 1.0
        self.settings = types.SimpleNamespace(bias=0.0, table=np.zeros(1, np.float32))

    def forward(self, observation):
        offset = self.history.sum(0) + self.newest + sum(self.offsets) + self.shift + getattr(self, "extra", 0)
        plain = self.settings.bias + self.settings.table.item() + self.training
        return self.body(observation) * self.gain + offset + plain


def replace_layers(policy, value):
    policy.handles = []  # PyTorch can't copy the handle of a hook whose module is gone.
    ends = nn.Hardtanh(-abs(value) - 0.1, 0.1), nn.Softplus()
    policy.body = nn.Sequential(collections.OrderedDict(a=nn.Linear(3, 1, device=DEVICE), b=ends[0], c=ends[1]))


def move_a_layer_last(policy, value):
    name, layer = list(policy.body.named_children())[1]
    if not list(layer.parameters()):
        delattr(policy.body, name)
        policy.body.add_module(name, layer)


def first_weight(policy):
    return next(policy.body.parameters())


def step_optimiser(policy, value):
    weight = first_weight(policy)
    weight.grad = torch.full_like(weight, value)
    torch.optim.SGD([weight], 1.0).step()


def hook(policy, value):
    for handle in policy.__dict__.pop("handles", ()):
        handle.remove()
    policy.handles = [policy.body.register_forward_hook(lambda module, inputs, output: output + value)]


# Each takes an `Editable` and a number.
EDITS = {
    "through .data": lambda policy, value: first_weight(policy).data.add_(value),
    "new .data": lambda policy, value: setattr(first_weight(policy), "data", first_weight(policy).data + value),
    "optimiser": step_optimiser,
    "buffer": lambda policy, value: policy.shift.fill_(value),
    "new buffer": lambda policy, value: setattr(policy, "shift", one(value)),
    "view": lambda policy, value: policy.newest.fill_(value),
    "number": lambda policy, value: setattr(policy, "gain", value),
    "nested number": lambda policy, value: setattr(policy.settings, "bias", value),
    "array": lambda policy, value: policy.settings.table.fill(value),
    "list": lambda policy, value: policy.offsets.append(one(value)),
    "attribute comes or goes": lambda policy, value: (
        delattr(policy, "extra") if hasattr(policy, "extra") else setattr(policy, "extra", one(value))
    ),
    "mode": lambda policy, value: policy.train(not policy.training),
    "layers": replace_layers,
    "order": move_a_layer_last,
    "hook": hook,
}
