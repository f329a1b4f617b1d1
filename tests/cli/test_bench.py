import json

import pytest
import torch
from device import NAME, SOFTWARE
from kit import linear_policy

from mps_transforms import make_collector, mps_ready
from mps_transforms._cli.main import main


def test_it_times_each_placement_and_prints_code_that_runs(tmp_path, capsys):
    arguments = ["--env", "Pendulum-v1", "--envs", "2", "--frames", "8", "--repeats", "2", "--device", NAME]
    assert main(["bench", *arguments, "--json", str(tmp_path / "times.json")]) == 0
    report, printed = json.loads((tmp_path / "times.json").read_text()), capsys.readouterr().out
    assert len(report["seconds"]) == (1 if NAME == "cpu" else 3) and all(name in printed for name in report["seconds"])
    assert all(0 < t["min"] <= t["median"] <= t["max"] for each in report["seconds"].values() for t in each.values())
    assert report["machine"]["torch"] in torch.__version__ and report["machine"]["processor"]
    assert ("times mean nothing" in printed) == SOFTWARE
    names = {"make_collector": make_collector, "mps_ready": mps_ready, "policy": linear_policy(3)}
    exec(printed.splitlines()[-1].strip(), names)
    assert names["collector"].next().numel() == 8


@pytest.mark.parametrize(("arguments", "message"), [("--env Nope-v0", "Nope"), ("--json /no/such/file", "folder")])
def test_bad_input_is_one_line(arguments, message, capsys):
    assert main(["bench", "--device", NAME, *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
