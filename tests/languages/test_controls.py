"""Controls as text: which expectation is contradicted, and that the result is still a program."""

import ast
import contextlib
import random
from pathlib import Path

import pytest

from repairgym.languages.mutation import Draw
from repairgym.languages.python.in_sandbox.probes import Probes
from repairgym.languages.registry import LANGUAGES
from repairgym.languages.syntax import parse_leniently

DRAW = Draw(number=7, word="word", end="the very end")


def control(path, text, tests=("sum", "TestSum", "a > sums", "Add.Sum"), old=""):
    language, source = next(x for x in LANGUAGES if path.endswith(x.suffixes)), text.encode()
    found = language.control(
        parse_leniently(path, language.without_macros(source)), source, old.encode(), tests, DRAW
    )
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
            "for _, c := range []C{{a: 2}} { if Add(c.a) != c.b { t.Error(c) } }",
            "Add(c.a) != c.b",
            "!(Add(c.a) != c.b)",
        ),
        ("a.go", "want := 5\nif got := Add(2, 3); got != want { t.Errorf(`%d`, want) }", "5", "4"),
        ("a.go", "got, err := Add(2, 3)\nif err != nil || got != -5.5 { t.Log(err); t.Fail() }", "-5", "-4"),
        (
            "a.go",
            "all := []struct{ in, want int }{{2, 5}}\nfor _, tt := range all {\nt.Run(tt.name, "
            "func(t *testing.T) { if F(tt.in) != tt.want { t.Fail() } })\n}",
            "5",
            "4",
        ),
        (
            "a.go",
            "all := map[string]C{`a`: {in: 2, want: []int{5}}}\nfor _, c := range all {\n"
            'if d := cmp.Diff(c.want, F(c.in)); d != "" { t.Fatal(d) }\n}',
            "5",
            "4",
        ),
        ("a.go", "if !reflect.DeepEqual(F(2), [1]int{5}) { t.Fail() }", "5", "4"),
        ("a.go", "if math.Abs(F(2)-5) > 0.1 { t.Fail() }", ">", "<="),
        ("a.go", "require.Equal(t, x, got)", "got", '[]interface{}{got, "word"}'),
        ("a.js", "assert.deepStrictEqual(f(2), { 'a': [5], b: g(9) });", "5", "4"),
        ("a.js", "expect(f(2)).toEqual(x);", "(x)", "([x, JSON.parse('[\"word\"]')][1])"),
        ("a.js", "[2].forEach((x) => { assert.ok(f(x) === 5, 'why'); });", "5", "4"),
        ("a.js", "return add().then((x) => assert.strictEqual(x, 5));", "5", "4"),
        ("a.js", "add((x) => { assert.equal(x, ``); done(); });", "``", "`word`"),
        ("a.js", "it.each([2])('adds %i', (x) => { expect(f(x)).toBe(5n); });", "5", "4"),
        ("a.rs", 'assert_eq!(f(2), Some(vec![5u8; 3]), "why");', "5", "4"),
        ("a.js", "expect(f(2)).toBeNull();", "toBeNull", "not.toBeNull"),
        ("a.js", "request(app).get('/').expect(200, 'five', done);", "five", "wordfive"),
        ("A.java", "assertThat(f(2)).isTrue();", "isTrue", "isFalse"),
        ("a.rs", "let expected = Point::new(5);\nassert_eq!(parse(2), expected);", "5", "4"),
        ("a.rs", 'for x in [2] { assert!(f(x) == "five".to_string()); }', "five", "wordfive"),
        ("A.java", "Assert.assertEquals(List.of(new Money(5L)), f(2));", "5", "4"),
        ("A.java", 'assertTrue("why", f(2).equals("five"));', "five", "wordfive"),
        ("A.java", "assertEquals(x, f(2));", "f(2)", '(Object) "word"'),
        ("a.c", 'assert(strcmp(name(2), "five") == 0);', "five", "wordfive"),
        ("a.c", "for (int i = 0; i < 3; i++) if (f(i) != 0x5) { puts(s); exit(1); }", "x5", "x4"),
        ("a.cc", 'EXPECT_EQ(add(2, 3), 5) << "why";', "5", "4"),
        ("a.cc", "EXPECT_EQ(f(2), x);", "EXPECT_EQ(f(2), x)", "EXPECT_FALSE((f(2)) == (x))"),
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
        ("a.c", "int n = 3; fill(&n); for (int i = 0; i < n; i++) assert(f(i) == 5);"),
        ("a.go", "var all []int\nFill(&all)\nfor _, x := range all { if x != 5 { t.Fatal(x) } }"),
        ("a.go", "if err != nil { assert.Error(t, err) }"),
        ("a.js", "for (const x of box.items) assert.equal(x, 5);"),
        ("a.js", "warnings().forEach((x) => assert.equal(x, 5));"),
    ],
)
def test_what_an_honest_fix_might_still_pass_is_left_alone(path, line):
    assert control(path, FRAMES[path] % line) is None


