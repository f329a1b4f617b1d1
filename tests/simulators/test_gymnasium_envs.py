"""Spaces that TorchRL reads wrongly, or not at all."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from kit import acting, collecting, ready
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, TransformedEnv

from mps_transforms import install, mps_ready

PLAIN = spaces.Box(-1, 1, (1,))


class Declaring(gymnasium.Env):
    def __init__(self, observation_space=PLAIN, action_space=PLAIN):
        self.observation_space, self.action_space = observation_space, action_space


class Checking(Declaring):
    """It insists on legal actions."""

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 0.0, False, False, {}


STARTS = {
    "action": {"action_space": spaces.Discrete(3, start=-5)},
    "choices": {"action_space": spaces.MultiDiscrete([2, 2], start=[0, 7])},
    "unlike choices": {"action_space": spaces.MultiDiscrete([2, 3], start=[-4, 7])},
    "choices from 0": {"action_space": spaces.MultiDiscrete([3, 3])},
    "observation": {"observation_space": spaces.Dict(car=spaces.Dict(gear=spaces.Discrete(3, start=5)))},
}
WAYS = {
    "gymnasium": ready,
    "torchrl": lambda make: ready(GymWrapper(make(), categorical_action_encoding=True)),
    "num_envs": lambda make: ready(lambda: GymWrapper(make()), num_envs=2),
    "a collector's": lambda make: TransformedEnv(GymWrapper(make())),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("space", STARTS)
def test_a_discrete_space_starts_where_it_says(space, way):
    env = WAYS[way](lambda: Checking(**STARTS[space]))
    with collecting(env, frames_per_batch=20) as collector:
        outcome = collector.next()["next"].to(env.device or "cpu")
    assert all(env.observation_spec.is_in(step.select(*env.observation_spec.keys())) for step in outcome.unbind(-1))


def test_so_does_that_of_an_id_whose_class_takes_no_arguments(monkeypatch):
    bare = type(
        "Bare",
        (gymnasium.Env,),
        {"observation_space": PLAIN, "reset": Checking.reset, "step": Checking.step} | STARTS["action"],
    )
    monkeypatch.setitem(gymnasium.registry, "Bare-v0", gymnasium.envs.registration.EnvSpec("Bare-v0", bare))
    assert ready("Bare-v0").rollout(9).shape == (9,)


@pytest.mark.only_on("mps")
def test_under_the_switch_a_program_keeps_torchrls_reading():
    policy = acting(lambda x: torch.tensor(-5))
    with install():
        env = GymWrapper(Checking(**STARTS["action"]), categorical_action_encoding=True, device=DEVICE)
        assert Collector(env, policy, frames_per_batch=4).next()["action"].eq(-5).all()


def nested(name, depth):
    return functools.reduce(lambda inner, _: spaces.Dict({name: inner}), range(depth), PLAIN)


@pytest.mark.parametrize("lean", [False, True])
def test_a_group_of_observations_may_be_called_state(lean):
    env = ready(Checking(spaces.Dict(state=nested("position", 2))))
    with collecting(env, lean=lean) as collector:
        assert collector.next()["observation", "position", "position"].shape == (4, 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Checking(nested("state", 2)), r"inner observation \('state', 'state'\)"),
        (lambda: Checking(nested("a", 2000)), "32 levels"),
        (lambda: SyncVectorEnv([lambda: Checking(**STARTS["action"])]), "start=.*num_envs"),
        (lambda: SyncVectorEnv([lambda: Checking(nested("a", 1))], autoreset_mode="SameStep"), "last observation"),
    ],
)
def test_what_torchrl_would_misread_is_refused_by_name(make, cause):
    with pytest.raises(ValueError, match=cause):
        ready(make())


@pytest.mark.parametrize(
    ("space", "cause"),
    [(spaces.Box(0, 9, (1,), np.dtype(">f4")), ">f4"), (type("Mission", (spaces.Space,), {})(), "Mission")],
    ids=["dtype", "kind"],
)
def test_a_space_that_torchrl_cannot_read_is_named(space, cause):
    with pytest.raises(ValueError, match=rf"can't read a space of Declaring: .*{cause}.*FilterObservation"):
        mps_ready(Declaring(spaces.Dict(odd=space)), device=DEVICE)
