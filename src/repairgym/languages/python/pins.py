"""The environment that a project has written down for itself: its lock file, or its conda environment."""

import json
import re
from contextlib import suppress

import yaml
from packaging.version import VERSION_PATTERN

from repairgym.languages.python.project import Project, lines, table

_TOML_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml")
_ENVIRONMENT = re.compile(
    r"(?:(?:ci|devtools|\.?conda)/(?:[\w-]+/)?)?(environment|env)([-_](dev|tests?))?\.ya?ml"
)
_OTHER_ENVIRONMENT = re.compile(r"([^/]+/){0,2}[^/]*(environment|env|requirements)[^/]*\.ya?ml")
_CONDA_SPEC = re.compile(r"(?:[\w-]+::)?([A-Za-z][\w.-]*)\s*(?:([<>=!~]*)\s*(\d[\w.*,<>=!]*?))?(?:=[^=,]+)?")
_PIN = re.compile(rf"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?==(?:{VERSION_PATTERN})", re.VERBOSE | re.IGNORECASE)
"""conda has versions that Python's installers refuse, such as OpenSSL's 1.1.1w."""
_NAMES_ON_PYPI = {
    "iris": "scitools-iris",
    "msgpack-python": "msgpack",
    "pyqt": "pyqt5",
    "pytables": "tables",
    "python-graphviz": "graphviz",
    "pytorch": "torch",
}


def preferred_versions(project: Project) -> tuple[str, ...]:
    """List the exact versions of the project's lock file and conda environment, as `name==version`."""
    pins = []
    for lock in map(project.toml, _TOML_LOCKS):
        packages = lock.get("package") or lock.get("packages")
        for package in map(table, packages if isinstance(packages, list) else ()):
            pins.append(f"{package.get('name')}=={package.get('version', '')}")
    with suppress(ValueError, RecursionError):
        lock = table(json.loads(project.text("Pipfile.lock")))
        packages = table(lock, "develop") | table(lock, "default")
        pins += [f"{name}{table(details).get('version')}" for name, details in packages.items()]
    return tuple(filter(_PIN.fullmatch, (*pins, *conda_requirements(project))))


def conda_interpreter(project: Project) -> str:
    """Give the Python version that the project's conda environment pins, or an empty string."""
    found = (re.match(r"python==(3\.\d+)", x) for x in _requirements(project, _ENVIRONMENT))
    return next((version[1] for version in found if version), "")


def conda_requirements(project: Project) -> list[str]:
    """Translate the project's conda environment into requirements. Some will name no Python package."""
    return [x for x in _requirements(project, _ENVIRONMENT) if not re.match(r"(python|pip)(?![\w.-])", x)]


def names_in_any_environment(project: Project) -> list[str]:
    """List the packages of all conda environments, such as those for one job of a CI matrix."""
    return [re.split(r"[^\w.-]", x)[0] for x in _requirements(project, _OTHER_ENVIRONMENT)]


def _requirements(project: Project, pattern: re.Pattern[str]) -> list[str]:
    found: list[str] = []
    for path in sorted(filter(pattern.fullmatch, project.files)):
        with suppress(yaml.YAMLError, RecursionError, OverflowError, ValueError):
            listed = table(yaml.load(project.text(path), yaml.BaseLoader)).get("dependencies")
            found += filter(None, map(_as_requirement, lines(listed)))
            for entry in listed if isinstance(listed, list) else ():
                found += lines(table(entry).get("pip"))
    return found


def _as_requirement(spec: str) -> str:
    if not (found := _CONDA_SPEC.fullmatch(spec)):
        return ""
    name = _NAMES_ON_PYPI.get(found[1]) or re.sub(r"(?<=^dask)-core$|-base$", "", found[1])
    operator, version = found[2], found[3]
    if not version:
        return name
    if operator in ("", "="):  # For conda, `numpy=1.26` is any 1.26.x.
        is_whole = version.count(".") > 1 or version.endswith("*")
        return f"{name}=={version}{'' if is_whole else '.*'}"
    return f"{name}{operator}{version}"
