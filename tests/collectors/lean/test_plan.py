"""Which path is taken, and what is said about it."""

import gymnasium
import pytest
import torch
from device import DEVICE, NAME, traffic
from kit import Wide, acting, assert_acted_by, collecting, ready
from lean_kit import Drift
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, NonTensor, ReplayBuffer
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


class Stepping(envs.GymWrapper):
    def step(self, data):
        return super().step(data)


CALLED = {
    "the simulator Wide": lambda: ready(Wide()),
    "the simulator Adapter": lambda: ready(Adapter(Drift())),
    "the transform Counter": lambda: ready(Drift(), Counter()),
    "the transform StepCounter": patched,
    "has an info reader": lambda: ready("Pendulum-v1").auto_register_info_dict().set_info_dict_reader(),
    "the transform VecNormV2": lambda: ready("Pendulum-v1", envs.VecNormV2(["observation"], stateful=False)),
    "differing sub-envs": lambda: ready(envs.SerialEnv(2, lambda: envs.GymWrapper(Drift()), use_buffers=False)),
    "whole env, because the Stepping has a step": lambda: ready(Stepping(Drift())),
    "whole env, because the transform Timer": lambda: ready(Drift(), envs.Timer()),
}


@pytest.mark.parametrize("part", CALLED)
def test_what_the_plan_does_not_know_is_called_as_it_is_and_named(part):
    with collecting(env := CALLED[part](), lean=True) as collector:
        assert collector.next().numel() == 4
        assert "the lean path, which calls" in (last := repr(collector).splitlines()[-1]) and part in last
        assert part in diagnose(env, device=NAME).path


def test_frames_that_can_not_be_stacked_go_to_torchrls_loop():
    with collecting(
        env := ready(Drift(), envs.TensorDictPrimer(word=NonTensor(example_data="a"), random=True))
    ) as collector:
        assert "TorchRL's loop, not the lean path, because the env has text" in repr(collector)
        with pytest.raises(ValueError, match=r"lean=True can't be kept, because .*has text.*Leave lean out"):
            make_collector(env, frames_per_batch=4, lean=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lean": False}, "lean=False"),
        ({"compact_obs": True}, "compact_obs="),
        ({"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(9)), "extend_buffer": False}, "extend_buffer=False"),
        pytest.param({"act_on": "device"}, "policy acts on the device", marks=pytest.mark.only_on("mps", "cuda")),
    ],
)
def test_so_does_an_argument(options, reason):
    with collecting(ready(Drift()), acting(torch.nn.Linear(3, 2)).to(DEVICE), **options) as collector:
        assert reason in repr(collector)


def test_a_recurrent_policy_stacked_frames_and_a_discrete_observation_need_no_such_call():
    policy = LSTMModule(32, 4, in_key="seen", out_key="action").to(DEVICE)
    stack = envs.CatTensors(["observation"], "seen"), envs.CatFrames(2, -1, ["seen"])
    env = ready("FrozenLake-v1", *stack, envs.InitTracker(), policy.make_tensordict_primer())
    assert diagnose(env, policy, device=NAME).path == "make_collector takes the lean path."


def test_a_transform_that_joins_later_and_a_function_that_acts_are_named():
    def wander(data):
        return data.set("action", torch.zeros(2))

    with collecting(env := ready(Drift())) as collector, collecting(env, wander, trust_policy=True) as own:
        assert repr(collector).endswith("It takes the lean path.") and "the policy's wander" in repr(own)
        env.append_transform(lambda data: data)
        assert collector.next().numel() == 4 and "the transform _CallableTransform" in repr(collector)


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


def test_a_vector_env_that_resets_itself_is_called_as_it_is():
    vector = gymnasium.make_vec("Pendulum-v1", 2, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    with collecting(ready(vector)) as collector:
        assert "the simulator GymWrapper, because it" in repr(collector)
