"""Choosing the Python that a project's own developers would have tested on."""

import datetime
import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from repairgym.languages.python.pins import conda_interpreter
from repairgym.languages.python.project import Project, lines, table
from repairgym.languages.python.requirements import poetry_specifier
from repairgym.languages.python.tox import Tox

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


def choose_interpreter(project: Project, date: datetime.date) -> str:
    """The newest that the project names, or else that was in common use; failing that, the oldest allowed."""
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
