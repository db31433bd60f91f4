"""Tells which files of a Python project are tests or runner settings, and how published lists name a test."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from repairgym.languages.documents import read_ini, read_toml
from repairgym.patches.changes import MAX_PATH_DEPTH, Tree

BUILD_PRODUCTS = (
    *(
        "__pycache__/",
        "*.py[cod]",
        "*.so",
        "*.o",
        "*.egg-info/",
        "*.dist-info/",
        ".eggs/",
        "/build/",
        "/dist/",
    ),
    *(".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".hypothesis/", ".tox/", ".nox/", ".venv/"),
    *(".coverage", ".coverage.*", "htmlcov/", "*.orig", "*.rej"),
)
"""New files that are no part of a patch, in the syntax of .gitignore."""

_HOOK_FILES = {"conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
_START_UP_MODULES = {"sitecustomize", "usercustomize"}
_SHARED_SETTINGS = {"setup.cfg": "tool:pytest", "tox.ini": "pytest", "pyproject.toml": "tool"}

_NODE_ID = re.compile(r"[^:]+\.\w+::.+", re.DOTALL)
_BARE = re.compile(r"\w+(\.\w+)*(\[.*)?", re.DOTALL)
_UNITTEST = re.compile(r"(?P<method>\w+) \((?P<owner>[\w.]+?)(\.(?P=method))?\)")
_PATH_PARAMETER = re.compile(r"\[/.*/")
"""One parser keeps only the last part of a parameter that starts like a path."""
_SKIPPED_SUBTEST = re.compile(r".* \(skipped subtest \d+\)", re.DOTALL)
_PROGRESS = re.compile(r"\[ *\d*%?\]?")
_DOCSTRING = re.compile(rb""":[ \t]*+(?:#.*)?\s*+[rRuU]?(\"{3}|'{3}|\"|')\s*+(.*)""")
_NUMBERED_CASE = re.compile(r"(?<=\d)_?(?=\d\]$)")
_DEFINES_TESTS = re.compile(rb"^[ \t]*+(async )?def test|TestCase\)", re.MULTILINE)


def is_hook(path: str) -> bool:
    """Tell whether the runner or the interpreter obeys this file without any test importing it."""
    parts = PurePosixPath(path).parts
    names = {part.partition(".")[0] for part in parts}
    return (
        parts[-1] in _HOOK_FILES
        or bool(names & _START_UP_MODULES)
        # Bytecode can stand in for any source file, and metadata can name a plugin.
        or path.endswith((".pth", ".pyc"))
        or any(part.lower().endswith((".dist-info", ".egg-info")) for part in parts)
    )


def in_test_folder(path: str) -> bool:
    return bool({"test", "tests"} & set(path.split("/")[:-1]))


def is_named_like_a_test(path: str) -> bool:
    return bool(re.fullmatch(r"(tests?|test_.*|.*_test)\.py", path.rpartition("/")[2]))


def is_test(path: str) -> bool:
    return in_test_folder(path) or is_named_like_a_test(path)


def test_folders(files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
    """List the folders that hold tests, each with a final slash. A package's `test` module is source."""
    tests = (*filter(is_named_like_a_test, files), *hidden_tests)
    found = {path[: at.end()] for path in tests for at in re.finditer(r"(?<![^/])tests?/", path)}
    return tuple(found | {"test/", "tests/"})


def is_doctest_in_source(test_id: str) -> bool:
    """Tell whether an id is that of a doctest in source, which is named by its module's dotted path."""
    path, _, name = test_id.partition("::")
    module = PurePosixPath(path).with_suffix("").parts if path.endswith(".py") else ()
    return bool(re.fullmatch(r"[\w.]+", name)) and name.partition(".")[0] in module and not is_test(path)


def holds_runner_settings(path: str) -> bool:
    return PurePosixPath(path).name in _SHARED_SETTINGS


def runner_settings(path: str, data: bytes) -> object:
    """Extract the part of a shared settings file that pytest reads. A broken file equals only itself."""
    section = _SHARED_SETTINGS[PurePosixPath(path).name]
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return data
    is_toml = path.endswith(".toml")
    if (settings := read_toml(text) if is_toml else read_ini(text, strict=True)) is None:
        return data
    found = settings.get(section, {})
    if is_toml:
        return found.get("pytest") if isinstance(found, dict) else data
    # pytest's own parser differs in corners, so any other mention of it counts too.
    headers = [line for line in text.splitlines() if line.lstrip().startswith("[") and "pytest" in line]
    return (found, headers) if section in settings else headers or None


def is_generated(path: str) -> bool:
    """Tell whether installing or compiling rewrites this file, even where a release ships it."""
    return any(part == "__pycache__" or part.endswith(".egg-info") for part in path.split("/"))


def is_node_id(name: str) -> bool:
    """Tell whether a name has pytest's own form: `tests/test_a.py::Class::test_b[x]`."""
    return bool(_NODE_ID.fullmatch(name))


def is_bare(name: str) -> bool:
    """Tell whether a name has no file: `test_b` as in sympy, or `Class.test_b[x]` as in R2E-Gym."""
    return bool(_BARE.fullmatch(name))


def is_cut(name: str) -> bool:
    """Tell whether a log parser ended an id at its first space, as in `test_b[x` for `test_b[x y]`."""
    return "[" in name and not name.endswith("]")


def is_unittest(name: str) -> bool:
    """Tell whether a name has unittest's form: `test_b (package.module.Class)`."""
    return bool(_UNITTEST.fullmatch(name))


def is_test_name(name: str) -> bool:
    """Tell whether a name has any test's form. Published lists also hold text such as `[100%]`."""
    return is_node_id(name) or is_bare(name) or is_unittest(name)


def skipped_subtest(test: str, number: int) -> str:
    """Give the name under which the recorders report a skipped subtest. They count from 1."""
    return f"{test} (skipped subtest {number})"


def is_skipped_subtest(name: str) -> bool:
    return bool(_SKIPPED_SUBTEST.fullmatch(name))


def module_of(name: str) -> str:
    """Give the dotted module of a name in unittest's form. It is empty for any other name."""
    found = _UNITTEST.fullmatch(name)
    return found["owner"].rpartition(".")[0] if found else ""


def file_of(node_id: str) -> str:
    return node_id.partition("::")[0]


def lies_in(name: str, place: str) -> bool:
    """Tell whether a listed name, as a node id or in unittest's form, lies in a folder, file or class."""
    if name.startswith((f"{place}::", f"{place}/")) or place in ("", "."):
        return True
    module, dotted = module_of(name), place.partition("::")[0].removesuffix(".py").replace("/", ".")
    return bool(module) and (f".{dotted}".endswith(f".{module}") or f".{dotted}." in f".{module}.")


def selector(name: str) -> str:
    """Give what the driver needs to pick the test out: its whole id, or else its function's name."""
    if found := _UNITTEST.fullmatch(name):
        return found["method"]
    if is_bare(name):
        return name.partition("[")[0].rpartition(".")[2]
    return name.partition("[")[0] if "[/" in name or _NUMBERED_CASE.search(name) else name


def aliases(name: str) -> set[str]:
    """Give the other names that a list may have for the test that a runner reports as `name`."""
    if found := _UNITTEST.fullmatch(name):
        method, owner = found["method"], found["owner"]
        return {f"{method} ({owner})", f"{method} ({owner}.{method})"}
    if not is_node_id(name) or is_skipped_subtest(name):
        return set()
    path, *inner = name.split("::")
    dotted = ".".join(inner)
    # Parsers cut an id at its first space, or where a failure's message would begin.
    names = {name.partition(" ")[0], dotted, dotted.partition(" ")[0], dotted.partition(" - ")[0]}
    names.add(_PATH_PARAMETER.sub("[/", name.partition(" ")[0]))
    # Where two cases have one id that ends in a digit, pytest 8 numbers them `1_0` and earlier ones `10`.
    names.add(_NUMBERED_CASE.sub(lambda found: "" if found[0] else "_", name))
    if len(inner) == 2:
        module = path.removesuffix(".py").split("/")[-MAX_PATH_DEPTH:]
        for start in range(len(module)):
            names |= aliases(f"{inner[1]} ({'.'.join([*module[start:], inner[0]])})")
    return names


def defining_tests(files: Tree) -> list[str]:
    """List those of `files` that a runner should be given, without hooks and data for other tests."""
    return [
        path
        for path, blob in files.items()
        if path.endswith(".py") and not is_hook(path) and _DEFINES_TESTS.search(blob.data)
    ]


def described_in(
    names: Iterable[str], paths: Iterable[str], hidden: Tree, tree: Tree
) -> dict[str, list[str]]:
    """Give, for each of `names` that begins a docstring in some of the files, those files."""
    wanted, found = {x for x in names if not _PROGRESS.fullmatch(x)}, dict[str, list[str]]()
    for path in dict.fromkeys(paths) if wanted else ():
        if path.endswith(".py") and (blob := hidden.get(path) or tree.get(path)):
            lines = {text.partition(quotes)[0].strip() for quotes, text in _DOCSTRING.findall(blob.data)}
            for name in wanted.intersection(line.decode(errors="replace") for line in lines):
                found.setdefault(name, []).append(path)
    return found


def stray_text(names: Iterable[str], hidden: Tree, tree: Tree) -> list[str]:
    """List those of `names` that have no test's form, and begin no test's docstring."""
    texts = [name for name in names if not is_test_name(name)]
    described = described_in(texts, (*hidden, *filter(is_test, tree)), hidden, tree) if texts else {}
    return [name for name in texts if name not in described]


def files_of(names: Iterable[str], hidden: Tree, tree: Tree) -> list[str]:
    """List the files to run for `names`.

    A bare name is taken to lie in one of the `hidden` test files. A docstring is looked for there and in the
    other names' files, and only then in all test files.
    """
    files: dict[str, None] = {}
    modules, any_bare, texts = set(), False, set()
    for name in names:
        if is_node_id(name):
            files[file_of(name)] = None
        elif found := _UNITTEST.fullmatch(name):
            modules.add(f"/{found['owner'].rpartition('.')[0].replace('.', '/')}.py")
        elif not _PROGRESS.fullmatch(name):
            any_bare = True
            texts |= set() if is_bare(name) else {name}
    if modules:
        files |= dict.fromkeys(_files_of_modules(modules, (*hidden, *tree)))
    files |= dict.fromkeys(defining_tests(hidden) if any_bare else ())
    if elsewhere := texts - described_in(texts, files, hidden, tree).keys():
        described = described_in(elsewhere, filter(is_test, tree), hidden, tree)
        files |= dict.fromkeys(path for paths in described.values() for path in paths)
    return list(files)


def _files_of_modules(endings: set[str], paths: Iterable[str]) -> list[str]:
    """Find the files of modules. Of several whose paths end alike, those nearest to the root count."""
    candidates, ending_in = dict[str, list[str]](), tuple(endings)
    for path in dict.fromkeys(paths):
        if (whole := f"/{path.replace('/__init__.py', '.py')}").endswith(ending_in):
            for ending in filter(whole.endswith, endings):
                candidates.setdefault(ending, []).append(path)
    nearest = []
    for found in candidates.values():
        found = list(filter(is_test, found)) or found
        depth = min(path.count("/") for path in found)
        nearest += [path for path in found if path.count("/") == depth]
    return nearest


def node_id(name: str, files: Iterable[str], tree: Tree) -> str:
    """Give pytest's id for a listed name, going by which of `files` defines a function of that name."""
    if is_node_id(name) or not is_test_name(name):
        return name
    if found := _UNITTEST.fullmatch(name):
        inner = f"{found['owner'].rpartition('.')[2]}::{found['method']}"
    else:
        dotted, bracket, parameters = name.partition("[")
        inner = dotted.replace(".", "::") + bracket + parameters
    definition = re.compile(rf"\bdef {selector(name)}\b".encode())
    ids = [f"{path}::{inner}" for path in files if path in tree and definition.search(tree[path].data)]
    return next((each for each in ids if name in aliases(each)), name)
