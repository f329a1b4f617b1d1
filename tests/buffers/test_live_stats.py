"""`ready_buffer(buffer, stats=env)`: each sample is what the env would give for that frame now."""

import os
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE, traffic
from kit import assert_on, collecting, ready
from tensordict import TensorDict
from torchrl import data as rl
from torchrl import envs

from mps_transforms import ObservationNorm, SafeDeviceCast, ready_buffer


class Counting(gymnasium.Env):
    """Observes how many frames it has given, and pays that too. So a sample shows which frame it is."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    count = 0

    def reset(self, *, seed=None, options=None):
        return np.array([self.count, -2.0 * self.count]), {}

    def step(self, action):
        self.count += 1
        return self.reset()[0], float(self.count), self.count % 7 == 0, False, {}


def running(*transforms, **options):
    return ready(Counting, *transforms, normalize=True, stats="running", keep_raw=True, **options)


def buffer_for(env, **options):
    return ready_buffer(rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(200), **options), DEVICE, stats=env)


def assert_is_current(sample, env, limit=torch.inf):
    assert_on(sample)
    sample, norm = sample.cpu(), env.transform[1]
    count = sample["next", "reward"].double()
    for key, frames in (("observation", count - 1), (("next", "observation"), count)):
        expected = (frames * torch.tensor([1, -2]) - norm.loc) / norm.scale
        torch.testing.assert_close(sample[key], expected.clamp(-limit, limit).float())


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("way", ["extend", "add", "a collector", "TorchRL's loop", "workers", "a batch of envs"])
def test_samples_have_the_statistics_of_the_moment_however_frames_arrive(way):
    env = running(envs.ClipTransform(["observation"], low=-1, high=1), num_envs=2 if "envs" in way else None)
    buffer = buffer_for(env)
    writes = {
        "a collector": {"replay_buffer": buffer},
        "TorchRL's loop": {"replay_buffer": buffer, "extend_buffer": False},
        "workers": {"replay_buffer": buffer, "num_collectors": 2},
    }
    with collecting(env, frames_per_batch=20, total_frames=60, **writes.get(way, {})) as collector:
        for batch in collector:
            if way == "add":
                for frame in batch:
                    buffer.add(frame)
            elif way not in writes:
                buffer.extend(batch.reshape(-1))
            assert_is_current(buffer.sample(30), env, limit=1)
    assert_is_current(buffer[:], env, limit=1)
    assert torch.equal(buffer["observation"], buffer[:]["observation"])
    assert "raw" not in buffer.storage[:] and buffer.storage[:]["observation"].dtype == torch.float32


def test_keep_raw_delivers_the_simulators_values_on_both_paths():
    for lean in (True, False):
        with collecting(running(), frames_per_batch=10, lean=lean) as collector:
            batch = collector.next()
        assert torch.equal(batch["next", "raw", "observation"][:, :1], batch["next", "reward"])
        assert torch.equal(batch["raw", "observation"][:, :1], batch["next", "reward"] - 1)


def test_sampling_counts_nothing_adds_no_wait_and_prefetches_raw_frames():
    env = running()
    buffer = buffer_for(env, prefetch=3, batch_size=8)
    buffer.extend(env.rollout(30, break_when_any_done=False))
    buffer.sample()
    env.rollout(50, break_when_any_done=False)
    state = env.state_dict()
    with traffic() as spent:
        sample = buffer.sample()
    assert spent["waits"] == 0
    assert_is_current(sample, env)
    torch.testing.assert_close(env.state_dict(), state, rtol=0, atol=0)


def test_the_buffers_own_transforms_see_raw_frames():
    env, seen = running(), []
    buffer = buffer_for(env, transform=lambda data: seen.append(data["observation"].cpu()) or data)
    buffer.extend(env.rollout(5))
    assert_is_current(buffer.sample(4), env)
    assert seen[-1].min() <= -40


def test_images_are_stored_as_uint8():
    class Pixels(Counting):
        observation_space = gymnasium.spaces.Box(0, 255, (4, 4, 3), np.uint8)

        def reset(self, **options):
            return self.observation_space.sample(), {}

    env = ready(Pixels, normalize=["pixels"], keep_raw=True)
    (buffer := buffer_for(env)).extend(rollout := env.rollout(3))
    assert buffer.storage[:]["pixels"].dtype == torch.uint8
    torch.testing.assert_close(buffer[:]["pixels"].cpu(), rollout["pixels"].cpu())


def test_a_vecnorm_of_observations_and_rewards_is_applied_as_it_is_now():
    env = ready(Counting, norm := envs.VecNormV2(["observation", "reward"]), keep_raw=True)
    envs.check_env_specs(env)
    buffer = buffer_for(env)
    with collecting(env, frames_per_batch=20) as collector:
        buffer.extend(batch := collector.next())
        collector.next()
    raw, sample = batch["next", "raw"].cpu(), buffer[:].cpu()
    for key in ("observation", "reward"):
        torch.testing.assert_close(sample["next", key], ((raw[key] - norm.loc[key]) / norm.scale[key]).float())
    assert "reward" not in sample


def test_an_ensemble_normalises_once():
    env, members = running(), [rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(20)) for _ in range(2)]
    ensemble = ready_buffer(rl.ReplayBufferEnsemble(*members, sample_from_all=True), DEVICE, stats=env)
    for member in members:
        member.extend(env.rollout(5, break_when_any_done=False))
    assert_is_current(ensemble.sample(8).select("observation", "next").contiguous(), env)


def dataset(dtype=torch.float64):
    count, flags = torch.arange(1, 11, dtype=dtype).unsqueeze(-1), torch.zeros(10, 1, dtype=torch.bool)
    ends = dict.fromkeys(("done", "terminated", "truncated"), flags)
    outcome = {"observation": count * torch.tensor([1, -2]), "reward": count, **ends}
    return TensorDict(observation=(count - 1) * torch.tensor([1, -2]), action=count * 0, next=outcome, batch_size=[10])


@pytest.mark.parametrize("dataset_first", [True, False])
def test_a_float64_dataset_and_online_frames_share_a_buffer(dataset_first):
    env = running()
    buffer = buffer_for(env)
    with collecting(env, frames_per_batch=10) as collector:
        for frames in [dataset(), collector.next()][:: 1 if dataset_first else -1]:
            buffer.extend(frames)
    assert len(buffer) == 20
    assert_is_current(buffer[:], env)


def test_a_pickled_buffer_keeps_the_statistics_of_its_moment_until_it_is_given_an_env():
    env = running()
    (buffer := buffer_for(env)).extend(dataset())
    before, copy = buffer[:]["observation"], pickle.loads(pickle.dumps(buffer))
    env.rollout(30, break_when_any_done=False)
    assert torch.equal(copy[:]["observation"], before)
    assert_is_current(ready_buffer(copy, DEVICE, stats=env)[:], env)


@pytest.mark.processes
@pytest.mark.software_device
def test_a_saved_buffer_samples_on_a_machine_without_mps(tmp_path):
    env = ready("Pendulum-v1", normalize=True, keep_raw=True)
    (buffer := buffer_for(env, transform=SafeDeviceCast(DEVICE))).extend(env.rollout(3))
    torch.save(buffer, tmp_path / "buffer.pt")
    program = "import torch; print(torch.load('buffer.pt', weights_only=False).sample(2)['observation'].device)"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=variables, text=True).endswith(
        "cpu\n"
    )


def far_off():
    return gymnasium.wrappers.TransformObservation(Counting(), lambda observation: observation + 1e9, None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ready(Counting, normalize=True), r"keep_raw=True"),
        (lambda: ready(Counting), "has no normaliser"),
        (lambda: running(envs.CatFrames(2, -1, ["observation"])), "its CatFrames uses 'observation'"),
        (lambda: ready(Counting, envs.VecNormV2(["reward"]), envs.RewardSum(), keep_raw=True), "its RewardSum"),
        (lambda: ready(Counting, envs.VecNormV2(["observation"]), keep_raw=True, num_envs=2), "reduce_batch_dims"),
        (lambda: ready(far_off, normalize=True, keep_raw=True), "Subtract the offset"),
    ],
    ids=["no keep_raw", "no normaliser", "frames", "summed rewards", "statistics for each env", "offset"],
)
def test_a_pair_whose_samples_would_be_wrong_is_refused_with_the_repair(make, message):
    with pytest.raises(ValueError, match=message):
        buffer_for(make())


def test_an_offset_that_comes_with_a_dataset_is_refused_too():
    env = running()
    buffer = buffer_for(env)
    frames = dataset()
    frames["observation"] += 1e9
    env.init_stats(data=frames)
    buffer.extend(frames)
    with pytest.raises(ValueError, match="Subtract the offset"):
        buffer.sample(4)


def test_the_repair_for_a_stack_of_frames_works():
    norm = ObservationNorm(in_keys=["observation"], standard_normal=True)
    env = ready(Counting, envs.CatFrames(2, -1, ["observation"]), norm, keep_raw=True)
    (buffer := buffer_for(env)).extend(rollout := env.rollout(4, break_when_any_done=False))
    torch.testing.assert_close(buffer[:]["observation"].cpu(), rollout["observation"].cpu())


def test_a_buffer_that_holds_normalised_frames_is_refused():
    env, buffer = running(), rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(20))
    buffer.extend(env.rollout(3).cpu())
    with pytest.raises(ValueError, match="before you fill it"):
        ready_buffer(buffer, DEVICE, stats=env)


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
@pytest.mark.parametrize(
    "write_back",
    [
        lambda buffer, other: buffer.extend(buffer.sample(4)),
        lambda buffer, other: buffer.add(buffer.sample(4)[1]),
        lambda buffer, other: buffer.__setitem__(slice(2), buffer[:2]),
        lambda buffer, other: buffer.update_(buffer[:].select(("next", "observation"))),
        lambda buffer, other: other.extend(buffer[:]),
    ],
    ids=["extend", "add", "assign", "update_", "another buffer"],
)
def test_a_sample_is_not_stored_as_if_it_were_raw(write_back, device):
    env = running()
    buffer = ready_buffer(buffer_for(env), device)
    other = buffer_for(env)
    buffer.extend(env.rollout(5))
    stored = buffer.storage[:].clone()
    with pytest.raises(ValueError, match=r"normalised.*buffer\.storage\[index\].*set_at_"):
        write_back(buffer, other)
    assert (buffer.storage[:] == stored).all()
    assert len(other) == 0


def test_the_repairs_for_writing_a_sample_back_work():
    env = running()
    buffer, other = buffer_for(env), buffer_for(env)
    buffer.extend(env.rollout(5))
    other.extend(buffer.storage[:])
    assert_is_current(other[:], env)

    frames = buffer[:]
    buffer.update_(frames.select("action"))  # The action isn't normalised, although it may share the sample's memory.
    buffer.set_at_("action", frames["action"][:2] + 5, slice(2))
    torch.testing.assert_close(buffer[:2]["action"].cpu(), frames["action"][:2].cpu() + 5)
    assert_is_current(buffer[:], env)
