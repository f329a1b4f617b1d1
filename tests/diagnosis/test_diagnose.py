"""Each fault is found and named, and the suggested repair removes it. A correct setup gives no finding."""

import platform
import sys

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE, NAME
from diagnosis_kit import TUTORIAL, Apply, Noise, actor, found, mend, run_repair, stock
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import data, envs, modules
from torchrl.data import Bounded, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import DeviceCastTransform, DoubleToFloat, GymEnv, SerialEnv, StepCounter, TransformedEnv

from mps_transforms import ObservationNorm, SafeDeviceCast, diagnose, mps_ready

mps_only = pytest.mark.only_on("mps")
accelerator_only = pytest.mark.only_on("mps", "cuda")
KEYS = ["observation"]


def ready(env, *transforms, **kwargs):
    return mps_ready(env, *transforms, device=DEVICE, stats_frames=200, **kwargs)


def norm(mean=0.0, std=1.0, dtype=torch.float32, standard_normal=True):
    loc, scale = (torch.full((3,), value, dtype=dtype) for value in (mean, std))
    return envs.ObservationNorm(loc, scale, in_keys=KEYS, standard_normal=standard_normal)


def tutorial_actor(env):
    network = nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(2), NormalParamExtractor()).to(DEVICE)
    spec = env.action_spec_unbatched
    return modules.ProbabilisticActor(
        TensorDictModule(network, KEYS, ["loc", "scale"]),
        spec=env.action_spec,
        in_keys=["loc", "scale"],
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        return_log_prob=True,
    )


def recurrent_actor():
    lstm = modules.LSTMModule(3, 3, in_key="observation", out_key="memory")
    return TensorDictSequential(lstm, actor(key="memory")).to(DEVICE)


class TestCorrectSetups:
    @pytest.mark.parametrize("options", [{}, {"normalize": True}, {"normalize": True, "keys": KEYS}], ids=str)
    @pytest.mark.parametrize("batched", [False, True])
    def test_the_tutorial(self, options, batched):
        env = ready(SerialEnv(2, lambda: GymEnv(TUTORIAL)) if batched else TUTORIAL, StepCounter(), **options)
        assert found(env, tutorial_actor(env)) == []

    def test_the_tutorials_own_transforms_after_mps_ready(self):
        transforms = envs.ObservationNorm(in_keys=KEYS), DoubleToFloat(), StepCounter()
        assert found(ready(stock(GymEnv(TUTORIAL), *transforms))) == []

    def test_dqn(self):
        env = ready("CartPole-v1", envs.RewardSum())
        values = modules.QValueActor(nn.Linear(4, 2), spec=env.action_spec)
        assert found(env, TensorDictSequential(values, modules.EGreedyModule(env.action_spec)).to(DEVICE)) == []

    def test_lstm(self):
        policy = recurrent_actor()
        assert found(ready(Noise(), envs.InitTracker(), policy[0].make_tensordict_primer()), policy) == []

    def test_pixels(self):
        pixels = GymEnv("CartPole-v1", from_pixels=True)
        env = ready(pixels, envs.ToTensorImage(), envs.GrayScale(), keys=["pixels"])
        network = nn.Sequential(nn.Conv2d(1, 2, 8, 50), nn.Flatten(0), nn.LazyLinear(2))
        assert found(env, modules.QValueActor(network, in_keys=["pixels"], spec=env.action_spec).to(DEVICE)) == []

    def test_our_transforms_in_a_stock_env(self):
        after = ObservationNorm(in_keys=KEYS)
        env = stock(Noise(torch.float64, mean=5), SafeDeviceCast(DEVICE), after)
        after.init_stats(100)
        assert found(env, actor().to(DEVICE)) == []

    @pytest.mark.parametrize("make", [lambda: "CartPole-v1", lambda: gymnasium.make("CartPole-v1"), lambda: Noise])
    def test_whatever_mps_ready_takes(self, make):
        assert found(make()) == []

    def test_a_plain_module_and_a_function_as_policy(self):
        network = nn.Linear(3, 1).to(DEVICE)
        assert found(ready(Noise()), network) == []
        assert found(ready(Noise()), lambda td: td.set("action", network(td["observation"]))) == []

    def test_scaling_that_is_meant(self):
        assert found(stock(Noise(mean=128, std=40), norm(0, 1 / 255, standard_normal=False))) == []

    def test_narrowing_another_key_before_normalising(self):
        env = stock(Noise(torch.float64), DoubleToFloat(["reward"]), norm(dtype=torch.float64), SafeDeviceCast(DEVICE))
        assert found(env) == []

    def test_a_constant_with_a_large_offset(self):
        assert found(ready(Noise(torch.float64, mean=1e9, std=0))) == []

    @mps_only
    def test_a_setup_that_is_wholly_on_the_cpu(self):
        assert diagnose(Noise(), actor()).ok


