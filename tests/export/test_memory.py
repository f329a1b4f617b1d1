import subprocess
import sys

import numpy as np
import pytest
import torch
from device import DEVICE
from export_kit import Noted, actions_of, as_policy, assert_exports_rightly, recurrent, rolled_out
from kit import ready
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.data import Unbounded
from torchrl.modules import GRUModule, LSTMModule, OrnsteinUhlenbeckProcessModule

from mps_transforms import export_policy


def frames(count=3, **options):
    return envs.CatFrames(count, -1, ["observation"], **options)


def lstm():
    cell, policy = recurrent(LSTMModule, num_layers=2)
    return [envs.InitTracker(), cell.make_tensordict_primer()], policy


def gru():
    cell, policy = recurrent(GRUModule)
    return [envs.InitTracker(), cell.make_tensordict_primer()], policy


def lstm_on_frames():
    cell, policy = recurrent(LSTMModule, features=9)
    return [cell.make_tensordict_primer(), frames(), envs.InitTracker()], policy


def frames_padded_with_a_constant():
    return [frames(padding="constant", padding_value=0.5)], as_policy(torch.nn.Linear(9, 2))


def frames_in_a_new_dimension():
    stack = [envs.UnsqueezeTransform(-2, in_keys=["observation"]), envs.CatFrames(2, -2, ["observation"])]
    return stack, as_policy(torch.nn.Sequential(torch.nn.Flatten(-2), torch.nn.Linear(6, 2)))


def first_step():
    act = TensorDictModule(lambda seen, is_init: seen[..., :2] + is_init, ["observation", "is_init"], ["action"])
    return [envs.InitTracker()], act


def last_action():
    def act(seen, last):
        action = seen[..., :2] + last / 2
        return action, action

    primer = envs.TensorDictPrimer(last=Unbounded(2), default_value=1.5)
    return [primer], TensorDictModule(act, ["observation", "last"], ["action", ("next", "last")])


SETUPS = [
    *(lstm, gru, lstm_on_frames, frames_padded_with_a_constant),
    *(frames_in_a_new_dimension, first_step, last_action),
]


@pytest.mark.parametrize("setup", SETUPS)
def test_declared_state_is_carried_in_memory_by_the_saved_program_and_by_onnx(setup, tmp_path):
    import onnxruntime

    transforms, policy = setup()
    env = ready(simulator := Noted(), *transforms, normalize=True)
    torch.export.save(program := assert_exports_rightly(env, policy, simulator), tmp_path / "policy.pt2")
    observations, right = rolled_out(env, policy, simulator)
    loaded = torch.export.load(tmp_path / "policy.pt2")
    for rows in (slice(None), slice(1), 0):
        torch.testing.assert_close(actions_of(loaded, observations[rows]), right[rows], atol=1e-4, rtol=1e-4)

    torch.onnx.export(program, f=tmp_path / "policy.onnx", output_names=["action", "next_memory"], verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for rows in (slice(None), slice(1)):
        memory = np.zeros((len(right[rows]), session.get_outputs()[-1].shape[-1]), np.float32)
        for time in range(6):
            feeds = {"observation": observations[rows, time].float().numpy(), "memory": memory}
            action, memory = session.run(None, feeds)
            np.testing.assert_allclose(action, right[rows, time], atol=1e-3)


def test_a_recurrent_policy_is_refused_an_env_that_doesnt_carry_its_state():
    with pytest.raises(ValueError, match=r"'recurrent_state'.*make_tensordict_primer"):
        export_policy(ready(Noted, envs.InitTracker()), recurrent(GRUModule)[1])


def test_zeros_in_one_row_start_an_episode_in_that_env_alone():
    transforms, policy = lstm_on_frames()
    program = export_policy(ready(Noted, *transforms, num_envs=4), policy)
    observations, act = torch.randn(2, 2, 3), program.module()
    _, memory = act(observation=observations[:, 0], memory=torch.zeros_like(program.example_inputs[1]["memory"][:2]))
    memory[0] = 0
    action, _ = act(observation=observations[:, 1], memory=memory)
    torch.testing.assert_close(action[0], actions_of(program, observations[0, 1:])[-1])
    torch.testing.assert_close(action[1], actions_of(program, observations[1])[-1])


@pytest.mark.parametrize("kind", [envs.SerialEnv, pytest.param(envs.ParallelEnv, marks=pytest.mark.processes)])
def test_the_state_of_a_batchs_members_is_carried_too(kind):
    policy = as_policy(torch.nn.Linear(9, 2))
    batch = kind(2, lambda: envs.TransformedEnv(envs.GymWrapper(Noted()), frames()))
    program = export_policy(ready(batch), policy)
    observations, right = rolled_out(ready(simulator := Noted(), frames()), policy, simulator)
    torch.testing.assert_close(actions_of(program, observations), right, atol=1e-4, rtol=1e-4)


def test_state_that_no_action_depends_on_adds_no_memory():
    cell, _ = recurrent(GRUModule)
    unread = envs.CatFrames(2, -1, ["observation"], ["history"])
    stack = envs.InitTracker(), cell.make_tensordict_primer(), unread, envs.StepCounter(), envs.RewardSum()
    env = ready(simulator := Noted(), *stack)
    policy = TensorDictSequential(as_policy(torch.nn.Linear(3, 2)), OrnsteinUhlenbeckProcessModule(env.action_spec))
    program = assert_exports_rightly(env, policy.to(DEVICE), simulator)
    assert list(program.example_inputs[1]) == ["observation"]


@pytest.mark.processes
def test_a_program_with_memory_loads_with_pytorch_alone(tmp_path):
    transforms, policy = lstm_on_frames()
    torch.export.save(export_policy(ready(Noted, *transforms), policy), tmp_path / "policy.pt2")
    program = """import sys, torch
sys.modules.update(mps_transforms=None, torchrl=None, tensordict=None)
program = torch.export.load("policy.pt2")
memory = torch.zeros(program.example_inputs[1]["memory"].shape[-1])
print([list(each.shape) for each in program.module()(observation=torch.ones(3), memory=memory)])"""
    assert "[[2], [19]]" in subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
