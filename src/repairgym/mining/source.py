"""Reads the inputs of `mine` and `synth`: a SOURCE and a recipe file."""

import itertools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from repairgym.errors import BuildError, InputError
from repairgym.files import read_toml, write_atomically
from repairgym.images import git
from repairgym.images.build import read_snapshot
from repairgym.languages.registry import PYTHON, language_of
from repairgym.runs.journal import beside
from repairgym.sandbox.protocol import Backend
from repairgym.task import Recipe, Task
from repairgym.versions import FORMAT_VERSION, refuse_newer

_RELEASES = re.compile(r"pypi:([A-Za-z0-9][\w.-]*)(?:==([\w!+-]+(?:\.[\w!+-]+)*)(?:\.\.([\w.!+-]+))?)?")
_LOGIN = re.compile(r"(?!ssh://[^/:@]*@)[\w+]+://[^/]*@|.*\?", re.IGNORECASE)
_FORMS = "a git repository's path or URL, GitHub's OWNER/NAME, or pypi:NAME==VERSION"

RecipeSource = Recipe | str | os.PathLike[str] | None
_HEADING = """\
# How to build {name}. A field that is commented out is inferred for each snapshot; it shows what was tried.
# Take the # off those that you change, and pass this file with --recipe.
repairgym_format = {version}
"""
_LOG_HEADING = "The latest build by repairgym failed.\n\n"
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


@dataclass(frozen=True)
class Repository:
    location: str
    """An absolute path or a URL."""
    repo: str
    """`owner/name` where that is known, or else the folder's name."""
    head: str

    def snapshot_task(self, recipe: Recipe | None = None, commit: str | None = None) -> Task:
        """Make a task with no bug yet for the files of `commit`, by default the latest."""
        commit = commit or self.head
        return Task(
            instance_id=f"{self.repo.replace('/', '__')}-{commit[:12]}",
            repo=self.repo,
            base_commit=commit,
            problem_statement="",
            source=self.location,
            recipe=recipe,
        )


@dataclass(frozen=True)
class Releases:
    repo: str
    """The package's name."""
    versions: tuple[str, ...]
    """The versions that have a source release, oldest first."""
    sources: tuple[str, ...]
    """Each version as a task's `source`, with its hash."""

    def snapshot_task(self, recipe: Recipe | None = None, index: int = -1) -> Task:
        """Make a task with no bug yet for the files of one release, by default the latest."""
        return Task(
            instance_id=f"{self.repo}-{self.versions[index]}",
            repo=self.repo,
            problem_statement="",
            source=self.sources[index],
            recipe=recipe,
        )


def read_source(source: str | os.PathLike[str]) -> Repository | Releases:
    """Read a path, a git URL, GitHub's `owner/name`, or releases. `pypi:NAME` stands for every release."""
    text = os.fspath(source)
    try:
        return _releases(text) if text.startswith("pypi:") else _repository(text)
    except BuildError as error:
        raise InputError(str(error)) from error


def _releases(text: str) -> Releases:
    from packaging.utils import canonicalize_name

    from repairgym.images import pypi

    if not (found := _RELEASES.fullmatch(text)):
        raise InputError(f"{text!r} is malformed. Write pypi:NAME==VERSION or pypi:NAME==OLD..NEW.")
    name = canonicalize_name(found[1])
    sources = pypi.releases(name, found[2], found[3] or found[2])
    return Releases(name, tuple(sources), tuple(sources.values()))


def _repository(text: str) -> Repository:
    path = os.path.expanduser(text)
    if os.path.exists(path):
        location = os.path.realpath(path)
        if not any(os.path.exists(os.path.join(location, name)) for name in (".git", "HEAD")):
            raise InputError(f"{text} is not the top folder of a git repository. Give {_FORMS}.")
    elif re.match(r"[^/\0-][^/\0]*:[^\0]*$", text):
        location = text
        if _LOGIN.match(text):
            raise InputError(
                "The URL holds a login or a query, which every row would repeat. "
                "Leave it out and use git's credential helper, or give the path of a clone."
            )
    elif re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*/[\w.-]+", text) and not os.path.isdir(os.path.dirname(text)):
        location = f"https://github.com/{text.removesuffix('.git')}.git"
    else:
        raise InputError(f"{text!r}: no such folder. Give {_FORMS}.")
    with git.opened(location) as run:
        head = run.rev_parse("--verify", "--quiet", "HEAD^{commit}", with_exceptions=False)
        origin = run.config("--get", "remote.origin.url", with_exceptions=False)
    if not head:
        raise InputError(f"{text} has no commits on its current branch. Give a repository that has some.")
    return Repository(location, _hosted_name(origin or location) or _folder_name(location), head)


def _hosted_name(url: str) -> str | None:
    found = re.fullmatch(r"(?!file:)[^/]+:(?://[^/]+/)?(?:.*/)?([\w.-]+/[\w.-]+?)(?:\.git)?/*", url, re.ASCII)
    return found[1] if found else None


def _folder_name(location: str) -> str:
    name = re.split("[/:]", location.rstrip("/").removesuffix(".git").rstrip("/"))[-1]
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.") or "repository"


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
        problem = first["msg"].replace("a valid tuple", "a list of strings")
        field = f"`{first['loc'][0]}`: " if first["loc"] else ""
        raise InputError(
            f"{name}: {field}{problem}. A recipe's fields are {', '.join(Recipe.model_fields)}."
        ) from None


def unbuildable(task: Task, problem: str, out: Path, backend: str | Backend) -> BuildError:
    """Make the error for a task that fails to build or run any test, and write the files that it names."""
    snapshot, given = read_snapshot(task, backend), task.recipe or Recipe()
    tried = language_of(given, snapshot.files).infer_recipe(given, snapshot.files, snapshot.date)
    text, recipe = f"{_LOG_HEADING}{problem}\n".encode(errors="replace"), beside(out, "recipe.toml")
    logs = (beside(out, f"build.{number}.log" if number else "build.log") for number in itertools.count())
    write_atomically(log := next(filter(_is_free_for_log, logs)), text)
    if not os.path.lexists(recipe):  # It may hold the user's edits.
        write_atomically(recipe, _as_toml(task.repo, tried, given))
    return BuildError(
        f"{task.repo} could not be made to run its tests. {problem}\n\n"
        f"That log is in {log}. Edit {recipe}, and run the same command with --recipe {recipe}."
    )


def _is_free_for_log(path: Path) -> bool:
    if not path.is_file() or path.is_symlink():
        return not os.path.lexists(path)
    with path.open("rb") as file:
        return file.read(len(_LOG_HEADING)) == _LOG_HEADING.encode()


def _as_toml(name: str, tried: Recipe, given: Recipe) -> str:
    parts = [_HEADING.format(version=FORMAT_VERSION, name=name)]
    in_python = tried.language in (None, PYTHON.name)
    for field, meaning in (_MEANINGS if in_python else _MEANINGS_BEYOND_PYTHON).items():
        value = getattr(tried, field) or ("" if field in ("test_command", "test_report") else ())
        text = str(value) if field == "date" else json.dumps(value, ensure_ascii=False)
        parts.append(f"# {meaning}\n{'# ' * (getattr(given, field) is None)}{field} = {text}\n")
    return "\n".join(parts)
