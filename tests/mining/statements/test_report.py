"""Reports are made by running examples in a real sandbox, and what they show is then run apart from that."""

import ast
import random
import re
from contextlib import closing

import pytest
from report_project import BUGGY_SHAPES, FIXED_SHAPES, HIDDEN, SUPPORT

from repairgym.harness.prepare import prepare
from repairgym.images.snapshot import as_entries
from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.statements import Evidence, ExampleRunner, Writer
from repairgym.mining.statements.nearby import atoms_in, swapped, swaps_for
from repairgym.mining.statements.report import reports as all_reports
from repairgym.mining.statements.reproducer import as_code
from repairgym.patches.changes import Blob, FileChange

from projects import FIXED, TOY_FILES


def blobs(texts):
    return {path: Blob(text.encode()) for path, text in texts.items()}


FILES = blobs({**TOY_FILES, **SUPPORT, "calc/shapes.py": BUGGY_SHAPES})
AFTER = blobs({"calc/__init__.py": FIXED, "calc/shapes.py": FIXED_SHAPES})
FIX = [FileChange(path, FILES[path], blob) for path, blob in AFTER.items()]
TESTS = [FileChange(path, None, blob) for path, blob in blobs(HIDDEN).items()]
STYLES = "tests/test_styles.py::"


@pytest.fixture
def runner(toy_task):
    with closing(ExampleRunner(prepare(toy_task), "native", FIX, FILES)) as made:
        yield made


def evidence(*names, **more):
    ids = [name if ".py::" in name else STYLES + name for name in names]
    return Evidence("example/calc", FILES, FIX, TESTS, dict.fromkeys(ids, ""), **more)


def report(runner, *names, **more):
    return Writer().write(evidence(*names, **more), runner)["problem_statement"]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("test", "phrases"),
    [
        ("test_table[twins-10]", ["assert 8 * scale == add(4, 4) * scale", "scale = 11\n"]),
        ("test_fixtures[7]", ["made.bump()\n"]),
        ("test_data", ["`tests/data/width.txt` holds:\n\n```\n"]),
        ("test_crash", ["ZeroDivisionError when using `ratio()`", "# fails here\nassert half == "]),
        ("test_exit", ["calc crashes"]),
        ("test_long_text", ["shapes.page('lamp')", "    'lamp 0\\n'\n"]),
        ("test_configured", ["with pytest, as `tests/test_reproduce.py`"]),
        ("TestOld::test_inherited", ["Expected `operation("]),
        ("TestOld::test_raises", ["`side()` does not raise ValueError", "with pytest.raises(ValueError):"]),
        ("calc/shapes.py::calc.shapes.area", ["from calc.shapes import *", "assert repr(area("]),
        ("test_round_trip", ["Expected `shapes.area(width, 1)` to be `8`, but it is `9`"]),
        ("tests/test_starred.py::test_sum", ["from calc import *\n\nBASE = "]),
        ("test_with_a_module_that_pytest_loads", []),
        slow("test_repeated", ["range(3)"]),
        slow("test_made_value", ["Expected `found` to be `25`"]),
        slow("test_asserting_helper", ["to be `9`, but it is `6`"]),
        slow("test_formatted", ["def test_reproduce(", "add(len(f'<{text}>'), 3) is 2\n```"]),
        slow("test_either_error", ["`side()` does not raise ValueError"]),
        slow("test_computed[2-x-x-]", ["def test_reproduce(a, text):"]),
        slow("test_numbered[items1]", ["items = [1, 4]\n"]),
        slow("test_printed", ["Wrong result from `add()`", "def test_reproduce(capsys):"]),
        slow("test_equality_helper", ["assert int(documented.__doc__) == add("]),
        slow("test_helper", ["def check_sum("]),
        slow("test_patched", ["@mock.patch("]),
        slow("test_own_class", ["class Number(int):"]),
        slow("TestMarked::test_class_fixture", ["assert add(two, "]),
        slow("TestOld::test_method", ["global last"]),
        slow("TestOld::test_rare_assertion", ["case.assertAlmostEqual("]),
        slow("TestFramework::test_with_its_base", ["class TestExample(Case):"]),
    ],
)
def test_an_example_is_true_when_it_is_run_as_the_report_says(runner, start_sandbox, test, phrases):
    text = report(runner, test)
    assert [phrase for phrase in phrases if phrase not in text] == [], text
    assert not re.search(r"test_(?!reproduce)|TestOld|Mixin|shapes\.py|\(b - b\)|a - b|plus|0x", text), text

    path = next(iter(re.findall(r"with pytest, as `(.*)`", text)), "example.py")
    files = dict(re.findall(r"`(.*)` holds:\n\n```\n([^`]*)```", text))
    files[path] = re.search(r"```python\n(.*?)```", text, re.S)[1]
    sandbox, command = start_sandbox("native"), f"python {'-m pytest ' * ('test_' in path)}{path}"
    sandbox.apply(as_entries((FILES | blobs(files)).items()))
    assert sandbox.run(command, timeout=60).exit_code != 0
    sandbox.apply(as_entries(AFTER.items()))
    assert sandbox.run(command, timeout=60).exit_code == 0


