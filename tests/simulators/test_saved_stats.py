"""A ready env's state dict holds the statistics of Gymnasium's own normalisers."""

import io

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from kit import collecting, ready
from walk import Walk, normalising


def statistics(env):
    def read(simulator):
        found = [simulator.get_wrapper_attr(name) for name in ("obs_rms", "return_rms")]
        return [(np.ravel(rms.mean).tolist(), np.ravel(rms.var).tolist(), rms.count) for rms in found]

    return env.map_simulators(read)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.processes
@pytest.mark.parametrize("batch", [{}, {"num_envs": 3}, {"num_envs": 3, "processes": 2}], ids=str)
def test_each_simulator_gets_its_own_statistics_back(batch):
    first, second = (ready(normalising, **batch) for _ in range(2))
    first.rollout(20, break_when_any_done=False)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert statistics(second) == statistics(first)


@pytest.mark.processes
def test_the_statistics_outlive_a_closed_batch_and_are_pooled_for_one_env():
    env = ready(normalising, num_envs=2, processes=2)
    with collecting(env, frames_per_batch=200) as collector:
        collector.next()
        saved = collector.state_dict()["env_state_dict"]
    torch.testing.assert_close(env.state_dict(), saved, rtol=0, atol=0)
    single = ready(wrapper := wrappers.NormalizeObservation(Walk()))
    single.load_state_dict(saved)
    assert wrapper.obs_rms.mean == pytest.approx(saved["gymnasium.obs_rms.mean"].mean(0).numpy())
    assert wrapper.obs_rms.var[1] == pytest.approx(1, abs=0.3)


def test_a_vector_envs_own_wrapper_is_saved_too():
    first, second = (wrappers.vector.NormalizeReward(gymnasium.vector.SyncVectorEnv([Walk] * 2)) for _ in range(2))
    (env := ready(first)).rollout(9, break_when_any_done=False)
    ready(second).load_state_dict(env.state_dict())
    assert (second.return_rms.var, second.return_rms.count) == (first.return_rms.var, first.return_rms.count)


@pytest.mark.usefixtures("start_method")
def test_workers_report_their_statistics_and_take_loaded_ones():
    env = ready(normalising)
    with collecting(env, frames_per_batch=120, num_collectors=2) as collector:
        collector.next()
        state = env.state_dict()
        assert state["gymnasium.obs_rms.frames"] > 60 and state["gymnasium.obs_rms.mean"][0, 1] > 4
        env.load_state_dict(state | {"gymnasium.obs_rms.frames": torch.tensor([1e6])})
        collector.next()
        counts = collector.map_simulators(lambda simulator: simulator.get_wrapper_attr("obs_rms").count)
        assert min(counts) > 1e6


def test_an_older_state_loads_and_one_that_does_not_fit_is_refused():
    env = ready(normalising)
    env.rollout(3)
    before = statistics(env)
    env.load_state_dict(ready(Walk).state_dict())
    with pytest.raises(ValueError, match="this env has no such wrapper"):
        ready(Walk).load_state_dict(env.state_dict())
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        env.load_state_dict(ready(wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))).state_dict())
    assert statistics(env) == before


@pytest.mark.processes
def test_a_batch_that_is_closed_after_an_error_keeps_its_statistics():
    env = ready(normalising, num_envs=2, processes=2)
    env.rollout(3)
    saved = env.state_dict()
    with pytest.raises(ZeroDivisionError):  # This leaves the helper's answer unread.
        env.map_simulators(lambda simulator, divisor: 1 / divisor, [0, 1])
    env.close()
    torch.testing.assert_close(env.state_dict(), saved, rtol=0, atol=0)
