"""Describes JavaScript and TypeScript: their grammars, and how a Node project is built."""

import datetime
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from repairgym.errors import BuildError, InputError
from repairgym.languages.documents import read_text
from repairgym.languages.grammar import Grammar, name_field, text_of
from repairgym.languages.interface import TOOLCHAIN, BuildPlan, Language, Relayed
from repairgym.languages.javascript import project
from repairgym.languages.javascript.runner import NodeTests, find_script
from repairgym.languages.runner import TestRunner
from repairgym.patches.changes import REPO_ROOT, Tree
from repairgym.task import Recipe

if TYPE_CHECKING:
    from tree_sitter import Node


_VALUES = frozenset({"function_expression", "arrow_function", "generator_function", "class"})
_HOLDERS = {
    "variable_declarator": ("name", "value"),
    "assignment_expression": ("left", "right"),
    "pair": ("key", "value"),
    "field_definition": ("property", "value"),
    "public_field_definition": ("name", "value"),
}
"""For each node that can hold a function, the fields of the name and of the value."""
_DECLARATIONS = frozenset(
    {"function_declaration", "generator_function_declaration", "class_declaration", "method_definition"}
)
_TYPES = frozenset(
    {
        "abstract_class_declaration",
        "abstract_method_signature",
        "enum_declaration",
        "function_signature",
        "interface_declaration",
        "internal_module",
        "method_signature",
        "type_alias_declaration",
    }
)

_FOR_OWN_RUNNER = 22
"""The first Node whose runner can leave out a test, as it must after a crash."""
_ENV = {
    "PATH": f"{REPO_ROOT}/node_modules/.bin:{TOOLCHAIN}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
    "YARN_NODE_LINKER": "node-modules",
    "npm_config_audit": "false",
    "npm_config_cache": "/tmp/npm",
    "npm_config_fund": "false",
    "npm_config_nodedir": TOOLCHAIN,
    "npm_config_offline": "true",
    "npm_config_update_notifier": "false",
}
_LEFT_OUT = r"include/(?!node).*|lib/node_modules/npm/(docs|man)"
# Node looks in every folder above a file, so this serves `import` and tsc as well as `require`.
_DEBIAN_PACKAGES = "ln -s /usr/share/nodejs /node_modules"
_NOT_THE_PROJECTS = re.compile(
    r"(?<![^/])(dist|vendor|examples?|bench(marks?)?|docs?)/|\.(min|config|conf)\.\w+$|(?<![^/])\."
)


def _name(node: "Node", source: bytes) -> str:
    """Name a definition. Most functions have no name of their own, and take that of what holds them."""
    if node.type not in _HOLDERS:
        return name_field(node, source)
    name, value = map(node.child_by_field_name, _HOLDERS[node.type])
    if not value or value.type not in _VALUES:
        return ""
    held = re.sub(r"^(module\.)?exports\b\.?|^this\.|\.prototype\b|['\"]", "", text_of(name, source))
    return held or name_field(value, source) or "exports"


JAVASCRIPT = Grammar(
    module="tree_sitter_javascript",
    definitions=_DECLARATIONS.union(_HOLDERS),
    comments=frozenset({"comment"}),
    verbatim=frozenset({"string", "template_string", "regex", "jsx_text"}),
    decorated=frozenset({"export_statement"}),
    name_of=_name,
)
TYPESCRIPT = replace(
    JAVASCRIPT,
    module="tree_sitter_typescript",
    loader="language_typescript",
    definitions=JAVASCRIPT.definitions | _TYPES,
)
_TSX = replace(TYPESCRIPT, loader="language_tsx")


def _without_copies(name: object) -> str:
    """Give a script that links the repository in place of the recent copies that npm and Debian bring."""
    if not (isinstance(name, str) and re.fullmatch(r"(@[\w.-]+/)?\w[\w.-]*", name)):
        return ""
    return f"""
find {TOOLCHAIN}/lib/node_modules /usr/share/nodejs /usr/lib/nodejs -type d \\
  '(' -path '*/node_modules/{name}' -o -path '*/nodejs/{name}' ')' -prune 2>/dev/null |
  while read -r copy; do rm -rf "$copy" && ln -s {REPO_ROOT} "$copy"; done"""


