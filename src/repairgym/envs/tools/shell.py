"""Run the agent's commands, and the searches and listings that need a shell."""

import posixpath
import shlex

from repairgym.envs.tools.text import checked_path, checked_text
from repairgym.envs.workspace import ToolError, Workspace
from repairgym.sandbox.guest.wire import PRIVATE_DIR
from repairgym.sandbox.protocol import REPO_ROOT, CommandResult

MAX_MATCHES = 100
MAX_LISTED = 200
_MAX_LINE_CHARS = 240
_MAX_PATTERN_CHARS = 2000
_SKIPPED_NAMES = (".git", ".hg", "__pycache__", ".*_cache", ".hypothesis", ".tox", ".nox", "node_modules")
_SKIPPED_PATHS = ("/proc", "/sys", "/dev", PRIVATE_DIR)
_SKIP = "\\( {} \\) -prune -o".format(
    " -o ".join([f"-name '{name}'" for name in _SKIPPED_NAMES] + [f"-path {path}" for path in _SKIPPED_PATHS])
)
_MISSING_PATH = 66
_BAD_PATTERN = 65
# Bytes that are not UTF-8 are shown as Latin-1, as `read` shows them.
_STRAY_BYTES = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def run_command(workspace: Workspace, command: str, timeout: float | None = None) -> str:
    """The output as it is, then a note if the command failed or was stopped."""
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
    """Matching lines as `path:line:text`, in order. A broken regular expression is taken literally."""
    pattern = checked_text("The search text", pattern).strip("\r\n")
    if not 0 < len(pattern) <= _MAX_PATTERN_CHARS or "\n" in pattern:
        raise ToolError(f"The search text must be one line of 1 to {_MAX_PATTERN_CHARS} characters.")
    grep = f"grep {'-F' if literal else '-P'} -e {shlex.quote(pattern)}"
    # Sorting names rather than matches lets `head` end the search early.
    result = _run_on_path(
        workspace,
        path or ".",
        f"""{grep} /dev/null; [ $? = 2 ] && exit {_BAD_PATTERN}
        depth=0; [ -d "$path" ] && depth=1
        find -H "$path" -mindepth $depth {_SKIP} -type f -print0 2>/dev/null | sort -z 2>/dev/null |
            xargs -0r {grep} -nHIs -- 2>&1 | cut -b -{4 * _MAX_LINE_CHARS + 8} 2>/dev/null |
            head -n {MAX_MATCHES + 1}""",
    )
    if result.exit_code == _BAD_PATTERN and not literal:
        note = "[That is not a valid regular expression, so it was taken as plain text.]"
        return f"{note}\n{search_files(workspace, pattern, path, literal=True)}"
    more = f"[Only the first {MAX_MATCHES} matches are shown. Narrow the search or the path.]"
    return _first_lines(result, MAX_MATCHES, more) or "No matches."


def list_folder(workspace: Workspace, path: str, *, depth: int) -> str:
    """A folder's entries in order, with a slash after each folder."""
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
    place = f"{path}/".removeprefix(f"{REPO_ROOT}/").rstrip("/") if path.strip("/") else "/"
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
    text = (result.head + result.tail).decode(errors="surrogateescape").translate(_STRAY_BYTES)
    lines = [line.removeprefix("./").removeprefix("./").rstrip("\r") for line in text.split("\n") if line]
    shown = [line if len(line) <= _MAX_LINE_CHARS else f"{line[:_MAX_LINE_CHARS]}..." for line in lines]
    return "\n".join([*shown[:limit], more] if len(lines) > limit else shown)
