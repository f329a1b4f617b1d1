"""Rewrite a syntax tree to do what it would do with one CUDA GPU, with `mps` in its place. This imports no PyTorch.

The program keeps its own conditions, and only its words for CUDA change. Where a word's meaning depends on a value,
the new tree calls `cuda_runtime`, which looks at that value.
"""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import cuda_equivalents, cuda_runtime

# The two places where a rewritten program doesn't go the way that it would go on CUDA. This imports no PyTorch.
#
# A branch that needs CUDA itself, such as one that captures a graph, is not taken. And a test for the `fork` start
# method doesn't keep the program off the GPU: TorchRL's tutorials force `fork`, and then avoid CUDA because of it.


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


_RUNTIME = "__mps_transforms__"  # The name under which a rewritten module imports `cuda_runtime`.
_DEVICE_TEXT = re.compile(r"cuda(:(\d+|%[ds]|\{\w*\})?)?")  # "cuda", "cuda:0", or a template such as "cuda:%d".
_DEVICE_KEYWORD = re.compile(r"(\w+_)?device(_type)?|map_location")
_QUESTIONS = ("is_available", "device_count")
_LOOKUP_METHODS = ("startswith", "endswith", "find", "get")  # These look for their argument in their object.
_ATTRIBUTE_FUNCTIONS = ("getattr", "hasattr", "setattr")  # The second argument is the name of an attribute.
_TEXT_FUNCTIONS = (
    "print",
    "join",
    "pop",
    "setdefault",
)  # A "cuda" that is given to these is a word, a folder or a key.


class Change(NamedTuple):
    """One change to the program, for the log. A file with a question and a device would gain from `--device mps`."""

    line: int
    description: str
    kind: str  # "question" where the program asks whether CUDA is there, "device" where it chooses CUDA, or "other".


