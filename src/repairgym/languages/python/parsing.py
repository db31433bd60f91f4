"""Parses other people's Python from any thread, and finds the functions that a change touches."""

import ast
import threading
import warnings
from collections.abc import Iterator

_FILENAME = "<mined source>"
# Python 3.11 keeps the depth of a parse in state that all threads share.
_parsing = threading.Lock()

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def parse_python(source: str | bytes) -> ast.Module | None:
    """Parse a module. Gives None also for syntax that is older or newer than this interpreter's."""
    with _parsing:
        warnings.filterwarnings("ignore", module=_FILENAME)  # Old code is full of invalid escapes.
        try:
            return ast.parse(source, _FILENAME)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def changed_functions(old: bytes, new: bytes) -> list[range] | None:
    """Give the lines in `old` of each function whose body differs in `new`.

    Gives None if a test could notice the change without running one of those lines as an imported module's.
    """
    before, after = parse_python(old), parse_python(new)
    if not (before and after):
        return None
    try:
        ours, theirs = _take_bodies(before), _take_bodies(after)
        if ast.dump(before) != ast.dump(after):
            return None
    except RecursionError:
        return None
    changed = [lines for (lines, one), (_, other) in zip(ours, theirs, strict=True) if one != other]
    # Coverage does not see a body without statements, or a module that is run as a script.
    return None if changed and (not all(changed) or b"__main__" in old) else changed


def _take_bodies(module: ast.Module) -> list[tuple[range, list[str]]]:
    """Remove the statements of each outermost function, and give their lines and their dumps."""
    taken = []
    for function in _outermost_functions(module):
        constants = [x for x in function.body[:1] if _is_constant(x)]
        body = [x for x in function.body if not _is_constant(x)]
        lines = range(body[0].lineno, (function.end_lineno or 0) + 1) if body else range(0)
        taken.append((lines, list(map(ast.dump, body))))
        function.body = constants
    return taken


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _outermost_functions(node: ast.AST) -> Iterator[_Function]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _outermost_functions(child)


def bound_name(alias: ast.alias) -> str:
    """Give the name that an import binds."""
    return alias.asname or alias.name.partition(".")[0]


def bound(node: ast.AST) -> set[str]:
    """Give the names that a statement binds in its own scope."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.alias():
            return {bound_name(node)}
        case ast.Name(ctx=ast.Store()):
            return {node.id}
        case ast.Lambda() | ast.comprehension():
            return set()
    own = {node.name} if isinstance(node, ast.ExceptHandler) and node.name else set()
    return own.union(*map(bound, ast.iter_child_nodes(node)))
