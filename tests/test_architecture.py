"""The package is laid out as docs/architecture.md says."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {"_transfer": 1, "_transforms": 2, "_builder": 3, "_collector": 4, "_diagnosis": 4, "_cli": 5}


def modules(folder):
    return [file for file in (ROOT / "mps_transforms" / folder).glob("*.py") if file.name != "__init__.py"]


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in (ROOT / "mps_transforms").glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down(folder):
    nodes = [node for file in modules(folder) for node in ast.walk(ast.parse(file.read_text()))]
    reached = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 2 and node.module}
    assert [name for name in reached if LAYERS.get(name.split(".")[0], 0) >= LAYERS[folder]] == []


@pytest.mark.parametrize("folder", LAYERS)
def test_the_page_names_every_module_and_no_other(folder):
    (row,) = re.findall(rf"^\| `{folder}` .*", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+\.py)`", row)) == {file.name for file in modules(folder)}
