"""Every stock transform gives the CPU's numbers, given to `mps_ready` or appended afterwards."""

import inspect

import pytest
import torch
from all_envs import box, custom, masked_taxi, pole, spaces
from device import DEVICE
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st
from kit import Wide, assert_on, assert_same, on_cpu
from sweep import assert_matches_stock, record, seeded, with_narrow_inputs
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import DoubleToFloat, GymEnv, SerialEnv, TransformedEnv
from torchrl.envs import transforms as T

from mps_transforms import diagnose, make_collector, mps_ready
from mps_transforms._transfer.layers import flatten

OBS, NEAR = ["observation"], ("sensors", "near")


def hopper():
    return GymEnv("Hopper-v5", max_episode_steps=5)


def cartpole():
    return GymEnv("CartPole-v1", max_episode_steps=5)


camera = custom(
    spaces.Dict(pixels=spaces.Box(0, 255, (8, 8, 3), "uint8"), success=spaces.MultiBinary(1)), spaces.Box(-1, 1, (2, 2))
)


def images(*rest):
    return [T.ToTensorImage(), *rest]


def with_fixed_weights(make, *args, **kwargs):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return make(*args, **kwargs).requires_grad_(False)


def network(size, outputs=None):
    return with_fixed_weights(nn.Linear, size, outputs or size)


def encoder(kind, model):
    """With random weights, which need no download."""
    return lambda: with_fixed_weights(kind, model, ["pixels"], size=8).eval()


class Letters:
    vocab_size = 128

    def encode(self, text, **options):
        return torch.tensor([list(text.encode())])


def tokenizer():
    from torchrl.data.vla import UniformActionTokenizer

    return T.ActionTokenizerTransform(UniformActionTokenizer(16, low=-1.0, high=1.0))


def closed_loop():
    from torchrl.modules import LowLevelController

    policy = TensorDictModule(nn.Identity(), ["command"], ["action"])
    controller = LowLevelController(policy, Composite(command=Bounded(-1, 1, (1,))))
    return T.ClosedLoopMultiAction.from_env(GymEnv("Pendulum-v1"), controller, steps=2).transform.clone()


def machine(actions, **sizes):
    return custom(
        spaces.Dict({name: spaces.Box(0.1, 1, (size,)) for name, size in sizes.items()}), spaces.Box(-1, 1, (actions,))
    )


def robot():
    env = machine(7, robot_qpos=6, gripper_qpos=2)()
    env.robot_home_qpos = torch.zeros(6)
    return env


