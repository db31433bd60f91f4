"""Finds a repository's own packages, and those that its code and tests import without declaring them."""

import posixpath
import re
import sys
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import NamedTuple

from packaging.utils import canonicalize_name

from repairgym.languages.python import conventions, requirements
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

_DISTRIBUTIONS = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "dns": "dnspython",
    "dotenv": "python-dotenv",
    "git": "gitpython",
    "iris": "scitools-iris",
    "jwt": "pyjwt",
    "multipart": "python-multipart",
    "OpenSSL": "pyopenssl",
    "PIL": "pillow",
    "pkg_resources": "setuptools",
    "distutils": "setuptools",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "socks": "pysocks",
    "yaml": "pyyaml",
    "zmq": "pyzmq",
    "psycopg2": "psycopg2-binary",
    "mesonpy": "meson-python",
    "_pytest": "pytest",
    "xdist": "pytest-xdist",
    "mpl_toolkits": "matplotlib",
    "pylab": "matplotlib",
}
"""The well-known modules whose distribution has another name."""
_HEAVY = re.compile(
    r"(torch|tensorflow|jax|cupy|cudf|nvidia|mxnet|paddle|pyqt|pyside|wxpython|pygobject|jupyter).*"
    r"|keras|ray|pyspark|vtk|mayavi|transformers|xgboost|catboost|playwright|vllm|modin|mpi4py|notebook"
)
"""These take gigabytes, a display or a cluster, so tests that only skip without them stay skipped."""
_GONE_FROM_PYTHON = {
    *("StringIO", "cStringIO", "cPickle", "urllib2", "urlparse", "httplib", "Queue", "ConfigParser", "imp"),
    *("asyncore", "asynchat", "smtpd", "parser", "formatter", "cgi", "thread", "exceptions", "commands"),
}
_IMPORT = re.compile(r"(?m)^([ \t]*)(?:from ([A-Za-z_]\w*)[\w.]* import\b|import ([A-Za-z_]\w*))")
_IMPORT_OR_SKIP = re.compile(r"""\bimportorskip\(\s*(?:modname=)?["'](\w+)""")
_SKIP_HELPER = re.compile(
    r"""(?i)(?:import|skip|find_spec|require|installed)\w{0,30}\(\s*["'](\w+)|\b(?:ha(?:s|ve)|requires)_(\w+)"""
)
_PROGRAMS = {"gs": "ghostscript"}
"""The conda-forge package of each program that tests commonly look for, and skip without."""
_PLUGIN_USES = {
    "pytest-mock": r"[(,]\s*mocker\s*[,:)]",
    "pytest-asyncio": r"mark\.asyncio\b",
    "pytest-django": r"mark\.django_db\b",
    "pytest-httpbin": r"def \w+\([^)]*\bhttpbin\s*[,)]",
    "pytest-timeout": r"mark\.timeout\b",
}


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
    """Tell whether a uv workspace has `other` as a member, or a requirement names it by its path."""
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
    """Name a project's requirements. Those that setup.py computes are guessed from what looks like one."""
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


def distribution_of(module: str) -> str:
    """Guess the name under which the index has a module."""
    return canonicalize_name(_DISTRIBUTIONS.get(module, module))


def imported_by(source: str, *, always: bool = False) -> set[str]:
    """Find the top-level modules that `source` imports. With `always`, only those on unindented lines."""
    return {x or y for indent, x, y in _IMPORT.findall(source) if not (always and indent)}


class _Uses(NamedTuple):
    """What one file of tests needs."""

    modules: frozenset[str]
    """Those that it imports, or names to a helper that looks like a skip."""
    or_skipped: tuple[str, ...]
    """The modules that it gives to `importorskip`."""
    plugins: tuple[str, ...]
    programs: tuple[str, ...]


@lru_cache(maxsize=4096)
def _uses_in(text: str) -> _Uses:
    """Search a file once for all the commits that have it. For a large project that takes seconds."""
    return _Uses(
        frozenset(imported_by(text) | {x or y.lower() for x, y in _SKIP_HELPER.findall(text)}),
        tuple(_IMPORT_OR_SKIP.findall(text)),
        tuple(plugin for plugin, use in _PLUGIN_USES.items() if re.search(use, text)),
        tuple(x for x in _PROGRAMS if re.search(rf"""(which|executable\w*)\(["']{x}["']""", text)),
    )