class TestFloat64:
    def test_in_a_spec(self):
        mend("float64", "'observation'", TUTORIAL)

    def test_in_a_nested_spec(self):
        mend("float64", "('arm', 'angle')", Noise(torch.float64, key=("arm", "angle")))

    def test_in_data_that_no_spec_declares(self):
        mend("float64", "'energy'", stock(Noise(extra={"energy": torch.ones(1).double()}), DoubleToFloat()))

    @mps_only
    def test_in_the_simulator_behind_double_to_float(self):
        env = stock(Noise(torch.float64), DoubleToFloat())
        assert diagnose(env, device="cpu").ok
        mend("float64", "'observation'", env)

    @mps_only
    def test_in_a_transform(self):
        env = stock(Noise(torch.float64), norm(dtype=torch.float64), DoubleToFloat())
        mend("float64", "env.transform[0].loc, env.transform[0].scale", env)

    @mps_only
    def test_in_running_statistics(self):
        env = stock(Noise(torch.float64), envs.VecNormV2(KEYS), DoubleToFloat())
        kind, where = found(env)[0]
        assert "env.transform[0]._loc" in where
        mend(kind, where, env)

    def test_in_the_policys_weights(self):
        policy = actor().double()
        finding = diagnose(Noise(), policy, device="cpu").findings[0]
        assert (finding.kind, finding.where) == ("float64", "policy.module.layer.weight, policy.module.layer.bias")
        assert isinstance(finding.error, RuntimeError)
        run_repair(finding, policy=policy)
        assert diagnose(Noise(), policy, device="cpu").ok

    def test_in_a_policys_attribute(self):
        policy = actor(Apply(lambda self, x: x * self.gain.to(x), gain=torch.from_numpy(np.ones(1)))).to(DEVICE)
        report = diagnose(ready(Noise()), policy, device=NAME)
        assert (report.findings[0].kind, report.findings[0].where) == ("float64", "policy.module.gain")
        for finding in report.findings:
            run_repair(finding, policy=policy)
        assert found(ready(Noise()), policy) == []

    def test_made_while_the_policy_runs(self):
        policy = actor(Apply(lambda self, x: x.double().float())).to(DEVICE)
        (finding,) = diagnose(ready(Noise()), policy, device=NAME).findings
        assert (finding.kind, finding.where) == ("float64", "policy")
        policy.module.function = lambda self, x: run_repair(finding, x=x)["x"]
        assert found(ready(Noise()), policy) == []


class TestNormalisers:
    @mps_only
    def test_a_cast_before_narrowing(self):
        env = stock(Noise(torch.float64), DeviceCastTransform("mps"), DoubleToFloat())
        mend("order", "env.transform[0]", env)

    @accelerator_only
    def test_statistics_behind_the_cast(self):
        mend("order", "env.transform[1]", stock(Noise(), DeviceCastTransform(DEVICE), norm()))

    def test_narrowing_before_normalising(self):
        mend("order", "env.transform[1]", stock(Noise(torch.float64), DoubleToFloat(), norm()))

    @pytest.mark.parametrize("cls", [envs.ObservationNorm, ObservationNorm])
    def test_uncalibrated(self, cls):
        env = stock(GymEnv("Pendulum-v1"), StepCounter(), cls(in_keys=KEYS))
        assert found(env) == [("uncalibrated", "env.transform[1]")]
        mend("uncalibrated", "env.transform[1]", env)

    def test_doubled(self):
        mend("doubled", "env.transform[2]", stock(Noise(), norm(), StepCounter(), norm()))

    def test_doubled_in_a_ready_env(self):
        mend("doubled", "env.transform[1]", ready(Noise(), norm(), envs.VecNormV2(KEYS)))

    def test_doubled_around_a_batch(self):
        mend("doubled", "env.transform", TransformedEnv(SerialEnv(2, lambda: stock(Noise(), norm())), norm()))

    def test_a_mean_and_a_deviation_without_the_flag(self):
        env = ready(Noise(mean=5, std=2), norm(5, 2, standard_normal=False))
        _, scope = mend("standard-normal", "env.transform[0]", env)
        assert scope["env"].rollout(50)["observation"].mean().abs() < 0.5

    def test_a_mean_and_a_deviation_of_a_real_env(self):
        env = GymEnv("Pendulum-v1")
        env.set_seed(0)
        seen = env.rollout(600, break_when_any_done=False)["observation"]
        env = stock(env, envs.ObservationNorm(seen.mean(0), seen.std(0), in_keys=KEYS))
        mend("standard-normal", "env.transform[0]", env)

    def test_inside_the_members_of_a_batch(self):
        env = SerialEnv(2, lambda: stock(Noise(mean=5, std=2), norm(5, 2, standard_normal=False)))
        (finding,) = diagnose(env, device=NAME).findings
        assert (finding.kind, finding.where) == ("standard-normal", "member.transform[0]")
        make = env.create_env_fn[0]
        assert found(SerialEnv(2, lambda: run_repair(finding, member=make())["member"])) == []

    @pytest.mark.parametrize("wrap", [ready, lambda env: env, lambda env: stock(env, SafeDeviceCast(DEVICE))])
    def test_features_that_float32_flattens(self, wrap):
        _, scope = mend("flattened", "'observation'", wrap(Noise(torch.float64, mean=1e9)))
        assert 0.5 < scope["env"].rollout(50)["observation"].std() < 2

    def test_features_that_are_flat_before_their_normaliser(self):
        env = stock(Noise(torch.float64, mean=1e9), SafeDeviceCast(DEVICE), ObservationNorm(in_keys=KEYS))
        env.transform[1].init_stats(20)
        _, scope = mend("flattened", "'observation'", env)
        assert scope["env"].rollout(50)["observation"].mean().abs() < 0.5


