"""The optional `trace` tool: what a test or a script does, as comments on the Python source that it runs."""

import json
import re
import shlex

from repairgym.envs.tools import shell
from repairgym.envs.tools.text import checked_text, cut_middle
from repairgym.envs.workspace import ToolError, Workspace
from repairgym.harness.testing.running import RUNNER_DIR
from repairgym.languages.python.pytest_runner import in_sandbox_file, without_addresses
from repairgym.patches.changes import REGULAR
from repairgym.sandbox.protocol import REPO_ROOT, Entry

MAX_REPLY_CHARS = 16_000
_OUTCOME_CHARS = 3000
_REPORT_SECONDS = 60
_PROGRAMS = [f"trace_{name}.py" for name in ("values", "states", "source", "recorder", "runner", "report")]
_COMMENT = re.compile(r"  # \(\d+\) .*")
_RUN = f"exec python {RUNNER_DIR}/trace_runner.py"


def trace(
    workspace: Workspace, test: str | None = None, script: str | None = None, focus: str | None = None
) -> str:
    """Run one test or one Python script, and show the code that ran with its values as comments.

    Args:
        test: A test id.
        script: A file's path, with any arguments.
        focus: Only these functions, classes or files, separated by spaces.
    """
    if workspace.language != "python":
        raise ToolError("Only Python projects can be traced. Use run_tests or bash.")
    test, script = checked_text("test", test or "").strip(), checked_text("script", script or "").strip()
    if bool(test) == bool(script):
        raise ToolError("Give either test, such as tests/test_a.py::test_b, or script, such as /tmp/try.py.")
    request = {"script": _words(script), "focus": _names(focus or "")}
    files = {name: in_sandbox_file(name) for name in _PROGRAMS}
    files |= {"trace.json": json.dumps(request).encode(), "traced.json": b""}
    workspace.sandbox.apply([Entry(f"{RUNNER_DIR}/{name}", REGULAR, 0, data) for name, data in files.items()])
    if test:
        outcome = workspace.run_tests(test, command=_RUN)
    else:
        outcome = shell.run_command(workspace, _RUN).strip() or "[The script printed nothing.]"
    report = _COMMENT.sub(lambda comment: without_addresses(comment[0]), _report(workspace))
    parts = [cut_middle(without_addresses(outcome), _OUTCOME_CHARS), report]
    return cut_middle("\n\n".join(filter(None, parts)), MAX_REPLY_CHARS)


def _report(workspace: Workspace) -> str:
    """It is made in the sandbox too, since only the task's own interpreter is sure to parse its source."""
    room = MAX_REPLY_CHARS - _OUTCOME_CHARS - 2
    command = f"exec python -ES {RUNNER_DIR}/trace_report.py {room}"
    result = workspace.sandbox.run(command, timeout=_REPORT_SECONDS, max_output=4 * room)
    return "[The trace could not be read.]" if result.exit_code or result.stopped_by else result.output


def _words(script: str) -> list[str]:
    try:
        words = shlex.split(script)
    except ValueError:
        return [script]
    return words[1:] if words[1:] and words[0] in ("python", "python3") else words


def _names(focus: str) -> list[str]:
    names = focus.replace(",", " ").split()
    return [
        x.removeprefix(f"{REPO_ROOT}/").removeprefix("./").rpartition("::")[2].strip("/()") for x in names
    ]
