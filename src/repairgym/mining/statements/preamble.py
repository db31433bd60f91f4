"""The imports and helpers that a piece of test code needs, to stand alone."""

import ast
import builtins
import sys
from collections.abc import Collection, Iterable, Sequence

from repairgym.mining.statements.plain import plain
from repairgym.mining.statements.sources import Function, Module, Sources, bound, bound_name, used

_LONG_HELPER = 12
_ALWAYS_KNOWN = {"pytest", "unittest", "tempfile", "pathlib"}


class Preamble:
    def __init__(self, sources: Sources, hidden: Collection[str]) -> None:
        self._sources, self._hidden = sources, hidden
        self._imports: dict[str, set[str]] = {}
        """The names taken from each module; under "", the modules imported whole."""
        self._definitions: dict[ast.stmt, list[ast.stmt]] = {}
        self._seen: set[tuple[Module, str]] = set()
        self.imported: dict[str, str] = {}
        """Each imported name, with its top-level package."""
        self.defined: set[str] = set()
        self.undefined: set[str] = set()

    def provide(self, names: Iterable[str], modules: Sequence[Module]) -> None:
        """Each name comes from the first of `modules` that has it."""
        for name in sorted(names):
            if home := next((module for module in modules if name in module.statements), None):
                self._take(home, name)
            elif name in _ALWAYS_KNOWN:
                self._import("", ast.alias(name))
            elif not hasattr(builtins, name) and not any(self._by_star(x, name) for x in modules):
                self.undefined.add(name)

    def imports(self, code: str) -> str:
        """For `code`, which holds the definitions too."""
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
                self.provide(set[str]().union(*map(used, copies)), [module])
                self._definitions[statement] = copies
                self.defined |= bound(statement)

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
        stars = [x for x in module.statements.get("*", ()) if isinstance(x, ast.ImportFrom)]
        for statement in stars:
            if (helper := self._sources.helper_module(module, statement)) and name in helper.statements:
                self._take(helper, name)
                return True
        for statement in stars:
            origin = self._sources.absolute_name(module, statement)
            self._import(origin, ast.alias("*"))
            self.imported[name] = origin.partition(".")[0]
        return bool(stars)

    def _import(self, module: str, alias: ast.alias) -> None:
        self._imports.setdefault(module, set()).add(ast.unparse(alias))
        self.imported[bound_name(alias)] = (module or alias.name).partition(".")[0]


def _is_long(statement: ast.stmt) -> bool:
    lines = (statement.end_lineno or 0) - statement.lineno
    return isinstance(statement, Function | ast.ClassDef) and lines > _LONG_HELPER
