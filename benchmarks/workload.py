"""What every contender is given to do."""

TASK = "sqlparse-0.4.4-deepcopy"
SIBLING_TASK = "sqlparse-0.4.4-nested-order"
SOURCE_FILE = "sqlparse/sql.py"
TEST_FILE = "tests/test_regressions.py"
COMMAND = "echo hello"
COMMENT = ("class Token:\n", "class Token:  # edited\n")
EDITS = [
    ("edit", {"path": SOURCE_FILE, "old": COMMENT[0], "new": COMMENT[1]}),
    ("write", {"path": "notes/plan.txt", "content": "A plan.\n"}),
    ("bash", {"command": "rm AUTHORS; chmod +x README.rst"}),
]

NOTE = "diff --git a/NOTE b/NOTE\nnew file mode 100644\n--- /dev/null\n+++ b/NOTE\n@@ -0,0 +1 @@\n+Done.\n"
"""Alone it is a patch that fails."""


def passing_patch(task):
    """The reference fix itself would be spared the checks on a pass."""
    return task.patch + NOTE


def group(task):
    """Eight different patches, each with whether it passes. Two do."""
    notes = [(NOTE.replace("Done", f"Try {number}"), number % 4 == 3) for number in range(8)]
    return [(task.patch * passes + note, passes) for note, passes in notes]


def episode(task):
    """Twenty steps, two of them test runs, that end with a fix in place."""
    files = ("__init__", "tokens", "sql", "lexer", "utils", "keywords", "engine/grouping", "formatter")
    commands = ("ls", "git log --oneline", "ls sqlparse tests", "grep -rn deepcopy sqlparse tests README.rst")
    steps = [
        *(("bash", {"command": command}) for command in commands),
        *(("read", {"path": f"sqlparse/{name}.py"}) for name in files),
        ("run_tests", {"target": TEST_FILE}),
        ("edit", {"path": SOURCE_FILE, "old": COMMENT[0], "new": COMMENT[1]}),
        ("edit", {"path": SOURCE_FILE, "old": COMMENT[1], "new": COMMENT[0]}),
        ("write", {"path": "/tmp/fix.patch", "content": passing_patch(task)}),
        ("bash", {"command": "git apply /tmp/fix.patch"}),
        ("run_tests", {"target": TEST_FILE}),
        ("bash", {"command": "git diff"}),
        ("submit", {}),
    ]
    assert len(steps) == 20
    return steps
