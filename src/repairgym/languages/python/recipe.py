"""Infers how to build a Python project from its own files and its date. Nothing here runs its code."""

import datetime
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from repairgym.languages.python import commands, extensions, requirements
from repairgym.languages.python.imports import (
    Imports,
    own_modules,
    packages_below,
    projects_of,
    source_folder,
)
from repairgym.languages.python.project import Project, Tox, is_auxiliary, lines, table
from repairgym.languages.python.requirements import conda_interpreter, poetry_specifier, requirement_name
from repairgym.patches.changes import Tree
from repairgym.task import Recipe

RELEASED = {
    "3.6": datetime.date(2016, 12, 23),
    "3.7": datetime.date(2018, 6, 27),
    "3.8": datetime.date(2019, 10, 14),
    "3.9": datetime.date(2020, 10, 5),
    "3.10": datetime.date(2021, 10, 4),
    "3.11": datetime.date(2022, 10, 24),
    "3.12": datetime.date(2023, 10, 2),
    "3.13": datetime.date(2024, 10, 7),
}
_TIME_FOR_WHEELS = datetime.timedelta(days=90)
_TIME_TO_ADOPT = datetime.timedelta(days=183)
_LIFETIME = datetime.timedelta(days=5 * 365)
_REQUIRES_PYTHON = re.compile(
    r"""(?:^Requires-Python:|requires-python\s*=|python_requires["']?\s*[=:])\s*["']?([<>=!~][^"'\n#]*)""",
    re.MULTILINE,
)
_METADATA = ("PKG-INFO", "pyproject.toml", "setup.cfg", "setup.py")

_READS_TAGS = re.compile(
    r"setuptools[-_]scm|use_scm_version|hatch[-_]vcs|flit[-_]scm|\bpbr\b|versioneer|versioningit|dunamai"
    r"|dynamic[-_]versioning|git[-_]versioning|vcversioner|source\s*=\s*.scm.|use_scm\b|git\W+describe"
)
_PACKAGING = ("pyproject.toml", "setup.cfg", "setup.py")
_NEWS = r"change(s|log)|history|news|releases?([-_]?notes)?|whats[-_]?new"
_CHANGELOG = re.compile(rf"(docs?/(\w+/)?)?({_NEWS})(\.\w+)?", re.IGNORECASE)
_RELEASE_NOTES = re.compile(rf"(?i)docs?/.*({_NEWS})[-_/]v?(?P<version>\d{{1,3}}(\.\d{{1,3}}){{1,2}})\.\w+")
_HEADING = re.compile(r"^[#\[ ]*(?:[A-Za-z][\w-]* )?v?(\d{1,9}(?:\.\d{1,9}){1,3})\b", re.MULTILINE)

_PYTEST_FILES = ("test_*.py", "*_test.py")
_TEST_CASE = re.compile(rb"^class \w+\([^)]*Test\w*[^)]*\):", re.MULTILINE)

Install = Literal["editable", "develop", "path"]
"""By the build backend; by `setup.py develop`; or a plain install's metadata with the sources on the path."""


def choose_interpreter(project: Project, date: datetime.date) -> str:
    """Choose the Python that the project's own developers would have tested on.

    That is the newest that the project names, or else that was in common use, or else the oldest allowed.
    """
    allowed = allowed_interpreters(project)
    if (pinned := conda_interpreter(project)) in allowed:
        return pinned
    # A list that stops at a version long out of support has only been forgotten.
    current = [x for x in allowed if RELEASED[x] + _TIME_FOR_WHEELS <= date < RELEASED[x] + _LIFETIME]
    named = Tox(project).interpreters()
    named.update(re.findall(r"Programming Language :: Python :: ([23]\.\d+)", project.text(*_METADATA)))
    if tested := [version for version in current if version in named]:
        return tested[-1]
    if named and current:
        return current[0]
    adopted = [version for version in allowed if RELEASED[version] + _TIME_TO_ADOPT <= date]
    return adopted[-1] if adopted else allowed[0]


