"""Parses test files, and finds where each name in them comes from. Nothing here runs their code."""

import ast
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from repairgym.harness.evaluation.audit.fairness import text_of
from repairgym.languages.python import conventions
from repairgym.languages.python.parsing import bound, bound_name, parse_python
from repairgym.patches.changes import Tree

Function = ast.FunctionDef | ast.AsyncFunctionDef


@lru_cache(maxsize=64)
def parse(text: str) -> ast.Module | None:
    """Parse Python, with a cache. The tree is shared, so change only copies of it."""
    return parse_python(text)


def statements_in(text: str) -> list[ast.stmt]:
    """Parse Python into nodes of its own, or raise SyntaxError."""
    if not (tree := parse_python(text)):
        raise SyntaxError(text)
    return tree.body


def dotted(node: ast.AST) -> str:
    """Spell a dotted name, or a call to one, as `a.b.c`. Any other node gives an empty string."""
    if isinstance(node, ast.Call):
        node = node.func
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    return dotted(node).rpartition(".")[2]


def used(node: ast.AST) -> set[str]:
    """Give the names that a statement reads from its own scope or beyond."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = set[str]().union(*map(used, ast.iter_child_nodes(node)))
    match node:
        case ast.AugAssign(target=ast.Name(id=name)):
            names.add(name)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            names -= {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
            if isinstance(node.body, list):
                names = names.difference(*map(bound, node.body)) | (names & globals_of(node))
            names |= used(node.args)
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            names = names.difference(*(bound(x.target) for x in node.generators))
            names |= used(node.generators[0].iter)
    return names


def globals_of(node: ast.AST) -> set[str]:
    return {name for x in ast.walk(node) if isinstance(x, ast.Global) for name in x.names}


def arguments_of(function: Function) -> list[str]:
    given = function.args.args[: len(function.args.args) - len(function.args.defaults)]
    return [x.arg for x in (*given, *function.args.kwonlyargs) if x.arg not in ("self", "cls")]


def leaves(node: ast.AST) -> bool:
    """Tell whether code only makes sense inside its function, as `return`, `await` and `nonlocal` do."""
    if isinstance(node, Function | ast.Lambda):
        return any(isinstance(x, ast.Nonlocal) for x in ast.walk(node))
    is_exit = isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Await)
    return is_exit or any(map(leaves, ast.iter_child_nodes(node)))


def assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value, lineno=0)


def _changed(statement: ast.stmt) -> set[str]:
    """Give the names that a statement binds, or whose objects it plainly alters: `a.b = 1`, `a.append(1)`."""
    names = bound(statement)
    if isinstance(statement, Function | ast.ClassDef):
        return names
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            names.add(dotted(node.value).partition(".")[0])
        if isinstance(node, ast.Expr) and "." in (called := dotted(node.value)):
            names.add(called.partition(".")[0])
    return names


@dataclass(frozen=True, eq=False)
class Module:
    path: str
    text: str
    tree: ast.Module

    @cached_property
    def statements(self) -> dict[str, list[ast.stmt]]:
        """Give, for each global name, the statements that bind or alter it."""
        found: dict[str, list[ast.stmt]] = {}
        for statement in self.tree.body:
            if not (isinstance(statement, ast.If) and "__name__" in used(statement.test)):
                for name in _changed(statement):
                    found.setdefault(name, []).append(statement)
        return found


class Sources:
    """A repository's test files and their helpers."""

    def __init__(self, files: Tree) -> None:
        self._files = files
        self._modules: dict[str, Module | None] = {}

    def module(self, path: str) -> Module | None:
        if path not in self._modules:
            text = text_of(self._files.get(path)) if path.endswith(".py") else ""
            tree = parse(text) if text else None
            self._modules[path] = Module(path, text, tree) if tree else None
        return self._modules[path]

    def conftests(self, path: str) -> Iterator[Module]:
        """Yield the `conftest.py` files that apply to `path`, the nearest first."""
        while path:
            path = posixpath.dirname(path)
            if module := self.module(posixpath.join(path, "conftest.py")):
                yield module

    def helper_module(self, importer: Module, statement: ast.ImportFrom) -> Module | None:
        """Find the file that `statement` imports from, if it belongs to the tests."""
        folder = posixpath.dirname(importer.path)
        for _ in range(statement.level - 1):
            folder = posixpath.dirname(folder)
        for root in [folder] if statement.level else ["", folder, "src"]:
            stem = posixpath.join(root, *(statement.module or "").split(".")).rstrip("/")
            for path in (f"{stem}.py", f"{stem}/__init__.py"):
                if conventions.is_test(path) and path != importer.path and (found := self.module(path)):
                    return found
        return None

    def absolute_name(self, importer: Module, statement: ast.ImportFrom) -> str:
        if not statement.level:
            return statement.module or ""
        folders = importer.path.split("/")[: -statement.level]
        start = max(len(folders) - 1, 0)
        while start and "/".join([*folders[:start], "__init__.py"]) in self._files:
            start -= 1
        return ".".join([*folders[start:], *filter(None, [statement.module])])

    def definition(self, module: Module, name: str, depth: int = 0) -> tuple[Module, ast.stmt] | None:
        """Find the statement that last binds `name`, following imports among the tests."""
        binders = [x for x in module.statements.get(name, ()) if name in bound(x)]
        for statement in binders[-1:] or module.statements.get("*", []):
            if not isinstance(statement, ast.ImportFrom):
                return module, statement
            if depth < 10 and (helper := self.helper_module(module, statement)):
                original = next((x.name for x in statement.names if bound_name(x) == name), name)
                if found := self.definition(helper, original, depth + 1):
                    return found
        return None

    def lineage(self, module: Module, owner: ast.ClassDef) -> list[tuple[Module, ast.ClassDef]]:
        """List a class, and then those of its bases that the tests define."""
        found = [(module, owner)]
        for place, each in found:
            for base in each.bases:
                match self.definition(place, dotted(base)):
                    case (home, ast.ClassDef() as parent) if (home, parent) not in found:
                        found.append((home, parent))
        return found


def named(body: Iterable[ast.stmt], name: str) -> ast.stmt | None:
    """Find the last statement that binds `name`, looking inside conditions."""
    found = None
    for statement in body:
        if name in bound(statement):
            is_block = isinstance(statement, ast.If | ast.Try | ast.With)
            inner = (x for x in ast.iter_child_nodes(statement) if isinstance(x, ast.stmt))
            found = named(inner, name) if is_block else statement
    return found
