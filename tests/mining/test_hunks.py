import random

import pytest

from repairgym.mining.candidates import is_cosmetic
from repairgym.mining.layout import Layout, hunks_of, with_hunks
from repairgym.mining.releases import minimize, rewritten_tests, with_tolerant_imports, without_tests
from repairgym.mining.validation import timed_tests
from repairgym.patches.changes import Blob, FileChange

LINES = [
    b"def f():\n",
    b"@cache\n",
    b"    def g(self):\n",
    b"\n",
    b"    x = 1\r\n",
    b"# \xe9\x85\n",
    b"y\n",
    b"z",
]


def change(old, new, path="tests/test_a.py"):
    return FileChange(path, Blob(old.encode()), Blob(new.encode()))


def test_all_hunks_together_give_the_newer_file():
    rng = random.Random(0)
    for _ in range(300):
        old = rng.choices(LINES, k=rng.randrange(60))
        new = list(old)
        for _ in range(rng.randrange(1, 5)):
            at = rng.randrange(len(new) + 1)
            new[at : at + rng.randrange(3)] = rng.choices(LINES, k=rng.randrange(6))
        whole = FileChange("a.py", Blob(b"".join(old)), Blob(b"".join(new)))
        assert with_hunks([whole], hunks_of(whole)) == [whole] * (whole.old != whole.new)


def test_new_functions_can_be_taken_apart():
    old, first, second = "x = 1\n\n\n", "@cache\ndef a():\n    return 1\n\n\n", "def b():\n    return 2\n"
    whole = change(old, old + first + second)
    parts = [with_hunks([whole], [hunk])[0].new.data.decode() for hunk in hunks_of(whole)]
    assert parts == [old + first, old + second]


def test_minimize_finds_what_is_needed_though_parts_lean_on_each_other():
    rng = random.Random(0)
    for _ in range(100):
        wanted = set(rng.sample(range(100), 2))
        leans = {user: user + 100 for user in rng.sample(range(100), 3)}
        trials = []

        def suffices(parts, wanted=wanted, leans=leans, trials=trials):
            trials.append(parts)
            return wanted <= set(parts) and all(leans[x] in parts for x in parts if x in leans)

        found = minimize(rng.sample(range(200), 200), suffices)
        assert set(found) == wanted | {leans[x] for x in wanted if x in leans}
        assert len(trials) < 100


OLD_TESTS = "from calc import add\n\n\ndef test_add():\n    assert add(1, 1) == 2\n"
MINE = "\n\n@mark\ndef test_half():\n    assert half(4) == 2\n"
OTHERS = """

def helper():
    return math.pi


class TestTwice:
    def test_twice(self):
        assert twice(helper())
"""
NEW_TESTS = OLD_TESTS.replace(
    "from calc import add", "import math\nfrom calc import (\n  add, half, twice\n)"
)


def test_other_fixes_tests_go_with_what_only_they_use():
    whole = change(OLD_TESTS, NEW_TESTS + OTHERS + MINE)
    assert rewritten_tests(whole) == {"tests/test_a.py::test_half", "tests/test_a.py::TestTwice::test_twice"}
    trimmed = without_tests(whole, {"tests/test_a.py::TestTwice::test_twice"})
    assert trimmed.new.data.decode() == OLD_TESTS.replace("import add", "import add, half") + MINE
    assert without_tests(whole, ()) == whole


def test_a_missing_name_does_not_fail_the_import_of_a_test_file():
    names = {}
    exec(with_tolerant_imports(change("", "from math import pi, absent, e")).new.data, names)
    assert {"pi", "e", "absent"} & names.keys() == {"pi", "e"}


def test_tests_that_read_a_stopwatch_through_a_helper_are_found():
    helper = "\n\ndef half(x):\n    return time.perf_counter()\n"
    assert timed_tests("t.py", Blob((OLD_TESTS + helper + MINE).encode())) == {"t.py::test_half"}


ROLES = {
    "source": [
        "calc/core.py",
        "src/calc/_fast.c",
        "single.py",
        "calc/tests.py",
        "calc/testing/tools.py",
        "calc/test/client.py",
    ],
    "data": ["calc/grammar.txt", "src/calc/locale/de.po"],
    "test": [
        "tests/data/a.md",
        "testing/test_a.py",
        "testing/util.py",
        "conftest.py",
        "calc/testing/tests/test_tools.py",
        "calc/core_test.py",
    ],
    "other": ["CHANGES.txt", "docs/conf.py", "setup.py", ".github/x.py", "calc/README.md", "calc.egg-info/x"],
}


def test_what_each_path_is_for():
    layout = Layout([path for paths in ROLES.values() for path in paths])
    assert {role: [x for x in paths if layout.role(x) == role] for role, paths in ROLES.items()} == ROLES


@pytest.mark.parametrize(
    ("new", "cosmetic"),
    [('def f():\n    """Says."""\n    return "a"  # Why.\n', True), ("def f():\n    return 'b'\n", False)],
)
def test_docstrings_and_layout_are_no_fix(new, cosmetic):
    assert is_cosmetic(change("def f():\n    return 'a'\n", new, "a.py")) is cosmetic
