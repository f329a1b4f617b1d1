import gc
import io
import tracemalloc

import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import TUTORIAL, Wide, assert_on, assert_same, leaves, linear_policy, on_host, tutorial_actor, tutorial_env
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    ExplorationType,
    GymEnv,
    InitTracker,
    ParallelEnv,
    PendulumEnv,
    RewardScaling,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)
from torchrl.modules import EGreedyModule, LSTMModule, OrnsteinUhlenbeckProcessModule, QValueActor

from mps_transforms import make_collector, mps_ready

accelerator = pytest.mark.only_on("mps", "cuda")
both_sides = pytest.mark.parametrize("act_on", ["cpu", "device"])


def ready(env=TUTORIAL, *transforms, **kwargs):
    return mps_ready(env, *transforms, device=DEVICE, stats_frames=20, **kwargs)


def assert_acted_by(policy, batch, key="action"):
    with torch.no_grad():
        expected = policy(batch.to(next(policy.parameters()).device).exclude(key).clone())[key]
    torch.testing.assert_close(batch[key].cpu(), expected.cpu(), atol=1e-4, rtol=1e-4)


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
    for batch, copy in kept:
        assert_same(batch, copy)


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


def test_the_tutorials_lazy_actor_gives_the_same_keys_on_both_sides():
    layouts = []
    for act_on in ("cpu", "device"):
        env = ready(normalize=True)
        policy = tutorial_actor(env)
        batch = make_collector(env, policy, act_on=act_on, frames_per_batch=20).next()
        assert_on(batch)
        assert_acted_by(policy, batch, "loc")
        layouts.append({key: (leaf.dtype, leaf.shape) for key, leaf in leaves(batch).items()})
    assert layouts[0] == layouts[1] and "action_log_prob" in layouts[0]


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
    batch = on_host(batch)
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


def test_a_policy_that_cannot_be_followed_names_the_other_side():
    outside = torch.ones(11, 1, device=DEVICE)
    policy = TensorDictModule(lambda x: x @ outside, ["observation"], ["action"])
    assert_on(make_collector(ready(), policy, act_on="device", frames_per_batch=4).next())
    if DEVICE != CPU:
        with pytest.raises(RuntimeError, match="act_on='device'"):
            make_collector(ready(), policy, frames_per_batch=4).next()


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
def test_weights_given_to_an_update_go_into_the_policy(act_on):
    policy, other = linear_policy(), linear_policy()
    collector = make_collector(ready(), policy, act_on=act_on, frames_per_batch=8)
    collector.update_policy_weights_(TensorDict.from_module(other))
    assert_acted_by(other, collector.next())
    assert policy.module.weight.equal(other.module.weight)


@pytest.mark.parametrize("wrap", [ready, lambda env, *transforms: TransformedEnv(env, Compose(*transforms))])
def test_the_users_env_shares_running_statistics_and_later_transforms(wrap):
    running = VecNormV2(in_keys=["observation"])
    env = wrap(tutorial_env(), running, StepCounter())
    collector = make_collector(env, frames_per_batch=20, device=DEVICE)
    before = env.transform[0].loc["observation"].clone()
    env.append_transform(RewardScaling(loc=-5, scale=0))
    assert collector.next()["next", "reward"].lt(-4.9).all()
    assert not env.transform[0].loc["observation"].equal(before) and running.container is env
    check_env_specs(env)


@both_sides
def test_a_state_holds_current_weights_and_loads_on_the_other_device(act_on):
    actions, saved = [], None
    for device in (DEVICE, CPU, DEVICE):
        env, policy = mps_ready(TUTORIAL, device=device, normalize=True, stats_frames=20), linear_policy(device=device)
        collector = make_collector(env, policy, act_on=act_on, frames_per_batch=8)
        if saved is None:
            collector.next()
            policy.module.weight.data.normal_()
        else:
            collector.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        torch.save(collector.state_dict(), saved := io.BytesIO())
        assert b"mps" not in saved.getvalue()[:2000]
        env.set_seed(0)
        actions.append(policy(env.reset())["action"].cpu())
    torch.testing.assert_close(actions[1:], actions[:1] * 2)


def test_a_second_collector_on_the_same_env_works_and_the_last_shutdown_closes_it():
    env = ready(ParallelEnv(2, Wide, mp_start_method="fork"))
    collector = make_collector(env, frames_per_batch=4, total_frames=4)
    list(collector)
    collector = make_collector(env, frames_per_batch=4)
    gc.collect()
    make_collector(env, frames_per_batch=4).shutdown()
    assert not env.is_closed
    assert_on(collector.next())
    collector.shutdown()
    assert env.is_closed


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
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        readings.append((tensors, tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    assert readings[1][0] - readings[0][0] < 30 and readings[1][1] - readings[0][1] < 100_000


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


@accelerator
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"act_on": "gpu"}, "Unknown act_on='gpu'"),
        ({"policy_device": DEVICE}, "policy_device.*contradicts act_on"),
        ({"act_on": "device", "policy_device": "cpu"}, "policy_device.*contradicts act_on"),
        ({"env_device": DEVICE}, "Leave env_device out"),
        ({"act_on": "device", "num_collectors": 2}, "Workers never use the device"),
        ({"replay_buffer": [], "storing_device": DEVICE}, "storing_device contradicts"),
        ({"num_collectors": 0}, "at least 1"),
        ({"sync": True}, "num_collectors=n"),
        ({"backend": "dask"}, "Unknown backend"),
        ({"device": "msp"}, "Unknown device"),
    ],
    ids=str,
)
def test_bad_arguments_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        make_collector(Wide, linear_policy(3), frames_per_batch=4, **options)


def test_a_policy_input_that_the_env_lacks_lists_the_keys():
    with pytest.raises(ValueError, match=r"'pixels'.*'observation'.*in_keys"):
        make_collector(Wide, TensorDictModule(nn.Identity(), ["pixels"], ["action"]), frames_per_batch=4)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\]"):
        make_collector(Wide, frames_per_batch=4, backend="ray")


@both_sides
def test_noise_that_reads_undeclared_flags_works(act_on):
    env = ready(SerialEnv(2, tutorial_env), InitTracker())
    policy = TensorDictSequential(linear_policy(), OrnsteinUhlenbeckProcessModule(env.action_spec, device=DEVICE))
    assert_on(make_collector(env, policy, act_on=act_on, frames_per_batch=40).next())


@accelerator
def test_a_module_that_is_already_compiled_names_both_ways_out():
    with pytest.raises(ValueError, match=r"compile_policy=True.*act_on='device'"):
        make_collector(ready(), torch.compile(linear_policy(), backend="eager"), frames_per_batch=4)
