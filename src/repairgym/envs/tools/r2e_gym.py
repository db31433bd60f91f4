"""Defines tools with R2E-Gym's names and arguments, for models that were trained on those."""

import posixpath
from typing import Literal, TypeVar

from repairgym.actions import ActionError, ToolCall
from repairgym.envs.tools import default, files
from repairgym.envs.tools.files import TextFile, checked_path
from repairgym.envs.tools.tool import ToolError, ToolFunction, Workspace
from repairgym.sandbox.protocol import Entry

_HISTORY = "file_editor.history"
_MAX_HISTORY_BYTES = 16 << 20
_IGNORED_EDITOR_OPTIONS = ("concise", "enable_linting", "python_only")

_Value = TypeVar("_Value")


def file_editor(
    workspace: Workspace,
    command: Literal["view", "create", "str_replace", "insert", "undo_edit"],
    path: str,
    file_text: str | None = None,
    view_range: list[int] | None = None,
    old_str: str | None = None,
    new_str: str | None = None,
    insert_line: int | None = None,
) -> str:
    """View a file or folder, create a file, edit one, or undo its last edit.

    Args:
        file_text: For create: the new file's content.
        view_range: For view: [first line, last line], where -1 is the end.
        old_str: For str_replace: text that occurs exactly once.
        new_str: For str_replace and insert: the new text.
        insert_line: For insert: the line that new_str goes after.
    """
    path = checked_path(path)
    if command == "view":
        return _view(workspace, path, view_range)
    if command == "create":
        return _create(workspace, path, _needed(command, "file_text", file_text))
    if command == "undo_edit":
        return _undo(workspace, path)
    file = TextFile.load(workspace, path)
    if command == "insert":
        line = _needed(command, "insert_line", insert_line)
        edited = files.insert(file, line, _needed(command, "new_str", new_str))
    else:
        edited = files.replace(file, _needed(command, "old_str", old_str), new_str or "")
    workspace.sandbox.write(path, edited.data)
    _remember(workspace, path, file.data)
    return edited.reply


def search(workspace: Workspace, search_term: str, path: str | None = None) -> str:
    """Find the lines that hold some plain text, in a file, a folder or the whole repository."""
    return default.search_files(workspace, search_term, path or ".", literal=True)


def execute_bash(workspace: Workspace, cmd: str) -> str:
    """Run a command in a new shell at the repository root, with no terminal or input."""
    return default.run_command(workspace, cmd)


def finish(workspace: Workspace, command: str | None = None, result: str | None = None) -> str:
    """Hand in the repository as it is now. This ends the task.

    Args:
        command: The word submit.
        result: A summary of the change.
    """
    return default.submit(workspace)


TOOLS: tuple[ToolFunction, ...] = (file_editor, search, execute_bash, finish)


def translate(call: ToolCall) -> ToolCall:
    """Accept fenced blocks, and the spellings and options of R2E-Gym's other releases."""
    arguments = call.arguments
    if call.name in ("bash", "execute_bash"):
        return ToolCall("execute_bash", {"cmd" if k == "command" else k: v for k, v in arguments.items()})
    if call.name in ("file_editor", "str_replace_editor"):
        kept = {name: value for name, value in arguments.items() if name not in _IGNORED_EDITOR_OPTIONS}
        if not call.is_closed and kept.get("command") == "str_replace" and "new_str" not in kept:
            raise ActionError("The call ends before new_str, so it would delete old_str.")
        return ToolCall("file_editor", kept)
    return ToolCall("finish", arguments) if call.name == "submit" else call


def _needed(command: str, name: str, value: _Value | None) -> _Value:
    if value is None:
        raise ToolError(f"{command} needs {name}. Nothing was changed.")
    return value


def _view(workspace: Workspace, path: str, view_range: list[int] | None) -> str:
    if view_range and len(view_range) != 2:
        raise ToolError("view_range takes two line numbers, such as [10, 40].")
    try:
        file = TextFile.load(workspace, path)
    except IsADirectoryError:
        return default.list_folder(workspace, path, depth=2)
    start, end = view_range or (1, -1)
    return files.show_lines(file, start, end, how_to_go_on="view_range=[{}, -1]")


def _create(workspace: Workspace, path: str, text: str) -> str:
    try:
        workspace.sandbox.read(path)
    except FileNotFoundError:
        reply = default.write(workspace, path, text)
        _remember(workspace, path, None)
        return reply
    raise ToolError(f"{path} exists already. Change it with str_replace or insert.")


def _remember(workspace: Workspace, path: str, data: bytes | None) -> None:
    """Record a file's bytes before an edit, or None if it is new. A full history drops its oldest."""
    history = workspace.memory.setdefault(_HISTORY, [])
    history.append((_absolute(workspace, path), data))
    while len(history) > 1 and sum(len(kept or b"") for _, kept in history) > _MAX_HISTORY_BYTES:
        del history[0]


def _undo(workspace: Workspace, path: str) -> str:
    history, absolute = workspace.memory.get(_HISTORY, []), _absolute(workspace, path)
    versions = [index for index, (edited, _) in enumerate(history) if edited == absolute]
    if not versions:
        raise ToolError(f"There is no edit of {path} to undo.")
    _, data = history[versions[-1]]
    if data is None:
        workspace.sandbox.apply([Entry(absolute, mode=0, mtime_ns=0, data=b"")])
    else:
        workspace.sandbox.write(path, data)
    del history[versions[-1]]
    return f"Undid the last edit of {path}."


def _absolute(workspace: Workspace, path: str) -> str:
    return posixpath.normpath(posixpath.join(workspace.root, path))
