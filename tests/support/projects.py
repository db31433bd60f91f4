"""Small real projects, whose commits are the same on every run, and ways to drive the product on them."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.task import Task

BUGGY = '''"""Arithmetic – très simple."""


def add(a, b):
    return a - b


class Counter:
    def __init__(self):
        self.count = 0

    def bump(self):
        self.count += 1
        return self.count
'''
FIXED = BUGGY.replace("a - b", "a + b")
VISIBLE_TESTS = """from calc import Counter, add


def test_zero():
    assert add(3, 0) == 3


def test_counter():
    assert Counter().bump() == 1
"""
HIDDEN_TESTS = """from calc import add


def test_sum_of_two_and_three():
    assert add(2, 3) == 5
"""
PYPROJECT = """[build-system]
requires = ["flit_core>=3.4,<4"]
build-backend = "flit_core.buildapi"

[project]
name = "calc"
version = "1.0"
description = "Arithmetic"
requires-python = ">=3.8"
"""
TOY_FILES = {
    "pyproject.toml": PYPROJECT,
    ".gitignore": "*.log\n",
    "README.md": "# calc\n",
    "calc/__init__.py": BUGGY,
    "docs/guide/start.txt": "Call add.\n",
    "docs/index.txt": "See the guide.\n",
    "tests/test_calc.py": VISIBLE_TESTS,
}
# Picks the interpreter of the first starter tasks, so that the tests build one toolchain fewer.
DATE = "2023-04-18T12:00:00Z"


def git(folder, *arguments):
    env = {**os.environ, "GIT_AUTHOR_DATE": DATE, "GIT_COMMITTER_DATE": DATE, "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(
        command, cwd=folder, env=env, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit(folder, files):
    """Writes `files` into the repository at `folder`, which is made if need be, and gives the commit's id."""
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "--all", "--force")
    git(folder, "commit", "-qm", "Change")
    return git(folder, "rev-parse", "HEAD")


def diff(after, before=TOY_FILES):
    """A patch that gives each path in `after` its text; None deletes it."""

    def blob(text):
        return None if text is None else Blob(text.encode())

    return write_diff(FileChange(path, blob(before.get(path)), blob(text)) for path, text in after.items())


def make_toy_task(folder):
    """The repository also holds the fix and the hidden tests, in a later commit, a branch and a tag."""
    base_commit = commit(folder, TOY_FILES)
    commit(folder, {"calc/__init__.py": FIXED, "tests/test_sum.py": HIDDEN_TESTS})
    git(folder, "branch", "fix")
    git(folder, "tag", "v1.1")
    return Task(
        instance_id="calc-1",
        repo="example/calc",
        source=str(folder),
        base_commit=base_commit,
        problem_statement="add(2, 3) gives −1, naïvely. It should give 5. 加法",
        patch=diff({"calc/__init__.py": FIXED}),
        test_patch=diff({"tests/test_sum.py": HIDDEN_TESTS}),
        fail_to_pass=["tests/test_sum.py::test_sum_of_two_and_three"],
        pass_to_pass=["tests/test_calc.py::test_zero", "tests/test_calc.py::test_counter"],
    )


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


FIX = call("edit", path="calc/__init__.py", old="a - b", new="a + b")
SUBMIT = call("submit")
PROGRAM = Path(sys.executable).with_name("repairgym")


def shell(sandbox, command):
    """The output of a command that must succeed."""
    result = sandbox.run(command, timeout=120, max_output=1 << 20)
    assert (result.exit_code, result.stopped_by) == (0, None), result.output
    return result.output


def cli(*arguments, status=0, env=None, prefix=()):
    done = subprocess.run(
        [*prefix, PROGRAM, *arguments], env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def path_without(folder, *programs):
    """A value for PATH, with all the system's other programs."""
    (folder / "bin").mkdir()
    for directory in ("/usr/bin", "/bin", "/usr/sbin", "/sbin"):
        for name in set(os.listdir(directory)) - set(programs) - set(os.listdir(folder / "bin")):
            (folder / "bin" / name).symlink_to(f"{directory}/{name}")
    return str(folder / "bin")


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
