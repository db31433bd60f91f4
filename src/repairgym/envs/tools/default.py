"""The default tools. Their docstrings are part of the prompt."""

from repairgym.envs.tools import editing, shell, viewing
from repairgym.envs.tools.text import TextFile, checked_path, checked_text, encoded
from repairgym.envs.tools.tool import ToolFunction
from repairgym.envs.workspace import Workspace


def bash(workspace: Workspace, command: str, timeout: float | None = None) -> str:
    """Run a command in a new shell at the repository root, with no terminal or input.

    Args:
        timeout: In seconds.
    """
    return shell.run_command(workspace, command, timeout)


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
        return shell.list_folder(workspace, path, depth=1)
    if symbol and symbol.strip():
        return viewing.show_symbol(file, symbol.strip())
    return viewing.show_lines(file, start, end, how_to_go_on="start={}")


def write(workspace: Workspace, path: str, content: str) -> str:
    """Create or overwrite a file."""
    path, data = checked_path(path), encoded(content, "utf-8")
    workspace.sandbox.write(path, data)
    return f"Wrote {len(data)} bytes to {path}."


def edit(workspace: Workspace, path: str, old: str, new: str, replace_all: bool = False) -> str:
    """Replace the text old with new in a file. It must match exactly, and once unless replace_all is true."""
    file = TextFile.load(workspace, path)
    edited = editing.replace(file, old, new, everywhere=replace_all)
    workspace.sandbox.write(file.path, edited.data)
    return edited.reply


def search(workspace: Workspace, pattern: str, path: str | None = None) -> str:
    """Find the lines that match a regular expression, in a file, a folder or the whole repository."""
    return shell.search_files(workspace, pattern, path or ".", literal=False)


def outline(workspace: Workspace, path: str) -> str:
    """List a file's classes and functions with their lines."""
    return viewing.show_outline(TextFile.load(workspace, path))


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
