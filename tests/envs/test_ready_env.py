import copy
import pickle

import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import TUTORIAL, Wide, assert_on, assert_same, linear_policy, on_cpu, scripted_rollout, tutorial_env
from tensordict.nn import TensorDictModule
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.envs import DoubleToFloat, RewardSum, SerialEnv, StepCounter, check_env_specs
from torchrl.envs.transforms import ModuleTransform

from mps_transforms import ReadyEnv, SafeDeviceCast, make_collector, mps_ready

accelerator = pytest.mark.only_on("mps", "cuda")


def normalised(base=None, **kwargs):
    return mps_ready(base or Wide(), device=DEVICE, normalize=True, stats_frames=10, **kwargs)


def names(env):
    return [type(transform).__name__ for transform in env.transform]


def test_to_moves_the_data_and_nothing_else():
    env = normalised()
    for device in (CPU, DEVICE):
        assert env.to(device) is env
        assert_on(env.rollout(3), device)
        assert (env.base_env.device, env.transform[0].loc.dtype) == (None, torch.float64)


def test_later_transforms_go_before_the_cast():
    env = mps_ready(Wide(), device=DEVICE, stats_frames=10)
    env.append_transform(RewardSum()).append_transform(DoubleToFloat()).insert_transform(0, StepCounter())
    env.insert_transform(-1, envs.ObservationNorm(in_keys=["observation"]))
    assert names(env) == ["StepCounter", "RewardSum", "ObservationNorm", "SafeDeviceCast"]
    check_env_specs(env)


def test_it_is_not_made_directly():
    for arguments in ([], [1000], [StepCounter()]):
        with pytest.raises(TypeError, match=r"Write mps_ready\(env\)"):
            ReadyEnv(Wide(), *arguments)


def test_a_failed_append_leaves_the_stack_as_it_was():
    env = normalised()
    before = list(env.transform)
    with pytest.raises(ValueError, match="'obs'"):
        env.append_transform(envs.ObservationNorm(in_keys=["obs"]))
    assert list(env.transform) == before
    check_env_specs(env)


@pytest.mark.parametrize("device", [CPU, DEVICE])
def test_a_transform_with_parameters_gets_float32_on_its_own_device(device):
    module = TensorDictModule(torch.nn.Linear(3, 3, device=device), ["observation"], ["observation"])
    env = normalised().append_transform(ModuleTransform(module=module, no_grad=True)).append_transform(RewardSum())
    check_env_specs(env)
    assert module.module.weight.device == device
    batch = make_collector(env, linear_policy(3), act_on="device", frames_per_batch=12).next()
    assert_on(batch)
    assert on_cpu(batch)["next", "episode_reward"].max().item() == pytest.approx(0.5)
    assert_on(make_collector(env, linear_policy(3), frames_per_batch=4).next())
    if device != CPU:
        with pytest.raises(ValueError, match="act_on='device'"):
            make_collector(env, linear_policy(3), act_on="cpu", frames_per_batch=4)


def test_init_stats_finds_the_normalisers_and_fails_as_a_whole():
    env = normalised(Wide(nan_at=100))
    before = env.state_dict()
    env.init_stats(23, key="observation")
    after = env.state_dict()
    assert [before[key].equal(after[key]) for key in ("transforms.0.loc", "transforms.1.loc")] == [False, True]
    with pytest.raises(ValueError, match="NaN"):
        env.init_stats(100)
    with pytest.raises(ValueError, match=r"shape \(9,\)"):
        env.load_state_dict(before | {"transforms.1.loc": torch.ones(9)})
    torch.testing.assert_close(env.state_dict(), after, rtol=0, atol=0)
    with pytest.raises(ValueError, match="normalize=True"):
        mps_ready(Wide(), device=DEVICE).init_stats()


def test_info_keys_registered_after_wrapping_are_cast_too():
    env = mps_ready("HalfCheetah-v5", device=DEVICE)
    assert env.auto_register_info_dict() is env
    check_env_specs(env)
    assert env.rollout(2)["next", "x_velocity"].device == DEVICE


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_works(copier):
    env = mps_ready(lambda: Wide(), StepCounter(), device=DEVICE, normalize=True, stats_frames=10)
    env.rollout(3)
    twin = copier(env)
    check_env_specs(twin)
    torch.testing.assert_close(twin.state_dict(), env.state_dict())


