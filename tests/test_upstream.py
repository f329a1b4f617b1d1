"""Pins on what the library assumes of TorchRL, tensordict, PyTorch and Ray. A failure here names what has changed."""

import ast
import functools
import importlib
import inspect
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from device import DEVICE, START_METHOD
from kit import Wide
from private_names import NAMED_IN_SOURCE, PRIVATE_NAMES
from tensordict import TensorDict
from torchrl import envs
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import BaseCollector, Collector, MultiCollector
from torchrl.data import Bounded, ReplayBuffer
from torchrl.modules import RandomPolicy

from mps_transforms import _upstream
from mps_transforms._collectors.on_ray import ray_on_loopback
from mps_transforms._diagnosis.kernels import operators_without_mps_kernel
from mps_transforms._envs.simulator import constructor_options
from mps_transforms._envs.state import _is_saving_a_checkpoint
from mps_transforms._objects.contents import MODULE_TABLES

PACKAGE = Path(_upstream.__file__).parent


def source_of(cls):
    """A replay buffer's `__module__` names its package, not its file."""
    if issubclass(torch.Tensor, cls):
        return ""
    return inspect.getsource(inspect.getmodule(cls.__init__) if cls is ReplayBuffer else cls)


@functools.cache
def upstream_names(ours):
    """The attributes that the bases of a class of ours have, or give their instances."""
    bases = [base for base in ours.__mro__ if base.__module__.startswith(("torch", "tensordict"))]
    assigned = re.findall(r"self\.(\w+)|__setattr__\(\"(\w+)", "".join(map(source_of, bases)))
    return {name for names in (*assigned, *map(dir, bases)) for name in names}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def attributes_in(tree):
    """The private attributes that `tree` uses, also by their name in a call of `getattr` or of a hook."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in (
            "getattr",
            "hasattr",
            "Hook",
            "classes_defining",
        ):
            names |= {argument.value for argument in node.args[1:2] if isinstance(argument, ast.Constant)}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return set(filter(is_private, names))


def members_defined_in(tree):
    """The private methods and attributes that the classes in `tree` give to themselves."""
    names = set()
    for node in (node for cls in ast.walk(tree) if isinstance(cls, ast.ClassDef) for node in ast.walk(cls)):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):  # `vars(self)["_name"] = 1`
            names.add(getattr(node.slice, "value", None))
        elif isinstance(node, ast.keyword):  # `vars(self).update(_name=1)`
            names.add(node.arg)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return set(filter(is_private, names))


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("owner", PRIVATE_NAMES)
def test_a_live_object_has_each_private_name_that_the_package_uses(owner):
    make, names = PRIVATE_NAMES[owner]
    live = make()
    assert [name for name in names.split() if not hasattr(live, name)] == []


@pytest.mark.parametrize("module", NAMED_IN_SOURCE)
def test_a_private_name_that_few_objects_have_is_in_the_source(module):
    source = inspect.getsource(importlib.import_module(module))
    assert [name for name in NAMED_IN_SOURCE[module].split() if not re.search(rf"\b{name}\b", source)] == []


def test_the_package_uses_or_shadows_no_private_name_that_the_table_lacks():
    used, ours, inherited = set(), set(), set()
    for file in PACKAGE.rglob("*.py"):
        tree = ast.parse(file.read_text())
        used |= attributes_in(tree)
        ours |= members_defined_in(tree)
        for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            module = importlib.import_module(".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts))
            inherited |= (attributes_in(node) | members_defined_in(node)) & upstream_names(getattr(module, node.name))
    listed = " ".join([*(names for _, names in PRIVATE_NAMES.values()), *NAMED_IN_SOURCE.values()]).split()
    assert {name for name in (used - ours) | inherited if name not in listed and "mps_" not in name} == set()


def test_a_module_reads_its_device_through_the_function_that_oncpu_watches():
    assert "_parse_to(" in inspect.getsource(torch.nn.Module.to)


def test_a_wrapper_and_a_random_policy_copy_the_action_spec_and_a_move_drops_its_mask():
    base = envs.GymEnv("CartPole-v1", categorical_action_encoding=True)
    copies = envs.TransformedEnv(base).action_spec, RandomPolicy(base.action_spec).action_spec
    base.action_spec.update_mask(torch.tensor([True, False]))
    assert [spec.mask for spec in (*copies, base.action_spec.to("meta"))] == [None] * 3


def test_the_lean_path_has_looked_at_all_that_torchrls_rollout_reads():
    """`_lean_rollout` stands in for this method, so a new option in it has to be followed or refused."""
    known = """pre_collect_hook reset_at_each_iter _carrier env _start_new_trajectories _use_buffers track_traj_ids
    _final_rollout exploration_type frames_per_batch _should_use_random_frames policy_device env_device storing_device
    _policy_output_keys _cast_to_policy_device _cast_to_env_device no_cuda_sync _sync_policy _sync_env _sync_storage
    compiled_policy cudagraphed_policy _weight_update_lock _wrapped_policy _carrier_has_no_device _compact_next_keys
    _record_stepped_frames replay_buffer _ignore_rb extend_buffer _record_replay_write _increment_frames interruptor
    _update_traj_ids _maybe_set_truncated verbose"""
    assert set(re.findall(r"self\.(\w+)", inspect.getsource(Collector.rollout))) <= set(known.split())


def test_compose_hands_every_transform_the_same_inverted_input():
    seen = []

    class Spy(envs.Transform):
        def _step(self, tensordict, next_tensordict):
            seen.append(tensordict)
            return next_tensordict

    env = envs.TransformedEnv(Wide(), envs.Compose(Spy(), envs.DoubleToFloat(), Spy()))
    env.rand_step(env.reset())
    assert seen[0] is seen[1] and seen[1]["action"].dtype == torch.float64


def test_a_step_counter_starts_from_the_outer_spec_unless_it_is_given_a_count():
    source = inspect.getsource(envs.StepCounter._reset)
    assert source.index("tensordict.get(step_count_key") < source.index("self.container.observation_spec")


def test_a_lazy_stack_of_specs_hides_its_dtype():
    stacked = torch.stack([Bounded(0, high, (1,), dtype=torch.float64) for high in (1, 2)])
    assert stacked.dtype == torch.float32 and stacked[0].dtype == torch.float64


def test_an_unchecked_tensordict_keeps_its_names():
    like = TensorDict(batch_size=[2], names=["time"])
    made = _upstream.unchecked_tensordict(like, {"a": torch.ones(2, device=DEVICE)}, DEVICE)
    assert (made.names, made.device) == (["time"], DEVICE)


def test_a_version_counts_writes():
    tensor = torch.ones(1, device=DEVICE)
    assert _upstream.version(tensor) + 1 == _upstream.version(tensor.add_(1))
    with torch.inference_mode():
        assert _upstream.version(torch.ones(1)) is None


def test_a_transform_finds_its_env_through_its_direct_container():
    counter, other = envs.StepCounter(), envs.TransformedEnv(Wide())
    env = envs.TransformedEnv(Wide(), envs.Compose(counter))
    assert _upstream.direct_container(counter) is env.transform
    _upstream.set_direct_container(counter, other.transform)
    assert counter.container is other


def test_adapters_of_other_libraries_are_told_apart():
    assert _upstream.wraps_a_library(envs.GymEnv) and not _upstream.wraps_a_library(envs.PendulumEnv)


def test_a_batched_env_gives_back_its_options():
    options = {"shared_memory": False, "memmap": True, "mp_start_method": START_METHOD, "daemon": True}
    assert constructor_options(envs.ParallelEnv(1, Wide, **options)).items() >= options.items()


@pytest.mark.parametrize("transform", [envs.CatFrames(2, -1, ["a"]), envs.TimeMaxPool(["a"], T=2)])
def test_recent_frames_are_recognised(transform):
    assert [_upstream.is_recent_frames_entry(name) for name, _ in transform.named_buffers()] == [True]


def test_a_module_keeps_its_attributes_in_these_tables():
    module = torch.nn.BatchNorm1d(1)
    module.child = torch.nn.Identity()
    names = {name for table in MODULE_TABLES for name in vars(module)[table]}
    assert {"weight", "running_mean", "child"} <= names


def test_a_counter_loses_its_count_in_a_pickle_and_can_get_a_new_one():
    counter = pickle.loads(pickle.dumps(envs.TrajCounter()))
    assert counter._traj_count is None
    counter._make_shared_value()
    assert counter.state_dict() == {"traj_count": 0}


def test_prefetching_can_be_read_off_a_buffer():
    assert _upstream.prefetches(ReplayBuffer(batch_size=1, prefetch=1))
    assert not _upstream.prefetches(ReplayBuffer(batch_size=1))


def test_pytorch_ships_its_dispatch_table():
    lacking = operators_without_mps_kernel()
    assert {"special_ndtri", "_pdist_backward"} <= lacking
    assert lacking.isdisjoint({"add", "addmm", "tanh", "convolution", "native_batch_norm", "mkldnn_rnn_layer"})


def test_workers_run_the_given_collector_class_and_no_weight_scheme_without_a_policy():
    assert {"collector_class", "policy_factory"} <= set(inspect.signature(MultiCollector.__init__).parameters)
    assert "return_same_td" in inspect.signature(Collector.__init__).parameters
    assert "isinstance(policy, nn.Module)" in inspect.getsource(MultiCollector.__init__)


def test_rays_cloud_queries_start_only_in_the_api_server_that_is_left_out():
    from ray._private import node, services

    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    assert "UsageStatsHead" in inspect.getsource(services.start_api_server)
    with ray_on_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"


def test_a_copy_of_a_locked_tensordict_must_not_share_these():
    data = TensorDict(a={"b": torch.ones(1)}).lock_()
    data.flatten_keys()
    left_out = {"_cache", "_last_op", "__lock_parents_weakrefs"}  # `entries` omits these.
    assert set(vars(data["a"])).union(vars(data)) - set(data.__getstate__()) <= left_out
    assert vars(data)["_cache"] and TensorDict._cache is None


def test_our_iterator_makes_the_choice_that_torchrls_makes():
    source = inspect.getsource(BaseCollector.__iter__)
    known = {
        "_iteration_started",
        "trajs_per_batch",
        "replay_write_mode",
        "iterator",
        "_iter_by_trajectories",
        "shutdown",
    }
    assert set(re.findall(r"self\.(\w+)", source)) <= known


def test_a_checkpoint_is_recognised_while_it_saves(tmp_path):
    class Asked(torch.nn.Module):
        def state_dict(self):
            self.answer = _is_saving_a_checkpoint()
            return {"value": torch.ones(1)}

    Checkpoint(asked=(asked := Asked())).save(tmp_path / "saved")
    assert asked.answer and not _is_saving_a_checkpoint()


def test_torchrls_threads_are_told_from_a_users():
    def note(data):
        jobs.append(_upstream.background_job())
        return data

    jobs, buffer = [], ReplayBuffer(batch_size=1, prefetch=1)
    buffer.append_transform(note).extend([TensorDict(a=1)])
    with ThreadPoolExecutor(1) as executor:
        executor.submit(buffer.sample).result()
    buffer.sample()
    assert jobs[:2] == [None, "ReplayBuffer._sample"]


def test_a_tensordicts_move_takes_these_arguments():
    names = "self device dtype non_blocking convert_to_format batch_size non_blocking_pin num_threads inplace"
    assert list(inspect.signature(TensorDict._to).parameters)[:9] == names.split()
