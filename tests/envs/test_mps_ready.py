import functools
import gc

import gymnasium
import pytest
import torch
from device import CPU, DEVICE
from kit import TUTORIAL, Wide, assert_on, assert_same, scripted_rollout, tutorial_actor, tutorial_env
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.envs import (
    CatFrames,
    CatTensors,
    Compose,
    DeviceCastTransform,
    DoubleToFloat,
    GymEnv,
    PendulumEnv,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)

import mps_transforms
from mps_transforms import ObservationNorm, ReadyEnv

NEAR = ("sensors", "near")


def ready(*args, **kwargs):
    return mps_transforms.mps_ready(*args, **{"device": DEVICE, "stats_frames": 20} | kwargs)


def names(env):
    return [type(transform).__name__ for transform in env.transform]


def stack_a():
    return [envs.ObservationNorm(in_keys=["observation"]), DoubleToFloat(), StepCounter(), DeviceCastTransform(DEVICE)]


def stack_b():
    return [DoubleToFloat(), DeviceCastTransform(DEVICE), envs.ObservationNorm(in_keys=["observation"]), StepCounter()]


def appended(transforms):
    env = TransformedEnv(tutorial_env())
    for transform in transforms:
        env.append_transform(transform)
    return [env]


@pytest.mark.parametrize("stack", [stack_a, stack_b])
@pytest.mark.parametrize(
    "form",
    [lambda ts: [tutorial_env(), *ts], lambda ts: [TransformedEnv(tutorial_env(), Compose(*ts))], appended],
    ids=["loose", "composed", "appended"],
)
def test_the_reported_stacks_collect_with_the_tutorials_own_lines(stack, form):
    env = ready(*form(stack()))
    assert names(env) == ["ObservationNorm", "StepCounter", "SafeDeviceCast"]
    env.transform[0].init_stats(num_iter=100, reduce_dim=0, cat_dim=0)
    check_env_specs(env)
    policy = tutorial_actor(env)
    policy(env.reset())
    assert_on(next(iter(Collector(env, policy, frames_per_batch=30, device=DEVICE))))
    assert (env.base_env.observation_spec["observation"].dtype, env.transform[0].loc.dtype) == (torch.float64,) * 2


@pytest.mark.parametrize(
    "source",
    [
        lambda: TUTORIAL,
        lambda: f" {TUTORIAL}\n",
        lambda: gymnasium.make(TUTORIAL),
        lambda: tutorial_env,
        lambda: lambda: gymnasium.make(TUTORIAL),
        lambda: lambda: GymEnv(TUTORIAL, device=DEVICE),
    ],
)
def test_every_form_of_env_gives_the_stock_rollout(source):
    env, actions = ready(source()), torch.rand(40, 1) * 2 - 1
    assert isinstance(env, ReadyEnv)
    assert_same(
        scripted_rollout(env, actions), scripted_rollout(TransformedEnv(tutorial_env(), DoubleToFloat()), actions)
    )


@pytest.mark.parametrize("keys", [None, ["observation"]])
def test_members_that_reset_at_different_steps_match_stock_with_strided_actions(keys):
    def stack():
        return [StepCounter(max_steps=7), RewardSum(), CatFrames(2, dim=-1, in_keys=["observation"])]

    ours = ready(SerialEnv(5, tutorial_env), *stack(), keys=keys)
    stock = TransformedEnv(SerialEnv(5, tutorial_env), Compose(*stack(), DoubleToFloat()))
    wide = torch.rand(40, 5, 3) * 2 - 1
    expected = scripted_rollout(stock, wide[..., 1:2])
    resets = expected["next", "done"].sum(0)
    assert ((resets > 0) & (resets < 5)).any()
    for _ in range(2):
        assert_same(scripted_rollout(ours, wide.to(DEVICE)[..., 1:2]), expected)


def test_print_shows_the_stack():
    assert "ObservationNorm(keys=['observation'], standard_normal=True),\n            StepCounter" in str(
        ready(TUTORIAL, StepCounter(), normalize=True)
    )


def test_normalize_takes_the_float_vectors_and_comes_before_narrowing():
    env = ready(Wide(), RewardSum(), envs.InitTracker(), normalize=True, stats_frames=70)
    assert [norm.in_keys for norm in list(env.transform)[:2]] == [["observation"], [NEAR]]
    assert names(env)[2:] == ["RewardSum", "InitTracker", "SafeDeviceCast"]
    assert env.base_env.steps == 70
    assert env.rollout(70, break_when_any_done=False)["observation"][:, 0].std().item() == pytest.approx(1)


def test_a_normaliser_follows_the_transform_that_makes_its_key():
    env = ready(Wide(), StepCounter(), CatTensors(["observation", NEAR], "observation"), RewardSum(), normalize=True)
    assert names(env) == ["StepCounter", "CatTensors", "ObservationNorm", "RewardSum", "SafeDeviceCast"]
    assert env.transform[2].loc.shape == (5,)


def test_a_list_names_the_keys_and_given_values_are_kept():
    given = envs.ObservationNorm(loc=1.0, scale=2.0, in_keys=["observation"])
    env = ready(Wide(), given, normalize=[NEAR, "observation"])
    assert [t.in_keys for t in env.transform] == [[NEAR], ["observation"], []]
    assert isinstance(given, ObservationNorm) and (given.loc.item(), given.scale.item()) == (1, 2)


