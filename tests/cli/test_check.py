"""`mps-transforms check`."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from device import CPU, DEVICE, NAME, SOFTWARE

from mps_transforms._cli import check as self_checks
from mps_transforms._cli.check import is_software_device, machine_facts
from mps_transforms._cli.main import main

SETUPS = f"""
from tensordict.nn import TensorDictModule
from torch import nn
from mps_transforms import mps_ready

NUMBER = 3

def env():
    return mps_ready("Pendulum-v1", device={NAME!r})

def pair():
    return env(), TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"]).to({NAME!r})

def wrong_key():
    return env(), TensorDictModule(nn.Linear(3, 1), ["state"], ["action"]).to({NAME!r})

def broken():
    raise KeyError("gravity")

def no_policy():
    return env(), 3
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Run the command in a folder that holds `my_setups.py`, and return its status, output and errors."""
    (tmp_path / "my_setups.py").write_text(SETUPS)
    (tmp_path / "unfinished.py").write_text("def env(:\n")
    (tmp_path / "random.py").write_text("def seed(): pass\n")
    monkeypatch.chdir(tmp_path)

    def run(*args, device=("--device", NAME)):
        status = main(["check", *args, *device])
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("my_setups", None)


@pytest.mark.parametrize("target", ["Pendulum-v1", "my_setups:env", "my_setups:pair", "./my_setups.py:pair"])
def test_a_correct_setup_prints_the_machine_and_exits_with_0(check, target):
    path = list(sys.path)
    status, out, _ = check(target)
    assert status == 0 and f"{target}: No findings.\n\nmake_collector takes the lean path.\n" in out
    assert torch.__version__.partition("+")[0] in out and ("software device" in out) == SOFTWARE
    assert sys.path == path


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("InvertedDoublePendulum-v4", "[float64] 'observation'"),
        ("my_setups:wrong_key", "[missing-input] 'state'"),
        ("my_setups:broken", "KeyError: 'gravity'"),
    ],
)
def test_a_finding_is_printed_and_exits_with_1(check, target, text):
    status, out, _ = check(target)
    assert status == 1 and text in out


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("Pendulem-v1", "Can't make the env 'Pendulem-v1'"),
        ("nowhere:env", "No module named 'nowhere'"),
        ("my_setups:absent", "no attribute 'absent'"),
        ("my_setups:NUMBER", "not a function"),
        ("my_setups:no_policy", "(env, policy)"),
        ("unfinished:env", "SyntaxError"),
        ("nowhere.py:env", "no such file"),
        ("random.py:seed", "rename the file"),
        ("my_setups.py", "my_setups.py:make_env"),
    ],
)
def test_a_bad_target_gets_one_line(check, target, text):
    status, out, err = check(target)
    assert (status, out) == (1, "") and text in err and err.count("\n") == 1


def test_an_unknown_device_gets_one_line(check):
    status, out, err = check("Pendulum-v1", device=("--device", "gpu"))
    assert (status, out) == (1, "") and "Unknown device 'gpu'" in err and err.count("\n") == 1


@pytest.mark.processes
def test_the_console_script_finds_a_module_here_with_no_software_device(check):
    Path("plain.py").write_text("def env():\n    return 'InvertedDoublePendulum-v4'\n")
    script = Path(sysconfig.get_path("scripts")) / "mps-transforms"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([script, "check", "plain:env"], env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "[float64] 'observation'" in done.stdout, done.stderr
    assert ("MPS needs macOS" in done.stdout) == (sys.platform != "darwin")


@pytest.mark.processes
def test_the_self_checks_pass_and_print_a_block_to_paste(check):
    status, out, _ = check()
    block = out.split("```")[1].splitlines()
    assert status == 0, out
    assert [line.split() for line in block[-4:]] == [[*name.split(), "ok"] for name in self_checks.SELF_CHECKS]
    assert ("nothing about Apple hardware" in out) == SOFTWARE


def test_a_device_that_gives_wrong_values_fails_and_the_other_checks_still_run(check, monkeypatch):
    cast = self_checks.SafeDeviceCast
    zeroing = lambda device: lambda data: cast(device)(data).apply(torch.zeros_like)  # noqa: E731
    monkeypatch.setattr(self_checks, "SafeDeviceCast", zeroing)
    monkeypatch.setitem(self_checks.SELF_CHECKS, "workers", lambda device: None)
    status, out, _ = check()
    assert status == 1 and out.count("has wrong values") == 3 and "workers         ok" in out


def test_the_self_checks_fail_without_mps_unless_another_device_is_chosen(check, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setitem(self_checks.SELF_CHECKS, "workers", lambda device: None)
    status, out, _ = check(device=())
    assert status == 1 and "mps is unavailable" in out and "FAILED" not in out
    assert check(device=("--device", "cpu"))[0] == 0


def test_only_mps_away_from_macos_is_the_software_device():
    assert is_software_device(DEVICE) == SOFTWARE and not is_software_device(CPU)
    assert machine_facts(CPU)["device"] == "cpu" and machine_facts(DEVICE)["device"].startswith(NAME)