class TestSpecs:
    @pytest.mark.parametrize(
        ("leaves", "key", "cause"),
        [
            ({"observation": Unbounded(4)}, "observation", "shape (4,)"),
            ({"observation": Unbounded(3, dtype=torch.int64)}, "observation", "torch.int64"),
            ({"observation": Bounded(-0.1, 0.1, (3,))}, "observation", "bounds"),
            ({"observation": Unbounded(3), "ghost": Unbounded(1)}, "ghost", "lacks"),
        ],
    )
    def test_a_spec_that_the_data_contradicts(self, leaves, key, cause):
        finding = diagnose(Noise(spec=Composite(leaves).clone()), device=NAME).findings[0]
        assert (finding.kind, finding.where) == ("spec", repr(key)) and cause in finding.cause
        assert found(Noise(spec=run_repair(finding, spec=Composite(leaves))["spec"])) == []

    def test_bounds_from_before_new_statistics(self):
        env = stock(GymEnv("Pendulum-v1"), norm(0, 100))
        assert env.observation_spec["observation"].space.high.max() < 0.1
        env.transform[0].load_state_dict(norm().state_dict())
        finding, _ = mend("spec", "'observation'", env)
        assert finding.repair == "env.empty_cache()"


class TestSimulator:
    @mps_only
    def test_numpy_on_the_device(self):
        mend("simulator", "GymEnv.device", GymEnv("Pendulum-v1", device="mps"))

    @mps_only
    def test_members_on_the_device(self):
        mend("simulator", "SerialEnv.device", SerialEnv(2, Noise, device="mps"))

    @mps_only
    def test_workers_on_the_device_are_not_started(self):
        env = envs.ParallelEnv(2, lambda: GymEnv("Pendulum-v1", device="mps"))
        assert found(env) == [("simulator", "ParallelEnv.device")]
        assert env.is_closed

    @mps_only
    def test_a_float64_simulator_that_cannot_be_built_on_the_device(self):
        finding, _ = mend("env-error", "env", lambda: GymEnv(TUTORIAL, device="mps"))
        assert isinstance(finding.error, TypeError)

    @accelerator_only
    def test_a_transform_that_fails_behind_a_stock_cast(self):
        class Shift(envs.Transform):
            def _apply_transform(self, observation):
                return observation + torch.ones(3)

        finding, _ = mend("env-error", "Shift", stock(Noise(), DeviceCastTransform(DEVICE), Shift(KEYS, KEYS)))
        assert "two devices" in str(finding.error)

    @accelerator_only
    def test_a_default_device(self):
        torch.set_default_device(DEVICE)
        try:
            mend("simulator", "torch.set_default_device", Noise)
        finally:
            torch.set_default_device(None)


