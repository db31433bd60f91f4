"""Where a repository keeps its Python packages, and which modules each of them provides."""

import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from repairgym.languages.python import conventions
from repairgym.languages.python.project import Project, is_auxiliary, lines, table
from repairgym.languages.python.requirements import named_anywhere, requirement_name, runtime_requirements
from repairgym.patches.changes import Tree

_PACKAGING = re.compile(r"((?:[\w.@+-]+/){1,4})(pyproject\.toml|setup\.py)")
_LIKE_A_REQUIREMENT = re.compile(
    r"""(?m)(?:["']|^[ \t]+)([\w.-]+) ?(?:\[[\w, -]*\])? ?(?:[<>=~]=|["'][,\]])"""
)
_MOST_GUESSED = 30
"""A repository with more packages than this, and no list of them, is not meant to be installed whole."""
_SOURCE_FOLDERS = ("src", "lib", "src/python", "python", "Lib")


def packages_below(root: Project) -> list[Project]:
    """List the packages that lie in subfolders, whether or not they are to be installed."""
    files = root.files
    folders = sorted({found[1][:-1] for path in files if (found := _PACKAGING.fullmatch(path))})
    # A setup.py inside a module configures that module alone.
    below = (Project(files, x) for x in folders if f"{x}/__init__.py" not in files)
    return [x for x in below if x.installable and not (x.name and x.name == root.name and root.installable)]


def projects_of(files: Tree, needed: Collection[str] = ()) -> list[Project]:
    """List the repository's root, and then each package in a subfolder that is to be installed with it.

    `needed` names the packages that a lock has shown to be required through other packages.
    """
    root = Project(files)
    candidates = packages_below(root)
    members = [x for x in candidates if _is_listed(root, x)]
    if not (root.installable or members):
        members = [x for x in candidates if not is_auxiliary(f"{x.folder}/")][:_MOST_GUESSED]
    projects = [root, *members, *(x for x in candidates if x.name in needed and x not in members)]
    for project in projects:  # It grows, since a member may need another.
        if others := [x for x in candidates if x not in projects and not is_auxiliary(f"{x.folder}/")]:
            required = _required_by(project)
            projects += [x for x in others if x.name and x.name in required]
    for project in projects:
        project.siblings = {x.name: x for x in projects if x is not project and x.name and x.installable}
    return projects


def _is_listed(root: Project, other: Project) -> bool:
    """Whether a uv workspace has it as a member, or a requirement names it by its path."""
    workspace = table(root.pyproject, "tool", "uv", "workspace")

    def matches(key: str) -> bool:
        patterns = map(posixpath.normpath, lines(workspace.get(key)))
        return any(fnmatchcase(other.folder, x) and x.count("/") == other.folder.count("/") for x in patterns)

    lists = root.text(
        "pyproject.toml", "Pipfile", *(x for x in root.files if re.fullmatch(r"[\w-]+\.txt", x))
    )
    by_path = rf"""(?m)(path\s*=\s*["']|^-e\s*|^(?=\./))(\./)?{re.escape(other.folder)}/?(["'\[]|$)"""
    return (matches("members") and not matches("exclude")) or bool(re.search(by_path, lists))


def _required_by(project: Project) -> set[str]:
    """Name its requirements. Those that setup.py computes are guessed from what looks like one there."""
    listed = [*runtime_requirements(project), *project.option("tests_require"), *named_anywhere(project)]
    guessed = _LIKE_A_REQUIREMENT.findall(project.text("pyproject.toml", "setup.py", "setup.cfg"))
    return set(map(requirement_name, listed + guessed))


def source_folder(project: Project) -> str:
    """Find the folder that has to be on the path for the project's modules to be imported."""
    declared = table(project.setup_py, "package_dir") | table(
        project.pyproject, "tool", "setuptools", "package-dir"
    )
    named = posixpath.normpath(str(declared.get("") or "."))
    if named != "." and _modules_in(project, named):
        return named
    folders = [x for x in (".", *_SOURCE_FOLDERS) if _modules_in(project, x)]
    with_namesake = [x for x in folders if _namesake(project) in map(str.lower, _modules_in(project, x))]
    return next(iter(with_namesake), "src" if "src" in folders else ".")


def own_modules(project: Project) -> dict[str, str]:
    """Give the project's top-level modules, each with its path from the repository's root.

    Where one bears the project's name it stands for all, since the others are often tools.
    """
    found = _modules_in(project, source_folder(project))
    chosen = {name: path for name, path in found.items() if name.lower() == _namesake(project)} or {
        name: path for name, path in found.items() if not path.endswith(".py")
    }
    return {name: posixpath.join(project.folder, path) for name, path in chosen.items()}


def _namesake(project: Project) -> str:
    return project.name.replace("-", "_")


def _modules_in(project: Project, folder: str) -> dict[str, str]:
    start = "" if folder == "." else f"{folder}/"
    pattern = re.compile(rf"({re.escape(start)}([A-Za-z_]\w*)(?:\.py)?)(?:(?<=\.py)|/__init__\.py)")
    return {
        found[2]: found[1]
        for path in project.files
        if (found := pattern.fullmatch(path))
        and found[2] not in ("setup", "conftest", "__init__")
        and not (is_auxiliary(path) or conventions.is_test(path))
    }
