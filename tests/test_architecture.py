"""The rules under "Layers" in docs/architecture.md, whose table is read from the page."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import repairgym

PACKAGE = Path(repairgym.__file__).parent
PAGE = Path(__file__).parent.parent / "docs/architecture.md"
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}
PUBLIC = "cli"
"""Importing the package itself counts as this row, since its names lead to all the others."""


def imports_in(source, package):
    """Our dotted names that it imports, reaches through an imported module, or spells in a string."""
    nodes, bound, found = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        match node:
            case ast.Import(names):
                found |= {x.name for x in names}
                bound |= {x.asname or x.name: x.name for x in names}
            case ast.ImportFrom(module, names, level):
                home = resolve_name("." * level + (module or ""), package)
                found |= {f"{home}.{x.name}" for x in names}
                bound |= {x.asname or x.name: f"{home}.{x.name}" for x in names}
            case ast.Constant(str(text)) if re.fullmatch(r"repairgym\.\w+([.:]\w+)*\.?", text):
                if ".".join(re.split("[.:]", text)[:2]) in FILES:
                    found.add(text.replace(":", ".").rstrip("."))
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(owner), attribute) if owner in bound:
                found.add(f"{bound[owner]}.{attribute}")
    return {name for name in found if name.partition(".")[0] == "repairgym"}


def folder_of(name):
    top = ".".join(name.split(".")[:2])
    return top.partition(".")[2] if top in FILES and top != "repairgym" else PUBLIC


@pytest.fixture(scope="module")
def rows():
    table = PAGE.read_text("utf-8").partition("| under")[2].partition("\n\n")[0].splitlines()[2:]
    return {x: row for row, line in enumerate(table) for x in re.findall(r"`(\w+)/?`", line.split("|")[1])}


@pytest.fixture(scope="module")
def imports():
    return [
        (module, name)
        for module, file in sorted(FILES.items())
        for name in imports_in(file.read_bytes(), ".".join(file.relative_to(PACKAGE.parent).parent.parts))
    ]


def test_the_table_names_what_the_package_holds(rows):
    assert set(rows) == set(map(folder_of, FILES))


def test_no_module_imports_from_a_row_below_its_own(rows, imports):
    assert [(x, y) for x, y in imports if rows[folder_of(y)] > rows[folder_of(x)]] == []


def test_the_folders_of_a_row_have_no_cycle(imports):
    needs = defaultdict(set)
    for module, name in imports:
        needs[folder_of(module)] |= {folder_of(name)} - {folder_of(module)}
    assert set(TopologicalSorter(needs).static_order()) >= needs.keys()


def test_the_modules_have_no_cycle(imports):
    needs = defaultdict(set)
    for module, name in imports:
        while name not in FILES:
            name = name.rpartition(".")[0]
        if module != "repairgym":  # It only lists the public names.
            needs[module] |= {name} - {module}
    assert set(TopologicalSorter(needs).static_order()) >= needs.keys()


def test_no_module_imports_a_private_name_of_another(imports):
    assert [(module, name) for module, name in imports if re.search(r"\._(?!_\w+__$)", name)] == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import repairgym.rl.trainer", "repairgym.rl.trainer"),
        ("def late():\n    from repairgym import rl", "repairgym.rl"),
        ("from ..rl import trainer", "repairgym.rl.trainer"),
        ("importlib.import_module('repairgym.rl.trainer')", "repairgym.rl.trainer"),
        ("importlib.import_module(f'repairgym.rl.{name}')", "repairgym.rl"),
        ("register('repairgym.rl.trainer:Loop')", "repairgym.rl.trainer.Loop"),
        ("from repairgym.rl import trainer as it\nit._step()", "repairgym.rl.trainer._step"),
    ],
)
def test_each_way_of_importing_is_seen(source, name):
    assert name in imports_in(source, "repairgym.store")
