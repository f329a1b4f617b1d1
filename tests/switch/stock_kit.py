"""The second oracle: a program that works on `mps` with stock TorchRL does the same under the switch."""

import contextlib

import torch
from device import DEVICE
from kit import ROUNDING
from tensordict import TensorDict, is_tensor_collection
from tensordict.nn import TensorDictModule
from torchrl import data as rl
from torchrl import envs

from mps_transforms import install


def seen(value, values=True):
    """What a program can tell of `value`: structure, devices, dtypes and, if asked, numbers."""
    if isinstance(value, torch.Tensor):
        return value.device.type, value.dtype, tuple(value.shape), *([value.detach().cpu().clone()] * values)
    if isinstance(value, rl.Composite) or is_tensor_collection(value):
        return str(value.device), tuple(value.shape), {key: seen(each, values) for key, each in value.items()}
    if isinstance(value, rl.TensorSpec):
        limits = tuple(value.space) if isinstance(value, rl.Bounded) else getattr(value, "mask", None)
        return type(value).__name__, str(value.device), value.dtype, tuple(value.shape), seen(limits)
    if isinstance(value, envs.EnvBase):
        return type(value).__name__, str(value.device), seen(value.specs)
    if isinstance(value, dict):
        return {key: seen(each, values) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [seen(each, values) for each in value]
    return value if isinstance(value, int | float | str | torch.device | None) else type(value).__name__


def assert_alike(ours, theirs, where="result"):
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=1e-5 + ROUNDING, atol=1e-5 + ROUNDING, msg=f"{where} differs")
    elif isinstance(theirs, dict | list | tuple) and type(ours) is type(theirs):
        names = list(theirs) if isinstance(theirs, dict) else range(len(theirs))
        assert len(ours) == len(theirs) and (not isinstance(theirs, dict) or set(ours) == set(theirs)), where
        for name in names:
            assert_alike(ours[name], theirs[name], f"{where}[{name!r}]")
    elif theirs != "None":  # A tensordict that has no device on stock may report that of all its leaves.
        assert ours == theirs, f"{where}: {ours}, and on stock {theirs}"


def as_on_stock(program, may_fail=False):
    """Run `program` on stock `mps` and under the switch, and compare. Return whether stock could be the oracle."""
    results = []
    for way in (contextlib.nullcontext, install):
        with way():
            torch.manual_seed(0)
            try:
                results.append(seen(program()))
            except Exception:
                if results or not may_fail:
                    raise
                return False
    assert_alike(results[1], results[0])
    return True


class Noting:
    """Notes each call of the user's own `step` and `reset`, and where its data is."""

    def step(self, tensordict):
        self.calls = [*self.calls, ("step", tensordict["action"].is_mps)]
        return super().step(tensordict)

    def reset(self, *args, **kwargs):
        data = super().reset(*args, **kwargs)
        self.calls = [*self.calls, ("reset", data["observation"].is_mps)]
        return data


class NotingGym(Noting, envs.GymEnv):
    calls = ()


class Walk(Noting, envs.EnvBase):
    """Written in torch, with a goal of its own on the device."""

    calls = ()

    def __init__(self, device):
        super().__init__(device=device)
        self.observation_spec = rl.Composite(observation=rl.Unbounded(3))
        self.action_spec = rl.Bounded(-2, 2, (1,))
        self.reward_spec = rl.Unbounded(1)
        self.register_buffer("goal", torch.ones(3, device=device))

    def distance(self, position):
        return (position - self.goal).abs().sum(-1, keepdim=True)

    def _reset(self, tensordict):
        return TensorDict(observation=torch.rand(3, device=self.device), device=self.device)

    def _step(self, tensordict):
        moved = tensordict["observation"] + tensordict["action"]
        return TensorDict(observation=moved, reward=-self.distance(moved), done=moved[:1] > 3, device=self.device)

    def _set_seed(self, seed):
        torch.manual_seed(seed)


def pendulum(device=DEVICE):
    return envs.GymEnv("Pendulum-v1", device=device)


def stacked(base):
    return envs.TransformedEnv(base, envs.Compose(envs.StepCounter(3), envs.RewardSum()))


ENVS = {
    "wrapper": lambda: NotingGym("Pendulum-v1", device=DEVICE),
    "moved wrapper": lambda: NotingGym("Pendulum-v1").to(DEVICE),
    "stack": lambda: stacked(pendulum()),
    "moved stack": lambda: stacked(pendulum("cpu")).to(DEVICE),
    "batch": lambda: envs.SerialEnv(2, lambda: stacked(pendulum())),
    "own": lambda: Walk(DEVICE),
    "own, moved and stacked": lambda: stacked(Walk("cpu")).to(DEVICE),
}


def seeded(kind):
    (env := ENVS[kind]()).set_seed(0)
    return env


def steer():
    """The same weights whatever has been drawn before."""
    layer = torch.nn.Linear(3, 1).requires_grad_(False)
    layer.weight.copy_(torch.tensor([0.5, -0.2, 0.1])), layer.bias.fill_(0.7)
    return TensorDictModule(layer, ["observation"], ["action"]).to(DEVICE)


def frames(start, count=4):
    numbers = torch.arange(start, start + count, dtype=torch.float32)
    ends = {"done": (numbers % 2 == 1)[:, None], "reward": numbers[:, None].clone()}
    return TensorDict({"x": numbers[:, None].clone(), "next": ends}, [count]).to(DEVICE)


BUFFERS = {
    "on mps": lambda: {"storage": rl.LazyTensorStorage(12, device=DEVICE)},
    "prefetching": lambda: {"storage": rl.LazyTensorStorage(12, device=DEVICE), "prefetch": 1},
    "list": lambda: {"storage": rl.ListStorage(12)},
    "prefetching list": lambda: {"storage": rl.ListStorage(12), "prefetch": 1},
}


def filled(kind):
    """Stock TorchRL would prefetch on the device from a second thread, so only the switch's buffer prefetches."""
    options = BUFFERS[kind]()
    if not hasattr(envs.EnvCreator.init_, "__wrapped__"):
        options.pop("prefetch", None)
    sampler = rl.SamplerWithoutReplacement(shuffle=False)
    buffer = rl.TensorDictReplayBuffer(batch_size=2, sampler=sampler, **options)
    buffer.extend(frames(0))
    return buffer


def public_names(*classes):
    bases = [base for cls in classes for base in cls.__mro__ if base.__module__.startswith("torchrl")]
    return {name for base in bases for name in vars(base) if not name.startswith("_")}
