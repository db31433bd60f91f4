"""Inferring how to build a pytest project from its own files and its date. Nothing here runs its code."""

import datetime
import re
import tomllib
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from repairgym.patches.changes import Tree
from repairgym.task import Recipe

_RELEASED = {
    "3.9": datetime.date(2020, 10, 5),
    "3.10": datetime.date(2021, 10, 4),
    "3.11": datetime.date(2022, 10, 24),
    "3.12": datetime.date(2023, 10, 2),
    "3.13": datetime.date(2024, 10, 7),
}
_TIME_TO_ADOPT = datetime.timedelta(days=183)
_FIRST_WHEELS = datetime.date(2020, 12, 1)
"""Before this day, few packages had wheels for the oldest interpreter above."""

_TEST_GROUPS = ("test", "tests", "testing")
_REQUIREMENT_FILES = re.compile(
    r"(requirements[-_/](tests?|testing)|(tests?|testing)[-_/]requirements)\.txt", re.IGNORECASE
)
_REQUIRES_PYTHON = re.compile(
    r"""^\s*(?:Requires-Python:|requires-python\s*=|python_requires\s*=)\s*["']?([<>=!~][^"'\n]*)""",
    re.MULTILINE,
)
_PLUGIN_OPTIONS = {"--cov": "pytest-cov", "--timeout": "pytest-timeout", "--benchmark": "pytest-benchmark"}


def complete_recipe(given: Recipe, files: Tree, date: datetime.date) -> Recipe:
    """`given`, with every field that it leaves out filled in."""
    date = given.date or max(date, _FIRST_WHEELS)
    pyproject = _pyproject(files)
    installable = "setup.py" in files or bool({"project", "build-system"} & pyproject.keys())
    inferred = Recipe(
        toolchain=(f"python={_interpreter(files, date)}",),
        date=date,
        dependencies=_dependencies(files, pyproject, installable),
        install=("uv pip install --no-deps --editable .",) if installable else (),
        test_args=(),
    )
    return inferred.model_copy(update=given.model_dump(exclude_none=True))


def _text(files: Tree, path: str) -> str:
    return files[path].data.decode(errors="replace") if path in files else ""


def _pyproject(files: Tree) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(files, "pyproject.toml"))
    except tomllib.TOMLDecodeError:
        return {}


def _interpreter(files: Tree, date: datetime.date) -> str:
    """The newest that the project allows and that was in common use; failing that, the oldest it allows."""
    allowed = list(_RELEASED)
    metadata = "\n".join(
        _text(files, name) for name in ("PKG-INFO", "pyproject.toml", "setup.cfg", "setup.py")
    )
    if found := _REQUIRES_PYTHON.search(metadata):
        try:
            specifiers = SpecifierSet(found[1])
            allowed = [version for version in allowed if f"{version}.99" in specifiers] or allowed
        except InvalidSpecifier:
            pass
    adopted = [version for version in allowed if _RELEASED[version] + _TIME_TO_ADOPT <= date]
    return adopted[-1] if adopted else allowed[0]


def _dependencies(files: Tree, pyproject: dict[str, Any], installable: bool) -> tuple[str, ...]:
    needs = ["pytest"]
    if installable:
        # An extra that the project lacks only earns a warning.
        needs.append(f".[{','.join(_TEST_GROUPS)}]")
    elif "requirements.txt" in files:
        needs.append("-r requirements.txt")
    needs += [f"-r {path}" for path in sorted(files) if _REQUIREMENT_FILES.fullmatch(path)]
    groups = pyproject.get("dependency-groups")
    for group in map(groups.get, _TEST_GROUPS) if isinstance(groups, dict) else ():
        needs += [item for item in group if isinstance(item, str)] if isinstance(group, list) else []
    settings = "\n".join(
        _text(files, name) for name in ("pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
    )
    options = " ".join(re.findall(r"^addopts\s*=(.*(?:\n[ \t]+.*)*)", settings, re.MULTILINE))
    needs += [plugin for option, plugin in _PLUGIN_OPTIONS.items() if option in options]
    return tuple(dict.fromkeys(needs))
