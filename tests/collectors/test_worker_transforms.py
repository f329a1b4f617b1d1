import pytest
import torch
from kit import Wide, assert_on, collecting, ready
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    RewardScaling,
    RewardSum,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
)

pytestmark = pytest.mark.usefixtures("start_method")


@pytest.mark.parametrize("given", ["env", "function"])
def test_a_transforms_setting_is_followed_and_so_is_another_stack(given):
    env = ready(Wide(length=99), StepCounter(50))
    with collecting(env if given == "env" else lambda: env, num_collectors=1) as collector:
        for limit in (2, 50):
            env.transform[0].max_steps = limit
            assert collector.next()["next", "truncated"].any().item() == (limit == 2)
        env.append_transform(RewardSum())
        assert "episode_reward" in collector.next()


def test_an_edit_finds_its_transform_among_casts_and_others_of_its_kind():
    first, second = RewardScaling(0.0, 1.0), RewardScaling(0.0, 1.0)
    with collecting(TransformedEnv(Wide(), Compose(DoubleToFloat(), first, second)), num_collectors=1) as collector:
        first.loc.fill_(1), second.scale.fill_(10)
        assert collector.next()["next", "reward"].flatten().tolist() == pytest.approx([11] * 4)


class Bonus(Transform):
    def __init__(self):
        super().__init__(["reward"], ["reward"])
        self.table, self.calls = {"bonus": [0.0]}, 0

    def _apply_transform(self, reward):
        self.calls += 1
        return reward * 0 + self.calls + self.table["bonus"][0]


def test_a_worker_keeps_its_counters_and_takes_an_edit_to_a_table():
    with collecting(ready(Wide(length=99), bonus := Bonus()), num_collectors=1) as collector:
        before = collector.next()["next", "reward"][0, -1].item()
        bonus.table["bonus"][0] = 100.0
        assert collector.next()["next", "reward"][0, 0].item() == before + 101


def test_each_function_keeps_its_constants_but_for_those_that_the_parent_changes():
    made = []

    def scaled(scale):
        return lambda: made.append(RewardScaling(0.0, scale)) or TransformedEnv(Wide(), made[-1])

    with collecting([scaled(10.0), scaled(50.0)]) as collector:
        assert collector.next()["next", "reward"][:, 0, 0].tolist() == pytest.approx([1, 5])
        made[0].loc.fill_(2)
        assert collector.next()["next", "reward"][:, 0, 0].tolist() == pytest.approx([3, 7])


def test_functions_that_leave_calibration_to_mps_ready_share_one_set_of_statistics():
    with collecting([lambda: ready("Pendulum-v1", normalize=True) for _ in range(2)]) as collector:
        state, seen = collector.state_dict()["env_state_dict"], collector.next()["observation"].cpu()
    raw = seen * state["transforms.0.scale"] + state["transforms.0.loc"]
    torch.testing.assert_close(raw[..., :2].norm(dim=-1), torch.ones(2, 2))


def test_the_first_vecnorm_gives_a_warning_since_it_is_not_merged():
    env = ready(Wide, VecNorm(["observation"]))
    with pytest.warns(UserWarning, match="VecNorm keeps updating") as caught, collecting(env, num_collectors=1) as c:
        assert_on(c.next())
    assert caught[0].filename.endswith("kit.py")


def test_each_worker_may_be_given_an_env_with_statistics_of_its_own():
    envs = [ready(Wide(), normalize=["observation"]) for _ in range(2)]
    envs[1].transform[0].loc[1] = 0
    with collecting(envs) as collector:
        assert collector.next()["observation"][:, 0, 1].tolist() == [0, 4]
        saved = collector.state_dict()
        envs[1].init_stats(5)
        collector.load_state_dict(saved)
        assert collector.next()["next", "observation"][:, 0, 1].tolist() == [0, 4]
