import os

import pytest

import repairgym
from repairgym.harness.evaluation.audit.fairness import leaked_lines
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.parse import parse_patch

DATA = os.environ.get("REPAIRGYM_TEST_DATA")
STEPS = [f"total = step{n}(total)" for n in range(10)]


def change(old, new, path="a.py"):
    return [FileChange(path, Blob(old.encode()), Blob(new.encode()))]


@pytest.mark.parametrize(
    ("old", "new", "statement", "leaks"),
    [
        ("return a - b", "return a + b  # Plus.", "Try `return a+b`.", True),
        ("return a - b", "return a + b", "It does `return a - b`, and should return a + bias.", False),
        ("", "d.pop('to', None)", 'd.pop("to",\n  None)', True),
        ("", "if n is None:\n    return", "Add `if n is None` first.", True),
        ("return f(a, b) + 1", "return f(a, b)", "Traceback:\n  return f(a, b) + 1", False),
        ("return f(a, b) + 1", "return f(a, b)", "`return f(a, b) + 1` should be `return f(a, b)`", True),
        ("", "\n".join(STEPS), STEPS[0], False),
        ("", "\n".join(STEPS), "\n".join(STEPS[:4]), True),
        ("", 'def pad(text, width=3):\n    """Pads the text, as asked."""', "def pad(text, width=3): Pads the text, as asked.", False),
        ("", "raise ValueError(\n    'width must be positive'\n)", "ValueError: 'width must be positive'", False),
        ("", "from a.b import c", "from a.b import c", False),
    ],
)  # fmt: skip
def test_code_leaks_and_behaviour_does_not(old, new, statement, leaks):
    assert bool(leaked_lines(statement, change(old, new))) == leaks


def test_what_the_changelog_or_the_tests_say_is_no_leak():
    line = "result = pad(text, 3)"
    assert leaked_lines(line, change("", line))
    assert not leaked_lines(line, change("", line, "CHANGES"))
    assert not leaked_lines(line, change("", line), change("", line, "test_a.py"))


def hunks_of(patch):
    """Rows have no whole files, so the hunks stand for them."""
    return [
        each
        for file in parse_patch(patch).files
        for each in change(
            "".join(line for hunk in file.hunks for line in hunk.old),
            "".join(line for hunk in file.hunks for line in hunk.new),
            file.new_name[2:],
        )
    ]


@pytest.mark.skipif(not DATA, reason="REPAIRGYM_TEST_DATA is not set")
@pytest.mark.parametrize(
    ("name", "rejected", "caught"), [("lite", 11, 276), ("verified", 25, 472), ("multilingual", 3, 291)]
)
def test_few_real_issues_are_rejected_and_most_are_once_the_fix_is_pasted_in(name, rejected, caught):
    plain = pasted = 0
    for task in repairgym.load_tasks(f"{DATA}/tasks/swebench_{name}_v5.parquet"):
        fix, tests = hunks_of(task.patch), hunks_of(task.test_patch)
        plain += bool(leaked_lines(task.problem_statement, fix, tests))
        pasted += bool(leaked_lines(task.problem_statement + task.patch, fix, tests))
    assert (plain, pasted) == (rejected, caught)
