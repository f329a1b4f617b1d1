"""Each argument and each method of TorchRL's collectors works, or is refused by name."""

import inspect

import pytest
import torch
from device import CPU, DEVICE
from kit import Wide, assert_acted_by, assert_on, collecting, linear_policy, on_cpu, ready
from torchrl.collectors import Collector, MultiAsyncCollector, MultiCollector, MultiSyncCollector, VanillaWeightUpdater
from torchrl.collectors.distributed import RayCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, StepCounter
from torchrl.weight_update import NoWeightSyncScheme

from mps_transforms import make_collector

pytestmark = pytest.mark.filterwarnings("ignore:.*(split_trajs|CudaGraphModule|cudagraph)")
accelerator = pytest.mark.only_on("mps", "cuda")


def buffer():
    return ReplayBuffer(storage=LazyTensorStorage(50))


def stored(collector, batch):
    return batch is None and len(collector.replay_buffer) > 0


def acted(collector, batch):
    assert_on(batch)
    assert_acted_by(collector.policy, batch)
    return True


def frames(batch, *key):
    return on_cpu(batch)[key].flatten().tolist()


HITS = ("sensors", "hits")
# Options, and what they must do to the second batch of 4 frames of an env whose episodes last 5.
EVERYWHERE = [
    ({"total_frames": 4}, lambda c, batch: batch is None and len(c) == 1),
    ({"device": "cpu"}, lambda c, batch: batch.device == CPU),
    (
        {"storing_device": ["cpu"], "policy_device": ["cpu"], "env_device": ["cpu"]},
        lambda c, batch: batch.device == CPU,
    ),
    ({"policy": None, "policy_factory": [lambda: linear_policy(3)]}, acted),
    ({"create_env_fn": Wide, "create_env_kwargs": {"length": 2}}, lambda c, b: frames(b, *HITS) == [0, 1, 0, 1]),
    ({"create_env_fn": Wide, "max_frames_per_traj": 3}, lambda c, b: frames(b, "step_count") == [1, 2, 0, 1]),
    ({"init_random_frames": 8}, lambda c, batch: batch["action"].abs().max() <= 0.1),
    ({"reset_at_each_iter": True}, lambda c, batch: frames(batch, *HITS) == [0, 1, 2, 3]),
    ({"postproc": lambda batch: batch.select("action")}, lambda c, batch: list(batch.keys()) == ["action"]),
    ({"split_trajs": True}, lambda c, batch: batch["collector", "mask"].sum(-1).flatten().tolist() == [1, 3]),
    ({"set_truncated": True}, lambda c, batch: frames(batch, "next", "truncated")[-1]),
    ({"compact_obs": True}, lambda c, batch: ("next", "observation") not in batch.keys(True)),
    ({"track_policy_version": True}, lambda c, batch: frames(batch, "next", "policy_version") == [0] * 4),
    ({"trajs_per_batch": 1, "traj_format": "cat"}, lambda c, batch: frames(batch, *HITS) == [0, 1, 2, 3, 4]),
    ({"replay_buffer": buffer, "extend_buffer": False}, stored),
    ({"replay_buffer": buffer, "replay_write_mode": "trajectory", "trajs_per_write": 1}, stored),
    ({"post_collect_hook": lambda batch: batch["action"].zero_()}, lambda c, batch: not batch["action"].any()),
    ({"pre_collect_hook": lambda: torch.default_generator.manual_seed(0), "worker_idx": 0}, acted),
    (
        {"weight_recv_schemes": lambda: {"policy": NoWeightSyncScheme()}},
        lambda c, b: c.receive_weights() or acted(c, b),
    ),
    ({"exploration_type": ExplorationType.DETERMINISTIC, "use_buffers": False, "trust_policy": True}, acted),
    ({"return_same_td": True, "no_cuda_sync": False, "reset_when_done": True, "update_at_each_batch": True}, acted),
    ({"auto_register_policy_transforms": True, "cudagraph_policy": False, "backend_options": {}}, acted),
    ({"compile_policy": {"backend": "eager"}}, acted),
]
ONE_PROCESS = [
    ({"track_traj_ids": False}, lambda c, batch: "collector" not in batch),
    ({"interruptor": type("Stop", (), {"collection_stopped": lambda self: False})()}, acted),
    ({"backend": "direct", "num_threads": None, "num_sub_threads": 1}, acted),
]
PROCESSES = [
    (
        {"num_collectors": None, "num_workers": 2, "frames_per_batch": [2, 4], "cat_results": 0},
        lambda c, b: len(b) == 6,
    ),
    ({"init_fn": lambda: setattr(Wide, "marked", True)}, lambda c, batch: c.getattr_env("marked")),
    ({"preemptive_threshold": 1.0, "num_threads": 1, "num_sub_threads": 1, "track_traj_ids": True}, acted),
    ({"sync": False}, lambda c, batch: batch.shape == (4,)),
]
REFUSED = {"weight_sync_schemes": {"policy": print}, "weight_updater": print, "collector_class": print}
# test_on_ray.py gives these.
TRIED_ON_RAY = """
collector_kwargs max_weight_update_interval num_workers_per_collector ray_init_config remote_configs
update_after_each_batch use_env_creator
"""


