import ast
import inspect
import random
import shlex
import textwrap
import warnings

import pytest

from repairgym.languages.python.mutations import mutations
from repairgym.languages.python.test_files import names_used, without_functions


def results(body, kind):
    source = f"def f(a, b):\n{textwrap.indent(body, '    ')}\n".encode()
    found = (x.applied_to(source).decode() for x in mutations("f.py", source) if x.kind == kind)
    return {textwrap.dedent(text.partition("\n")[2]).strip() for text in found}


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("operator", "return a + b", {"return a - b"}),
        ("operator", "a += b", {"a -= b", "a = b"}),
        ("operator", "return 'x%s' % max(a)", {"return 'x%s' % min(a)"}),
        ("boundary", "return a < b", {"return a <= b"}),
        ("boundary", "return a[b - 1]", {"return a[b]", "return a[b - 2]"}),
        ("boundary", "return a[-1]", {"return a[-2]", "return a[0]"}),
        ("condition", "return a is not b", {"return a is b"}),
        ("condition", "return(a)and b", {"return(a)or b", "return(a)", "return b"}),
        ("condition", "while a: g()", {"while not a: g()"}),
        ("guard", "g()\n\n# Empty.\nif a:\n    return\n\nh()", {"g()\n\nh()"}),
        ("guard", "if a:\n    g()", {"g()"}),
        ("guard", "if a:\n    g()\nelse:\n    h()", {"if a:\n    g()"}),
        ("statement", "c = g()\nb = c\nreturn b", {"c = g()\nreturn b"}),
        ("statement", "'Doc.'\ng()", set()),
        ("statement", "g(); h()", set()),
        ("statement", "return a.strip()", {"return a"}),
        ("arguments", "return g(a, b, key=1)", {"return g(b, a, key=1)", "return g(a, b)"}),
        ("arguments", "return isinstance(a, b), g(a, a)", {"return g(a, a), isinstance(a, b)"}),
        ("operator", "assert a + b\nraise E(a + b)\nf'{a + b}'", set()),
    ],
)
def test_each_kind_makes_these_slips(kind, body, expected):
    assert results(body, kind) == expected


def test_a_file_that_does_not_parse_and_code_outside_functions_are_left_alone():
    assert mutations("f.py", b"def f(:\n    return 1 + 2\n") == mutations("f.py", b"X = 1 + 2\n") == []


def random_function(rng):
    def expression(depth):
        forms = ["a", "b", "1", "-1", "True", "'é'"]
        if depth:
            forms += ["({} + {})", "({}\n  # Why.\n  < {})", "(({})and({}))", "(not({}))", "g({}, {}, k={},)"]
            forms += ["({} if({})else({}))", "({}).strip()", "(lambda: {})", "list(x for x in {})", "a[{}:]"]
            forms += ["abs(({}).real)", "((c := {}) - 1)", "g(*a, {})", "(({})not  in({}))"]
        form = rng.choice(forms)
        return form.format(*(expression(depth - 1) for _ in range(form.count("{}"))))

    def block(depth, indent):
        forms = [
            "a = {e}",
            "a += {e}  # Note.",
            "g({e}); g()",
            "# Above.\n{i}g({e})",
            "return {e}, {e}",
            "\n{i}return",
        ]
        forms += ["a = \\\n{i}  {e}", "a.b = '''\n x'''"]
        if depth:
            forms += [
                "if {e}:\n{b}",
                "if {e}: a = 1",
                "if {e}:\n{b}\n{i}elif {e}:\n{b}\n{i}# Else.\n{i}else:\n{b}",
            ]
            forms += ["while {e}:\n{b}\n{i}\tbreak", "def h():\n{b}", "try:\n{b}\n{i}finally:\n{b}"] * 2
        lines = []
        for form in rng.choices(forms, k=rng.randint(1, 3)):
            while "{e}" in form or "{b}" in form:
                inner = block(depth - 1, indent + "\t") if "{b}" in form else ""
                form = form.replace("{e}", expression(2), 1).replace("{b}", inner, 1)
            lines.append(indent + form.replace("{i}", indent))
        return "\n".join(lines)

    text = f"def f(a, b):\n{block(2, chr(9))}" + rng.choice(["", "\n"])
    return text.replace("\n", rng.choice(["\n", "\r\n"])).encode()


def check_all(source):
    found = mutations("f.py", source)
    changed = [mutation.applied_to(source) for mutation in found]
    assert len({source, *changed}) == len(found) + 1
    statements = {node.lineno for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)}
    for mutation, text in zip(found, changed, strict=True):
        with warnings.catch_warnings(action="ignore"):
            compile(text, repr(mutation), "exec")
        assert {mutation.line, mutation.needs_line} <= statements
        assert b"\r" not in source or text.count(b"\n") == text.count(b"\r\n")
    return len(found)


def test_every_mutation_of_random_code_compiles_and_differs():
    assert sum(check_all(random_function(random.Random(seed))) for seed in range(30)) > 500


def test_every_mutation_of_real_code_compiles_and_differs():
    assert check_all(inspect.getsource(shlex.shlex).encode()) > 200


TESTS = b"""import pytest


# About one.
@pytest.mark.slow
def test_one():
    assert 1


def test_two():
    assert 2  # Two.


class TestBase:
    def test_a(self):
        assert 3


class TestMore(TestBase):
    def test_b(self):
        assert 4

    def test_c(self):
        assert 5


def test_called():
    pass


def test_calling():
    test_called()
"""
PARTS = {
    "test_one": b"# About one.\n@pytest.mark.slow\ndef test_one():\n    assert 1\n\n\n",
    "test_two": b"def test_two():\n    assert 2  # Two.\n\n\n",
    "TestMore.test_b": b"    def test_b(self):\n        assert 4\n\n",
    "TestMore.test_c": b"\n    def test_c(self):\n        assert 5\n",
    "test_calling": b"\n\ndef test_calling():\n    test_called()\n",
}


def removed(*names):
    return without_functions("t.py", TESTS, names, names_used("t.py", TESTS))


@pytest.mark.parametrize("names", [*([x] for x in PARTS), ["test_one", "test_two", "TestMore.test_c"]])
def test_a_removed_test_leaves_no_gap(names):
    expected = TESTS
    for name in names:
        expected = expected.replace(PARTS[name], b"")
    assert removed(*names) == expected


def test_an_emptied_class_goes_unless_another_needs_it():
    assert b"assert 3\n\n\ndef test_called" in removed("TestMore.test_b", "TestMore.test_c")
    assert b"class TestBase:\n    pass\n\n\nclass TestMore" in removed("TestBase.test_a")


def test_a_test_that_is_called_or_absent_cannot_be_removed():
    assert removed("test_called") is removed("test_absent") is None