def shared_lock_date(date: datetime.date, python: str) -> datetime.date:
    """Give the day as of which all commits of a quarter lock their dependencies. It is never after `date`.

    It follows from the commit alone, so an image is the same whichever tasks were built before it.
    """
    quarter = date.replace(month=date.month - (date.month - 1) % 3, day=1)
    return min(date, max(quarter, RELEASED.get(python, date) + _TIME_FOR_WHEELS))


def allowed_interpreters(project: Project) -> list[str]:
    found = _REQUIRES_PYTHON.search(project.text(*_METADATA))
    poetry = lines(table(project.pyproject, "tool", "poetry", "dependencies").get("python"))
    choices = [found[1]] if found else [poetry_specifier(x) for line in poetry for x in line.split("||")]
    try:
        specifiers = [SpecifierSet(choice) for choice in choices]
    except InvalidSpecifier:
        specifiers = []
    allowed = [v for v in RELEASED if any(f"{v}.99" in x or f"{v}.0" in x for x in specifiers)]
    return allowed or list(RELEASED)


def reads_tags(project: Project) -> bool:
    """Tell whether the project takes its version from git tags, which a snapshot does not have."""
    return bool(_READS_TAGS.search(project.text(*_PACKAGING)))


def version_after(tag: str, distance: int) -> str | None:
    """Number a commit after a tag as setuptools-scm does, but without naming the commit."""
    found = re.search(r"\d+(\.\d+)+([-._]?(a|b|c|rc|alpha|beta|dev|post)[-._]?\d*)*", tag)
    try:
        version = Version(found[0] if found else tag)
    except InvalidVersion:
        return None
    if not distance:
        return version.public
    if version.is_devrelease:
        return f"{version.public.partition('.dev')[0]}.dev{distance}"
    return re.sub(r"\d+$", lambda last: str(int(last[0]) + 1), version.public) + f".dev{distance}"


def version_without_tags(project: Project) -> str:
    """Give the changelog's latest version. A made-up low one would fail the project's own checks."""
    logs = [project.text(path) for path in project.files if _CHANGELOG.fullmatch(path)]
    found = [heading[1] for log in logs if (heading := _HEADING.search(log))]
    found += [notes["version"] for path in project.files if (notes := _RELEASE_NOTES.fullmatch(path))]
    return max(found, key=Version, default="0.0.0")


def tag_for(project: Project, version: str) -> str:
    """Name the tag of a version, with the prefix that versioneer has been told to expect."""
    found = re.search(r"""tag_prefix[ \t]*=[ \t]*["']?((?:\w[\w-]*)?)""", project.text(*_PACKAGING))
    return f"{found[1] if found else 'v'}{version}"


@dataclass(frozen=True)
class Mends:
    """What failed builds have shown that the project's files did not say."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """The names of optional requirements that install, but then do not work."""
    toolchain: tuple[str, ...] = ()
    python: str = ""
    compiled: bool = False
    install: Install | None = None
    asks_backend: bool = True
    """Whether locking may ask the build backend for the project's requirements."""


@dataclass(frozen=True)
class Inferred:
    recipe: Recipe
    """The recipe, which is complete but not locked."""
    python: str
    optional: tuple[str, ...]
    """The dependencies that are only guesses: the build goes on without any that cannot be had."""
    against_skips: tuple[str, ...]
    """Those of `optional` that the project does not list for its tests, but that some tests use."""
    guessed: tuple[str, ...]
    """Those of `optional` that the project names nowhere."""

    @property
    def required(self) -> list[str]:
        return [x for x in self.recipe.dependencies or () if x not in self.optional]


