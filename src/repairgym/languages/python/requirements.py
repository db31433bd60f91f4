"""Finds what a project's tests need: in its metadata, requirement files, lock file and conda environment."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from repairgym.languages.python.conventions import is_test
from repairgym.languages.python.project import Project, Tox, lines, table
from repairgym.patches.changes import Tree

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

TEST_NAMES = ("test", "tests", "testing")
_DEVELOPMENT_NAMES = ("dev", "develop", "development")
_REQUIREMENTS_FILE = re.compile(r"(?i)([^/]+/){0,2}([^/]*requirements[^/]*|requirements/[^/]+)\.(txt|in|pip)")
_PACKAGING = re.compile(r"pyproject\.toml|setup\.cfg|\w*(setup|build)\w*\.py")
_PLUGIN_OPTIONS = {
    r"--cov\b": "pytest-cov",
    r"--timeout\b": "pytest-timeout",
    r"--benchmark-": "pytest-benchmark",
    r"--numprocesses|--dist\b|\s-n\s*(auto|logical|\d)": "pytest-xdist",
    r"--asyncio-mode": "pytest-asyncio",
    r"--doctest-(rst|plus)": "pytest-doctestplus",
    r"--reruns\b": "pytest-rerunfailures",
    r"--(ds|reuse-db|no-?migrations)\b": "pytest-django",
    r"--(disable-socket|allow-hosts|allow-unix-socket)": "pytest-socket",
}
_ONCE_TAKEN_FOR_GRANTED = ("mock", "nose", "unittest2")
_NOT_FOR_TESTS = re.compile(
    r"tox(-.*)?|nox|pre-commit|twine|pypandoc|ruff|pyright|codecov|(python-)?coveralls"
    r"|pytest-(runner|sugar|xvfb)"
)
"""What starts, checks or publishes a test run, but takes no part in it."""
_DEVELOPERS_TOOLS = re.compile(
    r"(sphinx|mkdocs|flake8|types|jupyter).*|furo|myst-parser|pallets-sphinx-themes|mypy|pylint|black|isort"
    r"|yapf|autopep8|bandit|ipython|ipdb|bump2?version|commitizen|hatch|poetry|pdm|flit|build"
)
_LITERAL_LIST = re.compile(r"""install_requires\s*=\s*\[(\s*+('[^']*'|"[^"]*")\s*+,?)*\s*\]\s*[,)]""")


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


def requirement_name(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement)[0])


def runtime_requirements(project: Project) -> list[str]:
    """Read the project's own requirements, where its build backend cannot be asked."""
    poetry = table(project.pyproject, "tool", "poetry", "dependencies")
    found = project.option("install_requires") + lines(
        table(project.pyproject, "project").get("dependencies")
    )
    found += _poetry(poetry) + _poetry(table(project.toml("Pipfile"), "packages"))
    return usable(project, found or ["-r requirements.txt"])


def packaging_files(project: Project) -> Tree:
    """Give the files from which a build backend usually takes the project's requirements."""
    paths = (x for x in project.files if _PACKAGING.fullmatch(x) or _REQUIREMENTS_FILE.fullmatch(x))
    return {path: project.files[path] for path in paths}


def declared_requirements(project: Project) -> list[str] | None:
    """Read the project's own requirements, if its files leave no doubt. Asking its backend takes seconds."""
    declared, setup = table(project.pyproject, "project"), project.text("setup.py", "setup.cfg")
    has_unknown_arguments = "**" in project.text("setup.py")
    if not project.name or has_unknown_arguments or re.search(r"(?i)requires.dist|\bpbr\b|[\"']:\w", setup):
        return None
    if mentions := re.findall(r"(?i)install.requires", setup):
        listed = project.option("install_requires")
        is_spelt_out = "install_requires" in table(project.setup_cfg, "options") or _LITERAL_LIST.search(
            setup
        )
        is_all = len(mentions) == 1 and is_spelt_out and not (declared or _has_computed_extras(project))
        is_plain = project.backend.startswith("setuptools")
        return listed if is_all and is_plain and listed and usable(project, listed) == listed else None
    if not declared and project.backend.startswith("poetry"):
        return None if table(project.pyproject, "tool", "poetry", "dependencies").keys() - {"python"} else []
    if not declared:
        return [] if project.backend.startswith("setuptools") and not _has_computed_extras(project) else None
    if "dependencies" in lines(declared.get("dynamic")) or table(project.pyproject, "tool", "poetry"):
        return None
    found = [x for x in lines(declared.get("dependencies")) if requirement_name(x) not in project.siblings]
    return found if usable(project, found) == found else None


def requirements_of_tests(project: Project, python: str) -> list[str]:
    """List the requirements that are named for tests, or as a last resort those for development."""
    tox = Tox(project)
    groups = table(project.pyproject, "dependency-groups")
    found = [
        *_named(project, TEST_NAMES),
        *project.option("tests_require"),
        *tox.setting("deps", python),
        *_extras(project, re.findall(r"[\w.-]+", " ".join(tox.setting("extras", python)))),
        *(x for name in tox.setting("dependency_groups", python) for x in _group(groups, name, set())),
        *lines(table(project.pyproject, "tool", "hatch", "envs", "hatch-test").get("extra-dependencies")),
    ]
    needs = (
        without_tools(project, usable(project, found))
        or without_tools(project, usable(project, _for_development(project)))
        or _imported(project)
    )
    if project.installable and _has_computed_extras(project):
        # An extra that the project lacks only earns a warning.
        needs.append(f"{project.path}[{','.join(TEST_NAMES)}]")
    return needs


def named_anywhere(project: Project) -> list[str]:
    """List the requirements of every extra, group and requirements file, whatever they are for."""
    tool, groups = table(project.pyproject, "tool"), table(project.pyproject, "dependency-groups")
    names = {*project.extras, *groups, *table(tool, "poetry", "group"), *table(tool, "hatch", "envs")}
    names |= table(tool, "pdm", "dev-dependencies").keys()
    files = [x for x in sorted(project.files) if _REQUIREMENTS_FILE.fullmatch(x)]
    return usable(
        project,
        [
            *(line for name in sorted(names) for line in _listed_as(project, name)),
            *_for_development(project),
            *table(tool, "poetry", "dependencies").keys() - {"python"},
            # Such files pin versions for one job of a CI matrix, such as the oldest that are supported.
            *map(requirement_name, usable(project, (f"-r {x}" for x in files))),
        ],
    )


def without_paths(project: Project, items: Iterable[str]) -> list[str]:
    """Spell out the extras of the repository's own packages, where no build backend is to be asked."""
    by_path = {x.path: x for x in (project, *project.siblings.values())}
    found, pending, seen = [], list(items), set()
    for line in pending:
        path, _, extras = line.partition("[")
        if path not in by_path:
            found.append(line)
        elif line not in seen:
            seen.add(line)
            pending += usable(by_path[path], _extras(by_path[path], re.findall(r"[\w.-]+", extras)))
    return found


def plugins_for_options(project: Project) -> list[str]:
    settings = project.text("pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
    options = " ".join(re.findall(r"^addopts\s*=(.*(?:\n[ \t]+.*)*)", settings, re.MULTILINE))
    return plugins_for(re.sub(r"""["',]""", " ", options))


def plugins_for(options: str) -> list[str]:
    return [plugin for option, plugin in _PLUGIN_OPTIONS.items() if re.search(option, options)]


def usable(project: Project, items: Iterable[str]) -> list[str]:
    """Keep the requirements on the index or on the project's extras.

    A URL has no date, and may hold the fix.
    """
    found = []
    for line in _with_files(project, items, "", set()):
        local = re.fullmatch(r"(?:-e\s*|--editable[ =])?\./?(\[.*\])", line)
        try:
            requirement = Requirement(f"project{local[1]}" if local else line)
        except InvalidRequirement:
            continue
        name = canonicalize_name(requirement.name)
        if own := project if local or name == project.name else project.siblings.get(name):
            if requirement.extras and own.installable:
                found.append(f"{own.path}[{','.join(sorted(requirement.extras))}]")
        elif not (requirement.url or _NOT_FOR_TESTS.fullmatch(name) or name.endswith((".whl", "-whl"))):
            found.append(line)
    return list(dict.fromkeys(found))


def _with_files(project: Project, items: Iterable[str], folder: str, seen: set[str]) -> Iterator[str]:
    for line in items:
        if included := re.fullmatch(r"(?:-r\s*|--requirement[ =]\s*)(.+)", line):
            path = posixpath.normpath(posixpath.join(folder, included[1]))
            if path not in seen:
                seen.add(path)
                text = project.text(path).replace("\\\n", " ")
                yield from _with_files(project, lines(text), posixpath.dirname(path), seen)
        else:
            yield re.sub(r"\s+--hash[= ]\S+", "", line)


def _named(project: Project, names: tuple[str, ...]) -> list[str]:
    """List the requirements of the extras, groups, environments and files that have one of `names`."""
    found = [line for name in names for line in _listed_as(project, name)]
    word = f"({'|'.join(names)})"
    pattern = (
        rf"(requirements[-_./]{word}(/all)?|requirements/requirements[-_]{word}|{word}[-_/]requirements)"
        r"\.(txt|pip)"
    )
    return found + [f"-r {x}" for x in sorted(project.files) if re.fullmatch(pattern, x, re.IGNORECASE)]


def _listed_as(project: Project, name: str) -> list[str]:
    tool = table(project.pyproject, "tool")
    return [
        *_extras(project, [name] if name in project.extras else []),
        *_group(table(project.pyproject, "dependency-groups"), name, set()),
        *_poetry(table(tool, "poetry", "group", name, "dependencies")),
        *lines(table(tool, "pdm", "dev-dependencies").get(name)),
        *_hatch(project, name),
    ]


def _for_development(project: Project) -> list[str]:
    tool = table(project.pyproject, "tool")
    return [
        *_named(project, _DEVELOPMENT_NAMES),
        *_poetry(table(tool, "poetry", "dev-dependencies")),
        *_poetry(table(project.toml("Pipfile"), "dev-packages")),
        *lines(table(tool, "uv").get("dev-dependencies")),
        *_hatch(project, "default"),
        "-r requirements.txt",
    ]


def without_tools(project: Project, found: list[str]) -> list[str]:
    """Drop linters, packagers and Sphinx, the bulk of a development list, unless the code uses them."""
    paths = [x for x in project.files if x.endswith(".py") and not x.startswith(("doc/", "docs/", "noxfile"))]
    has_tools = any(_DEVELOPERS_TOOLS.fullmatch(requirement_name(line)) for line in found)
    code = "\n".join(project.text(x) for x in paths) if has_tools else ""

    def is_needed(name: str) -> bool:
        module = re.escape(name.replace("-", "_"))
        use = rf"""(?im)^\s*(from|import) {module}\b|["']{module}["']"""
        return not _DEVELOPERS_TOOLS.fullmatch(name) or bool(re.search(use, code))

    return [line for line in found if is_needed(requirement_name(line))]


def _extras(project: Project, names: Iterable[str]) -> list[str]:
    """Spell out extras where they can be read, so that one member can be left out without the rest."""
    found = []
    for name in names:
        members = project.extras.get(name)
        readable = isinstance(members, str) or (isinstance(members, list) and None not in members)
        found += lines(members) if readable else [f".[{name}]"]
    return found


def _has_computed_extras(project: Project) -> bool:
    dynamic = lines(table(project.pyproject, "project").get("dynamic"))
    in_setup_py = "extras_require" in project.text("setup.py")
    unread = not project.extras or re.search(r"extras?(_require)?\[", project.text("setup.py"), re.IGNORECASE)
    return "optional-dependencies" in dynamic or bool(in_setup_py and unread)


def _group(groups: dict[str, object], name: str, seen: set[str]) -> list[str]:
    name = canonicalize_name(name)
    members = next((value for key, value in groups.items() if canonicalize_name(key) == name), None)
    if name in seen or not isinstance(members, list):
        return []
    seen.add(name)
    included = [other for member in members for other in lines(table(member).get("include-group"))]
    return lines(members) + [line for other in included for line in _group(groups, other, seen)]


def _hatch(project: Project, name: str) -> list[str]:
    env = table(project.pyproject, "tool", "hatch", "envs", name)
    features = _extras(project, lines(env.get("features")))
    return lines(env.get("dependencies")) + lines(env.get("extra-dependencies")) + features


def _poetry(dependencies: dict[str, object]) -> list[str]:
    """Translate Poetry's dependencies into requirements. Pipfiles write theirs in the same way."""
    found = []
    for name, value in dependencies.items():
        details = table(value)
        if name == "python" or details.get("optional") or {"git", "path", "url"} & details.keys():
            continue
        version = details.get("version", value)
        extras = f"[{','.join(lines(details['extras']))}]" if "extras" in details else ""
        specifier = poetry_specifier(version) if isinstance(version, str) and "|" not in version else ""
        markers = [f"({marker})" for marker in lines(details.get("markers"))]
        pythons = poetry_specifier(str(details.get("python", "")))
        markers += [f"python_version {x} '{y}'" for x, y in re.findall(r"([<>=!~]+)([\d.*]+)", pythons)]
        found.append(f"{name}{extras}{specifier}" + (f"; {' and '.join(markers)}" if markers else ""))
    return found


def poetry_specifier(constraint: str) -> str:
    """Translate Poetry's `^1.2` and `~1.2` into the standard form."""
    clauses = []
    for operator, version in re.findall(r"([<>=!~^]*)\s*(\d[\w.*]*)", constraint):
        if operator in ("^", "~"):
            numbers = [int(x) for x in re.findall(r"(?:^|\.)(\d{1,9})", version)]
            first_significant = next((i for i, x in enumerate(numbers) if x), len(numbers) - 1)
            place = first_significant if operator == "^" else min(1, len(numbers) - 1)
            clauses += [f">={version}", "<" + ".".join(map(str, [*numbers[:place], numbers[place] + 1]))]
        else:
            clauses.append(f"{'==' if operator in ('', '=') else operator}{version}")
    return ",".join(clauses)


def _imported(project: Project) -> list[str]:
    pattern = re.compile(rf"^(?:from|import) ({'|'.join(_ONCE_TAKEN_FOR_GRANTED)})\b".encode(), re.MULTILINE)
    tests = (blob.data for path, blob in project.files.items() if path.endswith(".py") and is_test(path))
    return sorted({name.decode() for data in tests for name in pattern.findall(data)} - {project.name})
