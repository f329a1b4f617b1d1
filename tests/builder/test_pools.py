import envpool
import numpy as np
import pytest
import torch
from kit import assert_on, assert_same, collecting, ready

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
