"""Whatever a program overrides, patches or edits, both paths give stock TorchRL's batch and call its code as often."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from device import CPU, DEVICE
from gymnasium import spaces
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from kit import ROUNDING, assert_same
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.collectors import Collector

from mps_transforms import make_collector, mps_ready

SEES = ["observation"]


class Game(gymnasium.Env):
    """It ends at random, its reward depends on the action, and it calls `hooks` as it steps."""

    def __init__(self, is_discrete, hooks):
        self.hooks, self.action_space = hooks, spaces.Discrete(4) if is_discrete else spaces.Box(-2, 2, (2,))
        self.observation_space = spaces.Dict(
            observation=spaces.Box(-9, 9, (3,)), action_mask=spaces.Box(0, 1, (4,), bool)
        )

    def look(self):
        mask = np.arange(4) >= self.np_random.integers(4)
        return {"observation": self.np_random.normal(size=3).astype(np.float32), "action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        for hook in self.hooks:
            hook()
        return self.look(), float(np.sum(action)) + 0.5, bool(self.np_random.random() < 0.15), False, {}


def build(quirks, is_discrete, members, device, patches):
    """A program's env and policy. Each quirk may change any part, at the stage that its name says."""
    p = SimpleNamespace(calls=0, hooks=[], adapter=envs.GymWrapper, patches=patches, members=members, block=None)
    p.counter, p.scaling = envs.StepCounter(5), envs.RewardScaling(0.0, 2.0)
    p.norm = envs.ObservationNorm(torch.ones(3), torch.full((3,), 2.0), SEES)
    p.stack, p.more = [p.norm, p.counter, p.scaling, *([envs.ActionMask()] if is_discrete and not members else [])], []

    def count():
        p.calls += 1
        return p.calls

    def stage(name):
        for quirk in quirks:
            if QUIRKS[quirk][0] == name:
                QUIRKS[quirk][1](p)

    p.count = count
    stage("parts")
    make = lambda: p.adapter(Game(is_discrete, p.hooks))  # noqa: E731
    p.simulator = envs.SerialEnv(members, make) if members else make()
    p.env = p.simulator if not p.stack else envs.TransformedEnv(p.simulator, envs.Compose(*p.stack))
    if device != CPU:
        p.env = mps_ready(p.env, device=device)
    p.env.set_seed(0)
    torch.manual_seed(0)
    p.net, spec = nn.Sequential(nn.Linear(3, 8), nn.ReLU(inplace=True), nn.Linear(8, 4)), p.env.action_spec_unbatched
    if is_discrete:
        p.head = modules.EGreedyModule(p.env.action_spec, eps_init=0.7)
        p.policy = TensorDictSequential(modules.QValueActor(p.net, spec=spec), p.head, *p.more)
    else:
        p.head = modules.SafeProbabilisticModule(["loc", "scale"], ["action"], distribution_class=modules.TanhNormal)
        body = TensorDictModule(p.net.append(NormalParamExtractor()), SEES, ["loc", "scale"])
        p.policy = TensorDictSequential(body, p.head, *p.more)
    p.policy.to(device)
    stage("built")
    return p


def noting(p, stock, change=lambda result: result):
    @functools.wraps(stock)
    def method(*arguments, **options):
        p.count()
        return change(stock(*arguments, **options))

    return method


def patched(find, name, change=lambda result: result):
    """A quirk that patches the class or the object that `find` picks."""

    def quirk(p):
        owner = find(p)
        p.patches.enter_context(mock.patch.object(owner, name, noting(p, getattr(owner, name), change)))

    return "built", quirk


def in_mid_batch(edit):
    """A quirk by which the simulator makes `edit` at its 7th step."""

    def quirk(p):
        steps = iter(range(999))
        p.hooks.append(lambda: next(steps) == 6 and edit(p))

    return "built", quirk


def halved(data):
    return data.set(("next", "reward"), data["next", "reward"] / 2)


def own_adapter(name, change, is_bare):
    def quirk(p):
        p.adapter = type("Own", (p.adapter,), {name: noting(p, getattr(p.adapter, name), change)})
        p.stack = [] if is_bare else p.stack

    return "parts", quirk


def own_transform(p):
    p.stack.append(type("Own", (envs.RewardSum,), {"_step": noting(p, envs.RewardSum._step)})())


def with_part(make):
    return "parts", lambda p: p.more.append(make(p))


def hold_still(p):
    hold = lambda x: (torch.arange(p.members) != p.count() % 3) if p.members else torch.tensor(True)  # noqa: E731
    return TensorDictModule(hold, SEES, ["_step"])


def begins_to_write_ahead(p):
    def part(data):
        return data.update({"next": {"memory": data["observation"]}}) if p.count() > 9 else data

    return type("Late", (TensorDictModule,), {"forward": lambda self, data: part(data)})(nn.Identity(), SEES, [])


