import copy
import gc
import itertools
import pickle
import sys
import threading
import tracemalloc

import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import (
    TUTORIAL,
    Wide,
    acting,
    assert_acted_by,
    assert_on,
    assert_same,
    interrupted_at,
    linear_policy,
    on_cpu,
    ready,
    tutorial_actor,
    tutorial_env,
)
from lean_kit import Drift
from policies import one
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    ExplorationType,
    GymEnv,
    InitTracker,
    PendulumEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    QValueActor,
)

from mps_transforms import make_collector

accelerator = pytest.mark.only_on("mps", "cuda")
both_sides = pytest.mark.parametrize("act_on", ["cpu", "device"])


@both_sides
@pytest.mark.parametrize("policy_on", [CPU, DEVICE], ids=["policy-cpu", "policy-device"])
@pytest.mark.parametrize("batch_on", [CPU, DEVICE], ids=["batch-cpu", "batch-device"])
@pytest.mark.parametrize("random_frames", [0, 20])
def test_every_placement_acts_with_the_current_weights(act_on, policy_on, batch_on, random_frames):
    policy, env = linear_policy(device=policy_on), ready(normalize=True)
    options = {"storing_device": batch_on, "init_random_frames": random_frames}
    collector = make_collector(env, policy, act_on=act_on, frames_per_batch=20, total_frames=60, **options)
    kept = []
    for index, batch in enumerate(collector):
        assert_on(batch, batch_on)
        assert batch.names == ["time"]
        if index or not random_frames:
            assert_acted_by(policy, batch)
        kept.append((batch, batch.clone()))
        policy.module.weight.data.normal_()
    assert len(kept) == 3
    for batch, clone in kept:
        assert_same(batch, clone)


@both_sides
def test_batches_equal_the_stock_collectors_on_the_cpu(act_on):
    policy = TensorDictModule(lambda x: x[..., :1] * 4, ["observation"], ["action"])
    ours = ready(SerialEnv(3, tutorial_env), StepCounter())
    stock = TransformedEnv(SerialEnv(3, tutorial_env), Compose(StepCounter(), DoubleToFloat()))
    ours.set_seed(1), stock.set_seed(1)
    options = {"frames_per_batch": 60, "total_frames": 120}
    for pair in zip(
        make_collector(ours, policy, act_on=act_on, **options), Collector(stock, policy, **options), strict=True
    ):
        assert_same(*pair)


@both_sides
def test_an_annealed_exploration_module_is_followed(act_on):
    env = ready("CartPole-v1")
    greedy = QValueActor(nn.Linear(4, 2), spec=env.action_spec).to(DEVICE)
    explore = EGreedyModule(env.action_spec, eps_end=0.0, annealing_num_steps=10).to(DEVICE)
    collector = make_collector(env, TensorDictSequential(greedy, explore), act_on=act_on, frames_per_batch=40)
    agreed = []
    for batch in (collector.next(), explore.step(11) or collector.next()):
        agreed.append((batch["action"].argmax(-1) == batch["action_value"].argmax(-1)).all().item())
    assert agreed == [False, True]


@both_sides
@pytest.mark.parametrize("registered_by", ["user", "collector"])
def test_a_recurrent_policy_carries_its_state_and_starts_afresh(act_on, registered_by):
    lstm = LSTMModule(input_size=11, hidden_size=4, in_key="observation", out_key="memory", device=DEVICE)
    policy = TensorDictSequential(lstm, TensorDictModule(nn.Linear(4, 1, device=DEVICE), ["memory"], ["action"]))
    env = ready(
        SerialEnv(2, tutorial_env), *([InitTracker(), lstm.make_tensordict_primer()] * (registered_by == "user"))
    )
    options = {"auto_register_policy_transforms": registered_by == "collector"}
    collector = make_collector(env, policy, act_on=act_on, frames_per_batch=60, **options)
    lstm.lstm.weight_hh_l0.data.normal_()
    batch = collector.next()
    assert_acted_by(policy, batch.exclude("next"))
    batch = on_cpu(batch)
    fresh, state = batch["is_init"].squeeze(-1)[:, 1:], batch["recurrent_state_h"][:, 1:]
    assert fresh.any() and state[fresh].eq(0).all()
    assert state[~fresh].equal(batch["next", "recurrent_state_h"][:, :-1][~fresh]) and state[~fresh].ne(0).all()


