"""Making a patch's entry points take effect. Installing again would need the network."""

import json
import posixpath
import shlex
from collections.abc import Mapping

from repairgym.languages.python.project import Project, lines, table
from repairgym.languages.python.pytest_runner import in_sandbox_file
from repairgym.languages.runner import Edited
from repairgym.patches.changes import Blob, Tree

_PACKAGING = ("pyproject.toml", "setup.cfg", "setup.py")
_PLUGINS_OF_THE_RUNNER = "pytest11"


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
    for group, members in (pair for place in places for pair in place.items()):
        listed = [*lines(members), *(f"{x}={y}" for x, y in table(members).items() if isinstance(y, str))]
        for name, _, target in (x.partition("=") for x in listed if group != _PLUGINS_OF_THE_RUNNER):
            found.setdefault(group, {})[name.strip()] = target.strip()
    return found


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
