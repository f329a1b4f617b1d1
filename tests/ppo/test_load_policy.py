import pytest
import torch
from device import DEVICE, NAME
from kit import ROUNDING, assert_on, assert_same
from torchrl.envs import ExplorationType, set_exploration_type

from mps_transforms import load_policy
from mps_transforms._ppo.run_folder import RunFolder
from mps_transforms._ppo.settings import merged_settings
from mps_transforms._ppo.training import Training

RUNS = [
    {"env": "Pendulum-v1"},
    {"env": "CartPole-v1", "envs": 2},
    {"env": "FrozenLake-v1"},
    {"env": "Hopper-v5", "preset": "wide", "envs": 2, "envpool": True},
]


@pytest.mark.parametrize("options", RUNS, ids=lambda options: options["env"])
def test_it_takes_the_trained_actors_likeliest_action_whatever_the_exploration(options, tmp_path):
    with Training(merged_settings(options | {"batch": 32, "hidden": (8,)}), DEVICE) as run:
        run.advance()
        RunFolder(tmp_path, False, False).save(run.state())
    env, policy = load_policy(str(tmp_path), NAME)
    with set_exploration_type(ExplorationType.RANDOM):
        episode = env.rollout(5, policy)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = run.agent.actor(episode.select("observation"))
    assert_same(episode.select("action"), expected.select("action"), 1e-5 + ROUNDING)
    assert_on(episode)
    assert not episode["action"].requires_grad and env.batch_size == ()
    state, trained = env.state_dict(), run.env.state_dict()
    torch.testing.assert_close(state, {name: trained[name] for name in state}, rtol=0, atol=0)


def test_a_path_without_a_run_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"checkpoint\.pt\. Name a folder"):
        load_policy(tmp_path)
    (tmp_path / "metrics.csv").write_text("frames\n")
    with pytest.raises(ValueError, match="not a checkpoint"):
        load_policy(tmp_path / "metrics.csv")
