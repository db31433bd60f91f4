"""pytest's fixtures: finding them, and turning one into plain steps."""

import ast
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from repairgym.mining.statements.parameters import argument
from repairgym.mining.statements.sources import (
    Function,
    Module,
    arguments_of,
    assignment,
    dotted,
    last_name,
    leaves,
    used,
)


@dataclass(frozen=True)
class Fixture:
    module: Module
    function: Function
    mark: ast.expr

    def option(self, name: str) -> ast.expr | None:
        return argument(self.mark, name) if isinstance(self.mark, ast.Call) else None

    @property
    def name(self) -> str:
        given = self.option("name")
        return str(given.value) if isinstance(given, ast.Constant) else self.function.name

    @property
    def needs(self) -> list[str]:
        return [name for name in arguments_of(self.function) if name != "request"]

    def as_parametrize(self) -> ast.expr | None:
        """The mark that would give the ids which its `params` give."""
        if not (params := self.option("params")):
            return None
        ids = [ast.keyword("ids", given)] if (given := self.option("ids")) else []
        return ast.Call(ast.Name("parametrize", ast.Load()), [ast.Constant(self.name), params], ids)

    def as_steps(self, param: ast.expr | None) -> list[ast.stmt] | None:
        """Its body, if that runs straight to the one value which it gives."""
        if isinstance(self.function, ast.AsyncFunctionDef):
            return None
        steps: list[ast.stmt] = []
        for step in _WithoutRequest(param).visit(copy.deepcopy(self.function)).body:
            if "request" in used(step):
                return None
            match step:
                case ast.Return(value=value) | ast.Expr(value=ast.Yield(value=value)):
                    return [*steps, assignment(self.name, value)] if value else steps
            if leaves(step):
                return None
            steps.append(step)
        return steps


def fixtures_in(module: Module, body: Iterable[ast.stmt]) -> Iterator[Fixture]:
    for function in body:
        if isinstance(function, Function):
            marks = (x for x in function.decorator_list if last_name(x).endswith("fixture"))
            yield from (Fixture(module, function, mark) for mark in marks)


def asked_for(marks: Iterable[ast.expr]) -> Iterator[str]:
    """The fixtures that `usefixtures` marks name."""
    for mark in marks:
        if isinstance(mark, ast.Call) and last_name(mark) == "usefixtures":
            yield from (str(x.value) for x in mark.args if isinstance(x, ast.Constant))


class _WithoutRequest(ast.NodeTransformer):
    def __init__(self, param: ast.expr | None) -> None:
        self._param = param

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if dotted(node) == "request.param" and self._param:
            return self._param
        if dotted(node.value) in ("request.cls", "request.instance") and not node.attr.startswith("__"):
            return ast.Attribute(ast.Name("self", ast.Load()), node.attr, node.ctx)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        """With `request.param` filled in, `if 'json' == 'json'` is just its first branch."""
        self.generic_visit(node)
        match node.test:
            case ast.Compare(ast.Constant(left), [ast.Eq() | ast.NotEq() as sign], [ast.Constant(right)]):
                return node.body if (left == right) == isinstance(sign, ast.Eq) else node.orelse
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if dotted(node.value) == "request.addfinalizer" else self.generic_visit(node)
