"""A batch of Gymnasium envs gives the specs and the data of TorchRL's `SerialEnv`, whatever the spaces."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from kit import assert_same, collecting, ready
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, check_env_specs

BOX = spaces.Box(-1, 1, (2,), np.float64)
SPACES = {
    "boxes": (BOX, BOX),
    "a scalar": (spaces.Box(-1, 1, ()), spaces.Box(-1, 1, (1,))),
    "choices": (spaces.Discrete(3), spaces.Discrete(4)),
    "like choices": (spaces.MultiDiscrete([3, 3]), spaces.MultiDiscrete([2, 2])),
    "unlike choices": (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([4, 2])),
    "flags": (spaces.MultiBinary(3), spaces.MultiBinary(2)),
    "an image": (spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Discrete(2)),
    "dicts": (spaces.Dict(state=BOX, more=spaces.Dict(room=spaces.Discrete(3))), spaces.Dict(a=BOX, b=BOX)),
    "a tuple": (spaces.Tuple([BOX, BOX]), BOX),
}


class Sampling(gymnasium.Env):
    """Observes random values, pays for its action, and refuses a step after the end of an episode."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.has_ended = False
        return self.observation_space.sample(), {}

    def step(self, action):
        assert not self.has_ended
        self.has_ended = bool(self.np_random.random() < 0.3)
        flat = spaces.flatten(self.action_space, action)
        reward = float(flat @ np.arange(1, len(flat) + 1))
        return self.observation_space.sample(), reward, self.has_ended, False, {}


def both(name):
    def make():
        return Sampling(*SPACES[name])

    serial = SerialEnv(3, lambda: GymWrapper(make()))
    return ready(make, StepCounter(), num_envs=3, seed=1), ready(serial, StepCounter(), seed=1)


@pytest.mark.parametrize("name", SPACES)
def test_the_specs_rollouts_and_batches_are_a_serial_envs(name):
    envs, seen = both(name), []
    assert envs[0].specs == envs[1].specs
    for env in envs:
        torch.manual_seed(0)
        rollout = env.rollout(8, break_when_any_done=False)
        with collecting(env, frames_per_batch=24) as collector:
            seen.append((rollout, collector.next()))
    for ours, theirs in zip(*seen, strict=True):
        assert_same(ours, theirs)


def test_a_rollout_until_all_are_done_leaves_the_finished_simulators_alone():
    rollouts = []
    for env in both("boxes"):
        torch.manual_seed(0)
        rollouts.append(env.rollout(50, break_when_any_done=False, break_when_all_done=True))
    assert_same(*rollouts)
    assert len(set(rollouts[0]["next", "step_count"][:, -1].flatten().tolist())) > 1


def test_text_is_observed_too():
    env = ready(lambda: Sampling(spaces.Dict(place=BOX, word=spaces.Text(4)), BOX), num_envs=2)
    assert all(isinstance(word, str) for words in env.rollout(2)["word"] for word in words)


def test_a_copy_goes_on_by_itself():
    env, _ = both("boxes")
    check_env_specs(env)
    twin = copy.deepcopy(env)
    assert_same(env.reset(), twin.reset())
