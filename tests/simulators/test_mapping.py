"""`map_simulators` of an env and of a collector."""

import os
import threading
from pathlib import Path

import envpool
import gymnasium
import pytest
import torch
from device import DEVICE
from kit import Wide, collecting, ready
from torchrl.envs import GymWrapper, ParallelEnv, StepCounter
from walk import Walk, set_level

ENVS = {
    "one env": lambda: ready(Walk),
    "one process": lambda: ready(Walk, num_envs=3),
    "two processes": lambda: ready(Walk, num_envs=3, processes=2),
    "TorchRL's envs": lambda: ready(lambda: GymWrapper(Walk()), num_envs=3),
    "a vector env": lambda: ready(gymnasium.vector.SyncVectorEnv([Walk] * 3)),
}
pytestmark = pytest.mark.processes


def levels_in(batch, count):
    return batch["next", "observation"][..., 0].reshape(count, -1).unique(dim=1).flatten().tolist()


@pytest.mark.parametrize("name", ENVS)
def test_an_edit_reaches_each_simulator_from_the_next_step_on(name):
    env = ENVS[name]()
    levels = [1.0, 2.0, 3.0][: env.numel()]
    with collecting(env, frames_per_batch=12) as collector:
        collector.next()
        env.map_simulators(set_level, torch.tensor(levels, device=DEVICE))
        assert levels_in(collector.next(), len(levels)) == levels
        assert collector.map_simulators(lambda simulator, a, b: simulator.level + a * b, levels, levels) == [
            level + level**2 for level in levels
        ]


def test_a_simulator_that_is_not_gymnasiums_is_the_torchrl_env():
    assert ready(simulator := Wide()).map_simulators(lambda each: each is simulator) == [True]


@pytest.mark.parametrize("name", ["one env", "two processes"])
@pytest.mark.parametrize("values", [[1.0, 2.0], 1.0, "abc", torch.tensor(1.0)], ids=repr)
def test_a_wrong_number_of_values_is_refused_and_changes_nothing(name, values):
    env = ENVS[name]()
    with pytest.raises(ValueError, match=f"one item for each of the {env.numel()} simulators"):
        env.map_simulators(set_level, values)
    assert set(env.map_simulators(lambda simulator: simulator.level)) == {0}


def test_a_function_that_can_not_be_sent_changes_nothing_and_an_error_has_its_traceback():
    env, lock = ENVS["two processes"](), threading.Lock()
    with pytest.raises(TypeError, match="can't send"):
        env.map_simulators(lambda simulator: lock and set_level(simulator, 1.0))
    with pytest.raises(ZeroDivisionError) as caught:
        env.map_simulators(lambda simulator, divisor: 1 / divisor, [1, 1, 0])
    assert "in <lambda>" in caught.value.__notes__[0]
    assert env.map_simulators(lambda simulator: simulator.level) == [0, 0, 0]


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: envpool.make_gymnasium("CartPole-v1", num_envs=2), "no Python simulator"),
        (lambda: ParallelEnv(1, lambda: GymWrapper(Walk())), "ParallelEnv keeps its simulators"),
    ],
)
def test_simulators_that_are_out_of_reach_are_named(make, cause):
    env = ready(make())
    with pytest.raises(TypeError, match=cause):
        env.map_simulators(print)
    env.close(raise_if_closed=False)


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"backend": "ray"}, marks=pytest.mark.xdist_group("ray"))], ids=["processes", "ray"]
)
def test_a_collector_reaches_the_simulators_of_its_workers(options, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)  # So that Ray can import `walk`.
    env, levels = ready(Walk, num_envs=2, info="steps"), [1.0, 2.0, 3.0, 4.0]
    with collecting(env, frames_per_batch=12, num_collectors=2, **options) as collector:
        collector.next()
        with pytest.raises(ValueError, match="each of the 4 simulators"):
            collector.map_simulators(set_level, levels[:2])
        with pytest.raises(KeyError, match="lever") as caught:
            collector.map_simulators(lambda simulator: {}["lever"])
        assert "collector worker 0" in caught.value.__notes__[0]
        collector.map_simulators(set_level, levels)
        assert collector.map_simulators(lambda simulator: simulator.level) == levels
        batch = collector.next()
        assert sorted(batch["next", "observation"][..., 0].unique().tolist()) == levels
        assert batch["next", "info", "steps"].unique().tolist() == [1, 2, 3]
        with pytest.warns(UserWarning, match="collector.map_simulators"):
            env.map_simulators(id)


@pytest.mark.usefixtures("start_method")
def test_workers_that_do_not_wait_take_an_edit_after_the_batch_in_hand():
    with collecting(ready(Walk), frames_per_batch=4, num_collectors=1, sync=False) as collector:
        batches = [collector.next()]
        collector.map_simulators(set_level, [2.0])
        batches += [collector.next(), collector.next()]
    assert levels_in(batches[-1], 1) == [2]
    assert torch.cat(batches)["next", "done"].flatten().tolist() == [False, False, True] * 4  # No frame is dropped.


@pytest.mark.usefixtures("start_method")
def test_new_workers_never_drop_an_edit_in_silence():
    env = ready(Walk)
    env.map_simulators(set_level, [1.0])
    with collecting(env, frames_per_batch=3, num_collectors=1) as collector:
        assert levels_in(collector.next(), 1) == [1]
        collector.map_simulators(set_level, [2.0])
        env.append_transform(StepCounter())
        with pytest.raises(RuntimeError, match=r"Call collector\.map_simulators again"):
            collector.next()
        collector.map_simulators(set_level, [2.0])
        assert levels_in(collector.next(), 1) == [2]


@pytest.mark.parametrize("make", [lambda: ready(Walk, num_envs=2), lambda: ready("Hopper-v5")], ids=["batch", "MuJoCo"])
def test_workers_that_would_be_built_without_an_edit_are_refused(make):
    env = make()
    env.map_simulators(set_level, [1.0] * env.numel())
    with pytest.raises(ValueError, match="Make the collector first"), collecting(env, num_collectors=1):
        pass
