import functools
import multiprocessing

import gymnasium
import pytest
import softmps
import torch
from device import COUNTERS, CPU, DEVICE, START_METHOD
from kit import TUTORIAL, Wide, assert_on, assert_same, ready, scripted_rollout, tutorial_env
from torchrl.envs import (
    AsyncEnvPool,
    DoubleToFloat,
    GymEnv,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

from mps_transforms import mps_ready

pytestmark = pytest.mark.filterwarnings("ignore:.*(lambda|float64|use_buffers)")
AT_IMPORT = sum(softmps.counters().values()) if COUNTERS else 0


def in_workers(value):
    return pytest.param(value, marks=pytest.mark.processes)


class Counting(GymEnv):
    def device_use(self):
        return sum(softmps.counters().values()) - AT_IMPORT if COUNTERS else 0


def assert_matches_stock(env, name):
    stock = TransformedEnv(SerialEnv(2, lambda: GymEnv(name)), DoubleToFloat())
    actions = stock.action_spec.rand([30])
    try:
        ours = scripted_rollout(env, actions)
        assert_on(ours)
        assert_same(ours, scripted_rollout(stock, actions))
    finally:
        env.close(raise_if_closed=False)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("kind", [SerialEnv, in_workers(functools.partial(ParallelEnv, mp_start_method=START_METHOD))])
@pytest.mark.parametrize("on", ["batch", "members", "both"])
@pytest.mark.parametrize("options", [{}, {"use_buffers": False}, {"non_blocking": True}], ids=str)
def test_a_device_on_the_batch_or_its_members_gives_way(kind, on, options):
    name, member_device = (TUTORIAL, None) if on == "batch" else ("CartPole-v1", DEVICE)
    batch = kind(2, lambda: GymEnv(name, device=member_device), device=None if on == "members" else DEVICE, **options)
    assert_matches_stock(mps_ready(batch, device=DEVICE), name)


@pytest.mark.only_on("mps", "cuda")
@pytest.mark.processes
def test_spawned_workers_share_cpu_buffers_and_never_use_the_device():
    env = mps_ready(ParallelEnv(2, lambda: Counting("CartPole-v1", device=DEVICE), use_buffers=False), device=DEVICE)
    env.rollout(3)
    buffer = env.base_env.shared_tensordict_parent
    assert (buffer.is_shared(), buffer["observation"].device, env.base_env.device_use()) == (True, CPU, [0, 0])
    assert_matches_stock(env, "CartPole-v1")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("keys", [None, ["observation"]])
def test_a_gymnasium_vector_env_gives_each_member_its_own_episodes(mode, keys):
    vector = gymnasium.make_vec(TUTORIAL, 3, "sync", vector_kwargs={"autoreset_mode": mode})
    env = mps_ready(vector, StepCounter(), device=DEVICE, keys=keys)
    check_env_specs(env)
    data = scripted_rollout(env, torch.rand(40, 3, 1) * 2 - 1).cpu()
    done, cosine = data["next", "done"].squeeze(-1), data["observation"][..., 3]
    assert done.any(1).all() and not done.all(0).equal(done.any(0))
    assert data["observation"][:, 1:][~done[:, :-1]].equal(data["next", "observation"][:, :-1][~done[:, :-1]])
    assert (cosine[data["step_count"].squeeze(-1) == 0] > 0.99).all()
    assert (data["next", "observation"][done][:, 3:5].min(-1).values < 0.99).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make_vec("CartPole-v1", 2),
        in_workers(lambda: gymnasium.make_vec("CartPole-v1", 2, "async", vector_kwargs={"context": START_METHOD})),
        lambda: gymnasium.wrappers.vector.ClipReward(gymnasium.make_vec("CartPole-v1", 2, "sync"), 0, 1),
    ],
    ids=["default", "async", "wrapped"],
)
def test_no_vector_env_spends_a_step_on_a_reset(make):
    env = mps_ready(make, device=DEVICE)
    data = env.rollout(80, break_when_any_done=False).cpu()
    env.close()
    after_done = data["observation"][:, 1:][data["next", "done"].squeeze(-1)[:, :-1]]
    assert len(after_done) and (after_done.abs() <= 0.05).all() and data["next", "reward"].eq(1).all()


@pytest.mark.processes
def test_members_that_call_mps_ready_work_unless_each_would_calibrate():
    members = functools.partial(ParallelEnv, 2, mp_start_method=START_METHOD)
    assert_matches_stock(mps_ready(members(lambda: mps_ready(tutorial_env, device=DEVICE)), device=DEVICE), TUTORIAL)
    with pytest.raises(ValueError, match=r"mps_ready\(ParallelEnv"):
        members(lambda: mps_ready(Wide, device=DEVICE, normalize=True, stats_frames=5))


def test_a_pools_own_methods_do_not_bypass_the_transforms():
    env = mps_ready(AsyncEnvPool([lambda: GymEnv("CartPole-v1")] * 2), device=DEVICE)
    try:
        assert_on(env.rollout(2))
        with pytest.raises(AttributeError, match="async_step_send would bypass"):
            env.async_step_send(env.rand_action())
        with pytest.raises(RuntimeError, match=r"AsyncEnvPool.*Use ParallelEnv"):
            env.rollout(200, break_when_any_done=False)
    finally:
        env.close()


@pytest.mark.parametrize("device", [DEVICE, "cpu"], ids=["device", "cpu"])
def test_members_without_buffers_reset_one_by_one(device):
    lengths = [{"max_episode_steps": 2}, {"max_episode_steps": 3}]
    batch = SerialEnv(2, lambda **kwargs: GymEnv("Pendulum-v1", **kwargs), create_env_kwargs=lengths, use_buffers=False)
    data = mps_ready(batch, StepCounter(), device=device).rollout(4, break_when_any_done=False)
    assert data["step_count"].squeeze(-1).tolist() == [[0, 1, 0, 1], [0, 1, 2, 0]]


class TestNumEnvs:
    def seeded_alike(self):
        env = GymEnv("Pendulum-v1")
        env.set_seed(0)
        return env

    @pytest.mark.parametrize("source", ["an id", "a function"])
    def test_members_have_their_own_seeds_and_one_set_of_statistics(self, source):
        starts = []
        for _ in range(2):
            torch.manual_seed(0)
            env = ready("Pendulum-v1" if source == "an id" else self.seeded_alike, num_envs=3, normalize=True)
            starts.append(env.reset()["observation"])
        assert torch.equal(*starts) and len(starts[0].cpu().unique(dim=0)) == 3
        assert env.batch_size == (3,) and env.transform[0].loc.shape == (3,) and starts[0].device == DEVICE

    def test_one_is_still_a_batch(self):
        assert ready(Wide, num_envs=1).rollout(2).shape == (1, 2)

    @pytest.mark.parametrize("count", [0, -1, 2.0, "4", True, 10**9])
    def test_a_count_that_is_none_is_refused(self, count):
        with pytest.raises(ValueError, match=r"num_envs=.* whole number from 1 to 4,096"):
            ready("Pendulum-v1", num_envs=count)

    def test_one_env_cannot_be_multiplied(self):
        with pytest.raises(TypeError, match="an id or a function"):
            ready(Wide(), num_envs=2)
