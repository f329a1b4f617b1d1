import csv
import errno
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from device import NAME
from kit import ROUNDING

from mps_transforms._cli.main import main
from mps_transforms._ppo import load_policy, metrics
from mps_transforms._ppo.settings import PRESETS
from mps_transforms._ppo.training import Training


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ppo(*arguments):
    try:
        return main(["ppo", "--device", NAME, "--frames", "64", "--processes", "1", *arguments])
    except SystemExit as stop:
        return stop.code


def saved(folder="runs/ppo"):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def test_it_learns_an_easy_env_and_writes_its_files(capsys):
    assert ppo("--env", "CartPole-v1", "--frames", "4k", "--envs", "4") == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"on {NAME}" in lines[0] and "4000/4000" in lines[-2]
    assert float(lines[-1].split()[-1]) > 100  # Random actions last about 22 steps.
    rows = list(csv.DictReader(Path("runs/ppo/metrics.csv").read_text().splitlines()))
    assert [int(row["frames"]) for row in rows] == [1000, 2000, 3000, 4000]
    assert float(rows[-1]["mean_return"]) > 2 * float(rows[0]["mean_return"])
    assert list(rows[0])[:4] == ["frames", "mean_return", "episodes", "loss"] and rows[0].pop("eval_return") == ""
    assert all(map(float, rows[0].values()))
    assert Path("runs/ppo/curve.png").read_bytes().startswith(b"\x89PNG")
    assert saved()["format_version"] == 3


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize(
    "arguments",
    [
        *("--act-on device", "--workers 2 --envs 2", "--env FrozenLake-v1 --envs 2", "--env Blackjack-v1 --envs 2"),
        *(
            "--env Hopper-v5 --envs 2 --envpool",
            "--preset wide --envs 2 --workers 2",
            "--preset wide --env FrozenLake-v1 --envs 4",
        ),
    ],
)
def test_other_placements_and_spaces_train(arguments):
    assert ppo(*arguments.split()) == 0
    assert saved()["frames"] == 64 and saved()["optimizer"]["state"][0]["step"] == 10


def test_a_seed_repeats_and_a_new_run_never_overwrites_unasked(capsys):
    assert ppo() == ppo() == 0
    torch.testing.assert_close(saved("runs/ppo")["actor"], saved("runs/ppo-2")["actor"], rtol=0, atol=ROUNDING)
    assert ppo("--out", "runs/ppo", "--seed", "1") == 1 and "--overwrite" in capsys.readouterr().err
    assert saved()["settings"]["seed"] == 0
    assert ppo("--out", "runs/ppo", "--seed", "1", "--overwrite") == 0 and saved()["settings"]["seed"] == 1


def test_resume_continues_with_the_same_statistics_and_optimiser(capsys):
    ppo("--env", "InvertedPendulum-v5")
    first = saved()
    assert ppo("--resume", "--frames", "128") == 0
    second = saved()
    torch.testing.assert_close(second["env"], first["env"], rtol=0, atol=0)
    assert [row["frames"] for row in metrics.read(Path("runs/ppo/metrics.csv"), 128)] == [64, 128]
    assert second["optimizer"]["state"][0]["step"] == 20
    assert ppo("--resume", "--env", "CartPole-v1") == 1 and "trained on InvertedPendulum-v5" in capsys.readouterr().err


@pytest.mark.parametrize("hidden", [["8,4"], ["8", "4"], ["[8,", "4]"]], ids=str)
def test_options_override_their_preset_and_are_saved(hidden):
    assert ppo("--preset=wide", "--envs=2", "--batch=32", "--minibatch=8", "--epochs=3", "--hidden", *hidden) == 0
    settings = saved()["settings"]
    assert [settings[name] for name in ("envs", "batch", "hidden", "lr")] == [2, 32, (8, 4), PRESETS["wide"]["lr"]]
    assert saved()["optimizer"]["state"][0]["step"] == 2 * 3 * 4 and saved()["critic"]["2.weight"].shape == (4, 8)


def test_a_resumed_run_keeps_its_options_and_its_running_statistics(capsys):
    assert ppo(*(options := ["--preset=wide", "--envs=2", "--batch=32", "--epochs=1", "--hidden=8"])) == 0
    assert ppo("--resume", "--frames", "96", "--lr", "1e-5") == ppo("--resume", *options, "--frames", "128") == 0
    assert saved()["returns"]["count"] == 128 and saved()["optimizer"]["state"][0]["step"] == 4
    assert saved()["optimizer"]["param_groups"][0]["lr"] < 1e-5
    assert ppo("--resume", "--hidden", "8,8") == ppo("--resume", "--preset", "tutorial") == 1
    assert re.search("with --hidden 8\\. .*with --preset wide\\. ", capsys.readouterr().err, re.DOTALL)


