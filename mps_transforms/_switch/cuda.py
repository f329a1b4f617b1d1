"""Rewriting a syntax tree so that it chooses `mps` where it chose CUDA. This imports no PyTorch."""

from __future__ import annotations

import ast
import copy
import re
from typing import Any, NamedTuple

_QUESTION = re.compile(r"(\w+\.)?cuda\.(is_available|device_count)")
_DEVICE_NAME = re.compile(r"(?i)(\w*device(?!_?(type|id|ind|idx|count))\w*|dev|map_location)")
_TWINS = {"synchronize": "synchronize", "empty_cache": "empty_cache", "seed": "seed", "seed_all": "seed"}
_TWINS |= {"manual_seed": "manual_seed", "manual_seed_all": "manual_seed"}


class Change(NamedTuple):
    """`before` has become `after`. With no `after`, it chooses CUDA among other things, and stays as it is."""

    line: int
    before: str
    after: str | None
    is_a_choice: bool = False


def rewrite(tree: ast.Module) -> tuple[ast.Module, list[Change]]:
    """A copy of `tree` for `mps`, with the same line numbers, and what has changed."""
    rewriter = _Rewriter(tree)
    new = rewriter.visit(copy.deepcopy(tree))
    return ast.fix_missing_locations(new), sorted(rewriter.changes, key=lambda change: change.line)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module) -> None:
        self.changes: list[Change] = []
        nodes = list(ast.walk(tree))
        imports = [name for node in nodes if isinstance(node, ast.Import) for name in node.names]
        self._torch = {"torch", *(name.asname for name in imports if name.name == "torch" and name.asname)}
        self._answers: set[str] = set()  # Such as `use_cuda`.
        flags = [node for node in nodes if isinstance(node, ast.Assign) and not self._devices(node.value)]
        self._answers = {_dotted(name) for node in flags if self._asks(node.value) for name in node.targets} - {""}

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        body, orelse = self._devices(node.body), self._devices(node.orelse)
        if self._asks(node.test) and body and orelse and "cuda" in body | orelse:
            chosen = node.body if "cuda" in body else node.orelse
            return self._replace(node, self._in_one_change(chosen), is_a_choice=True)
        return self.generic_visit(node)

    def visit_If(self, node: Any) -> Any:
        if not self._asks(node.test):
            return self.generic_visit(node)
        before, (body, orelse) = f"if {ast.unparse(node.test)}", map(self._chosen_by, (node.body, node.orelse))
        if body is not None and orelse is not None and "cuda" in body | orelse:
            node.test = ast.copy_location(ast.Constant("cuda" in body), node.test)
            self.changes.append(Change(node.lineno, before, f"if {node.test.value}", True))
            taken = node.body if "cuda" in body else node.orelse
            for each in taken:
                if isinstance(each, ast.If):
                    self.visit(each)
                else:
                    each.value = self._device(each.value)
        elif body == {"cpu"} and not node.orelse and _denies(node.test):  # A way back from a device named earlier.
            for each in node.body:
                if isinstance(each, ast.Assign) and (_value(each.value) or self._is_constructor(each.value)):
                    each.value = self._replace(each.value, self._mps_like(each.value), True)
        elif any("cuda" in (self._chosen_by([each]) or ()) for each in (*node.body, *node.orelse)):
            self.changes.append(Change(node.lineno, before, None, True))
            live = node.body if _denies(node.test) else node.orelse
            live[:] = map(self.visit, live)
        else:
            self.generic_visit(node)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        name, library = _dotted(node.func), _dotted(node.func).partition(".")[0]
        if not isinstance(node.func, ast.Attribute):
            return self.generic_visit(node)
        if self._is_constructor(node) and self._devices(node) == {"cuda"} and _is_literal(node):
            return self._replace(node, self._mps_like(node))
        if library in self._torch and name == f"{library}.cuda.{node.func.attr}" and node.func.attr in _TWINS:
            twin = ast.parse(f"{library}.mps.{_TWINS[node.func.attr]}", mode="eval").body
            is_seeded = "manual" in name
            return self._replace(node, ast.Call(twin, node.args * is_seeded, node.keywords * is_seeded))
        if _is_move(node):
            owner = self.visit(node.func.value)
            options = [each for each in node.keywords if each.arg != "device"]
            return self._replace(node, ast.Call(ast.Attribute(owner, "to", ast.Load()), [ast.Constant("mps")], options))
        if node.args and (node.func.attr == "to" or (self._is_constructor(node) and len(node.args) == 1)):
            node.args[0] = self._literals(node.args[0])
        return self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> Any:
        node.value = self._named(node.arg, node.value)
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> Any:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            node.value = self._named(getattr(target, "id", getattr(target, "attr", None)), node.value)
        return self.generic_visit(node)

    visit_AnnAssign = visit_Assign

    def visit_arguments(self, node: ast.arguments) -> Any:
        positional = [*node.posonlyargs, *node.args]
        for names, values in ((positional, node.defaults), (node.kwonlyargs, node.kw_defaults)):
            pairs = zip(names[len(names) - len(values) :], values, strict=True)
            values[:] = [self._named(name.arg, value) for name, value in pairs]
        return self.generic_visit(node)

    def _asks(self, test: ast.AST) -> bool:
        names = [_dotted(each) for each in ast.walk(test)]
        binds = any(isinstance(each, ast.NamedExpr) for each in ast.walk(test))
        return not binds and any(_QUESTION.fullmatch(name) or name in self._answers for name in names)

    def _is_constructor(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and _dotted(node.func) in {f"{each}.device" for each in self._torch}

    def _devices(self, node: Any) -> set[str]:
        """The kinds of device that the expression `node` can choose. Nothing, if it may do anything else."""
        if isinstance(node, ast.IfExp):
            body, orelse = self._devices(node.body), self._devices(node.orelse)
            return body | orelse if body and orelse else set()
        if self._is_constructor(node) and node.args and not node.keywords:
            if any(isinstance(each, ast.Constant) and each.value != 0 for each in node.args[1:]):
                return set()  # A second GPU.
            return {"cuda"} if _value(node.args[0]) == 0 else self._devices(node.args[0])
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            return self._devices(node.args[0]) if node.args else set()
        if _is_move(node) or (isinstance(node, ast.JoinedStr) and node.values and _value(node.values[0]) == "cuda:"):
            return {"cuda"}
        if isinstance(node, ast.Name):
            return {"as it is"}
        found = re.fullmatch(r"(cuda|cpu|mps|xpu|npu)(:0)?", str(_value(node)))
        return {found[1]} if found else set()

    def _chosen_by(self, statements: list[Any]) -> set[str] | None:
        """The same for `statements`, or `None` if they may do anything else."""
        found: set[str] = set()
        for each in statements:
            if isinstance(each, ast.If):
                more = self._chosen_by([*each.body, *each.orelse])
            else:
                is_simple = isinstance(each, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr)
                more = self._devices(each.value) if is_simple else None
            if not more:
                return None
            found |= more
        return found

    def _device(self, node: Any) -> Any:
        """`node`, which is known to choose a device, with `mps` for CUDA."""
        if isinstance(node, ast.JoinedStr) or (self._is_constructor(node) and self._devices(node) == {"cuda"}):
            return self._replace(node, self._mps_like(node))
        return self.visit(self._literals(node))

    def _named(self, name: str | None, value: Any) -> Any:
        return self._literals(value) if name and _DEVICE_NAME.fullmatch(name) else value

    def _literals(self, node: Any) -> Any:
        """`node`, which stands where a device is expected, with `mps` for each CUDA literal that it may give."""
        if _value(node) in ("cuda", "cuda:0"):
            return self._replace(node, ast.Constant("mps"))
        if isinstance(node, ast.IfExp) and not self._asks(node.test):
            node.body, node.orelse = self._literals(node.body), self._literals(node.orelse)
        for field in ("elts", "values") if isinstance(node, ast.List | ast.Tuple | ast.BoolOp) else ():
            if hasattr(node, field):
                setattr(node, field, list(map(self._literals, getattr(node, field))))
        return node

    def _mps_like(self, node: Any) -> ast.expr:
        return ast.Call(node.func, [ast.Constant("mps")], []) if self._is_constructor(node) else ast.Constant("mps")

    def _in_one_change(self, node: Any) -> Any:
        count = len(self.changes)
        node = self._device(copy.deepcopy(node))
        del self.changes[count:]
        return node

    def _replace(self, old: ast.expr, new: ast.expr, is_a_choice: bool = False) -> ast.expr:
        self.changes.append(Change(old.lineno, ast.unparse(old), ast.unparse(new), is_a_choice))
        for each in ast.walk(new):
            if each is new or getattr(each, "lineno", 0) < old.lineno:
                ast.copy_location(each, old)
        return new


def _value(node: Any) -> Any:
    return node.value if isinstance(node, ast.Constant) and type(node.value) in (str, int) else None


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := _dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def _is_literal(call: ast.Call) -> bool:
    return all(_value(each) is not None for each in call.args)


def _is_move(node: Any) -> bool:
    """Whether `node` is a call of `.cuda()` that means the first GPU."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "cuda"):
        return False
    named = [*node.args, *(each.value for each in node.keywords if each.arg in ("device", None))]
    return all(_value(each) in (0, "cuda", "cuda:0") for each in named)


def _denies(test: ast.AST) -> bool:
    """Whether `test` asks for the lack of CUDA."""
    return bool(re.search(r"(?i)not [\w.]*(cuda|gpu)|device_count\(\) (== 0|< 1)", ast.unparse(test)))
