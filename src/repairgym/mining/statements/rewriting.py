"""Rewrites a test's code as a user would write it, with only the imports and helpers that it needs."""

import ast
import builtins
import copy
import posixpath
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from repairgym.languages.python.parsing import bound_name
from repairgym.mining.statements.sources import Function, Module, Sources, dotted, last_name, used

TEST_CASE = "case"
"""The variable that replaces `self` where a real TestCase is needed."""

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

_LONG_HELPER = 12
_ALWAYS_KNOWN = {"pytest", "unittest", "tempfile", "pathlib"}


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
    keeps_self: bool = False,
) -> list[ast.stmt]:
    """Copy a statement from the test file at `path`, with no test class and with plain assertions.

    `member` gives the variable that stands for an attribute of `self`, and `is_equality` says which functions
    are just `assertEqual`. With `keeps_self`, the statement stays part of a method.
    """
    # A test's docstring often tells of the fix. Those of its helpers may be what is tested.
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return []
    holder = ast.Module([copy.deepcopy(statement)], [])
    _Plain(path, member, is_equality, keeps_self).visit(holder)
    return holder.body


class _Fill(ast.NodeTransformer):
    def __init__(self, arguments: list[ast.expr]) -> None:
        self._arguments = arguments

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return self._arguments[node.value] if isinstance(node.value, int) else node


class _Plain(ast.NodeTransformer):
    def __init__(
        self,
        path: str,
        member: Callable[[str], str | None],
        is_equality: Callable[[str], bool],
        in_method: bool,
    ) -> None:
        self._path, self._member, self._is_equality = path, member, is_equality
        self._in_method = in_method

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


# The imports and helpers that test code needs to stand alone.


class Preamble:
    """Collects the imports and definitions that come before a reproducer's steps, but no `spare` method."""

    def __init__(
        self, sources: Sources, hidden: Collection[str], modules: Sequence[Module], spare: Collection[str]
    ) -> None:
        self._sources, self._hidden, self._modules, self._spare = sources, hidden, modules, spare
        self._imports: dict[str, set[str]] = {}
        """The names taken from each module; under "", the modules imported whole."""
        self._definitions: dict[ast.stmt, list[ast.stmt]] = {}
        self._seen: set[tuple[Module, str]] = set()

    def provide(self, names: Iterable[str], modules: Sequence[Module]) -> None:
        """Import or define each name, from the first of `modules` that has it."""
        for name in sorted(names):
            if home := next((module for module in modules if name in module.statements), None):
                self._take(home, name)
            elif name in _ALWAYS_KNOWN:
                self._import("", ast.alias(name))
            elif not hasattr(builtins, name):
                any(self._by_star(module, name) for module in modules)

    def postpone_annotations(self) -> None:
        """Import `annotations` from the future, if the test's own file does."""
        self.provide(["annotations"], [x for x in self._modules[:1] if "annotations" in x.statements])

    def imports(self, code: str) -> str:
        """Write the import statements for `code`, which must hold the definitions too."""
        whole = self._imports.get("", set())
        # A test file imports submodules for its other tests, and their names could point to the fix.
        spare = {x for x in whole if x.partition(".")[0] in whole - {x} and " " not in x and x not in code}
        lines = [(name, f"import {name}") for name in sorted(whole - spare)]
        for module, names in sorted(self._imports.items()):
            if module and (listed := sorted(names - {"*"})):
                lines.append((module, f"from {module} import {', '.join(listed)}"))
            if "*" in names:
                lines.append((module, f"from {module} import *"))
        lines.sort(key=lambda x: x[0].partition(".")[0].partition(" ")[0] not in sys.stdlib_module_names)
        return "\n".join(line for _, line in sorted(lines, key=lambda x: x[0] != "__future__"))

    def definitions(self) -> list[ast.stmt]:
        return [each for group in self._definitions.values() for each in group]

    def _take(self, module: Module, name: str) -> None:
        if (module, name) in self._seen:
            return
        self._seen.add((module, name))
        for statement in module.statements[name]:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    if bound_name(alias) == name:
                        self._follow(module, statement, alias)
            elif statement not in self._definitions:
                copies = plain(statement, module.path)
                for owner in (x for x in copies if isinstance(x, ast.ClassDef)):
                    kept = [
                        x for x in owner.body if f"{owner.name}.{getattr(x, 'name', '')}" not in self._spare
                    ]
                    owner.body = kept or [ast.Pass()]
                self.provide(set[str]().union(*map(used, copies)), [module])
                self._definitions[statement] = copies

    def _follow(self, module: Module, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> None:
        if isinstance(statement, ast.Import):
            self._import("", alias)
            return
        helper = self._sources.helper_module(module, statement)
        found = helper and self._sources.definition(helper, alias.name)
        if not (helper and found):
            self._import(self._sources.absolute_name(module, statement), alias)
        elif found[0].path not in self._hidden and _is_long(found[1]):
            path = found[0].path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__")
            self._import(path.replace("/", "."), alias)
        else:
            self.provide([alias.name], [helper])
            if alias.asname:
                rename = ast.Assign([ast.Name(alias.asname, ast.Store())], ast.Name(alias.name, ast.Load()))
                self._definitions[rename] = [rename]

    def _by_star(self, module: Module, name: str) -> bool:
        """Take a name from a helper that is imported with `*`, or else repeat the other such imports."""
        modules, others = [module], list[str]()
        for place in modules:
            if name in place.statements:
                self._take(place, name)
                return True
            nodes = (x for statement in place.statements.get("*", ()) for x in ast.walk(statement))
            for star in (x for x in nodes if isinstance(x, ast.ImportFrom) and x.names[0].name == "*"):
                if not (helper := self._sources.helper_module(place, star)):
                    others.append(self._sources.absolute_name(place, star))
                elif helper not in modules:
                    modules.append(helper)
        for other in others:
            self._import(other, ast.alias("*"))
        return bool(others)

    def _import(self, module: str, alias: ast.alias) -> None:
        self._imports.setdefault(module, set()).add(ast.unparse(alias))


def _is_long(statement: ast.stmt) -> bool:
    lines = (statement.end_lineno or 0) - statement.lineno
    return isinstance(statement, Function | ast.ClassDef) and lines > _LONG_HELPER
