"""The package is laid out as docs/architecture.md says."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "mps_transforms"
LAYERS = {
    "_transfer": 1,
    "_objects": 2,
    "_transforms": 3,
    "_simulators": 3,
    "_envs": 4,
    "_export": 5,
    "_buffers": 5,
    "_collectors": 6,
    "_diagnosis": 7,
    "_switch": 8,
    "_ppo": 8,
    "_cli": 9,
}
FILES = {
    file.relative_to(PACKAGE).with_suffix("").parts: ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
    if file.name != "__init__.py"
}


def imports_of(module):
    """The modules of the package that `module` imports, each as the parts of its name."""
    found = set()
    for node in ast.walk(FILES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
            found |= {source, *((*source, alias.name) for alias in node.names)}
    return found & FILES.keys()


def test_every_folder_is_a_layer_and_has_a_folder_of_tests():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    assert [folder for folder in LAYERS if not (ROOT / "tests" / folder.lstrip("_")).is_dir()] == []


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down(folder):
    reached = {imported[0] for module in FILES if module[0] == folder for imported in imports_of(module)}
    assert [name for name in reached - {folder} if LAYERS.get(name, 0) >= LAYERS[folder]] == []


def test_no_imports_go_in_a_circle():
    graph = {module: imports_of(module) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_module_imports_a_private_name_of_another():
    nodes = [node for tree in FILES.values() for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = {alias.name for node in nodes if node.level for alias in node.names}
    assert {name for name in names if re.match("_(?!upstream)", name)} == set()
