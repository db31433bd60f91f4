"""Making a patch's entry points take effect. Installing again would need the network."""

import json
import posixpath
import re
import shlex
from collections.abc import Mapping
from itertools import islice

from repairgym.languages.python.project import Project, lines, table
from repairgym.languages.python.pytest_runner import in_sandbox_file
from repairgym.languages.runner import Edited
from repairgym.patches.changes import Blob, Tree

_PACKAGING = ("pyproject.toml", "setup.cfg", "setup.py")
_PLUGINS_OF_THE_RUNNER = "pytest11"
_ENTRY = re.compile(r"([\w.][\w.+-]*) *= *([\w.]+(?: *: *[\w.]+)?(?: *\[[\w, -]*\])?)")
_MOST = 500


def entry_points(project: Project) -> dict[str, dict[str, str]]:
    """Read those that the project's files spell out, by group and name."""
    declared, poetry = table(project.pyproject, "project"), table(project.pyproject, "tool", "poetry")
    places = [
        table(project.setup_py, "entry_points"),
        table(project.setup_cfg, "options.entry_points"),
        table(poetry, "plugins") | {"console_scripts": poetry.get("scripts")},
        table(declared, "entry-points"),
        {"console_scripts": declared.get("scripts"), "gui_scripts": declared.get("gui-scripts")},
    ]
    found: dict[str, dict[str, str]] = {}
    for group, members in islice((pair for place in places for pair in place.items()), _MOST):
        if group == _PLUGINS_OF_THE_RUNNER or not re.fullmatch(r"\w[\w.-]*", group):
            continue
        for entry in filter(None, map(_ENTRY.fullmatch, _entries(members))):
            found.setdefault(group, {})[entry[1]] = entry[2]
    return found


def _entries(members: object) -> list[str]:
    """List a group's `name = target` lines, within bounds: a patch's setup.py can repeat one long text."""
    if isinstance(members, str):
        members = members[: _MOST * 100].splitlines()
    if isinstance(members, dict):
        members = [
            f"{x[:_MOST]}={y[:_MOST]}" for x, y in islice(table(members).items(), _MOST) if isinstance(y, str)
        ]
    return lines(
        [x[:_MOST] for x in members[:_MOST] if isinstance(x, str)] if isinstance(members, list) else []
    )


def update_script(before: Tree, edits: Mapping[str, Blob | None]) -> str:
    """Give the script that makes the same changes to the installed metadata as `edits` do to the files."""
    folders = {posixpath.dirname(x) for x in edits if posixpath.basename(x) in _PACKAGING and x in before}
    commands = []
    for folder in sorted(folders):
        project = Project(before, folder)
        old, new = entry_points(project), entry_points(Project(Edited(before, edits), folder))
        if project.name and old != new:
            program = in_sandbox_file("set_entry_points.py").decode()
            commands.append(shlex.join(["python", "-I", "-c", program, json.dumps([project.name, old, new])]))
    return "\n".join(commands)
