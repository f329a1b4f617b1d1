import io

import pytest
import torch
from device import CPU, DEVICE
from kit import Wide, on_cpu
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Bounded
from torchrl.envs import CatFrames, Compose, GymEnv, SerialEnv, TimeMaxPool, TransformedEnv, check_env_specs

from mps_transforms import ObservationNorm, SafeDeviceCast

NEAR = ("sensors", "near")


def in_env(base=None, *before, key="observation", **kwargs):
    norm = ObservationNorm(in_keys=[key], **kwargs)
    return TransformedEnv(Wide() if base is None else base, Compose(*before, norm)), norm


@pytest.mark.parametrize("standard_normal", [True, False])
def test_statistics_and_outputs_equal_the_stock_ones(standard_normal):
    results = []
    for kind in (ObservationNorm, envs.ObservationNorm):
        env = TransformedEnv(GymEnv("HalfCheetah-v5"), kind(in_keys=["observation"], standard_normal=standard_normal))
        env.set_seed(0), torch.manual_seed(0)
        env.transform.init_stats(num_iter=100, reduce_dim=0, cat_dim=0)
        results.append((env.transform.loc, env.transform.scale, env.rollout(5)["observation"]))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("standard_normal", [True, False])
def test_given_values_mean_what_they_mean_in_torchrl_bit_for_bit(standard_normal):
    arguments = {"loc": torch.randn(3), "scale": torch.rand(3) + 0.1, "standard_normal": standard_normal}
    arguments |= {"in_keys": ["x"], "in_keys_inv": ["x"]}
    ours, stock, data = ObservationNorm(**arguments), envs.ObservationNorm(**arguments), torch.randn(50, 3).double()
    assert ours(TensorDict(x=data))["x"].equal(stock(TensorDict(x=data))["x"])
    assert ours.inv(TensorDict(x=data))["x"].equal(stock.inv(TensorDict(x=data))["x"])


@pytest.mark.parametrize("standard_normal", [True, False])
def test_a_constant_feature_keeps_a_gain_of_one_and_an_offset_survives(standard_normal):
    env, norm = in_env(standard_normal=standard_normal)
    norm.init_stats(70)
    data = env.rollout(70, break_when_any_done=False)["observation"]
    assert norm.scale[1] == 1 and data[:, 1].eq(0).all()
    assert data[:, 0].std().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({}, (3,)),
        ({"reduce_dim": 0, "cat_dim": 0}, (3,)),
        ({"reduce_dim": (0, 1), "cat_dim": 1}, (3,)),
        ({"reduce_dim": 1, "cat_dim": 1}, (2, 3)),
        ({"reduce_dim": (0, 1, -1), "cat_dim": 1}, ()),
        ({"reduce_dim": (0, 1, 2), "cat_dim": 1, "keep_dims": (2,)}, (1,)),
    ],
)
def test_a_batched_env_pools_over_time_and_members_by_default(arguments, shape):
    env, norm = in_env(SerialEnv(2, Wide))
    norm.init_stats(20, **arguments)
    assert norm.loc.shape == norm.scale.shape == shape
    check_env_specs(env)


def test_after_a_cast_the_statistics_are_on_the_device_and_can_be_taken_again():
    env, norm = in_env(None, SafeDeviceCast(DEVICE), key=NEAR, standard_normal=True)
    norm.init_stats(2)
    assert on_cpu(env.reset())[NEAR].tolist() == pytest.approx([-(0.5**0.5)] * 2, abs=1e-5)
    norm.init_stats(5)
    assert (norm.loc.device, norm.loc.dtype, norm.loc[0].item()) == (DEVICE, torch.float32, pytest.approx(2.1))
    check_env_specs(env)


def test_an_earlier_uncalibrated_normaliser_goes_first():
    first = ObservationNorm(in_keys=[NEAR])
    env, second = in_env(None, first)
    second.init_stats(10)
    assert first.initialized
    check_env_specs(env)


def test_specs_can_be_read_before_calibration_and_follow_the_statistics():
    env, norm = in_env(key=NEAR, standard_normal=True)
    assert env.observation_spec[NEAR].shape == (2,)
    with pytest.raises(RuntimeError, match="init_stats"):
        env.reset()
    norm.init_stats(5)
    assert env.observation_spec[NEAR].space.low.equal(-norm.loc / norm.scale)
    norm.load_state_dict(norm.state_dict() | {"loc": torch.ones(2), "scale": -torch.ones(2)})
    assert [end.tolist() for end in env.observation_spec[NEAR].space] == [[-9, -9], [1, 1]]


