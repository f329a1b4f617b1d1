"""Running statistics, those that two envs share, and loading them."""

import copy
import functools
import multiprocessing

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from device import CPU, DEVICE, traffic
from gymnasium.spaces import Box, Dict
from kit import assert_same, collecting, linear_policy, on_cpu, ready
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Evaluator

from mps_transforms import ObservationNorm, install, mps_ready


class Climbing(gymnasium.Env):
    """Observes more and more, in episodes of unlike lengths. It writes each frame to the file `log`, if it has one."""

    observation_space, action_space = Box(-1e9, 1e9, (2,), np.float64), Box(-1, 1, (1,))

    def __init__(self, log=None):
        self.log, self.steps = log, 0

    def look(self):
        frame = 1e6 + self.steps + self.np_random.normal(size=2)
        if self.log is not None:
            with open(self.log, "ab") as file:
                file.write(frame.tobytes())
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        self.steps += 1
        return self.look(), 1.0, self.np_random.random() < 0.1, False, {}


def running(source=Climbing, *transforms, **options):
    return ready(source, *transforms, normalize=True, stats="running", seed=0, **options)


def moments(env):
    state = env.state_dict()
    return int(state["transforms.0.count"]), state["transforms.0.mean"], state["transforms.0.squares"]


def assert_counts(log, env, before):
    frames, (had, mean, squares) = np.fromfile(log).reshape(-1, 2), before
    count = had + len(frames)
    right = (had * mean.numpy() + frames.sum(0)) / count
    spread = squares.numpy() + had * (mean.numpy() - right) ** 2 + ((frames - right) ** 2).sum(0)
    assert moments(env)[0] == count and env.transform[0].loc.dtype == torch.float64
    np.testing.assert_allclose(env.transform[0].loc, right, rtol=1e-13)
    np.testing.assert_allclose(env.transform[0].scale, np.sqrt(spread / (count - 1)), rtol=1e-9)


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize("num_envs", [None, 3])
def test_the_statistics_are_numpys_of_all_raw_frames_and_cost_no_wait(lean, num_envs, tmp_path):
    env = running(functools.partial(Climbing, log := tmp_path / "log"), num_envs=num_envs)
    before = moments(env)
    log.unlink()
    with collecting(env, linear_policy(2), frames_per_batch=30, lean=lean) as collector, traffic() as spent:
        for _ in range(3):
            collector.next()
    assert spent["waits"] == 3 or DEVICE == CPU
    assert_counts(log, env, before)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("backend", ["process", pytest.param("ray", marks=pytest.mark.xdist_group("ray"))])
def test_workers_count_into_one_set_which_they_all_use(backend):
    env = running(lambda: gymnasium.make("Pendulum-v1"))
    with collecting(env, linear_policy(3), frames_per_batch=20, num_collectors=2, backend=backend) as collector:
        for done in (1, 2):
            loc, scale = env.transform[0].loc, env.transform[0].scale
            raw = on_cpu(collector.next())["observation"] * scale + loc
            torch.testing.assert_close(raw[..., :2].norm(dim=-1).flatten(), torch.ones(20))
            assert int(collector.state_dict()["env_state_dict"]["transforms.0.count"]) >= 20 + 20 * done
        assert not env.transform[0].loc.equal(loc) and moments(env)[0] <= 64


@pytest.mark.parametrize("lean", [True, False])
def test_a_batch_has_one_set_of_statistics_from_its_first_frame(lean, tmp_path):
    clip = envs.ClipTransform("observation", high=3)
    env = running(functools.partial(Climbing, log := tmp_path / "log"), clip)
    with collecting(env, linear_policy(2), frames_per_batch=1500, lean=lean) as collector:
        collector.next()
        held, loc, scale = np.fromfile(log)[-2:], env.transform[0].loc, env.transform[0].scale
        log.unlink()
        batch = on_cpu(collector.next())
    seen = torch.cat([batch["observation"][:1], batch["next", "observation"][-1:]])
    frames = np.fromfile(log).reshape(-1, 2)
    last = frames[-2 if batch["next", "done"][-1] else -1]
    torch.testing.assert_close(seen, ((torch.tensor(np.stack([held, last])) - loc) / scale).clamp(max=3).float())


