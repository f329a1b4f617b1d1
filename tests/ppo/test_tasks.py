"""`ppo` and `play` on the user's own env: its module, its arguments and its spaces."""

import csv
import json
import sys

import gymnasium
import numpy as np
import pytest
import torch
from device import DEVICE, NAME, traffic

from mps_transforms import export_policy, load_policy
from mps_transforms._cli.main import main
from mps_transforms._ppo.settings import merged_settings
from mps_transforms._ppo.training import Training

TASKS = """
import gymnasium, numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

class Task(gymnasium.Env):
    def __init__(self, sees, does, prize=1.0, label=None):
        self.observation_space, self.action_space, self.prize = sees, does, prize
    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed) if seed is not None else None
        return self.observation_space.sample(), {}
    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype)), action
        return self.observation_space.sample(), self.prize, False, False, {}

vector, image = Box(-1, 1, (3,), np.float64), Box(0, 255, (50, 60, 3), np.uint8)
for name, sees, does in [
    ("Vector", vector, Box(-1, 1, (2,))),
    ("Mixed", Dict(arm=Dict(at=vector), room=Discrete(3), time=Box(0, 9, ()), view=image), Box(-1, 1, (2,))),
    ("Image", image, Discrete(3)),
    ("Planes", Box(0, 1, (2, 7, 7)), MultiDiscrete([2, 3])),
    ("Grey", Box(0, 255, (9, 9), np.uint8), MultiBinary(2)),
    ("Table", Box(-1, 1, (2, 3)), Discrete(2)),
    ("Cell", Discrete(5), Discrete(3)),
]:
    gymnasium.register(f"{name}-v0", Task, max_episode_steps=5, kwargs={"sees": sees, "does": does})
"""
SHORT = ["--frames", "16", "--batch", "16", "--epochs", "1", "--hidden", "4", "--device", NAME]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "tasks.py").write_text(TASKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    monkeypatch.setattr("mps_transforms._ppo.environment.STATS_FRAMES", 20)
    known = set(gymnasium.registry)
    yield
    sys.modules.pop("tasks", None)
    for name in set(gymnasium.registry) - known:
        del gymnasium.registry[name]


def train(name, *options):
    return main(["ppo", "--env", f"tasks:{name}-v0", "--out", "run", *SHORT, *options])


@pytest.mark.parametrize("name", ["Mixed", "Image", "Planes", "Grey", "Table", "Cell"])
def test_each_space_trains_resumes_plays_and_exports(name, capsys):
    assert train(name, "--envs", "2", "--processes", "1", "--preset", "wide", "--eval-every", "8") == 0
    assert main(["ppo", "--resume", "--out", "run", "--frames", "32", "--processes", "1"]) == 0
    assert main(["play", "run", "--best", "--episodes", "1"]) == 0 and "return 5.0" in capsys.readouterr().out
    env, policy = load_policy("run", DEVICE)
    raw = []
    for each in (env.base_env, env):
        each.set_seed(0)
        raw.append(each.reset())
    given = {key if isinstance(key, str) else "_".join(key): raw[0][key] for key in policy.in_keys}
    program, action = export_policy(env, policy).module(), policy(raw[1])["action"].cpu()
    torch.testing.assert_close(program(**given), action, atol=1e-4, rtol=1e-4)
    twice = program(**{key: torch.stack([value] * 2) for key, value in given.items()})
    torch.testing.assert_close(twice[1], action, atol=1e-4, rtol=1e-4)


@pytest.mark.only_on("mps")
@pytest.mark.parametrize("name", ["Mixed", "Planes"])
def test_the_learner_waits_twice_and_images_reach_the_device_as_bytes(name):
    sys.path.insert(0, ".")
    with Training(
        merged_settings({"env": f"tasks:{name}-v0", "batch": 16, "minibatch": 4, "hidden": (4,)}), DEVICE
    ) as run:
        batch = run._collector.next()
        with traffic() as spent:
            run.agent.learn(batch)
        log_prob = run.agent.loss_terms(run.agent.prepare_frames(run._collector.next())).log_ratio
    assert spent["waits"] == 2 and log_prob.abs().max() < 1e-3
    assert name == "Planes" or (batch["view"].dtype, batch["view"].device) == (torch.uint8, DEVICE)


@pytest.mark.processes
def test_helpers_find_the_module_and_train_as_one_process_does():
    weights = []
    for processes in "12":
        assert train("Vector", "--envs", "2", "--processes", processes, "--overwrite") == 0
        weights.append(torch.load("run/checkpoint.pt")["actor"])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("a b", "a b"),
        ("true", True),
        ("None", None),
        ("1e-3", 0.001),
        ("[1, true]", [1, True]),
        ("'7'", "7"),
        ("__import__('os').mkdir('ran')", "__import__('os').mkdir('ran')"),
        ("a=b", "a=b"),
        ("4x4", "4x4"),
        ("(1, 0)", [1, 0]),
        ("(9,81)", [9, 81]),
        ("[1,2]", [1, 2]),
        ("1,2,3", [1, 2, 3]),
        ("0.5,1.5", [0.5, 1.5]),
        ("'1,000'", "1,000"),
        ("red,green", "red,green"),
    ],
)
def test_arguments_are_literals_that_are_saved_and_reach_every_env(typed, value, tmp_path, capsys):
    assert train("Vector", "--env-arg", "prize=2", "--env-arg", f"label={typed}", "--gamma", "0.5") == 0
    settings = json.loads((tmp_path / "run" / "settings.json").read_text())
    assert (settings["env_args"], settings["gamma"]) == ({"prize": 2, "label": value}, 0.5)
    assert "episodes: 10.0" in capsys.readouterr().out and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("typed", "as_number", "as_tuple"),
    [
        ("1,000", "x=1000 or x=1.0", "(1, 0)"),
        ("1,050", "x=1050 or x=1.05", "(1, 50)"),
        ("9,81", "x=9.81", "(9, 81)"),
        ("-9,81", "x=-9.81", "(-9, 81)"),
        ("0,001", "x=0.001", "(0, 1)"),
        (",5", "x=0.5", "(0, 5)"),
        ("1,5e-3", "x=0.0015", "(1, 5e-3)"),
        ("1,000.5", "x=1000.5", "(1, 0.5)"),
        ("1.000,5", "x=1000.5", "(1.000, 5)"),
        ("1 000,5", "x=1000.5", "(1000, 5)"),
        ("1,000,000", "x=1000000", "(1, 0, 0)"),
        ("1,00,000", "x=100000", "(1, 0, 0)"),
    ],
)
def test_a_value_that_may_be_a_number_with_a_comma_is_refused_with_both_spellings(typed, as_number, as_tuple, capsys):
    with pytest.raises(SystemExit, match="2"):
        train("Vector", "--env-arg", f"x={typed}")
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Write {as_number} for a number, or 'x={as_tuple}' for a tuple" in line


