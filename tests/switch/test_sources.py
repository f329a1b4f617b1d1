import importlib
import os
import sys

import pytest
import torch

from mps_transforms import install
from mps_transforms._objects.code import code_mentions_mps

pytestmark = pytest.mark.only_on("mps")
SOURCE = """import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
def act():
    torch.cuda.synchronize()
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def load(folder="program"):
        (tmp_path / folder).mkdir(exist_ok=True)
        if not (file := tmp_path / folder / "choice.py").exists():
            file.write_text(SOURCE)
        monkeypatch.syspath_prepend(file.parent)
        module = importlib.import_module("choice")
        return sys.modules.pop(module.__name__)

    return load


def test_a_later_module_is_rewritten_and_neither_its_file_nor_its_bytecode_is(load, tmp_path, caplog):
    assert load().device == "cpu"
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.py*") if path.is_file()}
    with install(device=torch.device("mps")):
        assert load().device == load().device == "mps"
    assert load().device == "cpu" and len(files) == 2 and all(path.read_bytes() == files[path] for path in files)
    assert caplog.text.count(f"{tmp_path / 'program' / 'choice.py'}:2: ") == 1


def test_nothing_is_rewritten_unasked_or_in_a_library(load):
    before = dict(os.environ), list(sys.meta_path)
    with install():
        assert load().device == "cpu"
        with install(device="mps"):
            assert load("site-packages").device == "cpu"
    assert (dict(os.environ), sys.meta_path) == before


def test_a_twin_is_no_reason_to_act_on_the_device(load):
    with install(device="mps"):
        act = load().act
        assert act() is None and not code_mentions_mps(act)


def test_another_device_is_refused():
    with pytest.raises(ValueError, match="only be 'mps', not 'cuda'"):
        install(device="cuda")
