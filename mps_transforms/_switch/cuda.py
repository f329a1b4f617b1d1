"""Rewrites a program's syntax tree so that it does what it would do with one CUDA GPU, with `mps` in its place.

`sources.py` calls `rewrite` for each of the program's own files under `--device mps`. The program keeps its own
conditions, and only its references to CUDA change. Functions of `torch.cuda` are replaced by those of
`cuda_equivalents`. Where the source can't show whether a value is about CUDA, the new tree passes that value through a
function of `cuda_runtime`, which decides as the program runs. This module imports no PyTorch.

In two cases the program doesn't go the way that it would on CUDA:

- A branch that needs CUDA itself, such as one that captures a CUDA graph, is not taken.
- A test for the `fork` start method doesn't keep the program off the GPU. TorchRL's tutorials force `fork`, and then
  avoid CUDA because a forked worker can't use it; this package keeps workers on the CPU anyway.
"""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from . import cuda_equivalents, cuda_runtime

_RUNTIME_ALIAS = "__mps_transforms__"  # The name under which a rewritten module imports `cuda_runtime`.
_CUDA_STRING = re.compile(r"cuda(:(\d+|%[ds]|\{\w*\})?)?")  # "cuda", "cuda:0", or a template such as "cuda:%d".
_DEVICE_KEYWORD = re.compile(r"(\w+_)?device(_type)?|map_location")  # Keyword arguments that take a device.
_CUDA_CHECKS = ("is_available", "device_count")
_LOOKUP_METHODS = ("startswith", "endswith", "find", "get")  # These search their object for their argument.
_ATTRIBUTE_FUNCTIONS = ("getattr", "hasattr", "setattr")
_TEXT_FUNCTIONS = ("print", "join", "pop", "setdefault")  # To these, "cuda" is a word, a folder or a key.
_WORKS_WITHOUT_CUDA = {*cuda_equivalents.__all__, "amp", "is_initialized", "OutOfMemoryError"}  # In `torch.cuda`.
_MAY_NEVER_RUN = (ast.If, ast.IfExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

_ChangeKind = Literal["checks for CUDA", "chooses CUDA", "other"]


class Change(NamedTuple):
    """One change to the program, for the log."""

    line: int
    description: str
    kind: _ChangeKind  # What the original code does there.


def rewrite(tree: ast.Module, file: str) -> tuple[ast.Module, list[Change]]:
    """Return a copy of `tree` for `mps`, with the same line numbers, and the changes in order of their lines.

    If nothing in `tree` refers to a device, `tree` itself is returned. `file` names the source in log messages.
    """
    rewriter = _Rewriter(_Names(tree), file)
    new_tree = rewriter.visit(copy.deepcopy(tree))
    if not rewriter.changes and not rewriter.calls_runtime:
        return tree, []
    if rewriter.calls_runtime:
        _import_runtime(new_tree)
    return ast.fix_missing_locations(new_tree), sorted(rewriter.changes, key=lambda change: change.line)


class _Rewriter(ast.NodeTransformer):
    """Edits a tree in place. In the examples below, `runtime` stands for `cuda_runtime`."""

    def __init__(self, names: _Names, file: str) -> None:
        self.changes: list[Change] = []
        self.calls_runtime = False
        self._names = names
        self._file = file
        self._protected: set[ast.AST] = set()  # A parent node puts a "cuda" here to keep it from becoming "mps".

    # The module `torch.cuda`, the attribute `is_cuda`, and calls.

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        """Keep the import, and follow it with imports that bind the same names to `cuda_equivalents`."""
        statements: list[ast.stmt] = [node]
        for alias in node.names:
            imported = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            bound_name = alias.asname or alias.name
            is_from_cuda = isinstance(node, ast.ImportFrom) and node.module == "torch.cuda"
            if imported == "torch.cuda" and bound_name.isidentifier():  # A bare `import torch.cuda` binds only `torch`.
                source = f"import {cuda_equivalents.__name__} as {bound_name}"
            elif is_from_cuda and alias.name in ("*", *cuda_equivalents.__all__):
                source = f"from {cuda_equivalents.__name__} import {ast.unparse(alias)}"
            else:
                continue
            statements.append(_parse_statement(source, located_at=node))
            is_check = imported == "torch.cuda" or alias.name in _CUDA_CHECKS
            self._record(node, f"`{imported}` now answers for mps", "checks for CUDA" if is_check else "other")
        return statements

    visit_ImportFrom = visit_Import

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Rewrite `torch.cuda.function`, a bare `torch.cuda`, and `value.is_cuda`."""
        owner = node.value
        if isinstance(owner, ast.Attribute) and owner.attr == "cuda" and self._names.may_be_torch(owner.value):
            if node.attr in cuda_equivalents.__all__:
                kind: _ChangeKind = "checks for CUDA" if node.attr in _CUDA_CHECKS else "other"
                self._record(node, f"`{ast.unparse(node)}` now answers for mps", kind)
                node.value = self._runtime_call("replace_cuda_module", owner)
            return node
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        if self._names.full_name(node) == "torch.cuda":
            self._record(node, f"`{ast.unparse(node)}` now answers for mps")
            return self._runtime_call("replace_cuda_module", node)
        if node.attr == "is_cuda":
            self._record(node, f"`{ast.unparse(node)}` is now true for a tensor on mps")
            return self._runtime_call("is_cuda", self.visit(owner))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Rewrite `.cuda()`, `.to(...)` and `torch.device(...)`, and protect arguments where "cuda" is no device."""
        method = node.func.attr if isinstance(node.func, ast.Attribute) else None
        if method == "cuda":
            self._record(node, f"`{ast.unparse(node)}` now moves to mps", "chooses CUDA")
            self.generic_visit(node)
            # The literal "mps" lets this package see, from a function's constants, that the function uses the device.
            node.func = self._runtime_call("replace_cuda_method", node.func, "mps")
            return node
        if method in ("to", "copy_"):
            self._make_blocking(node)
        if not node.args:
            return self.generic_visit(node)

        first_argument = node.args[0]
        if isinstance(node.func, ast.Attribute) and method in _LOOKUP_METHODS and _cuda_strings_in(first_argument):
            # `name.startswith("cuda")` becomes `runtime.as_cuda(name).startswith("cuda")`.
            self._protected.update(_cuda_strings_in(first_argument))
            self.generic_visit(node)
            node.func.value = self._wrap_in_as_cuda(node.func.value)
            return node

        function = self._names.full_name(node.func)
        if (method or function) in _TEXT_FUNCTIONS:
            self._protected.update(node.args)
        if function in _ATTRIBUTE_FUNCTIONS and self._names.full_name(first_argument) != "torch":
            # `getattr(args, "cuda")` reads a setting and stays, whereas `getattr(torch, "cuda")` gives `torch.mps`.
            object_and_name = node.args[:2]
            self._protected.update(object_and_name)
        if function == "torch.device" and isinstance(first_argument, ast.Constant) and first_argument.value == 0:
            node.args[0] = ast.copy_location(ast.Constant("cuda:0"), first_argument)  # A bare index is a CUDA GPU.
        self.generic_visit(node)
        if method == "to" or function == "torch.device":
            node.args[0] = self._wrap_in_as_mps(node.args[0])
        return node

    def _make_blocking(self, call: ast.Call) -> None:
        """Turn `non_blocking` off. On `mps`, unlike on CUDA, editing the source too early corrupts an upload."""
        for keyword in call.keywords:
            if keyword.arg == "non_blocking" and ast.unparse(keyword.value) != "False":
                self._record(keyword.value, f"`{ast.unparse(keyword)}` is now `non_blocking=False`")
                keyword.value = ast.copy_location(ast.Constant(False), keyword.value)

    # The string "cuda". It becomes "mps" where it chooses a device. Where the program searches for it or compares with
    # it, the string stays, and `runtime.as_cuda` renames "mps" to "cuda" in the other value. That works both for the
    # name of a device and for the name of a setting.

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if not _is_cuda_string(node) or node in self._protected:
            return node
        mps_string = str(node.value).replace("cuda", "mps")
        self._record(node, f"{node.value!r} is now {mps_string!r}", "chooses CUDA")
        return ast.copy_location(ast.Constant(mps_string), node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        """Rewrite keyword arguments that take a device, and handle argparse's `dest` and `choices`."""
        if node.arg == "dest":  # This is the name of a setting.
            return node
        if node.arg == "choices" and isinstance(node.value, ast.List | ast.Tuple):
            # Keep "cuda" and add "mps", so that the command line may name either.
            node.value.elts += [self.visit(string) for string in _cuda_strings_in(node.value)]
            return node
        self.generic_visit(node)
        if _DEVICE_KEYWORD.fullmatch(node.arg or ""):
            node.value = self._wrap_in_as_mps(node.value)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        """Rename the key "cuda" only in a table by device, such as `{"cuda": 256, "cpu": 32}`, that lacks "mps"."""
        constant_keys = [key.value for key in node.keys if isinstance(key, ast.Constant)]
        if "cpu" not in constant_keys or "mps" in constant_keys:
            self._protected.update(key for key in node.keys if key is not None)
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """Rewrite a read of `table["cuda"]` as `runtime.as_cuda(table)["cuda"]`. A write keeps its key."""
        if not _is_cuda_string(node.slice):
            return self.generic_visit(node)
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            node.value = self._wrap_in_as_cuda(node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Rewrite `name == "cuda"` as `runtime.as_cuda(name) == "cuda"`, and likewise for the other operators."""
        operands = [node.left, *node.comparators]
        if not any(_cuda_strings_in(operand) for operand in operands):
            return self.generic_visit(node)
        self._record(node, f"`{ast.unparse(node)}` now takes mps for CUDA")
        new_operands = []
        for operand in operands:
            cuda_strings = _cuda_strings_in(operand)
            self._protected.update(cuda_strings)
            visited = self.visit(operand)
            new_operands.append(visited if cuda_strings else self._wrap_in_as_cuda(visited))
        node.left, *node.comparators = new_operands
        return node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        """Rewrite `case "cuda"` as `case "cuda" | "mps"`."""
        if not _is_cuda_string(node.value):
            return node
        mps_pattern = ast.MatchValue(self.visit(node.value))
        return ast.copy_location(ast.MatchOr([node, mps_pattern]), node)

    # The two exceptions in the module docstring: branches that need CUDA itself, and tests for `fork`.

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        """Steer a test about CUDA away from a branch that needs CUDA itself, by adding `and False` or `or True`.

        The original test is still evaluated, since it may have side effects.
        """
        needed_by_body = self._names.first_cuda_only_name(node.body)
        needed_by_else = self._names.first_cuda_only_name(node.orelse)
        needed = needed_by_body or needed_by_else
        if needed and self._names.is_about_cuda(node.test):
            self._record(node, f"the branch of `if {ast.unparse(node.test)}` that needs `{needed}` is not taken")
            if needed_by_body:
                new_test = ast.BoolOp(ast.And(), [node.test, ast.copy_location(ast.Constant(False), node.test)])
            else:
                new_test = ast.BoolOp(ast.Or(), [node.test, ast.copy_location(ast.Constant(True), node.test)])
            node.test = ast.copy_location(new_test, node.test)
        return self.generic_visit(node)

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """In a test such as `torch.cuda.is_available() and not is_fork`, answer as if `fork` weren't in use."""
        if self._names.is_about_cuda(node):
            for index, operand in enumerate(node.values):
                value = self._names.value_without_fork(operand)
                if value is not None:
                    self._record(operand, f"`{ast.unparse(operand)}` is now {value} beside the test for CUDA")
                    node.values[index] = ast.copy_location(ast.Constant(value), operand)
        return self.generic_visit(node)

    # Building the new nodes.

    def _wrap_in_as_cuda(self, node: ast.expr) -> ast.expr:
        return self._runtime_call("as_cuda", node)

    def _wrap_in_as_mps(self, node: ast.expr) -> ast.expr:
        """Make a CUDA device that is only known at run time, as from a config file, turn into `mps`."""
        if isinstance(node, ast.Constant | ast.Starred):
            return node
        return self._runtime_call("as_mps", node, f"{self._file}:{node.lineno}")

    def _runtime_call(self, function: str, node: ast.expr, *strings: str) -> ast.expr:
        """Return the expression `runtime.function(node, *strings)`, at the position of `node`."""
        self.calls_runtime = True
        runtime = ast.Name(_RUNTIME_ALIAS, ast.Load())
        callee = _copy_location_to_all(ast.Attribute(runtime, function, ast.Load()), node)
        constants = [ast.copy_location(ast.Constant(string), node) for string in strings]
        return ast.copy_location(ast.Call(callee, [node, *constants], []), node)

    def _record(self, node: ast.expr | ast.stmt, description: str, kind: _ChangeKind = "other") -> None:
        self.changes.append(Change(node.lineno, description, kind))


class _Names:
    """What the names in one file stand for, as far as its imports and assignments show."""

    def __init__(self, tree: ast.Module) -> None:
        self._imports: dict[str, str] = {}  # From a local name to its dotted name, such as "th" to "torch".
        self._cuda_flags: set[str] = set()  # Variables such as `fast = torch.cuda.is_available()`.
        # Variables that hold a test for `fork`, each with its value if the start method isn't `fork`. TorchRL's
        # tutorials call theirs `is_fork`, and a notebook may have set it in an earlier cell, outside this tree.
        self._fork_flags = {"is_fork": False}
        for node in ast.walk(tree):
            self._record_import(node)
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        for assignment in sorted(assignments, key=lambda node: node.lineno):
            self._record_flags(assignment)

    def _record_import(self, node: ast.AST) -> None:
        """Record the names that `node` binds, if it is any `import`, or a `from` import out of `torch`."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.asname:
                    self._imports[alias.asname] = alias.name
                else:
                    package = alias.name.partition(".")[0]
                    self._imports[package] = package
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch":
            for alias in node.names:
                self._imports[alias.asname or alias.name] = f"{node.module}.{alias.name}"

    def _record_flags(self, assignment: ast.Assign) -> None:
        """Record the variables that `assignment` sets, if its value is a test for `fork` or is about CUDA."""
        value = assignment.value
        variables = [name for name in map(self.full_name, assignment.targets) if name]
        value_without_fork = self.value_without_fork(value)
        is_test = isinstance(value, ast.BoolOp | ast.UnaryOp | ast.Compare | ast.Name)
        calls_cuda = isinstance(value, ast.Call) and self.full_name(value.func).startswith("torch.cuda.")
        if value_without_fork is not None:
            self._fork_flags.update(dict.fromkeys(variables, value_without_fork))
        elif calls_cuda or (is_test and self.is_about_cuda(value)):
            self._cuda_flags.update(variables)

    def full_name(self, node: ast.AST) -> str:
        """Return the dotted name of `node` with its import resolved, or "" if `node` is not a name."""
        if isinstance(node, ast.Name):
            return self._imports.get(node.id, node.id)
        if isinstance(node, ast.Attribute):
            owner = self.full_name(node.value)
            return f"{owner}.{node.attr}" if owner else ""
        return ""

    def may_be_torch(self, node: ast.AST) -> bool:
        """Whether `node` is `torch`, or a variable of unknown origin: a notebook's import may be in another cell."""
        return isinstance(node, ast.Name) and self._imports.get(node.id, "torch") == "torch"

    def is_about_cuda(self, test: ast.expr) -> bool:
        """Whether `test` mentions CUDA, the GPU, a graph or a stream, or reads a flag that was set from such a test."""
        for node in ast.walk(test):
            text = str(node.value) if isinstance(node, ast.Constant) else self.full_name(node)
            if text in self._cuda_flags or re.search("cuda|gpu|graph|stream", text, re.IGNORECASE):
                return True
        return False

    def value_without_fork(self, test: ast.expr) -> bool | None:
        """Return what `test` gives if the start method isn't `fork`, or `None` if `test` asks something else."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self.value_without_fork(test.operand)
            return None if inner is None else not inner
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.NotEq):
            operands = [test.left, *test.comparators]
            if any(isinstance(operand, ast.Constant) and operand.value == "fork" for operand in operands):
                return isinstance(test.ops[0], ast.NotEq)
        return self._fork_flags.get(self.full_name(test))

    def first_cuda_only_name(self, branch: Sequence[ast.stmt] | ast.expr) -> str | None:
        """Return the first member of `torch.cuda` in `branch` that needs real CUDA, such as `torch.cuda.Stream`."""
        nodes = [branch] if isinstance(branch, ast.expr) else branch
        for node in _walk_unconditional(nodes):
            module, _, member = self.full_name(node).rpartition(".")
            if module == "torch.cuda" and member not in _WORKS_WITHOUT_CUDA:
                return self.full_name(node)
        return None


def _walk_unconditional(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants, except inner branches and functions, which may never run."""
    for node in nodes:
        if not isinstance(node, _MAY_NEVER_RUN):
            yield node
            yield from _walk_unconditional(list(ast.iter_child_nodes(node)))


def _is_cuda_string(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and bool(_CUDA_STRING.fullmatch(node.value))


def _cuda_strings_in(node: ast.expr) -> list[ast.expr]:
    """Return `[node]` if it is a string such as "cuda", or all such items if it is a literal tuple, list or set."""
    items = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return [item for item in items if _is_cuda_string(item)]


def _import_runtime(tree: ast.Module) -> None:
    """Insert the import of `cuda_runtime` after the docstring and the `__future__` imports, which must come first."""
    index = 0 if ast.get_docstring(tree) is None else 1
    while getattr(tree.body[index], "module", None) == "__future__":
        index += 1
    source = f"import {cuda_runtime.__name__} as {_RUNTIME_ALIAS}"
    tree.body.insert(index, _parse_statement(source, located_at=tree.body[index]))


def _parse_statement(source: str, located_at: ast.AST) -> ast.stmt:
    (statement,) = ast.parse(source).body
    return _copy_location_to_all(statement, located_at)


def _copy_location_to_all(new: Any, old: ast.AST) -> Any:
    """Give `new` and all its descendants the line and the columns of `old`, and return `new`."""
    for node in ast.walk(new):
        ast.copy_location(node, old)
    return new