def rewrite(tree: ast.Module, file: str) -> tuple[ast.Module, list[Change]]:
    """Return a copy of `tree` for `mps` with the same line numbers, or `tree` itself if nothing in it names a device.

    The changes are listed too. `file` names the source in what the program logs as it runs.
    """
    rewriter = _Rewriter(Names(tree), file)
    new_tree = rewriter.visit(copy.deepcopy(tree))
    if not rewriter.changes and not rewriter.calls_runtime:
        return tree, []
    if rewriter.calls_runtime:
        _import_runtime(new_tree)
    return ast.fix_missing_locations(new_tree), sorted(rewriter.changes, key=lambda change: change.line)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, names: Names, file: str) -> None:
        self.changes: list[Change] = []
        self.calls_runtime = False
        self._names = names
        self._file = file
        self._kept_texts: set[ast.AST] = set()  # Each "cuda" that isn't a device which the program chooses.

    # The module `torch.cuda`, the method `cuda` and the attribute `is_cuda`.

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        """Keep the import, and then bind each name from `torch.cuda` again, to its equivalent."""
        statements: list[ast.stmt] = [node]
        for alias in node.names:
            imported = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            bound = alias.asname or alias.name
            if imported == "torch.cuda" and bound.isidentifier():
                source = f"import {cuda_equivalents.__name__} as {bound}"
            elif getattr(node, "module", None) == "torch.cuda" and alias.name in ("*", *cuda_equivalents.__all__):
                source = f"from {cuda_equivalents.__name__} import {ast.unparse(alias)}"
            else:
                continue
            statements.append(_located(ast.parse(source).body[0], node))
            kind = "question" if imported == "torch.cuda" or alias.name in _QUESTIONS else "other"
            self._note(node, f"`{imported}` now answers for mps", kind)
        return statements

    visit_ImportFrom = visit_Import

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = node.value
        if isinstance(owner, ast.Attribute) and owner.attr == "cuda" and self._names.may_be_torch(owner.value):
            if node.attr in cuda_equivalents.__all__:
                kind = "question" if node.attr in _QUESTIONS else "other"
                self._note(node, f"`{ast.unparse(node)}` now answers for mps", kind)
                node.value = self._call_runtime("module", owner)
            return node
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        if self._names.full_name(node) == "torch.cuda":
            self._note(node, f"`{ast.unparse(node)}` now answers for mps")
            return self._call_runtime("module", node)
        if node.attr == "is_cuda":
            self._note(node, f"`{ast.unparse(node)}` is now true for a tensor on mps")
            return self._call_runtime("is_cuda", self.visit(owner))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        if method == "cuda":
            self._note(node, f"`{ast.unparse(node)}` now moves to mps", "device")
            self.generic_visit(node)
            node.func = self._call_runtime("method", node.func, "mps")
            return node
        if method in ("to", "copy_"):
            self._make_blocking(node)
        if not node.args:
            return self.generic_visit(node)
        first = node.args[0]
        function = self._names.full_name(node.func)
        if isinstance(node.func, ast.Attribute) and method in _LOOKUP_METHODS and _device_texts_in(first):
            self._kept_texts.update(_device_texts_in(first))
            self.generic_visit(node)
            node.func.value = self._with_cuda_names(node.func.value)
            return node
        if (method or function) in _TEXT_FUNCTIONS:
            self._kept_texts.update(node.args)
        if function in _ATTRIBUTE_FUNCTIONS and self._names.full_name(first) != "torch":
            self._kept_texts.update(node.args[:2])  # But `getattr(torch, "cuda")` does become `torch.mps`.
        if function == "torch.device" and isinstance(first, ast.Constant) and first.value == 0:
            node.args[0] = ast.copy_location(ast.Constant("cuda:0"), first)  # A bare index means a CUDA GPU.
        self.generic_visit(node)
        if method == "to" or function == "torch.device":
            node.args[0] = self._as_device(node.args[0])
        return node

    def _make_blocking(self, call: ast.Call) -> None:
        """Make the copy block. On `mps`, unlike on CUDA, editing the source too early corrupts an upload."""
        for keyword in call.keywords:
            if keyword.arg == "non_blocking" and ast.unparse(keyword.value) != "False":
                self._note(keyword.value, f"`{ast.unparse(keyword)}` is now `non_blocking=False`")
                keyword.value = ast.copy_location(ast.Constant(False), keyword.value)

    # The text "cuda". It becomes "mps" unless the program looks for it, or uses it as the name of a setting.

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if not _is_device_text(node) or node in self._kept_texts:
            return node
        text = str(node.value).replace("cuda", "mps")
        self._note(node, f"{node.value!r} is now {text!r}", "device")
        return ast.copy_location(ast.Constant(text), node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if node.arg == "dest":  # In argparse, this is the name of a setting.
            return node
        if node.arg == "choices" and isinstance(node.value, ast.List | ast.Tuple):  # The command line may name either.
            node.value.elts += [self.visit(text) for text in _device_texts_in(node.value)]
            return node
        self.generic_visit(node)
        if _DEVICE_KEYWORD.fullmatch(node.arg or ""):
            node.value = self._as_device(node.value)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        keys = [key.value for key in node.keys if isinstance(key, ast.Constant)]
        if "cpu" not in keys or "mps" in keys:  # The keys are names of settings, or `mps` has an entry of its own.
            self._kept_texts.update(key for key in node.keys if key is not None)
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if not _is_device_text(node.slice):
            return self.generic_visit(node)
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            node.value = self._with_cuda_names(node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [node.left, *node.comparators]
        if not any(_device_texts_in(operand) for operand in operands):
            return self.generic_visit(node)
        self._note(node, f"`{ast.unparse(node)}` now takes mps for CUDA")
        for index, operand in enumerate(operands):
            texts = _device_texts_in(operand)
            self._kept_texts.update(texts)
            operands[index] = self.visit(operand) if texts else self._with_cuda_names(self.visit(operand))
        node.left, *node.comparators = operands
        return node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        if not _is_device_text(node.value):
            return node
        return ast.copy_location(ast.MatchOr([node, ast.MatchValue(self.visit(node.value))]), node)

    # Branches that need CUDA itself, and tests for `fork`. `cuda_branches` explains why these differ from CUDA.

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        is_statement = isinstance(node, ast.If)
        branches: list[Any] = [node.body, node.orelse] if is_statement else [[node.body], [node.orelse]]
        body_needs, else_needs = (self._names.cuda_only_name(branch) for branch in branches)
        if (body_needs or else_needs) and self._names.is_about_cuda(node.test):
            needed = body_needs or else_needs
            self._note(node, f"the branch of `if {ast.unparse(node.test)}` that needs `{needed}` is not taken")
            operator = ast.And() if body_needs else ast.Or()  # The test is still evaluated, since it may have effects.
            outcome = ast.copy_location(ast.Constant(not body_needs), node.test)
            node.test = ast.copy_location(ast.BoolOp(operator, [node.test, outcome]), node.test)
        return self.generic_visit(node)

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if self._names.is_about_cuda(node):
            for index, operand in enumerate(node.values):
                value = self._names.value_without_fork(operand)
                if value is not None:
                    self._note(operand, f"`{ast.unparse(operand)}` is now {value} beside the test for CUDA")
                    node.values[index] = ast.copy_location(ast.Constant(value), operand)
        return self.generic_visit(node)

    def _with_cuda_names(self, node: ast.expr) -> ast.expr:
        return self._call_runtime("as_cuda", node)

    def _as_device(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Constant | ast.Starred):
            return node
        return self._call_runtime("as_mps", node, f"{self._file}:{node.lineno}")

    def _call_runtime(self, function: str, node: ast.expr, *texts: str) -> ast.expr:
        self.calls_runtime = True
        callee = _located(ast.Attribute(ast.Name(_RUNTIME, ast.Load()), function, ast.Load()), node)
        constants = [_located(ast.Constant(text), node) for text in texts]
        return ast.copy_location(ast.Call(callee, [node, *constants], []), node)

    def _note(self, node: ast.expr | ast.stmt, description: str, kind: str = "other") -> None:
        self.changes.append(Change(node.lineno, description, kind))


def _is_device_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and bool(_DEVICE_TEXT.fullmatch(node.value))


def _device_texts_in(node: ast.expr) -> list[ast.expr]:
    """`node` if it is a text such as "cuda", or those texts among its members if it is a literal collection."""
    members = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return [member for member in members if _is_device_text(member)]


def _located(new: Any, old: ast.AST) -> Any:
    """Give every part of `new` the line and the columns of `old`."""
    for part in ast.walk(new):
        ast.copy_location(part, old)
    return new


def _import_runtime(tree: ast.Module) -> None:
    """Insert the import after the docstring and the `__future__` imports, which must come first."""
    index = 0 if ast.get_docstring(tree) is None else 1
    while getattr(tree.body[index], "module", None) == "__future__":
        index += 1
    statement = ast.parse(f"import {cuda_runtime.__name__} as {_RUNTIME}").body[0]
    tree.body.insert(index, _located(statement, tree.body[index]))