def test_only_the_steps_that_matter_are_kept_and_the_inputs_are_not_the_tests(runner):
    assert report(runner, "test_cut") == (
        "Wrong result from `add()`\n\nTo reproduce:\n\n```python\nfrom calc import Counter, add\n\n"
        "counter = Counter()\nalias = counter\nassert alias.bump() == 1\n\ntotal = add(counter.count, 4)\n"
        "assert total == 5  # fails here\n```\n\nExpected `total` to be `5`, but it is `-3`.\n"
        "\nIt calls for:\n\n- `perimeter(width, height)`\n"
    )


def test_each_case_that_rules_out_a_wrong_fix_is_shown_with_its_own_value(runner):
    angles = range(180, 1081, 180)
    text = report(runner, *(f"test_each_angle[{x}]" for x in angles))
    assert [text.count(f"degrees = {x}\nangle = abs(degrees)\n") for x in angles] == [1] * 6


def test_a_report_says_what_was_expected_and_has_no_unused_method(runner):
    text = report(runner, "test_wrong_error", "test_within")
    assert "Expected `TypeError`, but it raises:\n\n```\nZeroDivisionError" in text
    assert re.search(r"page\('\w+'\)\[:\d] is '\w+ 1", text)
    assert ("def length" in text, "colour" in text) == (True, False)


def test_a_test_that_passes_only_beside_the_hidden_ones_gives_no_example(runner):
    with pytest.raises(CandidateRejected, match="no example"):
        report(runner, "test_needs_hidden_file")
    text = report(runner, "test_needs_hidden_file", "test_crash")
    assert (text.count("```python"), "ratio(" in text) == (1, True)


def test_a_new_name_is_shown_with_its_signature_and_makes_a_feature(runner):
    names = ("tests/test_new.py::test_bystander", "tests/test_new.py::test_perimeter_is_there")
    columns = Writer().write(evidence(*names), runner)
    text = columns["problem_statement"]
    assert text.startswith("`perimeter` is missing")
    assert ("assert perimeter(" in text, "perimeter(2, 3)" in text) == (True, False)
    assert text.endswith("It calls for:\n\n- `perimeter(width, height)`\n")
    assert (columns["unstated_names"], columns["change_kind"]) == ((), "feature")


def test_where_no_input_can_change_later_reports_keep_a_case_back(runner):
    full, shorter = all_reports(evidence("test_without_inputs"), runner)
    assert (full.count("\nassert "), shorter.count("\nassert ")) == (2, 1)
    chosen = Writer().write(evidence("test_without_inputs"), runner, lambda text: text == full)
    assert (chosen["problem_statement"], chosen["hardcodable"]) == (shorter, False)


def test_each_bug_of_a_combination_gets_an_example(runner):
    faults = [{f"{STYLES}test_cut", f"{STYLES}test_helper"}, {f"{STYLES}test_crash"}]
    text = report(runner, "test_cut", "test_helper", "test_crash", injected=True, faults=faults)
    assert (text.count("```python"), "ratio(" in text) == (2, True)
    faults[1] = {f"{STYLES}test_needs_hidden_file"}
    with pytest.raises(CandidateRejected, match="no example"):
        report(runner, "test_cut", "test_needs_hidden_file", injected=True, faults=faults)


def test_swapping_keeps_the_layout_and_leaves_none_of_the_old_atoms():
    rng, pieces = (
        random.Random(0),
        ["Foo", "bar", "a", "JOHN", "09", "99", "é", " ", " ", "\\n", "%s", "-", "http"],
    )
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=8))
        swaps = swaps_for([text])
        new = swapped(text, swaps)
        assert [(x.isupper(), x.isdigit(), x.isalpha()) for x in new] == [
            (x.isupper(), x.isdigit(), x.isalpha()) for x in text
        ]
        assert swaps.keys().isdisjoint(atoms_in(new))
        assert len(set(swaps.values())) == len(swaps)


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
