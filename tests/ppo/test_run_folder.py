import os
from pathlib import Path

import pytest

from mps_transforms._ppo.run_folder import RunFolder

STATE = {"frames": 0, "metrics": [], "settings": {}}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(path=None, resume=False, overwrite=False):
    return RunFolder(path and Path(path), resume, overwrite)


def test_runs_that_start_together_get_a_folder_each():
    with folder() as first, folder() as second, folder() as third:
        first.claim(), second.claim()
        second.save(STATE), second.__exit__()
        third.claim()
        assert [run.path.name for run in (first, second, third)] == ["ppo", "ppo-2", "ppo-3"]
    assert folder(resume=True).path.name == "ppo-2" and not list(Path("runs").glob("*/.*"))


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}], ids=str)
def test_a_folder_that_is_in_use_is_refused_under_any_name(options):
    with folder("out") as first, folder("out/../out", **options) as second:
        first.claim()
        first.save(STATE)
        with pytest.raises(ValueError, match="Another run is using"):
            second.load() if "resume" in options else second.claim()


def test_a_run_that_came_and_went_during_the_start_is_not_overwritten():
    with folder("out") as slow:
        with folder("out") as quick:
            quick.claim()
            quick.save(STATE)
        with pytest.raises(ValueError, match="already holds a run"):
            slow.claim()


def test_the_latest_run_is_the_one_last_written_whatever_its_number():
    for age, name in enumerate(["ppo-old", "ppo-3", "ppo-10", "ppo-2"]):
        folder(f"runs/{name}").save(STATE)
        os.utime(f"runs/{name}/checkpoint.pt", (1000 - age,) * 2)
    assert folder(resume=True).path == folder(overwrite=True).path == Path("runs/ppo-3")