def test_torchs_seed_decides_the_statistics_of_an_env_made_from_an_id():
    states = []
    for _ in range(2):
        torch.manual_seed(3)
        states.append(ready(TUTORIAL, normalize=True).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_objects_that_the_user_holds_act_on_the_new_env_and_the_old_env_works():
    norm, running = envs.ObservationNorm(in_keys=["observation"]), VecNormV2(in_keys=[NEAR])
    old = TransformedEnv(Wide(), Compose(running, norm, StepCounter()))
    norm.init_stats(10)
    env = ready(old)
    assert list(env.transform)[:2] == [running, norm]
    norm.init_stats(20)
    check_env_specs(env), check_env_specs(old)
    assert old.transform[1] is not norm and old.transform[1].loc.equal(norm.loc)


def test_running_a_cell_again_replaces_its_transforms_and_keeps_the_statistics():
    first = ready(Wide(), StepCounter(3), RewardSum(), RewardScaling(0, 2), normalize=True)
    second = ready(first, StepCounter(4), RewardSum(), RewardScaling(0, 2), normalize=True)
    assert names(second) == names(first)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert (len(first.rollout(9)), len(second.rollout(9))) == (3, 4)
    del second
    gc.collect()
    check_env_specs(first)


def test_the_same_objects_can_serve_two_envs_without_sharing_frames():
    frames = CatFrames(2, dim=-1, in_keys=[NEAR])
    train, evaluation = ready(Wide(), frames), ready(Wide(), frames)
    data = train.rand_step(train.reset())["next"]
    evaluation.rollout(4)
    assert train.rand_step(data.exclude("reward"))["next", *NEAR].tolist() == pytest.approx([1.1, 1.1, 2.1, 2.1])


def test_an_earlier_envs_device_and_keys_are_the_defaults():
    again = mps_transforms.mps_ready(ready(Wide(), device="cpu", keys="observation"))
    assert repr(again.transform[-1]) == "KeyedDeviceCast(device=cpu, keys=['observation'])"


def test_a_numpy_simulator_goes_home_and_a_torch_one_stays():
    env = ready(GymEnv("CartPole-v1", device=DEVICE))
    assert env.base_env.device == CPU
    check_env_specs(env)
    native = ready(PendulumEnv(device=DEVICE), StepCounter())
    assert native.base_env.device == DEVICE
    check_env_specs(native)


@pytest.mark.only_on("mps", "cuda")
def test_a_default_device_is_refused_by_name():
    with torch.device(DEVICE), pytest.raises(RuntimeError, match="set_default_device"):
        ready(TUTORIAL)


@pytest.mark.parametrize(
    ("arguments", "kwargs", "error", "message"),
    [
        (["CartPol-v1"], {}, ValueError, "CartPol-v1.*Did you mean.*CartPole"),
        (["CartPole-v9"], {}, ValueError, "CartPole-v9"),
        ([42], {}, TypeError, "got int"),
        ([Wide, StepCounter], {}, TypeError, r"Write StepCounter\(\)"),
        ([Wide, "mps"], {}, TypeError, "device='mps'"),
        ([Wide], {"device": "msp"}, ValueError, "Unknown device 'msp'"),
        ([Wide], {"stats_frames": 1}, ValueError, "stats_frames=1"),
        ([Wide], {"keys": ["obs"]}, ValueError, "'obs'.*'observation'"),
        ([Wide], {"normalize": ["obs"]}, ValueError, "'obs'.*'observation'"),
        ([Wide, ObservationNorm(0.0, 1.0, in_keys=["obs"])], {}, ValueError, "'obs'.*'observation'"),
        ([Wide, ObservationNorm(torch.zeros(9), 1.0, in_keys=["observation"])], {}, ValueError, r"shape \(9,\)"),
        (["FrozenLake-v1"], {"normalize": True}, ValueError, "no floating-point vector"),
        ([PendulumEnv], {"normalize": ["th"]}, ValueError, "state that the env reads back"),
    ],
)
def test_bad_input_names_the_cause(arguments, kwargs, error, message):
    with pytest.raises(error, match=message):
        ready(*arguments, **kwargs)


def test_a_failed_call_leaves_the_given_env_as_it_was():
    counter = StepCounter()
    env = ready(Wide(nan_at=8), counter)
    with pytest.raises(ValueError, match="NaN"):
        ready(env, normalize=True)
    assert list(env.transform)[:-1] == [counter] and counter.container is env
    check_env_specs(env)


def adding(name):
    return lambda data: data.set(name, torch.ones(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (lambda data: data.set("a", torch.ones(1)), lambda data: data.set("b", torch.ones(1))),
        lambda: (adding("a"), adding("b")),
        lambda: [functools.partial(lambda name, data: adding(name)(data), name) for name in "ab"],
    ],
    ids=["lambdas", "closures", "partials"],
)
def test_another_function_is_another_transform_and_the_same_one_again_is_not(make):
    env = ready(Wide())
    for function in (*make(), *make()):
        env = ready(env, function)
    assert len(env.transform) == 3 and {"a", "b"} <= set(env.reset().keys())


def test_a_function_can_refer_to_the_env_that_it_is_given_to():
    env = ready(Wide(), lambda data: data.set("steps", torch.tensor([env.base_env.steps])))
    assert env.rollout(2)["next", "steps"].flatten().tolist() == [1, 2]
