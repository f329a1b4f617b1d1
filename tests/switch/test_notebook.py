import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torchrl.envs import GymEnv

pytestmark = pytest.mark.only_on("mps")
CHOICE = "device = torch.device(0) if torch.cuda.is_available() else torch.device('cpu')"


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext mps_transforms\nimport torch\nfrom torchrl import envs", True).raise_error()
    yield lambda cell: (shell.run_cell(cell, store_history=True), shell.user_ns)
    shell.run_cell("%unload_ext mps_transforms").raise_error()
    assert not shell.ast_transformers
    InteractiveShell.clear_instance()
    with pytest.raises(TypeError, match="float64"):
        GymEnv("Hopper-v5", device="mps")


def test_a_note_names_the_cell(run, capsys):
    run("x = 1\ntorch.ones(2).double().to('mps')")
    assert "[float64] In[2]:2" in (note := capsys.readouterr().err) and "x = x.float()" in note


def test_a_cell_that_chooses_cuda_is_told_of_the_option_and_then_gets_mps(run, caplog):
    assert run(CHOICE)[1]["device"] == torch.device("cpu")
    assert "In[2]:1 chooses only between CUDA and the CPU" in caplog.text and "%mps_transforms" in caplog.text
    run("%mps_transforms --device mps")[0].raise_error()
    assert run(CHOICE)[1]["device"] == torch.device("mps:0") and "In[4]:1: `torch.cuda.is_available`" in caplog.text
    assert "Write %mps_transforms --device mps" in str(run("%mps_transforms gpu")[0].error_in_exec)


def test_init_stats_runs_again_and_an_error_keeps_the_statistics(run):
    run("norm = envs.ObservationNorm(in_keys=['observation'])")
    run("env = envs.TransformedEnv(envs.GymEnv('Hopper-v5', device='mps'), norm)")
    first = run("norm.init_stats(20)")[1]["norm"].loc
    result, names = run("norm.init_stats(20)\nenvs.check_env_specs(env)")
    assert result.success and not (second := names["norm"].loc).equal(first)
    assert not run("norm.init_stats(20, key='absent')")[0].success and names["norm"].loc is second