def in_groups(p):
    split = TensorDictModule(lambda x: TensorDict(x=x.unsqueeze(-1), batch_size=x.shape), SEES, ["agents"])
    size = TensorDictModule(lambda agents: agents["x"][..., 0, :] * agents.numel(), ["agents"], ["size"])
    return TensorDictSequential(split, size)


QUIRKS = {
    "a subclass's step": own_adapter("step", halved, is_bare=True),
    "a subclass's reset": own_adapter("reset", lambda data: data.set("observation", data["observation"] * 0), True),
    "a subclass's step under transforms": own_adapter("step", halved, is_bare=False),
    "a subclass's reading": own_adapter("read_reward", lambda reward: reward + 1, is_bare=False),
    "a subclass of a transform": ("parts", own_transform),
    "a patched adapter class": patched(lambda p: envs.GymWrapper, "read_reward", lambda reward: reward * 3),
    "a patched transform class": patched(lambda p: envs.RewardScaling, "_apply_transform", lambda reward: -reward),
    "a patched layer class": patched(lambda p: nn.ReLU, "forward", lambda x: x + 1),
    "a patched distribution": patched(lambda p: modules.TanhNormal, "rsample", lambda x: x / 2),
    "a patched function": patched(lambda p: nn.functional, "relu", lambda x: x * 2),
    "a patched wrapper class": patched(lambda p: TensorDictModule, "_call_module"),
    "a patched collector": patched(lambda p: Collector, "_update_traj_ids"),
    "a patched transform": patched(lambda p: p.counter, "_step"),
    "a patched env": patched(lambda p: p.env, "step", halved),
    "a hook": ("built", lambda p: p.net[1].register_forward_hook(lambda *arguments: p.count() and None)),
    "a limit in mid-batch": in_mid_batch(lambda p: setattr(p.counter, "max_steps", 2)),
    "a scale in mid-batch": in_mid_batch(lambda p: p.scaling.scale.fill_(5)),
    "statistics in mid-batch": in_mid_batch(lambda p: setattr(p.norm, "loc", torch.zeros(3))),
    "a flag in mid-batch": in_mid_batch(lambda p: p.norm.standard_normal.fill_(True)),
    "weights in mid-batch": in_mid_batch(lambda p: p.net[2].weight.data.neg_()),
    "a layer in mid-batch": in_mid_batch(lambda p: p.net.__setitem__(1, nn.Tanh())),
    "a hook in mid-batch": in_mid_batch(lambda p: p.policy.register_forward_hook(lambda *given: p.count() and None)),
    "a patch in mid-batch": in_mid_batch(lambda p: setattr(p.head, "forward", noting(p, p.head.forward))),
    "a step mask": with_part(hold_still),
    "a late memory": with_part(begins_to_write_ahead),
    "a nested batch size": with_part(in_groups),
    "a truncation alone": ("parts", lambda p: setattr(p.counter, "update_done", False)),
    "a second reward": ("parts", lambda p: p.stack.append(envs.RewardClipping(0.0, 1.0, ["reward"], ["clipped"]))),
    "inference mode": ("built", lambda p: setattr(p, "block", torch.inference_mode)),
}


def assert_as_in_torchrl(quirks, is_discrete, members, **options):
    results = []
    for lean in ("stock", False, None):
        with contextlib.ExitStack() as patches:
            p = build(quirks, is_discrete, members, CPU if lean == "stock" else DEVICE, patches)
            given = options | {"frames_per_batch": 10 * (members or 1)}
            # The env's hooks lead to the policy, so by default it would act on the device, with other random numbers.
            ours = functools.partial(make_collector, lean=lean, device=DEVICE, act_on="cpu")
            make = Collector if lean == "stock" else ours
            collector = make(p.env, p.policy, **given)
            with (p.block or contextlib.nullcontext)():
                results.append(([collector.next() for _ in range(2)], p.calls))
    (expected, calls), *ours = results
    for batches, our_calls in ours:
        assert our_calls == calls
        for batch, theirs in zip(batches, expected, strict=True):
            assert_same(batch, theirs, ROUNDING)
            assert getattr(batch.get("agents", None), "shape", None) == getattr(
                theirs.get("agents", None), "shape", None
            )


accelerator = pytest.mark.only_on("mps", "cuda")


@accelerator
@pytest.mark.parametrize("quirk", QUIRKS)
def test_each_quirk(quirk):
    assert_as_in_torchrl([quirk], is_discrete=False, members=2 if quirk == "a step mask" else 0)


@accelerator
@settings(max_examples=60, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(list(QUIRKS)), max_size=3, unique=True),
    st.booleans(),
    st.sampled_from([0, 2]),
    st.booleans(),
)
def test_any_quirks_together(quirks, is_discrete, members, use_buffers):
    # A patched env counts as a simulator on the device. A policy that shares its spec acts there: test_fallback.py.
    assume(not (is_discrete and "a patched env" in quirks))
    is_ragged = "a late memory" in quirks  # Without buffers, TorchRL gives a lazy stack of unlike steps.
    assert_as_in_torchrl(quirks, is_discrete, members, use_buffers=use_buffers or is_ragged)
