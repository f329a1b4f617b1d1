"""An export has the actions that the simulator would get, or is refused with the name of the part."""

import random
import threading

import numpy as np
import pytest
import torch
from device import DEVICE
from export_kit import (
    Bent,
    Counts,
    Differenced,
    Doubles,
    Drifting,
    Noisy,
    Noted,
    OnObservation,
    Smoothed,
    as_policy,
    assert_exports_rightly,
    recurrent,
)
from kit import ready
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.modules import GRUModule, LSTMModule, QValueActor

from mps_transforms import export_policy


def linear(*after):
    return as_policy(nn.Sequential(nn.Linear(3, 2), *after))


class SkipsResets(Bent):
    _reset = envs.Transform._reset


class ReadsFirstRow(OnObservation):
    def _apply_transform(self, value):
        return value - value[0]


class ClipsRarely(OnObservation):
    def _apply_transform(self, value):
        return value.clamp(max=1e6) if value.max() > 1e6 else value


def clips_rarely(data):
    return data.set("observation", data["observation"].clamp(max=1e6)) if data["observation"].max() > 1e6 else data


class DelaysActions(envs.Transform):
    last = 0.0

    def _inv_call(self, data):
        self.last, action = data["action"], data["action"] * 0 + self.last
        return data.set("action", action)


class AddsSimulatorsState(OnObservation):
    def _apply_transform(self, value):
        return value + len(self.container.base_env.unwrapped.episodes)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (Drifting, "Drifting can't be exported: it has a memory of its own, in its attribute 'calls'"),
        (Smoothed, "Smoothed can't be exported: it has a memory of its own, in its attribute 'last'"),
        (DelaysActions, "DelaysActions can't be exported: it has a memory of its own"),
        (Differenced, "Differenced can't be exported: it needs more than one observation"),
        (Noisy, "Noisy can't be exported.*random numbers"),
        (SkipsResets, "SkipsResets can't be exported.*_reset"),
        (ReadsFirstRow, "ReadsFirstRow can't be exported.*index those from the end"),
        (ClipsRarely, "ClipsRarely can't be exported: torch.export can't trace it"),
        (lambda: clips_rarely, "clips_rarely can't be exported: torch.export can't trace it"),
        (AddsSimulatorsState, "AddsSimulatorsState can't be exported: it fails without the real simulator"),
        (lambda: envs.TimeMaxPool(["observation"], T=2), "TimeMaxPool can't be exported"),
    ],
)
def test_a_transform_that_the_program_cant_repeat_is_refused_by_name(transform, message):
    with pytest.raises(ValueError, match=message):
        export_policy(ready(Noted, envs.StepCounter(), Bent(), transform(), envs.RewardSum()), linear())


class Branches(nn.Module):
    def forward(self, action):
        return action if action.max() < 1e6 else -action


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda: linear(Counts()), "Counts can't be exported: it has a memory of its own, in its attribute 'calls'"),
        (lambda: linear(Counts(in_place=True)), "Counts can't be exported: it has a memory"),
        (lambda: linear(Counts(after=5000)), "Counts can't be exported: it has a memory"),
        (lambda: linear(Branches()), "The policy .* can't be exported: torch.export can't trace it"),
        (lambda: as_policy(lambda seen: torch.randn_like(seen[..., :2])), "The policy .*random numbers"),
        (lambda: as_policy(lambda count: count * torch.ones(2), "step_count"), "StepCounter can't be exported"),
        (lambda: as_policy(lambda total: total * torch.ones(2), "episode_reward"), "RewardSum can't be exported"),
    ],
)
def test_a_policy_that_the_program_cant_repeat_is_refused_by_name(policy, message):
    with pytest.raises(ValueError, match=message):
        export_policy(ready(Noted, envs.StepCounter(), envs.RewardSum()), policy())


def test_a_difference_is_found_even_if_it_changes_no_discrete_action_in_the_check():
    env = ready("CartPole-v1", Drifting())
    net = nn.Linear(4, 2)
    net.bias.data[0] = 100
    with pytest.raises(ValueError, match="Drifting can't be exported"):
        export_policy(env, QValueActor(net, spec=env.action_spec).to(DEVICE))


class PaidBySimulator(envs.Transform):
    def _apply_transform(self, reward):
        return reward * len(self.container.base_env.unwrapped.episodes)


class RandomisesSimulator(envs.Transform):
    def _reset(self, tensordict, tensordict_reset):
        self.container.base_env.unwrapped.gravity = random.random()
        return tensordict_reset


class PaysForProgress(envs.Transform):
    def _step(self, tensordict, next_tensordict):
        progress = next_tensordict["observation"][..., :1] - tensordict["observation"][..., :1].cpu()
        return next_tensordict.set("reward", next_tensordict["reward"] + progress.float())


class ToBounds(envs.Transform):
    def _inv_call(self, data):
        return data.set("action", data["action"].tanh() * self.parent.action_spec.space.high)


