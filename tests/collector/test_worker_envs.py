import pytest
import torch
from device import DEVICE
from kit import TUTORIAL, Wide, assert_on, assert_same, collecting, linear_policy, on_host, ready, tutorial_env
from torchrl.envs import CatFrames, GymEnv, ParallelEnv, RewardSum, SerialEnv, StepCounter, VecNormV2

from mps_transforms import make_collector

pytestmark = pytest.mark.usefixtures("start_method")


@pytest.mark.parametrize(
    "env",
    [
        lambda: TUTORIAL,
        tutorial_env,
        lambda: [tutorial_env, lambda: GymEnv(TUTORIAL, device=DEVICE)],
        lambda: ready(SerialEnv(2, tutorial_env), StepCounter(), normalize=True),
        lambda: ready(ParallelEnv(2, tutorial_env), normalize=True),
    ],
    ids=["id", "env", "functions", "serial", "parallel"],
)
def test_workers_have_different_seeds_and_a_run_repeats(env):
    batches = []
    for _ in range(2):
        torch.manual_seed(0)
        collector = make_collector(env(), frames_per_batch=16, num_collectors=2, device=DEVICE)
        batches.append(on_host(collector.next()).select("action"))
        starts = on_host(collector.next())["observation"].flatten(1)
        collector.shutdown()
    assert_same(*batches)
    assert not batches[0][0]["action"].equal(batches[0][1]["action"]) and not starts[0].equal(starts[1])


def test_new_statistics_and_loaded_states_reach_the_workers():
    env, policy = ready(Wide, normalize=["observation"]), linear_policy(3)
    saved = make_collector(env, policy, frames_per_batch=4).state_dict()
    saved["env_state_dict"]["transforms.0.loc"][1] = -6
    saved["policy_state_dict"]["module.weight"].zero_()
    saved["traj_pool"] = {name: count + 100 for name, count in saved["traj_pool"].items()}
    collector = make_collector(env, policy, frames_per_batch=4, num_collectors=2)
    assert collector.next()["next", "observation"][..., 1].eq(0).all()
    collector.load_state_dict(saved)
    batch = collector.next()
    assert batch["next", "observation"][..., 1].eq(10).all() and batch["action"].eq(policy.module.bias).all()
    assert batch["collector", "traj_ids"].min().item() > 100
    make_collector(env, policy, frames_per_batch=4).load_state_dict(collector.state_dict())
    collector.shutdown()


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_a_function_may_put_float64_members_of_a_batch_on_the_device(kind):
    def make():
        return kind(2, lambda: GymEnv(TUTORIAL, device=DEVICE))

    for workers in (None, 1):
        collector = make_collector(make, linear_policy(), frames_per_batch=8, num_collectors=workers, device=DEVICE)
        assert_on(collector.next())
        collector.shutdown()


def test_each_worker_stacks_its_own_frames():
    env = ready(Wide, CatFrames(2, -1, [("sensors", "near")]), normalize=["observation"])
    collector = make_collector(env, frames_per_batch=4, num_collectors=2)
    collector.next()
    collector.load_state_dict(collector.state_dict())
    assert collector.next()["sensors", "near"][0, 0].tolist() == pytest.approx([1.1, 1.1, 2.1, 2.1])
    collector.shutdown()


@pytest.mark.parametrize("given", ["env", "function"])
def test_a_transforms_setting_is_followed_and_another_stack_gives_a_warning(given):
    env = ready(Wide(length=99), StepCounter(50))
    with collecting(env if given == "env" else lambda: env, num_collectors=1) as collector:
        for limit in (2, 50):
            env.transform[0].max_steps = limit
            assert collector.next()["next", "truncated"].any().item() == (limit == 2)
        env.append_transform(RewardSum())
        with pytest.warns(UserWarning, match="miss the change to the env's list of transforms"):
            collector.next()


def test_running_statistics_give_a_warning():
    env = ready(Wide, VecNormV2(["observation"]))
    with pytest.warns(UserWarning, match="VecNormV2 keeps updating") as caught, collecting(env, num_collectors=1) as c:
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
