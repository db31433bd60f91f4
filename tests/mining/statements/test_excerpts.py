"""Excerpts of tests that pytest does not run. tests/languages/test_making_tasks.py runs them."""

import pytest

from repairgym.languages.registry import language_named
from repairgym.mining.statements import Evidence
from repairgym.mining.statements.cases import Cases
from repairgym.mining.statements.intent import interface_of
from repairgym.mining.statements.symptoms import CRASH, PANIC, WRONG_RESULT, read_compile_errors, read_output
from repairgym.mining.statements.wording import section_of, title_of
from repairgym.patches.changes import Blob, FileChange


def evidence(language, fix, tests, failures, **more):
    """Each file is one text, whose lines that start with a plus come with the change."""

    def change(path, text):
        lines = text.splitlines(keepends=True)
        old, new = "".join(x for x in lines if x[0] != "+"), "".join(x.removeprefix("+") for x in lines)
        return FileChange(path, Blob(old.encode()) if old else None, Blob(new.encode()))

    fix, tests = ([change(*file) for file in files.items()] for files in (fix, tests))
    files = {x.path: x.old for x in (*fix, *tests) if x.old}
    return Evidence(
        "calc", files, fix, tests, failures, language=language_named(language), has_pytest_ids=False, **more
    )


def worded(found):
    example = next(Cases(found, None).excerpts()).example
    return (
        "\n\n".join(filter(None, [title_of(example, "calc"), section_of(example), interface_of(found)]))
        + "\n"
    )


SOURCE = "package calc\n\nfunc Abs(a int) int {\n+\tif a < 0 {\n+\t\treturn 0 - a\n+\t}\n\treturn a\n}\n"
TABLE = """package calc

var cases = []struct{ in, want int }{
\t{1, 1},
\t{2, 2},
+\t{-3, 3}, // The sign must go.
\t{4, 4},
}

var unrelated = 1

// TestAbsolute is hidden.
func TestAbsolute(t *testing.T) {
\tfor _, c := range cases {
\t\tif got := Abs(c.in); got != c.want {
\t\t\tt.Errorf("got %d", got)
\t\t}
\t}
}
"""
REPORT = """Wrong result from `Abs()`

To reproduce, among the project's tests:

```go
var cases = []struct{ in, want int }{
\t// ...
\t{-3, 3},
\t// ...
}

func TestExample(t *testing.T) {
\tfor _, c := range cases {
\t\tif got := Abs(c.in); got != c.want {
\t\t\tt.Errorf("got %d", got)
\t\t}
\t}
}
```

It should pass, but it fails:

```
got -3
```
"""


def test_a_table_keeps_its_new_rows_and_nothing_names_the_test():
    failures = {".::TestAbsolute": "    calc_test.go:16: got -3"}
    found = evidence("go", {"calc.go": SOURCE}, {"calc_test.go": TABLE}, failures)
    assert worded(found) == REPORT


def test_an_injected_bug_shows_the_row_that_failed():
    failures = {".::TestAbsolute": "    calc_test.go:16: got 4"}
    found = evidence("go", {"calc.go": SOURCE}, {"calc_test.go": TABLE}, failures, injected=True)
    statement = worded(found)
    assert ("{4, 4}" in statement, "{2, 2}" in statement) == (True, False)


def test_code_that_did_not_compile_asks_for_the_names_and_types_that_it_needs():
    fix = "package calc\n+func Plus(a, b int) int { return sum(a, b) }\n+func sum(a, b int) (got int) { return a + b }\n"
    tests = "package calc\nfunc TestOld(t *testing.T) {}\n+func TestNew(t *testing.T) { got := Plus(1, 2) }\n"
    more = "package calc\n+var unused = Limit\n"
    said = "# calc\n./a_test.go:3:37: undefined: Plus\n"
    found = evidence(
        "go",
        {"a.go": f"{fix}+const Limit = 3\n"},
        {"a_test.go": tests, "b_test.go": more},
        dict.fromkeys([".::TestNew", ".::TestOld"], said),
        compile_error=said,
    )
    statement = worded(found)
    assert statement.startswith("`Plus` is missing\n")
    assert statement.endswith("It calls for:\n\n```go\nfunc Plus(a, b int) int\n```\n")
    assert (statement.count("TestExample"), "sum" in statement, "a_test" in statement) == (1, False, False)
    assert found.new_names == ["Limit", "Plus"]