@pytest.mark.parametrize(
    "transform",
    [
        *(Doubles, ToBounds, PaysForProgress, RandomisesSimulator, envs.TrajCounter, envs.FiniteTensorDictCheck),
        lambda: PaidBySimulator(["reward"], ["reward"]),
        lambda: envs.RewardScaling(0, 2),
        lambda: envs.VecNormV2(["observation", "reward"]),
        lambda: envs.StepCounter(500),
    ],
)
def test_any_other_transform_is_applied_or_makes_no_difference(transform):
    env = ready(simulator := Noted(), transform())
    env.rollout(20)
    assert_exports_rightly(env, linear(), simulator)


def test_an_env_that_repeats_actions_says_so(caplog):
    export_policy(ready(Noted, envs.FrameSkipTransform(3), envs.NoopResetEnv(4)), linear())
    assert "repeats each action for 3 steps" in caplog.text


class Logs(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.log, self.lock, self.generator = 0, [], threading.Lock(), np.random.default_rng(0)
        self.register_buffer("offset", torch.ones(2))

    def forward(self, action):
        self.calls += 1
        self.log.append((self.generator.random(), random.random(), np.random.rand()))
        return action + self.offset


class LogsSteps(envs.Transform):
    def __init__(self):
        super().__init__()
        self.log = []

    def _step(self, tensordict, next_tensordict):
        self.log.append(1)
        return next_tensordict


@pytest.mark.parametrize("device", ["cpu", DEVICE])
@pytest.mark.parametrize("is_refused", [False, True])
def test_exporting_leaves_the_env_the_policy_and_the_generators_as_they_were(device, is_refused):
    def run(exports):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        cell, policy = recurrent(LSTMModule, features=6)
        policy.append(TensorDictModule(logs := Logs(), ["action"], ["action"])).to(device)
        stack = [steps := LogsSteps(), envs.TrajCounter(), envs.InitTracker(), cell.make_tensordict_primer()]
        stack += [Drifting()] * is_refused + [envs.CatFrames(2, -1, ["observation"])]
        env = ready(Noted, *stack, normalize=True, stats="running", seed=0, device=device)
        with torch.no_grad():
            data = env.step_mdp(env.step(policy(env.reset())))
            if exports and is_refused:
                with pytest.raises(ValueError, match="Drifting"):
                    export_policy(env, policy)
            elif exports:
                export_policy(env, policy)
            rollout = env.rollout(30, policy, auto_reset=False, tensordict=data, break_when_any_done=False)
        tensors = rollout.cpu().to_dict(), dict(env.state_dict()), torch.rand(1), torch.rand(1, device=device).cpu()
        return tensors, (logs.calls, logs.log, steps.log, policy.training, type(cell.lstm))

    (tensors, others), (right_tensors, right_others) = run(exports=True), run(exports=False)
    torch.testing.assert_close(tensors, right_tensors, rtol=0, atol=0)
    assert others == right_others


def test_a_program_stays_as_it_is_when_training_goes_on():
    policy = TensorDictModule(nn.Sequential(nn.Linear(3, 2), logs := Logs()), ["observation"], ["action"])
    env = ready(Noted, normalize=True, stats="running", device="cpu")
    act = export_policy(env, policy).module()
    before = act(observation=torch.ones(3))
    logs.offset += 1
    policy.module[0].bias.data += 1
    env.rollout(20), env.rollout(20)
    assert act(observation=torch.ones(3)).equal(before)


PURE = [
    *(Bent, Doubles, envs.StepCounter, envs.RewardSum, envs.InitTracker, PaysForProgress),
    lambda: envs.ClipTransform(["observation"], low=-1.5, high=1.5),
    lambda: envs.ObservationNorm(0.5, 2.0, ["observation"]),
]
WITH_HIDDEN_STATE = [Drifting, Smoothed, Noisy, Differenced, DelaysActions, SkipsResets]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_stack_and_policy_is_exported_rightly_or_is_refused_for_its_hidden_state(seed):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    stack = [make() for make in choices.sample(PURE, choices.randint(0, 4))]
    hidden = [choices.choice(WITH_HIDDEN_STATE)()] if choices.random() < 0.3 else []
    stack += hidden
    choices.shuffle(stack)
    count = choices.choice([1, 1, 2, 4])
    if count > 1:
        stack.append(envs.CatFrames(count, -1, ["observation"], padding=choices.choice(["same", "constant"])))
    kind = choices.choice([None, LSTMModule, GRUModule])
    if kind is None:
        policy = as_policy(nn.Linear(3 * count, 2))
    else:
        cell, policy = recurrent(kind, 3 * count, num_layers=choices.randint(1, 2))
        stack.insert(choices.randint(0, len(stack)), cell.make_tensordict_primer())
        stack += [] if any(isinstance(each, envs.InitTracker) for each in stack) else [envs.InitTracker()]
    if choices.random() < 0.15:
        hidden.append(counts := Counts(choices.choice([0, 30]), choices.random() < 0.5))
        policy = TensorDictSequential(policy, as_policy(counts, "action"))
    env = ready(simulator := Noted(), *stack, normalize=choices.random() < 0.5)

    if hidden:
        with pytest.raises(ValueError, match="|".join(f"{type(each).__name__}.* can't be" for each in hidden)):
            export_policy(env, policy)
    else:
        program = assert_exports_rightly(env, policy, simulator)
        assert ("memory" in program.example_inputs[1]) == (kind is not None or count > 1)
