"""The two places where a rewritten program doesn't go the way that it would go on CUDA. This imports no PyTorch.

A branch that needs CUDA itself, such as one that captures a graph, is not taken. And a test for the `fork` start
method doesn't keep the program off the GPU: TorchRL's tutorials force `fork`, and then avoid CUDA because of it.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from . import cuda_equivalents

_WORK_WITHOUT_CUDA = {*cuda_equivalents.__all__, "amp", "is_initialized", "OutOfMemoryError"}
_MAY_NEVER_RUN = (ast.If, ast.IfExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Names:
    """What the names in one file stand for, as far as its imports and assignments show."""

    def __init__(self, tree: ast.Module) -> None:
        self._imported: dict[str, str] = {}
        self._cuda_flags: set[str] = set()
        # The value of each flag if the start method isn't `fork`. TorchRL's tutorials call theirs `is_fork`, and in a
        # notebook it may have been set in an earlier cell, which this tree doesn't include.
        self._fork_flags = {"is_fork": False}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    package = alias.name.partition(".")[0]
                    self._imported[alias.asname or package] = alias.name if alias.asname else package
            elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch":
                for alias in node.names:
                    self._imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        for assignment in sorted(assignments, key=lambda node: node.lineno):
            self._note_flags(assignment)

    def _note_flags(self, assignment: ast.Assign) -> None:
        value = assignment.value
        names = [name for name in map(self.full_name, assignment.targets) if name]
        without_fork = self.value_without_fork(value)
        is_test = isinstance(value, ast.BoolOp | ast.UnaryOp | ast.Compare | ast.Name)
        calls_cuda = isinstance(value, ast.Call) and self.full_name(value.func).startswith("torch.cuda.")
        if without_fork is not None:
            self._fork_flags.update(dict.fromkeys(names, without_fork))
        elif calls_cuda or (is_test and self.is_about_cuda(value)):
            self._cuda_flags.update(names)

    def full_name(self, node: ast.AST) -> str:
        """The dotted name of `node` with its import resolved, or an empty text if `node` is no name."""
        if isinstance(node, ast.Name):
            return self._imported.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and self.full_name(node.value):
            return f"{self.full_name(node.value)}.{node.attr}"
        return ""

    def may_be_torch(self, node: ast.AST) -> bool:
        """Whether `node` is a plain name that this file doesn't import as another module than `torch`."""
        return isinstance(node, ast.Name) and self._imported.get(node.id, "torch") == "torch"

    def is_about_cuda(self, test: ast.expr) -> bool:
        """Whether `test` speaks of CUDA, the GPU, a graph or a stream, or reads a flag set from such a test."""
        for node in ast.walk(test):
            text = str(node.value) if isinstance(node, ast.Constant) else self.full_name(node)
            if text in self._cuda_flags or re.search("cuda|gpu|graph|stream", text, re.IGNORECASE):
                return True
        return False

    def value_without_fork(self, test: ast.expr) -> bool | None:
        """What `test` gives if the start method isn't `fork`, or `None` if `test` asks something else."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self.value_without_fork(test.operand)
            return None if inner is None else not inner
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.NotEq):
            operands = [test.left, *test.comparators]
            if any(isinstance(each, ast.Constant) and each.value == "fork" for each in operands):
                return isinstance(test.ops[0], ast.NotEq)
        return self._fork_flags.get(self.full_name(test))

    def cuda_only_name(self, branch: Sequence[ast.AST]) -> str | None:
        """The first name of `torch.cuda` in `branch` that has no equivalent, such as `torch.cuda.Stream`."""
        for node in _always_run(branch):
            module, _, member = self.full_name(node).rpartition(".")
            if module == "torch.cuda" and member not in _WORK_WITHOUT_CUDA:
                return self.full_name(node)
        return None


def _always_run(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and their parts, less inner branches and functions, which may never run."""
    for node in nodes:
        if not isinstance(node, _MAY_NEVER_RUN):
            yield node
            yield from _always_run(list(ast.iter_child_nodes(node)))