class TestPolicy:
    @accelerator_only
    def test_weights_on_the_cpu(self):
        mend("device", "policy.module.layer.weight, policy.module.layer.bias", ready(Noise()), actor())

    @accelerator_only
    def test_a_global_module_that_stays_behind(self):
        scope = {"__name__": "train", "nn": nn, "encoder": nn.Linear(3, 1)}
        exec("class Head(nn.Module):\n    def forward(self, x):\n        return encoder(x)", scope)
        policy = actor(scope["Head"]()).to(DEVICE)
        [finding] = diagnose(ready(Noise()), policy).findings
        assert (finding.kind, finding.where) == ("device", "encoder.weight, encoder.bias")
        exec(finding.repair, scope)
        assert found(ready(Noise()), policy) == []

    @accelerator_only
    def test_an_attribute_that_stays_behind(self):
        policy = actor(nn.Sequential(Apply(lambda self, x: x + self.offset, offset=torch.ones(1)))).to(DEVICE)
        finding, _ = mend("device", "policy.module[0].offset", ready(Noise()), policy)
        assert "two devices" in str(finding.error)

    @accelerator_only
    def test_an_attribute_that_is_never_read_is_no_fault(self):
        assert found(ready(Noise()), actor(Apply(history=torch.ones(5))).to(DEVICE)) == []

    @accelerator_only
    def test_distribution_bounds_that_stay_behind(self):
        policy = tutorial_actor(Noise())
        report = diagnose(ready(Noise()), policy, device=NAME)
        assert [finding.kind for finding in report.findings] == ["device"]
        mend("device", report.findings[0].where, ready(Noise()), policy)

    @accelerator_only
    @pytest.mark.parametrize("wrap", [lambda env: env, lambda env: ready(env, StepCounter(), keys=["step_count"])])
    def test_inputs_that_stay_on_the_cpu(self, wrap):
        mend("device", "'observation'", wrap(Noise()), actor().to(DEVICE))

    def test_an_input_that_the_env_lacks(self):
        finding, _ = mend("missing-input", "'obs'", ready(Noise(), StepCounter()), actor(key="obs").to(DEVICE))
        assert "'observation'" in finding.cause

    def test_recurrent_state_that_the_env_lacks(self):
        mend("missing-input", "'recurrent_state_h', 'recurrent_state_c', 'is_init'", ready(Noise()), recurrent_actor())

    def test_an_error_of_its_own(self):
        (finding,) = diagnose(ready(Noise()), actor(nn.Linear(4, 1)).to(DEVICE), device=NAME).findings
        assert finding.kind == "policy-error" and isinstance(finding.error, RuntimeError)

    @mps_only
    def test_an_operator_without_a_kernel(self):
        policy = actor(Apply(lambda self, x: torch.special.ndtri(x))).to(DEVICE)
        (finding,) = diagnose(ready(Noise()), policy).findings
        assert (finding.kind, finding.where) == ("no-kernel", "aten::special_ndtri")
        assert isinstance(finding.error, NotImplementedError)
        policy.module.function = lambda self, x: run_repair(finding, x=x, operator=torch.special.ndtri)["y"]
        assert found(ready(Noise()), policy) == []


class TestReplayBuffer:
    def filled(self, *transforms, dtype=torch.float32, **kwargs):
        buffer = ReplayBuffer(storage=LazyTensorStorage(10), batch_size=2, **kwargs)
        buffer.extend(TensorDict(observation=torch.ones(4, 3, dtype=dtype), batch_size=4))
        for transform in transforms:
            buffer.append_transform(transform)
        return buffer

    @pytest.mark.parametrize("storage", [LazyTensorStorage, data.LazyMemmapStorage, data.ListStorage])
    def test_host_storage_with_a_cast_is_correct(self, storage):
        buffer = data.TensorDictReplayBuffer(storage=storage(10), transform=SafeDeviceCast(DEVICE), batch_size=2)
        assert found(ready(Noise()), replay_buffer=buffer) == []
        buffer.extend(Noise(torch.float64).rollout(4))
        assert found(ready(Noise()), replay_buffer=buffer) == []

    def test_float64_samples(self):
        mend("float64", "'observation'", Noise(), replay_buffer=self.filled(dtype=torch.float64))

    @mps_only
    def test_a_stock_cast_of_float64(self):
        buffer = self.filled(DeviceCastTransform("mps"), dtype=torch.float64)
        finding, _ = mend("buffer", "replay_buffer.transform", Noise(), replay_buffer=buffer)
        assert isinstance(finding.error, TypeError)

    @mps_only
    def test_prefetching_onto_the_device(self):
        buffer = self.filled(SafeDeviceCast("mps"), prefetch=2)
        _, scope = mend("buffer", "replay_buffer (prefetch)", Noise(), replay_buffer=buffer)
        assert scope["replay_buffer"].sample()["observation"].is_mps

    @mps_only
    def test_a_storage_too_large_for_the_device(self):
        buffer = ReplayBuffer(storage=LazyTensorStorage(2**30, device="mps"), batch_size=2)
        mend("buffer", "'observation'", ready(Noise()), replay_buffer=buffer)

    @mps_only
    def test_host_storage_for_data_on_the_device(self):
        buffer = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=2)
        _, scope = mend("buffer", "replay_buffer.storage", ready(Noise()), actor().to(DEVICE), buffer)
        buffer.extend(scope["env"].rollout(2))
        assert buffer.sample()["observation"].is_mps


