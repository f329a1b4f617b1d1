"""Reading the program's own code as it is loaded, for its choices of CUDA. This imports no PyTorch."""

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
from .cuda import rewrite
from .log import log

DEVICE = "MPS_TRANSFORMS_DEVICE"
"""Set while CUDA is rewritten, here and in the processes that start from here."""

TOLD = "told of --device"


def check_device(device: object) -> None:
    if device is not None and str(device) not in ("mps", "mps:0"):
        raise ValueError(f"The device can only be 'mps', not {device!r}. Leave it out to keep the program's choice.")


def read_sources(rewrites: bool) -> Callable[[], None]:
    """From now on, rewrite what the program loads, or only tell it that we could. Return what undoes that."""
    undo = contextlib.ExitStack()
    if rewrites and DEVICE not in os.environ:
        os.environ[DEVICE] = "mps"
        undo.callback(os.environ.pop, DEVICE, None)
    if _reader not in sys.meta_path:
        sys.meta_path.insert(0, _reader)
        undo.callback(sys.meta_path.remove, _reader)
        vars(runpy)["compile"] = _compile_for_runpy  # A spawned process loads the program's script that way.
        undo.callback(delattr, runpy, "compile")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and _reader not in shell.ast_transformers:
        shell.ast_transformers.append(_reader)
        undo.callback(lambda: shell.ast_transformers.remove(_reader))
    return undo.close


def compiled(path: str) -> CodeType:
    """The code of the program's file at `path`."""
    source = Path(path).read_bytes()
    return compile(rewritten(source, path) or source, path, "exec", dont_inherit=True)


def rewritten(source: bytes, path: str) -> ast.Module | None:
    """The tree to run in place of `source`, or `None` if that runs as it is."""
    if DEVICE not in os.environ and b"cuda" not in source:
        return None
    try:
        tree = ast.parse(source, path)
        return None if (new := _read(tree, path, "run it with mps-transforms run --device mps")) is tree else new
    except (SyntaxError, ValueError, RecursionError):
        return None  # Python reports its own error, or can compile what is too deep to walk.


def _read(tree: ast.Module, place: str, advice: str) -> ast.Module:
    """Return the rewritten `tree` and log its changes. Without `--device`, only say that the option would help."""
    new_tree, changes = rewrite(tree, place)
    if DEVICE in os.environ:
        for line, group in itertools.groupby(changes, key=lambda change: change.line):
            descriptions = dict.fromkeys(change.description for change in group)
            log.say_once(f"{place}:{line}: {'; '.join(descriptions)}")
            log.note_use()
        return new_tree
    knows_mps = any(getattr(node, "value", None) in ("mps", "mps:0") for node in ast.walk(tree))
    questions = [change for change in changes if change.kind == "question"]
    names_a_device = any(change.kind == "device" for change in changes)
    if questions and names_a_device and not knows_mps and log.is_first(TOLD):
        log.say(f"{place}:{questions[0].line} chooses only between CUDA and the CPU. To have it choose mps, {advice}.")
    return tree


def _compile_for_runpy(source: Any, path: str, mode: str) -> CodeType:
    tree = rewritten(source, path) if is_program_file("__main__", path) else None
    return compile(tree or source, path, mode, dont_inherit=True)


class _Reader(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and type(spec.loader) is SourceFileLoader and is_program_file(name, spec.loader.path):
            spec.loader.__class__ = _Loader
        return spec

    def visit(self, cell: ast.Module) -> ast.Module:
        """What IPython calls for each cell."""
        count = sys.modules["IPython"].get_ipython().displayhook.prompt_count
        return _read(cell, f"In[{count}]", "run %mps_transforms --device mps and then this cell again")


class _Loader(SourceFileLoader):
    """What it rewrites is neither read from the cache of bytecode nor written to it."""

    def get_code(self, fullname: str) -> CodeType | None:
        tree = rewritten(self.get_data(self.path), self.path)
        return super().get_code(fullname) if tree is None else compile(tree, self.path, "exec", dont_inherit=True)


_reader = _Reader()