MACRO = {"macro_steps": 2, "settle_steps": 0, "execute": True, "stack_rewards": False}
CASES = {
    "ClosedLoopMultiAction": (lambda: GymEnv("Pendulum-v1"), closed_loop),
    "MacroPrimitiveTransform": (machine(3, pose=3), lambda: T.MacroPrimitiveTransform(action_dim=3, **MACRO)),
    "SatelliteAttitudeTransform": (
        machine(4, bus_quat=4, bus_omega=3, gimbal_angles=8),
        lambda: T.SatelliteAttitudeTransform(num_cmgs=4, **MACRO),
    ),
    "URScriptPrimitiveTransform": (robot, lambda: T.URScriptPrimitiveTransform(**MACRO)),
    "ActionChunkTransform": (hopper, lambda: T.ActionChunkTransform(2)),
    "ActionDiscretizer": (hopper, lambda: T.ActionDiscretizer(5)),
    "ActionMask": (
        lambda: masked_taxi().base_env,
        lambda: [T.DTypeCastTransform(torch.int8, torch.bool), T.ActionMask()],
    ),
    "ActionScaling": (lambda: GymEnv("Pendulum-v1"), lambda: T.ActionScaling()),
    "ActionTokenizerTransform": (hopper, tokenizer),
    "BatchSizeTransform": (hopper, lambda: T.BatchSizeTransform(reshape_fn=lambda data: data.reshape(1))),
    "BinarizeReward": (hopper, T.BinarizeReward),
    "CatFrames": (hopper, lambda: T.CatFrames(3, -1, OBS)),
    "CatTensors": (Wide, lambda: T.CatTensors([*OBS, NEAR], "all")),
    "CenterCrop": (camera, lambda: images(T.CenterCrop(4))),
    "ClipTransform": (hopper, lambda: T.ClipTransform(OBS, low=-0.1, high=0.1)),
    "Compose": (hopper, lambda: T.Compose(T.StepCounter(), T.Compose(T.RewardSum()))),
    "ConditionalPolicySwitch": (
        lambda: GymEnv("Pendulum-v1"),
        lambda: [
            T.StepCounter(),
            T.ConditionalPolicySwitch(lambda td: td.set("action", torch.ones(1)), lambda td: td["step_count"] % 3 == 2),
        ],
    ),
    "ConditionalSkip": (cartpole, lambda: T.ConditionalSkip(lambda td: td["action"][0].bool())),
    "Crop": (camera, lambda: images(T.Crop(4))),
    "DTypeCastTransform": (camera, lambda: T.DTypeCastTransform(torch.uint8, torch.float16, in_keys=["pixels"])),
    "DeviceCastTransform": (cartpole, lambda: T.DeviceCastTransform("cpu", orig_device="cpu")),
    "DiscreteActionProjection": (cartpole, lambda: T.DiscreteActionProjection(2, 4)),
    "DoneTransform": (hopper, lambda: T.DoneTransform(["done"], ["over"])),
    "DoubleToFloat": (hopper, T.DoubleToFloat),
    "EndOfLifeTransform": (lambda: lives(), lambda: T.EndOfLifeTransform(eol_attribute="unwrapped.lives")),
    "ExcludeTransform": (Wide, lambda: T.ExcludeTransform(NEAR)),
    "ExpandAs": (hopper, lambda: T.ExpandAs("done", "observation", "wide_done")),
    "FiniteTensorDictCheck": (hopper, T.FiniteTensorDictCheck),
    "FlattenAction": (camera, lambda: T.FlattenAction(-2, -1)),
    "FlattenObservation": (camera, lambda: T.FlattenObservation(-3, -1, ["pixels"])),
    "FrameSkipTransform": (lambda: GymEnv("Reacher-v5"), lambda: T.FrameSkipTransform(2)),
    "GrayScale": (camera, lambda: images(T.GrayScale())),
    "Hash": (hopper, lambda: T.Hash(OBS, ["digest"], hash_fn=lambda value: (value.sum() * 1e3).long())),
    "InitTracker": (hopper, T.InitTracker),
    "LastAction": (hopper, lambda: T.LastAction()),
    "LineariseRewards": (hopper, lambda: T.LineariseRewards(["reward"], weights=[2.0])),
    "MeanActionSelector": (lambda: GymEnv("Pendulum-v1"), lambda: T.MeanActionSelector()),
    "ModuleTransform": (cartpole, lambda: T.ModuleTransform(module=TensorDictModule(network(4), OBS, OBS))),
    "MultiAction": (lambda: GymEnv("Reacher-v5"), lambda: T.MultiAction(stack_rewards=False)),
    "NextObservationDelta": (cartpole, lambda: T.NextObservationDelta()),
    "NextStateReconstructor": (hopper, lambda: T.NextStateReconstructor()),
    "NoopResetEnv": (lambda: GymEnv("Reacher-v5"), lambda: T.NoopResetEnv(3)),
    "ObservationNorm": (hopper, lambda: T.ObservationNorm(0.3, 1.7, OBS, standard_normal=True)),
    "PermuteTransform": (camera, lambda: T.PermuteTransform((-1, -3, -2), ["pixels"])),
    "PolicyAgeFilter": (hopper, lambda: T.PolicyAgeFilter(0, 1)),
    "PolicyVersion": (hopper, lambda: T.PolicyVersion()),
    "R3MTransform": (camera, encoder(T.R3MTransform, "resnet18")),
    "RNDTransform": (cartpole, lambda: T.RNDTransform(network(4, 3), nn.Sequential(network(4), network(4, 3)))),
    "RandomTruncationTransform": (hopper, lambda: [T.StepCounter(), T.RandomTruncationTransform(2, 4)]),
    "RemoveEmptySpecs": (Wide, lambda: [T.ExcludeTransform(NEAR, ("sensors", "hits")), T.RemoveEmptySpecs()]),
    "RenameTransform": (hopper, lambda: T.RenameTransform(OBS, ["state"], ["action"], ["torque"])),
    "Resize": (camera, lambda: images(T.Resize(4))),
    "RewardClipping": (hopper, lambda: T.RewardClipping(-0.5, 0.5)),
    "RewardScaling": (hopper, lambda: T.RewardScaling(0.1, 3.0)),
    "RewardSum": (Wide, T.RewardSum),
    "SelectTransform": (Wide, lambda: T.SelectTransform(NEAR)),
    "SignTransform": (hopper, lambda: T.SignTransform(OBS)),
    "SqueezeTransform": (hopper, lambda: [T.UnsqueezeTransform(-2, in_keys=OBS), T.SqueezeTransform(-2, in_keys=OBS)]),
    "Stack": (custom(spaces.Dict(a=box(2), b=box(2)), box(1)), lambda: T.Stack(["a", "b"], "both")),
    "StepCounter": (hopper, lambda: T.StepCounter(3)),
    "SuccessReward": (camera, lambda: T.SuccessReward()),
    "TargetReturn": (hopper, lambda: T.TargetReturn(10.0)),
    "TensorDictPrimer": (hopper, lambda: T.TensorDictPrimer(noise=Unbounded(2, dtype=torch.float64), random=True)),
    "TerminateTransform": (hopper, lambda: T.TerminateTransform(lambda td: td["observation"][..., 5:6] < 0)),
    "TimeMaxPool": (hopper, lambda: T.TimeMaxPool(OBS, T=3)),
    "ToTensorImage": (camera, images),
    "Tokenizer": (
        custom(spaces.Dict(news=spaces.Text(5)), box(1)),
        lambda: T.Tokenizer(["news"], ["tokens"], tokenizer=Letters(), return_attention_mask=False),
    ),
    "TrajCounter": (hopper, T.TrajCounter),
    "UnaryTransform": (hopper, lambda: T.UnaryTransform(OBS, ["squared"], fn=torch.square)),
    "UnsqueezeTransform": (hopper, lambda: T.UnsqueezeTransform(-1, in_keys=OBS)),
    "VIPTransform": (camera, encoder(T.VIPTransform, "resnet50")),
    "VecNorm": (hopper, lambda: T.VecNorm(OBS)),
    "VecNormV2": (hopper, lambda: T.VecNormV2([*OBS, "reward"])),
    "gSDENoise": (hopper, lambda: T.gSDENoise(11, 3)),
}
ELSEWHERE = {
    "base classes": "Transform ObservationTransform RayTransform",
    "needs a download": "VC1Transform",
    "needs FFmpeg": "DecodeVideoTransform",
    "in test_buffer_sweep.py": "BurnInTransform MultiStepTransform RandomCropTensorDict Reward2GoTransform",
    "in the env sweep": "AutoResetTransform VecGymEnvTransform",
    "tested below": "PinMemoryTransform Timer VIPRewardTransform",
}

