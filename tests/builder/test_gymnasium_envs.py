"""Spaces that TorchRL reads wrongly, or not at all."""

import warnings

import gymnasium
import numpy as np
import pytest
from device import DEVICE
from gymnasium import spaces
from torchrl.envs import GymWrapper

from mps_transforms import mps_ready

PLAIN = spaces.Box(-1, 1, (1,))


class Declaring(gymnasium.Env):
    def __init__(self, observation_space=PLAIN, action_space=PLAIN):
        self.observation_space, self.action_space = observation_space, action_space


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("action_space", spaces.Discrete(3, start=-1)),
        ("action_space", spaces.MultiDiscrete([2, 2], start=[0, 1])),
        ("observation_space", spaces.Dict(gear=spaces.Discrete(3, start=5))),
    ],
    ids=["action", "multi-discrete", "nested observation"],
)
@pytest.mark.parametrize("wrap", [lambda env: env, GymWrapper], ids=["gymnasium", "torchrl"])
def test_a_space_that_does_not_start_at_zero_gets_a_warning(name, space, wrap):
    with pytest.warns(UserWarning, match=rf"The {name} holds .*start=.*counts its values from 0") as caught:
        mps_ready(wrap(Declaring(**{name: space})), device=DEVICE)
    assert caught[-1].filename == __file__


def test_torchrl_still_ignores_the_start_and_the_repair_ends_the_warning():
    env = Declaring(action_space=spaces.Discrete(3, start=-1))
    assert GymWrapper(env, categorical_action_encoding=True).action_spec.enumerate().tolist() == [0, 1, 2]
    with warnings.catch_warnings(action="error", category=UserWarning):
        mps_ready(gymnasium.wrappers.TransformAction(env, lambda action: action - 1, spaces.Discrete(3)), device=DEVICE)


@pytest.mark.parametrize(
    ("space", "cause"),
    [(spaces.Box(0, 9, (1,), np.dtype(">f4")), ">f4"), (type("Mission", (spaces.Space,), {})(), "Mission")],
    ids=["dtype", "kind"],
)
def test_a_space_that_torchrl_cannot_read_is_named(space, cause):
    with pytest.raises(ValueError, match=rf"can't read a space of Declaring: .*{cause}.*FilterObservation"):
        mps_ready(Declaring(spaces.Dict(odd=space)), device=DEVICE)