class Imports:
    """Reads the imports of a repository's Python files, and finds the requirements that serve them."""

    def __init__(self, projects: Sequence[Project]) -> None:
        self._projects, self._root = projects, projects[0]

    @cached_property
    def tests(self) -> dict[str, str]:
        """The text of each test module and of each helper beside them."""
        paths = (x for x in self._root.files if x.endswith(".py") and not x.startswith(("doc/", "docs/")))
        return {
            x: self._root.text(x)
            for x in paths
            if conventions.is_test(x) or conventions.is_hook(x) or x.startswith("testing/")
        }

    @cached_property
    def _uses(self) -> list[_Uses]:
        return list(map(_uses_in, self.tests.values()))

    def is_foreign(self, module: str) -> bool:
        """Tell whether the module could only come from another distribution."""
        is_standard = module in sys.stdlib_module_names or module in _GONE_FROM_PYTHON
        return not is_standard and module not in self._local_names

    def requirement_for(self, module: str) -> str:
        """Give the project's own requirement for the module, or else a guess."""
        return self._declared_for(module) or distribution_of(module)

    def is_declared(self, requirement: str) -> bool:
        """Tell whether the project names this package anywhere."""
        return requirement_name(requirement) in self._declared

    @cached_property
    def wanted(self) -> dict[str, str]:
        """The requirement for each module that tests would be lost without.

        Only `importorskip` is taken at its word. Any other name must be one that the project declares
        somewhere, since an index may hold anything under a name that a test makes up.
        """
        sources = tuple(path for project in self._projects for path in own_modules(project).values())
        code = (x for x in self._root.files if x.endswith(".py") and x.startswith(sources))
        used = {x for path in code for x in imported_by(self._root.text(path), always=True)}
        skipping: set[str] = set()
        for uses in self._uses:
            used |= uses.modules
            skipping.update(uses.or_skipped)
        if not self.is_foreign("pytest"):  # The tests of `importorskip` itself make names up.
            skipping.clear()
        found = {
            module: self.requirement_for(module)
            for module in sorted(used | skipping)
            if self.is_foreign(module) and (module in skipping or self._declared_for(module))
        }
        return {x: line for x, line in found.items() if not is_heavy(line) and not x.startswith("_")}

    @cached_property
    def plugins(self) -> list[str]:
        """The pytest plugins whose fixtures or marks the tests use."""
        used = {plugin for uses in self._uses for plugin in uses.plugins}
        return [self._declared.get(plugin, plugin) for plugin in _PLUGIN_USES if plugin in used]

    @cached_property
    def programs(self) -> list[str]:
        """The conda-forge packages of the programs that the tests or their helpers look for."""
        helpers = self._root.text(*(x for x in self._root.files if re.search(r"/testing/\w+\.py$", x)))
        used = {program for uses in (_uses_in(helpers), *self._uses) for program in uses.programs}
        return [package for program, package in _PROGRAMS.items() if program in used]

    def sample_of_tests(self, files: Collection[str], size: int) -> list[str]:
        """Choose a few of the test `files` that between them import most of what they all do.

        Files with other names than a test's may be data, which imports made-up modules on purpose.
        """
        files = list(filter(conventions.is_named_like_a_test, files)) or files
        needs = {
            path: {
                path.rpartition("/")[0],
                *filter(self.is_foreign, imported_by(self.tests[path], always=True)),
            }
            for path in sorted(files, key=lambda path: (len(self.tests.get(path, "")), path))
            if path in self.tests
        }
        chosen: list[str] = []
        covered: set[str] = set()
        while needs and len(chosen) < size:
            best = max(needs, key=lambda path: len(needs[path] - covered))
            if needs[best] <= covered:
                break
            chosen.append(best)
            covered |= needs.pop(best)
        return sorted(chosen)

    def _declared_for(self, module: str) -> str:
        name = canonicalize_name(module)
        forms = (distribution_of(module), name, f"py{name}", f"python-{name}", f"{name}-py", f"{name}-cffi")
        return next((self._declared[form] for form in forms if form in self._declared), "")

    @cached_property
    def _declared(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for project in self._projects:
            from_conda = [
                *requirements.conda_requirements(project),
                *requirements.names_in_any_environment(project),
            ]
            named = requirements.usable(project, from_conda)
            for line in (*requirements.named_anywhere(project), *named):
                if ";" not in line or requirement_name(line) not in found:
                    found.setdefault(requirement_name(line), line)
        return found

    @cached_property
    def _local_names(self) -> set[str]:
        """The names that lie at the top of a folder which may be on the path: one that is no package."""
        files = self._root.files
        names = {x.name.replace("-", "_") for x in self._projects}
        for path in (x for x in files if x.endswith((".py", ".pyx"))):
            parts = path.rpartition(".")[0].split("/")
            folders = ("/".join([*parts[:at], "__init__.py"]) for at in range(1, len(parts)))
            top = next((at for at, marker in enumerate(folders) if marker in files), len(parts) - 1)
            # Test data holds stand-ins for real packages, so only shallow names count.
            names |= {parts[0], *parts[top : top + 1] * (top < 3)}
        return names


def is_heavy(requirement: str) -> bool:
    return bool(_HEAVY.fullmatch(requirement_name(requirement)))