NAMES = list(CASES)


def lives():
    env = cartpole()
    env.unwrapped.lives = lambda: 3
    return env


def listed(made):
    return made if isinstance(made, list) else [made]


def test_no_stock_transform_is_left_out():
    classes = {
        name for name in T.__all__ if inspect.isclass(kind := getattr(T, name)) and issubclass(kind, T.Transform)
    }
    assert classes - set(CASES) - set(" ".join(ELSEWHERE.values()).split()) == set()


def stock_and_ours(base, make, appended):
    def stock():
        return with_narrow_inputs(TransformedEnv(base(), T.Compose(*flatten(*listed(make())))))

    def ours():
        if not appended:
            return mps_ready(base(), *listed(make()), device=DEVICE)
        env = mps_ready(base(), device=DEVICE)
        for transform in listed(make()):
            env.append_transform(transform)
        return env

    return stock, ours


@pytest.mark.parametrize("appended", [False, True], ids=["given", "appended"])
@pytest.mark.parametrize("name", NAMES)
def test_the_numbers_are_the_cpus(name, appended):
    assert_matches_stock(*stock_and_ours(*CASES[name], appended))


@pytest.mark.usefixtures("start_method")
@pytest.mark.filterwarnings("ignore:.*keeps updating in each worker")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("MeanActionSelector", "VIPTransform")])
def test_its_state_loads_into_a_new_env_and_it_runs_in_a_worker(name):
    """No collector can batch what `MeanActionSelector` makes, and R3M stands for VIP, which is slow."""
    _, make = stock_and_ours(*CASES[name], appended=False)
    used, new = make(), make()
    used.rollout(3, return_contiguous=False)
    new.load_state_dict(used.state_dict())
    torch.testing.assert_close(new.state_dict(), used.state_dict(), rtol=0, atol=0)
    expected = set(make_collector(new, frames_per_batch=4).next()["next"].keys(True, True))
    collector = make_collector(used, num_collectors=1, frames_per_batch=4)
    try:
        batch = collector.next()
    finally:
        collector.shutdown()
    assert_on(batch.flatten()[0])
    assert set(batch["next"].keys(True, True)) == expected