class JavaScript(Language):
    name = "javascript"
    suffixes: tuple[str, ...] = project.JAVASCRIPT
    grammars = dict.fromkeys(project.JAVASCRIPT, JAVASCRIPT)
    build_products = ("node_modules", "/coverage/", ".nyc_output/", "*.tsbuildinfo", "*.orig", "*.rej")

    def recognises(self, files: Tree) -> bool:
        """Need more such files than Python ones, since Python scripts may have a package.json too."""
        own, python = (sum(path.endswith(x) for path in files) for x in (self.suffixes, ".py"))
        return "package.json" in files and own > python

    def infer_recipe(self, given: Recipe, files: Tree, date: datetime.date) -> Recipe:
        if given.dependencies:
            raise InputError(
                "The recipe lists `dependencies`, but package.json gives those of a Node project. "
                "Leave it out, or give [] to fetch none."
            )
        if "package.json" in files and project.parse(read_text(files, "package.json")) is None:
            raise BuildError("The snapshot's package.json is not a JSON object. Use another commit.")
        date, script = given.date or date, find_script(files)
        major = project.node_major(files, date, _FOR_OWN_RUNNER if script.runner == "node" else 0)
        after_install = project.table(project.read_package(files), "scripts").get("postinstall", "")
        patches = "patch-package" in after_install and given.dependencies is None
        inferred = Recipe(
            toolchain=(f"nodejs={major}",),
            date=date,
            install=("patch-package",) if patches else (),
            rebuild=() if given.test_command else script.builds,
        )
        return self.filled(given, inferred)

    def build_plan(self, recipe: Recipe, files: Tree) -> BuildPlan:
        """Plan the build. Nothing is compiled ahead, so the image holds no copy of a source."""
        from_debian = any(spec.startswith("debian:") for spec in recipe.toolchain or ())
        date = recipe.date if recipe.dependencies is None else None
        return BuildPlan(
            env=_ENV,
            left_out=_LEFT_OUT,
            prepare=_DEBIAN_PACKAGES if from_debian else "",
            manifests=project.manifests(files),
            fetch=project.fetch_script(files, date) if date else "",
            warm=_without_copies(project.read_package(files).get("name")),
        )

    def network_env(self, ca_file: str) -> dict[str, str]:
        return project.user_settings(ca_file)

    def relayed(self, env: Mapping[str, str], relay: str) -> Relayed:
        return project.relayed(env, relay)

    def runner(self, recipe: Recipe, files: Tree) -> TestRunner:
        return NodeTests(recipe, files)

    def is_named_like_a_test(self, path: str) -> bool:
        return project.is_named_like_a_test(path)

    def is_test(self, path: str) -> bool:
        return project.is_test(path)

    def is_source(self, path: str) -> bool:
        """Accept JavaScript and TypeScript alike, since projects mix the two."""
        is_other = self.is_test(path) or self.is_hook(path) or _NOT_THE_PROJECTS.search(path)
        return path.endswith(project.CODE) and not is_other

    def protected_folders(self, files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
        tests = (x for x in files if self.is_named_like_a_test(x) or "__/" in x)
        ends = ((x, project.TEST_FOLDER.search(x)) for x in (*tests, *hidden_tests))
        return tuple({"test/", "tests/", *(path[: at.end()] for path, at in ends if at)})

    def is_hook(self, path: str) -> bool:
        return project.is_hook(path)

    def holds_runner_settings(self, path: str) -> bool:
        return posixpath.basename(path) == "package.json" or project.is_tsconfig(path)

    def runner_settings(self, path: str, data: bytes) -> object:
        return project.runner_settings(path, data)

    def needs_no_build(self, path: str) -> bool:
        return path.endswith(project.CODE)


class TypeScript(JavaScript):
    """Differs from JavaScript only in its files. Its compiler is one more script."""

    name = "typescript"
    suffixes = project.TYPESCRIPT
    grammars = dict.fromkeys(project.TYPESCRIPT, TYPESCRIPT) | {".tsx": _TSX}
