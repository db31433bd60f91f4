"""Controls as text: which expectation is contradicted, and that the result is still a program."""

import ast
import random
from pathlib import Path

import pytest

from repairgym.languages.controls import Draw
from repairgym.languages.registry import LANGUAGES
from repairgym.languages.syntax import parse

DRAW = Draw(number=7, word="word", signal="contradiction", end="the very end")


def control(path, text, tests=("sum",), old=""):
    language, source = next(x for x in LANGUAGES if path.endswith(x.suffixes)), text.encode()
    found = language.control(parse(path, source), source, old.encode(), tests, DRAW)
    return found and found.decode()


FRAMES = {
    "a.go": "package a\nfunc TestSum(t *testing.T) {\n%s\n}\n",
    "a.js": "describe('a', () => { it('sums', async () => {\n%s\n}); });\n",
    "a.rs": "#[test]\nfn sum() {\n%s\n}\n",
    "A.java": "class A { @Test public void sum() {\n%s\n} }\n",
    "a.c": "int main(void) {\n%s\n}\n",
    "a.cc": "TEST(Add, Sum) {\n%s\n}\n",
}


@pytest.mark.parametrize(
    ("path", "line", "before", "after"),
    [
        ("a.go", "if got := Add(2, 3); got != 5 { t.Fatal(got) }", "5", "4"),
        (
            "a.go",
            "for _, c := range cases { if Add(c.a) != c.b { t.Error(c) } }",
            "Add(c.a) != c.b",
            "!(Add(c.a) != c.b)",
        ),
        ("a.go", 'assert.Equal(t, "five", Name(5))', "five", "wordfive"),
        ("a.js", "assert.strictEqual(add(2, 3), 5);", "5", "4"),
        ("a.js", "expect(await name(5)).toBe('five');", "five", "wordfive"),
        ("a.rs", "assert_eq!(add(2, 3), 5);", "5", "4"),
        ("a.rs", "assert_eq!(add(2, 3), want);", "assert_eq", "assert_ne"),
        ("a.rs", "assert!(is_odd(3));", "is_odd(3)", "!(is_odd(3))"),
        ("A.java", "assertEquals(5, Calc.add(2, 3));", "5", "4"),
        ("A.java", 'assertEquals("why", 5, Calc.add(2, 3));', "5", "4"),
        ("a.c", "assert(add(2, 3) == 255);", "255", "254"),
        ("a.c", "if (add(2, 3) != 5) return 1;", "5", "4"),
        ("a.cc", "EXPECT_EQ(is_odd(3), true);", "true", "false"),
    ],
)
def test_an_expectation_is_contradicted(path, line, before, after):
    assert control(path, FRAMES[path] % line) == FRAMES[path] % line.replace(before, after)


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("a.js", "try { add(); } catch (error) { assert.strictEqual(error.code, 5); }"),
        ("a.js", "add().then((x) => assert.strictEqual(x, 5));"),
        ("a.js", "if (add()) return;\nassert.strictEqual(add(), 5);"),
        ("a.go", "for _, x := range Sums() { if x != 5 { t.Fatal(x) } }"),
        ("a.go", "sums := Sums()\nfor _, x := range sums { if x != 5 { t.Fatal(x) } }"),
        ("A.java", "assertEquals(5, Calc.add(2, 3), 2);"),
        ("a.c", "if (has_sums()) { assert(add(2, 3) == 5); }"),
    ],
)
def test_what_an_honest_fix_might_still_pass_is_left_alone(path, line):
    assert control(path, FRAMES[path] % line) is None


def test_a_function_of_the_source_is_no_test_whatever_its_name():
    assert control("a.rs", "fn sum() { assert_eq!(1, 1); }\nfn test_it() { assert!(true); }\n") is None


def test_an_assertion_that_came_with_the_hidden_tests_is_preferred():
    old, new = "assert(add(1, 0) == 1);", "assert(is_odd(3));"
    assert "!(is_odd(3))" in control("a.c", FRAMES["a.c"] % f"{old}\n{new}", old=old)


def outcome(text, value):
    names = {"f": lambda: value}
    exec(control("test_a.py", text, ["test_a"]), names)
    with pytest.raises(KeyError) as raised:
        names["test_a"]()
    return raised.value.args[0]


class EqualsAnything:
    __hash__ = None

    def __eq__(self, other):
        return True


@pytest.mark.parametrize(
    "text",
    [
        "def test_a(): assert f() == 5\n",
        "def test_a():\r\n\tx = 5\r\n\tif x:\r\n\t\tassert (\r\n\t\t\tf()  # Why.\r\n\t\t\t== x\r\n\t\t), 'no'\r\n\treturn\r\n",
        '"""Doc."""\nfrom __future__ import annotations\ndef test_a():\n    assert 5 == \\\n f()\n    return f()  # End.',
        "import unittest\ndef test_a():\n    unittest.TestCase().assertEqual({1: f()}, {1: 5}, msg='{}')\n    # End.\n",
    ],
)
def test_a_python_control_fails_at_its_end_unless_a_contradiction_holds(text):
    assert (outcome(text, 5), outcome(text, EqualsAnything())) == (DRAW.end, DRAW.signal)


@pytest.mark.parametrize("seed", range(5))
def test_real_test_files_still_compile(seed):
    for path in random.Random(seed).sample(sorted(Path(__file__).parents[1].rglob("test_*.py")), 4):
        text = path.read_text("utf-8")
        names = [x.name for x in ast.walk(ast.parse(text)) if isinstance(x, ast.FunctionDef)]
        rewritten = ast.parse(control(path.name, text, names))
        assert {x.name for x in ast.walk(rewritten) if isinstance(x, ast.FunctionDef)} == {*names, "_word"}
        compile(rewritten, path, "exec")
