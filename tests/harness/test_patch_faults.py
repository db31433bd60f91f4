"""Faults in patches, and odd files in workspaces, all the way through the real grader."""

import pytest

from repairgym import grade
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff

from projects import BUGGY, FIX, FIXED, HIDDEN_TESTS, SUBMIT, TOY_FILES, call, commit, diff

CALC = "calc/__init__.py"
RIGHT = diff({CALC: FIXED})
PLAIN = RIGHT[RIGHT.index("--- ") :]
ODD_FILES = {"data/crlf.txt": b"one\r\ntwo\r\n", "data/latin.txt": b"caf\xe9\nold\n", "data/blob": b"\0\1old"}
ODD_CHANGES = """sed -i s/two/2/ data/crlf.txt; sed -i s/old/new/ data/latin.txt data/blob
mv docs/index.txt 'docs/é b.txt'; chmod +x README.md; ln -s ../README.md data/link; touch data/empty
printf 'no end' > 'data/"q"'"""
ODD_CHECKS = r"""
def test_bytes():
    import os, pathlib
    expected = {
        "data/crlf.txt": b"one\r\n2\r\n", "data/latin.txt": b"caf\xe9\nnew\n", "data/blob": b"\0\1new",
        "docs/é b.txt": b"See the guide.\n", "data/empty": b"", 'data/"q"': b"no end",
    }
    assert {path: pathlib.Path(path).read_bytes() for path in expected} == expected
    assert os.readlink("data/link") == "../README.md"
    assert os.stat("README.md").st_mode & 0o100 and not os.path.exists("docs/index.txt")
"""


def creation(path):
    return f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+x\n"


SLIPS = {
    "final newline": RIGHT[:-1],
    "fence": f"```diff\n{RIGHT}```\n",
    "text around": f"Here is the fix:\n\n{RIGHT}\nIt adds.\n",
    "counts": RIGHT.replace(",7 ", ",11 "),
    "prefixes": PLAIN.replace(" a/", " ").replace(" b/", " "),
}


@pytest.mark.parametrize(("slip", "patch"), SLIPS.items(), ids=SLIPS)
def test_a_slip_is_mended_and_recorded(toy_task, slip, patch):
    verdict = grade(toy_task, patch)
    assert verdict.resolved
    assert [slip in note for note in verdict.mended] == [True]


LINK = "diff --git a/up b/up\nnew file mode 120000\n--- /dev/null\n+++ b/up\n@@ -0,0 +1 @@\n+..\n\\ No newline at end of file\n"
REFUSALS = {
    "beyond mending": (RIGHT.replace("@@ -", "at -"), "hunk is missing"),
    "already applied": (RIGHT + RIGHT, "already applied"),
    "reversed": (diff({CALC: BUGGY}, {CALC: FIXED}), "reversed"),
    "partly applicable": (RIGHT + diff({"README.md": "new\n"}, {"README.md": "other\n"}), "no line 'other"),
    "parent folder": (RIGHT + creation("b/../x"), ".."),
    "absolute": (RIGHT + creation("/tmp/x"), "absolute"),
    "through a symlink": (RIGHT + LINK + creation("b/up/x"), "through the symlink"),
    "into .git": (RIGHT + creation("b/.git/hooks/x"), "into .git"),
}


@pytest.mark.parametrize(("patch", "reason"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_patch_is_not_applied_in_part(toy_task, patch, reason):
    verdict = grade(toy_task, patch)
    assert (verdict.outcome, verdict.reward, verdict.tests) == ("patch_failed", 0.0, {})
    assert reason in verdict.reason


def test_odd_files_reach_the_hidden_tests_byte_for_byte(make_env, toy_task, backend, tmp_path):
    named = ODD_FILES | {path: TOY_FILES[path].encode() for path in ("README.md", "docs/index.txt")}
    update = {
        "source": str(tmp_path),
        "base_commit": commit(tmp_path, TOY_FILES | ODD_FILES),
        # Data that tests name is the patch's to edit only where the reference fix edits it too.
        "patch": RIGHT + write_diff(FileChange(x, Blob(data), None) for x, data in named.items()),
        "test_patch": diff({"tests/test_sum.py": HIDDEN_TESTS + ODD_CHECKS}),
        "fail_to_pass": (*toy_task.fail_to_pass, "tests/test_sum.py::test_bytes"),
    }
    env = make_env(backend, tasks=[toy_task.model_copy(update=update)])
    env.step(FIX)
    env.step(call("bash", command=ODD_CHANGES))
    assert env.step(SUBMIT)[4]["outcome"] == "resolved"


@pytest.mark.parametrize("git", ["git add -A", "git add -A; git commit -qm x", "rm -rf .git"])
def test_the_graded_patch_holds_new_files_and_no_litter_whatever_the_agent_does_with_git(make_env, git):
    env = make_env()
    work = f"echo 'from operator import add' > calc/new.py; echo 'from .new import add' >> {CALC}"
    litter = (
        "env -u PYTHONDONTWRITEBYTECODE python -m compileall -q calc; mkdir build; touch build/a.o run.log"
    )
    env.step(call("bash", command=f"{work}; {litter}; {git}"))
    info = env.step(SUBMIT)[4]
    assert info["outcome"] == "resolved"
    assert [line[6:] for line in info["patch"].splitlines() if line.startswith("+++ ")] == [
        CALC,
        "calc/new.py",
    ]
    assert info["patch"].count("diff --git") == 2
