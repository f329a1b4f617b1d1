import gymnasium
import pytest
import torch
from device import DEVICE, START_METHOD
from kit import TUTORIAL, Wide, assert_on, assert_same, collecting, linear_policy, on_cpu, ready, tutorial_env
from torchrl.envs import (
    CatFrames,
    EnvCreator,
    GymEnv,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
)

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
        batches.append(on_cpu(collector.next()).select("action"))
        starts = on_cpu(collector.next())["observation"].flatten(1)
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


def seeded(seed=123):
    (env := GymEnv("Pendulum-v1")).set_seed(seed)
    return env


def seeded_by_a_reset():
    (env := gymnasium.make("Pendulum-v1")).reset(seed=123)
    return env


@pytest.mark.parametrize("make", [seeded, seeded_by_a_reset])
def test_a_seed_that_the_function_sets_is_kept(make):
    with collecting(make) as alone, collecting([make, lambda: seeded(5)]) as workers:
        starts = workers.next()["observation"][:, 0]
        assert starts[0].equal(alone.next()["observation"][0]) and not starts[1].equal(starts[0])


@pytest.mark.parametrize("make", [seeded, seeded_by_a_reset])
def test_with_num_envs_it_is_the_first_members_and_the_others_follow(make):
    starts = [torch.manual_seed(seed) and ready(make, num_envs=3).reset()["observation"] for seed in (1, 2)]
    assert starts[0].equal(starts[1]) and starts[0][0].equal(ready(make).reset()["observation"])
    assert len(set(starts[0][:, 0].tolist())) == 3


@pytest.mark.parametrize("start_method", [START_METHOD, "spawn"], indirect=True)
def test_an_env_creator_shares_its_running_statistics(start_method):
    creator = EnvCreator(
        lambda: TransformedEnv(GymEnv("Pendulum-v1"), VecNorm(["observation"], decay=1.0, new_api=False))
    )

    def count():
        return collector.state_dict()["env_state_dict"]["_extra_state"]["observation_count"].item()

    with collecting(creator, num_collectors=2) as collector:
        before = count()
        collector.next(), collector.next()
        assert count() == before + 8


def test_a_worker_keeps_a_subclasss_step():
    class Doubled(Wide):
        def step(self, tensordict):
            return super().step(tensordict).set(("next", "reward"), torch.full((1,), 2.0, dtype=torch.float64))

    for env in (Doubled, ready(Doubled(), StepCounter())):
        with collecting(env, num_collectors=1) as collector:
            assert collector.next()["next", "reward"].eq(2).all()
