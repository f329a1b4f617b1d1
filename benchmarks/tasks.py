"""Two small tasks for `mps-transforms ppo --env tasks:...`: one observes a dict, and one an image."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Reach(gymnasium.Env):
    """Steer a point to a goal. Each step costs the distance that is left."""

    observation_space = Dict(position=Box(-1, 1, (2,), np.float64), goal=Box(-1, 1, (2,), np.float64))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        return {"position": self.position, "goal": self.goal.copy()}, {}

    def step(self, action):
        self.position = np.clip(self.position + 0.15 * action, -1, 1)
        distance = np.linalg.norm(self.position - self.goal)
        return {"position": self.position, "goal": self.goal.copy()}, -distance, False, False, {}


class Catch(gymnasium.Env):
    """Move a paddle under a falling ball, on 8 by 8 cells of 3 by 3 pixels. A catch gives 1, and a miss -1."""

    observation_space, action_space = Box(0, 255, (24, 24, 3), np.uint8), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, self.np_random.integers(8), 4
        return self.picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, 7)
        has_landed = self.row == 7
        return self.picture(), has_landed * (1.0 if self.ball == self.paddle else -1.0), has_landed, False, {}

    def picture(self):
        cells = np.zeros((8, 8, 3), np.uint8)
        cells[self.row, self.ball, 0] = cells[7, self.paddle, 1] = 255
        return cells.repeat(3, 0).repeat(3, 1)


gymnasium.register("Reach-v0", Reach, max_episode_steps=30)
gymnasium.register("Catch-v0", Catch)
