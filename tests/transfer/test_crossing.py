"""Memory that two parties share never gives a wrong number."""

import gymnasium
import numpy as np
import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import TUTORIAL, acting, collecting, on_cpu, ready
from torchrl.envs import (
    Compose,
    GymEnv,
    GymWrapper,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
)

from mps_transforms import SafeDeviceCast, mps_ready


class InPlace(gymnasium.Env):
    """Returns one array again and again, and zeroes the action where it lies."""

    def __init__(self, dtype=np.float32):
        self.observation_space = self.action_space = gymnasium.spaces.Box(-9, 9, (1,), dtype)
        self.age = np.zeros(1, dtype)

    def reset(self, *, seed=None, options=None):
        self.age[:] = 0
        return self.age, {}

    def step(self, action):
        action[:] = 0
        self.age += 1
        return self.age, 1.0, bool(self.age[0] == 3), False, {}


def assert_counts(data):
    data = on_cpu(data).reshape(-1)[:5]
    assert data["observation"].flatten().tolist() == [0, 1, 2, 0, 1]
    assert data["next", "observation"].flatten().tolist() == [1, 2, 3, 1, 2]
    assert data["action"].flatten().tolist() == [5, 6, 7, 5, 6]


SIMULATORS = {
    "float32": InPlace,
    "float64": lambda: InPlace(np.float64),
    "vector": lambda: gymnasium.vector.SyncVectorEnv([InPlace] * 2, copy=False),
    "serial": lambda: SerialEnv(2, lambda: GymWrapper(InPlace()), use_buffers=False),
}


@pytest.mark.parametrize("name", SIMULATORS)
@pytest.mark.parametrize("device", [DEVICE, CPU], ids=["device", "cpu"])
@pytest.mark.parametrize("keys", [None, ["observation"], []], ids=str)
def test_a_simulator_that_works_in_place_in_a_rollout(name, device, keys):
    env = mps_ready(SIMULATORS[name](), device=device, keys=keys)
    assert_counts(env.rollout(5, acting(lambda x: x + 5), break_when_any_done=False))


@pytest.mark.parametrize("name", SIMULATORS)
@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_a_simulator_that_works_in_place_in_a_collector(name, act_on):
    with collecting(SIMULATORS[name](), acting(lambda x: x + 5), act_on=act_on, frames_per_batch=10) as collector:
        assert_counts(collector.next())


@pytest.mark.usefixtures("start_method")
def test_a_simulator_that_works_in_place_in_a_worker():
    with collecting(InPlace, acting(lambda x: x + 5), num_collectors=1, frames_per_batch=5) as collector:
        assert_counts(collector.next())


class Echo(Transform):
    """Reads the last observation without declaring it."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("reward", tensordict["observation"][:1].clone())


@pytest.mark.parametrize(
    "wrap", [ready, lambda env, *stack: TransformedEnv(env, Compose(*stack, SafeDeviceCast(DEVICE)))]
)
@pytest.mark.parametrize(
    ("make", "transform", "key", "result"),
    [
        (PendulumEnv, StepCounter, "th", "th"),
        (lambda: GymEnv("Pendulum-v1"), StepCounter, "step_count", "step_count"),
        (lambda: GymEnv("CartPole-v1"), RewardSum, "episode_reward", "episode_reward"),
        (lambda: GymEnv("Pendulum-v1"), Echo, "observation", "reward"),
    ],
    ids=["simulator's state", "counter", "sum", "undeclared"],
)
def test_an_edit_through_data_reaches_the_step(wrap, make, transform, key, result):
    results = []
    for env in (TransformedEnv(make(), transform()), wrap(make(), transform())):
        env.set_seed(0)
        data = env.reset().update(env.full_action_spec.zero())
        data[key].data.fill_(2)
        results.append(env.step(data)["next", result].cpu())
    torch.testing.assert_close(*results)


def test_an_edit_through_data_reaches_a_reset_of_some_members():
    env = ready(SerialEnv(2, lambda: GymEnv(TUTORIAL)), StepCounter())
    data = env.step_mdp(env.rand_step(env.reset()))
    data["done"].data[0] = True
    data["observation"].data[1] = 7
    data = on_cpu(env.maybe_reset(data))
    assert data["step_count"].flatten().tolist() == [0, 1] and data["observation"][1].eq(7).all()


@pytest.mark.only_on("mps", "cuda")
def test_state_comes_down_with_the_action_and_an_observation_does_not():
    env = ready(TUTORIAL, StepCounter())
    data = env.rand_action(env.reset())
    with traffic() as spent:
        env.step(data)
    assert (spent["waits"], spent["bytes_down"]) == (1, 4 + 8)
