"""Reports are made from what real pytest prints, and their reproducers are run."""

import ast
import random
import re

import pytest
from report_project import BUGGY_SHAPES, FIXED_SHAPES, HIDDEN, SUPPORT

from repairgym.harness.testing.running import Suite, run_hidden_tests
from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.statements import Evidence, Writer
from repairgym.mining.statements.reproducer import as_code
from repairgym.mining.statements.symptoms import read_symptom
from repairgym.patches.changes import Blob, FileChange
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Limits

from projects import FIXED, TOY_FILES


def blobs(texts):
    return {path: Blob(text.encode()) for path, text in texts.items()}


FILES = blobs({**TOY_FILES, **SUPPORT, "calc/shapes.py": BUGGY_SHAPES})
AFTER = blobs({"calc/__init__.py": FIXED, "calc/shapes.py": FIXED_SHAPES})
FIX = [FileChange(path, FILES[path], blob) for path, blob in AFTER.items()]
TESTS = [FileChange(path, None, blob) for path, blob in blobs(HIDDEN).items()]


def run(image, files, *paths, args=()):
    return run_hidden_tests(get_backend("native"), image, Limits(), files, Suite(paths, args=args))


def write(failures, **more):
    return Writer().write(Evidence("example/calc", FILES, FIX, TESTS, failures, **more))


def code_of(report):
    return re.search(r"```python\n(.*?)\n```", report, re.S)[1]


@pytest.fixture(scope="module")
def failures(toy_image):
    args = ("--continue-on-collection-errors", "--doctest-modules")
    done = run(
        toy_image, FILES | blobs(HIDDEN), "tests/test_styles.py", "tests/test_new.py", "calc", args=args
    )
    names = [name for name, result in done.tests.items() if not result.passed]
    names += ["tests/test_new.py::test_bystander", "tests/test_new.py::test_perimeter_is_there"]
    return {name: done.result_of(name).message for name in names}


@pytest.fixture(scope="module")
def reports(failures):
    return {
        name.partition("::")[2]: write({name: output})["problem_statement"]
        for name, output in failures.items()
        if name.startswith("tests/test_styles.py")
    }


def test_every_reproducer_fails_without_the_fix_and_passes_with_it(toy_image, reports):
    assert len(reports) == 22
    files = {"tests/data/width.txt": HIDDEN["tests/data/width.txt"]}
    for number, code in enumerate(map(code_of, reports.values())):
        script = f"def test_reproduce():\n    exec({code!r}, {{'__name__': 'script'}})\n"
        files[f"repro/test_{number}.py"] = code if "def test_reproduce" in code else script
    before = run(toy_image, FILES | blobs(files), "repro")
    after = run(toy_image, FILES | AFTER | blobs(files), "repro")
    for number, (name, report) in enumerate(reports.items()):
        [test] = [x for x in before.tests if x.startswith(f"repro/test_{number}.py::")]
        assert before.result_of(test).status == "failed", name
        assert after.result_of(test).passed, report + after.result_of(test).message


def test_only_the_steps_that_matter_are_kept(reports):
    assert reports["test_cut"] == (
        "Wrong result from `add()`\n\nTo reproduce:\n\n```python\nfrom calc import Counter, add\n\n"
        "counter = Counter()\nalias = counter\nassert alias.bump() == 1\ntotal = add(counter.count, 2)\n"
        "assert total == 3  # <- fails here\n```\n\nExpected `total` to be `3`, but it is `-1`.\n"
    )


@pytest.mark.parametrize(
    ("test", "phrases"),
    [
        (
            "test_table[twins-10]",
            ["a = 4\nb = 4\nexpected = 8\nscale = 10\n", "`add(a, b) * scale` to be `(8 * 10)`"],
        ),
        ("test_computed[2-x-x-]", ["the case `2-x-x-` fails", "def test_reproduce(a, text):"]),
        ("test_numbered[items1]", ["items = [1, 2]\n"]),
        ("test_fixtures[7]", ["made.bump()\nbumped = made\nseven = 7\n"]),
        ("test_printed", ["Wrong result from `add()`", "(run with pytest)", "def test_reproduce(capsys):"]),
        ("test_data", ["`tests/data/width.txt` holds:\n\n```\n4\n```"]),
        ("test_crash", ["`shapes.ratio()` raises ZeroDivisionError", "# <- fails here\nassert half == 0.5"]),
        ("test_equality_helper", ["assert int(documented.__doc__) == add(2, 3)", "Expected: 5 Got: -1"]),
        ("test_exit", ["`shapes.spin()` hangs or crashes"]),
        ("test_long_text", ["expected = (\n    'line 0\\n'\n    'line 1\\n'\n"]),
        ("TestOld::test_inherited", ["Expected `operation(4, 5)` to be `9`, but it is `-1`."]),
        (
            "TestOld::test_raises",
            ["`shapes.side()` does not raise ValueError", "with pytest.raises(ValueError):"],
        ),
    ],
)
def test_a_report_says_what_a_user_would(reports, test, phrases):
    for phrase in phrases:
        assert phrase in reports[test]


