"""Which files count as the program's own, wherever Python is installed."""

import contextlib
import json
import os
import runpy
import sysconfig
from pathlib import Path

import pytest

from mps_transforms import _own_code

LOADED_FROM = Path(contextlib.__file__).parent


def is_program_file_with(reported_folder, monkeypatch):
    """A new copy of `is_program_file`, for a Python whose `sysconfig` puts the standard library in that folder."""
    with monkeypatch.context() as patch:
        patch.setattr(sysconfig, "get_path", lambda name: str(reported_folder))
        return runpy.run_path(_own_code.__file__)["is_program_file"]


def test_a_standard_library_behind_a_link_is_not_the_programs(tmp_path, monkeypatch):
    """Homebrew's `sysconfig` names a link under `opt`, and its modules are loaded from the target under `Cellar`."""
    link = tmp_path / "opt"
    link.symlink_to(LOADED_FROM)
    is_program_file = is_program_file_with(link, monkeypatch)
    assert not is_program_file("contextlib", contextlib.__file__)
    assert not is_program_file("json", json.__file__)
    assert not is_program_file("__main__", str(link / "pdb.py"))
    assert is_program_file("__main__", str(tmp_path / "train.py"))


def test_a_standard_library_that_sysconfig_does_not_know_is_not_the_programs(tmp_path, monkeypatch):
    is_program_file = is_program_file_with(tmp_path / "elsewhere", monkeypatch)
    assert not is_program_file("json", json.__file__)


@pytest.mark.parametrize("folder", [sysconfig.get_path("stdlib"), LOADED_FROM], ids=["reported", "loaded"])
def test_a_folder_whose_name_only_starts_like_the_standard_librarys_is_the_programs(folder):
    assert _own_code.is_program_file("train", os.path.join(f"{folder}-projects", "train.py"))