def test_a_stack_made_by_hand_starts_from_nothing_and_can_be_frozen():
    norm = ObservationNorm(in_keys=["observation"], running=True)
    env = envs.TransformedEnv(envs.GymWrapper(Climbing()), norm)
    with pytest.warns(RuntimeWarning, match="reaches"):
        env.rollout(30, break_when_any_done=False)
    assert env.reset()["observation"].abs().max() < 5
    loc = norm.freeze().loc.clone()
    env.rollout(30), env.reset()
    assert norm.loc.equal(loc)
    norm.unfreeze(), env.rollout(30), env.check_env_specs()
    assert not norm.loc.equal(loc)


def test_a_frame_that_is_not_finite_is_left_out():
    norm = (env := running()).transform[0]
    for value in (torch.nan, 1e6):
        norm._call(TensorDict(observation=torch.full((2,), value, dtype=torch.float64)))
    count = moments(env)[0]
    assert norm.freeze().loc.isfinite().all() and count == 21


def test_a_resumed_env_goes_on_as_the_saved_one_and_a_fixed_one_takes_the_statistics():
    env, other, fixed = running(), running(), ready(Climbing, normalize=True)
    env.rollout(40, break_when_any_done=False)
    for each in (other, fixed):
        each.load_state_dict(env.state_dict())
        assert each.transform[0].loc.equal(env.transform[0].loc)
    torch.testing.assert_close(moments(other), moments(env), rtol=0, atol=0)
    other.load_state_dict(fixed.state_dict())
    other.rollout(1)
    assert moments(other)[0] == 1002


def test_an_env_that_is_given_as_stats_is_followed_and_never_changed():
    stack = lambda: (envs.CatFrames(2, -1, ["observation"]), envs.StepCounter())  # noqa: E731
    train = ready(Climbing, *stack(), ObservationNorm(in_keys=["observation"], standard_normal=True), stats="running")
    test = mps_ready(Climbing, *stack(), stats=train, device=DEVICE)
    train.rollout(60, break_when_any_done=False)
    state = train.state_dict()
    test.rollout(1200, break_when_any_done=False)
    torch.testing.assert_close(train.state_dict(), state, rtol=0, atol=0)
    assert test.transform[2].loc is train.transform[2].loc
    with pytest.raises(ValueError, match="never changes them"):
        test.init_stats(10)
    with pytest.raises(ValueError, match="what a CatFrames makes"):
        mps_ready(Climbing, stats=train)


@pytest.mark.only_on("mps")
def test_an_evaluator_follows_too():
    train = running()
    with install():
        options = {"metrics_fn": lambda data: {"first": data["observation"].flatten()[0].item()}, "num_trajectories": 1}
        evaluator = Evaluator(mps_ready(Climbing, stats=train), linear_policy(2), max_steps=2, **options)
        evaluator.evaluate()
        train.transform[0].loc = train.transform[0].loc + 1000 * train.transform[0].scale
        with pytest.warns(RuntimeWarning, match="reaches"):
            train.transform[0].loc += 1000 * train.transform[0].scale
            assert evaluator.evaluate()["eval/first"] < -1900
        evaluator.shutdown()


@pytest.mark.parametrize(
    "make", [lambda: envs.VecNormV2(["observation"]), lambda: envs.ObservationNorm(in_keys=["observation"])]
)
def test_a_normaliser_in_a_second_env_shares_its_statistics_with_the_first(make):
    first = ready(Climbing, norm := make())
    first.rollout(5)
    second = ready(Climbing, norm)
    state = copy.deepcopy(second.state_dict())
    second.rollout(9) if isinstance(norm, envs.VecNormV2) else second.init_stats(40)
    for _ in range(2):
        assert (first.transform[0].loc == norm.loc).all() and first.transform[0] is not norm
        first.load_state_dict(state)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("decay", [1.0, 0.99])
def test_a_stock_vecnorm_in_a_worker_is_merged_into_the_parents(decay, tmp_path):
    env = ready(
        functools.partial(Climbing, log := tmp_path / "log"), norm := envs.VecNormV2(["observation"], decay=decay)
    )
    log.unlink(missing_ok=True)
    with collecting(env, linear_policy(2), frames_per_batch=10, num_collectors=1) as collector:
        collector.next(), collector.next()
    frames = np.fromfile(log).reshape(-1, 2)[1:]  # The first is that of the reset which builds the simulator.
    weights = decay ** np.arange(len(frames))[::-1]
    np.testing.assert_allclose(
        norm.loc["observation"], weights @ frames / weights.sum(), rtol=1e-6 if decay < 1 else 1e-7
    )
    assert norm._count["observation"] == len(frames)


