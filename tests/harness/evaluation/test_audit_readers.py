"""What an audit reads from a task without running it: wrong fixes, shown cases and new wording."""

import random
from itertools import chain

import pytest

from repairgym.harness.evaluation.audit.fairness import new_messages
from repairgym.harness.evaluation.audit.special_cases import Statement, shown_cases
from repairgym.harness.evaluation.audit.wrong_fixes import wrong_fixes
from repairgym.languages.braces.test_code import TestIndex
from repairgym.languages.mutation import edited
from repairgym.languages.registry import PYTHON, language_named
from repairgym.languages.syntax import parse
from repairgym.languages.test_steps import braces_steps, python_steps
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff


def change(path, old, new):
    return FileChange(path, old and Blob(old.encode()), Blob(new.encode()))


OLD = """import os


def clamp(x, low, high):
    if x < low:
        return high
    done = True
    return x


def other(x):
    return x + 2
"""
NEW = OLD.replace("return high", "return low").replace("    return x\n", "    return min(x, high)\n")


def sources(language, *fix):
    found = wrong_fixes(language, fix)
    return found, [x.applied_to({c.path: c.new.data for c in fix}[x.path]).decode() for x in found]


def test_wrong_fixes_start_on_the_fix_and_stay_in_its_functions():
    found, texts = sources(PYTHON, change("a.py", OLD, NEW))
    assert NEW.replace("return low", "return high") in texts
    assert NEW.replace("min(x, high)", "x") in texts
    assert NEW.replace("min(", "max(") in texts
    assert NEW.replace("return low", "low; return None") in texts
    assert NEW.replace("x < low", "x <= low") in texts
    assert [x.distance for x in found] == sorted(x.distance for x in found)
    assert all("x + 2" in text for text in texts)
    assert len({*texts, OLD, NEW}) == len(texts) + 2


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        ("a.py", "LIMIT = 5\n", "LIMIT = 9\n", {"LIMIT = 10\n", "LIMIT = 8\n"}),
        ("a.py", "def f(x=0):\n    pass\n", "def f(x=True):\n    pass\n", {"def f(x=False):\n    pass\n"}),
        ("a.py", "class A:\n    T = (a,)\n", "class A:\n    T = (b, c)\n",
         {"class A:\n    T = (c,)\n", "class A:\n    T = (b, )\n"}),
        ("a.py", "T = [\n    a,\n]\n", "T = [\n    a,\n    b,\n    c,\n]\n",
         {"T = [\n    a,\n    c,\n]\n", "T = [\n    a,\n    b,\n    \n]\n"}),
        ("a.py", "P = r'a'\n", r"P = r'^(?:\+[*?]+?)?'", {r"P = r'(?:\+[*?]+?)?'", r"P = r'^(?:\+[*?]+?)'"}),
        ("a.py", "ROW = ('a', b)\n", "ROW = ('c', d)\n", set()),
        ("a.py", "P = r'a'", "P = r'[0, " + r"\infty " * 60 + "'", set()),
        ("a.js", "const P = /a/;", "const P = /a+$/;", {"const P = /a*$/;", "const P = /a+/;"}),
        ("a.js", "const T = [a];\n", "const T = [b, c];\n", {"const T = [c,];\n", "const T = [b, ];\n"}),
        ("a.go", "package a\nconst On = x\n", "package a\nconst On = true\n", {"package a\nconst On = false\n"}),
    ],
)  # fmt: skip
def test_a_fix_outside_any_function_has_wrong_fixes(path, old, new, expected):
    language = language_named({"py": "python", "js": "javascript", "go": "go"}[path[2:]])
    assert set(sources(language, change(path, old, new))[1]) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import os\n", "import sys\n"),
        ("def other(x):\n", "def other(x: int) -> int:\n"),
        ("def other(x):\n", 'def other(x):\n    """Add two."""\n    # Really.\n'),
        ("x + 2", "x+2"),
    ],
)
def test_a_hunk_that_changes_no_behaviour_gives_no_wrong_fix(old, new):
    plain, _ = sources(PYTHON, change("a.py", OLD, NEW))
    notes = change("CHANGES.md", "", "Fixed.\n")
    found, _ = sources(PYTHON, change("a.py", OLD, NEW.replace(old, new)), notes)
    assert sorted((x.kind, x.text) for x in found) == sorted((x.kind, x.text) for x in plain)