@both_sides
def test_batch_norm_statistics_flow_back_and_the_mode_is_followed(act_on):
    norm = nn.BatchNorm1d(11)
    policy = TensorDictModule(nn.Sequential(norm, nn.Linear(11, 1)), ["observation"], ["action"]).to(DEVICE)
    collector = make_collector(ready(SerialEnv(4, tutorial_env)), policy, act_on=act_on, frames_per_batch=20)
    before = norm.num_batches_tracked.item()
    collector.next()
    assert norm.num_batches_tracked.item() == before + 5 and norm.running_mean[3].item() > 0.3
    policy.eval()
    assert_acted_by(policy, collector.next().reshape(-1))
    assert norm.num_batches_tracked.item() == before + 5


class Plain(nn.Module):
    def __init__(self, outputs, device):
        super().__init__()
        self.layer = nn.LazyLinear(outputs, device=device)

    def forward(self, observation):
        return self.layer(observation)


@both_sides
@pytest.mark.parametrize("make", [lambda: None, lambda: Plain(1, device=DEVICE)], ids=["none", "plain module"])
def test_policies_without_keys_work(act_on, make):
    assert_on(make_collector(ready(), make(), act_on=act_on, frames_per_batch=8).next())


@accelerator
@pytest.mark.parametrize(("act_on", "limit"), [("cpu", 0.005), ("device", 1.01)])
def test_waits_per_frame(act_on, limit):
    env = ready(TUTORIAL, StepCounter(), normalize=True)
    policy = tutorial_actor(env) if act_on == "cpu" else linear_policy()
    collector = make_collector(env, policy, act_on=act_on, frames_per_batch=1000)
    with traffic() as spent:
        collector.next()
    assert spent["waits"] <= limit * 1000
    if act_on == "cpu":  # The weights come down at once, and the batch goes up in its three dtypes.
        assert (spent["waits"], spent["downloads"], spent["uploads"]) == (1, 1, 3)


@accelerator
def test_sixteen_envs_wait_as_often_as_one():
    collector = make_collector(
        ready(SerialEnv(16, tutorial_env)), linear_policy(), act_on="device", frames_per_batch=800
    )
    with traffic() as spent:
        batch = collector.next()
    assert batch["next", "done"].any() and spent["waits"] == 50


@both_sides
def test_sixteen_cartpoles_repeat_for_one_seed(act_on):
    batches = []
    for _ in range(2):
        torch.manual_seed(0)
        env = ready(SerialEnv(16, lambda: GymEnv("CartPole-v1")), StepCounter())
        env.set_seed(0)
        policy = TensorDictSequential(
            QValueActor(nn.Linear(4, 2), spec=env.action_spec), EGreedyModule(env.action_spec)
        )
        batches.append(make_collector(env, policy.to(DEVICE), act_on=act_on, frames_per_batch=640).next())
    assert_same(*batches)
    assert 0 < batches[0]["next", "done"].sum(0).max().item() < 16


@both_sides
def test_a_torch_simulator_stays_where_it_was_built(act_on):
    simulator = PendulumEnv(device=DEVICE)
    policy = TensorDictModule(lambda th: th.unsqueeze(-1).tanh(), ["th"], ["action"])
    batch = make_collector(simulator, policy, act_on=act_on, frames_per_batch=8, device=DEVICE).next()
    assert_on(batch)
    assert simulator.device == DEVICE and batch["th"][1:].equal(batch["next", "th"][:-1])


@both_sides
def test_torchrls_other_arguments_keep_their_meaning(act_on):
    policy, seen = linear_policy(3), []
    collector = make_collector(
        ready(Wide(length=50)),
        policy,
        act_on=act_on,
        frames_per_batch=6,
        max_frames_per_traj=3,
        track_policy_version=True,
        exploration_type=ExplorationType.DETERMINISTIC,
        pre_collect_hook=lambda: policy.module.bias.data.add_(1),
        post_collect_hook=lambda batch: seen.append(batch.device),
        postproc=lambda batch: batch.set("scaled", batch["action"] * torch.ones(1, device=DEVICE)),
    )
    collector.update_policy_weights_()
    batch = collector.next()
    assert_acted_by(policy, batch)
    assert batch["step_count"].flatten().tolist() == [0, 1, 2] * 2 and seen == [DEVICE] and "scaled" in batch
    assert batch["next", "policy_version"].eq(1).all()
    collector.reset()
    assert collector.next()["step_count"][0].item() == 0


