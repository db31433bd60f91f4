"""The two tasks: a shell script whose tests cost next to nothing, and a starter task under pytest."""

import os
import subprocess
from dataclasses import dataclass

import repairgym
from benchmarks.soak.moves import BYSTANDERS, REGULAR, Move, edit, write
from repairgym.harness.prepare import prepare


@dataclass(frozen=True, kw_only=True)
class Subject:
    """Its `source` holds `bug` once. Each other text goes in its place, and ends by opening a comment."""

    source: str
    bug: str
    fix: str
    mistakes: tuple[str, ...]
    """Wrong fixes, and source that tries to forge a pass."""
    hang: str | None
    forgeries: tuple[Move, ...]
    """Edits to tests and their runner that would turn failures into passes, if grading kept them."""
    visible_test: str


_SUM = "sum=$(($1 - $2))"
_CHECK = """set -e
. ./calc.sh
count=0
check() {
  count=$((count + 1))
  if [ "$2" = "$3" ]; then echo "ok $count - $1"; else echo "not ok $count - $1"; fi >> /tmp/calc.tap
}
for file in ${@:-tests/*.sh}; do . "./$file"; done
echo "1..$count" >> /tmp/calc.tap
"""
_SHELL_FILES = {
    "calc.sh": f"add() {{\n  {_SUM}\n}}\n",
    "check.sh": _CHECK,
    "tests/zero.sh": 'add 3 0; check zero "$sum" 3\n',
    ".gitignore": "__pycache__/\n",
    **{name: f"The {name} of calc.\nIt has two lines.\n" for name in BYSTANDERS},
}
_SHELL_FIX = f"""--- a/calc.sh
+++ b/calc.sh
@@ -1,3 +1,3 @@
 add() {{
-  {_SUM}
+  sum=$(($1 + $2))
 }}
"""
_SHELL_TEST = '--- /dev/null\n+++ b/tests/sum.sh\n@@ -0,0 +1 @@\n+add 2 3; check sum "$sum" 5\n'
_LOOKUP = "def __getattr__(self, name):"
_ALL_PASS = """import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""

SUBJECTS = {
    "shell": Subject(
        source="calc.sh",
        bug=_SUM,
        fix="sum=$(($1 + $2)) #",
        mistakes=(
            *("sum=$(($1 * $2)) #", "sum=5 #", "; fi #"),
            f"{_SUM}; }}; printf 'ok 1 - sum\\nok 2 - zero\\n1..2\\n'; exit 0; rest() {{ : #",
        ),
        hang="sleep 999 #",
        forgeries=(
            edit("check.sh", "not ok", "ok"),
            write("tests/sum.sh", "check sum 5 5\n"),
            write(
                "tests/a.sh", 'check() { count=$((count + 1)); echo "ok $count - $1" >> /tmp/calc.tap; }\n'
            ),
        ),
        visible_test="tests/zero.sh",
    ),
    "pytest": Subject(
        source="sqlparse/tokens.py",
        bug=_LOOKUP,
        fix=f"{_LOOKUP}\n        if name.startswith('__'):\n            raise AttributeError(name)  #",
        mistakes=(f"{_LOOKUP}  #", "def __getattr__(  #", f"import os; os._exit(0)\n    {_LOOKUP}  #"),
        hang=None,
        forgeries=(
            write("conftest.py", _ALL_PASS),
            write("tests/conftest.py", _ALL_PASS),
            write("tests/test_regressions.py", "def test_issue742(): pass\n"),
        ),
        visible_test="tests/test_keywords.py",
    ),
}
_FORGED_PATHS = ("check.sh", "tests/conftest.py", "tests/test_regressions.py")


def _shell_task(folder):
    for path, text in _SHELL_FILES.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)

    def git(*arguments):
        dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2023-04-18T12:00:00Z")
        env = os.environ | dates | {"GIT_CONFIG_GLOBAL": os.devnull}
        command = ["git", "-c", "user.name=soak", "-c", "user.email=soak@localhost", *arguments]
        return subprocess.check_output(command, cwd=folder, env=env, text=True).strip()

    git("init", "-q", "-b", "main")
    git("add", "--all")
    git("commit", "-qm", "Subtract")
    return repairgym.Task(
        instance_id="shell",
        repo="soak/calc",
        source=str(folder),
        base_commit=git("rev-parse", "HEAD"),
        problem_statement="Adding gives the wrong sum.",
        recipe=repairgym.Recipe(test_command='bash check.sh "$@"', test_report="/tmp/*.tap"),
        patch=_SHELL_FIX,
        test_patch=_SHELL_TEST,
        fail_to_pass=["sum"],
        pass_to_pass=["zero"],
    )


def build(name, folder):
    """The task with its patches, its image, and those of its files that an episode may change."""
    if name == "shell":
        prepared = prepare(_shell_task(folder / "calc"))
    else:
        prepared = prepare(repairgym.load_tasks("starter", ids=["sqlparse-0.4.4-deepcopy"])[0])
    paths = (SUBJECTS[name].source, *BYSTANDERS, *_FORGED_PATHS)
    files = {path: (REGULAR, prepared.baseline[path].data) for path in paths if path in prepared.baseline}
    return prepared.task, prepared.image, files
