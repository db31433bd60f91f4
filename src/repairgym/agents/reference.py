"""Implements the `reference` policy, which makes a task's known fix with the episode's tools."""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from repairgym.actions import ActionError, ToolCall, format_call, parse_action
from repairgym.agents.harbor_solution import next_commands
from repairgym.agents.policy import Episode, Policy
from repairgym.envs.toolset import MAX_CALLS
from repairgym.errors import InputError
from repairgym.harness.prepare import prepare, prepare_similarity_only
from repairgym.patches.changes import REGULAR, SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import unique_replacements, write_edits
from repairgym.task import Task

# Linux limits one argument to 128 KiB, and a character may take 4 bytes, or 5 once quoted.
_COMMAND_CHARS = 24_000
_PATCH_FILE = "/tmp/fix.patch"


class ReferencePolicy(Policy):
    """Shows that tasks can be resolved. No other kind of policy is given the tasks."""

    name = "reference"
    is_reference = True

    def __init__(self, tasks: Sequence[Task], backend: Any) -> None:
        self._tasks = {task.instance_id: task for task in tasks}
        self._backend = backend

    def act(self, episode: Episode) -> str:
        task = self._tasks[episode.instance_id]
        if task.harbor:
            return _solving(task, episode)
        if episode.turn == 0:
            changes = (
                prepare_similarity_only(task) if task.similarity_only else prepare(task, self._backend)
            ).reference
            tools = {schema["function"]["name"] for schema in episode.tools}
            episode.state["actions"] = replay_actions(changes, tools)
        return str(episode.state["actions"][episode.turn])


def _solving(task: Task, episode: Episode) -> str:
    """Take the next step of running a Harbor task's solution."""
    tools = {schema["function"]["name"] for schema in episode.tools}
    if not shell_call("", tools):
        raise InputError("The reference policy cannot run a solution with these tools. Add `bash` to them.")
    calls = filter(None, (shell_call(command, tools) for command in next_commands(task, episode)))
    return "\n".join(spell(call, tools) for call in calls) or replay_actions([], tools)[-1]


def replay_actions(changes: Sequence[FileChange], tools: Collection[str]) -> list[str]:
    """Write actions that make `changes` and submit them: one a file, or one in all without tools."""
    if not tools:
        return [write_edits(changes)]
    actions = [action for change in in_order(changes) for action in editing_actions(change, tools)]
    return [*actions, spell(ToolCall("finish" if "finish" in tools else "submit", {}), tools)]


def in_order(changes: Sequence[FileChange]) -> list[FileChange]:
    """Put deletions first, since a file may give way to a folder of the same name."""
    return sorted(changes, key=lambda change: change.new is not None)


def editing_actions(change: FileChange, tools: Collection[str]) -> list[str]:
    calls = [spell(call, tools) for call in _editor_calls(change, tools) or _shell_calls(change, tools)]
    return ["\n".join(calls[at : at + MAX_CALLS]) for at in range(0, len(calls), MAX_CALLS)]


def shell_call(command: str, tools: Collection[str]) -> ToolCall | None:
    """Return the call that runs a command, or None if there is no shell among the tools."""
    shells = {"bash": "command", "execute_bash": "cmd"}
    return next((ToolCall(name, {key: command}) for name, key in shells.items() if name in tools), None)


def creating_call(path: str, text: str, tools: Collection[str]) -> ToolCall | None:
    """Return the editor's call that creates a file, or None if there is no editor among the tools."""
    if "write" in tools:
        return ToolCall("write", {"path": path, "content": text})
    if "file_editor" in tools:
        return ToolCall("file_editor", {"command": "create", "path": path, "file_text": text})
    return None


def _editor_calls(change: FileChange, tools: Collection[str]) -> list[ToolCall]:
    """Return editor calls that make the change, or none if they cannot make it byte for byte."""
    path, old, new = change.path, plain_text(change.old), plain_text(change.new)
    mode = change.old.mode if change.old else REGULAR
    if new is None or change.new is None or change.new.mode != mode or not path.isprintable():
        return []
    if change.old is None and (call := creating_call(path, new, tools)):
        return [call]
    if old and "edit" in tools:
        return [
            ToolCall("edit", {"path": path, "old": a, "new": b}) for a, b in unique_replacements(old, new)
        ]
    if old and "file_editor" in tools:
        return [
            ToolCall("file_editor", {"command": "str_replace", "path": path, "old_str": a, "new_str": b})
            for a, b in unique_replacements(old, new)
        ]
    return []


def plain_text(blob: Blob | None) -> str | None:
    if blob is None or blob.mode == SYMLINK or b"\r" in blob.data or b"\0" in blob.data:
        return None
    try:
        text = blob.data.decode()
    except UnicodeDecodeError:
        return None
    return None if text.startswith("\ufeff") else text


def _shell_calls(change: FileChange, tools: Collection[str]) -> list[ToolCall]:
    patch = write_diff([change])
    if all(plain_text(blob) is not None for blob in (change.old, change.new) if blob):
        # No model could work these hashes out, and git needs them only for a binary patch.
        patch = re.sub(r"^index .*\n", "", patch, count=1, flags=re.MULTILINE)
    if calls := [call for command in _apply_commands(patch) if (call := shell_call(command, tools))]:
        return calls
    raise InputError(
        f"The reference policy cannot change {change.path} with these tools. Add `bash` to them."
    )


def _apply_commands(patch: str) -> Iterator[str]:
    apply = "git apply --whitespace=nowarn"
    if len(patch) <= _COMMAND_CHARS:
        # No line of a patch can equal the marker: each starts with a sign, a keyword or a length.
        yield f"{apply} <<'_PATCH_'\n{patch}_PATCH_"
        return
    for at in range(0, len(patch), _COMMAND_CHARS):
        yield f"printf %s {shlex.quote(patch[at : at + _COMMAND_CHARS])} {'>>' if at else '>'} {_PATCH_FILE}"
    yield f"{apply} {_PATCH_FILE}"


def spell(call: ToolCall, tools: Collection[str]) -> str:
    """Write a call in the syntax that the toolset teaches, or in JSON where that would alter the call."""
    if "file_editor" in tools:
        texts = {key: x if isinstance(x, str) else json.dumps(x) for key, x in call.arguments.items()}
        call = ToolCall(call.name, texts)
        values = {key: f"\n{value}\n" if "\n" in value else value for key, value in texts.items()}
        parameters = "".join(f"<parameter={key}>{value}</parameter>\n" for key, value in values.items())
        text = f"<function={call.name}>\n{parameters}</function>"
    elif set(tools) == {"bash", "submit"}:
        text = f"```bash\n{call.arguments.get('command', 'submit')}\n```"
    else:
        return format_call(call.name, call.arguments)
    try:
        is_exact = parse_action(text) == [call]
    except ActionError:
        is_exact = False
    return text if is_exact else format_call(call.name, call.arguments)
