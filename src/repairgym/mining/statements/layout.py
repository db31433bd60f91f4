"""Syntax trees as readable code. `ast.unparse` alone puts a table or a page of text on one line."""

import ast
import copy
import re
from collections.abc import Sequence

_WIDTH = 100
_STEP = "    "


def as_code(statements: Sequence[ast.stmt]) -> list[str]:
    texts = (ast.unparse(ast.fix_missing_locations(_laid_out(copy.deepcopy(x), 0))) for x in statements)
    return [re.sub(r"^( *class .*:\n)\n", r"\1", text, flags=re.M) for text in texts]


def _verbatim(text: str) -> ast.expr:
    """A node that unparses as `text`."""
    return ast.Name(text, ast.Load())


def _laid_out(statement: ast.stmt, depth: int) -> ast.stmt:
    for node in ast.iter_child_nodes(statement):
        for inner in node.body if isinstance(node, ast.ExceptHandler) else [node]:
            if isinstance(inner, ast.stmt):
                _laid_out(inner, depth + 1)
    match statement:
        case ast.Assert(test=ast.Compare(left=left, comparators=[right]) as test):
            if len(ast.unparse(test)) + 4 * depth + 7 > _WIDTH:
                half = _WIDTH // 2
                test.left, test.comparators = _broken(left, depth, half), [_broken(right, depth, half)]
        case ast.Expr(value=ast.Constant()):
            pass  # A docstring keeps its own lines.
        case ast.Assign() | ast.Expr() | ast.Return() if statement.value:
            statement.value = _broken(statement.value, depth, _WIDTH - 4 * depth - 12)
    return statement


def _broken(node: ast.expr, depth: int, room: int) -> ast.expr:
    return node if _fits(node, room) else _verbatim(_lines(node, depth, room))


def _fits(node: ast.expr, room: int) -> bool:
    """Rows of text that their author set one below the other stay so."""
    for rows in (x.elts for x in ast.walk(node) if isinstance(x, ast.List)):
        starts = {
            getattr(x, "lineno", 0) for x in rows if isinstance(x, ast.Constant) and isinstance(x.value, str)
        }
        if len(starts) == len(rows) > 2:
            return False
    return len(ast.unparse(node)) <= room


def _lines(node: ast.expr, depth: int, room: int) -> str:
    flat = ast.unparse(node)
    if _fits(node, room):
        return flat

    def inner(item: ast.expr) -> str:
        return _lines(item, depth + 1, _WIDTH - 4 * depth - 5)

    match node:
        case ast.Constant(value=str(text)) if "\n" in text.rstrip("\n"):
            opening, items, closing, comma = "(", list(map(repr, text.splitlines(keepends=True))), ")", ""
        case ast.List(elts=elements) | ast.Tuple(elts=elements) | ast.Set(elts=elements) if elements:
            opening, items, closing, comma = flat[0], list(map(inner, elements)), flat[-1], ","
        case ast.Dict(keys=keys, values=values) if keys:
            pairs = zip(keys, values, strict=True)
            items = [(f"{ast.unparse(key)}: " if key else "**") + inner(value) for key, value in pairs]
            opening, closing, comma = "{", "}", ","
        case ast.Call(func=function, args=[ast.List() | ast.Dict() as only], keywords=[]):
            return f"{ast.unparse(ast.Call(function, [], []))[:-1]}{_lines(only, depth, 0)})"
        case ast.Call(func=function, args=arguments, keywords=keywords) if arguments or keywords:
            items = [*map(inner, arguments)]
            items += [(f"{x.arg}=" if x.arg else "**") + inner(x.value) for x in keywords]
            opening, closing, comma = ast.unparse(ast.Call(function, [], []))[:-1], ")", ","
        case ast.Constant() | ast.Name() | ast.Attribute() | ast.Subscript() | ast.JoinedStr():
            return flat
        case _:
            return flat if isinstance(node, ast.Starred | ast.Call) else f"({flat})"
    rows: list[str] = []
    for item in items:
        if comma and rows and len(item) < 12 and len(rows[-1]) < 60 and all(len(x) < 12 for x in items):
            rows[-1] += f" {item},"
        else:
            rows.append(f"{_STEP * (depth + 1)}{item}{comma}")
    return "\n".join([opening, *rows, _STEP * depth + closing])