@pytest.mark.filterwarnings("ignore:split_trajs")
@pytest.mark.parametrize("options", [{"split_trajs": True}, {"trajs_per_batch": 2, "traj_format": "padded"}], ids=str)
def test_trajectory_formats(options):
    batch = make_collector(ready(Wide), frames_per_batch=10, **options).next()
    assert batch.shape == (2, 5)
    assert_on(batch)


@both_sides
def test_memory_is_flat_over_200_batches(act_on):
    env = ready(normalize=True)
    collector = make_collector(env, tutorial_actor(env), act_on=act_on, frames_per_batch=2)
    readings = []
    tracemalloc.start()
    for batches in (20, 200):
        for _ in range(batches):
            collector.next()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 names that C code has looked up, and fills at a varying rate.
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        readings.append((tensors, tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    assert readings[1][0] - readings[0][0] < 30 and readings[1][1] - readings[0][1] < 30_000


@accelerator
def test_a_compiled_actor_takes_new_weights_without_compiling_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    env = ready(normalize=True)
    policy = tutorial_actor(env)
    collector = make_collector(env, policy, frames_per_batch=10, compile_policy={"backend": backend})
    collector.next()
    compiled = len(graphs)
    for _ in range(3):
        next(policy.parameters()).data.normal_()
        assert_acted_by(policy, collector.next(), "loc")
    assert len(graphs) == compiled > 0


@both_sides
def test_noise_that_reads_undeclared_flags_works(act_on):
    env = ready(SerialEnv(2, tutorial_env), InitTracker())
    policy = TensorDictSequential(linear_policy(), OrnsteinUhlenbeckProcessModule(env.action_spec, device=DEVICE))
    assert_on(make_collector(env, policy, act_on=act_on, frames_per_batch=40).next())


class Counting(nn.Module):
    """Counts its calls in three ways, and once more in a list that its copy shares."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls, self.log = nn.Linear(3, 1, device=DEVICE), 0, [0]
        self.register_buffer("steps", one(0.0))
        self.rebound = {"steps": one(0.0)}

    def forward(self, observation):
        self.calls += 1
        self.steps += 1
        self.rebound["steps"] = self.rebound["steps"] + 1
        self.log[0] += 1
        return self.layer.bias * 1


def test_an_interruption_at_any_line_loses_nothing_and_the_next_batch_is_right():
    def hook():
        pass

    def batch_after_an_edit():
        net.layer.bias.data.add_(1)
        return collector.next()

    env, net, seen = ready(Wide(length=99), counter := StepCounter()), Counting(), set()
    collector = make_collector(env, acting(net), frames_per_batch=1, pre_collect_hook=hook)
    for line in (visits := visits_to_try(batch_after_an_edit)):
        with interrupted_at(line, [KeyboardInterrupt, MemoryError][line % 2]) as hit:
            batch_after_an_edit()
        seen.update(hit)
        assert net.calls == net.steps.item() == net.rebound["steps"].item() == net.log[0], hit
        assert (collector.pre_collect_hook, counter.container, gc.isenabled()) == (hook, env, True), hit
        assert torch.is_grad_enabled(), hit
        batch = on_cpu(batch_after_an_edit())
        assert batch["action"].item() == net.layer.bias.item(), hit
        assert batch["next", "sensors", "hits"].item() == batch["sensors", "hits"].item() + 1, hit
    assert len(seen) > max(200, len(visits) / 2)


def visits_to_try(run):
    """How many of the package's lines `run` has been through, at its first and its last visit of each."""
    places = []

    def trace(frame, event, argument):
        if event == "line" and frame.f_code.co_name not in ("__del__", "<genexpr>"):
            places.append((frame.f_code.co_filename, frame.f_lineno))
        return trace

    run()
    sys.settrace(lambda frame, *_: trace if frame.f_globals.get("__name__", "").startswith("mps_transforms") else None)
    run()
    sys.settrace(None)
    numbered = list(zip(places, itertools.count(1)))
    return sorted({*dict(numbered).values(), *dict(reversed(numbered)).values()})


def test_an_error_in_the_simulator_leaves_the_collector_working_on_a_new_trajectory():
    collector = make_collector(ready(Wide(length=99, fail_at=6)), frames_per_batch=4)
    first = collector.next()
    with pytest.raises(ZeroDivisionError):
        collector.next()
    batch = collector.next()
    assert batch["sensors", "hits"].flatten().tolist() == [0, 1, 2, 3]
    assert batch["collector", "traj_ids"][0].item() != first["collector", "traj_ids"][-1].item()


@both_sides
def test_the_collectors_policy_is_the_users_and_can_be_replaced(act_on):
    collector = make_collector(ready(), policy := linear_policy(), act_on=act_on, frames_per_batch=4)
    assert collector.policy is policy
    collector.policy = other = linear_policy()
    assert_acted_by(other, collector.next())
    assert collector.policy is other


def test_a_policy_may_move_to_the_device_later():
    collector = make_collector(ready(), policy := linear_policy(device=CPU), frames_per_batch=4)
    for device in (DEVICE, CPU):
        policy.to(device).module.weight.data.normal_()
        assert_acted_by(policy, collector.next())


@pytest.mark.parametrize("use_buffers", [True, False])
def test_a_module_that_is_appended_later_acts_and_its_output_is_in_the_batch(use_buffers):
    policy = TensorDictSequential(linear_policy())
    collector = make_collector(ready(), policy, frames_per_batch=4, use_buffers=use_buffers)
    collector.next()
    policy.append(TensorDictModule(nn.Linear(11, 2, device=DEVICE), ["observation"], ["value"]))
    assert_acted_by(policy, collector.next(), "value")


def test_noise_gets_the_envs_spec_on_its_own_device():
    policy = TensorDictSequential(linear_policy(), AdditiveGaussianModule(None, device=DEVICE))
    batch = make_collector(ready(), policy, frames_per_batch=4).next()
    assert policy(batch.exclude("action"))["action"].device == DEVICE


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_collector_follows_its_own_policy(copier):
    collector = make_collector(ready(Wide(), StepCounter()), policy := linear_policy(3), frames_per_batch=4)
    collector.next()
    twin = copier(collector)
    twin.policy.module.weight.data.zero_()
    assert twin.state_dict()["frames"] == 4
    assert_acted_by(twin.policy, twin.next()), assert_acted_by(policy, collector.next())
    assert policy.module.weight.ne(0).all()


@both_sides
@pytest.mark.parametrize("make", [Wide, lambda: SerialEnv(2, Wide)], ids=["single", "batched"])
def test_steps_that_are_added_one_by_one_are_stored_as_in_torchrl(act_on, make):
    buffers = [TensorDictReplayBuffer(storage=LazyTensorStorage(20)) for _ in "ab"]
    policy, options = (
        acting(lambda x: x[..., 2:] * 0),
        {"frames_per_batch": 6, "total_frames": 12, "extend_buffer": False},
    )
    ours = make_collector(ready(make()), policy, act_on=act_on, replay_buffer=buffers[0], **options)
    stock = Collector(TransformedEnv(make(), DoubleToFloat()), policy, replay_buffer=buffers[1], **options)
    assert list(ours) == list(stock)
    assert buffers[0][:].shape == buffers[1][:].shape
    assert_same(buffers[0][:], buffers[1][:])


def test_a_closure_and_a_bound_method_see_the_policy_that_acts():
    net = Counting()
    net.register_forward_hook(lambda module, inputs, output: output * 0 + net.calls)
    collector = make_collector(ready(Wide()), acting(net), frames_per_batch=8)
    assert collector.next()["action"].flatten().tolist() == list(range(net.calls - 7, net.calls + 1))


@pytest.mark.parametrize("lean", [False, True])
def test_the_policy_acts_under_the_lock_of_a_weight_receiver(lean):
    held, lock = [], threading.Lock()
    collector = make_collector(
        ready(Drift()), acting(lambda x: held.append(lock.locked()) or x[:2]), frames_per_batch=8, lean=lean
    )
    collector._weight_update_lock = lock
    collector.next()
    assert held[-8:] == [True] * 8 and not lock.locked()
