import envpool
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import ClipReward, RecordEpisodeStatistics, TransformReward
from kit import assert_on, assert_same, collecting, ready
from torchrl.envs import StepCounter

from mps_transforms._simulators.processes import fast_cores

SHORT = {"num_envs": 3, "max_episode_steps": 6, "seed": 5}


def played_alone(name, member, actions):
    """The steps of one member, in a pool of its own that resets as EnvPool does: by spending a step."""
    pool = envpool.make_gymnasium(name, **SHORT | {"num_envs": 1, "seed": SHORT["seed"] + member})
    before, steps = pool.reset()[0], []
    for action in actions:
        after, reward, terminated, truncated, _ = pool.step(action[None])
        steps.append(np.concatenate([before[0], after[0], reward, terminated, truncated]))
        before = pool.step(action[None])[0] if terminated or truncated else after
    return torch.tensor(np.stack(steps)).float()


@pytest.mark.parametrize("lean", [False, True])
def test_no_transition_joins_two_episodes_and_each_ends_on_its_true_observation(lean):
    env = ready(envpool.make_gymnasium(name := "InvertedDoublePendulum-v4", **SHORT))
    with collecting(env, frames_per_batch=90, lean=lean) as collector:
        assert_on(batch := collector.next())
    for member, steps in enumerate(batch.cpu()):
        outcome = [steps["next", key] for key in ("observation", "reward", "terminated", "truncated")]
        expected = played_alone(name, member, steps["action"].double().numpy())
        assert torch.equal(torch.cat([steps["observation"], *outcome], -1), expected)
    assert batch["next", "terminated"].any() and batch["next", "truncated"].any()


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_seed_repeats_a_pools_episodes(name):
    env, rollouts = ready(envpool.make_gymnasium(name, **SHORT), normalize=True), []
    for seed in (1, 1, 2):
        torch.manual_seed(0)
        env.set_seed(seed)
        rollouts.append(env.rollout(20, break_when_any_done=False))
    assert_same(*rollouts[:2])
    assert not torch.equal(rollouts[0]["observation"], rollouts[2]["observation"])


def test_a_pool_that_cannot_fill_a_batch_is_refused_by_name():
    with pytest.raises(ValueError, match="Leave batch_size"):
        ready(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
    with pytest.raises(ValueError, match="make_gymnasium"):
        ready(envpool.make_dm("CartPole-v1"))


@pytest.mark.parametrize("name", ["CheetahRun-v1", "Blackjack-v1"])
def test_a_dict_or_a_tuple_of_observations_resets_member_by_member(name):
    env = ready(envpool.make_gymnasium(name, num_envs=2))
    before = env.step_mdp(env.rand_step(env.reset())).select(*env.observation_spec.keys())
    after = env.reset(before.clone().set("_reset", torch.tensor([[True], [False]], device=env.device)))
    assert [(after[index].select(*before.keys()) == before[index]).all() for index in (0, 1)] == [False, True]


def test_a_wrapped_pool_counts_its_episodes_and_gives_its_info():
    recorder = RecordEpisodeStatistics(envpool.make_gymnasium("Hopper-v5", **SHORT))
    env = ready(ClipReward(recorder, 0, 0.5)).auto_register_info_dict()
    recorder.length_queue.clear()
    outcome = env.rollout(12, break_when_any_done=False)["next"]
    assert list(recorder.length_queue) == [6] * 6 and outcome["reward"].max() == 0.5
    assert outcome["elapsed_step"][0].tolist() == [1, 2, 3, 4, 5, 6] * 2 and outcome["x_position"].ne(0).all()


def test_a_pool_with_a_seed_for_each_member_takes_another_and_still_draws():
    env = ready(envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=[5, 9], render_mode="rgb_array"))
    starts = [env.set_seed(seed) and env.reset()["observation"] for seed in (1, 2)]
    assert not torch.equal(*starts) and "rgb_array" in env.metadata["render_modes"]
    assert [frame.shape[-1] for frame in env.render()] == [3, 3]


@pytest.mark.parametrize("threads", [1, 2])
def test_pytorch_leaves_a_pools_threads_their_cores(threads):
    pool, before, seen = (
        envpool.make_gymnasium("CartPole-v1", num_threads=threads, **SHORT),
        torch.get_num_threads(),
        [],
    )
    env = ready(TransformReward(pool, lambda reward: seen.append(torch.get_num_threads()) or reward))
    try:
        torch.set_num_threads(fast_cores())
        with collecting(env, frames_per_batch=6) as collector:
            collector.next()
        assert seen[-1] == max(1, fast_cores() - threads + 1) and torch.get_num_threads() == fast_cores()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize(
    "options", [{"episodic_life": True, "reward_clip": True}, {"max_episode_steps": 30, "stack_num": 2}], ids=str
)
def test_an_atari_pool_gives_the_frames_that_it_gives_alone(options, lean):
    def pool(**seeding):
        return envpool.make_gymnasium("Breakout-v5", num_threads=1, **options, **seeding)

    env = ready(pool(num_envs=2, seed=3), info=["lives", "reward"])
    with collecting(env, frames_per_batch=400, lean=lean) as collector:
        batch = collector.next().cpu()
    for member, frames in enumerate(batch):
        alone = pool(num_envs=1, seed=3 + member)
        observation = alone.reset()[0]
        for frame in frames:
            assert np.array_equal(frame["observation"], observation[0])
            action = frame["action"].argmax()[None].numpy()
            observation, reward, terminated, truncated, info = alone.step(action)
            outcome = frame["next"]
            assert np.array_equal(outcome["observation"], observation[0])
            assert (outcome["reward"], outcome["terminated"], outcome["truncated"]) == (
                reward[0],
                terminated[0],
                truncated[0],
            )
            assert (outcome["info", "lives"], outcome["info", "reward"]) == (info["lives"][0], info["reward"][0])
            if terminated or truncated:
                observation = alone.step(action)[0]
    assert batch["next", "done"].sum() > 4


def test_an_episode_that_a_transform_cuts_short_starts_a_new_game():
    pool = envpool.make_gymnasium("Breakout-v5", num_envs=1, episodic_life=True, num_threads=1)
    outcome = ready(pool, StepCounter(5), info="elapsed_step").rollout(10, break_when_any_done=False)["next"]
    assert outcome["info", "elapsed_step"].flatten().tolist() == [1, 2, 3, 4, 5] * 2