def test_data_on_another_device_leaves_the_statistics_whole():
    _, norm = in_env(standard_normal=True)
    norm.init_stats(10)
    loc = norm.loc.clone()
    assert norm(TensorDict(observation=torch.ones(3, device=DEVICE)))["observation"].device == DEVICE
    assert norm.loc.equal(loc) and loc.dtype == torch.float64
    assert norm.to(DEVICE).loc.device == DEVICE


@pytest.mark.parametrize("kind", [ObservationNorm, envs.ObservationNorm])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_saved_state_loads_into_an_uncalibrated_instance(kind, on_device):
    source = TransformedEnv(Wide(), kind(in_keys=[NEAR], standard_normal=True))
    source.transform.init_stats(10)
    torch.save(source.transform.state_dict(), file := io.BytesIO())
    env, norm = in_env(None, *[SafeDeviceCast(DEVICE)] * on_device, key=NEAR)
    norm.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (norm.loc.device, norm.loc.dtype) == ((DEVICE, torch.float32) if on_device else (CPU, torch.float64))
    torch.testing.assert_close(on_cpu(env.reset())[NEAR], source.reset()[NEAR].float())


def test_an_uncalibrated_state_loads_into_an_uncalibrated_instance_only():
    state = ObservationNorm(in_keys=["x"]).state_dict()
    assert not ObservationNorm(in_keys=["x"]).load_state_dict(state).missing_keys
    with pytest.raises(RuntimeError, match="Missing key"):
        ObservationNorm(0.0, 1.0, in_keys=["x"]).load_state_dict(state)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("loc", "message"), [(torch.ones(7), r"shape \(7,\)"), (torch.ones(3) / 0, "NaN or infinity")])
def test_a_bad_state_is_refused_and_changes_nothing(calibrated, loc, message):
    _, norm = in_env()
    if calibrated:
        norm.init_stats(10)
    before = norm.state_dict()
    with pytest.raises(ValueError, match=message):
        norm.load_state_dict({"loc": loc, "scale": torch.ones_like(loc), "standard_normal": torch.tensor(True)})
    torch.testing.assert_close(norm.state_dict(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_iter": 30}, r"'observation' is NaN or infinite at index \[0\]"),
        ({"num_iter": 1}, "at least 2"),
        ({"num_iter": 5, "key": "obs"}, r"'obs'.*'observation'"),
        ({"num_iter": 5, "reduce_dim": 4}, "out of range"),
        ({"num_iter": 5, "reduce_dim": 0, "cat_dim": 1}, "cat_dim"),
    ],
)
def test_a_failed_calibration_names_the_cause_and_changes_nothing(arguments, message):
    _, norm = in_env(Wide(nan_at=20))
    norm.init_stats(10)
    before = norm.state_dict()
    with pytest.raises(ValueError, match=message):
        norm.init_stats(**arguments)
    torch.testing.assert_close(norm.state_dict(), before)


def test_members_with_unlike_bounds_keep_float64_statistics_and_their_own_bounds():
    def member(limit):
        env = Wide()
        env.observation_spec = env.observation_spec.clone().set(NEAR, Bounded(0, 10 + limit, (2,), dtype=torch.float64))
        env.action_spec = Bounded(*torch.tensor([[-limit], [limit]], dtype=torch.float64), dtype=torch.float64)
        return env

    norm, base = ObservationNorm(in_keys=[NEAR]), SerialEnv(2, [lambda: member(0.1), lambda: member(0.3)])
    env = TransformedEnv(base, Compose(norm, SafeDeviceCast(DEVICE)))
    norm.init_stats(10)
    check_env_specs(env)
    env.step(env.reset().set("action", torch.tensor([[0.1], [0.3]], device=DEVICE)))
    assert norm.loc.dtype == torch.float64 and [actions[-1].item() for actions in base.actions] == [0.1, 0.3]


@pytest.mark.parametrize(
    "make", [lambda: CatFrames(2, -1, ["observation"]), lambda: TimeMaxPool(T=2)], ids=["cat", "max"]
)
def test_calibration_leaves_an_earlier_transforms_frames_in_float64(make):
    norm = ObservationNorm(in_keys=["observation"], standard_normal=True)
    env = TransformedEnv(Wide(), Compose(make(), norm))
    norm.init_stats(50)
    offset = env.rollout(20, break_when_any_done=False)["observation"][:, 0]  # 1e9, plus 0 to 6.
    assert offset.std() > 0.3 and offset.abs().max() < 5