@pytest.mark.parametrize(
    "options",
    [
        "--env-arg prize",
        "--env-arg prize=[1,",
        "--env-arg prize={1}",
        "--gamma 99",
        "--gae-lambda nan",
        "--clip 0",
        "--entropy -1",
        "--eval-every 0.5",
        "--processes many",
    ],
)
def test_a_bad_option_is_named(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        train("Vector", *options.split())
    assert f"argument {options.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--env-arg price=1", "unexpected keyword argument 'price'"),
        ("--env tasks.py:Vector-v0", "write --env envs.maze:Id-v0"),
        ("--env absent:Vector-v0", "No module named 'absent'"),
        ("--processes 2", "needs as many --envs"),
    ],
)
def test_so_is_the_cause_when_the_env_can_not_be_made(options, cause, capsys, tmp_path):
    assert train("Vector", *options.split()) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("module", "where"), [("sent", "run"), ("run.sent", "."), ("link.sent", "."), ("run", ".")])
def test_a_run_brings_no_code_unless_the_user_names_it(module, where, tmp_path, monkeypatch, capsys):
    assert train("Vector") == 0
    run, name = tmp_path / "run", f"{module}:Vector-v0"
    (tmp_path / "link").symlink_to(run)
    (run / ("__init__.py" if module == "run" else "sent.py")).write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    )
    saved = torch.load(run / "checkpoint.pt")
    torch.save(saved | {"settings": saved["settings"] | {"env": name}}, run / "checkpoint.pt")
    monkeypatch.chdir(where)
    monkeypatch.setattr(sys, "path_importer_cache", {})
    for command in (["play", str(run)], ["play", str(run / "checkpoint.pt")], ["ppo", "--resume", "--out", str(run)]):
        assert main(command) == 1 and f"--env {name}" in capsys.readouterr().err
    with pytest.raises(ValueError, match="the run's own folder"):
        load_policy(run)
    assert not (tmp_path / "ran").exists()
    assert main(["play", str(run), "--env", name, "--episodes", "1"]) == 0 and (tmp_path / "ran").exists()
    for each in (module, module.partition(".")[0]):
        sys.modules.pop(each, None)


def test_evaluating_keeps_the_best_checkpoint_and_leaves_training_as_it_was(tmp_path, capsys):
    common = ["ppo", "--env", "CartPole-v1", *SHORT, "--frames", "80", "--lr", "0.1", "--preset", "wide", "--envs", "1"]
    assert main([*common, "--out", "plain"]) == main([*common, "--out", "run", "--eval-every", "32"]) == 0
    torch.testing.assert_close(
        *(torch.load(f"{out}/checkpoint.pt")["actor"] for out in ("plain", "run")), rtol=0, atol=0
    )
    rows = csv.DictReader((tmp_path / "run" / "metrics.csv").read_text().splitlines())
    scores = {int(row["frames"]): float(row["eval_return"]) for row in rows if row["eval_return"]}
    assert list(scores) == [32, 64, 80] and torch.load("run/best.pt")["frames"] == max(scores, key=scores.get)
    capsys.readouterr()
    assert main(["play", "run", "--best"]) == 0 and f"episodes: {max(scores.values()):.1f}" in capsys.readouterr().out
    assert main(["play", "plain", "--best"]) == 1 and "Train with --eval-every" in capsys.readouterr().err
    assert main([*common, "--out", "run", "--overwrite"]) == 0 and not (tmp_path / "run" / "best.pt").exists()


@pytest.mark.parametrize("ending", ["", "4", "48,1.5,", "48,1,1,1,1,1,1,1,1,1,1,\n"])
def test_rows_are_added_and_one_that_a_kill_left_is_dropped(ending, tmp_path):
    assert train("Vector", "--frames", "32") == 0
    before = (table := tmp_path / "run" / "metrics.csv").read_text()
    table.write_text(before + ending)
    assert main(["ppo", "--resume", "--out", "run", "--frames", "64"]) == 0
    assert table.read_text().startswith(before) and "metrics" not in torch.load("run/checkpoint.pt")
    assert [line.partition(",")[0] for line in table.read_text().splitlines()[1:]] == ["16", "32", "48", "64"]


def test_weights_that_are_not_finite_are_refused(capsys):
    assert train("Vector") == 0
    next(iter((saved := torch.load("run/checkpoint.pt"))["actor"].values())).fill_(np.nan)
    torch.save(saved, "run/checkpoint.pt")
    assert main(["play", "run"]) == 1 and "NaN or infinite" in capsys.readouterr().err
