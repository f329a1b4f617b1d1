"""`mps_ready(..., num_envs=n)`: the same batch in any number of processes, whose helpers leave nothing behind."""

import errno
import functools
import importlib
import os
import signal
import socket
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from device import DEVICE, NAME
from kit import assert_same, ready
from torchrl import envs

from mps_transforms import diagnose, make_collector
from mps_transforms._simulators.processes import fast_cores

pytestmark = pytest.mark.processes


def game_class():
    class Game(gymnasium.Env):
        """As a class in the user's script, it is sent whole."""

        observation_space = gymnasium.spaces.Dict(
            place=gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64), room=gymnasium.spaces.Discrete(3, start=1)
        )
        action_space, pull, trouble = gymnasium.spaces.Discrete(3, start=-1), 1.0, None

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.place = self.np_random.normal(size=2)
            return {"place": self.place, "room": 1}, {}

        def step(self, action):
            if (trouble := self.trouble) is not None:
                self.trouble = None
                trouble()
            self.place = self.place + action * self.pull * self.np_random.random(2)
            return {"place": self.place, "room": action + 2}, self.place[0], self.np_random.random() < 0.2, False, {}

        def facts(self):
            return os.getpid(), "torch" in sys.modules

    return Game


def facts(env):
    """For each simulator, the id of its process and whether that has imported PyTorch."""
    return env.map_simulators(lambda game: game.facts())


def give_trouble(env, index, trouble):
    """Have one simulator call `trouble` in its next step."""
    troubles = [trouble if each == index else None for each in range(4)]
    env.map_simulators(lambda game, trouble: setattr(game, "trouble", trouble), troubles)


def experience(source, processes):
    stack = envs.StepCounter(4), envs.RewardSum()
    env = ready(source, *stack, num_envs=5, processes=processes, normalize=True, stats="running", seed=1)
    seen = [env.rollout(6, break_when_any_done=False)]
    for lean in (True, False):
        collector = make_collector(env, frames_per_batch=40, lean=lean)
        seen += [collector.next(), collector.next()]
        env.set_seed(7)
    state = env.state_dict()
    env.close()
    return seen, state


@pytest.mark.parametrize("source", ["InvertedPendulum-v5", "function", "registered"])
def test_the_batches_and_the_statistics_are_those_of_one_process(source, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Game-v0", gymnasium.envs.registration.EnvSpec("Game-v0", game_class()))
    source = {"function": game_class(), "registered": "Game-v0"}.get(source, source)
    batches, state = experience(source, 1)
    for processes in (3, "auto"):
        ours, our_state = experience(source, processes)
        for each, expected in zip(ours, batches, strict=True):
            assert_same(each, expected)
        torch.testing.assert_close(our_state, state, rtol=0, atol=0)


@pytest.fixture
def env():
    env = ready(game_class(), num_envs=4, processes=2)
    yield env
    env.close(raise_if_closed=False)


def is_idle(pid):
    """Whether the process uses next to no processor time. Its status won't do: on macOS that is always "running"."""
    process = psutil.Process(pid)
    before = process.cpu_times()
    time.sleep(0.5)
    after = process.cpu_times()
    return (after.user + after.system) - (before.user + before.system) < 0.02


def test_a_helper_has_no_torch_sleeps_between_batches_and_ends_with_its_env(env):
    (own, _), (pid, has_torch) = facts(env)[::3]
    assert own == os.getpid() != pid and not has_torch
    assert "as they are" not in diagnose(env, device=NAME).path
    deadline = time.monotonic() + 20
    while not is_idle(pid):
        assert time.monotonic() < deadline
    env.close()
    assert not psutil.pid_exists(pid)


def test_an_env_closes_when_its_helpers_socket_is_no_longer_connected(env, monkeypatch):
    def shut_down_as_on_macos(self, how):
        raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))

    pid, _ = facts(env)[3]
    monkeypatch.setattr(socket.socket, "shutdown", shut_down_as_on_macos)
    env.close()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("lean, threads", [(True, max(1, fast_cores() - 1)), (False, fast_cores())])
