import warnings

import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import ROUNDING, TUTORIAL, Wide, assert_on, assert_same, linear_policy, scripted_rollout, tutorial_env
from tensordict import TensorDict, lazy_stack, tensorclass
from torchrl.collectors import Collector
from torchrl.data import Composite, LazyTensorStorage, MultiCategorical, MultiOneHot, ReplayBuffer, Unbounded
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    GymEnv,
    InitTracker,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    TransformedEnv,
    check_env_specs,
)

from mps_transforms import KeyedDeviceCast, SafeDeviceCast

accelerator = pytest.mark.only_on("mps", "cuda")
both_casts = pytest.mark.parametrize(
    "cast", [lambda: SafeDeviceCast(DEVICE), lambda: KeyedDeviceCast(DEVICE, ["observation"])], ids=["safe", "keyed"]
)


def test_only_wide_dtypes_change_and_the_input_is_left_alone():
    kinds = {torch.float64: torch.float32, torch.complex128: torch.complex64}
    kinds |= {dtype: dtype for dtype in (torch.float16, torch.uint8, torch.int64, torch.bool)}
    data = TensorDict({str(dtype): torch.ones(2, dtype=dtype) for dtype in kinds} | {"note": "hi"}, [2], names=["time"])
    moved = SafeDeviceCast(DEVICE)(data.lock_())
    assert_on(moved)
    assert {dtype: moved[str(dtype)].dtype for dtype in kinds} == kinds
    assert (moved[0]["note"], moved.names, data["torch.float64"].dtype) == ("hi", ["time"], torch.float64)


def test_lazy_stacks_tensorclasses_and_plain_tensors_cross():
    @tensorclass
    class Pose:
        angle: torch.Tensor
        label: str

    agents = lazy_stack([TensorDict(eye=torch.ones(size).double()) for size in (2, 3)])
    moved = SafeDeviceCast(DEVICE)(TensorDict(agents=agents, pose=Pose(torch.ones(1).double(), "up", batch_size=[])))
    assert [(agent["eye"].device, len(agent["eye"])) for agent in moved["agents"]] == [(DEVICE, 2), (DEVICE, 3)]
    assert (moved["pose"].angle.dtype, moved["pose"].label) == (torch.float32, "up")
    buffer = ReplayBuffer(storage=LazyTensorStorage(2), transform=SafeDeviceCast(DEVICE))
    buffer.extend(torch.ones(2, 3).double())
    assert buffer.sample(1).device == DEVICE


@both_casts
def test_a_leaf_that_no_spec_declares_is_narrowed(cast):
    env = TransformedEnv(Wide(), Compose(lambda data: data.set("extra", torch.ones(1).double()), cast()))
    assert env.rand_step(env.reset())["next", "extra"].dtype == torch.float32


@both_casts
def test_an_action_is_back_inside_a_bound_only_if_rounding_put_it_outside(cast):
    env = TransformedEnv(Wide(), cast())
    scripted_rollout(env, torch.tensor([[0.1], [-0.1], [0.5], [0.0625]]))
    assert torch.cat(env.base_env.actions).tolist() == [0.1, -0.1, 0.5, 0.0625]


@both_casts
def test_an_action_buffer_is_read_at_every_step_however_it_was_written(cast):
    env, buffer = TransformedEnv(Wide(), cast()), torch.zeros(1, device=DEVICE)

    def policy(td):
        buffer.data.add_(1 / 64)
        return td.set("action", buffer)

    env.rollout(3, policy)
    assert torch.cat(env.base_env.actions).tolist() == [1 / 64, 2 / 64, 3 / 64]


def test_state_that_was_changed_on_the_device_reaches_the_transforms():
    env = TransformedEnv(Wide(), Compose(StepCounter(), SafeDeviceCast(DEVICE)))
    data = env.rand_action(env.reset())
    data["step_count"].add_(40)
    assert env.step(data)["next", "step_count"].item() == 41


@pytest.mark.parametrize("make", [tutorial_env, lambda: SerialEnv(3, tutorial_env)], ids=["single", "batched"])
@pytest.mark.parametrize("place", [0, 4], ids=["after", "before"])
def test_stateful_transforms_work_on_either_side(make, place):
    def build(cast):
        base = make()
        primer = TensorDictPrimer(memory=Unbounded((2,)), default_value=3.0, expand_specs=True)
        transforms = [StepCounter(max_steps=5), RewardSum(), InitTracker(), primer]
        return TransformedEnv(base, Compose(*transforms[:place], cast, *transforms[place:]))

    ours, stock = build(SafeDeviceCast(DEVICE)), build(DoubleToFloat())
    check_env_specs(ours)
    actions = torch.rand(30, *stock.action_spec.shape) * 2 - 1
    assert_same(scripted_rollout(ours, actions), scripted_rollout(stock, actions), ROUNDING)


