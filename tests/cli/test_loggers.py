import csv
import os
import subprocess
import sys

import pytest
from device import NAME
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mps_transforms._cli.main import main

OPTIONS = ["ppo", "--env", "CartPole-v1", "--device", NAME, "--batch", "64", "--hidden", "8", "--epochs", "1"]


def rows(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def test_tensorboard_shows_the_metrics_of_a_run_that_replaced_another_and_was_resumed(tmp_path):
    options = [*OPTIONS, "--out", str(tmp_path)]
    assert main([*options, "--frames", "192", "--logger", "tensorboard"]) == 0
    assert main([*options, "--frames", "64", "--logger", "tensorboard", "--overwrite", "--seed", "1"]) == 0
    assert main([*options, "--frames", "128", "--resume"]) == 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in list(rows(tmp_path)[0])[1:-1]:
        expected = [(int(row["frames"]), pytest.approx(float(row[name]), rel=1e-5)) for row in rows(tmp_path)]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


@pytest.mark.processes
def test_wandb_offline_gets_the_metrics(tmp_path):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    options = [*OPTIONS, "--frames", "128", "--logger", "wandb", "--out", str(tmp_path)]
    subprocess.run([sys.executable, "-m", "mps_transforms", *options], env=variables, check=True)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(row[name].encode() in log.read_bytes() for row in rows(tmp_path) for name in ("kl", "value_loss"))
