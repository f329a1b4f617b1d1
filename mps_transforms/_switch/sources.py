"""Inspects the program's own modules, scripts and notebook cells as they are loaded, to find where they choose CUDA.

With `--device mps` or `install(device="mps")`, that code is rewritten in memory to choose `mps`, and each change is
logged. Otherwise the code runs unchanged, and the log suggests the option once. Installed libraries are never touched.
`cuda.rewrite` does the rewriting itself. This module imports no PyTorch.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.abc
import itertools
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from .._own_code import is_program_file
from .cuda import Change, rewrite
from .log import log

_REWRITE_VARIABLE = "MPS_TRANSFORMS_DEVICE"  # An environment variable, so that child processes rewrite too.

DEVICE_ADVICE_MARKER = "told of --device"
"""The log's marker for having advised the user on how to choose `mps`. Only one such message appears in a run."""


def inspect_program_code(rewrites: bool) -> Callable[[], None]:
    """Start inspecting the code that the program loads and, with `rewrites`, rewriting it. Return an undo function."""
    undo = contextlib.ExitStack()
    if rewrites and not is_rewriting():
        os.environ[_REWRITE_VARIABLE] = "mps"
        undo.callback(os.environ.pop, _REWRITE_VARIABLE, None)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
        undo.callback(sys.meta_path.remove, _finder)
        # A spawned process loads the main script with `runpy`, which bypasses import hooks. So shadow the built-in
        # `compile` inside that module.
        vars(runpy)["compile"] = _compile_for_runpy
        undo.callback(delattr, runpy, "compile")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and _cell_transformer not in shell.ast_transformers:
        shell.ast_transformers.append(_cell_transformer)
        undo.callback(lambda: shell.ast_transformers.remove(_cell_transformer))
    return undo.close


def is_rewriting() -> bool:
    """Whether this process or a parent has asked for CUDA code to be rewritten."""
    return _REWRITE_VARIABLE in os.environ


def compile_program_file(path: str) -> CodeType:
    """Compile the program's file at `path`, rewritten if that has been asked for."""
    source = Path(path).read_bytes()
    return compile(rewritten_tree(source, path) or source, path, "exec", dont_inherit=True)


def rewritten_tree(source: bytes, path: str) -> ast.Module | None:
    """Return the syntax tree to run in place of `source`, or `None` if `source` should run as it is."""
    if not is_rewriting() and b"cuda" not in source:
        return None
    try:
        tree = ast.parse(source, path)
        new_tree = _rewrite_or_advise(tree, path, advice="run it with mps-transforms run --device mps")
    except (SyntaxError, ValueError, RecursionError):
        return None  # Leave it to Python, which reports a bad file itself, and can compile one too deep for us to walk.
    return None if new_tree is tree else new_tree


def _rewrite_or_advise(tree: ast.Module, file: str, advice: str) -> ast.Module:
    """Return `tree` rewritten, if that has been asked for. Otherwise return it as is, and log `advice` if it helps."""
    new_tree, changes = rewrite(tree, file)
    if is_rewriting():
        _log_changes(changes, file)
        return new_tree
    mentions_mps = any(isinstance(node, ast.Constant) and node.value in ("mps", "mps:0") for node in ast.walk(tree))
    cuda_checks = [change for change in changes if change.kind == "checks for CUDA"]
    chooses_cuda = any(change.kind == "chooses CUDA" for change in changes)
    if cuda_checks and chooses_cuda and not mentions_mps and log.is_first(DEVICE_ADVICE_MARKER):
        log.say(f"{file}:{cuda_checks[0].line} chooses only between CUDA and the CPU. To have it choose mps, {advice}.")
    return tree


def _log_changes(changes: list[Change], file: str) -> None:
    """Log one message for each changed line. `changes` is sorted by line."""
    for line, changes_in_line in itertools.groupby(changes, key=lambda change: change.line):
        unique_descriptions = dict.fromkeys(change.description for change in changes_in_line)
        log.say_once(f"{file}:{line}: {'; '.join(unique_descriptions)}")
        log.record_mps_use()  # Otherwise `mps-transforms run` might say that the program never used `mps`.


def _compile_for_runpy(source: Any, path: str, mode: str) -> CodeType:
    tree = rewritten_tree(source, path) if is_program_file("__main__", path) else None
    return compile(tree or source, path, mode, dont_inherit=True)


class _ProgramFinder(importlib.abc.MetaPathFinder):
    """Lets the later finders find each module, and gives a `_RewritingLoader` to those that are the program's own."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if type(spec.loader) is SourceFileLoader and is_program_file(name, spec.loader.path):
                spec.loader.__class__ = _RewritingLoader
            return spec
        return None


class _RewritingLoader(SourceFileLoader):
    """Loads a module rewritten. A rewritten module bypasses the bytecode cache, which so keeps the original code."""

    def get_code(self, fullname: str) -> CodeType | None:
        tree = rewritten_tree(self.get_data(self.path), self.path)
        if tree is None:
            return super().get_code(fullname)
        return compile(tree, self.path, "exec", dont_inherit=True)


class _CellTransformer:
    """An entry of IPython's `ast_transformers`, whose `visit` gets each cell before it runs."""

    def visit(self, cell: ast.Module) -> ast.Module:
        number = sys.modules["IPython"].get_ipython().displayhook.prompt_count
        return _rewrite_or_advise(cell, f"In[{number}]", "run %mps_transforms --device mps and then this cell again")


_finder = _ProgramFinder()
_cell_transformer = _CellTransformer()