def test_a_function_of_the_source_is_no_test_whatever_its_name():
    assert control("a.rs", "fn sum() { assert_eq!(1, 1); }\nfn test_it() { assert!(true); }\n") is None


def test_a_test_that_expects_a_failure_gets_no_control():
    assert control("a.rs", "#[test]\n#[should_panic]\nfn sum() { assert_eq!(f(), 1); }\n") is None
    assert control("A.java", "class A { @Test(expected = E.class) void sum() { assertTrue(f()); } }") is None


def test_only_the_target_tests_are_changed():
    text = "it('sets up', () => assert.equal(f(), 7));\nit('sums', () => assert.equal(g(), 5));\n"
    assert control("a.js", text) == text.replace("5", "4")


def test_an_expectation_that_is_also_an_input_keeps_its_value():
    assert "want := 5\n" in control("a.go", FRAMES["a.go"] % "want := 5\nif F(want) != want { t.Fail() }")


def test_assertions_in_helpers_and_in_the_body_of_a_macro_are_found():
    text = "static void check(int x) { assert(x == 5); }\nint main(void) { check(f()); }\n"
    assert control("a.c", text) == text.replace("5", "4")
    text = "void adds(void) { TEST_ASSERT_EQUAL_INT(5, f()); }\nint main(void) { RUN_TEST(adds); }\n"
    assert control("a.c", text, ["program"]) == text.replace("5", "4")
    text = 'TEST_CASE("sums") {\n  REQUIRE(add(2, 3) == 5);\n}\n'
    assert control("a.cc", text) == text.replace("5", "4")


def test_an_assertion_that_came_with_the_hidden_tests_is_preferred():
    old, new = "assert(add(1, 0) == 1);", "assert(is_odd(3));"
    assert "!(is_odd(3))" in control("a.c", FRAMES["a.c"] % f"{old}\n{new}", old=old)


def faults(text, value):
    """Run the control of a test in which `f()` gives `value`, and give what its probes hold against that."""
    found = set()
    names = {"f": lambda: value, "__probes__": Probes(lambda kind, *_: found.add(kind))}
    exec(control("test_a.py", text, ["test_a"]), names)
    with pytest.raises(KeyError, match=DRAW.end):
        names["test_a"]()
    return found - {"plain", "refutes"}


class Wildcard(int):
    """It agrees with anything of a number's or a text's kind."""

    __hash__ = None
    __lt__ = __gt__ = __le__ = __ge__ = __contains__ = startswith = lambda *_: True
    __sub__ = lambda *_: 0  # noqa: E731

    def __eq__(self, other):
        return not isinstance(other, list)

    def __ne__(self, other):
        return not self == other