def test_overflow_warns_once_for_each_key():
    cast = SafeDeviceCast(DEVICE)
    values = {"huge": [1e300], "also": [-1e39], "infinite": [float("inf")], "sums_past": [3e38, 3e38]}
    data = TensorDict({key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cast(data), cast(data)
    assert [str(warning.message).split()[0] for warning in caught] == ["'huge'", "'also'"]


def test_a_keyed_cast_moves_only_its_keys():
    env = TransformedEnv(Wide(), KeyedDeviceCast(DEVICE, "sensors"))
    data = env.rollout(2)["next"]
    assert (data["sensors", "near"].device, data["sensors", "hits"].device, data.device) == (DEVICE, DEVICE, None)
    assert {(data[key].device, data[key].dtype) for key in ("observation", "reward")} == {(CPU, torch.float32)}


def test_for_policy_reads_the_keys_and_the_device():
    cast = KeyedDeviceCast.for_policy(linear_policy())
    assert (cast.device, cast.in_keys) == (DEVICE, ["observation"])
    with pytest.raises(ValueError, match="has no in_keys"):
        KeyedDeviceCast.for_policy(torch.nn.Linear(1, 1))


def test_an_unknown_key_lists_the_keys():
    with pytest.raises(ValueError, match=r"'obs'.*'observation'"):
        _ = TransformedEnv(Wide(), KeyedDeviceCast(DEVICE, ["obs"])).observation_spec
    with pytest.raises(ValueError, match=r"'obs'.*'here'"):
        KeyedDeviceCast(DEVICE, ["obs"])(TensorDict(here=torch.ones(1)))
    with pytest.raises(TypeError, match="Expected keys"):
        KeyedDeviceCast(DEVICE, [3])


@accelerator
def test_a_partial_reset_in_a_stock_env_names_mps_ready():
    env = TransformedEnv(SerialEnv(4, lambda: GymEnv(TUTORIAL)), KeyedDeviceCast(DEVICE, ["observation"]))
    env.set_seed(0)
    with pytest.raises(RuntimeError, match="mps_ready"):
        env.rollout(100, break_when_any_done=False)


@accelerator
def test_only_the_action_comes_back():
    env, policy = TransformedEnv(tutorial_env(), KeyedDeviceCast(DEVICE, ["observation"])), linear_policy()
    with torch.no_grad(), traffic() as spent:
        env.rollout(20, policy, break_when_any_done=False)
    assert (spent["downloads"], spent["bytes_down"]) == (20, 20 * 4)


def test_as_postproc():
    assert_on(next(iter(Collector(Wide(), frames_per_batch=4, postproc=SafeDeviceCast(DEVICE)))))


def test_nesting_past_the_limit_is_refused_by_name():
    cast = SafeDeviceCast(DEVICE)
    assert_on(cast(TensorDict({("a",) * 32: torch.ones(1)})))
    with pytest.raises(ValueError, match=r"\('a', 'a', 'a'\).*32 levels"):
        cast(TensorDict({("a",) * 40: torch.ones(1)}))


@pytest.mark.only_on("mps")
def test_a_tensor_past_the_limit_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'pixels' has 2,147,483,648 elements"):
        SafeDeviceCast(DEVICE)(TensorDict(pixels=torch.zeros(1, dtype=torch.uint8).expand(2**31)))


@accelerator
def test_a_source_that_was_changed_after_it_crossed_is_not_reused():
    counts = []

    def keep(data):
        counts.append(data["step_count"])
        return data

    env = TransformedEnv(Wide(), Compose(StepCounter(), keep, SafeDeviceCast(DEVICE)))
    data = env.rand_action(env.reset())
    counts[-1].add_(40)
    assert env.step(data)["next", "step_count"].item() == 1


@pytest.mark.parametrize("keys", [None, []], ids=["moved", "left"])
def test_a_spec_keeps_its_options_and_names(keys):
    group = Composite(bits=MultiOneHot([2, 3], (2, 5), use_register=True), shape=(2,), names=["agent"])
    spec = Composite(choice=MultiCategorical([5], remove_singleton=False), group=group)
    cast = (SafeDeviceCast(DEVICE) if keys is None else KeyedDeviceCast(DEVICE, keys)).transform_observation_spec(spec)
    assert cast["choice"].rand().shape == (1,)
    assert cast["group"].names == ["agent"] and cast["group", "bits"].use_register
