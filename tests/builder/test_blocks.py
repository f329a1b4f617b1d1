"""`mps_ready(..., processes=k)`: the same batch from helpers, which fail clearly and leave nothing behind."""

import errno
import functools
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
from mps_transforms._builder.processes import fast_cores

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


def members(env):
    return [member._env for member in env.base_env._envs]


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
    (own, _), (pid, has_torch) = members(env)[0].facts(), members(env)[3].facts()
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

    pid, _ = members(env)[3].facts()
    monkeypatch.setattr(socket.socket, "shutdown", shut_down_as_on_macos)
    env.close()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("lean, threads", [(True, max(1, fast_cores() - 1)), (False, fast_cores())])
def test_pytorch_leaves_the_helpers_their_cores_while_they_step_at_once(env, lean, threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(fast_cores())
    collector, seen = make_collector(env, frames_per_batch=8, lean=lean), []
    members(env)[0].trouble = lambda: seen.append(sys.modules["torch"].get_num_threads()) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        collector.next()
    assert seen == [threads] and torch.get_num_threads() == fast_cores()


def test_an_attribute_is_set_and_read_where_the_env_lives(env):
    members(env)[3].unwrapped.pull = 0.0
    batch = make_collector(env, frames_per_batch=40).next().cpu()
    assert env.base_env.pull == [1, 1, 1, 0] and batch["place"][3].equal(batch["next", "place"][3])


def test_an_error_comes_with_its_traceback_and_the_env_goes_on(env):
    members(env)[2].trouble = lambda: {}["lever"]
    collector = make_collector(env, frames_per_batch=8)
    with pytest.raises(KeyError, match="lever") as caught:
        collector.next()
    assert "helper for envs 2 to 3" in caught.value.__notes__[0] and "in step" in caught.value.__notes__[0]
    assert collector.next().device == DEVICE


def test_a_dead_helper_is_named(env):
    pid = members(env)[2].facts()[0]
    members(env)[2].trouble = lambda: os._exit(3)
    with pytest.raises(RuntimeError, match=rf"envs 2 to 3 \(process {pid}\) has died with status 3"):
        make_collector(env, frames_per_batch=8).next()


def test_after_ctrl_c_no_late_answer_is_taken_for_a_new_one(env):
    def rollout():
        env.set_seed(0)
        torch.manual_seed(0)
        return make_collector(env, frames_per_batch=20).next()

    expected = rollout()
    members(env)[3].trouble = lambda: (os.kill(os.getppid(), signal.SIGINT), time.sleep(0.3))
    with pytest.raises(KeyboardInterrupt):
        rollout()
    assert_same(rollout(), expected)


def test_a_helper_ends_with_a_killed_parent():
    source = (
        "import os, psutil; from mps_transforms import mps_ready\n"
        "env = mps_ready('CartPole-v1', num_envs=2, processes=2, device='cpu')\n"
        "print(psutil.Process().children()[-1].pid, flush=True); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-E", "-c", source], capture_output=True, text=True, timeout=100)
    assert done.returncode == -9 and int(done.stdout)  # The helper held the output open as long as it lived.


@pytest.mark.usefixtures("start_method")
def test_a_worker_steps_its_own_copy_in_one_process(env):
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
