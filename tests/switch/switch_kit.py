"""Running a stock program on the CPU, and on `mps` under the switch."""

import torch
from device import CPU, DEVICE
from kit import ROUNDING, assert_same
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import envs

from mps_transforms import install

GAME = "InvertedDoublePendulum-v5"


def both_ways(program, tolerance=0.0):
    """What `program(device)` returns under the switch, which must be what it returns on the CPU without it."""
    torch.manual_seed(0)
    theirs = program(CPU)
    with install():
        torch.manual_seed(0)
        ours = program(DEVICE)
    for each, other in zip(ours, theirs, strict=True):
        assert_same(each, other, tolerance + ROUNDING)
    return ours


def simulator(device, **options):
    env = envs.GymEnv(GAME, device=device, **options)
    env.set_seed(0)
    return env


def game(device):
    return envs.TransformedEnv(simulator(device), envs.Compose(envs.DoubleToFloat(), envs.RewardSum()))


def player(device, features=9):
    """Made on the CPU, so that a seed gives the same weights on both."""
    return TensorDictModule(nn.Sequential(nn.Linear(features, 1), nn.Tanh()), ["observation"], ["action"]).to(device)


def played(env, device, steps=12):
    with torch.no_grad():
        return env.rollout(
            steps, player(device, env.observation_spec["observation"].shape[-1]), break_when_any_done=False
        )