@pytest.mark.parametrize(("package", "option"), [("envpool", "--envpool"), ("tensorboard", "--logger=tensorboard")])
def test_a_missing_package_is_one_line_with_the_fix(package, option, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert ppo(option) == 1 and not Path("runs").exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert f"pip install {package}" in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env CartPol-v1", "Did you mean"),
        ("--env Blackjack-v1 --envpool", "(3,)} and Gymnasium's {'observation': (45,)}"),
        ("--device msp", "Unknown device 'msp'"),
        ("--frames 0", "whole number"),
        ("--frames lots", "whole number"),
        ("--frames 50.000", "whole number"),
        ("--seed -1", "whole number"),
        ("--resume", "no runs/ppo/checkpoint.pt"),
        ("--workers 1 --act-on device" if NAME != "cpu" else "--workers -1", "orkers"),
        ("--compile --act-on device", "--compile"),
        ("--out /dev/null", "is a file"),
        ("--lr 0,001", "such as 0.0003"),
        ("--lr nan", "such as 0.0003"),
        ("--epochs 0", "whole number"),
        ("--hidden 256x3", "such as 256,128,64"),
        ("--hidden 1,024", "such as 256,128,64"),
        ("--hidden 99999", "such as 256,128,64"),
        ("--minibatch 2048", "Raise --batch"),
        ("--preset huge", "'wide'"),
        ("--env Unpooled-v0 --envpool", "EnvPool has no"),
        ("--logger mlflow", "'tensorboard'"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(arguments, message, capsys, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Unpooled-v0", gymnasium.spec("CartPole-v1"))
    assert ppo(*arguments.split()) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("runs").exists()


def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    ppo()
    before = {path.name: path.read_bytes() for path in Path("runs/ppo").iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    assert ppo("--resume", "--frames", "128") == 1 and "No space left" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in Path("runs/ppo").iterdir()} == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.processes
def test_a_stopped_run_leaves_a_whole_checkpoint(stop):
    command = [sys.executable, "-m", "mps_transforms", "ppo", "--device", NAME]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        # The kill aims at the moment when the second checkpoint is half written.
        awaited = ["metrics.csv", ".checkpoint.pt.partial"][: 1 + (stop == signal.SIGKILL)]
        for name in awaited:
            while not Path("runs/ppo", name).exists() and process.poll() is None:
                time.sleep(0.0005)
        process.send_signal(stop)
        errors = process.stderr.read().splitlines()
    if stop == signal.SIGINT:
        assert (process.returncode, errors) == (
            130,
            ["Stopped. To continue: mps-transforms ppo --resume --out runs/ppo"],
        )
    frames = saved()["frames"]
    assert ppo("--resume", "--frames", str(frames + 64)) == 0 and saved()["frames"] > frames


def files():
    return {path.name: path.read_bytes() for path in Path("runs/ppo").iterdir()}


@pytest.mark.parametrize("batches", [0, 1])
def test_a_run_is_replaced_only_by_a_trained_batch_and_takes_its_curve_along(batches, monkeypatch, capsys):
    def advance(training, stock=Training.advance):
        if len(training.metrics) == batches:
            raise KeyboardInterrupt
        return stock(training)

    ppo()
    before = files()
    monkeypatch.setattr(Training, "advance", advance)
    assert ppo("--overwrite", "--seed", "1", "--batch", "32") == 130
    assert ("--resume" in capsys.readouterr().err) == bool(batches)
    if batches:
        assert (saved()["settings"]["seed"], saved()["frames"], "curve.png" in files()) == (1, 32, False)
    else:
        assert files() == before


class Endless(gymnasium.Env):
    """Its reward is 1 until step `until`, from which on the `spoilt` output is NaN."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, spoilt=None, until=1020):
        self.spoilt, self.until, self.steps = spoilt, until, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        outputs = {"observation": 0.0, "reward": 1.0} | ({self.spoilt: np.nan} if self.steps > self.until else {})
        return np.float32([outputs["observation"]]), outputs["reward"], False, False, {}


def register(monkeypatch, limit=None, **options):
    spec = gymnasium.envs.registration.EnvSpec("Endless-v0", Endless, max_episode_steps=limit, kwargs=options)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return "--env", spec.id, "--hidden", "4", "--epochs", "1"


@pytest.mark.parametrize(("limit", "length"), [(30, 30), (None, 20)])
def test_an_episode_ends_at_the_envs_own_limit_or_is_said_to_be_cut(limit, length, monkeypatch, capsys):
    monkeypatch.setattr(load_policy, "MAX_STEPS", 20)
    for command in (lambda: ppo(*register(monkeypatch, limit)), lambda: main(["play", "runs/ppo", "--episodes=1"])):
        assert command() == 0
        printed = capsys.readouterr().out
        assert f" {length}.0" in printed.splitlines()[-1] and ("cut at 20 steps" in printed) == (limit is None)


@pytest.mark.parametrize("spoilt", ["observation", "reward"])
def test_a_nan_from_the_env_is_blamed_on_the_env(spoilt, monkeypatch, capsys):
    assert ppo(*register(monkeypatch, spoilt=spoilt)) == 1 and saved()["frames"] == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"Endless-v0 gave .*{spoilt} that is NaN", line) and "--lr" not in line


def test_a_nan_from_the_learner_is_blamed_on_the_rate(monkeypatch, capsys):
    ppo(*register(monkeypatch, 5))
    (state := saved())["critic"]["0.weight"].fill_(torch.nan)
    torch.save(state, "runs/ppo/checkpoint.pt")
    assert ppo("--resume", "--frames", "128") == 1 and "lower --lr" in capsys.readouterr().err
