import os
import subprocess
import sys

import pytest

from mps_transforms import install

pytestmark = [pytest.mark.only_on("mps"), pytest.mark.processes]


def output_of(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)


def test_a_python_that_the_program_starts_has_the_switch_and_says_each_line_once(caplog):
    program = "from torchrl.envs import GymEnv; print(GymEnv('Hopper-v5', device='mps').reset()['observation'].dtype)"
    with install():
        child = output_of(program)
        exec(program)
    assert child.stdout.strip().endswith("torch.float32") and "mps-transforms: GymEnv" in child.stderr
    assert "GymEnv" not in caplog.text


def test_a_child_runs_the_users_own_sitecustomize_and_imports_nothing_heavy(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with install():
        child = output_of("import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules)")
    assert child.stdout == "True False\n" and os.environ["PYTHONPATH"] == str(tmp_path)
