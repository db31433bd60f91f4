"""Finds an example in a task's statement that shows the bug, by trying it before and after the fix."""

import ast
import doctest
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from repairgym.errors import PatchError
from repairgym.harness.grading.workspace_diff import snapshot_changes
from repairgym.harness.problem import VisibleTests
from repairgym.harness.testing.running import Files
from repairgym.languages.python.pytest_runner import without_addresses
from repairgym.patches.changes import FileChange
from repairgym.sandbox.protocol import CommandResult, SandboxCrashed, save_changes

CODE_BLOCK = re.compile(r"^[ \t]*(`{3,})[ \t]*([\w+-]*)[ \t]*\n(.*?)^[ \t]*\1[ \t]*$", re.M | re.S)
"""Its groups are the fence, the language and the code."""
END_OF_SCRIPT = "END_OF_SCRIPT"
"""No script holds this, so it can end a here-document."""
_SCRIPT = "/tmp/reproduce.py"
_TEST_PLACE = re.compile(r"with pytest, as `(\w[\w./-]*\.py)`", re.ASCII)
"""This is how `mine` and `synth` say where an example's file belongs."""
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_MOST_TRIED = 3
_MOST_CHARS = 4000
"""For an example, and for what it prints."""
_LAST_LINES = 30
_SECONDS = 20


class Reproduction(NamedTuple):
    path: str
    script: str
    command: str


def find_reproduction(statement: str, fix: Sequence[FileChange], trials: VisibleTests) -> Reproduction | None:
    """Return the first example that behaves in another way with the fix, and leaves the repository alone."""
    for example in islice(examples_in(statement), _MOST_TRIED):
        before = _rehearse(example, {}, trials)
        after = before and _rehearse(example, {x.path: x.new for x in fix}, trials)
        if not (before and after and _symptom(before) != _symptom(after)):
            continue
        outputs = [before.output, after.output]
        if max(map(len, outputs)) > _MOST_CHARS:
            example = example._replace(command=with_only_its_end(example.command))
            outputs = ["\n".join(x.splitlines()[-_LAST_LINES:]) for x in outputs]
        if max(map(len, outputs)) <= _MOST_CHARS:
            return example
    return None


def with_only_its_end(command: str) -> str:
    return f"{command} 2>&1 | tail -n {_LAST_LINES}"


def examples_in(statement: str) -> Iterator[Reproduction]:
    """Yield each fenced block that is a script, or an interpreter's or a shell's session, as a script."""
    for _, language, block in CODE_BLOCK.findall(statement.replace("\r\n", "\n")):
        if not (code := textwrap.dedent(block)).strip() or len(code) > _MOST_CHARS or END_OF_SCRIPT in code:
            continue
        match language.lower():
            case "js" | "javascript":
                # From its input, a script finds modules at the repository's root.
                yield Reproduction("/tmp/reproduce.js", code, "node < /tmp/reproduce.js")
            case "bash" | "sh" | "shell" | "console":
                typed = "".join(re.findall(r"^\$ (.*\n)", code, re.M))
                yield Reproduction("/tmp/reproduce.sh", typed or code, "bash /tmp/reproduce.sh")
            case "python" | "python3" | "py" | "pycon" | "" if script := _as_python(code):
                command = _pytest_command(statement) if _only_defines_tests(script) else f"python {_SCRIPT}"
                yield Reproduction(_SCRIPT, script, command)


def _only_defines_tests(script: str) -> bool:
    body = ast.parse(script).body
    names = (x.name for x in body if isinstance(x, _DEFINITIONS))
    is_passive = all(isinstance(x, _DEFINITIONS | ast.Import | ast.ImportFrom | ast.Assign) for x in body)
    return is_passive and any(name.startswith(("test", "Test")) for name in names)


def _pytest_command(statement: str) -> str:
    """Run the script as a test file. Where the statement gives it a place, it may need the fixtures there."""
    command = "python -m pytest -q --tb=short -p no:cacheprovider"
    if place := _TEST_PLACE.search(statement):
        return f"(cp {_SCRIPT} {place[1]} && {command} {place[1]}; rm {place[1]})"
    return f"{command} {_SCRIPT}"


def _as_python(code: str) -> str:
    """Return a script that does what `code` shows, or an empty string if it imports nothing."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        script = "".join(_shown(x.source) for x in doctest.DocTestParser().get_examples(code)) or code
        if any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(script))):
            return script
    return ""


def _shown(source: str) -> str:
    """Have an expression print its value, as the interpreter does."""
    match ast.parse(source).body:
        case [ast.Expr(value)] if not source.startswith("print("):
            return f"print(repr({ast.unparse(value)}))\n"
    return source


def _rehearse(example: Reproduction, files: Files, trials: VisibleTests) -> CommandResult | None:
    """Run an example in a sandbox of its own. Return None if an episode should not run it."""
    with suppress(SandboxCrashed, PatchError), trials.sandbox(files) as sandbox:
        sandbox.write(example.path, example.script.encode(errors="replace"))
        start = snapshot_changes(save_changes(sandbox), trials.baseline).changes
        result = sandbox.run(example.command, timeout=_SECONDS)
        is_tidy = snapshot_changes(save_changes(sandbox), trials.baseline).changes == start
        if is_tidy and not result.stopped_by:
            return result
    return None


def _symptom(result: CommandResult) -> tuple[int, list[str]]:
    """Give what a run shows, less the addresses, line numbers and times that differ whatever the fix does."""
    output = re.sub(r'(", line |\.\w+:)\d+', r"\1", without_addresses(result.output))
    return result.exit_code, re.sub(r" in \d+\.\d+s\b", "", output).splitlines()
