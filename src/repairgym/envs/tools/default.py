"""Defines the default tools and the optional `trace`. Their docstrings are part of the prompt."""

import json
import posixpath
import re
import shlex
from contextlib import suppress

from repairgym.envs.tools import files
from repairgym.envs.tools.files import TextFile, checked_path, checked_text, cut_middle, decode_mixed, encoded
from repairgym.envs.tools.tool import ToolError, ToolFunction, Workspace
from repairgym.harness.testing.running import RUNNER_DIR
from repairgym.languages.python.pytest_runner import in_sandbox_file, without_addresses
from repairgym.patches.changes import EXECUTABLE, REGULAR
from repairgym.sandbox.guest.wire import PRIVATE_DIR, RUN_DIR
from repairgym.sandbox.protocol import REPO_ROOT, CommandResult, Entry
from repairgym.store.programs import ripgrep_files

MAX_MATCHES = 100
MAX_LISTED = 200
_MAX_LINE_CHARS = 240
_MAX_PATTERN_CHARS = 2000
_SKIPPED_NAMES = (".git", ".hg", "__pycache__", ".*_cache", ".hypothesis", ".tox", ".nox", "node_modules")
_SKIPPED_PATHS = ("/proc", "/sys", "/dev", PRIVATE_DIR)
_SKIP = "\\( {} \\) -prune -o".format(
    " -o ".join([f"-name '{name}'" for name in _SKIPPED_NAMES] + [f"-path {path}" for path in _SKIPPED_PATHS])
)
_SHELL_STATE = f"{RUN_DIR}/shell-state"
_MAX_SHELL_BYTES = 30_000
_SAVE_SHELL = f"""__own=" $(compgen -v) "; __given=$(compgen -e)
__save() {{
    local IFS=$' \\t\\n' __name
    for __name in $(compgen -v); do
        [[ $__name =~ ^(__|BASH|FUNCNAME$|PIPESTATUS$) || $__own = *[[:space:]]$__name[[:space:]]* ]] ||
            declare -p "$__name"
    done
    for __name in $__given; do [[ $__name = SHLVL ]] || declare -p "$__name" || echo "unset $__name"; done
    unset -f __save; declare -f; printf 'cd %q\\n' "$PWD"
}}
trap '{{ set +eux; __save; }} >{_SHELL_STATE} 2>/dev/null' EXIT"""
"""Has a shell write, as it exits, the commands that bring a new one to its state."""
_MISSING_PATH = 66
_BAD_PATTERN = 65
_NO_RIPGREP = 67
_RIPGREP = f"{RUN_DIR}/ripgrep"
"""Where a sandbox gets ripgrep at its first search. No image holds it, so every image can have it."""
_RIPGREP_OPTIONS = " ".join(
    [
        "--no-config --no-ignore --hidden --no-unicode --encoding=none --files-with-matches --null",
        *(f"--glob='!{name}'" for name in _SKIPPED_NAMES),
    ]
)
_READ_ALIKE = re.compile(
    r"""(?ax)( [\w ^$.|*+?)"'\#%,/:;<=>@!&~`-] | \((?!\?) | \(\?(:|i\)) | \\[bBdDsSwW.*+?()\[\]{}|^$\\]
    | \[\^?(\w-\w|[\w "'.,:=()]|\\[dsw])+-?\] )++"""
)
"""Matches the patterns that mean to ripgrep's own, faster engine what they mean in Perl."""

MAX_REPLY_CHARS = 16_000
_OUTCOME_CHARS = 3000
_REPORT_SECONDS = 60
_PROGRAMS = [f"trace_{name}.py" for name in ("values", "source", "recorder", "runner", "report")]
_COMMENT = re.compile(r"  # \(\d+\) .*")
_RUN = f"exec python {RUNNER_DIR}/trace_runner.py"


def run_command(workspace: Workspace, command: str, timeout: float | None = None) -> str:
    """Run a shell command and return its output, with a note if it failed or was stopped."""
    if timeout is None or not 0 < timeout <= workspace.command_timeout:
        timeout = workspace.command_timeout
    result = workspace.sandbox.run(checked_text("The command", command), timeout=timeout)
    output = result.output
    if result.stopped_by == "time":
        note = f"[Stopped at the time limit of {timeout:g} s.]"
    elif result.stopped_by:
        note = f"[Stopped at the limit on {result.stopped_by}.]"
    elif result.exit_code:
        note = f"[Exit code {result.exit_code}.]"
    else:
        return output
    return output + note if output[-1:] in ("", "\n") else f"{output}\n{note}"