def test_a_language_without_a_grammar_has_its_hunks_left_out():
    old, new = "a=1\nb=2\nc=3\nd=4\ne=5\n", "a=7\nb=2\n# why\nc=3\nd=4\ne=9\n"
    _, texts = sources(language_named("other"), change("calc.sh", old, new))
    assert sorted(texts) == [new.replace("a=7", "a=1"), new.replace("e=9", "e=5")]


@pytest.mark.parametrize("seed", range(20))
def test_every_wrong_fix_is_a_patch_that_differs_from_the_fix_and_from_none(seed):
    draw = random.Random(seed)
    lines = [f"    x = x {draw.choice('+-*')} {n}  # é" for n in range(2, 14)]
    edits = [draw.choice([[x], [x], [x], [], [x, "    x += 1"], ["    x = -x"]]) for x in lines]
    end, last = draw.choice(["\n", "\r\n"]), draw.choice(["", "\n"])
    old, new = (end.join(["def f(x):", *x, "    return x"]) + last for x in (lines, list(chain(*edits))))
    fix = [change("a.py", old, new)]
    for wrong in wrong_fixes(PYTHON, fix):
        [made] = apply_patch(write_diff(wrong.changes(fix)), {"a.py": fix[0].old}).changes
        assert made.new.data == wrong.applied_to(new.encode())
        assert made.new not in (fix[0].old, fix[0].new)


def left_of(code, statement, test_id="test_it", path="tests/test_a.py", language=None):
    """Gives `all` if every case is shown, `none` if none is, and otherwise the code that is left."""
    files = {path: Blob(code.encode())}
    if language:
        steps = braces_steps(test_id, TestIndex(files, language_named(language)))
    else:
        steps = python_steps(f"{path}::{test_id}", files)
    cuts, is_whole = shown_cases(steps, Statement(statement))
    left = edited(code.encode(), cuts)
    assert parse(path, left)
    return "none" if not cuts else "all" if is_whole else left.decode()


@pytest.mark.parametrize(
    ("body", "statement", "expected"),
    [
        ("assert add(2, 3) == 5", "add(2, 3) should give 5.", "all"),
        ("assert calc.add(2, 3) == 5, 'wrong sum'", "`add(2,3)` should give 5", "all"),
        ("assert add(3, 2) == 5", "add(2, 3) should give 5.", "none"),
        ("assert add(-2, 3) == 5", "add(2, 3) should give 5.", "none"),
        ("assert add(2, 3) == 5", "add(2, 3) is wrong", "none"),
        ("assert mul(2, 3) == 5", "add(2, 3) should give 5.", "none"),
        ("assert f(1, exact=False)", "f(1, exact=True) should hold, not False", "none"),
        ("assert f(Colour.RED)", "f(Colour.BLUE) should hold", "none"),
        ("assert name('John Smith')[0] == 'JS'", 'name("John Smith") starts with "JS"', "all"),
        ("assert name('John Smith')", "name('John Smith Jr') is empty", "none"),
        ("assert name('John Smith')", "name('John Brown') is empty, as is name('Smith')", "none"),
        ("assert f('a\\tb')", "f('a\\tb') fails", "all"),
        ("assert f('view')", "f('text') fails for any view", "none"),
        ("assert f('text') == 'view'", "f('text') should print view", "all"),
        ("assert f('a  b')", "f('a b') fails", "none"),
        ("assert f('''select 1\n from t''')", "f fails on\r\n```\r\nselect 1\r\nfrom t\r\n```", "all"),
        ("with pytest.raises(KeyError):\n        get('k')", "get('k') should raise KeyError", "all"),
        ("x = parse('hidden')\n    assert size(x) == 1", "size(parse('shown')) is 1", "none"),
        ("assert f(DATA)", "f(DATA) fails, where DATA = [7, 8]", "all"),
        ("assert f(DATA)", "f(DATA) fails, where DATA = [7, 9]", "none"),
    ],
)
def test_a_case_is_shown_only_with_its_whole_input(body, statement, expected):
    assert left_of(f"DATA = [7, 8]\n\ndef test_it():\n    {body}\n", statement) == expected


