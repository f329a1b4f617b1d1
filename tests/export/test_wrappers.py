import gymnasium
import pytest
import torch
from export_kit import Noted, actions_of, as_policy, rolled_out
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from kit import ready
from torchrl import envs

from mps_transforms import ObservationNorm, export_policy

BATCHES = {
    "one env": lambda make: ready(make),
    "num_envs": lambda make: ready(make, num_envs=2),
    "SerialEnv": lambda make: ready(envs.SerialEnv(2, lambda: envs.GymWrapper(make()))),
    "SyncVectorEnv": lambda make: ready(SyncVectorEnv([make] * 2, autoreset_mode="SameStep")),
    "AsyncVectorEnv": lambda make: ready(AsyncVectorEnv([make] * 2, autoreset_mode="SameStep")),
    "a stock env": lambda make: envs.GymWrapper(make()),
}


def normalised():
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1")))


@pytest.mark.processes
@pytest.mark.parametrize("batch", BATCHES)
def test_gymnasiums_normaliser_is_refused_by_name_wherever_it_lies(batch):
    with pytest.raises(ValueError, match="NormalizeObservation can't be exported"):
        export_policy(BATCHES[batch](normalised), as_policy(torch.nn.Linear(3, 1)))


def test_gymnasiums_normaliser_of_a_vector_env_is_refused_too():
    env = ready(wrappers.vector.NormalizeObservation(gymnasium.make_vec("Pendulum-v1", 2)))
    with pytest.raises(ValueError, match="NormalizeObservation can't be exported"):
        export_policy(env, as_policy(torch.nn.Linear(3, 1)))


def test_the_repair_for_gymnasiums_normaliser_gives_the_trained_actions():
    env = ready(wrapper := wrappers.NormalizeObservation(simulator := Noted()))
    env.rollout(20)
    wrapper.update_running_mean, rms, policy = False, wrapper.obs_rms, as_policy(torch.nn.Linear(3, 2))
    norm = ObservationNorm(rms.mean, (rms.var + 1e-8) ** 0.5, ["observation"], standard_normal=True)
    observations, right = rolled_out(env, policy, simulator)
    program = export_policy(ready(Noted, norm), policy)
    torch.testing.assert_close(actions_of(program, observations), right, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch", ["one env", "num_envs"])
def test_wrappers_that_the_user_must_apply_are_named(batch, caplog):
    def make():
        return wrappers.NormalizeReward(wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1))

    export_policy(BATCHES[batch](lambda: gymnasium.make("Pendulum-v1")), as_policy(torch.nn.Linear(3, 1)))
    assert "wrappers" not in caplog.text
    export_policy(BATCHES[batch](make), as_policy(torch.nn.Linear(3, 1)))
    assert "not in the exported program: RescaleAction. " in caplog.text
