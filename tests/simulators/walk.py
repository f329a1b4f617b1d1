"""A small env for the tests of this folder. Helpers import this module, so it imports no PyTorch."""

import gymnasium
import numpy as np


class Walk(gymnasium.Env):
    """Observes its level and a random number. An episode takes three steps, and only its last one has a verdict."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.level = 0.0

    def observe(self):
        return np.array([self.level, 5 + self.np_random.normal()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {"steps": 0}

    def step(self, action):
        self.steps += 1
        has_ended = self.steps == 3
        info = {"steps": self.steps, "mood": "calm"}
        if has_ended:
            info |= {"is_success": np.True_, "result": {"score": np.array([7.5])}}
        return self.observe(), 1.0, has_ended, False, info


def set_level(simulator, level):
    simulator.unwrapped.level = level


def normalising():
    return gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(Walk()))
