"""Rewriting a test's code as a user would write it: with no test class and with plain assertions."""

import ast
import copy
import posixpath
from collections.abc import Callable
from typing import Any

from repairgym.mining.statements.sources import Function, dotted, last_name

TEST_CASE = "case"
"""What stands for `self` where it cannot be done without."""

_ASSERTIONS = {
    "0 == 1": "Equal Equals ListEqual DictEqual SetEqual TupleEqual SequenceEqual MultiLineEqual",
    "0 != 1": "NotEqual NotEquals",
    "0": "True",
    "not 0": "False",
    "0 is 1": "Is",
    "0 is not 1": "IsNot",
    "0 is None": "IsNone",
    "0 is not None": "IsNotNone",
    "0 in 1": "In",
    "0 not in 1": "NotIn",
    "0 < 1": "Less",
    "0 <= 1": "LessEqual",
    "0 > 1": "Greater",
    "0 >= 1": "GreaterEqual",
    "isinstance(0, 1)": "IsInstance",
    "not isinstance(0, 1)": "NotIsInstance",
}
_FORMS = {
    f"self.assert{name}": ast.parse(form, mode="eval").body
    for form, names in _ASSERTIONS.items()
    for name in names.split()
}
_DROPPED = ("self.addCleanup", "self.skipTest")


def is_assertion(statement: ast.AST) -> bool:
    match statement:
        case ast.Expr(value=ast.Call() as call):
            return last_name(call).lstrip("_").startswith(("assert", "check", "eq_", "raises"))
        case ast.With(items=items) if any(_expects(item.context_expr) for item in items):
            return True
        case ast.With() | ast.For() | ast.If() | ast.Try() | ast.AsyncWith():
            return any(map(is_assertion, ast.iter_child_nodes(statement)))
    return isinstance(statement, ast.Assert)


def _expects(manager: ast.expr) -> bool:
    return last_name(manager).lower().startswith(("raises", "warns", "assert", "deprecated_call"))


def plain(
    statement: ast.stmt,
    path: str,
    member: Callable[[str], str | None] = lambda _: None,
    is_equality: Callable[[str], bool] = lambda _: False,
) -> list[ast.stmt]:
    """A copy of a statement from the file at `path`.

    `member` gives the variable that stands for an attribute of `self`, and `is_equality` says which
    functions are just `assertEqual`.
    """
    # A test's docstring often tells of the fix. Those of its helpers may be what is tested.
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return []
    holder = ast.Module([copy.deepcopy(statement)], [])
    _Plain(path, member, is_equality).visit(holder)
    return holder.body


class _Fill(ast.NodeTransformer):
    def __init__(self, arguments: list[ast.expr]) -> None:
        self._arguments = arguments

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return self._arguments[node.value] if isinstance(node.value, int) else node


class _Plain(ast.NodeTransformer):
    def __init__(
        self, path: str, member: Callable[[str], str | None], is_equality: Callable[[str], bool]
    ) -> None:
        self._path, self._member, self._is_equality = path, member, is_equality
        self._in_method = False

    def generic_visit(self, node: ast.AST) -> ast.AST:
        outside = self._in_method
        if isinstance(node, Function | ast.Lambda):
            self._in_method |= any(x.arg in ("self", "cls") for x in node.args.args)
        super().generic_visit(node)
        self._in_method = outside
        if not isinstance(node, ast.Module) and getattr(node, "body", None) == []:
            vars(node)["body"] = [ast.Pass()]
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id == "__file__":
            return ast.Constant(posixpath.join(posixpath.dirname(self._path), "example.py"))
        if node.id in ("self", "cls") and not self._in_method and self._member(node.id) is not None:
            return ast.Name(TEST_CASE, node.ctx)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = node.value.id if isinstance(node.value, ast.Name) else ""
        if owner in ("self", "cls") and not self._in_method and (name := self._member(node.attr)):
            return ast.Name(name, node.ctx)
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        match node:
            case ast.Assign(targets=[ast.Name(id=target)], value=ast.Name(id=value)) if target == value:
                return None
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        node.msg = None
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        call, name = node.value, dotted(node.value)
        if not isinstance(call, ast.Call) or self._in_method:
            return self.generic_visit(node)
        if name in _DROPPED or (isinstance(call.func, ast.Attribute) and dotted(call.func.value) == "super"):
            return None
        if not call.keywords and self._is_equality(name):
            name = "self.assertEqual"
        if (form := _FORMS.get(name)) and not any(isinstance(x, ast.Starred) for x in call.args):
            slots = [x for x in ast.walk(form) if isinstance(x, ast.Constant) and x.value is not None]
            if len(call.args) >= len(slots):
                test = _Fill(call.args).visit(copy.deepcopy(form))
                return self.generic_visit(ast.copy_location(ast.Assert(test), node))
        if name == "self.assertRaises" and len(call.args) > 1:
            raises = ast.Call(call.func, call.args[:1], [])
            action = ast.Expr(ast.Call(call.args[1], call.args[2:], call.keywords))
            return self.visit(ast.copy_location(ast.With([ast.withitem(raises)], [action]), node))
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> Any:
        match node.items:
            case [ast.withitem(ast.Call() as call, None)] if not self._in_method:
                if dotted(call) == "self.subTest":
                    self.generic_visit(node)
                    return node.body
                if dotted(call) == "self.assertRaises":
                    call.func = ast.Attribute(ast.Name("pytest", ast.Load()), "raises", ast.Load())
                    call.keywords = []
        return self.generic_visit(node)
