import inspect
import os
import sys

import pytest
import torch
import torchrl
from device import DEVICE
from switch_kit import game, player, simulator
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from mps_transforms import install
from mps_transforms._switch import background, buffers, collectors, envs, learners

pytestmark = pytest.mark.only_on("mps")

# What is hooked, and how its signature starts. More of `to` and `__call__` are found as TorchRL's envs are imported.
HOOKED = """
_EnvPostInit.__call__(cls, *args
_TEnvPostInit.__call__(self, *args
_PEnvMeta.__call__(cls, *args
_GymAsyncMeta.__call__(cls, *args
EnvBase.to(self, device
TransformedEnv.to(self, *args
BatchedEnvBase.to(self, device
EnvBase.rollout(self, max_steps, policy
LossModule._apply(self, fn
GAE.forward(self, tensordict
GAE.value_estimate(self, tensordict
Trainer._pre_steps_log_hook(self, batch
GAE.__init__(self, gamma
TanhNormal.__init__(self, loc, scale, upscale, low, high, event_dims, tanh_loc, safe_tanh
EnvMetaData.metadata_from_env(env
EnvCreator.init_(self
ObservationNorm._apply_transform(self, obs
ObservationNorm._inv_apply_transform(self, state
TransformedEnv.append_transform(self, transform
TransformedEnv.insert_transform(self, index, transform
VecNormV2.set_extra_state(self, state
Collector.__init__(self, create_env_fn, policy
MultiCollector.__init__(self, create_env_fn, policy
RayCollector.__init__(self, create_env_fn, policy
Evaluator.__init__(self, env, policy
AsyncBatchedCollector.__init__(self, create_env_fn, policy
Trainer.optim_steps(self, batch
Trainer._process_optim_batch_hook(self, batch
ReplayBuffer._init(self
ReplayBuffer._sample(self
ReplayBuffer.append_transform(self, transform
ReplayBuffer.insert_transform(self, index, transform
ReplayBuffer.set_storage(self, storage
ReplayBuffer.set_sampler(self, sampler
ReplayBuffer.set_rng(self, generator
ReplayBuffer.add(self, data
ReplayBuffer.extend(self, data
ReplayBuffer.__setitem__(self, index, value
ReplayBuffer.set_(self, key, value
ReplayBuffer.set_at_(self, key, value, index
ReplayBuffer.update_(self, input_dict_or_td
ReplayBuffer.write_all(self, data
ReplayBuffer.mark_update(self, index
ReplayBuffer.update_priority(self, index, priority
ReplayBuffer.update_if_present(self, index
ReplayBuffer.submit_update_if_present(self, index
TensorDictReplayBuffer.update_tensordict_priority(self, data
torch._utils._rebuild_tensor(storage
""".strip().splitlines()


def all_hooks():
    return [hook for module in (envs, collectors, buffers, background, learners) for hook in module.hooks()]


def described(hook):
    parameters = inspect.signature(getattr(hook.owner, hook.name)).parameters.values()
    names = ["*" * (each.kind is each.VAR_POSITIONAL) + each.name for each in parameters]
    return f"{hook.owner.__name__}.{hook.name}({', '.join(names)}"


def is_on():
    try:
        return simulator(DEVICE).device == DEVICE
    except TypeError:
        return False


def test_every_hooked_name_is_pinned():
    found = list(map(described, all_hooks()))
    assert [pin for pin in HOOKED if not any(each.startswith(pin) for each in found)] == []
    assert {hook.name for hook in all_hooks()} == {pin.partition("(")[0].rpartition(".")[2] for pin in HOOKED}


def test_the_handle_puts_back_every_original():
    def originals():
        hooked = [getattr(hook.owner, hook.name) for hook in all_hooks()]
        return [*hooked, sys.excepthook, os.environ.get("PYTHONPATH")]

    before = originals()
    switch = install()
    assert is_on() and not set(map(id, before)) & set(map(id, originals()))
    switch.uninstall()
    switch.uninstall()
    assert originals() == before and not is_on()


def test_a_second_call_is_harmless_and_so_is_undoing_it():
    with install():
        with install():
            assert is_on()
        assert is_on()
    assert not is_on()


def test_one_line_is_logged_for_each_kind_of_object(caplog):
    with install():
        for _ in range(2):
            Collector(game(DEVICE), player(DEVICE), frames_per_batch=2)
            ReplayBuffer(storage=LazyTensorStorage(2, device=DEVICE), batch_size=1, prefetch=1)
    lines = [each.getMessage() for each in caplog.records if each.name == "mps_transforms"]
    assert [line.split(": ")[1] for line in lines] == ["GymEnv", "Collector", "ReplayBuffer"]
    assert "it prefetches, so frames are kept on the CPU" in lines[2]


def test_an_unknown_torchrl_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torchrl, "__version__", "0.16.0")
    with pytest.raises(RuntimeError, match=r"knows TorchRL 0.15, and this is 0.16.0.*pip install"):
        install()
    assert not is_on()


def test_the_switch_never_pretends_that_cuda_is_there():
    with install():
        assert not torch.cuda.is_available()