class Repository:
    """A snapshot's Python packages, from which recipes are inferred."""

    def __init__(self, files: Tree, needed: Collection[str] = ()) -> None:
        self.projects = projects_of(files, needed)
        self.root = self.projects[0]
        self.packages = [project for project in self.projects if project.installable]
        self.main = next(iter(self.packages), self.root)
        self.imports = Imports(self.projects)

    @cached_property
    def modules(self) -> dict[str, str]:
        """The top-level modules that must be imported from the repository, with their paths."""
        return {name: path for project in self.packages for name, path in own_modules(project).items()}

    @cached_property
    def own_names(self) -> set[str]:
        """The names that no index may supply. A package whose name is computed goes by its modules'."""
        unnamed = (name for project in self.packages if not project.name for name in own_modules(project))
        return {project.name for project in self.projects if project.name} | set(
            map(requirement_name, unnamed)
        )

    def locked_from_index(self, pins: Iterable[str]) -> set[str]:
        """Name the packages in subfolders that `pins` would take from the index instead."""
        below = {x.name for x in packages_below(self.root) if not is_auxiliary(f"{x.folder}/")}
        return (below - self.own_names).intersection(map(requirement_name, pins))

    @cached_property
    def preferred_versions(self) -> tuple[str, ...]:
        return tuple(pin for project in self.projects for pin in requirements.preferred_versions(project))

    def infer(self, given: Recipe, date: datetime.date, mends: Mends | None = None) -> Inferred:
        """Fill in every field that `given` leaves out."""
        mends, date = mends or Mends(), given.date or date
        named = re.search(r"(?<!\S)python(?![\w.-])[ =]*(3\.\d+)?", " ".join(given.toolchain or ()))
        python = (named and named[1]) or mends.python or choose_interpreter(self.main, date)
        plans = [_Plan(project, python, date, mends) for project in self.projects]
        required = [line for plan in plans for line in plan.required]
        optional = [line for plan in plans for line in plan.optional]
        if all(plan.may_ask_backend for plan in plans) and any(
            x.startswith(".") for x in required + optional
        ):
            # A package that is asked may need its siblings, which the index must not supply.
            required += [project.path for project in self.packages if project.siblings]
        else:
            required, optional = (requirements.without_paths(self.root, x) for x in (required, optional))
        required = _unique(required + requirements.usable(self.root, mends.required))
        listed = set(map(requirement_name, required + optional))
        used = requirements.usable(self.root, [*self.imports.plugins, *self.imports.wanted.values()])
        against_skips = [x for x in used if requirement_name(x) not in listed]
        optional += against_skips
        optional += requirements.without_tools(self.root, requirements.usable(self.root, mends.optional))
        optional = [
            x for x in _unique(optional) if x not in required and requirement_name(x) not in mends.left_out
        ]
        toolchain = [
            f"python={python}",
            *(x for plan in plans for x in plan.toolchain),
            *self.imports.programs,
            *mends.toolchain,
        ]
        inferred = Recipe(
            toolchain=_each_package_once([*toolchain, *(given.toolchain or ())]),
            date=date,
            dependencies=(*required, *optional),
            install=tuple(command for plan in plans for command in plan.install),
            rebuild=tuple(command for plan in plans for command in plan.rebuild),
            test_args=self._test_args,
        )
        overriding = given.model_dump(exclude_none=True, exclude=set() if named else {"toolchain"})
        recipe = inferred.model_copy(update=overriding)
        if given.dependencies is not None:
            return Inferred(recipe, python, (), (), ())
        guessed = [x for x in (*against_skips, *mends.optional) if not self.imports.is_declared(x)]
        subsets = (tuple(x for x in optional if x in subset) for subset in (against_skips, guessed))
        return Inferred(recipe, python, tuple(optional), *subsets)

    @cached_property
    def _test_args(self) -> tuple[str, ...]:
        """The arguments that tell pytest of unittest's test files that are not named in its way."""
        if "python_files" in self.main.text("pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg"):
            return ()
        unusual = {
            posixpath.basename(path)
            for path, blob in self.root.files.items()
            if re.fullmatch(r"(.*/)?(?!test_)[\w-]+(?<!_test)\.py", path)
            and re.search(r"(?i:(\b|_)(unit)?test)|Test", path)
            and _TEST_CASE.search(blob.data)
            and re.search(rb"^\s+def test", blob.data, re.MULTILINE)
        }
        return ("-o", f"python_files={' '.join([*_PYTEST_FILES, *sorted(unusual)])}") if unusual else ()


