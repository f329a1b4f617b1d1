import sys

import gymnasium
import numpy as np
import pytest
from device import DEVICE
from kit import ready
from torchrl import envs
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, StepCounter

from mps_transforms import mps_ready


class ManyKeys(EnvBase):
    def __init__(self, count):
        super().__init__()
        self.observation_spec = Composite({f"sensor{index}": Unbounded(2) for index in range(count)})
        self.action_spec = Unbounded(1)

    def _reset(self, tensordict):
        return self.observation_spec.rand()

    def _step(self, tensordict):
        return self._reset(None).update(self.full_reward_spec.zero()).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


def test_the_work_grows_in_proportion_to_the_keys():
    def calls(count):
        made = 0

        def note(frame, event, argument):
            nonlocal made
            made += event == "call"

        simulator = ManyKeys(count)
        sys.setprofile(note)
        try:
            env = ready(ready(simulator, StepCounter(), normalize=True), normalize=True)
            env.load_state_dict(env.state_dict())
            env.rollout(2)
        finally:
            sys.setprofile(None)
        assert len(env.transform) == count + 2
        return made

    calls(2)
    assert calls(200) < 11 * calls(20)


def test_a_stock_cast_that_has_no_keys_of_its_own_can_be_anywhere_in_the_stack():
    stack = envs.Compose(envs.DoubleToFloat(), envs.RewardSum())
    env = ready(envs.TransformedEnv(envs.GymEnv("InvertedDoublePendulum-v5"), stack), normalize=True)
    assert any(isinstance(each, envs.ObservationNorm) and each.in_keys == ["observation"] for each in env.transform)


class Level(gymnasium.Env):
    """Observes a constant level, and a value around 50."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, level=4.0):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.level, 50 + self.np_random.normal()]), {}

    def step(self, action):
        return self.reset()[0], 7.0, False, False, {}


class PaidByLevel(envs.Transform):
    def _step(self, given, outcome):
        return outcome.set("reward", outcome["observation"][..., :1].float())


def paid_by_level(outcome):
    return outcome.set("reward", outcome["observation"][..., :1].float()) if "reward" in outcome else outcome


class Doubled(envs.ObservationTransform):
    def _apply_transform(self, observation):
        return 2 * observation

    def _reset(self, given, fresh):
        return self._call(fresh)


def clip():
    return envs.ClipTransform(["observation"], low=-0.5, high=0.5)


WAYS = {
    "given": lambda reader: ready(Level, reader, normalize=True),
    "appended": lambda reader: ready(Level, clip(), normalize=True, keep_raw=True).append_transform(reader),
    "given later": lambda reader: ready(ready(Level, normalize=True), reader),
    "for evaluation": lambda reader: ready(Level, reader, stats=ready(Level, normalize=True)),
    "named": lambda reader: ready(Level, reader, StepCounter(), normalize=["observation"]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reader", [PaidByLevel, lambda: paid_by_level], ids=["a class", "a function"])
def test_the_users_transform_sees_the_simulators_values(way, reader):
    outcome = WAYS[way](reader()).rollout(5)["next"]
    assert outcome["reward"].flatten().tolist() == [4] * 5
    assert 0 < outcome["observation"].abs().max() < 10


def test_a_stock_transform_that_copies_the_key_sees_them_too():
    copy = envs.RenameTransform(["observation"], ["seen"], create_copy=True)
    assert ready(Level, copy, normalize=["observation"]).reset()["seen"][0] == 4


@pytest.mark.parametrize("keeps_the_key", [True, False])
def test_an_appended_stock_transform_sees_them_unless_it_removes_the_key(keeps_the_key):
    for transform in (
        envs.RenameTransform(["observation"], ["seen"], create_copy=keeps_the_key),
        envs.CatTensors(["observation"], "seen", del_keys=not keeps_the_key),
    ):
        seen = ready(Level, normalize=True).append_transform(transform).reset()["seen"]
        assert (seen[0].item() == 4) == keeps_the_key


def test_an_env_for_evaluation_keeps_its_own_normaliser_of_actions():
    actions = envs.ObservationNorm(0.0, 2.0, in_keys=[], in_keys_inv=["action"], out_keys_inv=["action"])
    env = ready(Level, actions, stats=ready(Level, normalize=True))
    assert any(each.in_keys_inv == ["action"] for each in env.transform)


@pytest.mark.parametrize(
    "others", [[], [StepCounter, envs.RewardSum, envs.InitTracker, envs.DoubleToFloat]], ids=["last", "before others"]
)
def test_stock_transforms_at_the_end_rewrite_normalised_values(others):
    stack = [PaidByLevel(), clip(), envs.CatFrames(2, -1, ["observation"]), *(make() for make in others)]
    if others:
        stack.append(envs.TensorDictPrimer(memory=Unbounded(1)))
    env = ready(Level, *stack, normalize=["observation"])
    assert isinstance(env.transform[1], envs.ObservationNorm) and env.transform[1].loc.shape == (2,)
    assert env.rollout(20)["observation"].min() == -0.5


def test_statistics_that_were_saved_from_before_the_users_transform_are_refused_with_the_old_order():
    def in_the_old_order():
        norm = envs.ObservationNorm(in_keys=["observation"], standard_normal=True)
        return ready(Level, norm, Doubled(["observation"], ["observation"]))

    state, env = (
        in_the_old_order().state_dict(),
        ready(Level, Doubled(["observation"], ["observation"]), normalize=True),
    )
    with pytest.raises(ValueError, match=r"from before the Doubled.*ObservationNorm\(in_keys"):
        env.load_state_dict(state)
    env.load_state_dict(env.state_dict())
    in_the_old_order().load_state_dict(state)


@pytest.mark.parametrize("stats", ["fixed", "running"])
@pytest.mark.parametrize("level", [12345.678, 13580.2458, 100000.1, 1e6 + 0.1, 1700000.17, -1e12 / 3])
def test_a_large_constant_feature_keeps_a_gain_of_one(level, stats):
    env = mps_ready(lambda: Level(level), normalize=True, stats=stats, stats_frames=300, device=DEVICE)
    env.rollout(70)
    assert env.transform[0].scale[0] == 1


@pytest.mark.parametrize("has_stepped", [True, False])
@pytest.mark.parametrize(
    "normalisers",
    [
        lambda: [envs.VecNormV2(["observation", "reward"])],
        lambda: [envs.VecNormV2(["observation"]), envs.ObservationNorm(1.0, 0.1, in_keys=["reward"])],
    ],
    ids=["one", "two"],
)
def test_an_env_for_evaluation_gives_true_rewards(normalisers, has_stepped):
    env = ready(Level, *normalisers())
    if has_stepped:
        env.rollout(20)
    test_env = ready(Level, *normalisers(), envs.RewardSum(), stats=env)
    env.rollout(50)
    outcome = test_env.rollout(3)["next"]
    assert outcome["episode_reward"].flatten().tolist() == [7, 14, 21]
    assert outcome["observation"][:, 1].abs().max() < 10
    assert test_env.transform[0].loc["observation"].equal(env.transform[0].loc["observation"])
