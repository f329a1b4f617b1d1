import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import vector
from kit import on_host, ready

from mps_transforms import diagnose


def members(mode="NextStep"):
    return gymnasium.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})


def episodes(env):
    """For each member, the steps of a rollout at which an episode ended."""
    env.set_seed(0)
    done = on_host(env.rollout(80, break_when_any_done=False))["next", "done"].squeeze(-1)
    return [member.nonzero().flatten().tolist() for member in done]


@pytest.mark.parametrize("use", [ready, diagnose])
def test_the_users_vector_env_is_as_it_was(use):
    own = vector.ClipReward(members(), 0, 1)
    attributes = set(vars(own))
    use(own)
    own.reset(seed=0)
    assert sum(own.step(np.ones(3, int))[2].sum() for _ in range(50)) > 3
    assert set(vars(own)) == attributes and own.unwrapped.autoreset_mode == gymnasium.vector.AutoresetMode.NEXT_STEP


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_recorded_episode_lengths_are_true(mode):
    recorder = vector.RecordEpisodeStatistics(members(mode))
    ends = episodes(ready(vector.ClipReward(recorder, 0, 1)))
    lengths = sorted(length for member in ends for length in np.diff([-1, *member]))
    assert sorted(recorder.length_queue) == sorted(recorder.return_queue) == lengths and len(lengths) > 6


def test_a_reward_normaliser_keeps_the_returns_of_members_that_go_on():
    normaliser = vector.NormalizeReward(members(), gamma=1.0)
    ends = episodes(ready(normaliser))
    going_on = [index for index, member in enumerate(ends) if member[-1] < 79]
    assert normaliser.accumulated_reward[going_on].tolist() == [79 - ends[index][-1] for index in going_on] != []


def test_a_wrapper_that_cannot_reset_single_members_is_named():
    with pytest.raises(ValueError, match="NormalizeObservation"):
        episodes(ready(vector.NormalizeObservation(members())))


def test_the_vector_envs_own_methods_are_within_reach():
    assert torch.tensor(ready(members()).get_attr("gravity")).tolist() == pytest.approx([9.8] * 3)
