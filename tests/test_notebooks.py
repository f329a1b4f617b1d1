"""The notebooks run in their short form, and their stored outputs are fit to publish."""

import json
import re
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
LOCAL_PATH = re.compile(r"(?<![\w<.])/[\w.-]+/[\w.-]|~/|site-packages")

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs_of(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def text_of(notebook):
    outputs = outputs_of(notebook)
    shown = [value for output in outputs for kind, value in output.get("data", {}).items() if kind.startswith("text/")]
    return "".join([*(output.get("text", "") for output in outputs), *shown])


def assert_plots_and_names_its_device(notebook):
    assert any("image/png" in output.get("data", {}) for output in outputs_of(notebook))
    assert re.search(r"^Device: mps, (the software test device|this Mac's GPU)", text_of(notebook), re.MULTILINE)


@pytest.mark.only_on("mps")
@each_notebook
@pytest.mark.processes
def test_every_cell_runs_twice_in_a_row(path, tmp_path, monkeypatch):
    monkeypatch.setenv("MPS_TRANSFORMS_SHORT", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    cells = code_cells(nbformat.read(path, as_version=4))
    twice = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell.source) for cell in cells for _ in range(2)])
    kernel = AsyncKernelManager(ip="127.0.0.1")
    kernel.kernel_spec.argv[0] = sys.executable  # Not the Python of a kernel that the user has installed.
    NotebookClient(twice, km=kernel, timeout=120).execute(cwd=tmp_path, cleanup_kc=True)
    assert_plots_and_names_its_device(twice)


@each_notebook
def test_stored_outputs_come_from_one_whole_run_name_their_device_and_hold_no_local_path(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert [each for each in outputs_of(notebook) if each.output_type == "error" or each.get("name") == "stderr"] == []
    assert_plots_and_names_its_device(notebook)
    assert LOCAL_PATH.findall(text_of(notebook) + json.dumps(notebook.metadata)) == []