def named(cases):
    return [pytest.param(*case, id=",".join(case[0])) for case in cases]


def check(options, holds):
    options = {
        name: value() if name in ("replay_buffer", "weight_recv_schemes") else value for name, value in options.items()
    }
    given = {"create_env_fn": lambda: ready(Wide(), StepCounter(50)), "policy": linear_policy(3), "device": DEVICE}
    collector = make_collector(**given | {"frames_per_batch": 4} | options)
    try:
        collector.next()
        assert holds(collector, collector.next())
    finally:
        collector.shutdown()


@pytest.mark.parametrize(("options", "holds"), named(EVERYWHERE + ONE_PROCESS))
def test_an_argument_works_in_one_process(options, holds):
    check(options, holds)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize(("options", "holds"), named(EVERYWHERE + PROCESSES))
def test_an_argument_works_with_workers(options, holds):
    check({"num_collectors": 1} | options, holds)


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("workers", [None, 2])
def test_another_way_to_send_weights_is_refused(name, workers):
    with pytest.raises(ValueError, match=f"Leave {name} out"):
        make_collector(Wide, frames_per_batch=4, num_collectors=workers, **{name: REFUSED[name]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cat_results": 0}, "cat_results needs backend='process'"),
        ({"num_collectors": 2, "track_traj_ids": False}, "track_traj_ids needs backend='direct' or 'ray'"),
        ({"num_collectors": 2, "remote_configs": {}}, "remote_configs needs backend='ray'"),
        ({"total_frame": 8}, "Did you mean total_frames"),
        ({"frames_per_batch": None}, "needs frames_per_batch"),
        ({"frames_per_batch": [2, 2]}, "list as frames_per_batch"),
        ({"create_env_fn": Wide}, "one of the two"),
        ({"num_collectors": 2, "device": [DEVICE]}, "device has 1 entries for 2"),
        ({"num_collectors": 2, "policy_factory": [dict]}, "policy_factory has 1 entries for 2"),
        ({"num_collectors": 2, "create_env_kwargs": [{}]}, "create_env_kwargs has 1 entries for 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_that_does_not_apply_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_collector(Wide, **{"frames_per_batch": 4} | options)


def test_torchrl_has_no_argument_that_is_not_tried_here():
    tried = {name for options, _ in EVERYWHERE + ONE_PROCESS + PROCESSES for name in options}
    tried |= {*REFUSED, *TRIED_ON_RAY.split(), "self", "kwargs"}
    for stock in (Collector, MultiCollector, RayCollector):
        assert set(inspect.signature(stock.__init__).parameters) - tried == set()


# What each method or property must give, on a collector that has delivered one batch. Others are tried elsewhere.
METHODS = {
    "cascade_execute": lambda c: c.cascade_execute("policy.training"),
    "get_distant_attr": lambda c: c.get_distant_attr("frames_per_batch") in (4, [4]),
    "get_model": lambda c: c.get_model("policy") is c.policy,
    "get_policy_version": lambda c: c.get_policy_version() == 0,
    "getattr_env": lambda c: c.getattr_env("length") == 5,
    "getattr_policy": lambda c: c.getattr_policy("out_keys") == ["action"],
    "increment_version": lambda c: c.increment_version() or c.policy_version == 1,
    "init_updater": lambda c: c.init_updater() is None,
    "iterator": lambda c: acted(c, next(c.iterator())),
    "map_fn": lambda c: c.map_fn("get_policy_version") == [1],
    "reset": lambda c: c.reset() or frames(c.next(), *HITS)[0] == 0,
    "set_post_collect_hook": lambda c: c.set_post_collect_hook(print) or c.post_collect_hook is print,
    "set_seed": lambda c: c.set_seed(1) != 1,
    "stats": lambda c: c.stats()["policy_version"] == 1,
    "async_shutdown": lambda c: c.async_shutdown() or c.closed,
}
ELSEWHERE = """
add_collectors disable_profile enable_profile fake_tensordict frames_per_batch_worker get_cached_weights getattr_rb
is_running load_state_dict local_policy next pause policy_version post_collect_hook pre_collect_hook profile_config
receive_weights register_scheme_receiver remote_collectors rollout shutdown start state_dict stop_remote_collectors
update_policy_weights_ weight_updater worker_idx worker_policy_versions num_workers
device env_device policy_device storing_device
"""


def try_the_methods(**options):
    with collecting(Wide, linear_policy(3), track_policy_version=True, **options) as collector:
        collector.next()
        assert [name for name, holds in METHODS.items() if not holds(collector)] == []


def test_the_methods_work_in_one_process():
    try_the_methods()


@pytest.mark.usefixtures("start_method")
def test_the_methods_work_with_workers():
    try_the_methods(num_collectors=1)


def test_a_fake_batch_a_rollout_and_a_profile_in_one_process(tmp_path):
    with collecting(Wide, policy := linear_policy(3)) as collector:
        collector.enable_profile(num_rollouts=2, save_path=tmp_path / "trace.json", activities=["cpu"])
        assert_on(fake := collector.fake_tensordict())
        assert set(fake.keys(True)) == set(collector.next().keys(True)) and collector.profile_config.num_rollouts == 2
        collector.next(), collector.disable_profile()
        policy.module.weight.data.normal_()
        assert_acted_by(policy, collector.rollout())
        assert (tmp_path / "trace.json").exists() and not collector.is_running()
        collector.weight_updater = VanillaWeightUpdater(policy_weights=collector.policy_weights)
        with pytest.raises(ValueError, match="weight_updater"):
            collector.update_policy_weights_()


@pytest.mark.usefixtures("start_method")
def test_workers_pause_and_name_what_they_lack():
    with collecting(Wide, linear_policy(3), num_collectors=1, replay_buffer=buffer()) as collector:
        assert collector.frames_per_batch_worker(worker_idx=0) == 4 and collector.get_cached_weights("policy") is None
        with pytest.raises(NotImplementedError, match="fake_tensordict"):
            collector.fake_tensordict()
        collector.start()
        with collector.pause():
            assert collector.getattr_rb("write_count") % 4 == 0


def test_torchrl_has_no_method_that_is_not_tried():
    for stock in (Collector, MultiSyncCollector, MultiAsyncCollector, RayCollector):
        members = inspect.getmembers_static(
            stock, lambda member: inspect.isfunction(member) or type(member) is property
        )
        assert {name for name, _ in members if not name.startswith("_")} - {*METHODS, *ELSEWHERE.split()} == set()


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
        ({"num_collectors": 2, "device": ["cpu", DEVICE]}, "device lists.*Name one device"),
        ({"device": "msp"}, "Unknown device"),
    ],
    ids=str,
)
def test_bad_arguments_name_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        make_collector(Wide, linear_policy(3), frames_per_batch=4, **options)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\]"):
        make_collector(Wide, frames_per_batch=4, backend="ray")