@pytest.mark.parametrize("source", [lambda: "Hopper-v5", lambda: gymnasium.make("Hopper-v5"), lambda: Climbing])
def test_a_seed_repeats_the_statistics_and_the_episodes(source):
    def episode(seed):
        return ready(source(), normalize=True, seed=seed).rollout(5)

    assert_same(episode(1), episode(1))
    assert not episode(1)["observation"].equal(episode(2)["observation"])


class Two(Climbing):
    observation_space = Dict(a=Climbing.observation_space, b=Climbing.observation_space)

    def look(self):
        return {"a": super().look(), "b": -super().look()}


def test_statistics_load_by_key_and_others_are_refused_with_nothing_changed():
    old, new = ready(Two, normalize=["a", "b"]), ready(Two, envs.RewardScaling(0.0, 3.0), normalize=["b", "a"])
    new.load_state_dict(old.state_dict(), strict=False)
    assert new.transform[0].loc.equal(old.transform[1].loc) and new.transform[0].in_keys == ["b"]
    before = new.state_dict()
    with pytest.raises(ValueError, match=r"statistics of \['a'\], and this env normalises \['b', 'a'\]"):
        new.load_state_dict(ready(Two, envs.RewardScaling(0.0, 5.0), normalize=["a"]).state_dict())
    with pytest.raises(ValueError, match="has shape"):
        new.load_state_dict(before | {"transforms.2.scale": torch.tensor(5.0), "transforms.1.loc": torch.ones(7)})
    torch.testing.assert_close(new.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("others", [0, 1])
def test_stock_torchrls_statistics_load_from_the_device_whatever_their_place(others):
    norm = envs.ObservationNorm(torch.full((2,), 1e6), torch.ones(2), ["observation"], standard_normal=True)
    stock = envs.TransformedEnv(
        envs.GymWrapper(Climbing()), envs.Compose(envs.DoubleToFloat(), norm) if others else norm
    )
    env = ready(Climbing, normalize=True)
    env.load_state_dict({name: value.to(DEVICE) for name, value in stock.state_dict().items()})
    assert env.transform[0].loc.tolist() == [1e6, 1e6]


def test_a_vecnorm_refuses_statistics_of_another_shape():
    env, other = (ready(source, envs.VecNormV2(["observation"])) for source in (Climbing, "Pendulum-v1"))
    with pytest.raises(ValueError, match="this VecNormV2 of"):
        env.load_state_dict(other.state_dict())
    assert env.rollout(2)["observation"].shape[-1] == 2


@pytest.mark.parametrize("num_envs", [None, 2])
def test_an_info_entry_is_left_raw(num_envs):
    class Reporting(Climbing):
        def reset(self, **options):
            return super().reset(**options)[0], {"place": np.full(2, 10.0)}

        def step(self, action):
            return *super().step(action)[:4], {"place": np.full(2, 10.0)}

    env = ready(lambda: envs.GymWrapper(Reporting()).auto_register_info_dict(), normalize=True, num_envs=num_envs)
    assert env.rollout(1)["next", "place"].eq(10).all() and env.reset()["observation"].abs().max() < 99


@pytest.mark.parametrize("options", [{"stats": "moving"}, {"stats": "running"}, {"seed": -1}, {"seed": 0.5}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ready(Climbing, **options)


def running_by_hand():
    return envs.TransformedEnv(envs.GymWrapper(Climbing()), ObservationNorm(in_keys=["observation"], running=True))


@pytest.mark.filterwarnings("ignore:.*reaches")
@pytest.mark.parametrize("make", [running, running_by_hand, lambda: ready(Climbing, envs.VecNormV2(["observation"]))])
def test_the_statistics_stay_in_eval_mode_and_move_again_in_train_mode(make):
    def loc_after_rollouts():
        env.rollout(20, break_when_any_done=False), env.rollout(2)
        with collecting(env, frames_per_batch=8) as collector:
            collector.next()
        loc = next(each for each in env.transform.modules() if hasattr(each, "loc")).loc
        return (loc if isinstance(loc, torch.Tensor) else loc["observation"]).tolist()

    env = make()
    before = loc_after_rollouts()
    env.eval()
    assert loc_after_rollouts() == before
    env.train()
    assert loc_after_rollouts() != before


@pytest.mark.usefixtures("start_method")
def test_workers_count_nothing_in_eval_mode():
    env = running()
    with collecting(env, frames_per_batch=10, num_collectors=1) as collector:
        collector.next()
        count = moments(env.eval())[0]
        collector.next()
        env.train()
        assert moments(env)[0] == count
        collector.next()
        assert count + 10 <= moments(env)[0] < count + 20


@pytest.mark.only_on("mps")
@pytest.mark.parametrize("stack", [{"normalize": True, "stats": "running"}, {}], ids=["ours", "VecNormV2"])
def test_an_evaluator_in_a_process_is_refused_running_statistics(stack):
    train = ready(Climbing, *([] if stack else [envs.VecNormV2(["observation"])]), **stack)
    test = ready(Climbing, stats=train)
    with install(), pytest.raises(ValueError, match=r"stats=\. Use backend='thread'"):
        Evaluator(lambda: test, policy_factory=lambda *env: linear_policy(2), max_steps=2, backend="process")


def reset_in_a_child(env_bytes, errors):
    try:
        cloudpickle.loads(env_bytes).reset()
    except RuntimeError as error:
        errors.put(str(error))
    errors.put("")


@pytest.mark.usefixtures("start_method")
def test_any_other_child_process_is_refused_them_too_and_a_worker_is_not():
    train = mps_ready("Pendulum-v1", normalize=True, stats="running", stats_frames=10, device="cpu")
    test, errors = mps_ready("Pendulum-v1", stats=train, device="cpu"), multiprocessing.SimpleQueue()
    child = multiprocessing.Process(target=reset_in_a_child, args=(cloudpickle.dumps(test), errors))
    child.start(), child.join()
    assert "running statistics it can't share" in errors.get()
    with collecting(test, num_collectors=1) as collector:
        assert collector.next().numel() == 4


def dataset(frames=500):
    return TensorDict(observation=7 + 2 * torch.randn(frames, 2, dtype=torch.float64), batch_size=[frames])


@pytest.mark.parametrize("shape", [(500,), (10, 50)])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_dataset_gives_the_statistics_and_running_ones_go_on_from_there(shape, num_envs):
    env, data = running(num_envs=num_envs), dataset()
    env.init_stats(data=data.reshape(shape))
    torch.testing.assert_close(env.transform[0].loc, data["observation"].mean(0))
    torch.testing.assert_close(env.transform[0].scale, data["observation"].std(0))
    assert moments(env)[0] == 500


def test_a_normaliser_outside_an_env_takes_a_dataset_and_pools_its_images():
    norm = ObservationNorm(in_keys=["pixels"], standard_normal=True)
    norm.init_stats(data=TensorDict(pixels=torch.randint(256, (9, 3, 8, 8), dtype=torch.uint8), batch_size=[9]))
    assert norm.loc.shape == (3, 1, 1) and 100 < norm.loc.mean() < 155


def test_a_batch_with_raw_entries_gives_the_statistics_of_those():
    env = running(keep_raw=True)
    env.init_stats(data=env.rollout(30, break_when_any_done=False))
    assert (env.transform[1].loc > 1e6).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: dataset().rename_key_("observation", "obs"), "'observation'.*'obs'"),
        (lambda: TensorDict(observation=torch.ones(9, 3), batch_size=[9]), r"'observation' has shape \(9, 3\)"),
        (lambda: dataset(0), "0 frames of 'observation'"),
        (lambda: dataset().apply(lambda x: x.where(x < 9, torch.nan)), "'observation' is NaN"),
        (lambda: dataset().to_dict(), "takes a tensordict"),
    ],
    ids=["key", "shape", "empty", "NaN", "dict"],
)
def test_a_bad_dataset_is_refused_by_name_and_changes_nothing(data, message):
    env = running()
    before = env.state_dict()
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        env.init_stats(data=data())
    torch.testing.assert_close(env.state_dict(), before, rtol=0, atol=0)


def test_a_load_that_fails_keeps_the_frames_that_were_counted_but_not_yet_merged():
    env = ready("Pendulum-v1", normalize=True, stats="running")
    older = env.state_dict()
    data = env.reset()
    for _ in range(5):
        data = env.step_mdp(env.rand_step(data))
    before = env.state_dict()
    assert before["transforms.0.count"] > older["transforms.0.count"]
    with pytest.raises((RuntimeError, ValueError, KeyError)):
        env.load_state_dict(older | {"transforms.9.unknown": torch.ones(1)})
    assert env.state_dict()["transforms.0.count"] == before["transforms.0.count"]