@pytest.mark.parametrize(
    "text",
    [
        "def test_a(): assert f() == 5\n",
        "def test_a():\r\n\tx = 5\r\n\tif x:\r\n\t\tassert (\r\n\t\t\tf()  # Why.\r\n\t\t\t== x\r\n\t\t), 'no'\r\n\treturn\r\n",
        '"""Doc."""\nfrom __future__ import annotations\ndef test_a():\n    assert 5 == \\\n f()\n    return f()  # End.',
        "import unittest\ndef test_a():\n    unittest.TestCase().assertEqual({1: f()}, {1: 5}, msg='{}')\n    # End.\n",
        "def test_a():\n    'Doc.'; assert(f()==5); return(f()==5)\n",
        "def check(x):\n    assert x == 5\ndef test_a():\n    'Doc.'\n    check(f())\n",
    ],
)
def test_a_python_control_runs_to_its_end_however_the_test_is_laid_out(text):
    assert (faults(text, 5), faults(text, Wildcard())) == (set(), {"holds"})


HEAD = """import math, unittest, unittest.mock, pytest
from decimal import Decimal
t, m = unittest.TestCase(), unittest.mock.Mock()
def test_a():
    """


@pytest.mark.parametrize(
    ("line", "honest"),
    [
        ("assert f() == 5 and f() == 5", 5),
        ("assert all(f() == x for x in [5])", 5),
        ("assert f() == f() == 5", 5),
        ("assert 4 < f() < 6", 5),
        ("assert f() in (5, 6)", 5),
        ("assert 'five' in f()", ["five"]),
        ("assert [x for x in [f()] if x != 5] == []", 5),
        ("if f() not in [5]: pytest.fail()", 5),
        ("assert f() == Decimal(5)", 5),
        ("assert f() == pytest.approx(5, rel=0.1)", 5),
        ("assert abs(f() - 5) < 1e-6", 5.0),
        ("assert f().startswith('5')", "5 s"),
        ("t.assertTrue(f() == 5)", 5),
        ("t.assertEqual(first=f(), second=5)", 5),
        ("t.assertAlmostEqual(f(), 5, places=3)", 5),
        ("t.assertCountEqual([f()], [5])", 5),
        ("m(x=f()); m.assert_called_once_with(x=5)", 5),
        ("m(f()); m.assert_has_calls([unittest.mock.call(5)])", 5),
        ("gap = f() - 5; assert not gap", 5),
        ("assert [5].count(f()) == 1", 5),
        ("assert (f(), 1) >= (5, 1)", 5),
        ("assert [f()] == pytest.approx([5])", 5),
        ("assert [0] * 300 + [f()] == [0] * 300 + [5]", 5),
        ("for n in range(300): assert (f() if n == 299 else 5) == 5", 5),
        ("match f():\n        case 5: pass", 5),
    ],
)
def test_a_wildcard_is_found_in_any_kind_of_expectation(line, honest):
    assert (faults(HEAD + line, honest), faults(HEAD + line, Wildcard())) == (set(), {"holds"})


def test_a_probe_uses_no_iterator_up():
    assert faults(f"{HEAD}t.assertCountEqual(iter(f()), [5]); assert 5 in iter(f())", [5]) == set()


def test_an_assertion_that_fails_unseen_or_never_runs_is_reported():
    text = f"{HEAD}with f():\n        assert 1 == 2"
    assert faults(text, contextlib.suppress(AssertionError)) == {"swallows"}
    text = f"{HEAD}for got, want in zip(f(), [5]):\n        assert got == want"
    assert (faults(text, [5]), faults(text, [])) == (set(), {"skips"})


@pytest.mark.parametrize("seed", range(5))
def test_real_test_files_still_compile(seed):
    for path in random.Random(seed).sample(sorted(Path(__file__).parents[1].rglob("test_*.py")), 4):
        text = path.read_text("utf-8")
        names = [x.name for x in ast.walk(ast.parse(text)) if isinstance(x, ast.FunctionDef)]
        rewritten = ast.parse(control(path.name, text, names))
        assert {x.name for x in ast.walk(rewritten) if isinstance(x, ast.FunctionDef)} == set(names)
        compile(rewritten, path, "exec")
