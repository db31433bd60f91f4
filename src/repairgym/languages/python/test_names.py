"""The ways in which published lists name a Python test, and where such a test may lie."""

import re
from collections.abc import Iterable

from repairgym.languages.python import conventions
from repairgym.patches.changes import Tree
from repairgym.patches.paths import MAX_PATH_DEPTH

_NODE_ID = re.compile(r"[^:]+\.\w+::.+", re.DOTALL)
_BARE = re.compile(r"\w+(\.\w+)*(\[.*)?", re.DOTALL)
_UNITTEST = re.compile(r"(?P<method>\w+) \((?P<owner>[\w.]+?)(\.(?P=method))?\)")
_PATH_PARAMETER = re.compile(r"\[/.*/")
"""One parser keeps only the last part of a parameter that starts like a path."""
_DEFINES_TESTS = re.compile(rb"^[ \t]*+(async )?def test|TestCase\)", re.MULTILINE)


def is_node_id(name: str) -> bool:
    """pytest's own form: `tests/test_a.py::Class::test_b[x]`."""
    return bool(_NODE_ID.fullmatch(name))


def is_bare(name: str) -> bool:
    """With no file: `test_b` as sympy has it, or `Class.test_b[x]` as R2E-Gym does."""
    return bool(_BARE.fullmatch(name))


def is_cut(name: str) -> bool:
    """Log parsers end an id at its first space: `test_b[x` for `test_b[x y]`."""
    return "[" in name and not name.endswith("]")


def is_unittest(name: str) -> bool:
    """`test_b (package.module.Class)`."""
    return bool(_UNITTEST.fullmatch(name))


def is_test_name(name: str) -> bool:
    """Log parsers have put other text into published lists, such as `[100%]`."""
    return is_node_id(name) or is_bare(name) or is_unittest(name)


def file_of(node_id: str) -> str:
    return node_id.partition("::")[0]


def selector(name: str) -> str:
    """What the driver needs to pick the test out: its whole id, or else its function's name."""
    if found := _UNITTEST.fullmatch(name):
        return found["method"]
    if is_bare(name):
        return name.partition("[")[0].rpartition(".")[2]
    return name.partition("[")[0] if "[/" in name else name


def aliases(name: str) -> set[str]:
    """The other names that a list may give to the test that a runner reports as `name`."""
    if found := _UNITTEST.fullmatch(name):
        method, owner = found["method"], found["owner"]
        return {f"{method} ({owner})", f"{method} ({owner}.{method})"}
    if not is_node_id(name):
        return set()
    path, *inner = name.split("::")
    dotted = ".".join(inner)
    # Parsers cut an id at its first space, or where a failure's message would begin.
    names = {name.partition(" ")[0], dotted, dotted.partition(" ")[0], dotted.partition(" - ")[0]}
    names.add(_PATH_PARAMETER.sub("[/", name.partition(" ")[0]))
    if len(inner) == 2:
        module = path.removesuffix(".py").split("/")[-MAX_PATH_DEPTH:]
        for start in range(len(module)):
            names |= aliases(f"{inner[1]} ({'.'.join([*module[start:], inner[0]])})")
    return names


def defining_tests(files: Tree) -> list[str]:
    """Those of `files` that a runner should be given: not its hooks, nor data for other tests."""
    return [
        path
        for path, blob in files.items()
        if path.endswith(".py") and not conventions.is_hook(path) and _DEFINES_TESTS.search(blob.data)
    ]


def files_of(names: Iterable[str], hidden: Tree, paths: Iterable[str]) -> list[str]:
    """The files to run for `names`. A bare name is taken to lie in one of the `hidden` test files."""
    files: dict[str, None] = {}
    modules, any_bare = set(), False
    for name in names:
        if is_node_id(name):
            files[file_of(name)] = None
        elif found := _UNITTEST.fullmatch(name):
            modules.add(f"/{found['owner'].rpartition('.')[0].replace('.', '/')}.py")
        else:
            any_bare |= is_bare(name)
    if modules:
        files |= dict.fromkeys(path for path in (*hidden, *paths) if f"/{path}".endswith(tuple(modules)))
    return list(files | dict.fromkeys(defining_tests(hidden) if any_bare else ()))


def node_id(name: str, files: Iterable[str], tree: Tree) -> str:
    """pytest's id for a listed name, going by which of `files` defines a function of that name."""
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
