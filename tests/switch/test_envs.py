import functools

import pytest
import torch
from device import CPU, DEVICE, traffic
from kit import Wide, assert_on
from switch_kit import GAME, both_ways, game, played, player, simulator
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import envs
from torchrl.data import Composite, Unbounded
from torchrl.envs.transforms import ModuleTransform

from mps_transforms import install

pytestmark = pytest.mark.only_on("mps")


def stack():
    return envs.Compose(envs.ObservationNorm(0.5, 2.0, ["observation"]), envs.DoubleToFloat(), envs.StepCounter(5))


def appended(device):
    env = envs.TransformedEnv(simulator(device))
    env.rollout(2)  # Its specs are cached by now.
    env.append_transform(envs.DoubleToFloat()).insert_transform(0, envs.CatFrames(2, -1, ["observation"]))
    env.transform.append(envs.RewardSum())
    env.empty_cache()
    return env


def moved_in_place(device):
    env = envs.TransformedEnv(simulator("cpu"), stack())
    env.to(device)
    return env


def batched(make, **options):
    env = envs.SerialEnv(2, make, **options)
    env.set_seed(0)
    return env


def closure(device):
    return lambda: game(device)


WAYS = {
    "transformed": lambda device: envs.TransformedEnv(simulator(device), stack()),
    "by name": lambda device: envs.TransformedEnv(base_env=simulator(str(device)), transform=stack()),
    "device on the wrapper": lambda device: envs.TransformedEnv(simulator(None), stack(), device=device),
    "one transform": lambda device: envs.TransformedEnv(simulator(device), envs.DoubleToFloat()),
    "appended to a simulator": lambda device: simulator(device).append_transform(envs.DoubleToFloat()),
    "added at any time": appended,
    "wrapped twice": lambda device: envs.TransformedEnv(game(device), envs.StepCounter(), auto_unwrap=True),
    "nested": lambda device: envs.TransformedEnv(game(device), envs.StepCounter(), auto_unwrap=False),
    "moved later": moved_in_place,
    "simulator moved first": lambda device: envs.TransformedEnv(simulator(None).to(device), stack()),
    "frame skip": lambda device: envs.TransformedEnv(simulator(device, frame_skip=2), stack()),
    "cast first": lambda device: envs.TransformedEnv(
        simulator("cpu"), envs.Compose(envs.DeviceCastTransform(device), envs.DoubleToFloat())
    ),
    "cast appended": lambda device: game("cpu").append_transform(envs.DeviceCastTransform(device)),
    "batch on the device": lambda device: batched(functools.partial(game, None), device=device),
    "members on the device": lambda device: batched(closure(device)),
    "members from a creator": lambda device: batched(envs.EnvCreator(closure(device))),
    "members by argument": lambda device: batched(game, create_env_kwargs={"device": device}),
    "batch moved later": lambda device: batched(functools.partial(game, "cpu")).to(device),
    "transformed batch": lambda device: envs.TransformedEnv(batched(functools.partial(simulator, device)), stack()),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_env_gives_the_cpus_numbers_on_the_device(way):
    def program(device):
        env = WAYS[way](device)
        envs.check_env_specs(env, seed=None)
        assert env.device == env.action_spec.device == device
        return played(env, device), env.rollout(7, break_when_any_done=False)

    for rollout in both_ways(program):
        assert_on(rollout)


@pytest.mark.parametrize("start_method", [pytest.param("fork", marks=pytest.mark.forks), "spawn"], indirect=True)
def test_members_in_other_processes_stay_off_the_device(start_method):
    def program(device):
        env = envs.ParallelEnv(2, envs.EnvCreator(functools.partial(game, device)))
        env.set_seed(0)
        try:
            return [played(env, device)]
        finally:
            env.close()

    assert_on(*both_ways(program))


def test_transforms_base_env_and_state_are_as_the_program_wrote_them():
    def program(device):
        base, norm = simulator(device), envs.ObservationNorm(in_keys=["observation"])
        env = envs.TransformedEnv(base, envs.Compose(envs.DoubleToFloat(), norm))
        assert len(env.transform) == 2 and env.transform[-1] is norm and env.base_env is base
        assert isinstance(base, envs.GymEnv) and type(norm) is envs.ObservationNorm and not norm.initialized
        env.transform[-1].init_stats(20)
        other = envs.TransformedEnv(simulator(device), envs.ObservationNorm(0.0, 1.0, ["observation"]))
        return TensorDict(env.state_dict()), TensorDict(other.state_dict()), played(env, device)

    both_ways(program)


def test_running_statistics_are_read_from_the_object_that_the_program_holds():
    def program(device):
        env = envs.TransformedEnv(simulator(device), norm := envs.VecNormV2(["observation"]))
        env.rollout(10, break_when_any_done=False)
        return [norm.loc]

    both_ways(program)


def test_a_step_waits_once():
    with install():
        env, policy = game(DEVICE), player(DEVICE)
        data = env.reset()
        with traffic() as spent, torch.no_grad():
            for _ in range(20):
                _, data = env.step_and_maybe_reset(policy(data))
    assert spent["waits"] == 20


class Counting(envs.EnvBase):
    """The user's own simulator, which puts float64 on `self.device`."""

    def __init__(self, device="mps", weights=None):
        super().__init__(device=device)
        self.observation_spec = Composite(observation=Unbounded(2, dtype=torch.float32 if weights else torch.float64))
        self.action_spec, self.weights = Unbounded(1), weights

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        moved = (self.weights or torch.sin)(tensordict["observation"] + tensordict["action"])
        return self.observation_spec.zero().update_({"observation": moved}).update(self.full_reward_spec.zero())

    def _set_seed(self, seed):
        pass


def test_the_users_own_simulator_gives_float32_however_it_is_told_the_device():
    with install():
        for env in (Counting(), Counting("mps"), Counting(device=DEVICE), Wide().to(DEVICE)):
            assert_on(env.rollout(3))
        assert Counting("cpu").rollout(3)["observation"].dtype == torch.float64


def test_a_simulator_with_a_network_goes_to_the_device_as_in_stock_torchrl():
    with install():
        given, moved = Counting(weights=torch.nn.Linear(2, 2).to(DEVICE)), Counting("cpu", torch.nn.Linear(2, 2))
        for env in (given, moved.to(DEVICE)):
            assert type(env) is Counting and env.weights.weight.is_mps
            assert_on(env.rollout(3))


@pytest.mark.parametrize("when", ["at once", "later", "before the move"])
def test_a_transform_with_weights_runs_on_the_device_where_the_learner_has_them(when):
    def program(device):
        encoder = TensorDictModule(torch.nn.Linear(9, 9), ["observation"], ["observation"])
        encode = ModuleTransform(module=encoder, no_grad=True)
        first = stack()
        if when == "at once":
            first.append(encode)
        env = envs.TransformedEnv(simulator(None if when == "before the move" else device), first)
        if when != "at once":
            env.append_transform(encode)
        env.to(device)
        assert encoder.module.weight.device == device and len(env.transform) == 4
        return [played(env, device, steps=4)]

    assert_on(*both_ways(program, 1e-5))


def test_an_env_on_the_cpu_is_left_as_it_is():
    with install():
        made = [game(None), batched(functools.partial(game, "cpu")), envs.GymEnv(GAME).to(CPU)]
    assert [type(env) for env in made] == [envs.TransformedEnv, envs.SerialEnv, envs.GymEnv]
    assert made[2].reset()["observation"].dtype == torch.float64 and made[1].create_env_fn[0].func is game


@pytest.mark.parametrize("part", [lambda env: env, lambda env: env.transform[0]], ids=["env", "normaliser"])
def test_a_program_loads_its_own_checkpoint_onto_mps_with_all_its_digits(part, tmp_path):
    def make():
        stack = envs.Compose(envs.ObservationNorm(in_keys=["observation"]), envs.DoubleToFloat())
        env = envs.TransformedEnv(envs.GymEnv("Hopper-v5", device=DEVICE), stack)
        env.transform[0].init_stats(20)
        return env

    with install():
        first, second = make(), make()
        torch.save({"state": part(first).state_dict(), "weight": torch.ones(1)}, tmp_path / "saved.pt")
        saved = torch.load(tmp_path / "saved.pt", map_location=DEVICE)
        part(second).load_state_dict(saved["state"])
        assert saved["weight"].is_mps and second.rollout(2)["observation"].is_mps
    assert torch.equal(second.transform[0].loc, first.transform[0].loc)