@pytest.mark.parametrize("name", ["CatFrames", "TimeMaxPool"])
def test_frames_that_were_kept_in_float32_are_not_carried_over(name):
    base, make = CASES[name]

    def ours():
        used = TransformedEnv(base(), T.Compose(DoubleToFloat(), make()))
        used.rollout(2)
        return mps_ready(used, device=DEVICE)

    assert_matches_stock(stock_and_ours(base, make, False)[0], ours)


def test_an_earlier_env_keeps_the_behaviour_of_a_compose_subclass():
    class Doubling(T.Compose):
        def _step(self, tensordict, next_tensordict):
            return super()._step(tensordict, next_tensordict).set("reward", 2 * next_tensordict["reward"])

    earlier = TransformedEnv(Wide(), Doubling(T.StepCounter()))
    later = mps_ready(earlier, device=DEVICE)
    assert [env.rollout(1)["next", "reward"].item() for env in (earlier, later)] == pytest.approx([0.2, 0.2])


@pytest.mark.parametrize("name", ["ActionDiscretizer", "NextObservationDelta", "TimeMaxPool"])
def test_diagnose_finds_no_fault_in_a_sound_transform(name):
    _, make = stock_and_ours(*CASES[name], appended=False)
    assert diagnose(make(), device=DEVICE).findings == []


BASES = {"single": pole, "batched": lambda: SerialEnv(2, pole), "float32": lambda: GymEnv("Pendulum-v1")}
STACKABLE = (
    "ActionDiscretizer CatFrames ClipTransform InitTracker ObservationNorm RewardScaling RewardSum StepCounter "
    "TargetReturn TimeMaxPool TrajCounter UnaryTransform VecNormV2"
)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(BASES)),
    st.lists(st.sampled_from(STACKABLE.split()), min_size=2, max_size=5, unique=True),
    st.booleans(),
)
@example("single", ["VecNormV2", "ActionDiscretizer"], False)
@example("float32", ["NextObservationDelta", "VecNormV2"], False)
def test_any_stack_that_works_on_the_cpu_gives_the_same_numbers(base, names, appended):
    stock, ours = stock_and_ours(BASES[base], lambda: [CASES[name][1]() for name in names], appended)
    try:
        record(stock())
    except RuntimeError:
        reject()
    assert_matches_stock(stock, ours)


@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_vecnorm_keeps_updating_until_it_is_frozen(act_on):
    running = T.VecNormV2(OBS)
    env = mps_ready(TransformedEnv(hopper(), T.Compose(DoubleToFloat(), running)), device=DEVICE)
    collector, means = make_collector(env, act_on=act_on, frames_per_batch=10), []
    for freeze in (False, False, True):
        if freeze:
            running.freeze()
        assert_on(collector.next())
        means.append(running.loc["observation"].clone())
    assert not means[0].equal(means[1]) and means[1].equal(means[2])


def test_a_reward_from_a_goal_image_is_the_cpus():
    goal, make = torch.randint(255, (8, 8, 3), dtype=torch.uint8), encoder(T.VIPRewardTransform, "resnet50")

    def run(env, device):
        start = seeded(env).reset(TensorDict(goal_image=goal.to(device)))
        act = torch.ones(2, 2, device=device)
        return env.rollout(3, lambda td: td.set("action", act), tensordict=start, auto_reset=False)

    assert_same(run(mps_ready(camera(), make(), device=DEVICE), DEVICE), run(TransformedEnv(camera(), make()), "cpu"))


def test_a_timer_measures_steps():
    data = on_cpu(mps_ready(hopper(), T.Timer(), device=DEVICE).rollout(3))
    assert (data["next", "time_step"] > 0).all()


def test_pinning_is_refused_by_name():
    with pytest.raises(ValueError, match=r"PinMemoryTransform.*Leave it out"):
        mps_ready(hopper(), T.PinMemoryTransform(), device=DEVICE)
