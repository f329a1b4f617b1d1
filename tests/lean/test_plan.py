"""Which path is taken, and what is said about it."""

import gymnasium
import pytest
import torch
from device import DEVICE, NAME, traffic
from kit import Wide, acting, assert_acted_by, collecting, ready
from lean_kit import Drift
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import LSTMModule

from mps_transforms import diagnose, install, make_collector


class Counter(envs.StepCounter):
    pass


class Adapter(envs.GymWrapper):
    pass


def patched():
    counter = envs.StepCounter()
    counter._step = lambda data, following: envs.StepCounter._step(counter, data, following)
    return ready(Drift(), counter)


REASONS = {
    "simulator is a Wide": lambda: ready(Wide()),
    "simulator is a Adapter": lambda: ready(Adapter(Drift())),
    "transform Counter": lambda: ready(Drift(), Counter()),
    "transform CatFrames": lambda: ready(Drift(), envs.CatFrames(2, -1, ["observation"])),
    "method of the StepCounter": patched,
    "'observation' is a OneHot": lambda: ready("FrozenLake-v1"),
    "reads its info": lambda: ready("Pendulum-v1").auto_register_info_dict().set_info_dict_reader(),
    "statistics in the data": lambda: ready("Pendulum-v1", envs.VecNormV2(["observation"], stateful=False)),
    "unlike members": lambda: ready(envs.SerialEnv(2, lambda: envs.GymWrapper(Drift()), use_buffers=False)),
}


@pytest.mark.parametrize("reason", REASONS)
def test_what_the_plan_does_not_know_goes_to_torchrls_loop_and_is_named(reason):
    with collecting(env := REASONS[reason]()) as collector:
        assert collector.next().numel() == 4
        assert "TorchRL's loop" in (last := repr(collector).splitlines()[-1]) and reason in last
        assert reason in diagnose(env, device=NAME).path
        with pytest.raises(ValueError, match=f"lean=True can't be kept, because .*{reason}.*Leave lean out"):
            make_collector(env, frames_per_batch=4, lean=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lean": False}, "lean=False"),
        ({"compact_obs": True}, "compact_obs="),
        ({"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(9)), "extend_buffer": False}, "extend_buffer=False"),
        pytest.param({"act_on": "device"}, "actor is on the device", marks=pytest.mark.only_on("mps", "cuda")),
    ],
)
def test_so_is_an_argument(options, reason):
    with collecting(ready(Drift()), acting(torch.nn.Linear(3, 2)).to(DEVICE), **options) as collector:
        assert reason in repr(collector)


def test_so_is_a_policy_that_writes_ahead():
    policy = LSTMModule(3, 2, in_key="observation", out_key="action")
    with collecting(ready(Drift(), envs.InitTracker()), policy, trust_policy=True) as collector:
        assert "the policy writes ('next', 'recurrent_state" in repr(collector)


def test_a_transform_that_joins_later_changes_the_path_or_breaks_the_insistence():
    env = ready(Drift())
    with collecting(env) as free, collecting(env, lean=True) as insistent:
        assert repr(free).endswith("It takes the lean path.") and "the lean path." in str(diagnose(env, device=NAME))
        env.append_transform(lambda data: data)
        assert free.next().numel() == 4 and "TorchRL's loop" in repr(free)
        with pytest.raises(ValueError, match="_CallableTransform"):
            insistent.next()


def test_lean_is_a_flag():
    with pytest.raises(ValueError, match=r"lean='yes'.*True or False"):
        make_collector(Drift(), frames_per_batch=4, lean="yes")


@pytest.mark.only_on("mps")
def test_a_stock_collector_takes_it_under_the_switch_and_waits_once():
    with install():
        env = envs.TransformedEnv(envs.GymWrapper(Drift(), device="mps"), envs.DoubleToFloat())
        collector = Collector(env, acting(torch.nn.Linear(3, 2)).to(DEVICE), frames_per_batch=8)
    with traffic() as spent:
        collector.next()
    assert repr(collector).endswith("the lean path.") and spent["waits"] == 1


@pytest.mark.usefixtures("start_method")
def test_workers_take_it_and_give_torchrls_batch():
    batches = []
    for lean in (False, True):
        torch.manual_seed(0)
        policy, env = acting(torch.nn.Linear(3, 2)).to(DEVICE), ready(Drift, envs.StepCounter(), num_envs=2)
        with collecting(env, policy, num_collectors=2, frames_per_batch=32, lean=lean) as collector:
            batches.append(collector.next().exclude("collector"))
            assert repr(collector).endswith("takes the lean path.") == lean
    assert (batches[0] == batches[1]).all()
    assert_acted_by(policy, batches[1])
    with pytest.raises(ValueError, match="simulator is a Wide"):
        make_collector(Wide, frames_per_batch=4, num_collectors=1, lean=True)


def test_a_vector_env_that_resets_itself_is_left_to_torchrl():
    vector = gymnasium.make_vec("Pendulum-v1", 2, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    with collecting(ready(vector)) as collector:
        assert "TorchRL's loop" in repr(collector)
