"""Records which statements each test runs.

As a script, it gives the modules in `sources.json` bytecode that sets a byte of a shared file before each
statement of a function. That is far quicker than tracing, and counts threads and subprocesses too.
As a pytest plugin, it writes those bytes out after each test. PYTEST_DONT_REWRITE
"""

import ast
import base64
import importlib.util
import json
import marshal
import os
import struct
import sys
import sysconfig
import time
import zlib
from typing import Any, Dict, Iterator, List, Tuple

import pytest

FOLDER = "/.repairgym/run/coverage"
_HITS = "_repairgym_hits"
_HITS_MODULE = """import mmap
with open({!r}, "r+b") as file:
    hits = mmap.mmap(file.fileno(), 0)
"""
_ROOT = os.getcwd()


def _statement(code: str, place: ast.stmt) -> ast.stmt:
    statement = ast.parse(code).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and type(statement.value).__name__ in ("Str", "Constant")


def _mark(node: ast.AST, in_function: bool, path: str, places: Dict[Tuple[str, int], int]) -> None:
    in_function = in_function or isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            _mark(child, in_function, path, places)
    for name in ("body", "orelse", "finalbody") if in_function else ():
        marked = []
        for statement in getattr(node, name, ()):
            if not _is_docstring(statement):
                index = places.setdefault((path, statement.lineno), len(places))
                marked.append(_statement(f"{_HITS}[{index}] = 1", statement))
            marked.append(statement)
        if marked:
            setattr(node, name, marked)


def _instrument(path: str, places: Dict[Tuple[str, int], int]) -> None:
    with open(path, "rb") as file:
        source = file.read()
    module = ast.parse(source)
    _mark(module, False, path, places)
    for at, first in enumerate(module.body):
        if not _is_docstring(first) and getattr(first, "module", "") != "__future__":
            module.body.insert(at, _statement(f"from {_HITS} import hits as {_HITS}", first))
            break
    code = compile(module, os.path.abspath(path), "exec", dont_inherit=True)
    if hasattr(importlib.util, "source_hash"):
        header = struct.pack("<I", 0b11) + importlib.util.source_hash(source)
    else:
        header = struct.pack("<II", int(os.stat(path).st_mtime), len(source))
    target = importlib.util.cache_from_source(path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(target, "wb") as bytecode:
        bytecode.write(importlib.util.MAGIC_NUMBER + header + marshal.dumps(code))


def main() -> None:
    places: Dict[Tuple[str, int], int] = {}
    with open(f"{FOLDER}/sources.json") as file:
        for path in json.load(file):
            try:
                _instrument(path, places)
            except (SyntaxError, ValueError, RecursionError):
                continue  # It is not for this interpreter, so no test runs it.
    with open(f"{FOLDER}/hits", "wb") as hits:
        hits.write(bytes(len(places) + 1))
    with open(f"{FOLDER}/places.json", "w") as file:
        json.dump(sorted(places, key=places.__getitem__), file)
    with open(os.path.join(sysconfig.get_path("purelib"), _HITS + ".py"), "w") as file:
        file.write(_HITS_MODULE.format(f"{FOLDER}/hits"))


def _definitions(item: Any) -> List[Tuple[str, str]]:
    """Each file and qualified name under which the test is defined, overridden versions included."""
    function, name = getattr(item, "function", None), item.name.partition("[")[0]
    if function is None:
        return []
    owners = [x for x in getattr(item.cls, "__mro__", ()) if name in vars(x)]
    named = [(x.__module__, x.__qualname__.replace("<locals>.", "") + "." + name) for x in owners]
    found = []
    for module, qualified in named or [(getattr(function, "__module__", ""), name)]:
        file = getattr(sys.modules.get(module), "__file__", None) or item.module.__file__
        found.append((os.path.relpath(file, _ROOT), qualified))
    return found


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--repairgym-backwards", action="store_true")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: Any, items: List[Any]) -> None:
    if config.getoption("--repairgym-backwards"):
        items.reverse()


def _record(test_id: str, seconds: float, definitions: List[Tuple[str, str]]) -> None:
    hits = importlib.import_module(_HITS).hits
    packed = base64.b64encode(zlib.compress(hits[:-1], 1)).decode()
    hits[:] = bytes(len(hits))
    with open(f"{FOLDER}/tests.jsonl", "a") as file:
        file.write(json.dumps([test_id, seconds, definitions, packed]) + "\n")


def pytest_sessionstart() -> None:
    """What a test ran before it ended an earlier process would count as run by imports."""
    if os.path.getsize(f"{FOLDER}/tests.jsonl"):
        hits = importlib.import_module(_HITS).hits
        hits[:] = bytes(len(hits))


def pytest_collection_finish() -> None:
    _record("", 0, [])


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: Any) -> Iterator[None]:
    definitions, started = _definitions(item), time.monotonic()
    yield
    _record(item.nodeid, time.monotonic() - started, definitions)


if __name__ == "__main__":
    main()