def test_pytorch_leaves_the_helpers_their_cores_while_they_step_at_once(env, lean, threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(fast_cores())
    collector, seen = make_collector(env, frames_per_batch=8, lean=lean), []
    give_trouble(env, 0, lambda: seen.append(sys.modules["torch"].get_num_threads()) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        collector.next()
    assert seen == [threads] and torch.get_num_threads() == fast_cores()


def test_an_error_comes_with_its_traceback_and_the_env_goes_on(env):
    give_trouble(env, 2, lambda: {}["lever"])
    collector = make_collector(env, frames_per_batch=8)
    with pytest.raises(KeyError, match="lever") as caught:
        collector.next()
    assert "helper for envs 2 to 3" in caught.value.__notes__[0] and "in step" in caught.value.__notes__[0]
    assert collector.next().device == DEVICE


def test_a_dead_helper_is_named(env):
    pid = facts(env)[2][0]
    give_trouble(env, 2, lambda: os._exit(3))
    with pytest.raises(RuntimeError, match=rf"envs 2 to 3 \(process {pid}\) has died with status 3"):
        make_collector(env, frames_per_batch=8).next()


def test_after_ctrl_c_no_late_answer_is_taken_for_a_new_one(env):
    def rollout():
        env.set_seed(0)
        torch.manual_seed(0)
        return make_collector(env, frames_per_batch=20).next()

    expected = rollout()
    give_trouble(env, 3, lambda: (os.kill(os.getppid(), signal.SIGINT), time.sleep(0.3)))
    with pytest.raises(KeyboardInterrupt):
        rollout()
    assert_same(rollout(), expected)


KILLS_ITSELF = """
import os, time
from mps_transforms import mps_ready

def work(simulator, is_in_the_helper):
    if is_in_the_helper:
        print(os.getpid(), flush=True)
        os.kill(os.getppid(), 9)
        time.sleep({seconds})

mps_ready("CartPole-v1", num_envs=2, processes=2, device="cpu").map_simulators(work, [False, True])
"""


@pytest.mark.parametrize("seconds", [0, 1000], ids=["idle", "stuck"])
def test_a_helper_ends_with_a_killed_parent(seconds):
    command = [sys.executable, "-E", "-c", KILLS_ITSELF.format(seconds=seconds)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == -9 and int(done.stdout)  # The helper held the output open as long as it lived.


@pytest.mark.usefixtures("start_method")
def test_a_worker_steps_its_own_batch_in_one_process(env):
    collector = make_collector(env, frames_per_batch=8, num_collectors=1)
    assert collector.next().numel() == 8
    collector.shutdown(close_env=False)
    assert env.rollout(2).shape[0] == 4


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("CartPole-v1", {"processes": 2}, "from 1 to num_envs, which is None"),
        ("CartPole-v1", {"processes": 3, "num_envs": 2}, "which is 2"),
        ("CartPole-v1", {"processes": "all", "num_envs": 2}, "must be 'auto'"),
        (lambda: envs.GymEnv("CartPole-v1"), {"processes": 2, "num_envs": 2}, "the function gives a GymEnv"),
    ],
)
def test_what_can_not_be_shared_is_refused(source, options, cause):
    with pytest.raises(ValueError, match=cause):
        ready(source, **options)


WINDY = """
import gymnasium, numpy as np, time
WIND = 0.0

class Windy(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))
    def reset(self, *, seed=None, options=None):
        return np.random.random(1) + WIND, {}
    def step(self, action):
        time.sleep(0.001)
        return self.reset()[0], 0.0, False, False, {}
"""


@pytest.fixture
def windy(tmp_path, monkeypatch):
    """A module that a helper can import. Its env draws from a global generator, and is slow enough for helpers."""
    (tmp_path / "windy.py").write_text(WINDY)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("windy")
    del sys.modules["windy"]


def process_count(env):
    return len(set(env.map_simulators(lambda simulator: os.getpid())))


def test_a_helper_that_would_build_another_env_is_refused_or_left_out(windy, caplog):
    assert process_count(ready(windy.Windy, num_envs=2, processes="auto")) == min(2, fast_cores())
    windy.WIND = 5.0
    with pytest.raises(ValueError, match=r"processes=2 can't be kept: a helper builds another env"):
        ready(windy.Windy, num_envs=2, processes=2)
    env = ready(windy.Windy, num_envs=2, processes="auto")
    assert process_count(env) == 1 and (env.reset()["observation"] >= 5).all()
    assert ("uses one process" in caplog.text) == (fast_cores() > 1)


def test_the_check_leaves_the_global_generators_alone(windy):
    np.random.seed(3)
    ready(windy.Windy, num_envs=2, processes=2)  # Seeding it resets this process's one env, which draws once.
    assert np.random.random() == np.random.RandomState(3).random(2)[1]


def test_an_env_that_does_not_repeat_itself_gets_the_helpers_that_are_asked_for(windy):
    def make():
        return gymnasium.wrappers.TransformReward(windy.Windy(), lambda reward: np.random.default_rng().random())

    assert process_count(ready(make, num_envs=2, processes=2)) == 2


def test_a_function_that_counts_its_calls_is_refused(windy):
    calls = []

    def make():
        calls.append(rank := len(calls))
        return gymnasium.wrappers.TransformReward(windy.Windy(), lambda reward: rank)

    with pytest.raises(ValueError, match="keeps state between its calls"):
        ready(make, num_envs=2, processes=2)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    "reach",
    [
        lambda env: env.model,
        lambda env: list(env.unwrapped),
        lambda env: env.unwrapped.envs[0],
        lambda env: env.get_attr("pull"),
        lambda env: setattr(env.unwrapped, "pull", 0.0),
        lambda env: env.map_simulators(lambda game: game),
    ],
)
def test_any_other_way_to_a_simulator_is_refused(reach, processes):
    env = ready(game_class(), num_envs=2, processes=processes)
    with pytest.raises((AttributeError, TypeError), match="map_simulators"):
        reach(env)
    env.close()


def test_a_closed_batch_starts_again_unless_that_would_lose_edits(env):
    env.close()
    assert env.rollout(2).shape[0] == 4
    env.map_simulators(lambda game: setattr(game, "pull", 0.0))
    env.close()
    with pytest.raises(RuntimeError, match="close_env=False"):
        env.rollout(2)