@pytest.mark.parametrize("keys", [None, ["observation"]])
@pytest.mark.parametrize("limit", [None, 3])
def test_collector_kwargs_deliver_everything_on_the_device(keys, limit):
    env = normalised(keys=keys)
    collector = Collector(
        env, linear_policy(3), frames_per_batch=12, max_frames_per_traj=limit, **env.collector_kwargs()
    )
    batch = next(iter(collector))
    assert_on(batch)
    assert batch["collector", "traj_ids"].tolist() == [step // (limit or 5) for step in range(12)]


def waits_per_step(env, steps):
    collector = Collector(
        env, linear_policy(), frames_per_batch=steps * env.batch_size.numel(), **env.collector_kwargs()
    )
    with traffic() as spent:
        batch = next(iter(collector))
    assert batch["next", "done"].any()
    return spent["waits"] / steps


@accelerator
def test_a_stock_collector_waits_at_most_three_times_a_frame():
    assert waits_per_step(mps_ready(TUTORIAL, StepCounter(), device=DEVICE, normalize=True), 1000) <= 3


@accelerator
@pytest.mark.parametrize("make", [tutorial_env, lambda: SerialEnv(16, tutorial_env)], ids=["1 env", "16 envs"])
def test_a_keyed_cast_waits_once_a_step(make):
    assert waits_per_step(mps_ready(make, StepCounter(), device=DEVICE, keys=["observation"]), 100) <= 1.01


def test_a_batch_can_run_until_all_members_are_done():
    def members():
        return SerialEnv(2, [lambda: Wide(2), lambda: Wide(4)])

    data = mps_ready(members, device=DEVICE).rollout(10, break_when_all_done=True)
    assert data["next", "sensors", "hits"].squeeze(-1).tolist() == [[1, 2, 2, 2], [1, 2, 3, 4]]
    if DEVICE != CPU:
        with pytest.raises(ValueError, match="without keys="):
            mps_ready(members, device=DEVICE, keys="observation").rollout(10, break_when_all_done=True)


def test_the_tutorials_collector_takes_a_keyed_env_too():
    assert_on(
        next(iter(Collector(normalised(keys="observation"), linear_policy(3), frames_per_batch=8, device=DEVICE)))
    )


def test_changing_the_stack_directly_keeps_the_rules():
    env = mps_ready(Wide(), StepCounter(), device=DEVICE)
    env.transform = envs.Compose(RewardSum())
    env.transform.append(envs.InitTracker())
    env.transform.insert(0, StepCounter())
    assert names(env) == ["StepCounter", "RewardSum", "InitTracker", "SafeDeviceCast"]
    check_env_specs(env)


def test_a_state_is_saved_and_loaded_before_a_frame_stack_has_frames():
    used, fresh = (normalised().append_transform(envs.CatFrames(2, -1, ["observation"])) for _ in range(2))
    used.rollout(2)
    used.load_state_dict(fresh.state_dict())
    fresh.load_state_dict(used.state_dict())
    assert fresh.transform[0].loc.equal(used.transform[0].loc)
    with pytest.raises(ValueError, match=r"this env normalises \[\]"):
        mps_ready(Wide(), device=DEVICE).load_state_dict(used.state_dict())


def test_a_transform_can_be_replaced_and_removed_by_index_but_the_cast_stays():
    env = mps_ready(Wide(), envs.StepCounter(), envs.InitTracker(), device=DEVICE)
    env.transform[0] = envs.RewardSum()
    assert type(env.transform.pop(1)) is envs.InitTracker
    assert {"episode_reward", "step_count", "is_init"} & set(env.rollout(3).keys()) == {"episode_reward"}
    with pytest.raises(ValueError, match="contains the cast"):
        env.transform.pop()
    assert_on(env.rollout(3))
    env.transform[-1] = SafeDeviceCast("cpu")
    assert_on(env.rollout(3), CPU)
    assert env.base_env.actions[-1].dtype == torch.float64


def test_a_compiled_env_gives_the_same_data():
    eager, compiled = (mps_ready(Wide(), device=DEVICE) for _ in "ab")
    compiled.compile(backend="eager")
    actions = torch.linspace(-0.1, 0.1, 7).unsqueeze(-1)
    assert_same(scripted_rollout(compiled, actions), scripted_rollout(eager, actions))


class ResetsItself(Wide):
    """As Isaac Lab and MJLab with native_autoreset=True: the step that ends an episode starts the next."""

    def __init__(self):
        super().__init__()
        self._torchrl_native_autoreset = True

    def _step(self, tensordict):
        result = super()._step(tensordict)
        return result.update(self._reset(None).exclude("done")) if result["done"] else result


def test_transforms_restart_with_a_simulator_that_resets_itself():
    def stack():
        return StepCounter(), RewardSum(), envs.InitTracker(), envs.TimeMaxPool([("sensors", "near")], T=2)

    actions = torch.zeros(12, 1)
    ours = scripted_rollout(mps_ready(ResetsItself(), *stack(), device=DEVICE), actions)
    stock = scripted_rollout(envs.TransformedEnv(ResetsItself(), envs.Compose(*stack())), actions.double())
    assert ours["step_count"].flatten().tolist() == [0, 1, 2, 3, 4] * 2 + [0, 1]
    assert_same(ours, stock, tolerance=1e-6)
