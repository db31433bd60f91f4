"""A small project without packaging, which builds quickly, and ways to give it a history."""

from projects import commit, git

ARITHMETIC = """def add(a, b):
    return a - b


def half(a):
    return a / 3


def twice(a):
    return a * 3
"""
TESTS = "from calc import *\n\n\ndef test_zero():\n    assert add(3, 0) == 3\n"
START = {"calc.py": ARITHMETIC, "CHANGES.md": "# Changes\n", "tests/test_calc.py": TESTS}


def checking(claim):
    return f"from calc import *\n\n\ndef test_claim():\n    assert {claim}\n"


def edit(folder, old="", new="", files=None, message="Change", day="2023-04-18", author="Ann <a@localhost>"):
    """Commits one replacement in calc.py, and `files`. Gives the commit's id."""
    commit(folder, {"calc.py": (folder / "calc.py").read_text().replace(old, new), **(files or {})})
    git(folder, "commit", "-q", "--amend", "-m", message, f"--date={day}T12:00:00Z", f"--author={author}")
    return git(folder, "rev-parse", "HEAD")


def one_fix(folder):
    commit(folder, START)
    return edit(folder, "a - b", "a + b", {"tests/test_add.py": checking("add(2, 3) == 5")})