class TestWithoutMPS:
    @pytest.fixture(autouse=True)
    def no_mps(self, monkeypatch):
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.delenv("PYTORCH_ENABLE_MPS_FALLBACK", raising=False)

    @pytest.mark.parametrize(
        ("processor", "built", "reason"),
        [("x86_64", True, "Intel"), ("arm64", False, "built without MPS"), ("arm64", True, "macOS 14")],
    )
    def test_the_reason_is_given(self, monkeypatch, processor, built, reason):
        env = Noise()
        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.setattr(platform, "machine", lambda: processor)
        monkeypatch.setattr(torch.backends.mps, "is_built", lambda: built)
        (finding,) = diagnose(env).findings
        assert finding.kind == "unavailable" and reason in finding.cause
        assert eval(finding.repair, {"diagnose": diagnose, "env": env, "policy": None}).ok

    def test_operators_are_looked_up_in_pytorchs_table(self, monkeypatch):
        policy = actor(Apply(lambda self, x: torch.special.ndtri(x)))
        assert [finding.where for finding in diagnose(Noise(), policy).findings] == ["mps", "aten::special_ndtri"]
        assert diagnose(Noise(), policy, device="cpu").ok
        monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
        assert [finding.where for finding in diagnose(Noise(), policy).findings] == ["mps"]

    def test_the_backward_pass_is_looked_up_too(self):
        policy = actor(Apply(lambda self, x: torch.pdist(x.expand(2, 1))))
        assert "aten::_pdist_backward" in [finding.where for finding in diagnose(Noise(), policy).findings]

    def test_kernels_that_only_the_cpu_picks_are_no_fault(self):
        layers = nn.Sequential(nn.Unflatten(0, (1, 1, 3)), nn.Conv1d(1, 1, 1), nn.TransformerEncoderLayer(3, 1, 4, 0))
        lstm = nn.LSTM(3, 1)
        report = diagnose(Noise(), lambda td: td.set("action", lstm(layers(td["observation"]))[0].flatten()))
        assert [finding.kind for finding in report.findings] == ["unavailable"]


class TestBadInput:
    @pytest.mark.parametrize("stage", ["reset", "step"])
    def test_an_env_that_fails(self, stage):
        (finding,) = diagnose(Noise(fails=stage), device=NAME).findings
        assert finding.kind == "env-error" and f"fails to {stage}" in finding.cause
        with pytest.raises(ZeroDivisionError, match=f"no {stage} today"):
            run_repair(finding)

    @pytest.mark.parametrize(("env", "error"), [("Nope-v0", ValueError), (42, TypeError), (lambda: {}[0], KeyError)])
    def test_an_env_that_cannot_be_built(self, env, error):
        (finding,) = diagnose(env, actor().to(DEVICE), device=NAME).findings
        assert "fails to build" in finding.cause and isinstance(finding.error, error)

    def test_wrong_arguments_are_refused_by_name(self):
        with pytest.raises(ValueError, match="Unknown device 'gpu'"):
            diagnose(Noise(), device="gpu")
        with pytest.raises(TypeError, match="device="):
            diagnose(Noise(), "mps")
        with pytest.raises(TypeError, match="ReplayBuffer"):
            diagnose(Noise(), replay_buffer=[])


class TestReport:
    def test_text_holds_the_key_the_cause_and_the_repair(self):
        report = diagnose(Noise(torch.float64), device=NAME)
        assert not report.ok and str(report) == repr(report)
        assert str(report).partition(f"\n\n{report.path}")[0].splitlines() == [
            "1 finding",
            "",
            "1. [float64] 'observation'",
            "   The env's spec is float64, which MPS lacks.",
            "   Repair:",
            f"       env = mps_ready(env, device={NAME!r})",
        ]
        assert str(diagnose(Noise(), device=NAME)).startswith("No findings.\n\nmake_collector takes the lean path")

    def test_html_escapes_keys_causes_repairs_and_errors(self):
        def build():
            raise ValueError("<img>")

        reports = diagnose(Noise(key="<img>"), actor(key="<img> 2"), device="cpu"), diagnose(build, device="cpu")
        for report in reports:
            assert "<img>" not in report._repr_html_() and "&lt;img&gt;" in report._repr_html_()
