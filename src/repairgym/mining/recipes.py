"""Recipe files: reading one, and writing one to edit when a project cannot be built."""

import json
import os
from pathlib import Path

from pydantic import ValidationError

from repairgym.errors import BuildError, InputError
from repairgym.files import read_toml, write_atomically
from repairgym.images.build import read_snapshot
from repairgym.languages.registry import PYTHON, language_of
from repairgym.sandbox.protocol import Backend
from repairgym.store.journal import beside
from repairgym.task import Recipe, Task
from repairgym.versions import FORMAT_VERSION, refuse_newer

RecipeSource = Recipe | str | os.PathLike[str] | None
_HEADING = """\
# How to build {name}. A field that is commented out is inferred for each snapshot; it shows what was tried.
# Take the # off those that you change, and pass this file with --recipe.
repairgym_format = {version}
"""
_MEANINGS = {
    "toolchain": "conda-forge packages: the interpreter, compilers and system libraries.",
    "date": "Dependencies published after this day are not used.",
    "dependencies": "Requirements to lock and install, with pytest. A dot is the project's own.",
    "install": "Shell commands that install the project, with uv and the network.",
    "rebuild": "Shell commands that run offline before any tests.",
    "test_args": "Extra arguments for pytest.",
    "services": "Shell commands that start servers for the tests, or `export NAME=VALUE`.",
}
_MEANINGS_BEYOND_PYTHON = {
    "language": "The project's language.",
    "toolchain": "conda-forge packages, or `debian:NAME`: compilers, build tools and system libraries.",
    "date": _MEANINGS["date"],
    "install": "Shell commands that set the project up, with the network.",
    "rebuild": _MEANINGS["rebuild"],
    "test_args": "Extra arguments for the test runner.",
    "test_command": "A shell command in place of the language's runner. It needs `test_report`.",
    "test_report": "The JUnit or TAP file that this command writes.",
    "services": _MEANINGS["services"],
}


def read_recipe(recipe: RecipeSource) -> Recipe | None:
    if recipe is None or isinstance(recipe, Recipe):
        return recipe
    name, fields = os.fspath(recipe), read_toml(recipe)
    refuse_newer(fields, name)
    fields.pop("repairgym_format", None)
    try:
        return Recipe.model_validate(fields) if fields else None
    except ValidationError as error:
        first = error.errors()[0]
        said = first["msg"].replace("a valid tuple", "a list of strings")
        field = f"`{first['loc'][0]}`: " if first["loc"] else ""
        raise InputError(
            f"{name}: {field}{said}. A recipe's fields are {', '.join(Recipe.model_fields)}."
        ) from None


def unbuildable(task: Task, said: str, out: Path, backend: str | Backend) -> BuildError:
    """The error to raise when `task` fails to build, or to run any test. Writes the files that it names."""
    snapshot, given = read_snapshot(task, backend), task.recipe or Recipe()
    tried = language_of(given, snapshot.files).infer_recipe(given, snapshot.files, snapshot.date)
    log, recipe = beside(out, "build.log"), beside(out, "recipe.toml")
    write_atomically(log, f"{said}\n".encode(errors="replace"))
    if not recipe.exists():  # It may hold the user's edits.
        write_atomically(recipe, _as_toml(task.repo, tried, given))
    return BuildError(
        f"{task.repo} could not be made to run its tests. {said}\n\n"
        f"That log is in {log}. Edit {recipe}, and run the same command with --recipe {recipe}."
    )


def _as_toml(name: str, tried: Recipe, given: Recipe) -> str:
    parts = [_HEADING.format(version=FORMAT_VERSION, name=name)]
    in_python = tried.language in (None, PYTHON.name)
    for field, meaning in (_MEANINGS if in_python else _MEANINGS_BEYOND_PYTHON).items():
        value = getattr(tried, field) or ("" if field in ("test_command", "test_report") else ())
        text = str(value) if field == "date" else json.dumps(value, ensure_ascii=False)
        parts.append(f"# {meaning}\n{'# ' * (getattr(given, field) is None)}{field} = {text}\n")
    return "\n".join(parts)
