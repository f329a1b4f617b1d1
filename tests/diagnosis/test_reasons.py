import pytest
import torch
from device import DEVICE
from kit import Wide, linear_policy
from torchrl import collectors, envs
from torchrl import data as rl
from torchrl.weight_update import MultiProcessWeightSyncScheme

from mps_transforms import diagnose
from mps_transforms._diagnosis.reasons import Call, Move, Reason, Write, reason_for

pytestmark = pytest.mark.only_on("mps")


class Named(envs.GymEnv):
    def describe(self):
        return self.env_name


class Computing(envs.GymEnv):
    def distance(self, observation):
        return (observation - torch.ones(3, device=self.device)).norm()


class Following(envs.PendulumEnv):
    def noise(self):
        return torch.rand(1, device=self.device)


class Compares(Wide):
    def is_on_a_mac(self):
        return self.batch_size == "mps"


@pytest.mark.parametrize(
    ("cls", "device", "reason"),
    [
        (envs.GymEnv, "mps", Reason.WRAPPER),
        (Named, DEVICE, Reason.WRAPPER),
        (envs.SerialEnv, "mps", Reason.BATCH),
        (envs.GymEnv, "cpu", None),
        (Computing, "mps", None),
        (envs.PendulumEnv, "mps", None),
        (Wide, "mps", None),
    ],
)
def test_a_new_env_is_judged_by_its_class(cls, device, reason):
    assert reason_for(Call(cls, (), {"device": device})) is reason


@pytest.mark.parametrize(
    ("make", "reason"),
    [(Wide, Reason.FLOAT64), (Compares, Reason.FLOAT64), (envs.PendulumEnv, Reason.MOVED), (Following, None)],
)
def test_a_moved_env_is_judged_by_its_specs_and_its_code(make, reason):
    assert reason_for(Move(envs.TransformedEnv(make()))) is reason


@pytest.mark.parametrize(
    ("cls", "options", "reason"),
    [
        (collectors.Collector, {}, Reason.SIMULATOR),
        (collectors.MultiSyncCollector, {}, Reason.WORKERS),
        (collectors.MultiSyncCollector, {"weight_sync_schemes": {}}, Reason.WORKERS),
        (collectors.Evaluator, {}, Reason.THREAD),
        (collectors.Collector, {"device": None}, None),
        (collectors.Collector, {"weight_updater": print}, None),
        (collectors.Collector, {"return_same_td": True}, None),
        (collectors.Collector, {"no_such_argument": 1}, None),
        (collectors.MultiSyncCollector, {"weight_sync_schemes": {"policy": MultiProcessWeightSyncScheme}}, None),
    ],
)
def test_a_collector_is_left_stock_with_an_argument_that_would_be_dropped(cls, options, reason):
    given = {"create_env_fn": Wide(), "frames_per_batch": 2, "device": "mps"} | options
    assert reason_for(Call(cls, (), given)) is reason


def test_so_is_one_whose_env_computes_on_the_device():
    options = {"create_env_fn": envs.PendulumEnv(device=DEVICE), "frames_per_batch": 2}
    assert reason_for(Call(collectors.Collector, (), options)) is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {}, None),
        (lambda: {"storage": rl.ListStorage(9)}, None),
        (lambda: {"generator": torch.Generator(DEVICE)}, None),
        (lambda: {"prefetch": 1}, Reason.PREFETCH),
        (lambda: {"pin_memory": True}, Reason.PINS),
        (lambda: {"storage": rl.LazyTensorStorage(9)}, Reason.CPU_STORAGE),
        (lambda: {"generator": torch.Generator()}, Reason.SAMPLER),
        (lambda: {"storage": rl.LazyTensorStorage(2**30, device=DEVICE)}, Reason.SIZE),
        (lambda: {"transform": envs.ObservationNorm(torch.ones(3), torch.ones(3), ["x"])}, Reason.CPU_STATE),
    ],
)
def test_a_buffer_that_works_on_the_device_has_no_reason(options, reason):
    buffer = rl.ReplayBuffer(**{"storage": rl.LazyTensorStorage(9, device=DEVICE), "batch_size": 1} | options())
    assert reason_for(Write(buffer, torch.ones(2, 3, device=DEVICE), comes_from_mps=True)) is reason


def test_diagnose_shows_each_reason():
    buffer = rl.ReplayBuffer(storage=rl.ListStorage(9))
    report = diagnose(Wide(), linear_policy(3), replay_buffer=buffer)
    assert report.switch == [
        "The switch takes the env over, because its specs hold float64.",
        "The switch takes the collector over, because its env's simulator is on the CPU.",
        "The switch leaves the replay buffer stock, and narrows its float64.",
    ]
    assert all(line in repr(report) for line in report.switch)
