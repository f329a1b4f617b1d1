"""A simulator that notes what it gives and gets, so that a test can compare an exported program with a rollout."""

import gymnasium
import numpy as np
import torch
from device import DEVICE
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.envs.utils import ExplorationType, set_exploration_type

from mps_transforms import export_policy


class Noted(gymnasium.Env):
    """`episodes` has a list for each episode, with the observation and the action of each step."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Box(-50, 50, (2,))

    def __init__(self):
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes.append([])
        return self.look(), {}

    def step(self, action):
        self.episodes[-1].append((self.seen, np.clip(action, -50, 50)))
        return self.look(), 1.0, False, len(self.episodes[-1]) == 20, {}

    def look(self):
        self.seen = self.np_random.normal([0, 3, -2], [1, 2, 0.5])
        return self.seen


def as_policy(function, in_key="observation"):
    return TensorDictModule(function, [in_key], ["action"]).to(DEVICE)


def recurrent(kind, features=3, **options):
    """A recurrent module, and a policy that begins with it."""
    cell = kind(input_size=features, hidden_size=6, in_key="observation", out_key="features", **options)
    return cell, TensorDictSequential(cell, as_policy(torch.nn.Linear(6, 2), "features")).to(DEVICE)


def rolled_out(env, policy, simulator):
    """The observations and the actions of two episodes, each with the shape `(2, 20, ...)`."""
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        for _ in range(2):
            env.rollout(20, policy)
    steps = simulator.episodes[-2:]
    return (torch.tensor(np.array([[step[part] for step in each] for each in steps])) for part in (0, 1))


def actions_of(program, observations):
    """What `program` does for `observations`, whose last two dimensions are time and features."""
    act, example = program.module(), program.example_inputs[1].get("memory")
    if example is None:
        return torch.stack([act(observation=each) for each in observations.unbind(-2)], -2)
    memory, actions = torch.zeros(*observations.shape[:-2], example.shape[-1]), []
    for observation in observations.unbind(-2):
        action, memory = act(observation=observation, memory=memory)
        actions.append(action)
    return torch.stack(actions, -2)


def assert_exports_rightly(env, policy, simulator):
    """Export, and compare with a rollout: both episodes as a batch, and one by itself. Return the program."""
    program = export_policy(env, policy)
    observations, right = rolled_out(env.eval(), policy, simulator)
    for rows in (slice(None), 1):
        torch.testing.assert_close(actions_of(program, observations[rows]), right[rows], atol=1e-4, rtol=1e-4)
    return program


class OnObservation(envs.Transform):
    """A base for the tests' transforms, which also changes an episode's first observation."""

    def __init__(self):
        super().__init__(["observation"], ["observation"])

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


class Bent(OnObservation):
    def _apply_transform(self, value):
        return value.sin()


class Drifting(OnObservation):
    calls = 0

    def _apply_transform(self, value):
        self.calls += 1
        return value + self.calls / 10


class Smoothed(OnObservation):
    last = None

    def _apply_transform(self, value):
        self.last = value if self.last is None else (self.last + value) / 2
        return self.last

    def _reset(self, tensordict, tensordict_reset):
        self.last = None
        return self._call(tensordict_reset)


class Noisy(OnObservation):
    def _apply_transform(self, value):
        return value + torch.randn_like(value)


class Differenced(envs.Transform):
    """Subtracts the last observation. It names no keys, and keeps no state in itself."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("observation", next_tensordict["observation"] - tensordict["observation"].cpu())


class Doubles(envs.Transform):
    """Changes the action, and names no keys."""

    def _inv_call(self, data):
        return data.set("action", data["action"] * 2)


class Counts(torch.nn.Module):
    """Adds the number of its calls to the action, once that has passed `after`."""

    def __init__(self, after=0, in_place=False):
        super().__init__()
        self.after, self.in_place = after, in_place
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, action):
        self.calls = self.calls.add_(1) if self.in_place else self.calls + 1
        return action + (self.calls - self.after).relu() / 10
