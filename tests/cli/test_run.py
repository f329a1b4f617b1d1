"""`mps-transforms run`, beside `python` itself."""

import json
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

from mps_transforms._cli.main import main
from mps_transforms._cli.run import count_own_words

RUN = [str(Path(sysconfig.get_path("scripts"), "mps-transforms")), "run"]
REPORT = """
import atexit, json, sys
spec = __spec__ and __spec__.name
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, spec, sys.modules["__main__"].__dict__ is globals()]))
atexit.register(lambda: print(json.dumps(sys.modules["__main__"].spec)))
sys.exit(3)
"""


def outcome(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)


def script(folder, source):
    (folder / "program.py").write_text(textwrap.dedent(source))
    return "program.py"


@pytest.mark.processes
@pytest.mark.parametrize("start", [["a folder/tool.py"], ["-m", "a folder.tool"], ["a folder"]], ids=" ".join)
def test_a_program_sees_what_python_shows_it(start, tmp_path):
    (tmp_path / "a folder").mkdir()
    for name in ("tool.py", "__main__.py"):
        (tmp_path / "a folder" / name).write_text(REPORT)
    arguments = [*start, "-m", "--help", "--", "a=$b c", ""]
    ours, theirs = outcome(tmp_path, *RUN, *arguments), outcome(tmp_path, sys.executable, "-E", *arguments)
    assert (ours.returncode, ours.stdout) == (3, theirs.stdout)
    assert json.loads(ours.stdout.splitlines()[0])[0][1:] == arguments[len(start) :]


@pytest.mark.processes
@pytest.mark.only_on("mps")
def test_a_process_that_the_program_spawns_has_the_switch_too(tmp_path):
    source = """
        import multiprocessing
        from torchrl.envs import GymEnv

        def work():
            print(GymEnv("InvertedDoublePendulum-v5", device="mps").rollout(2).device)

        if __name__ == "__main__":
            (worker := multiprocessing.get_context("spawn").Process(target=work)).start()
            worker.join()
    """
    done = outcome(tmp_path, *RUN, script(tmp_path, source))
    assert (done.returncode, done.stdout) == (0, "mps:0\n")
    assert done.stderr.count("mps-transforms:") == 1 and "never used" not in done.stderr


@pytest.mark.processes
def test_the_program_makes_its_settings_before_pytorch_and_torchrl_are_imported(tmp_path):
    source = """
        import multiprocessing, sys
        print("torch" in sys.modules)
        multiprocessing.set_start_method("fork")
        from mps_transforms import mps_ready
        from torchrl.envs import EnvBase
        print(multiprocessing.get_start_method(), EnvBase.to.__code__.co_name)
    """
    start = [sys.executable, "-E", "-m", "mps_transforms", "run"]  # -E leaves out the software device's own import.
    assert outcome(tmp_path, *start, script(tmp_path, source)).stdout == "False\nfork hooked\n"


@pytest.mark.processes
def test_a_missing_module_is_refused_in_one_line(tmp_path):
    done = outcome(tmp_path, *RUN, "-m", "no.such")
    assert done.returncode == 1 and "'no.such'" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.processes
@pytest.mark.only_on("mps")
def test_an_error_has_pythons_traceback_and_a_note(tmp_path):
    done = outcome(tmp_path, *RUN, script(tmp_path, "import torch\ntorch.ones(1).double().to('mps')"))
    lines = done.stderr.splitlines()
    assert done.returncode == 1 and lines[1] == f'  File "{tmp_path / "program.py"}", line 2, in <module>'
    assert f"[float64] {tmp_path / 'program.py'}:2" in lines


@pytest.mark.processes
@pytest.mark.only_on("mps")
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra can't build its own argument parser there.")
def test_hydra_finds_its_settings_and_its_error_gets_the_note(tmp_path):
    (tmp_path / "settings.yaml").write_text("size: 1\ndevice: cpu\n")
    source = """
        import hydra, torch

        @hydra.main(config_path=".", config_name="settings", version_base=None)
        def main(settings):
            print(settings.size)
            torch.ones(1).double().to(settings.device)

        main()
    """
    done = outcome(tmp_path, *RUN, script(tmp_path, source), "size=7", "device=mps")
    assert (done.returncode, done.stdout) == (1, "7\n") and "x = x.float()" in done.stderr


@pytest.mark.processes
def test_ctrl_c_ends_it_as_it_ends_python(tmp_path):
    source = "import signal, torchrl.envs\ntry:\n    signal.raise_signal(signal.SIGINT)\nfinally:\n    print('tidied')"
    ours, theirs = (outcome(tmp_path, *start, script(tmp_path, source)) for start in (RUN, [sys.executable]))
    assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, "tidied\n", theirs.stderr)
    assert ours.returncode and ours.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.processes
@pytest.mark.only_on("mps")
def test_a_program_that_knows_only_cuda_is_told_of_the_option_at_once(tmp_path):
    (tmp_path / "where.py").write_text("import torch\n\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'\n")
    done = outcome(tmp_path, *RUN, script(tmp_path, "import sys, where\nprint(where.device, file=sys.stderr)"))
    told, chosen = done.stderr.splitlines()
    assert f"{tmp_path / 'where.py'}:3 chooses" in told and "run --device mps" in told and chosen == "cpu"


@pytest.mark.processes
@pytest.mark.only_on("mps")
def test_a_program_that_names_the_cpu_is_told_its_line_at_the_end(tmp_path):
    done = outcome(tmp_path, *RUN, script(tmp_path, "import torch\ndevice = 'cpu'"))
    assert "never used mps" in done.stderr and f"{tmp_path / 'program.py'}:2: device = 'cpu'" in done.stderr


@pytest.mark.processes
@pytest.mark.only_on("mps")
def test_the_device_reaches_each_python_that_the_program_starts_and_is_said_once(tmp_path):
    source = """
        import multiprocessing, subprocess, sys, torch
        device = "cuda" if torch.cuda.is_available() else "cpu"

        def show():
            print(torch.ones(1, device=device).device, sys.argv[1:], flush=True)

        if __name__ == "__main__":
            show()
            if "--device" in sys.argv:
                (worker := multiprocessing.get_context("spawn").Process(target=show)).start()
                worker.join()
                subprocess.run([sys.executable, "-u", __file__, "-m"], check=True)
    """
    done = outcome(tmp_path, *RUN, "--device", "mps", "--", script(tmp_path, source), "--device", "cpu")
    assert done.stdout.splitlines() == ["mps:0 ['--device', 'cpu']"] * 2 + ["mps:0 ['-m']"]
    assert done.stderr.count("program.py:3: ") == 1


@pytest.mark.parametrize("own", ["a.py", "-m a", "--device mps -m a", "-m --device=mps a", "-- -a.py", "--dev mps a"])
def test_the_options_of_run_end_with_the_programs_name(own):
    assert count_own_words([*own.split(), "--device", "cpu", "--", "-m"]) == len(own.split())


@pytest.mark.parametrize(("words", "hint"), [(["python", "a.py"], "Leave python out"), (["pkg.tool"], "use -m")])
def test_a_missing_script_is_refused_in_one_line(words, hint, capsys):
    assert main(["run", *words]) == 1
    assert hint in (message := capsys.readouterr().err) and message.count("\n") == 1


def test_the_import_hook_imports_nothing_itself():
    program = """
import sys
from mps_transforms._switch.sources import inspect_program_code
inspect_program_code(False)
before = set(sys.modules)
import colorsys
print(*set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-I", "-c", program], text=True) == "colorsys\n"
