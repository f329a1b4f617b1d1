import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE
from gymnasium.spaces import Box, Dict
from kit import linear_policy, ready, tutorial_actor
from tensordict.nn import TensorDictModule
from torchrl import envs
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import MLP, QValueActor

from mps_transforms import export_policy


class Goal(gymnasium.Env):
    observation_space = Dict(arm=Dict(position=Box(-9, 9, (3,), np.float64)), goal=Box(-9, 9, (2,)), unused=Box(0, 1))
    action_space = Box(-0.2, 0.2, (2,))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


class Camera(Goal):
    observation_space, action_space = Box(0, 255, (12, 12, 3), np.uint8), gymnasium.spaces.Discrete(3)


class Squared(envs.Transform):
    def _apply_transform(self, value):
        return value.square()

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


def tutorial():
    env = ready("Hopper-v5", envs.StepCounter(), normalize=True, stats="running")
    return env, tutorial_actor(env), {"observation": "observation"}


def goal():
    joined = envs.CatTensors([("arm", "position"), "goal"], "observation")
    env = ready(
        Goal,
        joined,
        envs.ClipTransform("observation", high=1),
        Squared(["observation"], ["observation"]),
        normalize=True,
    )
    return (
        env,
        TensorDictModule(MLP(5, 2), ["observation"], ["action"]).to(DEVICE),
        {"arm_position": ("arm", "position"), "goal": "goal"},
    )


def camera():
    env = ready(
        Camera, envs.ToTensorImage(in_keys=["pixels"]), envs.GrayScale(in_keys=["pixels"]), normalize=["pixels"]
    )
    net = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(-3), torch.nn.Linear(200, 3))
    return env, QValueActor(net, in_keys=["pixels"], spec=env.action_spec).to(DEVICE), {"pixels": "pixels"}


def decayed():
    env = ready("Pendulum-v1", norm := envs.VecNormV2(["observation"]))
    env.rollout(30), norm.freeze()
    return env, linear_policy(3), {"observation": "observation"}


def raw_and_right(env, policy, names):
    raws, actions = [], []
    for seed in range(4):
        env.set_seed(seed)
        raws.append(env.base_env.reset())
        env.set_seed(seed)
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            action, spec = policy(env.reset())["action"], env.action_spec
        actions.append((action.clamp(*spec.space) if action.is_floating_point() else action).cpu())
    return {name: torch.stack(raws)[key] for name, key in names.items()}, torch.stack(actions)


@pytest.mark.parametrize("setup", [tutorial, goal, camera, decayed])
def test_the_program_gives_the_policys_action_for_one_raw_observation_or_a_batch_and_so_does_onnx(setup, tmp_path):
    import onnxruntime

    env, policy, names = setup()
    if setup is tutorial:
        env.rollout(50), env.transform[0].freeze()
    raw, right = raw_and_right(env, policy, names)
    torch.export.save(program := export_policy(env, policy), tmp_path / "policy.pt2")
    assert next(policy.parameters()).device == DEVICE and next(policy.parameters()).requires_grad
    run = torch.export.load(tmp_path / "policy.pt2").module()
    for index in (slice(None), slice(1), 2):
        torch.testing.assert_close(run(**{name: x[index] for name, x in raw.items()}), right[index], atol=1e-4, rtol=0)

    torch.onnx.export(program, f=tmp_path / "policy.onnx", verbose=False)
    feeds = {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in raw.items()}
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, feeds)
    np.testing.assert_allclose(action, right, atol=1e-3)


@pytest.mark.processes
def test_it_loads_with_pytorch_alone(tmp_path):
    env, policy, _ = decayed()
    torch.export.save(export_policy(env, policy), tmp_path / "policy.pt2")
    program = """import sys, torch
sys.modules.update(mps_transforms=None, torchrl=None, tensordict=None)
print(torch.export.load("policy.pt2").module()(observation=torch.ones(3)).shape)"""
    assert "[1]" in subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    "key, name", [("arm/at-1", "arm_at_1"), ("0", "key_0"), ("in", "key_in"), ["observations"] * 2]
)
def test_any_key_becomes_the_name_of_an_argument(key, name):
    (simulator := Goal()).observation_space, layer = Dict({key: Box(-1, 1, (3,))}), torch.nn.Linear(3, 2)
    env = ready(simulator)
    program, raw = export_policy(env, TensorDictModule(layer, [key], ["action"])), torch.rand(2, 3)
    torch.testing.assert_close(program.module()(**{name: raw}), layer(raw).clamp(-0.2, 0.2).detach())


def test_the_transforms_of_a_batchs_members_and_of_the_action_are_applied():
    def make():
        return envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), Squared(["observation"], ["observation"]))

    halved = envs.ObservationNorm(0.0, 2.0, [], in_keys_inv=["action"])
    policy, raw = linear_policy(3), torch.tensor([1.0, -2, 0.5])
    action = export_policy(ready(make, halved, num_envs=2), policy).module()(observation=raw)
    torch.testing.assert_close(action, policy.module(raw.square().to(DEVICE)).detach().cpu() / 2)
