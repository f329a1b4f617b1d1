import contextlib
import cProfile
import gc

import numpy as np
import pytest
import torch
from kit import assert_same, ready, tutorial_actor
from lean_kit import Drift
from tensordict.nn import InteractionType
from torchrl import envs
from torchrl.modules import TanhNormal

from mps_transforms import make_collector
from mps_transforms._collectors.lean.recording import RecordedFunction
from mps_transforms._collectors.lean.values import on_values

HELD = {"gain": torch.tensor(2.0), "count": torch.tensor(0.0)}
UNSEEN = torch.tensor(1.0)


def counting(x):
    HELD["count"].add_(1)
    return x * HELD["count"]


def by_its_count(x):
    odd = bool(HELD["count"] % 2)
    HELD["count"].add_(1)
    return x if odd else -x


def through_a_view(x):
    room = torch.zeros(3)
    room[:1].copy_(x[:1])
    return x * 2 if room.sum() > 1 else x * 3


REPLAYED = {
    "arithmetic": lambda x: torch.cat([x.tanh(), x.chunk(3)[1] * HELD["gain"]]).expand(4),
    "random numbers": lambda x: (torch.rand(2), x + torch.empty(3).normal_())[1],
    "state": counting,
    "no dimensions": lambda x: (x.sum() * 2 - 1).add_(1) / 3,
    "an edit in place": lambda x: (x + 1).unsqueeze_(0).mul_(x) * 2,
    "mixed dtypes": lambda x: x.long() / 7 + x.double() * x + (x.long() * 0.1) + (x.bfloat16() * 3).float(),
    "a division by 0": lambda x: (x + 1) / (x - x),
    "a choice by a setting": lambda x: x + 1 if HELD["gain"] > 1 else x,
}
RUN_AGAIN = {
    "a choice by data": lambda x: x * 2 if x.sum() > 4 else x * 3,
    "a choice by chance": lambda x: x * 2 if torch.rand(()) > 0.5 else x * 3,
    "a choice by state": by_its_count,
    "a choice through a view": through_a_view,
    "a number from data": lambda x: x * x[0].item(),
    "a shape from data": lambda x: x * len(x[x > 1]),
    "a tensor from nowhere": lambda x: x * UNSEEN,
}


@pytest.fixture
def as_a_library(monkeypatch):
    """The code of this file counts as a library's."""
    monkeypatch.setitem(globals(), "__name__", "torchrl.example")


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("name", REPLAYED | RUN_AGAIN)
def test_a_recording_gives_what_the_code_gives_or_is_not_used(name):
    code, calls, results = (REPLAYED | RUN_AGAIN)[name], [], []

    def function(values):
        calls.append(values)
        return values | {"y": code(values["x"])}

    recorded = RecordedFunction(function, HELD)
    for call in (on_values(function), recorded):
        torch.manual_seed(0)
        HELD["count"].zero_()
        results.append([call({"x": np.arange(3, dtype="float32") + step})["y"].tolist() for step in range(6)])
    assert results[0] == results[1] and len(calls) == (7 if name in REPLAYED else 12)


@pytest.mark.usefixtures("as_a_library")
def test_one_tensor_under_two_keys_is_told_apart():
    recorded, same = RecordedFunction(lambda values: values | {"y": values["a"] - 2 * values["b"]}, None), np.ones(1)
    recorded({"a": same, "b": same})
    assert recorded({"a": 5 * same, "b": same})["y"] == 3


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.parametrize("edit", [lambda held: held["gain"].fill_(0), lambda held: held.update(gain=torch.zeros(()))])
def test_an_edit_to_what_a_recording_has_decided_by_ends_its_use(edit):
    held = {"gain": torch.tensor(2.0)}
    recorded = RecordedFunction(lambda values: {"y": values["x"] + (1 if held["gain"] > 1 else 5)}, held)
    results = [recorded({"x": np.zeros(1)})["y"].item() for _ in range(2)]
    edit(held)
    assert [*results, recorded({"x": np.zeros(1)})["y"].item()] == [1, 1, 5]


