import copy
import gc
import pickle
from pathlib import Path

import pytest
import torch
from device import CPU, DEVICE
from kit import Wide, assert_on
from switch_kit import both_ways, game, played, player, simulator
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Bounded
from torchrl.record import VideoRecorder

from mps_transforms import diagnose, install, make_collector, mps_ready

pytestmark = pytest.mark.only_on("mps")


@pytest.fixture
def switched():
    with install():
        yield


@pytest.mark.usefixtures("switched")
def test_attributes_are_the_simulators_and_a_new_spec_is_followed():
    env = Wide().to(DEVICE)
    env.length = 2
    env.action_spec = Bounded(5, 6, (1,), device=DEVICE)
    assert len(rollout := env.rollout(9)) == env.steps == 2 and (rollout["action"] >= 5).all()
    assert env.actions[0].is_cpu and "Wide" in repr(env)
    with pytest.raises(AttributeError, match="nothing"):
        env.nothing  # noqa: B018


@pytest.mark.usefixtures("switched")
def test_a_method_that_returns_an_env_returns_one_on_the_device():
    env = game(DEVICE)
    assert env.eval() is env
    assert_on(envs.GymEnv("Pendulum-v1", device=DEVICE).auto_register_info_dict().rollout(2))


@pytest.mark.usefixtures("switched")
def test_an_env_moves_back_and_forth():
    env = simulator(DEVICE)
    assert env.to("cpu") is env and env.device == CPU and env.reset()["observation"].dtype == torch.float64
    assert_on(env.to("mps").reset())


@pytest.mark.parametrize("reopen", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_an_env_can_be_copied_and_outlives_the_switch(reopen):
    with install():
        env = envs.TransformedEnv(Wide().to(DEVICE), envs.StepCounter())
    other = reopen(env)
    assert_on(other.rollout(3))
    assert (env.steps, other.steps, other.base_env.device) == (0, 3, DEVICE)


def test_an_env_and_its_transform_that_an_earlier_release_pickled_still_load():
    saved = pickle.loads((Path(__file__).parents[1] / "saved" / "switch-2.pickle").read_bytes())
    assert saved["transform"](TensorDict(observation=torch.full((3,), 5.0)))["observation"].tolist() == [2, 2, 2]
    env = saved["env"]
    assert env.transform[0] is saved["transform"] and env.base_env.device == DEVICE
    assert_on(env.rollout(2))


@pytest.mark.usefixtures("switched")
def test_a_simulator_stays_open_when_its_first_wrapper_goes():
    env = envs.TransformedEnv(game(DEVICE), envs.StepCounter(), auto_unwrap=True)
    gc.collect()
    assert not env.is_closed and len(env.transform) == 3
    env.close()
    assert env.is_closed


@pytest.mark.usefixtures("switched")
def test_the_explicit_functions_take_such_an_env():
    assert_on(mps_ready(game(DEVICE), normalize=True, stats_frames=20).rollout(3))
    assert_on(make_collector(game(DEVICE), player(DEVICE), frames_per_batch=4).next())
    assert diagnose(game(DEVICE), player(DEVICE)).ok


def test_a_video_has_the_cpus_frames():
    class Logger:
        def log_video(self, name, video, **options):
            self.video = video

    def program(device):
        pixels = envs.GymEnv("Pendulum-v1", from_pixels=True, pixels_only=False, device=device)
        env = envs.TransformedEnv(pixels, VideoRecorder(logger := Logger(), "tag", in_keys=["pixels"]))
        env.set_seed(0)
        played(env, device, steps=3)
        env.apply(lambda module: module.dump() if isinstance(module, VideoRecorder) else None)
        return [TensorDict(video=logger.video)]

    assert both_ways(program)[0]["video"].shape[:3] == (1, 2, 3)


@pytest.mark.usefixtures("switched")
def test_reset_gets_all_of_the_callers_keys():
    class Started(Wide):
        def _reset(self, tensordict):
            return super()._reset(None).set("observation", tensordict["start"].double())

    start = torch.arange(3.0, device=DEVICE)
    assert Started().to(DEVICE).reset(TensorDict(start=start))["observation"].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("switched")
def test_running_statistics_that_were_loaded_onto_the_device_come_down():
    trained, fresh = (envs.TransformedEnv(simulator(DEVICE), envs.VecNormV2(["observation"])) for _ in range(2))
    trained.rollout(5)
    state = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.float().to(DEVICE), trained.state_dict())
    fresh.transform.load_state_dict(state)
    assert fresh.transform.loc["observation"].is_cpu
    assert_on(fresh.rollout(2))


@pytest.mark.usefixtures("switched")
def test_a_closed_batch_keeps_its_specs_and_starts_again():
    env = envs.SerialEnv(2, lambda: game(DEVICE))
    env.reset(), env.close()
    assert env.action_spec.shape == (2, 1)
    assert_on(env.reset())


def test_transforms_follow_a_normaliser_that_has_no_statistics_yet():
    with install():
        env = envs.TransformedEnv(envs.GymEnv("Pendulum-v1", device=DEVICE))
        env.append_transform(norm := envs.ObservationNorm(in_keys=list(env.observation_spec.keys())))
        env.append_transform(envs.DoubleToFloat()).append_transform(envs.StepCounter())
        norm.init_stats(10)
        envs.check_env_specs(env)
    assert env.observation_spec["step_count"].device == DEVICE