def search_files(workspace: Workspace, pattern: str, path: str, *, literal: bool) -> str:
    """List matching lines as `path:line:text`. An invalid regular expression is taken literally."""
    pattern = checked_text("The search text", pattern).strip("\r\n")
    if not 0 < len(pattern) <= _MAX_PATTERN_CHARS or "\n" in pattern:
        raise ToolError(f"The search text must be one line of 1 to {_MAX_PATTERN_CHARS} characters.")
    grep = f"grep {'-F' if literal else '-P'} -e {shlex.quote(pattern)}"
    every_file = f'find -H "$path" -mindepth $depth {_SKIP} -type f -print0'
    engine = "-F" if literal else "--engine=auto" if _READ_ALIKE.fullmatch(pattern) else "--pcre2"
    # ripgrep only picks the files for grep, so the reply is the same with it and without.
    ripgrep = f'{_RIPGREP}/bin/rg {_RIPGREP_OPTIONS} {engine} -e {shlex.quote(pattern)} -- "$path"'
    # Sorting names rather than matches lets `head` end the search early.
    script = f"""{grep} /dev/null; [ $? = 2 ] && exit {_BAD_PATTERN}
        depth=0; [ -d "$path" ] && depth=1
        {{ [[ $depth = 1 && $path != / ]] && {{ {ripgrep} || [ $? = 1 ]; }} || {every_file}; }} 2>/dev/null |
            sort -zu 2>/dev/null | xargs -0r {grep} -nHIs -- 2>&1 |
            cut -b -{4 * _MAX_LINE_CHARS + 8} 2>/dev/null | head -n {MAX_MATCHES + 1}"""
    result = _run_on_path(workspace, path or ".", f"[ -e {_RIPGREP} ] || exit {_NO_RIPGREP}\n{script}")
    if result.exit_code == _NO_RIPGREP:
        with suppress(OSError):
            workspace.sandbox.apply(
                [Entry(f"{_RIPGREP}/{name}", EXECUTABLE, 0, data) for name, data in ripgrep_files().items()]
            )
        result = _run_on_path(workspace, path or ".", script)
    if result.exit_code == _BAD_PATTERN and not literal:
        note = "[That is not a valid regular expression, so it was taken as plain text.]"
        return f"{note}\n{search_files(workspace, pattern, path, literal=True)}"
    more = f"[Only the first {MAX_MATCHES} matches are shown. Narrow the search or the path.]"
    return _first_lines(result, MAX_MATCHES, more) or "No matches."


def list_folder(workspace: Workspace, path: str, *, depth: int) -> str:
    """List a folder's entries in order, with a slash after each folder."""
    result = _run_on_path(
        workspace,
        path,
        f"""find -H "$path" -mindepth 1 -maxdepth {depth} {_SKIP} \\
            -type d -printf '%P/\\n' -o -printf '%P\\n' | sort 2>/dev/null | head -n {MAX_LISTED + 1}""",
    )
    entries = _first_lines(result, MAX_LISTED, f"[Only the first {MAX_LISTED} entries are shown.]")
    return f"{path} is a folder with:\n{entries}" if entries else f"{path} is an empty folder."


def _run_on_path(workspace: Workspace, path: str, script: str) -> CommandResult:
    path = checked_path(path)
    # Paths in the repository are shown relative, and `./` keeps `find` from seeing an option.
    place = f"{path}/".removeprefix(f"{workspace.root}/").rstrip("/") if path.strip("/") else "/"
    place = posixpath.join(".", place.removeprefix("./"))
    result = workspace.sandbox.run(
        f'path={shlex.quote(place)}; [ -e "$path" ] || exit {_MISSING_PATH}; export LC_ALL=C\n{script}',
        timeout=workspace.command_timeout,
        max_output=1 << 18,
    )
    if result.stopped_by:
        raise ToolError(f"Stopped at the limit on {result.stopped_by}. Try a narrower path.")
    if result.exit_code == _MISSING_PATH:
        raise ToolError(f"{path}: No such file or directory")
    return result


def _first_lines(result: CommandResult, limit: int, more: str) -> str:
    text = decode_mixed(result.head + result.tail)
    lines = [line.removeprefix("./").removeprefix("./").rstrip("\r") for line in text.split("\n") if line]
    shown = [line if len(line) <= _MAX_LINE_CHARS else f"{line[:_MAX_LINE_CHARS]}..." for line in lines]
    return "\n".join([*shown[:limit], more] if len(lines) > limit else shown)


