import difflib
import importlib
import random

import pytest

from repairgym.patches.changes import EXECUTABLE, Blob, FileChange
from repairgym.patches.lines import Budget
from repairgym.patches.similarity import ratio, ratio_within, similarity


def returning(expression):
    source = "def add(a, b):\n    return {}\n"
    return FileChange(
        "add.py", Blob(source.format("a - b").encode()), Blob(source.format(expression).encode())
    )


def difflib_ratio(a, b):
    return difflib.SequenceMatcher(None, a, b, autojunk=False).ratio()


def mutated(rng, items, choices):
    items = list(items)
    for _ in range(rng.randrange(1, 8)):
        at = rng.randrange(len(items) + 1)
        items[at : at + rng.randrange(6)] = rng.choices(choices, k=rng.randrange(6))
    return items


@pytest.mark.parametrize(
    ("predicted", "score"),
    [
        ([returning("a + b")], 1.0),
        ([returning("a * b")], 0.98507),
        ([returning("a - b  # x")], 0.94964),
        ([returning("sum((a, b))")], 0.92857),
        ([returning("a + b"), FileChange("other.py", Blob(b"x\n"), Blob(b"y\n"))], 0.5),
    ],
)
def test_swe_rls_values(predicted, score):
    assert similarity(predicted, [returning("a + b")]) == pytest.approx(score, abs=5e-6)


@pytest.mark.parametrize(
    "alphabet", ["ab", "abc \n", "abcdefghijklmné日😀", ["self", ".", "x", "    ", "\n+"]]
)
def test_ratio_is_difflibs(alphabet):
    rng = random.Random(0)
    for _ in range(300):
        a, unrelated = ("".join(rng.choices(alphabet, k=rng.randrange(90))) for _ in range(2))
        b = rng.choice([unrelated, "".join(mutated(rng, a, alphabet))])
        assert ratio(a, b) == difflib_ratio(a, b), (a, b)


@pytest.mark.parametrize("seed", range(20))
def test_similarity_is_difflibs(seed):
    rng = random.Random(seed)
    choices = ["\n"] * 20 + ["a\fb\n", "crlf\r\n"] + [f"{number}\n" for number in range(60)]
    lines = rng.choices(choices, k=rng.choice([0, 10, 300]))
    old, *news = ("".join(version) for version in (lines, *(mutated(rng, lines, choices) for _ in range(2))))
    diffs = [
        "\n".join([*difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="")][2:])
        for new in news
    ]
    changes = [[FileChange("f", Blob(old.encode()), Blob(new.encode()))] for new in news]
    assert similarity(*changes) == difflib_ratio(*diffs)


def test_a_spent_budget_only_lowers_the_ratio():
    rng = random.Random(0)
    a = "".join(rng.choices("abcd", k=300))
    b = "".join(mutated(rng, a, "abcd"))
    scores = [ratio_within(a, b, Budget(steps)) for steps in range(0, 400_000, 1000)]
    assert scores[0] == 0
    assert max(scores) == scores[-1] == difflib_ratio(a, b)


def test_files_too_costly_to_compare_earn_only_when_identical(monkeypatch):
    monkeypatch.setattr(importlib.import_module(similarity.__module__), "LINE_STEPS", 5)
    assert similarity([returning("a * b")], [returning("a + b")]) == 0
    assert similarity([returning("a + b")], [returning("a + b")]) == 1


@pytest.mark.parametrize(
    ("old", "new", "other"),
    [
        (Blob(b"x\n"), Blob(b"x\n", EXECUTABLE), Blob(b"x\r\n")),
        (Blob(b"\0a"), Blob(b"\0b"), Blob(b"\0c")),
        (None, Blob(b""), Blob(b"x\n")),
        (Blob(b""), None, Blob(b"", EXECUTABLE)),
    ],
)
def test_changes_without_lines_score_all_or_nothing(old, new, other):
    reference = [FileChange("f", old, new)]
    assert similarity(reference, reference) == 1
    assert similarity([FileChange("f", old, other)], reference) == 0


def test_no_changes_score_nothing():
    assert similarity([], []) == similarity([], [returning("a + b")]) == 0
    assert similarity([returning("a - b")], [returning("a - b")]) == 0
