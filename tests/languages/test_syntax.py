import argparse
import ast
import subprocess
import sys
from pathlib import Path

import pytest

from repairgym.languages.syntax import find_symbols, has_grammar, only_comments_differ, outline

SOURCE = b'''\
import os

@register(
    "shape",
)
class Shape(Base):
    """A docstring.

def not_code():
    """

    @property
    def area(self) -> float:  # cached
        return 1.0

    @area.setter
    def area(
        self,  # the shape
        pad="    ",
    ):
        def check(): pass
        check()

if os.name:
    async def area():
        pass
'''
OUTLINE = [
    ("Shape", 3, 22),
    ("Shape.area", 12, 14),
    ("Shape.area", 16, 22),
    ("Shape.area.check", 21, 21),
    ("area", 25, 26),
]


def places(symbols):
    return [(symbol.name, symbol.start, symbol.end) for symbol in symbols]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_outline_nests_definitions_and_covers_decorators(newline):
    symbols = outline("shapes.py", SOURCE.replace(b"\n", newline))
    assert places(symbols) == OUTLINE
    assert [symbol.depth for symbol in symbols] == [0, 1, 1, 2, 0]
    assert [symbol.signature for symbol in symbols] == [
        '@register("shape") class Shape(Base)',
        "@property def area(self) -> float",
        '@area.setter def area(self, pad="    ")',
        "def check()",
        "async def area()",
    ]


@pytest.mark.parametrize(
    ("good", "broken"),
    [
        (b"return 1.0", b"return [1.0,"),
        (b"return 1.0", b"if x"),
        (b"-> float:", b"-> float"),
        (b"area(self) ->", b"area(self ->"),
        (b"import os", b"import os ("),
    ],
)
def test_a_syntax_error_hides_no_definition(good, broken):
    assert places(outline("shapes.py", SOURCE.replace(good, broken))) == OUTLINE


@pytest.mark.parametrize("damage", [b"", b"\nx = (1,\n"])
def test_outline_agrees_with_the_compiler_on_a_real_module(damage):
    source = Path(argparse.__file__).read_bytes()
    expected = sorted(
        (min(part.lineno for part in [node, *node.decorator_list]), node.name)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    found = [(symbol.start, symbol.name.rpartition(".")[2]) for symbol in outline("a.py", source + damage)]
    assert found == expected


@pytest.mark.parametrize(
    "source",
    [b"", b"\0\xff\xfe", b"x = " + b"(" * 5000 + b")" * 5000, b"def " * 2000, b"'''\ndef f(): pass"],
    ids=["empty", "binary", "deep", "keywords", "open string"],
)
def test_odd_sources_raise_nothing(source):
    outline("a.py", source)
    assert not only_comments_differ("a.py", source, b"y = 2\n" + source)


@pytest.mark.parametrize(
    "body",
    [
        b"".join(b" " * depth + b"if x:\n" for depth in range(1, 600)) + b" " * 600 + b"'text'\n",
        b" x\n" + b" # note\n" * 50_000 + b" y\n",
        b" x = 1\n" * 200_000,
    ],
    ids=["deep indentation", "endless comments", "huge"],
)
def test_sources_that_would_crash_or_stall_the_parser_are_still_handled(body):
    source = b"def f():\n" + body
    assert places(outline("a.py", source)) == [("f", 1, source.count(b"\n"))]
    assert only_comments_differ("a.py", source, source + b"\n")
    assert not only_comments_differ("a.py", source, source + b"z\n")


def test_characters_survive_the_parser_reading_in_chunks():
    names = [f"語{'é' * (number % 7)}{number}" for number in range(500)]
    source = "".join(f"def {name}(): pass\n" for name in names).encode()
    assert [symbol.name for symbol in outline("a.py", source)] == names


def test_symbols_are_found_by_any_whole_tail_of_their_name():
    assert [symbol.start for symbol in find_symbols("a.py", SOURCE, "area")] == [12, 16, 25]
    assert [symbol.start for symbol in find_symbols("a.py", SOURCE, "Shape.area")] == [12, 16]
    assert find_symbols("a.py", SOURCE, "rea") == []


def test_the_suffix_picks_the_grammar():
    assert has_grammar("pkg/a.pyi")
    assert not has_grammar("a.py/Makefile")
    assert outline("a.txt", SOURCE) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"x = 1\n", b"x = 1  # one\n"),
        (b"x = 1\n", b"# caf\xe9\n\nx = 1   \n\n"),
        (b"x = 1\n", b"x = 1"),
        (b"x = 1\n", b"x = 1\r\n"),
        (b"", b"# new file\n"),
        (b"def f():\n    return [1,\n        2]\n", b"def f():\n# why\n    return [1,  # a\n\n        2]\n"),
    ],
)
def test_comments_and_blank_space_are_no_change(old, new):
    assert only_comments_differ("a.py", old, new)
    assert only_comments_differ("a.py", new, old)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"x = 1\n", b"x = 2\n"),
        (b"x = 1\n", b"# x = 1\n"),
        (b"if a:\n    b()\nc()\n", b"if a:\n    b()\n    c()\n"),
        (b'"""One."""\n', b'"""Two."""\n'),
        (b'x = "# a"\n', b'x = "# b"\n'),
        (b'x = """a\nb"""\n', b'x = """a\n\nb"""\n'),
        (b'x = """a\nb"""\n', b'x = """a \nb"""\n'),
        (b'x = """\n# a\n"""\n', b'x = """\n# b\n"""\n'),
        (b"x = '\xe9'\n", b"x = '\xe8'\n"),
        (b"x = 1 \\\n+ 2\n", b"x = 1 \\\n\n+ 2\n"),
        (b"x = 1 \\\n+ 2\n", b"x = 1 \\ \n+ 2\n"),
        (b"x = 1\n", b"x = 1\n# note\rx = 2\n"),
    ],
)
def test_code_strings_and_indentation_are_changes(old, new):
    assert not only_comments_differ("a.py", old, new)
    assert not only_comments_differ("a.py", new, old)


def test_without_a_grammar_only_blank_lines_are_ignored():
    assert only_comments_differ("Makefile", b"a:\n\tb\n", b"\na:\n  \n\tb\n")
    assert not only_comments_differ("Makefile", b"a:\n", b"# note\na:\n")
    assert not only_comments_differ("Makefile", b"a = 1\n", b"a = 1 \n")


def test_importing_loads_no_parser():
    code = "import sys, repairgym.languages.syntax; sys.exit('tree_sitter' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
