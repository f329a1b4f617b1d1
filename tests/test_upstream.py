"""Pins on what the library assumes of TorchRL, tensordict, PyTorch and Ray. A failure here names what has changed."""

import inspect

import pytest
import torch
from device import CPU, DEVICE
from kit import Wide
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Collector, MultiCollector
from torchrl.data import Bounded
from torchrl.modules import LSTMModule

from mps_transforms import ObservationNorm, _upstream
from mps_transforms._builder.pipeline import Pipeline
from mps_transforms._builder.stepping import CastEnv
from mps_transforms._collector.single import LocalCollector
from mps_transforms._transforms.crossing import DeviceCast

# The private methods that each subclass overrides or calls. An override of a name that is gone would never run.
HOOKS = {
    DeviceCast: "_call _step _reset _inv_call _reset_env_preprocess",
    ObservationNorm: "_apply_transform _inv_apply_transform _apply _save_to_state_dict _load_from_state_dict",
    Pipeline: "_step _reset _post_step_mdp_hooks _check_batched_worker_compat",
    CastEnv: "_step _step_proc_data _reset_proc_data _complete_done _simple_done",
    LocalCollector: "_update_traj_ids _traj_pool _iterator",
}


@pytest.mark.parametrize("ours", HOOKS)
def test_every_hook_exists_upstream(ours):
    assert [name for name in HOOKS[ours].split() if not hasattr(ours.__base__, name)] == []


def test_the_lean_step_leaves_out_only_partial_steps_and_presets():
    """`CastEnv._step` stands in for this method, so a new call in it has to be looked at."""
    source = inspect.getsource(envs.TransformedEnv._step)
    calls = ["self.transform.inv(", "self.base_env._step(", "self.base_env._complete_done(", "self.transform._step("]
    assert sorted(calls, key=source.index) == calls
    assert source.count("self.transform.") == 2 and source.count("self.base_env._") == 2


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


def test_an_unchecked_tensordict_keeps_names_and_can_be_overwritten():
    like = TensorDict(batch_size=[2], names=["time"])
    made = _upstream.unchecked_tensordict(like, {"a": torch.ones(2, device=DEVICE)}, DEVICE)
    _upstream.overwrite(target := TensorDict(a=torch.zeros(2), batch_size=[2], device=CPU), made)
    assert (made.names, target.device, target["a"].device) == (["time"], DEVICE, DEVICE)


def test_a_version_counts_writes():
    tensor = torch.ones(1, device=DEVICE)
    assert _upstream.version(tensor) + 1 == _upstream.version(tensor.add_(1))
    with torch.inference_mode():
        assert _upstream.version(torch.ones(1)) is None


def test_a_transform_finds_its_env_through_its_holder():
    counter, other = envs.StepCounter(), envs.TransformedEnv(Wide())
    env = envs.TransformedEnv(Wide(), envs.Compose(counter))
    assert _upstream.holder(counter) is env.transform
    _upstream.set_holder(counter, other.transform)
    assert counter.container is other


def test_adapters_of_other_libraries_are_told_apart():
    assert _upstream.wraps_a_library(envs.GymEnv("CartPole-v1")) and not _upstream.wraps_a_library(envs.PendulumEnv())


def test_a_batched_env_gives_back_its_options():
    options = {"shared_memory": False, "memmap": True, "mp_start_method": "fork", "daemon": True}
    assert _upstream.batch_options(envs.ParallelEnv(1, Wide, **options)).items() >= options.items()


@pytest.mark.parametrize("transform", [envs.CatFrames(2, -1, ["a"]), envs.TimeMaxPool(["a"], T=2)])
def test_recent_frames_are_recognised(transform):
    assert [_upstream.holds_recent_frames(name) for name, _ in transform.named_buffers()] == [True]


def test_compiled_modules_are_recognised():
    module = torch.nn.Identity()
    assert _upstream.is_compiled(torch.compile(module, backend="eager")) and not _upstream.is_compiled(module)


def test_a_recurrent_policy_gets_its_transforms():
    env = envs.TransformedEnv(Wide())
    _upstream.add_policy_transforms(env, LSTMModule(3, 2, in_key="observation", out_key="action"))
    assert {"is_init", "recurrent_state_h"} <= set(env.observation_spec.keys())


def test_workers_run_the_given_collector_class_and_no_weight_scheme_without_a_policy():
    assert {"collector_class", "policy_factory"} <= set(inspect.signature(MultiCollector.__init__).parameters)
    assert all(f"self.{name} = " in inspect.getsource(MultiCollector) for name in ("_frames", "_iter", "_traj_pool"))
    assert "return_same_td" in inspect.signature(Collector.__init__).parameters
    assert "isinstance(policy, nn.Module)" in inspect.getsource(MultiCollector.__init__)


def test_rays_cloud_queries_start_only_in_the_api_server_that_is_left_out():
    from ray._private import node, services

    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    assert "UsageStatsHead" in inspect.getsource(services.start_api_server)
    with _upstream.ray_on_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"