def test_the_users_code_is_never_replayed():
    calls = []
    recorded = RecordedFunction(lambda values: calls.append(1) or {"y": values["x"] + 1}, None)
    assert [recorded({"x": np.ones(1)})["y"].item() for _ in range(3)] == [2] * 3 and len(calls) == 3


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_batch_runs_torchrls_distribution_and_transforms_once(mode):
    env = ready(Drift(), envs.StepCounter(9), envs.RewardSum(), envs.InitTracker(), envs.VecNormV2(["observation"]))
    collector, profile = make_collector(env, tutorial_actor(env), frames_per_batch=50), cProfile.Profile()
    methods = [getattr(type(each), name) for each in list(env.transform)[:3] for name in ("_step", "_reset")]
    with mode():
        profile.runcall(collector.next)
    calls = {entry.code: entry.callcount for entry in profile.getstats()}
    assert [calls[method.__code__] for method in (*methods, TanhNormal.update, envs.VecNormV2._reset)] == [1] * 8


def test_resizing_is_replayed_until_torchvision_is_patched(monkeypatch):
    env = ready(envs.GymEnv("CartPole-v1", from_pixels=True), envs.ToTensorImage(), envs.Resize(8, 8))
    collector, profile = make_collector(env, frames_per_batch=4), cProfile.Profile()
    assert profile.runcall(collector.next)["next", "pixels"].any()
    calls = {entry.code: entry.callcount for entry in profile.getstats()}
    assert calls[envs.Transform._step.__code__] == 2  # Once for each transform.
    monkeypatch.setattr("torchvision.transforms.functional.resize", lambda *a, **k: torch.zeros(3, 8, 8))
    assert not collector.next()["next", "pixels"].any()


def test_a_callback_of_the_garbage_collector_does_not_pass_for_the_recorded_codes():
    env = ready(Drift())
    collector, profile = make_collector(env, tutorial_actor(env), frames_per_batch=10), cProfile.Profile()
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda phase, info: None)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        profile.runcall(collector.next)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert gc.isenabled()
    assert {entry.code: entry.callcount for entry in profile.getstats()}[TanhNormal.update.__code__] == 1


def double_the_samples(collector, patch):
    stock = TanhNormal.rsample_and_log_prob
    patch.setattr(TanhNormal, "rsample_and_log_prob", lambda *a, **k: (2 * (both := stock(*a, **k))[0], both[1]))


BETWEEN_BATCHES = {
    "a patched distribution": double_the_samples,
    "a patched function": lambda collector, patch: patch.setattr(torch, "tanh", torch.sin),
    "another exploration": lambda collector, patch: setattr(
        collector, "exploration_type", InteractionType.DETERMINISTIC
    ),
    "other bounds": lambda collector, patch: collector.policy[1].distribution_kwargs["high"].mul_(0.5),
    "another layer": lambda collector, patch: collector.policy[0].module.__setitem__(1, torch.nn.ReLU()),
    "another limit": lambda collector, patch: setattr(collector.env.transform[0], "max_steps", 2),
}


@pytest.mark.parametrize("change", BETWEEN_BATCHES)
def test_a_recording_serves_later_batches_until_something_changes(change):
    batches = []
    for lean in (True, False):
        torch.manual_seed(0)
        (env := ready(Drift(), envs.StepCounter(9))).set_seed(0)
        collector, profile = make_collector(env, tutorial_actor(env), frames_per_batch=5, lean=lean), cProfile.Profile()
        collector.next(), collector.next(), profile.runcall(collector.next)
        assert any(entry.code is TanhNormal.update.__code__ for entry in profile.getstats()) is not lean
        with pytest.MonkeyPatch.context() as patch:
            BETWEEN_BATCHES[change](collector, patch)
            batches.append(collector.next())
    assert_same(*batches)
