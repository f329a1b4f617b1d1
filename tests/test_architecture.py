"""The package is laid out as docs/architecture.md says."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {
    "_transfer": 1,
    "_transforms": 2,
    "_simulators": 2,
    "_builder": 3,
    "_acting": 4,
    "_lean": 5,
    "_export": 5,
    "_collector": 6,
    "_buffers": 6,
    "_diagnosis": 7,
    "_switch": 8,
    "_ppo": 8,
    "_cli": 9,
}


def modules(folder):
    return [file for file in (ROOT / "mps_transforms" / folder).glob("*.py") if file.name != "__init__.py"]


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in (ROOT / "mps_transforms").glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down(folder):
    nodes = [node for file in modules(folder) for node in ast.walk(ast.parse(file.read_text()))]
    reached = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 2 and node.module}
    assert [name for name in reached if LAYERS.get(name.split(".")[0], 0) >= LAYERS[folder]] == []


def test_no_imports_go_in_a_circle():
    graph = {}
    for file in (file for folder in LAYERS for file in modules(folder)):
        nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        names = [
            name for n in nodes if n.level == 1 for name in ([n.module] if n.module else [a.name for a in n.names])
        ]
        graph[file] = [file.with_name(f"{name}.py") for name in names]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_a_module_uses_only_the_public_members_of_another():
    """A class may use what it inherits. tests/test_upstream.py lists what that is of other libraries."""
    reached = set()
    for file in (file for folder in LAYERS for file in modules(folder) if file.name != "observer.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr) and node.attr not in own:
                if ast.unparse(node.value) not in ("self", "super()"):
                    reached.add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                reached |= {alias.name for alias in node.names if re.match("_(?!upstream)", alias.name)}
    theirs = {"_call", "_step", "_reset", "_reset_env_preprocess", "_inv_call", "_complete_done", "_buffers"}
    theirs |= {"_exit", "_fields"}  # These are public names of the standard library.
    assert reached <= theirs
