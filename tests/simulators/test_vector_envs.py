import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from device import START_METHOD
from gymnasium.wrappers import vector
from kit import on_cpu, ready

from mps_transforms import diagnose


def members(mode="NextStep"):
    return gymnasium.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})


def episodes(env):
    """For each member, the steps of a rollout at which an episode ended."""
    env.set_seed(0)
    done = on_cpu(env.rollout(80, break_when_any_done=False))["next", "done"].squeeze(-1)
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


def test_members_are_not_handed_the_mask_of_a_reset():
    class Noting(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            seen.append(dict(options or {}))
            return super().reset(seed=seed, options=options)

    seen = []
    episodes(ready(vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 3, "sync", wrappers=[Noting]))))
    assert len(seen) > 9 and not any(seen)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_one_that_declares_its_mode_only_in_its_metadata_works(mode):
    class Own(gymnasium.vector.VectorEnv):
        def __init__(self):
            inner = members(mode)
            shown = ("num_envs", "metadata", "reset", "step", "single_action_space", "single_observation_space")
            vars(self).update({name: getattr(inner, name) for name in (*shown, "action_space", "observation_space")})

    lengths = []
    for make in (Own, lambda: members(mode)):
        env = ready(make())
        torch.manual_seed(0)
        lengths.append(episodes(env))
    assert (
        lengths[0] == lengths[1] and env.metadata["autoreset_mode"].value == mode and env.metadata["render_fps"] == 50
    )


def test_a_setting_that_would_be_lost_is_named():
    (own := gymnasium.make_vec("CartPole-v1", 2)).force_mag = 0.0
    with pytest.raises(ValueError, match=r"lose your force_mag.*'sync'"):
        ready(own)


@pytest.mark.processes
def test_so_is_an_async_env_that_would_spend_a_step_on_each_reset():
    own = gymnasium.make_vec("CartPole-v1", 1, "async", vector_kwargs={"shared_memory": False, "context": START_METHOD})
    with contextlib.closing(own), pytest.raises(ValueError, match=r"shared_memory=False.*'Disabled'"):
        ready(own)
