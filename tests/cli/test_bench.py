import json
import re

import pytest
import torch
from device import NAME, SOFTWARE
from kit import linear_policy

from mps_transforms import make_collector, mps_ready
from mps_transforms._cli.bench import smallest_winning_size
from mps_transforms._cli.main import main


@pytest.mark.processes
def test_it_times_each_placement_and_prints_code_that_runs(tmp_path, capsys):
    arguments = ["--env", "Pendulum-v1", "--envs", "2", "--frames", "8", "--repeats", "2", "--device", NAME]
    assert main(["bench", *arguments, "--minibatch", "16", "4", "--json", str(tmp_path / "times.json")]) == 0
    report, printed = json.loads((tmp_path / "times.json").read_text()), capsys.readouterr().out
    assert len(report["seconds"]) == (1 if NAME == "cpu" else 3) and all(name in printed for name in report["seconds"])
    assert all(0 < t["min"] <= t["median"] <= t["max"] for each in report["seconds"].values() for t in each.values())
    assert report["machine"]["torch"] in torch.__version__ and report["machine"]["processor"]
    assert ("times mean nothing" in printed) == SOFTWARE
    assert list(report["step_seconds"]) == ["4", "16"] and set(report["step_seconds"]["4"]) == {"cpu", NAME}
    assert re.search("learns faster than|no device here", printed)
    names = {"make_collector": make_collector, "mps_ready": mps_ready, "policy": linear_policy(3)}
    exec(printed.splitlines()[-1].strip(), names)
    assert names["collector"].next().numel() == 8


@pytest.mark.parametrize(("device", "size"), [([3, 1, 1], 2), ([1, 3, 1], 4), ([1, 1, 1], 1), ([1, 1, 2], None)])
def test_the_device_smallest_winning_size_the_size_after_which_it_never_loses(device, size):
    steps = {2**i: {"cpu": {"median": 2}, "mps": {"median": seconds}} for i, seconds in enumerate(device)}
    assert smallest_winning_size(steps, "mps") == size


OWN = """
from kit import acting, tutorial_actor
from torch import nn
from torchrl.envs import GymEnv

def env():
    return GymEnv("Pendulum-v1")

def both():
    return (made := env()), tutorial_actor(made, "cpu")

def fixed():
    return env(), acting(lambda observation: observation[:1])

def broken():
    raise KeyError("no such robot")
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_setup.py").write_text(OWN)


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize(("make", "learner"), [("my_setup:both", "your policy"), ("my_setup:env", "PPO's actor")])
def test_it_takes_the_users_own_env_and_policy(make, learner, capsys):
    assert main(["bench", "--make", make, "--device", NAME, "--frames=8", "--repeats=2", "--minibatch=32"]) == 0
    assert re.search(f"minibatch of 32 .*An update is {learner}", capsys.readouterr().out, re.DOTALL)


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env Nope-v0", "Nope"),
        ("--json /no/such/file", "folder"),
        ("--make Hopper-v5", "goes in --env"),
        ("--make my_setup:nope", "Can't import"),
        ("--make my_setup:both --envs 4", "Leave --envs"),
        ("--make my_setup:fixed", "nothing to learn"),
        ("--make my_setup:broken", "no such robot"),
    ],
)
def test_bad_input_is_one_line(arguments, message, capsys):
    assert main(["bench", "--device", NAME, *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