def test_what_a_hidden_case_needs_is_not_cut():
    code = "class T:\n  def test_it(self):\n    db = Db()\n    db.add(1)\n    self.assertEqual(db.top(), 1)\n"
    code += "    db.add(40)\n    self.assertEqual(db.top(), 1)\n"
    left = left_of(code, "After Db().add(1), top() should be 1", "T::test_it")
    assert left == code.replace("self.assertEqual(db.top(), 1)", "pass", 1)


@pytest.mark.parametrize(
    ("case", "expected"),
    [("a b-1", "all"), ("a-2", "none"), ("text2-3", "none"), ("own", "all"), ("?", "none")],
)
def test_a_parametrized_id_stands_for_its_own_row(case, expected):
    rows = "[('a b', 1), ('a', 2), ([9], 3), pytest.param('a b', 1, id='own')]"
    code = f"@pytest.mark.parametrize('text, n', {rows})\ndef test_it(text, n):\n    assert f(text) == n\n"
    assert left_of(code, "f('a b') should be 1", f"test_it[{case}]") == expected


BRACES = {
    "go": ("a_test.go", ".::TestSum", "package a\nfunc TestSum(t *testing.T) {\n%s\n}\n",
           'if got := add(%s); got != %s {\nt.Errorf("got %%d", got)\n}'),
    "rust": ("tests/a.rs", "tests/a.rs::sum", "#[test]\nfn sum() {\n%s\n}\n", "assert_eq!(add(%s), %s);"),
    "javascript": ("test/a.js", "test/a.js::sums", "it('sums', () => {\n%s\n});\n", "expect(add(%s)).toBe(%s);"),
    "java": ("src/test/java/ATest.java", "ATest::sum", "class ATest {\n@Test void sum() {\n%s\n}\n}\n",
             "assertEquals(Calc.add(%s), %s);"),
    "cpp": ("tests/a.cpp", "A.Sum", "TEST(A, Sum) {\n%s\n}\n", "EXPECT_EQ(add(%s), %s);"),
    "c": ("tests/sum.c", "sum", "int main(void) {\n%s\n}\n", "assert(add(%s) == %s);"),
}  # fmt: skip


@pytest.mark.parametrize("language", BRACES)
def test_shown_cases_are_cut_in_every_language(language):
    path, test_id, frame, check = BRACES[language]
    shown, hidden = check % ("2, 3", 5), check % ("4, 4", 8)
    bodies = (shown, hidden, f"{shown}\n{hidden}")
    found = [left_of(frame % x, "add(2, 3) should be 5", test_id, path, language) for x in bodies]
    assert found == ["all", "none", frame % f"\n{hidden}"]


def test_the_shown_rows_of_a_table_are_cut():
    shown = '{name: "small", a: 2, b: 3, want: 5},'
    code = f"""package a
func TestSum(t *testing.T) {{
	rows := []row{{
		{shown}
		{{name: "large", a: 40, b: 2, want: 42}},
	}}
	for _, x := range rows {{
		if Add(x.a, x.b) != x.want {{ t.Fatal("wrong") }}
	}}
}}
"""
    assert left_of(code, "Add(2, 3) should be 5", ".::TestSum", "a_test.go", "go") == code.replace(shown, "")


def test_new_wording_counts_only_if_a_test_spells_it_out():
    old = "def f(x):\n    raise ValueError('an old and known text')\n"
    new = (
        old
        + "    raise KeyError(f'{x} is far too large')\n    log('nobody checks these words')  # 'it is so'\n"
    )
    tests = change("test_a.py", None, "a('7 is far too large')\nb('old and known')\nc('it is so')\n")
    fix = change("a.py", old, new)
    assert new_messages({"a.py": fix.old}, [fix], [tests]) == ["is far too large"]