def infer_recipe(given: Recipe, files: Tree, date: datetime.date) -> Inferred:
    """Infer the first recipe to try, before any build has shown what it lacks."""
    return Repository(files).infer(given, date)


class _Plan:
    """One project's share of a recipe."""

    def __init__(self, project: Project, python: str, date: datetime.date, mends: Mends) -> None:
        self._project, self._python, self._date, self._mends = project, python, date, mends
        self._compiled = project.installable and (mends.compiled or extensions.has_extensions(project))
        self._setuptools = project.backend.startswith("setuptools")
        self._method = self._install_method()
        # The tools that compile an edit must be in the image, and be those that built the rest.
        self._in_place = self._compiled or self._method == "develop"
        # Some backends compile all extensions before they give any metadata.
        self.may_ask_backend = mends.asks_backend and not self._compiled

    def _install_method(self) -> Install:
        project = self._project
        can_develop = self._setuptools and "setup.py" in project.files
        if self._mends.install and (can_develop or self._mends.install != "develop"):
            return self._mends.install
        if can_develop and (
            self._python == "3.6" or (self._compiled and self._date < commands.EDITABLE_INSTALLS)
        ):
            return "develop"
        has_no_editable_mode = project.backend in ("poetry.masonry.api", "flit.buildapi")
        return "path" if self._python == "3.6" or has_no_editable_mode else "editable"

    @property
    def toolchain(self) -> list[str]:
        return extensions.toolchain(self._project, self._date) if self._compiled else []

    @property
    def required(self) -> list[str]:
        project = self._project
        needs = [commands.RUNNER, *requirements.plugins_for_options(project)]
        if self._in_place:
            needs += ["setuptools", "wheel"] if self._setuptools else []
            needs += extensions.build_requirements(project) if self._compiled else project.build_requirements
        needs = requirements.usable(project, needs)
        if not project.installable:
            return needs
        if (declared := requirements.declared_requirements(project)) is not None:
            return needs + declared
        return needs + (
            [project.path] if self.may_ask_backend else requirements.runtime_requirements(project)
        )

    @property
    def optional(self) -> list[str]:
        project = self._project
        for_tests = requirements.requirements_of_tests(project, self._python)
        if project.installable:
            return for_tests
        from_conda = requirements.usable(project, requirements.conda_requirements(project))
        return requirements.runtime_requirements(project) + from_conda + for_tests

    @property
    def install(self) -> list[str]:
        project = self._project
        if not project.installable:
            return [commands.add_to_path("src")] if any(x.startswith("src/") for x in project.files) else []
        if self._method == "develop":
            command = commands.DEVELOP
        elif self._method == "path":
            command = commands.install_by_path(source_folder(project))
        else:
            options = "--no-build-isolation " * self._in_place + extensions.backend_options(project)
            # setuptools' import hook hides a package from tools that search the path, such as linters.
            if self._setuptools and not _maps_packages(project):
                options += "--config-settings editable_mode=compat "
            command = f"uv pip install --no-deps {options}--editable ."
        before = extensions.preparation(project, self._date) if self._compiled else ""
        return [commands.in_folder(project.folder, before + command)]

    @property
    def rebuild(self) -> list[str]:
        command = extensions.rebuild_command(self._project)
        return [commands.in_folder(self._project.folder, command)] if self._compiled else []


def _maps_packages(project: Project) -> bool:
    """Tell whether a package lies in a folder of another name, so that no entry on the path serves it."""
    in_toml = table(project.pyproject, "tool", "setuptools", "package-dir")
    in_cfg = dict(re.findall(r"([\w.]*) *= *(\S+)", " ".join(project.option("package_dir"))))
    folders = table(project.setup_py, "package_dir") | in_toml | in_cfg
    return any(name and name != folder for name, folder in folders.items())


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _each_package_once(specs: Iterable[str]) -> tuple[str, ...]:
    """Keep the last spec for each package."""
    return tuple({re.split(r"[^\w.:+-]", spec)[0]: spec for spec in specs}.values())
