"""TorchRL's checklist for transforms, for each of ours."""

import copy
import functools
import pickle

import pytest
import torch
from device import CPU, DEVICE, START_METHOD
from kit import Wide, assert_same, on_cpu
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import Compose, ParallelEnv, SerialEnv, TransformedEnv, check_env_specs

from mps_transforms import KeyedDeviceCast, ObservationNorm, SafeDeviceCast

NEAR = ("sensors", "near")
# A transform, and what it makes of ("sensors", "near"): device, dtype and offset.
CASES = {
    "safe": (functools.partial(SafeDeviceCast, DEVICE), DEVICE, torch.float32, 0),
    "keyed": (functools.partial(KeyedDeviceCast, DEVICE, [NEAR]), DEVICE, torch.float32, 0),
    "norm": (functools.partial(ObservationNorm, 2.0, 1.0, in_keys=[NEAR]), CPU, torch.float64, 2),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def sample():
    return TensorDict({NEAR: torch.full((4, 2), 0.1, dtype=torch.float64), "count": torch.arange(4)}, [4])


def assert_transformed(data, case):
    _, device, dtype, offset = case
    assert (data[NEAR].device, data[NEAR].dtype) == (device, dtype)
    assert (data[NEAR].cpu() == torch.tensor(0.1 + offset, dtype=dtype)).all()


def member(make):
    return TransformedEnv(Wide(), make())


def test_specs_of_a_single_env(case):
    env = member(case[0])
    check_env_specs(env)
    assert_transformed(env.reset(), case)


@pytest.mark.parametrize("batch", [SerialEnv, pytest.param(ParallelEnv, marks=pytest.mark.processes)])
@pytest.mark.parametrize("inside", [True, False])
def test_specs_inside_and_outside_a_batched_env(case, batch, inside):
    options = {"mp_start_method": START_METHOD} if batch is ParallelEnv and not inside else {}
    env = batch(1 if inside else 2, functools.partial(member, case[0]) if inside else Wide, **options)
    env = env if inside else TransformedEnv(env, case[0]())
    try:
        check_env_specs(env)
        # A ParallelEnv whose members report no device gathers their data on the CPU.
        gathered = batch is ParallelEnv and inside and case is CASES["keyed"]
        assert_transformed(env.reset(), (None, CPU, *case[2:]) if gathered else case)
    finally:
        env.close(raise_if_closed=False)


def test_with_no_env(case):
    assert_transformed(case[0]()(sample()), case)


def test_in_a_compose(case):
    assert_transformed(Compose(case[0]())(sample()), case)


def test_in_a_model(case):
    assert_transformed(nn.Sequential(case[0](), nn.Identity())(sample()), case)


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
def test_in_a_replay_buffer_what_is_written_is_left_alone(case, kind):
    buffer = kind(storage=LazyTensorStorage(4), transform=case[0]())
    buffer.extend(sample())
    assert_transformed(buffer.sample(3), case)
    assert buffer.storage[:][NEAR].equal(sample()[NEAR])


def test_the_inverse_gives_the_simulator_its_own_dtype_and_device(case):
    env = member(case[0])
    data = env.rollout(3)
    given = torch.stack(env.base_env.actions)
    assert (given.device, given.dtype) == (CPU, torch.float64)
    assert given.float().equal(on_cpu(data)["action"].float())


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_work_alone_and_in_a_used_env(case, copier):
    assert_transformed(copier(case[0]())(sample()), case)
    env = member(case[0])
    env.rollout(2)
    twin = copier(env)
    check_env_specs(twin)
    assert twin.transform.container is twin
    assert_same(twin.reset().select(NEAR), env.reset().select(NEAR))
