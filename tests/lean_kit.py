"""Small Gymnasium envs, and collecting from one setup on both paths."""

import gymnasium
import numpy as np
import torch
from device import DEVICE
from gymnasium import spaces
from kit import ROUNDING, assert_same
from tensordict import TensorDict

from mps_transforms import make_collector

ACTIONS = {
    "box": lambda: spaces.Box(-2.0, 3.0, (2,), np.float32),
    "wide box": lambda: spaces.Box(-0.1, 0.1, (2,), np.float64),
    "discrete": lambda: spaces.Discrete(2),
}


class Drift(gymnasium.Env):
    """It ends at random in both ways, reuses its array, and overwrites the action that it is given."""

    def __init__(self, action="box", sees="vector"):
        self.action_space, self.sees = ACTIONS[action](), sees
        vector, image = spaces.Box(-np.inf, np.inf, (3,), np.float64), spaces.Box(0, 255, (4, 4, 3), np.uint8)
        inner = spaces.Dict(speed=spaces.Box(-9.0, 9.0, (1,), np.float32))
        self.observation_space = (
            vector if sees == "vector" else spaces.Dict(observation=vector, pixels=image, more=inner)
        )
        self.position = np.zeros(3)

    def observe(self):
        if self.sees == "vector":
            return self.position
        image = self.np_random.integers(0, 255, (4, 4, 3), np.uint8)
        return {"observation": self.position, "pixels": image, "more": {"speed": np.float32(self.position[:1] % 1)}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:] = self.np_random.normal(3, 2, 3)
        return self.observe(), {}

    def step(self, action):
        self.position += np.sum(action) * self.np_random.normal(size=3)
        if isinstance(action, np.ndarray):
            action *= 0
        terminated, truncated = (bool(flag) for flag in self.np_random.random(2) < 0.12)
        return self.observe(), self.position[0] / 3, terminated, truncated, {}


def on_both_paths(make, between=None, batches=2, steps=12, **options):
    """Collect from `make()`, an env and a policy, with `lean` off and on. All that comes out must be the same."""
    results = []
    for lean in (False, True):
        torch.manual_seed(0)
        env, policy = make()
        env.set_seed(0)
        given = {name: value() if name == "replay_buffer" else value for name, value in options.items()}
        frames = steps * env.batch_size.numel()
        collector = make_collector(env, policy, frames_per_batch=frames, lean=lean, **{"device": DEVICE} | given)
        seen = []
        for _ in range(batches):
            batch = collector.next()
            seen.append(given["replay_buffer"][:] if batch is None else batch)
            if between is not None:
                between(env, policy)
        state = {name: value for name, value in env.state_dict().items() if isinstance(value, torch.Tensor)}
        left = TensorDict(generator=torch.get_rng_state(), reset=env.reset().cpu().to_dict(), state=state)
        collector.shutdown()
        results.append([*seen, left])
    for theirs, ours in zip(*results, strict=True):
        assert (ours.shape, ours.names) == (theirs.shape, theirs.names)
        assert_same(ours, theirs, ROUNDING)
    return results[1][:-1]