def test_of_a_program_that_is_one_test_the_part_that_fails_is_shown():
    fix = "int half(int a) {\n+  return a / 2;\n}\n"
    own = "void old(void) { CHECK(1); }\n+void halves(void) { CHECK(half(4) == 2); }\n"
    tests = {"tests/own.c": own, "tests/other.c": "+void aside(void) { CHECK(3); }\n"}
    failures = {"own": "tests/own.c:1:old:PASS\ntests/own.c:2:halves:FAIL: Not 2"}
    statement = worded(evidence("c", {"a.c": fix}, tests, failures))
    assert "```c\nvoid example(void) { CHECK(half(4) == 2); }\n```" in statement
    assert (statement.count("CHECK"), statement.endswith("```\nNot 2\n```\n")) == (1, True)


def test_an_option_of_javascript_is_a_new_name_and_a_built_in_method_is_not():
    fix = "exports.f = function (o) {\n+  if (o.strict) return o.text.trim();\n};\n"
    tests = "it('one', () => {});\n+it('two', () => { f({ strict: true }).trim(); });\n+f({ text: 1 });\n"
    found = evidence(
        "javascript", {"index.js": fix}, {"test/a.js": tests}, {"test/a.js::two": "TypeError: no"}
    )
    assert worded(found).startswith("TypeError when using `f()`")
    assert found.new_names == ["strict", "text"]


@pytest.mark.parametrize(
    ("output", "error", "text"),
    [
        (
            "panic: runtime error: index out of range [recovered]\n\tpanic: runtime error: index out of range\n\n"
            "goroutine _ [running]:\ncalc.Abs()\n\t/testbed/calc.go:4 +0x_",
            PANIC,
            "panic: runtime error: index out of range",
        ),
        (
            "thread 'tests::test_sum' panicked at src/lib.rs:9:5:\nassertion `left == right` failed\n  left: 1\n right: 5\n"
            "note: run with `RUST_BACKTRACE=1`",
            WRONG_RESULT,
            "assertion `left == right` failed\n  left: 1\n right: 5",
        ),
        (
            "sum: /testbed/tests/sum.c:5: test_sum: Assertion `a == 5' failed.",
            WRONG_RESULT,
            "Assertion `a == 5' failed.",
        ),
        (
            "tests/a.c:3:one:PASS\ntests/a.c:9:test_sum:FAIL: Expected 5\n\n2 Tests 1 Failures",
            WRONG_RESULT,
            "Expected 5",
        ),
        (
            "a_test.go:1: one\n    a_test.go\n[...]\no:2: two\n    a_test.go:3: three",
            WRONG_RESULT,
            "one\n...\n    three",
        ),
        ("Segmentation fault", CRASH, "Segmentation fault"),
        (
            "java.lang.ArithmeticException: / by zero\n\tat Calc.add(Calc.java:3)",
            "ArithmeticException",
            "java.lang.ArithmeticException: / by zero",
        ),
    ],
)
def test_an_output_loses_its_places_and_stack(output, error, text):
    symptom = read_output(output, ["test_sum"], is_in_test=True)
    assert (symptom.error, symptom.text) == (error, text)


@pytest.mark.parametrize(
    "output",
    [
        "error[E0425]: cannot find function `plus` in this scope\n --> src/lib.rs:9:5\n9 | secret(plus(1));",
        "/testbed/t.c:4:3: error: implicit declaration of function ‘plus’\n    4 | secret(plus(1));",
        "t.c:(.text+0x9): undefined reference to `plus'",
        "[ERROR] /testbed/secretTest.java:[4,9] cannot find symbol\n  symbol:   method plus(int)",
    ],
)
def test_a_compiler_names_what_is_missing(output):
    symptom = read_compile_errors(output)
    assert (symptom.missing, "secret" in symptom.text) == ("plus", False)
