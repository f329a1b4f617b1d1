"""The comparison behind both sweeps: an env through this library against the same env on stock TorchRL's CPU."""

import torch
from device import DEVICE
from kit import assert_same, on_cpu
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import DoubleToFloat, check_env_specs

from mps_transforms import SafeDeviceCast, make_collector
from mps_transforms._transfer.tensors import narrow
from mps_transforms._transfer.trees import spec_keys, tensor_leaves

STEPS = 12


def seeded(env):
    torch.manual_seed(0)
    env.set_seed(0)
    return env


def with_narrow_inputs(stock):
    """The reference for an env of ours: a float64 simulator that gets actions and state as float32 left them."""
    wide = any(spec.dtype == torch.float64 for spec in stock.input_spec.values(True, True))
    return stock.append_transform(DoubleToFloat()) if wide else stock


def record(stock):
    """A rollout through resets, and its actions. Drawing them doesn't disturb the random numbers of the env."""
    actions = []

    def policy(td):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(len(actions))
            drawn = stock.rand_action(td).select(*stock.full_action_spec.keys(True, True))
        actions.append(drawn.apply(lambda action: narrow(action).to(action.dtype).clone()))
        return td.update(actions[-1].clone())

    return seeded(stock).rollout(STEPS, policy, break_when_any_done=False, return_contiguous=False), actions


class Replay(TensorDictModuleBase):
    """Reads every observation, and answers with recorded actions from wherever its weights are."""

    def __init__(self, env, actions):
        super().__init__()
        self.in_keys, self.out_keys = spec_keys(env.observation_spec), spec_keys(env.full_action_spec)
        self.weight = torch.nn.Parameter(torch.ones(1, device=DEVICE))
        self.actions, self.position = list(map(SafeDeviceCast(DEVICE), actions)), 0

    def forward(self, td):
        inputs = tensor_leaves(td.select(*self.in_keys, strict=False)).values()
        assert all(leaf.device == self.weight.device for leaf in inputs)
        self.position += 1
        return td.update(self.actions[(self.position - 1) % STEPS].clone())


def masks_of(env):
    masks = {key: getattr(spec, "mask", None) for key, spec in env.full_action_spec.items(True, True)}
    return {key: mask.tolist() for key, mask in masks.items() if mask is not None}


def assert_matches_stock(make_stock, make_ours):
    stock = make_stock()
    expected, actions = record(stock)
    masks = masks_of(stock)
    try:
        check_env_specs(stock)
        specs_are_true = True
    except (AssertionError, KeyError):
        specs_are_true = False  # Some stock transforms don't describe what they do.
    stock.close(raise_if_closed=False)

    def compare(data):
        assert all(leaf.device == DEVICE for leaf in tensor_leaves(data).values())
        data = on_cpu(data).exclude("collector")
        for ours, theirs in zip(data.unbind(-1)[:-1], expected.unbind(-1)[:-1], strict=True):
            # A rollout's last step skips the hooks that a collector's runs, and a collector drops private keys.
            shared = [key for key in theirs.keys(True, True) if "'_" not in repr(key)]
            assert_same(ours.select(*shared), theirs.select(*shared))

    env = make_ours()
    compare(seeded(env).rollout(STEPS, Replay(env, actions), break_when_any_done=False, return_contiguous=False))
    assert masks_of(env) == masks
    if specs_are_true:
        check_env_specs(env)
    env.close(raise_if_closed=False)
    for act_on, lean in (("cpu", None), ("cpu", False), ("device", None)):
        policy = Replay(env := make_ours(), actions)
        options = {"frames_per_batch": STEPS * env.batch_size.numel(), "use_buffers": None if specs_are_true else False}
        collector = make_collector(seeded(env), policy, act_on=act_on, lean=lean, **options)
        policy.position = 0  # The collector has tried the policy once.
        compare(collector.next())
        collector.shutdown()