def test_no_report_tells_of_the_tests_or_of_where_the_bug_is(reports):
    for report in reports.values():
        assert not re.search(
            r"test_(?!reproduce)|TestOld|Mixin|shapes\.py|\(b - b\)|a - b|plus|0x", report
        ), report


def test_the_example_for_a_file_that_cannot_be_imported_uses_the_missing_name(failures):
    columns = write({name: output for name, output in failures.items() if "test_new" in name})
    report = columns["problem_statement"]
    assert report.startswith("`perimeter` is missing (ImportError)")
    assert "assert perimeter(2, 3) == 10" in report
    assert "area(2, 2)" not in report
    assert columns["unstated_names"] == ()


def test_a_new_name_gets_an_example_or_else_a_flag(failures):
    assert "perimeter(2, 3)" in write(failures)["problem_statement"]
    name = "tests/test_styles.py::test_cut"
    assert write({name: failures[name]})["unstated_names"] == ("perimeter",)


def test_a_doctest_is_its_own_reproducer(failures):
    name = "calc/shapes.py::calc.shapes.area"
    report = write({name: failures[name]}, injected=True)["problem_statement"]
    assert ">>> area(2, 3)\n```\n\n```\nExpected:\n    6\nGot:\n    5\n```" in report
    assert "shapes.py" not in report


def test_many_failures_of_an_injected_bug_make_a_short_report_whatever_their_order(failures):
    items = [item for item in failures.items() if "test_styles" in item[0]]
    report = write(dict(items), injected=True)["problem_statement"]
    assert report.count("```python") == 2
    assert write(dict(reversed(items)), injected=True)["problem_statement"] == report


@pytest.mark.parametrize("style", ["long", "native"])
def test_a_projects_own_traceback_style_changes_nothing(toy_image, reports, style):
    names = [f"tests/test_styles.py::{name}" for name in ("test_cut", "test_crash")]
    args = (f"--tb={style}", "-k", "test_cut or test_crash or not test_styles")
    done = run(toy_image, FILES | blobs(HIDDEN), "tests/test_styles.py", args=args)
    for name in names:
        assert (
            write({name: done.result_of(name).message})["problem_statement"] == reports[name.split("::")[1]]
        )


def test_an_error_that_quotes_the_faulty_line_is_no_report():
    failures = {"tests/test_styles.py::test_cut": "E   RuntimeError: at `return a - b`"}
    assert write(failures)
    with pytest.raises(CandidateRejected, match="quotes the faulty line"):
        write(failures, injected=True)


def test_a_syntax_error_does_not_show_its_line():
    output = 'E     File "/testbed/calc/a.py", line 3\nE       return a -\nE                 ^\nE   SyntaxError: invalid syntax'
    assert read_symptom(output, ()).text == "SyntaxError: invalid syntax"


def test_a_test_that_cannot_be_found_is_rejected_for_an_injected_bug():
    with pytest.raises(CandidateRejected, match="no reproducer"):
        write({"tests/cases.yaml::one": "E   boom"}, injected=True)


def test_damaged_output_gives_a_report_or_a_rejection(failures):
    rng = random.Random(0)
    for name, output in failures.items():
        for _ in range(5):
            start, end = sorted(rng.randrange(len(output) + 1) for _ in range(2))
            try:
                report = write({name: f"{output[:start]}\n[...]\n{output[end:]}"})["problem_statement"]
            except CandidateRejected:
                assert "::calc." in name
            else:
                assert "To reproduce" in report or "no standalone reproducer" in report


def test_layout_never_changes_what_code_means():
    rng = random.Random(1)

    def value(depth):
        items = [value(depth - 1) for _ in range(rng.randrange(5))] if depth else []
        inner = "".join(f"{item}, " for item in items)
        forms = [
            repr("a 'b'\n\"c\"\r\x0c\\" * rng.randrange(12)),
            "n",
            "1 if a else 2",
            "(x for x in y)",
            "a or b" * 20,
        ]
        if items:
            forms = [
                f"[{inner}]",
                f"({inner})",
                f"f.g(*a, {inner}k={items[0]}, **b)",
                f"{{1: {items[0]}, **c}}",
            ]
        return rng.choice(forms)

    for _ in range(100):
        tree = ast.parse(f"x = {value(2)}\nif x:\n    assert ({value(2)}) == ({value(1)})\n    f({value(1)})")
        assert ast.dump(ast.parse("\n".join(as_code(tree.body)))) == ast.dump(tree)