def bash(workspace: Workspace, command: str, timeout: float | None = None) -> str:
    """Run a command in a new shell at the repository root, with no terminal or input.

    Args:
        timeout: In seconds.
    """
    return run_command(workspace, command, timeout)


def persistent_bash(workspace: Workspace, command: str, timeout: float | None = None) -> str:
    """Run a shell command, with no terminal or input. The folder, variables and functions are kept.

    Args:
        timeout: In seconds.
    """
    state, command = map(
        shlex.quote, (workspace.memory.get("shell", ""), checked_text("The command", command))
    )
    script = f"{_SAVE_SHELL}\neval {state} 2>/dev/null\neval {command}"
    reply = run_command(workspace, script, timeout)
    with suppress(OSError):  # A shell that was killed or replaced has saved nothing.
        if len(saved := workspace.sandbox.read(_SHELL_STATE)) > _MAX_SHELL_BYTES:
            return f"{reply}\n[The variables are too large to keep.]"
        workspace.memory["shell"] = saved.replace(b"\0", b"").decode(errors="replace")
    return reply


persistent_bash.__name__ = "bash"  # A fenced shell block calls the tool of this name.


def read(
    workspace: Workspace,
    path: str,
    start: int | None = None,
    end: int | None = None,
    symbol: str | None = None,
) -> str:
    """Show a file with line numbers: all of it, lines start to end, or one symbol.

    Args:
        symbol: A function or class, as name or Class.method.
    """
    try:
        file = TextFile.load(workspace, path)
    except IsADirectoryError:
        return list_folder(workspace, path, depth=1)
    if symbol and symbol.strip():
        return files.show_symbol(file, symbol.strip())
    return files.show_lines(file, start, end, how_to_go_on="start={}")


def write(workspace: Workspace, path: str, content: str) -> str:
    """Create or overwrite a file."""
    path, data = checked_path(path), encoded(content, "utf-8")
    workspace.sandbox.write(path, data)
    return f"Wrote {len(data)} bytes to {path}."


def edit(workspace: Workspace, path: str, old: str, new: str, replace_all: bool = False) -> str:
    """Replace the text old with new in a file. It must match exactly, and once unless replace_all is true."""
    file = TextFile.load(workspace, path)
    edited = files.replace(file, old, new, everywhere=replace_all)
    workspace.sandbox.write(file.path, edited.data)
    return edited.reply


def search(workspace: Workspace, pattern: str, path: str | None = None) -> str:
    """Find the lines that match a regular expression, in a file, a folder or the whole repository."""
    return search_files(workspace, pattern, path or ".", literal=False)


def outline(workspace: Workspace, path: str) -> str:
    """List a file's classes and functions with their lines."""
    return files.show_outline(TextFile.load(workspace, path))


def run_tests(workspace: Workspace, target: str | None = None) -> str:
    """Run the repository's tests.

    Args:
        target: A test file, folder or test id.
    """
    return workspace.run_tests(checked_text("target", target or "").strip() or None)


def submit(workspace: Workspace) -> str:
    """Hand in the repository as it is now. This ends the task."""
    workspace.submitted = True
    return "Submitted."


TOOLS: tuple[ToolFunction, ...] = (bash, read, write, edit, search, outline, run_tests, submit)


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
    uploads = {name: in_sandbox_file(name) for name in _PROGRAMS}
    uploads |= {"trace.json": json.dumps(request).encode(), "traced.json": b""}
    workspace.sandbox.apply(
        [Entry(f"{RUNNER_DIR}/{name}", REGULAR, 0, data) for name, data in uploads.items()]
    )
    if test:
        outcome = workspace.run_tests(test, command=_RUN)
    else:
        outcome = run_command(workspace, _RUN).strip() or "[The script printed nothing.]"
    report = _COMMENT.sub(lambda comment: without_addresses(comment[0]), _report(workspace))
    parts = [cut_middle(without_addresses(outcome), _OUTCOME_CHARS), report]
    return cut_middle("\n\n".join(filter(None, parts)), MAX_REPLY_CHARS)


def _report(workspace: Workspace) -> str:
    """Render the trace in the sandbox, since only the task's interpreter is sure to parse its source."""
    max_chars = MAX_REPLY_CHARS - _OUTCOME_CHARS - 2
    command = f"exec python -ES {RUNNER_DIR}/trace_report.py {max_chars}"
    result = workspace.sandbox.run(command, timeout=_REPORT_SECONDS, max_output=4 * max_chars)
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
